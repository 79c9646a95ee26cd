"""`agent="unfolded"`: three of the solver's iterations, with a learned start and learned steps.

Every weight is shared over users, subcarriers, elements and antennas, so one policy fits any size.
Training follows the gradient of the objective through the model. docs/solvers.md has the details.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from fim_lib.learning.agent import Adam
from fim_lib.learning.draws import Draws
from fim_lib.learning.history import OUTCOMES, History, mean_outcomes
from fim_lib.learning.settings import Training
from fim_lib.model import datasets, physics
from fim_lib.model.channels import estimate_arrays
from fim_lib.model.memory import require_memory
from fim_lib.model.metrics import score
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System
from fim_lib.model.tensors import phasor
from fim_lib.solvers import selection
from fim_lib.solvers.closed_form import closed_form, closed_form_obstacle, moves
from fim_lib.solvers.solve import decide

STARTS, LAYERS, FEATURES, HIDDEN = 12, 3, 6, 16
RATE_FACTOR = 200  # Its few weights are of order one, so Adam steps by this times the actor's rate.
SHARPNESS = 200  # Of the soft maximum over the starts' log objective.
SHAPES = {
    "inner": (FEATURES, HIDDEN),
    "outer": (HIDDEN, STARTS),
    "start_height": (STARTS,),
    "start_phase": (STARTS,),
    "height_step": (LAYERS, STARTS),
    "surface_step": (LAYERS - 1, STARTS),
    "exponent": (LAYERS, STARTS),
}


def initial_weights(seed: int) -> Tensor:
    """The policy before learning: spread-out starts, plain steps, and random biases to users."""
    generator = torch.Generator().manual_seed(seed)
    parts = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in SHAPES.items()}
    for name in ("inner", "outer"):
        parts[name].normal_(0, SHAPES[name][0] ** -0.5, generator=generator)
    parts["start_height"] += torch.linspace(-2, 2, STARTS)
    parts["start_phase"] += torch.tensor([0.0, 2.0, -2.0]).repeat(STARTS // 3)
    return torch.cat([part.flatten() for part in parts.values()])


def _require_closed_form(system: System) -> None:
    if obstacle := closed_form_obstacle(system):
        raise ValueError(f"agent='unfolded' ends in the closed form, which {obstacle} rules out")


def _shares(system: System, channels: Channels, gain: Tensor, w: dict[str, Tensor]) -> Tensor:
    """How each start divides each subcarrier among the users, (D, S, U, N)."""
    total = gain[:, 0].log()
    relative = total - total.amax(1, keepdim=True)
    direct = moves.path_power(channels.direct)[:, 0] / gain[:, 0]
    side = 2.0 * physics.user_sector(system)[:, None].to(total) - 1
    features = (relative, direct, relative.mean(2, True), direct.mean(2, True), side, side**2)
    bias = (torch.stack(torch.broadcast_tensors(*features), -1) @ w["inner"]).tanh() @ w["outer"]
    return (2 * (relative[..., None] + bias)).movedim(-1, 1).softmax(2)


def _first_surface(system: System, channels: Channels, height: Tensor, weight: Tensor) -> Tensor:
    """The gradient at Φ = 0 of the gains of all links, each times its `weight` (D, S, U, N)."""
    direct, bs_ris = (physics.array_response(paths, height) for paths in channels[:2])
    towards = torch.einsum("dsknm,dsunm->dsunk", bs_ris, direct.conj())
    on_side = physics.user_sector(system)[:, None] == torch.arange(2)
    leaving = (weight[..., None] * channels.ris_user)[:, :, :, :, None] * on_side[:, None, :, None]
    blocks = (system.groups, system.group_size)
    towards, leaving = towards.unflatten(-1, blocks), leaving.unflatten(-1, blocks)
    return torch.einsum("dsunzgi,dsungj->dszgij", leaving, towards)


def unfold(system: System, channels: Channels, weights: Tensor) -> tuple[Allocation, Tensor]:
    """The best start's allocation, with S = 1, and the objective (D, S) of every start."""
    parts = weights.split([math.prod(shape) for shape in SHAPES.values()])
    w = {name: part.view(shape) for (name, shape), part in zip(SHAPES.items(), parts, strict=True)}
    grid = moves.make_grid(system, channels, moves.grid_size(system))
    gains, span = moves.mean_gain(channels) + 1e-100, system.morphing_range_wavelengths
    shares = _shares(system, channels, gains, w)
    height = span * w["start_height"].sigmoid()[:, None].expand(len(gains), -1, system.antennas)
    blocks = _first_surface(system, channels, height, shares / gains)
    scattering = moves.align(system, blocks * phasor(w["start_phase"]).view(-1, 1, 1, 1, 1))
    user, gain = moves.strongest(gains, shares / gains)

    def link_weights(gain: Tensor, layer: int) -> Tensor:
        """ω, in place of water-filling. Exponent 0 is its form at high SNR, and 1 at low."""
        share = (w["exponent"][layer, :, None] * gain.log()).softmax(-1)
        return system.static_power_w / 3 * (share + 1e-12) / gain

    weight = link_weights(gain, 0)
    for layer in range(LAYERS):
        if span:
            fields = moves.grid_fields(system, channels, grid, scattering, user, weight)
            peak = moves.best_heights(system, grid, fields)
            height = torch.lerp(height, peak, 1 + w["height_step"][layer, :, None]).clamp(0, span)
        links = moves.links_at(system, channels, height, scattering)
        user, gain = moves.strongest(links.gain)
        if layer + 1 < LAYERS:
            weight = link_weights(gain + 1e-100, layer + 1)
            if system.has_ris:
                gradient = moves.surface_gradient(system, channels, links, user, weight)
                step = 1 + w["surface_step"][layer]
                scattering = moves.move_surface(system, scattering, gradient, step)
    value = moves.gain_weights(system, gain, height)[0]
    top = selection.leaders(value.detach(), 1)
    best = (selection.pick(part.detach(), top) for part in (links.rows, height, scattering))
    return closed_form(system, *best), value


