"""The Runs explorer: the learning curves of each figure, beside the user's own."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import fim_lib as fim
from explorers.curves import Curves, file_curves, named_curves
from explorers.display import Explorer, View, legend_below, panel, row
from explorers.one_draw import CONSTRAINTS

plotting = fim.plotting
WIDTH = 3.9  # inches
OWN = "Your own runs"
# Each metric, and the variable that holds the solver's value of it.
METRICS = {
    "score": "optimum",
    "feasible_energy_efficiency": "optimum",
    "sum_rate": "optimum_sum_rate",
    "total_power": "optimum_total_power",
    "reward": None,
    "feasible": None,
}
TERMS = CONSTRAINTS | {
    "min_rate": "each user gets the minimum rate",
    "energy_efficiency": "energy efficiency, the objective",
}


class Runs(Explorer):
    """The user picks a dataset, some of its curves and a metric."""

    def __init__(self, profile: str, own_runs: Sequence[str | Path] = ()) -> None:
        self.figures, self.problems = named_curves(profile)
        paths = [Path(p) for p in ([own_runs] if isinstance(own_runs, str | Path) else own_runs)]
        names = [path.name for path in paths]
        self.files = {p.name if names.count(p.name) == 1 else str(p): p for p in paths}
        self.figures |= {OWN: {}} if paths or not self.figures else {}
        self.figure = widgets.Dropdown(options=list(self.figures), description="Dataset")
        metrics = {plotting.LABELS[name]: name for name in METRICS}
        self.metric = widgets.Dropdown(options=metrics, description="Metric")
        self.weights = widgets.Dropdown(description="Weights of")
        self.picked = widgets.SelectMultiple(description="Curves", rows=5)
        controls = row(self.figure, self.metric, self.weights, self.picked)
        super().__init__([controls.add_class("explorer-wide")])

    def update(self, changed: widgets.Widget | None) -> View:
        curves, problems = self.curves()
        if changed in (None, self.figure) or self.picked.options != tuple(curves):
            kept = curves if changed in (None, self.figure) else self.picked.value
            chosen = [name for name in curves if name in kept or name not in self.picked.options]
            self.picked.options, self.picked.value = list(curves), chosen
        picked = {name: curves[name] for name in self.picked.value}
        weighted = [name for name, history in picked.items() if "reward_weight" in history]
        if list(self.weights.options) != weighted:
            whose = self.weights.value
            self.weights.options = weighted
            self.weights.value = whose if whose in weighted else next(iter(weighted), None)
        if not curves:
            greyed = dict.fromkeys([self.metric, self.weights, self.picked], "Needs a stored run.")
            hint = "No run is stored: `make figures` trains them."
            return View(hint, problems=problems, greyed=greyed)
        if not picked:
            greyed = dict.fromkeys([self.metric, self.weights], "Needs a curve to be picked.")
            return View("Pick a curve.", problems=problems, greyed=greyed)

        greyed = {} if weighted else {self.weights: "No picked curve records its reward's weights."}
        whose = self.weights.value
        weights = [reward_weights(whose, curves[whose])] if weighted else []
        metric = self.metric.value
        if lacking := [name for name, history in picked.items() if metric not in history]:
            problems.append(f"{self.metric.label} is not recorded for {'; '.join(lacking)}.")
        picked = {name: history for name, history in picked.items() if name not in lacking}
        labels = {plotting.axis_label(one[metric]) or "" for one in picked.values()}
        if len(labels) > 1:
            problems.append(f"These cannot share an axis: {'; '.join(sorted(labels))}.")
            return View("", panels=weights, problems=problems, greyed=greyed)
        label = labels.pop() if labels else self.metric.label
        panels = [learning(picked, metric, label, distinct_looks(curves))] if picked else []
        numbers = [f"{name}: {at_the_end(history[metric])}" for name, history in picked.items()]
        settings = f"{self.figure.value}. {label}, over the last tenth of training:"
        return View(settings, numbers, panels + weights, problems, greyed=greyed)

    def curves(self) -> tuple[Curves, list[str]]:
        """The dataset's curves and then the user's, and why any is missing."""
        own: Curves = {}
        problems = list(self.problems)
        for name, path in self.files.items():
            try:
                own |= file_curves(path.expanduser(), name)
            except (OSError, ValueError) as error:
                problems.append(str(error))
        curves = self.figures[self.figure.value]
        return curves | {f"{name} (yours)": history for name, history in own.items()}, problems


def at_the_end(values: xr.DataArray) -> str:
    """The number that the report's tables give."""
    mean = fim.statistics.final(values).mean("seed", skipna=False).item()
    return "diverged" if np.isnan(mean) else f"{mean:#.3g}".removesuffix(".")


def distinct_looks(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """The figures' looks, and for further curves their colours with other dashes."""
    names, count = list(names), len(plotting.COLOURS) - 1  # Black is the solver's.
    looks = plotting.looks(names[:count])
    for index, name in enumerate(names[count:], count):
        turn, colour = divmod(index, count)
        dashes = plotting.DASHES[(colour + turn) % count]
        looks[name] = {"color": plotting.COLOURS[colour], "linestyle": dashes}
    return {name: look | {"marker": None} for name, look in looks.items()}


def learning(curves: Curves, metric: str, label: str, looks: dict[str, dict[str, Any]]) -> Figure:
    """Each curve's mean in its 95% band, and what the solver finds on the same channels."""
    axes, best = panel("Learning curves", WIDTH), {}
    for name, history in curves.items():
        band, seeds = fim.statistics.interval(history[metric], "seed"), history.sizes["seed"]
        x, mean, low, high = (band[part].values for part in (*band.dims, "mean", "low", "high"))
        # Matplotlib leaves a label that starts with "_" out of the legend.
        axes.plot(x, mean, label=f" {name}, {seeds} seed{'s' * (seeds > 1)}", **looks[name])
        axes.fill_between(x, low, high, color=looks[name]["color"], alpha=0.15, lw=0)
        if METRICS[metric] in history:
            best[name] = history[METRICS[metric]].mean().item()
    shared = len({round(value, 6) for value in best.values()}) == 1
    for name, value in best.items():
        axes.axhline(value, color="black" if shared else looks[name]["color"], lw=0.7)
    if best:
        axes.plot([], [], color="black", lw=0.7, label=" thin level lines: best found")
    axes.set(xlabel=plotting.LABELS["episode"], ylabel=label.replace(" (", "\n("))
    legend_below(axes)
    return axes.figure


def reward_weights(name: str, history: xr.Dataset) -> Figure:
    """The weight of each term in one curve's reward."""
    axes, mean = panel("Weight of each term in the reward", WIDTH), history.reward_weight
    mean = mean.mean("seed", skipna=False)
    for term, look in distinct_looks(mean.term.values).items():
        axes.plot(mean.episode, mean.sel(term=term), label=TERMS.get(term, term), **look)
    axes.set(xlabel=plotting.LABELS["episode"], ylabel="Weight (dimensionless)")
    legend_below(axes, f"Mean over the seeds of {name}:")
    return axes.figure
