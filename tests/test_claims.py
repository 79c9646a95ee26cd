"""The rule behind the verdicts, ties, and notes in a notebook."""

import nbformat
import numpy as np
import pytest
import xarray as xr
from common.claims import judge, lead, leaders, settling
from nbclient import NotebookClient

from fim_lib import plotting


@pytest.mark.parametrize(
    ("low", "mean", "high", "verdict"),
    [
        (0.001, 0.01, 0.02, "supported"),
        (-0.001, 0.05, 0.1, "inconclusive"),
        (0.001, 0.008, 0.015, "inconclusive"),
        (0.001, 0.005, 0.009, "not supported"),
        (np.nan, 0.5, np.nan, "inconclusive"),
    ],
)
def test_the_rule(low, mean, high, verdict):
    assert judge(xr.Dataset({"low": low, "mean": mean, "high": high})) == verdict


def test_a_win_is_neither_tiny_nor_within_the_noise():
    rows = {
        "top": [10, 20, 30],
        "tiny": [9.99, 19.98, 29.97],
        "noisy": [15, 10, 29],
        "low": [9, 18, 27],
    }
    values = xr.DataArray(list(rows.values()), {"size": list(rows)}, ("size", "draw"))
    assert leaders(values, "size") == ["top", "tiny", "noisy"]


def test_a_lead_is_a_ratio_of_means_and_settling_reads_the_score():
    scores = xr.DataArray([[1, 9, 9, 10], [2, 2, 2, 20.0]], dims=("seed", "scored_episode"))
    first = xr.Dataset({"score": scores, "optimum": ("seed", [10, 40])})
    first = first.assign_coords(scored_episode=[25, 50, 75, 100])
    assert lead(first, first.assign(score=first.score - 5))["mean"] == pytest.approx(5 / 25)
    assert settling(first).values.tolist() == [0.5, 1]


def test_each_level_line_has_its_own_entry_in_the_legend():
    levels = xr.DataArray([[2.0], [1.0], [2.0]], {"curve": ["a", "b", "c"]}, ("curve", "seed"))
    _, axes = plotting.panels()
    plotting.optimum_lines(axes, levels, hue="curve")
    colours = plotting.palette("abc")
    assert [(line.get_label(), line.get_ydata()[0], line.get_color()) for line in axes.lines] == [
        ("best found: a, c", 2, colours["a"]),
        ("best found: b", 1, colours["b"]),
    ]


def test_a_note_is_plain_in_jupyter_and_reaches_the_terminal_under_make(monkeypatch):
    monkeypatch.delenv("FIM_NOTEBOOK", raising=False)
    sources = [
        "from fim_lib.store.progress import note; note('a < b')",
        "import os; os.environ['FIM_NOTEBOOK'] = 'x'; note('a < b')",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    (live,), (made,) = (cell.outputs for cell in NotebookClient(notebook).execute().cells)
    assert list(live.data) == ["text/html"] and "a &lt; b" in live.data["text/html"]
    assert (made.name, made.text) == ("stderr", "a < b\n")
