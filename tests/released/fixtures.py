"""What the release d556648 wrote, by way of write.py."""

import json
from pathlib import Path

RELEASED = Path(__file__).parent / "d556648-roomy"
FULL = Path(__file__).parent / "d556648"  # with Dynamic tables of 8 rows, which it let turn ids away


def recorded(name, folder=RELEASED):
    return json.loads((folder / f"{name}.json").read_text())
