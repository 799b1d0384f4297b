"""Predicts a customer's next purchase with SASRec: a stock PyTorch model, whose embeddings one call hands to embank.

python examples/sasrec.py path/to/Beauty.txt

Each line of the file has a user and then that user's items in order of time, as whole numbers between spaces. That is
the layout of the Amazon data in https://github.com/RUCAIBox/CIKM2020-S3Rec. Each user's last item is held out.

The model is that of W.-C. Kang and J. McAuley, "Self-Attentive Sequential Recommendation", ICDM 2018, with a sampled
softmax as its loss.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import embank


class SASRec(nn.Module):
    """Item 0 is padding, which follows a sequence's items."""

    def __init__(self, items, length, dim=32, layers=1, dropout=0.2):
        super().__init__()
        self.items = nn.Embedding(items + 1, dim, padding_idx=0)
        self.positions = nn.Parameter(0.02 * torch.randn(length, dim))
        nn.init.normal_(self.items.weight[1:], std=0.02)
        self.first = nn.Sequential(nn.LayerNorm(dim), nn.Dropout(dropout))
        layer = nn.TransformerEncoderLayer(dim, 1, 2 * dim, dropout, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)

    def forward(self, sequences):
        """At each position, a vector that scores the next item by its inner product."""
        mask = nn.Transformer.generate_square_subsequent_mask(sequences.shape[1])
        return self.encoder(self.first(self.items(sequences) + self.positions), mask, is_causal=True)

    def loss(self, sequences, negatives):
        inputs, targets = sequences[:, :-1], sequences[:, 1:]
        hidden = self(inputs)[targets > 0]
        right = (hidden * self.items(targets[targets > 0])).sum(1, keepdim=True)
        return -torch.cat([right, hidden @ self.items(negatives).T], 1).log_softmax(1)[:, 0].mean()


def read_sequences(path, length):
    """Each user's latest `length + 1` items before the last, padded, and that last one. Items count from 1."""
    users = [items[-length - 2 :] for line in path.read_text().splitlines() if len(items := line.split()[1:]) >= 3]
    if not users:
        raise ValueError(f"no line of {path} has a user and three items")
    numbers = np.unique(np.array([item for items in users for item in items], np.int64), return_inverse=True)[1] + 1
    users = torch.from_numpy(numbers).split([len(items) for items in users])
    known = torch.zeros(len(users), length + 1, dtype=torch.int64)
    for row, items in zip(known, users, strict=True):
        row[: len(items) - 1] = items[:-1]
    return known, torch.stack([items[-1] for items in users]), int(numbers.max())


def train_epoch(model, optimizer, known, batch=128, negatives=128):
    model.train()
    for chosen in torch.randperm(len(known)).split(batch):
        model.loss(known[chosen], torch.randint(1, model.items.num_embeddings, (negatives,))).backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def ranks_of(model, known, held_out):
    """For each user, how many of all the items that are not in `known` score at least as high as the held-out one."""
    model.eval()
    items, ranks = model.items(torch.arange(model.items.num_embeddings)), []
    for sequences, targets in zip(known.split(256), held_out[:, None].split(256), strict=True):
        inputs = torch.where(sequences[:, -1:] > 0, sequences[:, 1:], sequences[:, :-1])
        scores = model(inputs)[torch.arange(len(inputs)), (inputs > 0).sum(1) - 1] @ items.T
        right = scores.gather(1, targets)
        ranks.append((~(scores.scatter_(1, sequences, -torch.inf)[:, 1:] < right)).sum(1))
    return torch.cat(ranks)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--length", type=int, default=12, help="the most items that the model sees")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args(arguments)
    if min(options.length, options.epochs) < 1:
        parser.error("--length and --epochs must be at least 1")
    try:
        known, held_out, items = read_sequences(options.path, options.length)
    except (ValueError, OverflowError, OSError) as error:
        sys.exit(f"sasrec.py: {error}")

    torch.manual_seed(0)
    # Without embank, these would be SASRec(...) and torch.optim.Adam(model.parameters(), lr=0.001).
    model = embank.convert(SASRec(items, options.length), min_size=0)
    optimizer = embank.optim.Combined(
        embank.optim.Adam(model, lr=0.001), torch.optim.Adam(embank.optim.dense_parameters(model), lr=0.001)
    )
    for epoch in range(1, options.epochs + 1):
        train_epoch(model, optimizer, known)
        print(f"Epoch {epoch}: held-out HR@10 {(ranks_of(model, known, held_out) <= 10).float().mean():.4f}")


if __name__ == "__main__":
    main()
