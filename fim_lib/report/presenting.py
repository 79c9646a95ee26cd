"""Figures, text and tables as a notebook shows them and the report takes them up."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from fim_lib.io.files import atomic


def say(markdown: str) -> None:
    """Show Markdown. In a cell tagged `report`, it goes into the report."""
    from IPython.display import Markdown, display

    display(Markdown(markdown))


def as_text(value: object) -> str:
    """A value as Markdown that shows it literally."""
    text = f"{value:.3g}" if isinstance(value, float) and abs(value) < 1000 else str(value)
    text = f"{value:,.0f}" if isinstance(value, float) and abs(value) >= 1000 else text
    if re.match(r"([-+=/]|\d+\.) ", text):  # Typst would start a list; a word joiner is invisible.
        text = "\u2060" + text
    return re.sub(r"([\\`*_|<>\[\]$&~^@#])", r"\\\1", " ".join(text.split()))


def markdown_table(table: pd.DataFrame) -> str:
    """A pipe table. The index becomes columns, unless it only counts the rows."""
    counting = isinstance(table.index, pd.RangeIndex) and table.index.name is None
    labels = [] if counting else [name or "" for name in table.index.names]
    header = [" ".join(map(str, name)) if isinstance(name, tuple) else name for name in table]
    rows = (table if counting else table.reset_index(allow_duplicates=True)).astype(object).values
    cells = [[as_text(cell) for cell in row] for row in [labels + header, *rows]]
    # The length of each rule tells the report how to share the page's width.
    rules = ["-" * (min(max(map(len, column)), 40) + 4) for column in zip(*cells, strict=True)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [cells[0], rules, *cells[1:]])


def show_table(table: pd.DataFrame) -> None:
    """Show a table, with numbers to three digits."""
    say(markdown_table(table))


def show_figure(figure: Any, folder: Path, name: str, caption: str) -> None:
    """Save a figure as PDF and PNG, and show it with its caption."""
    import matplotlib.pyplot as plt
    from IPython.display import Image, display

    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(
            f"a figure's name may hold letters, digits, '_', '-' and '.', not {name!r}"
        )
    figure = getattr(figure, "figure", figure)  # seaborn's grids hold their figure
    with atomic(folder / f"{name}.pdf") as scratch:
        figure.savefig(scratch, metadata={"CreationDate": None})
    with atomic(folder / f"{name}.png") as scratch:
        figure.savefig(scratch, dpi=150)
    inches = float(figure.get_figwidth())
    picture = Image((folder / f"{name}.png").read_bytes(), width=round(130 * inches))
    display(picture, metadata={"inches": inches})
    plt.close(figure)
    say(f"*{caption}*")
