"""Figures, text and tables as a notebook shows them and the report takes them up."""

import io
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image, ImageChops

from fim_lib.io.files import atomic

SHADE = 5  # A PNG's colours go in steps of this, which no eye sees and which saves a third.

HEADINGS = {  # of `summarise`'s columns; {} is the metric's unit
    "low": "95% from",
    "high": "95% to",
    "difference": "Paired difference{}",
    "difference_low": "Difference from",
    "difference_high": "Difference to",
    "baseline": "Baseline",
    "share_of_optimum": "Share of best found",
    "feasible_share": "Feasible share",
    "seconds_per_draw": "Time per draw (s)",
    "error": "Error",
}


def say(markdown: str, **about: Any) -> None:
    """Show Markdown. In a cell tagged `report`, it goes into the report."""
    from IPython.display import Markdown, display

    display(Markdown(markdown), metadata=about)


def checked_name(name: str) -> str:
    """A figure's or dataset's name, which must suit a file."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f"a name may hold letters, digits, '_', '-' and '.', not {name!r}")
    return name


def claim(kind: str, name: str) -> str:
    """A checked name. Under `make` it is one notebook's, so that a copy replaces nothing of ours."""
    if checked_name(name) and (folder := os.getenv("FIM_NAMES")):
        holder, notebook = Path(folder, f"{kind} {name}"), os.environ["FIM_NOTEBOOK"]
        if holder.exists() and holder.read_text() != notebook:
            raise ValueError(f"{holder.read_text()} also has a {kind} named {name!r}: rename one")
        holder.write_text(notebook)
    return name


def as_text(value: object) -> str:
    """A value as Markdown that shows it literally, unless it is an `IPython.display.Markdown`."""
    if hasattr(value, "_repr_markdown_"):
        return value._repr_markdown_()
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
    shown = [[re.sub(r"\]\(.*?\)", "", cell) for cell in row] for row in cells]
    # The length of each rule tells the report how to share the page's width.
    rules = ["-" * (min(max(map(len, column)), 40) + 4) for column in zip(*shown, strict=True)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [cells[0], rules, *cells[1:]])


def show_table(table: pd.DataFrame, caption: str = "", name: str | None = None) -> None:
    """Show a table to three digits, with `summarise`'s headings as words. `name` is its dataset."""
    if {"metric", "label", "units"} <= (about := table.attrs).keys():
        unit = f" ({about['units'][about['metric']]})".replace(" (1)", "")
        words = {name: heading.format(unit) for name, heading in HEADINGS.items()}
        words[about["metric"]] = about["label"] + unit
        rows = about["metric"] in table.index and about["metric"] not in table
        table = table.rename(words, axis=0 if rows else 1)
    text = markdown_table(table) + f"\n\nTable: {caption}" * bool(caption)
    say(text, **{"datasets": [name]} if name else {})


def _alt_text(figure: Any) -> str:
    """What each panel plots, for a reader who cannot see it."""
    panels = (
        f"{axes.get_ylabel() or 'Values'} against {axes.get_xlabel() or 'position'}"
        + "".join(f"; {label}" for label in axes.get_legend_handles_labels()[1])
        for axes in figure.axes
    )
    return ". ".join(dict.fromkeys(panels))


def _alike(picture: Image.Image, file: Path) -> bool:
    with suppress(OSError), Image.open(file) as old:
        change = ImageChops.difference(picture, old.convert("RGB"))
        return picture.size == old.size and max(change.tobytes()) <= SHADE
    return False


def show_figure(figure: Any, folder: Path, name: str, caption: str, data: Sequence[str]) -> None:
    """Save a figure as PDF and PNG, and show it. Another processor's rounding rewrites neither."""
    import matplotlib.pyplot as plt
    from IPython import display

    figure = getattr(figure, "figure", figure)  # seaborn's grids hold their figure
    pdf, png = folder / f"{name}.pdf", folder / f"{name}.png"
    with atomic(pdf) as scratch:
        figure.savefig(scratch, metadata={"CreationDate": None})
        figure.savefig(drawn := io.BytesIO(), format="png", dpi=150)
        picture = Image.open(drawn).convert("RGB").point(lambda v: SHADE * round(v / SHADE))
        if same := pdf.exists() and _alike(picture, png):
            scratch.write_bytes(pdf.read_bytes())
    if not same:
        with atomic(png) as scratch:
            picture.save(scratch, optimize=True)
    inches, alt = float(figure.get_figwidth()), _alt_text(figure)
    about = {"name": name, "caption": caption, "alt": alt, "datasets": list(data) or [name]}
    shown = display.Image(png.read_bytes(), width=round(130 * inches), alt=alt)
    display.display(shown, metadata={"inches": inches, **about})
    plt.close(figure)
    say(f'<a id="{name}"></a>*{caption}*', repeats_caption=True)
