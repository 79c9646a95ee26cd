"""Figures, text and tables as a notebook shows them and the report takes them up."""

import html
import os
import re
import sys
from pathlib import Path
from typing import Any

import pandas as pd
import PIL.Image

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


def in_jupyter() -> bool:
    """Whether a person reads this in a notebook. `make` passes standard error to the terminal."""
    return type(sys.stderr).__module__.startswith("ipykernel") and not os.getenv("FIM_FIGURES")


class GreyLine:
    """A file whose last line shows in grey in Jupyter, which shows standard error as a fault."""

    def __init__(self) -> None:
        self._shown: Any = None

    def write(self, text: str) -> None:
        """Replace the line."""
        from IPython.display import display

        if text := html.escape(text.strip()):
            line = {
                "text/html": f'<small style="opacity: 0.7; white-space: pre-wrap">{text}</small>'
            }
            if self._shown:
                self._shown.update(line, raw=True)
            else:
                self._shown = display(line, raw=True, display_id=True)


def note(text: str) -> None:
    """Tell the user what is going on."""
    if in_jupyter():
        return GreyLine().write(text)
    print(text, file=sys.stderr, flush=True)


def say(markdown: str, **about: str) -> None:
    """Show Markdown. In a cell tagged `report`, it goes into the report."""
    from IPython.display import Markdown, display

    display(Markdown(markdown), metadata=about)


def checked_name(name: str) -> str:
    """A figure's or table's name, which must suit a file."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f"a name may hold letters, digits, '_', '-' and '.', not {name!r}")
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


def show_table(table: pd.DataFrame, caption: str = "", dataset: str | None = None) -> None:
    """Show a table, with numbers to three digits. `summarise`'s headings become words."""
    if {"metric", "label", "units"} <= (about := table.attrs).keys():
        unit = f" ({about['units'][about['metric']]})".replace(" (1)", "")
        words = {name: heading.format(unit) for name, heading in HEADINGS.items()}
        words[about["metric"]] = about["label"] + unit
        rows = about["metric"] in table.index and about["metric"] not in table
        table = table.rename(words, axis=0 if rows else 1)
    text = markdown_table(table) + f"\n\nTable: {caption}" * bool(caption)
    say(text, **{"dataset": dataset} if dataset else {})


def _alt_text(figure: Any) -> str:
    """What each panel plots, for a reader who cannot see it."""
    panels = (
        f"{axes.get_ylabel() or 'Values'} against {axes.get_xlabel() or 'position'}"
        + "".join(f"; {label}" for label in axes.get_legend_handles_labels()[1])
        for axes in figure.axes
    )
    return ". ".join(dict.fromkeys(panels))


def show_figure(figure: Any, folder: Path, name: str, caption: str, dataset: str | None) -> None:
    """Save a figure as PDF and PNG, and show it. The report names its `dataset`."""
    import matplotlib.pyplot as plt
    from IPython.display import Image, Markdown, display

    figure = getattr(figure, "figure", figure)  # seaborn's grids hold their figure
    with atomic(folder / f"{name}.pdf") as scratch:
        figure.savefig(scratch, metadata={"CreationDate": None})
    with atomic(folder / f"{name}.png") as scratch:
        figure.savefig(scratch, dpi=150)
        shades = PIL.Image.open(scratch).convert("RGB").point(lambda v: SHADE * round(v / SHADE))
        shades.save(scratch, optimize=True)
    inches, alt = float(figure.get_figwidth()), _alt_text(figure)
    picture = Image((folder / f"{name}.png").read_bytes(), width=round(130 * inches), alt=alt)
    about = {"name": name, "caption": caption, "alt": alt, "dataset": dataset}
    display(picture, metadata={"inches": inches, **about})
    plt.close(figure)
    display(Markdown(f'<a id="{name}"></a>*{caption}*'), metadata={"repeats_caption": True})