@dataclass(frozen=True, eq=False)
class UnfoldedPolicy:
    """The unfolded iterations as a method, for a system of any size."""

    weights: Tensor

    def __call__(self, system: System, channels: xr.Dataset) -> xr.Dataset:
        def rule(tensors: Channels) -> Allocation:
            _require_closed_form(system)
            return unfold(system, tensors, self.weights)[0]

        return decide(system, channels, rule, 2 * STARTS)


class UnfoldedTrainer:
    """An episode is one new draw, and every `batch_size` episodes make one step of Adam."""

    def __init__(
        self, system: System, training: Training, seeds: Sequence[int], rates: Sequence[float]
    ) -> None:
        _require_closed_form(system)
        self.system, self.training, self.seeds, self.rates = system, training, seeds, rates
        self.device, self.done, self.draws = torch.device("cpu"), 0, Draws(system, training)
        per_draw = datasets.bytes_per_draw(system, self.draws.trained(0, slice(0, 1)))
        draws = max(LAYERS * min(training.batch_size, training.episodes), training.score_draws)
        logs = 8 * len(seeds) * training.episodes * len(OUTCOMES)
        require_memory(STARTS * draws * per_draw + logs, "training")
        self.history = History(system, training, len(seeds))
        self.weights = torch.stack([initial_weights(seed) for seed in seeds])
        self.optimisers = torch.nn.ModuleList(Adam({"": w}, 0, beta2=0.99) for w in self.weights)

    @property
    def finished(self) -> bool:
        """Whether every episode has been played."""
        return self.done == self.training.episodes

    def episode(self) -> None:
        """Count one draw; learn if it completes a batch, and score if that is due."""
        self.done, history = self.done + 1, self.history
        for run, seed in enumerate(self.seeds):
            if self.done % self.training.batch_size == 0 or self.finished:
                self._update(run)
            if self.done in history.scored:
                outcomes = self._play(self.draws.scored(seed, self.done), self.weights[run])[0]
                history.scores[history.scored.index(self.done), run] = outcomes.mean(0)
        history.healthy += self.weights.isfinite().all(1)

    def state(self) -> dict[str, Tensor]:
        """The tensors that, with `done`, are a complete checkpoint."""
        return {"weights": self.weights, **self.optimisers.state_dict(), **self.history.state()}

    def results(self) -> xr.Dataset:
        """The history over `run`, with each run's `weights`."""
        return self.history.dataset(self.weights)

    def _play(self, arrays: datasets.Arrays, weights: Tensor) -> tuple[Tensor, Tensor]:
        """(D, OUTCOMES) on the true channels, and each start's objective on the estimate."""
        true, seen = (
            datasets.channels_from_arrays(self.system, values).map(lambda x: x[:, None])
            for values in (arrays, estimate_arrays(self.system, arrays))
        )
        allocation, value = unfold(self.system, seen, weights)
        return mean_outcomes(self.system, score(self.system, true, allocation), len(value)), value

    @torch.enable_grad()
    def _update(self, run: int) -> None:
        size = self.training.batch_size
        draws = slice((self.done - 1) // size * size, self.done)
        weights = self.weights[run].clone().requires_grad_()
        outcomes, value = self._play(self.draws.trained(self.seeds[run], draws), weights)
        self.history.log[draws, run] = torch.cat([outcomes, outcomes[:, :1]], 1)  # The reward too.
        if not value.requires_grad:  # A rigid array with no RIS leaves nothing to learn.
            return
        # Only starts that nearly win are taught, so they stay different.
        loss = -(SHARPNESS * (value + 1e-100).log()).logsumexp(1).mean() / SHARPNESS
        gradient = torch.autograd.grad(loss, weights)[0].nan_to_num(0, 0, 0)
        gradient = gradient / (gradient.norm() + 1e-12)  # A height that jumps makes a spike.
        adam: Any = self.optimisers[run]
        adam.rate.fill_(RATE_FACTOR * self.rates[run] * (1 - draws.start / self.training.episodes))
        adam.descend({"": self.weights[run]}, [gradient])
