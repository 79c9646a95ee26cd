"""Ways to move antennas: a FIM that is slow, and its rivals with as many radio chains.

The rivals get the FIM's travel. A FIM's antennas leave the rigid array by up to the morphing range,
along y. The rivals stay in the plane, whose aperture is the rigid array's and that much more along
both x and z: a square of 1.5 wavelengths for Table I, which holds 4 × 4 ports for selection.
"""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
import xarray as xr
from pydantic import Field
from torch import Tensor

import fim_lib as fim

GAIN = 1e-6  # An exchange of ports must gain this share, so that rounding decides nothing.


class Slow(fim.System):
    """A FIM whose antennas move at most `step_wavelengths` from the last slot's heights."""

    step_wavelengths: float = Field(default=0.1, ge=0)

    def draw(self, draws: int, seed: int, correlation: float | None = None) -> xr.Dataset:
        """The usual channels, after a slot in which the array was flat."""
        flat = ("draw", "antenna"), np.zeros((draws, self.antennas)), {"units": "wavelengths"}
        return super().draw(draws, seed, correlation).assign(last_height=flat)

    def constraints(self, link: fim.Downlink) -> dict[str, Tensor]:
        moved = link.allocation.height - link.data["last_height"]
        excess = torch.cat([moved, -moved], dim=-1) - self.step_wavelengths
        return super().constraints(link) | {"step": excess}


def slots(
    system: fim.System, geometries: Sequence[int], count: int, correlation: float
) -> list[xr.Dataset]:
    """The channels of `count` slots. Each has one draw for each geometry, which is a seed."""
    each = [fim.draw_channels(system, count, seed, correlation) for seed in geometries]
    whole = xr.concat(each, "geometry", coords="all").drop_attrs(deep=False)
    whole = whole.rename(draw="slot").rename(geometry="draw").assign_coords(draw=list(geometries))
    # The attribute gives each slot an estimation error of its own.
    return [whole.isel(slot=slot, drop=True).assign_attrs(seed=slot) for slot in range(count)]


def follow(system: Slow, channels: Sequence[xr.Dataset], effort: float = 1.0) -> xr.Dataset:
    """`solve` in one slot after another, blind to those to come: its metrics and `height`."""
    height = channels[0]["last_height"]
    results = []
    for slot in channels:
        slot = slot.assign(last_height=height)
        chosen = fim.solve(system, slot, effort, start=height.to_dataset(name="height"))
        height = chosen["height"]
        results.append(fim.evaluate(system, slot, chosen).assign(height=height))
    return xr.concat(results, "slot", data_vars="all", coords="minimal", compat="override")


class Movable(fim.System):
    """Antennas anywhere in the aperture, but no nearer to each other than the rigid array's."""

    morphing_range_wavelengths: float = Field(default=0.0, ge=0, le=0)
    travel_wavelengths: float = Field(default=1.0, ge=0)

    @classmethod
    def rival_of(cls, system: fim.System) -> Self:
        """`system` with its morphing range as travel in the plane."""
        travel = system.morphing_range_wavelengths
        return cls(**dict(system) | {"morphing_range_wavelengths": 0, "travel_wavelengths": travel})

    @property
    def aperture(self) -> list[float]:
        """The extent along x and z, in wavelengths."""
        counts = self.antennas_x, self.antennas_z
        return [(n - 1) * self.spacing_wavelengths + self.travel_wavelengths for n in counts]

    def variables(self) -> dict[str, fim.Variable]:
        ends = zip("xz", self.aperture, strict=True)
        return {axis: fim.Variable(("antenna",), 0, end, "wavelengths") for axis, end in ends}

    def positions(self, link: fim.Downlink) -> Tensor:
        at = link.allocation
        return torch.stack(torch.broadcast_tensors(at.x, at.height, at.z), dim=-1)

    def constraints(self, link: fim.Downlink) -> dict[str, Tensor]:
        if self.antennas == 1:
            return super().constraints(link)
        first, second = torch.triu_indices(self.antennas, self.antennas, 1)
        apart = link.positions[..., first, :] - link.positions[..., second, :]
        excess = 1 - apart.square().sum(-1) / self.spacing_wavelengths**2
        return super().constraints(link) | {"spacing": excess}


