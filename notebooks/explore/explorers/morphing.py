"""The FIM morphing explorer: heights by hand, against the rigid array and the best found."""

from functools import lru_cache

import ipywidgets as widgets
import numpy as np
import torch
import xarray as xr
from matplotlib.figure import Figure

import fim_lib as fim
from explorers.display import Explorer, View, legend_above, panel, row, slider
from explorers.one_draw import DECIMALS, NO_BETTER, Draw, ideal, verdict
from fim_lib.model import physics

BLUE, RED = fim.plotting.COLOURS[:2]
SLIDERS = 16  # Larger arrays are shaped by the presets alone.
SHAPES = ["flat", "ramp", "saddle", "dome", "best found", "by hand"]


class Morphing(Explorer):
    """The user sets the heights, and the closed form picks the users and the beams."""

    def __init__(self, profile: str) -> None:
        self.system = system = ideal(fim.Study(profile).system)
        self.solved = lru_cache(1000)(Draw)
        sizes = dict.fromkeys([(system.antennas_x, system.antennas_z), (3, 3), (4, 4), (8, 8)])
        arrays = {f"{x} × {z}": (x, z) for x, z in sizes}
        self.array = widgets.Dropdown(options=arrays, description="Array")
        self.shape = widgets.Dropdown(options=SHAPES, description="Shape")
        reach = system.morphing_range_wavelengths
        self.reach = slider("Range (λ)", reach, 0, max(2, reach), 0.05)
        self.draw = slider("Draw", 0, 0, 99, 1)
        self.optimise = widgets.Button(description="Optimise", button_style="primary")
        self.heights = [slider(f"Height {m}", 0, 0, 1, 0.001) for m in range(SLIDERS)]
        self.by_hand = row(*self.heights, title="Height of each antenna, in wavelengths (λ)")
        top = row(self.array, self.shape, self.reach, self.draw, self.optimise)
        super().__init__([top, self.by_hand])

    def update(self, changed: widgets.Widget | None) -> View:
        x, z = self.array.value
        system = self.system.replace(
            antennas_x=x, antennas_z=z, morphing_range_wavelengths=self.reach.value
        )
        sliders = self.heights[: system.antennas] if system.antennas <= SLIDERS else []
        lacking = lacking_shapes(system)
        self.offer_shapes([name for name in SHAPES if name not in lacking])
        if changed in sliders:
            self.shape.value = "by hand"
        elif self.shape.value == "by hand" and changed is self.array:
            self.shape.value = "flat"
        draw = self.solved(system, self.draw.value)
        rigid = self.solved(system.replace(morphing_range_wavelengths=0), self.draw.value)
        idle = {self.shape: " ".join(lacking.values())}
        if changed is self.optimise:
            if not draw.optimise(with_heights(draw, rigid, self.height(draw))):
                idle[self.optimise] = NO_BETTER
            self.shape.value = "best found"
        height = self.height(draw)
        self.move_sliders(sliders, height)
        settings = (
            f"{x} × {z} array, range {self.reach.value:g} λ, channel draw "
            f"{self.draw.value}, shape: {self.shape.value}. Energy efficiency in bit/J/Hz:"
        )
        stuck = [] if self.reach.value else [self.shape, self.optimise, *sliders]
        greyed = dict.fromkeys(stuck, "Needs a range above 0.")
        shown = view(settings, draw, rigid, with_heights(draw, rigid, height))
        return shown._replace(greyed=greyed, idle=idle)

    def offer_shapes(self, names: list[str]) -> None:
        """List these shapes. The chosen one stays if it is among them."""
        if list(self.shape.options) != names:
            chosen = self.shape.value
            self.shape.options = names
            self.shape.value = chosen if chosen in names else "flat"

    def height(self, draw: Draw) -> np.ndarray:
        """The chosen shape in wavelengths, (M,)."""
        reach = draw.system.morphing_range_wavelengths
        if self.shape.value == "best found":
            return draw.best.height.values[0]
        if self.shape.value == "by hand":
            return np.minimum([one.value for one in self.heights[: draw.system.antennas]], reach)
        return reach * preset(draw.system, self.shape.value)

    def move_sliders(self, sliders: list[widgets.FloatSlider], height: np.ndarray) -> None:
        """Show one slider for each antenna, at its height."""
        self.by_hand.layout.display = None if sliders else "none"
        for one in self.heights:
            self.cells[one].layout.display = None if one in sliders else "none"
        for one, value in zip(sliders, height, strict=False):
            one.max = self.reach.value or 1
            one.value = value


def lacking_shapes(system: fim.System) -> dict[str, str]:
    """The shapes that this array cannot take, and why."""
    short, long = sorted([system.antennas_x, system.antennas_z])
    lacking = {}
    if long < 2:
        lacking["ramp"] = "A ramp needs 2 antennas."
    if short < 2:
        lacking["saddle"] = "A saddle needs 2 × 2 antennas."
    if long < 3:
        lacking["dome"] = "A dome needs 3 antennas in a row."
    if system.antennas > SLIDERS:
        lacking["by hand"] = f"By hand needs {SLIDERS} antennas or fewer."
    return lacking


