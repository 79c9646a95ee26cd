"""A System or a comparison as a LaTeX `tabular`, which needs no package."""

import math
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from fim_lib.analysis.summary import summarise
from fim_lib.io.files import atomic
from fim_lib.model.system import System

ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": "$|$",
    "[": "{[}",  # At the start of a row, [ and * would belong to the \\ before it.
    "*": "{*}",
}
# A setting's name ends in its unit.
UNITS = {
    "_dbm_hz": "dBm/Hz",
    "_hz": "Hz",
    "_db": "dB",
    "_w": "W",
    "_m": "m",
    "_wavelengths": r"$\lambda$",
    "": "",
}
WORDS = {"ris": "RIS", "bs": "BS", "sic": "SIC"}


def _text(value: Any) -> str:
    return " ".join(str(value).split()).translate(str.maketrans(ESCAPES))


def _value(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "--", True: "yes", False: "no"}[value]
    if not isinstance(value, int | float):
        return _text(value)
    digits, _, exponent = f"{value:.12g}".partition("e")
    return rf"${digits} \times 10^{{{int(exponent)}}}$" if exponent else f"${digits}$"


def _system_rows(system: System) -> list[list[str]]:
    rows = [["Setting", "Value", "Unit"]]
    for name, value in system:
        suffix = next(suffix for suffix in UNITS if name.endswith(suffix))
        words = " ".join(WORDS.get(word, word) for word in name.removesuffix(suffix).split("_"))
        unit = "bit/s/Hz" if name == "min_rate" else UNITS[suffix]
        rows.append([words[0].upper() + words[1:], _value(value), unit])
    return rows


def _comparison_rows(summary: pd.DataFrame) -> list[list[str]]:
    def within(style: str, *ends: float) -> str:
        return "${}$ $[{}, {}]$".format(*(format(end, style) for end in ends))

    def percent(share: float) -> str:
        return "--" if math.isnan(share) else f"${100 * share:.1f}$"

    largest = summary["high"].max()
    style = f".{max(0, 3 - math.floor(math.log10(largest))) if largest > 0 else 2}f"
    header = [
        *("Method" if name == "scheme" else _text(name) for name in summary.index.names),
        r"Feasible EE (bit/J/Hz) [95\% interval]",
        f"Difference from {_text(summary['baseline'].iloc[0])}",
        r"Share of optimum (\%)",
        r"Feasible (\%)",
        "Time per draw (ms)",
    ]
    return [header] + [
        [
            *map(_value, row.Index if isinstance(row.Index, tuple) else [row.Index]),
            within(style, row.feasible_energy_efficiency, row.low, row.high),
            within(f"+{style}", row.difference, row.difference_low, row.difference_high),
            percent(row.share_of_optimum),
            percent(row.feasible_share),
            "failed" if row.error else _value(float(f"{1e3 * row.seconds_per_draw:.3g}")),
        ]
        for row in summary.itertuples()
    ]


def to_latex(subject: System | xr.Dataset | pd.DataFrame, path: str | Path | None = None) -> str:
    """A table of a System's settings, of a `compare` table or of its `summarise`.

    With `path`, it is also written there, ready for `\\input` inside your own `table`.
    """
    if isinstance(subject, xr.Dataset):
        subject = summarise(subject)
    if isinstance(subject, System):
        rows, alignment = _system_rows(subject), "lrl"
    elif isinstance(subject, pd.DataFrame) and "baseline" in subject:
        rows, alignment = _comparison_rows(subject), "l" * subject.index.nlevels + "rrrrr"
    else:
        raise TypeError("to_latex takes a System, a table from compare or one from summarise")
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline", *body, r"\hline"]
    text = "\n".join([*lines, "\\end{tabular}\n"])
    if path is not None:
        with atomic(path) as scratch:
            scratch.write_text(text, encoding="utf-8")
    return text
