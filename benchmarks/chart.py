"""Draws the README's chart, docs/speed.png, from the figures in docs/benchmarks.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
# A label, the peer, the table's first header, the start of the row, and the column.
BARS = [
    ("Lookup", "FBGEMM", "Lookup | embank ms", "the same without variable batch", 4),
    ("Training step", "FBGEMM", "Step | embank ms", "the same without variable batch", 4),
    ("Serving int8", "FBGEMM", "Shape | int8 ms", "geometric mean", 2),
    ("Serving int4", "FBGEMM", "Shape | int8 ms", "geometric mean", 5),
    ("Cached training from SSD, warm", "RocksDB", "Cache | Page cache", "5% | warm | 160", 6),
    ("Cached training from SSD, cold", "RocksDB", "Cache | Page cache", "5% | cold", 6),
    ("Sharded step, two ranks", "TorchRec", "Shape | Plan", "geometric mean", 6),
]


def figure_in(page, header, row, column):
    line = re.search(rf"^\| {re.escape(header)}.*\n(?:\|.*\n)*?\| ({re.escape(row)}.*)", page, re.MULTILINE)[1]
    return float(line.split("|")[column].strip().removesuffix("x"))


def main():
    page, figure = (DOCS / "benchmarks.md").read_text(), Figure(figsize=(8, 2.9), dpi=150, layout="constrained")
    speed_ups, axes = [figure_in(page, *where) for _, _, *where in BARS], figure.add_subplot()
    bars = axes.barh([label for label, *_ in BARS], speed_ups, 0.65, color="#2a6fb0")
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
