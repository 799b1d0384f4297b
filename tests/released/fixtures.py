"""What the release d556648 wrote, by way of write.py."""

import json
from pathlib import Path

RELEASED = Path(__file__).parent / "d556648"


def recorded(name):
    return json.loads((RELEASED / f"{name}.json").read_text())
