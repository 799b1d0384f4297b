"""What all commands print with: the console for stderr, tables, and text that is safe to show."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Paths and column names are the user's text, never markup.
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def listing(rows: Sequence[Mapping[str, str | int | None]]) -> Table:
    """Makes a table from rows of cells by column title. Numbers go to the right, and None is an absent number."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title, cell in rows[0].items():
        table.add_column(title, justify="left" if isinstance(cell, str) else "right", overflow="fold")
    for row in rows:
        table.add_row(*(plain(c) if isinstance(c, str) else "-" if c is None else f"{c:,}" for c in row.values()))
    return table


def plain(text: str) -> Text:
    """Escapes text from a file, so that it is neither Rich markup nor a command to the terminal."""
    return Text("".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text))
