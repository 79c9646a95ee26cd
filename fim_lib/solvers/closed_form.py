"""The optimal α and w of problem (3) for given heights and surface (see docs/solvers.md)."""

import math

import torch
from torch import Tensor

from fim_lib.model.physics import Allocation
from fim_lib.model.system import System
from fim_lib.model.tensors import squared


def efficiency(system: System, gain: Tensor, power_w: Tensor, circuit_w: Tensor) -> Tensor:
    """EE (...,) of parallel links with gains over noise (..., N) and powers (..., N)."""
    rate = (gain * power_w).log1p().sum(-1) / math.log(2)
    return rate / (circuit_w + power_w.sum(-1) / system.amplifier_efficiency)


def water_fill(system: System, gain: Tensor, circuit_w: Tensor) -> tuple[Tensor, Tensor]:
    """The powers (..., N) in W that maximise EE on gains (..., N), and that EE.

    Dinkelbach's iteration on p_n = clip(η/(EE·ln 2) − 1/G_n, 0, P_max). A total budget that binds
    lowers the common level. The powers are optimal, so EE's gradient needs none through them.
    """
    with torch.no_grad():
        floor = 1 / gain.clamp(min=1e-30)
        lowest = floor.amin(-1, keepdim=True)
        floor = floor - lowest  # Keeps P_max from vanishing in rounding beside a large 1/G.
        ceiling = torch.full_like(lowest, math.inf)
        if system.power_budget == "total":
            count = torch.arange(1, gain.shape[-1] + 1, device=gain.device)
            levels = (system.max_power_w + floor.sort(-1).values.cumsum(-1)) / count
            ceiling = levels.amin(-1, keepdim=True)

        def fill(level: Tensor) -> Tensor:
            return (torch.minimum(level, ceiling) - floor).clamp(0, system.max_power_w)

        typical = system.amplifier_efficiency * circuit_w[..., None] / gain.shape[-1]
        power = fill(typical / 4 + (typical * lowest).sqrt())
        best = efficiency(system, gain, power, circuit_w)
        gain_to_go_on = 1 + 16 * torch.finfo(gain.dtype).eps
        for _ in range(100):
            trial = fill(system.amplifier_efficiency / (best[..., None] * math.log(2)) - lowest)
            value = efficiency(system, gain, trial, circuit_w)
            better = value > best * gain_to_go_on
            if not better.any():
                break
            power = torch.where(better[..., None], trial, power)
            best = torch.where(better, value, best)
        power = power * (gain > 0)
    return power, efficiency(system, gain, power, circuit_w)


def closed_form(system: System, rows: Tensor, height: Tensor, scattering: Tensor) -> Allocation:
    """Give each subcarrier to its strongest user, with a maximum-ratio beam and water-filled power.

    `rows` (..., U, N, M) are the channel rows at `height` and `scattering`. The result is optimal
    where `closed_form_obstacle` finds nothing.
    """
    strength = squared(rows).sum(-1)
    gain, strongest = strength.max(-2)
    power, _ = water_fill(system, gain, system.circuit_power(height))
    users = torch.arange(rows.shape[-3], device=rows.device)[:, None]
    assigned = ((users == strongest[..., None, :]) & (power[..., None, :] > 0)).to(gain)
    scale = assigned * (power.sqrt() * torch.where(gain > 0, gain, 1.0).rsqrt())[..., None, :]
    return Allocation(height, rows.conj() * scale[..., None], assigned, scattering)


def closed_form_obstacle(system: System) -> str | None:
    """The setting under which the closed form is not optimal, or None."""
    if system.min_rate:
        return f"min_rate={system.min_rate}"
    if system.access == "sdma" and system.users_per_subcarrier > 1:
        return "access='sdma'"
    return None
