"""Fine-tunes a language model's token table, straight from its file, to find a Python function by its docstring.

pip install huggingface_hub
python examples/pretrained.py

It downloads sentence-transformers/all-MiniLM-L6-v2 (90 MB, Apache-2.0). You can name another BERT model instead, or a
folder with its safetensors files and vocab.txt. The text is that of Python's own library, and a fifth of its modules
is held out. A text's vector is the mean of its tokens' rows.
"""

import argparse
import ast
import random
import re
import sysconfig
import tempfile
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy, normalize

import embank
from embank import Batch, Cache, EmbeddingBags, Table
from embank.init import FromFile
from embank.stores import Disk


def download(model):
    from huggingface_hub import snapshot_download

    return snapshot_download(model, allow_patterns=["*.safetensors", "*.safetensors.index.json", "vocab.txt"])


def tokenize(text, vocabulary):
    """WordPiece: each word is cut into the longest pieces that the vocabulary has."""
    ids = []
    for word in re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", text).lower()):
        prefix = ""
        while word:
            end = next(end for end in range(len(word), 0, -1) if prefix + word[:end] in vocabulary)
            ids.append(vocabulary[prefix + word[:end]])
            prefix, word = "##", word[end:]
    return ids


def read_pairs(files, vocabulary):
    """The tokens of each documented function's first line of docstring, and those of its name and arguments."""
    pairs = {}
    for file in files:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
                signature = " ".join([node.name, *(argument.arg for argument in node.args.args)])
                pairs[signature] = docstring.splitlines()[0]
    return [(tokenize(text, vocabulary), tokenize(signature, vocabulary)) for signature, text in pairs.items()]


def similarities(bags, pairs):
    """Of each docstring to each function."""
    texts, names = zip(*pairs, strict=True)
    vectors = bags(Batch.from_dict({"text": list(texts), "name": list(names)}))
    texts, names = (normalize(half) for half in vectors.chunk(2, 1))
    return texts @ names.T


@torch.no_grad()
def found_in_top_ten(bags, pairs):
    best = similarities(bags, pairs).topk(10).indices
    return (best == torch.arange(len(pairs))[:, None]).any(1).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--key", default="embeddings.word_embeddings.weight", help="the table's name in the model")
    parser.add_argument("--dim", type=int, default=384)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()

    folder = Path(options.model if Path(options.model).is_dir() else download(options.model))
    tokens = (folder / "vocab.txt").read_text("utf-8").removesuffix("\n").split("\n")
    vocabulary = {token: number for number, token in enumerate(tokens)}
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    held_out = read_pairs(files[::5], vocabulary)
    training = read_pairs([file for file in files if file not in files[::5]], vocabulary)

    with tempfile.TemporaryDirectory() as run:
        table = Table(
            "token",
            len(tokens),
            options.dim,
            features=["text", "name"],
            pooling="mean",
            init=FromFile(folder, options.key),
            storage=Disk(f"{run}/store"),
        )
        bags = EmbeddingBags([table], cache=Cache("8MiB"), seed=0)
        optimizer, dice = embank.optim.RowwiseAdagrad(bags, lr=0.01), random.Random(0)
        before = found_in_top_ten(bags, held_out)
        for _ in range(options.epochs):
            dice.shuffle(training)
            for start in range(0, len(training), 128):
                scores = similarities(bags, training[start : start + 128])
                cross_entropy(10 * scores, torch.arange(len(scores))).backward()
                optimizer.step()
        after = found_in_top_ten(bags, held_out)
        embank.save(f"{run}/checkpoint", bags, optimizer)
        bags.close()
        saved = embank.checkpoint.describe(f"{run}/checkpoint")

    stored = saved["tables"][0]["stored"]["rows"]
    print(f"The checkpoint has {stored:,} of {len(tokens):,} rows, in {saved['bytes'] / 1e6:.1f} MB.")
    print(f"Of {len(held_out)} held-out functions, the share in the top ten before and after: {before:.3f} {after:.3f}")


if __name__ == "__main__":
    main()
