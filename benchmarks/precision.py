"""Held-out AUC with the tables at each precision. The model and its settings are those of `embank train`.

python -m benchmarks.precision --criteo train.tsv --movielens ratings.csv
"""

import argparse
import random
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import print_header, print_row
from embank import quantize
from embank.cli.clicklog.columns import ColumnOptions
from embank.cli.clicklog.log import ClickLog
from embank.cli.model import Hyperparameters, default_batch_size, default_table_rows
from embank.cli.options import StorageOptions
from embank.cli.trainer import ClickTrainer, World
from embank.kernels.precisions import PRECISIONS
from embank.serving.codec import width_of


def scores(log, dim, seed):
    """Trains once, and scores the held-out rows with each precision in place of the tables, and then with zeros."""
    sizes = default_batch_size(log.train_rows), dim, default_table_rows(log.train_rows)
    trainer = ClickTrainer(
        log,
        Hyperparameters(*sizes, "rowwise-adagrad", 0.03, 0.002, seed, "hashed", None),
        StorageOptions(),
        torch.device("cpu"),
        World(),
    )

    def auc():  # once the epoch is done, `run` only scores
        return trainer.run(1, lambda *_: None, lambda _: None).auc

    before, trained, results = auc(), trainer.model.bags, []
    for precision in PRECISIONS:
        trainer.model.bags = quantize(trained, precision)
        results.append(auc())
    assert results[0] == before
    trainer.model.bags.register_forward_hook(lambda module, batch, pooled: torch.zeros_like(pooled))
    return [*results, auc()]


def report(name, log, dim, seeds):
    results = np.array([scores(log, dim, seed) for seed in range(seeds)])
    print_header(f"{name}, {log.rows:,} rows", "bytes per row", "mean AUC", "mean change", "worst change")
    for precision, aucs in zip([*PRECISIONS, "all rows pruned"], results.T, strict=True):
        change = aucs - results[:, 0]
        cells = f"{aucs.mean():.4f}", f"{change.mean():+.4f}", f"{change.min():+.4f}"
        print_row(precision, width_of(dim, precision) if precision in PRECISIONS else 0, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--criteo", type=Path, help="a file of the Display Advertising Challenge, with labels")
    parser.add_argument("--movielens", type=Path, help="MovieLens's ratings.csv")
    parser.add_argument("--dim", type=int, default=16)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.criteo:
        report("Criteo", ClickLog([options.criteo], ColumnOptions(), 0.2), options.dim, options.seeds)
    if options.movielens:
        # The file is sorted by user. Unshuffled, the held-out users' rows would be untrained at every precision.
        header, *lines = options.movielens.read_text().splitlines()
        random.Random(0).shuffle(lines)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "shuffled.csv")).write_text("\n".join([header, *lines]))
            log = ClickLog([path], ColumnOptions("rating", 4, {"ignore": ["timestamp"]}), 0.2)
            report("MovieLens", log, options.dim, options.seeds)


if __name__ == "__main__":
    main()