class Selection(Movable):
    """Each radio chain is switched to one port of a grid that fills the aperture.

    A chain takes the port nearest to its x and z, and the least spacing keeps two off one port. So
    every feasible allocation is a true selection, and none scores as a relaxation would. No gradient
    leads from port to port: use `select` in place of `solve`. Switches and idle ports cost nothing.
    """

    @property
    def ports(self) -> list[int]:
        """The number of ports along x and z. An aperture may fall short of a port by rounding."""
        return [1 + math.floor(end / self.spacing_wavelengths + 1e-9) for end in self.aperture]

    def positions(self, link: fim.Downlink) -> Tensor:
        x, y, z = (super().positions(link) / self.spacing_wavelengths).round().unbind(-1)
        wide, high = self.ports
        port = torch.stack([x.clamp(max=wide - 1), y, z.clamp(max=high - 1)], dim=-1)
        return port * self.spacing_wavelengths


def select(system: Selection, channels: xr.Dataset, effort: float = 1.0) -> xr.Dataset:
    """A method: from the rigid array, move one chain at a time to its best port while that pays.

    Every set of ports that it tries is solved as a rigid array. It trusts an estimate.
    """
    settings = system.model_dump(include=set(fim.System.model_fields))
    rigid = fim.System(**settings | {"estimation_error": 0})
    wide, high = system.ports
    every_port = rigid.replace(antennas_x=wide, antennas_z=high)
    seen = fim.estimate_channels(system, channels).drop_attrs()
    matrices = fim.channel_matrices(every_port, seen).drop_vars("rows", errors="ignore")
    labels = matrices["draw"].values
    matrices = matrices.drop_vars("draw").rename(antenna="port")

    def solved(draw: np.ndarray, ports: np.ndarray) -> xr.Dataset:
        """The allocation and `utility` of these draws (T,), each on its ports (T, M)."""
        chosen = xr.DataArray(ports, dims=("draw", "antenna"))
        some = matrices.isel(draw=xr.DataArray(draw, dims="draw"), port=chosen)
        found = fim.solve(rigid, some, effort)
        metrics = fim.evaluate(rigid, some, found)
        utility = metrics.objective ** (-1 if rigid.goal.minimise else 1)
        return found.assign(utility=utility.where(metrics.feasible, 0), port=chosen)

    draws = np.arange(len(labels))
    row, column = np.divmod(np.arange(system.antennas), system.antennas_x)
    best = solved(draws, np.tile(row * wide + column, (len(draws), 1)))
    # A draw is done when no chain can do better: `settled` counts those in a row that cannot.
    settled = np.full(len(draws), 0 if wide * high > system.antennas else system.antennas)
    chain = 0
    while len(going := draws[settled < system.antennas]):
        now = best["port"].values[going]
        free = np.stack([np.setdiff1d(np.arange(wide * high), used) for used in now])
        tried = now.repeat(free.shape[1], axis=0)
        tried[:, chain] = free.ravel()
        options = solved(going.repeat(free.shape[1]), tried)
        winner = options["utility"].values.reshape(free.shape).argmax(1)
        options = options.isel(draw=np.arange(len(going)) * free.shape[1] + winner)
        pays = options["utility"].values > (1 + GAIN) * best["utility"].values[going]
        for name, values in best.data_vars.items():
            values.values[going[pays]] = options[name].values[pays]
        settled[going] = np.where(pays, 1, settled[going] + 1)
        chain = (chain + 1) % system.antennas
    pitch = system.spacing_wavelengths
    best = best.assign(x=best["port"] % wide * pitch, z=best["port"] // wide * pitch)
    return best.drop_vars(["utility", "port"]).assign_coords(draw=labels).drop_attrs(deep=False)
