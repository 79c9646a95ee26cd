"""The RIS splitting explorer: each element's split and phases by hand, against the best found."""

from functools import lru_cache

import ipywidgets as widgets
import numpy as np
import torch
import xarray as xr
from matplotlib.figure import Figure

import fim_lib as fim
from explorers.display import Explorer, Reasons, View, legend_above, panel, row, slider
from explorers.one_draw import DECIMALS, NO_BETTER, Draw, ideal, verdict
from fim_lib.model import surface

BLUE, RED, GREEN = fim.plotting.COLOURS[:3]
KINDS = {"STAR": "star", "reflect only": "reflect", "half and half": "split", "none": "none"}
SIDES = ("transmit", "reflect")  # in the order of Φ's sectors
SPLIT_STEP = 0.001  # of a slider; a smaller share than this counts as none


class Splitting(Explorer):
    """The user sets the RIS, the heights stay at the best found, and the closed form does the rest."""

    def __init__(self, profile: str) -> None:
        self.system = system = ideal(fim.Study(profile).system)
        self.solved = lru_cache(1000)(Draw)
        self.kind = widgets.Dropdown(options=KINDS, value=system.ris, description="RIS")
        loss = system.blockage_db
        self.blockage = slider("Blockage (dB)", loss, 0, max(80, loss), 1.0)
        self.gain, self.draw = slider("Power gain", 1, 0, 2, 0.05), slider("Draw", 0, 0, 99, 1)
        self.optimise = widgets.Button(description="Optimise", button_style="primary")
        elements = range(system.ris_elements)
        self.splits = [slider(f"Split {k}", 0.5, 0, 1, SPLIT_STEP) for k in elements]
        self.phases = [
            slider(f"{side.capitalize()} {k}", 0, -180, 180, 0.1)
            for side in SIDES
            for k in elements
        ]
        self.star_splits = [0.5 for _ in elements]  # kept while another RIS fixes the sliders
        transmit, reflect = self.phases_by_side()
        self.by_hand = [
            row(*self.splits, title="Share of the power that each element reflects"),
            row(*transmit, title="Phase on either side, in degrees"),
            row(*reflect),
        ]
        top = row(self.kind, self.blockage, self.gain, self.draw, self.optimise)
        super().__init__([top, *self.by_hand])

    def update(self, changed: widgets.Widget | None) -> View:
        system = self.system.replace(ris=self.kind.value, blockage_db=self.blockage.value)
        if changed in self.splits and system.splits_energy:
            self.star_splits = [split.value for split in self.splits]
        self.follow_wiring(system)
        draw = self.solved(system, self.draw.value)
        idle = {}
        if changed is self.optimise and system.has_ris:
            if not draw.optimise(self.allocation(draw)):
                idle[self.optimise] = NO_BETTER
            self.move_sliders(system, draw.best.scattering.values[0, ..., 0, 0])
        metrics, best = draw.evaluate(self.allocation(draw)), draw.best_efficiency
        mine, share = metrics.energy_efficiency.item(), np.mean([s.value for s in self.splits])
        panels, ris = [rates(system, metrics), site(draw)], "No RIS"
        if system.has_ris:
            panels.insert(0, self.efficiency_by_split(draw, share, mine, best))
            ris = f"RIS: {self.kind.label}, reflected share {share:.2f}"
            ris += f", power gain {self.gain.value:g}"
        settings = (
            f"{ris}, direct paths blocked by {system.blockage_db:g} dB, channel draw "
            f"{self.draw.value}. Energy efficiency in bit/J/Hz:"
        )
        numbers = [f"yours {mine:.{DECIMALS}f}", f"best found {best:.{DECIMALS}f}"]
        idle |= self.idle(system, metrics)
        return View(settings, numbers, panels, *verdict(metrics), self.greyed(system), idle)

    def greyed(self, system: fim.System) -> Reasons:
        """The controls that this RIS does not have."""
        if not system.has_ris:
            return dict.fromkeys([self.gain, self.optimise], "Needs a RIS.")
        if system.splits_energy:
            return {}
        greyed = dict.fromkeys(self.splits, f"Fixed by “{self.kind.label}”.")
        wired = surface.wiring(system, 1)[..., 0, 0].tolist()
        for side, phases, wires in zip(SIDES, self.phases_by_side(), wired, strict=True):
            unwired = [phase for phase, wire in zip(phases, wires, strict=True) if not wire]
            greyed |= dict.fromkeys(unwired, f"This element cannot {side}.")
        return greyed

    def idle(self, system: fim.System, metrics: xr.Dataset) -> dict[widgets.Widget, str]:
        """The sliders that the user's EE does not depend on, as the others stand."""
        if not self.gain.value:
            return dict.fromkeys([*self.splits, *self.phases], "Idle: the power gain is 0.")
        reflected = np.array([split.value for split in self.splits])
        each_side = SIDES, self.phases_by_side(), (1 - reflected, reflected), sides(system)
        idle = {}
        for side, phases, shares, (*_, users) in zip(*each_side, strict=True):
            served = metrics.rate.isel(user=users).any()
            for phase, share in zip(phases, shares, strict=True):
                if share < SPLIT_STEP:
                    idle[phase] = f"Idle: the element {side}s nothing."
                elif not served:
                    idle[phase] = "Idle: no user on this side is served."
        return idle

    def phases_by_side(self) -> tuple[list[widgets.FloatSlider], ...]:
        """The sliders of the transmit phases, and those of the reflect phases."""
        return self.phases[: len(self.splits)], self.phases[len(self.splits) :]

    def follow_wiring(self, system: fim.System) -> None:
        """Show the splits that this RIS fixes, and no element's sliders if there is no RIS."""
        _, reflects = surface.wiring(system, 1)[..., 0, 0].tolist()
        shares = self.star_splits if system.splits_energy else reflects
        for split, share in zip(self.splits, shares, strict=True):
            split.value = share
        for box in self.by_hand:
            box.layout.display = None if system.has_ris else "none"

    def move_sliders(self, system: fim.System, entries: np.ndarray) -> None:
        """Set the controls to the passive surface with the diagonals `entries`, (2, K)."""
        self.gain.value = 1
        greyed = self.greyed(system)
        for phase, value in zip(self.phases, np.angle(entries, deg=True).flat, strict=True):
            phase.value = phase.value if phase in greyed else value
        if system.splits_energy:
            self.star_splits = np.minimum(abs(entries[1]) ** 2, 1).tolist()
        self.follow_wiring(system)

    def scattering(self, system: fim.System, reflected: np.ndarray) -> xr.DataArray:
        """Φ with the sliders' phases and gain, for reflected shares (draw, K)."""
        phases = np.radians([phase.value for phase in self.phases]).reshape(2, -1)
        angles = torch.tensor(np.arcsin(reflected**0.5)), torch.tensor(phases)
        blocks = self.gain.value**0.5 * surface.diagonal_scattering(system, *angles)
        return xr.DataArray(blocks.numpy(), dims=("draw", "sector", "group", "row", "column"))

    def allocation(self, draw: Draw) -> xr.Dataset:
        """What the controls stand for."""
        reflected = np.array([[split.value for split in self.splits]])
        return draw.completed(draw.best.height, self.scattering(draw.system, reflected))

    def efficiency_by_split(self, draw: Draw, share: float, mine: float, best: float) -> Figure:
        """The user's EE and, for a STAR surface, that of giving all elements the same split."""
        axes, system = panel("Energy efficiency against the split"), draw.system
        axes.plot(share, mine, "o", color=BLUE, ms=6, label="yours", clip_on=False, zorder=3)
        axes.axhline(best, color="black", lw=0.7, label="best found")
        if system.splits_energy:
            shares = np.linspace(0, 1, 41)
            copies = {"draw": [0] * len(shares)}
            channels = draw.channels.isel(copies).drop_vars("draw")
            reflected = shares[:, None].repeat(system.ris_elements, 1)
            surfaces = draw.best[["height"]].isel(copies).drop_vars("draw")
            surfaces["scattering"] = self.scattering(system, reflected)
            swept = fim.evaluate(system, channels, fim.closed_form(system, channels, surfaces))
            axes.plot(shares, swept.energy_efficiency, color=GREEN, label="equal splits")
        axes.set(xlabel="Mean reflected share (0 to 1)", ylabel="EE (bit/J/Hz)", xlim=(0, 1))
        axes.set(ymargin=0.1, xticks=[0, 0.5, 1])
        legend_above(axes)
        return axes.figure


