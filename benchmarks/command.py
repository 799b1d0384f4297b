"""What `--publish` costs `embank train` on the generated log. Other options go to the command, as in `--epochs 5`."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.timing import Timing, print_header, print_row

TARGET = 0.10  # of the speed without publishing


def train(*options):
    command = [sys.executable, "-m", "embank", "train", "--json", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--log", help="a redis:// URL; by default a temporary folder")
    arguments, options = parser.parse_known_args()
    plain, published = [], []
    for number in range(arguments.rounds):
        with TemporaryDirectory() as folder:
            publish = ["--publish", arguments.log or str(Path(folder, "log")), "--publish-every", "10"]
            for results, more in [(plain, []), (published, publish)][:: -1 if number % 2 else 1]:
                results.append(train(*options, *more))
    assert len({(result["auc"], result["log_loss"]) for result in plain + published}) == 1
    assert all(result["published_version"] for result in published)

    timings = [Timing.of([1 / result["samples_per_second"] for result in results]) for results in (plain, published)]
    print_header("`embank train`", "Samples/s")
    for name, timing in zip(("Alone", "Publishing every 10 steps"), timings, strict=True):
        print_row(name, f"{1 / timing.median:,.0f} ±{timing.spread:.0%}")
    print(f"\nPublishing costs {1 - timings[0].median / timings[1].median:.1%}. The target is at most {TARGET:.0%}.")


if __name__ == "__main__":
    main()
