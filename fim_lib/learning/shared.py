"""The decision process of `networks="shared"`: features of each part, and nudges to the surfaces.

No feature depends on how users, subcarriers, elements or antennas are numbered, on a phase that a
user's paths have in common, or much on the size of the system.
"""

import math

import torch
from torch import Tensor

from fim_lib.learning.actions import matched_beams
from fim_lib.learning.environment import Environment
from fim_lib.learning.networks import Part
from fim_lib.learning.settings import Training
from fim_lib.model.metrics import Downlink
from fim_lib.model.physics import Allocation, Channels, channel_rows
from fim_lib.model.surface import diagonal_scattering
from fim_lib.model.system import System
from fim_lib.model.tensors import phasor, squared
from fim_lib.solvers.closed_form import closed_form, closed_form_obstacle, water_fill

HEIGHT_STEP, SPLIT_STEP, PHASE_STEP = 0.3, 0.5, 1.5  # the largest nudges: wavelengths, radians
NEARBY = (-1, -1 / 3, 1 / 3, 1)  # the nudges of its height whose effect an antenna sees
EDGE = 0.02  # A split angle stays this far inside its range, or a side would lose its phase.


def split_angle(scattering: Tensor) -> Tensor:
    """Each element's split angle (..., K), from 1×1 blocks (..., 2, K, 1, 1)."""
    transmit, reflect = scattering[..., 0, 0].abs().unbind(-2)
    return torch.atan2(reflect, transmit)


def element_features(link: Downlink, share: Tensor) -> Tensor:
    """(..., K, 9): for each side, how an element's path lines up with the whole channel.

    That is its real part, imaginary part and size; then the path's own power, and the split angle.
    """
    inner = (link.bs_ris[..., None, :, :, :] * link.rows[..., None, :, :]).sum(-1).mT  # U, N, K
    power = squared(link.ris_user) * squared(link.bs_ris).sum(-1).mT[..., None, :, :]

    def by_side(values: Tensor) -> Tensor:
        sides = (share[..., None] * values).sum(-2).tensor_split([link.system.users_transmit], -2)
        return torch.stack([side.sum(-2) for side in sides], -1)

    scattering = link.allocation.scattering
    line_up = by_side(link.ris_user * inner).conj() * phasor(scattering[..., 0, 0].angle().mT)
    scale = line_up.abs().sum(-1, keepdim=True).mean(-2, keepdim=True) + 1e-20
    sizes = torch.cat([line_up.real, line_up.imag, line_up.abs(), by_side(power)], -1) / scale
    return torch.cat([sizes.clamp(-4, 4), split_angle(scattering)[..., None] - math.pi / 4], -1)


def antenna_features(link: Downlink, share: Tensor) -> Tensor:
    """(..., M, 5): what each NEARBY nudge would add to the gain, and the height in its range."""
    system, (height, _, _, scattering) = link.system, link.allocation
    span = system.morphing_range_wavelengths
    tried = torch.stack([height + HEIGHT_STEP * nudge for nudge in NEARBY]).clamp(0, span)
    gained = squared(channel_rows(system, link.channels, tried, scattering)) - squared(link.rows)
    gained = (share[..., None] * gained).sum(-3).mean(-2) * (3 * system.antennas)
    return torch.cat([gained.movedim(0, -1).clamp(-4, 4), height[..., None] / span - 0.5], -1)


def link_features(gain: Tensor) -> Tensor:
    """(..., U·N, 3): whether a user is a subcarrier's strongest, and its gain beside the others."""
    best = gain.amax(-2, keepdim=True)
    each = [
        (gain == best).to(gain) - 0.5,
        gain / best - 0.5,
        (gain / best.mean(-1, keepdim=True)).tanh(),
    ]
    return torch.stack(each, -1).flatten(-3, -2)