def preset(system: fim.System, name: str) -> np.ndarray:
    """A shape as shares of the range, (M,). Unless it is flat, it reaches from 0 to 1."""
    x, z = (p.numpy() / (p.max().item() or 1) for p in physics.antenna_positions(system))
    height = {
        "flat": 0 * x,
        "ramp": x if system.antennas_x > 1 else z,
        "saddle": x + z - 2 * x * z,
        "dome": x * (1 - x) + z * (1 - z),
    }[name]
    return height / (height.max() or 1)


def with_heights(draw: Draw, rigid: Draw, height: np.ndarray) -> xr.Dataset:
    """The allocation at given heights, with whichever of the solver's RIS settings suits them."""
    heights = draw.solved.height.copy(data=height[None])
    known = [rigid.solved, draw.solved] + [draw.best] * (draw.best is not draw.solved)
    return max((draw.completed(heights, one.scattering) for one in known), key=draw.efficiency)


def view(settings: str, draw: Draw, rigid: Draw, mine: xr.Dataset) -> View:
    metrics = draw.evaluate(mine)
    numbers = [
        f"yours {metrics.energy_efficiency.item():.{DECIMALS}f}",
        f"rigid {rigid.best_efficiency:.{DECIMALS}f}",
        f"best found {draw.best_efficiency:.{DECIMALS}f}",
    ]
    panels = [shape(draw.system, mine), pattern(draw, mine), gains(draw, rigid, mine)]
    return View(settings, numbers, panels, *verdict(metrics))


def shape(system: fim.System, allocation: xr.Dataset) -> Figure:
    """The antennas on their surface."""
    places = [p.numpy() for p in physics.antenna_positions(system)] + [allocation.height.values]
    x, z, y = (values.reshape(system.antennas_z, system.antennas_x) for values in places)
    axes = panel("Shape of the array, in wavelengths", projection="3d")
    axes.set_position((0, 0.1, 0.95, 0.85))
    axes.plot_surface(x, z, y, color=BLUE, alpha=0.5, edgecolor="0.3", linewidth=0.3)
    axes.scatter(x, z, y, color=RED, depthshade=False)
    ends = x.max() or 1, z.max() or 1, system.morphing_range_wavelengths or 1
    names = "x", "z", "Height y"
    for axis, end, name in zip((axes.xaxis, axes.yaxis, axes.zaxis), ends, names, strict=True):
        axes.set(**{f"{axis.axis_name}lim": (0, end)})
        axis.set_ticks([0, end], ["0", f"{end:g}"])
        axis.set_label_text(name)
        axis.labelpad = -10
    axes.tick_params(pad=-2)
    return axes.figure


def pattern(draw: Draw, allocation: xr.Dataset) -> Figure:
    """The power sent in each direction, over all subcarriers."""
    angle = torch.linspace(0, np.pi, 61, dtype=torch.float64)
    grid = torch.meshgrid(angle, angle, indexing="xy")
    directions = physics.make_paths(draw.system, torch.eye(len(angle), dtype=torch.cdouble), *grid)
    steering = physics.array_response(directions, torch.tensor(allocation.height.values[0]))
    beams = torch.tensor(allocation.beam.values[allocation.assigned.values])
    power = (steering.conj() @ beams.T).abs().square().sum(-1).numpy() + 1e-30
    axes = panel("Beam pattern: yellow 0 dB, purple −20 dB")
    look = {"origin": "lower", "extent": (0, 180, 0, 180), "interpolation": "bilinear"}
    axes.imshow(10 * np.log10(power / power.max()), "viridis", vmin=-20, aspect="auto", **look)
    links = [("direct", "o", "direct paths"), ("bs_ris", "^", "paths to the RIS")]
    for link, marker, label in links[: 1 + draw.system.has_ris]:
        at = [
            np.degrees(draw.channels[f"{link}_{a}"].values.flat) for a in ("azimuth", "elevation")
        ]
        axes.plot(*at, marker, color="white", mec="black", ms=5, label=label, clip_on=False)
    axes.set(xlabel="Azimuth (degrees)", ylabel="Elevation (degrees)")
    axes.set(xticks=[0, 90, 180], yticks=[0, 90, 180])
    axes.grid(False)
    legend_above(axes)
    return axes.figure


def gains(draw: Draw, rigid: Draw, mine: xr.Dataset) -> Figure:
    """Each user's ‖row‖² of (1) over the noise power, averaged over the subcarriers."""
    axes, system = panel("Mean channel gain"), draw.system
    looks = [("yours", mine, "o", BLUE), ("rigid", rigid.solved, "_", RED)]
    for label, allocation, marker, colour in looks:
        rows = fim.channel_matrices(system, draw.channels, allocation).rows
        gain = (abs(rows) ** 2).sum("antenna").mean(["draw", "subcarrier"]) / system.noise_power_w
        axes.plot(10 * np.log10(gain.values), marker, color=colour, ms=7, mew=1.5, label=label)
    axes.set(xlabel="User", ylabel="Signal to noise at 1 W (dB)", xticks=range(system.users))
    axes.margins(0.15)
    legend_above(axes)
    return axes.figure
