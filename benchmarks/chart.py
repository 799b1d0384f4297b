"""Draws the README's chart, docs/speed.png, from the figures in docs/benchmarks.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
# A label, the peer, the table's first header, the start of the row, and the column, from 1.
BARS = [
    ("Training step", "FBGEMM", "Tables x rows", "geometric mean", 8),
    ("Lookup", "FBGEMM", "Tables x rows", "geometric mean", 4),
    ("Lookup", "torch, the best peer", "Tables x rows", "geometric mean", 5),
    ("Whole step of a converted model", "SparseAdam", "Model | torch's", "clicks, 2 x 1,000,000 x 32 | SparseAdam", 6),
    ("Serving int8", "torch", "Precision | Mean", "int8", 4),
    ("Cached training from SSD, warm", "RocksDB", "Cache | Page cache", "5% | warm | 160", 7),
    ("Cached training from SSD, cold", "RocksDB", "Cache | Page cache", "5% | cold", 7),
    ("Sharded step, two ranks", "TorchRec", "Over TorchRec", "A sharded step", 2),
]


def figure_in(page, header, row, column):
    line = re.search(rf"^\| {re.escape(header)}.*\n(?:\|.*\n)*?\| ({re.escape(row)}.*)", page, re.MULTILINE)[1]
    return float(line.split("|")[column - 1].strip().removesuffix("x"))


def main():
    page, figure = (DOCS / "benchmarks.md").read_text(), Figure(figsize=(8, 3.2), dpi=150, layout="constrained")
    speed_ups, axes = [figure_in(page, *where) for _, _, *where in BARS], figure.add_subplot()
    bars = axes.barh(range(len(BARS)), speed_ups, 0.65, tick_label=[label for label, *_ in BARS], color="#2a6fb0")
    axes.bar_label(bars, [f"{n:.1f}x over {peer}" for n, (_, peer, *_) in zip(speed_ups, BARS, strict=True)], padding=4)
    axes.axvline(1, color="white", linewidth=1)
    axes.set(xlim=(0, 1.35 * max(speed_ups)), xticks=[1], xticklabels=["the peer"])
    axes.set_title("Times as fast as the peer, side by side on two CPU cores", loc="left", fontsize=11)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    figure.savefig(DOCS / "speed.png")


if __name__ == "__main__":
    main()
