"""A System or a comparison as a LaTeX `tabular`, which needs no package."""

import math
import re
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr
from pylatexenc.latexencode import unicode_to_latex

from fim_lib.analysis.summary import summarise
from fim_lib.io.files import atomic
from fim_lib.model.system import System

ESCAPES = {character: unicode_to_latex(character) for character in "&%$#_{}\\~^<>"}
ESCAPES |= {"|": "$|$", "[": "{[}", "*": "{*}"}  # A row's first [ or * would belong to \\.
# A setting's name ends in its unit, most often in lower case.
SPELT = "dBm/Hz", "dBm", "Hz", "dB", "W", "m", "s"
UNITS = {f"_{unit.lower().replace('/', '_')}": unit for unit in SPELT}
UNITS |= {"_wavelengths": r"$\lambda$", "_deg": "°", "": ""}
WORDS = {"ris": "RIS", "bs": "BS", "sic": "SIC"}


def latex_label(value: Any) -> str:
    r"""A label as LaTeX. As in a figure, `$...$` is mathematics and `\$` is a dollar sign."""
    from matplotlib.mathtext import MathTextParser  # Matplotlib waits until it is needed.

    text = " ".join(str(value).split())
    parts = re.split(r"(?<!\\)\$", text)
    parts = parts if len(parts) % 2 else [text]
    try:  # Matplotlib accepts mathematics alone, so no other command reaches LaTeX.
        for formula in parts[1::2]:
            MathTextParser("path").parse(f"${formula}$")
    except ValueError as error:
        raise ValueError(rf"bad mathematics in {text!r}; a dollar sign is \$: {error}") from None
    parts[::2] = [part.replace(r"\$", "$").translate(str.maketrans(ESCAPES)) for part in parts[::2]]
    return unicode_to_latex("$".join(parts), non_ascii_only=True, unknown_char_warning=False)


def _number(value: float, style: str) -> str:
    digits, _, exponent = format(value, style).replace("inf", r"\infty").partition("e")
    power = rf" \times 10^{{{int(exponent)}}}" if exponent else ""
    return "--" if math.isnan(value) else f"${digits}{power}$"


def _value(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "--", True: "yes", False: "no"}[value]
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_value, value))})"
    return _number(value, ".12g") if isinstance(value, int | float) else latex_label(value)


def _system_rows(system: System) -> list[list[str]]:
    rows = [["Setting", "Value", "Unit"]]
    for name, value in system:
        suffix = next(suffix for suffix in UNITS if name.endswith(suffix))
        words = " ".join(WORDS.get(word, word) for word in name.removesuffix(suffix).split("_"))
        unit = "bit/s/Hz" if name == "min_rate" else UNITS[suffix]
        rows.append([latex_label(words[0].upper() + words[1:]), _value(value), latex_label(unit)])
    return rows


def _comparison_rows(summary: pd.DataFrame) -> list[list[str]]:
    def within(style: str, *values: float) -> str:
        mean, low, high = (_number(value, style) for value in values)
        return mean if low == "--" else f"{mean} $[{low[1:-1]}, {high[1:-1]}]$"

    metric = summary.attrs.get("metric", summary.columns[0])
    unit = summary.attrs.get("units", {}).get(metric, "1")
    title = summary.attrs.get("label", metric) + ("" if unit == "1" else f" ({unit})")
    largest = summary[metric].abs().where(lambda size: size < math.inf).max()
    decimals = 3 - math.floor(math.log10(largest)) if largest > 0 else 2
    style = f".{max(0, decimals)}f" if -3 < decimals < 7 else ".3e"  # Four significant digits.
    names = ["Method" if name == "scheme" else name for name in summary.index.names]
    names += [f"{title} [95% interval]", f"Difference from {summary['baseline'].iloc[0]}"]
    names += ["Share of optimum (%)", "Feasible (%)", "Time per draw (ms)"]
    return [list(map(latex_label, names))] + [
        [
            *map(_value, labels if isinstance(labels, tuple) else [labels]),
            within(style, row[metric], row.low, row.high),
            within(f"+{style}", row.difference, row.difference_low, row.difference_high),
            *(_number(100 * share, ".1f") for share in (row.share_of_optimum, row.feasible_share)),
            "failed" if row.error else _value(float(f"{1e3 * row.seconds_per_draw:.3g}")),
        ]
        for labels, row in summary.iterrows()
    ]


def to_latex(subject: System | xr.Dataset | pd.DataFrame, path: str | Path | None = None) -> str:
    """A System's settings, a `compare` table or its `summarise`; also written to any `path`."""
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