class SharedEnvironment(Environment):
    """An observation lists the features of each of `parts`, and an action the entries of each."""

    def __init__(self, system: System, training: Training) -> None:
        obstacle = closed_form_obstacle(system) or (system.group_size > 1 and "group_size > 1")
        if obstacle:
            raise ValueError(f"networks='shared' is not defined under {obstacle}")
        super().__init__(system, training)
        links = system.users * system.subcarriers * (training.actions == "matched")
        parts = {
            "element": Part(system.ris_elements * system.has_ris, 9, 3),
            "antenna": Part(system.antennas * bool(system.morphing_range_wavelengths), 5, 1),
            "link": Part(links, 3, 2),
        }
        self.parts = {name: part for name, part in parts.items() if part.count}
        self.layout = {name: part.count * part.actions for name, part in self.parts.items()}

    def start(self, channels: Channels) -> Downlink:
        """Heights in the middle of their range, and an even split at no phase."""
        system, idle = self.system, super().start(channels).allocation
        phases = idle.scattering[..., 0, 0].real
        surfaces = {
            "height": idle.height + system.morphing_range_wavelengths / 2,
            "scattering": diagonal_scattering(system, phases[:, 0] + math.pi / 4, phases),
        }
        return Downlink(system, channels, idle._replace(**surfaces))

    def apply(self, link: Downlink, action: Tensor) -> Downlink:
        """Nudge the surfaces. The closed form's users and beams are left to `complete`."""
        system, (height, beam, assigned, scattering) = self.system, link.allocation
        entries = zip(self.parts.items(), action.split([*self.layout.values()], -1), strict=True)
        nudge = {name: x.unflatten(-1, (-1, part.actions)).mT for (name, part), x in entries}
        if "antenna" in nudge:
            height = height + HEIGHT_STEP * nudge["antenna"][..., 0, :]
            height = height.clamp(0, system.morphing_range_wavelengths)
        if "element" in nudge:
            phases = scattering[..., 0, 0].angle() + PHASE_STEP * nudge["element"][..., :2, :]
            split = split_angle(scattering) + SPLIT_STEP * nudge["element"][..., 2, :]
            scattering = diagonal_scattering(system, split.clamp(EDGE, math.pi / 2 - EDGE), phases)
        after = Downlink(system, link.channels, Allocation(height, beam, assigned, scattering))
        if "link" in nudge:  # The rows do not depend on these.
            wish, level = nudge["link"].unbind(-2)
            beam, assigned = matched_beams(system, self.training, after.rows, wish, level)
            after.allocation = Allocation(height, beam, assigned, scattering)
        return after

    def observe(self, link: Downlink) -> Tensor:
        """The features of each part in turn, (draw, ·)."""
        gain = squared(link.rows).sum(-1).clamp(min=1e-20)
        # How much a change of gain matters: most for the user who holds the subcarrier, or nearly.
        share = (2 * gain.log()).softmax(-2) / gain
        features = {
            "element": lambda: element_features(link, share),
            "antenna": lambda: antenna_features(link, share),
            "link": lambda: link_features(gain),
        }
        return torch.cat([features[name]().flatten(-2) for name in self.parts], -1)

    def complete(self, channels: Channels, allocation: Allocation) -> Allocation:
        """With the closed form's users and beams, unless the agent chose its own."""
        if "link" in self.parts:
            return allocation
        height, scattering = allocation.height, allocation.scattering
        rows = channel_rows(self.system, channels, height, scattering)
        return closed_form(self.system, rows, height, scattering)

    def baseline(self, first: Allocation, steps: Downlink) -> Tensor:
        """(run, step): the closed form's utility on the surfaces that each step began with."""
        system, decided = self.system, steps.allocation
        rows = channel_rows(
            system, steps.channels, first.height[:, None], first.scattering[:, None]
        )
        gain = squared(torch.cat([rows, steps.rows[:, :-1]], 1)).sum(-1).amax(-2)
        height = torch.cat([first.height[:, None], decided.height[:, :-1]], 1)
        return water_fill(system, gain, system.circuit_power(height))[1]


def make_environment(system: System, training: Training) -> Environment:
    """The environment that goes with `training.networks`."""
    return (SharedEnvironment if training.networks == "shared" else Environment)(system, training)