def sides(system: fim.System) -> list[tuple[str, str, str, np.ndarray]]:
    """The name, colour, marker and users of each side."""
    transmit, reflect = np.split(np.arange(system.users), [system.users_transmit])
    return [("transmit side", BLUE, "o", transmit), ("reflect side", RED, "s", reflect)]


def site(draw: Draw) -> Figure:
    """The users around the RIS."""
    system, x, y = draw.system, draw.channels.user_x.values[0], draw.channels.user_y.values[0]
    (bs_x, bs_y, _), (ris_x, ris_y, _), (centre_x, centre_y, _) = system.positions_m
    axes = panel(f"Users; the base station is at ({bs_x:g}, {bs_y:g})")
    reach = 1.2 * system.user_max_distance_m
    for label, colour, marker, users in sides(system):
        axes.plot(x[users], y[users], marker, color=colour, ms=5, label=label)
    for user, place in enumerate(zip(x, y, strict=True)):
        axes.annotate(user, place, xytext=(4, 3), textcoords="offset points")
    if system.has_ris:
        axes.axhline(ris_y, color="0.6", lw=0.7, ls=":")
        axes.plot(ris_x, ris_y, "_", color="black", ms=12, mew=3, label="RIS")
    axes.update_datalim([(centre_x + d, centre_y + d) for d in (-reach, reach)])
    axes.set(xlabel="x (m)", ylabel="y (m)", xmargin=0.02, ymargin=0.02)
    legend_above(axes)
    return axes.figure


def rates(system: fim.System, metrics: xr.Dataset) -> Figure:
    """Each user's rate over all subcarriers."""
    axes, rate = panel("Rate of each user"), metrics.rate.sum("subcarrier").values
    for label, colour, _, users in sides(system):
        axes.bar_label(axes.bar(users, rate[users], color=colour, label=label), fmt="%.1f")
    axes.set(xlabel="User", ylabel="Rate (bit/s/Hz)", xticks=range(system.users), ymargin=0.15)
    legend_above(axes)
    return axes.figure
