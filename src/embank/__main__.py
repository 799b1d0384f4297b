"""The entry point of `embank` and `python -m embank`."""

import sys
from importlib.util import find_spec

_EXTRA = ("typer", "rich", "pyarrow")


def main() -> None:
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        sys.exit(
            f"embank: the command line needs {', '.join(missing)}. In a clone of embank, run: pip install '.[cli]'"
        )
    from embank.cli import app

    app.main()


if __name__ == "__main__":
    main()
