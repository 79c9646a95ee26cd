"""The house style: IEEE widths, one look per method, and bands that say what they are.

Importing this module applies the style.
"""

import zlib
from typing import Any

import matplotlib.pyplot as plt
import seaborn as sns
import xarray as xr
from matplotlib.axes import Axes

from fim_lib.analysis.statistics import interval, ratio_interval
from fim_lib.analysis.summary import metric_label

COLUMN, PAGE = 3.5, 7.16  # inches

# Okabe and Ito's colours. Each has its own dashes and marker, so that greyscale keeps them apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F7F7F", "#000000"]
DASHES = ["-", "--", "-.", ":", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1)), (0, (1, 1)), "-"]
MARKERS = ["o", "s", "^", "D", "v", "P", "X", "*"]

# The looks that stay the same in every figure, as indices into the lists above.
FIXED = {
    **dict.fromkeys(["AIW-Meta-SAC", "rate 0.0001", "4 users", "STAR", "star", "NOMA", "noma"], 0),
    **dict.fromkeys(["Meta-DDPG", "OMA", "oma"], 1),
    **dict.fromkeys(["D-RIS", "reflect", "SDMA", "sdma", "unfolded"], 2),
    **dict.fromkeys(["no RIS", "none", "DDPG", "SB3 PPO", "sic"], 3),
    **dict.fromkeys(["SAC", "split", "SB3 SAC", "zero-forcing", "power"], 4),
    **dict.fromkeys(["random surfaces", "min_rate"], 5),
    "random": 6,
    "solver": 7,
}

LABELS = {
    "feasible_energy_efficiency": "Feasible EE (bit/J/Hz)",
    "energy_efficiency": "EE (bit/J/Hz)",
    "score": "Noiseless feasible EE (bit/J/Hz)",
    "score_sum_rate": "Noiseless sum rate (bit/s/Hz)",
    "score_total_power": "Noiseless total power (W)",
    "sum_rate": "Sum rate (bit/s/Hz)",
    "total_power": "Total power (W)",
    "feasible": "Feasible share (0 to 1)",
    "reward": "Reward (dimensionless)",
    "gradient_ratio": "‖∇A‖/‖∇J‖ (dimensionless)",
    "episode": "Training time (episodes)",
    "scored_episode": "Training time (episodes)",
}
TERMS = {  # of the reward
    "energy_efficiency": "EE",
    "sic": "SIC (3b)",
    "users_per_subcarrier": "users (3c)",
    "power": "power (3d)",
    "scattering": "scattering (3g)",
    "min_rate": "minimum rate",
}

sns.set_theme(
    context="paper",
    style="ticks",
    palette=COLOURS,
    rc={
        "figure.figsize": (COLUMN, 2.6),
        "figure.constrained_layout.use": True,
        "figure.dpi": 130,
        "font.family": "DejaVu Sans",
        "pdf.fonttype": 42,
        "axes.grid": True,
        "grid.color": "0.92",
        "lines.linewidth": 1.2,
        "legend.handlelength": 2.8,  # long enough to show each pattern of dashes
        "lines.markersize": 3.5,
        **dict.fromkeys(["font.size", "axes.labelsize", "axes.titlesize"], 8),
        **dict.fromkeys(["xtick.labelsize", "ytick.labelsize"], 7),
        **dict.fromkeys(["legend.fontsize", "legend.title_fontsize"], 7),
    },
)


def panels(columns: int = 1, rows: int = 1, height: float = 2.6, **options: Any) -> Any:
    """`plt.subplots` at one IEEE column's width, or the page's for several columns."""
    width = COLUMN if columns == 1 else PAGE
    return plt.subplots(rows, columns, figsize=(width, height * rows), **options)


def looks(labels: Any) -> dict[Any, dict[str, Any]]:
    """For each label, its `color`, `linestyle` and `marker`. Known methods keep their own."""
    labels = list(getattr(labels, "values", labels) if not isinstance(labels, dict) else labels)
    chosen: dict[Any, int] = {}
    for label in labels:
        if label in FIXED and FIXED[label] not in chosen.values():
            chosen[label] = FIXED[label]
    for label in labels:
        free = [index for index in range(len(COLOURS)) if index not in chosen.values()]
        chosen.setdefault(label, free[0] if free else zlib.crc32(str(label).encode()) % 8)
    return {
        label: {"color": COLOURS[i], "linestyle": DASHES[i], "marker": MARKERS[i]}
        for label in labels
        for i in [chosen[label]]
    }


def palette(labels: Any) -> dict[Any, str]:
    """The colours of `looks`, for seaborn's `palette=`."""
    return {label: look["color"] for label, look in looks(labels).items()}


def axis_label(values: xr.DataArray) -> str | None:
    """A quantity's name and unit. One that follows the system's objective names itself."""
    name, units = str(values.name), values.attrs.get("units", "1")
    if name in LABELS and "long_name" not in values.attrs:
        return LABELS[name]
    unit = "dimensionless" if units == "1" else units
    return None if values.name is None else f"{metric_label(values)} ({unit})"


def curves(
    axes: Axes, values: xr.DataArray, x: str, hue: str, over: str = "draw", relative_to: Any = None
) -> None:
    """One line per `hue`: the mean over seeds or draws, or a ratio of means, in its 95% band."""
    band = (
        interval(values, over) if relative_to is None else ratio_interval(values, relative_to, over)
    )
    for label, look in looks(values[hue]).items():
        one = band.sel({hue: label}).dropna(x, how="all")
        look = look if one.sizes[x] <= 15 else look | {"marker": None}
        line = one["mean"].to_series()
        name = TERMS.get(label, label) if hue == "term" else label
        sns.lineplot(x=line.index, y=line.values, label=str(name), ax=axes, mew=0, **look)
        axes.fill_between(one[x], one["low"], one["high"], color=look["color"], alpha=0.15, lw=0)
    axes.set(xlabel=LABELS.get(x, x), ylabel=axis_label(values))


def optimum_lines(axes: Axes, optimum: xr.DataArray, hue: str | None = None) -> None:
    """The solver's mean over seeds as a level line; one per `hue` where the systems differ."""
    means = optimum.mean("seed")
    shared = hue is None or float(means.max() - means.min()) < 1e-9
    if shared:
        axes.axhline(float(means.mean()), color="black", lw=0.7, label="best found")
    else:
        levels, colours = means.to_series(), palette(means[hue])
        for _, same in levels.groupby(levels.round(6), sort=False):
            label = f"best found: {', '.join(map(str, same.index))}"
            axes.axhline(same.iloc[0], color=colours[same.index[0]], lw=0.7, label=label)
    axes.update_datalim([(0, float(means.max()))], updatex=False)
    axes.autoscale_view()
    axes.legend()


def shared_legend(figure: Any, panels: Any = None, columns: int = 6) -> None:
    """Replace the legends of a figure's panels with one above them, where it hides no curve."""
    entries: dict[str, Any] = {}
    for axes in figure.axes if panels is None else panels:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
        axes.legend().remove()
    figure.legend(
        entries.values(), entries, loc="outside upper center", ncols=columns, frameon=False
    )


def seeds_note(history: xr.Dataset, optimum: bool = True) -> str:
    """The sentence that ends a learning curve's caption."""
    note = f"Means of {history.sizes['seed']} seeds, each on its own channel draws, in 95% bands."
    return note + optimum * " Thin level lines are the solver's best found on the same channels."
