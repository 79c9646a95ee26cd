"""The optimal α and w of problem (3) for given heights and surface (see docs/solvers.md)."""

import inspect
import math
from functools import lru_cache

import torch
from torch import Tensor

from fim_lib.model.datasets import channels_from_arrays
from fim_lib.model.fading import draw_arrays
from fim_lib.model.metrics import Downlink
from fim_lib.model.physics import Allocation, channel_rows
from fim_lib.model.system import System
from fim_lib.model.tensors import squared

# What the proof covers. List a new setting, value or constraint only once it covers that too.
ANY_VALUE = """
    users_transmit users_reflect antennas_x antennas_z ris_elements subcarriers group_size
    max_users_per_subcarrier wavelength_m spacing_wavelengths morphing_range_wavelengths max_power_w
    amplifier_efficiency bs_static_power_w ris_static_power_w ris_element_power_w antenna_power_w
    noise_density_dbm_hz subcarrier_bandwidth_hz paths ris_paths ris_distance_m bs_position_m
    ris_position_m user_centre_m user_min_distance_m user_max_distance_m ris_path_loss_exponent
    direct_path_loss_exponent blockage_db rician_factor separate_angles estimation_error
    sic_residual phase_bits coupled_phases morphing_power_w
""".split()  # noqa: SIM905
ONLY_VALUES: dict[str, tuple] = {
    "access": ("noma", "noma_as_printed", "oma", "sdma"),  # SDMA only with one user a subcarrier
    "objective": ("energy_efficiency", "sum_rate"),
    "ris": ("star", "reflect", "split", "none"),
    "power_budget": ("per_subcarrier", "total"),
    "user_weights": (None,),
    "min_rate": (0,),
}
CONSTRAINTS = "sic users_per_subcarrier power height binary scattering phase_bits coupled_phases"
PROBE = dict(antennas_x=2, antennas_z=1, ris_elements=2, group_size=1, subcarriers=2)


def link_objective(system: System, gain: Tensor, power_w: Tensor, circuit_w: Tensor) -> Tensor:
    """The sum rate or else the EE (...,) of parallel links, from gains and powers (..., N)."""
    rate = (gain * power_w).log1p().sum(-1) / math.log(2)
    if system.objective == "sum_rate":
        return rate
    return rate / (circuit_w + power_w.sum(-1) / system.amplifier_efficiency)


def water_fill(system: System, gain: Tensor, circuit_w: Tensor) -> tuple[Tensor, Tensor]:
    """The powers (..., N) in W that maximise `link_objective` on gains (..., N), and its value.

    Dinkelbach's iteration on p_n = clip(η/(EE·ln 2) − 1/G_n, 0, P_max). A total budget that binds
    lowers the common level, and the sum rate takes the highest level that the budget allows. The
    powers are optimal, so the value's gradient needs none through them.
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

        if system.objective == "sum_rate":
            start = ceiling
        else:
            typical = system.amplifier_efficiency * circuit_w[..., None] / gain.shape[-1]
            start = typical / 4 + (typical * lowest).sqrt()
        power = fill(start)
        best = link_objective(system, gain, power, circuit_w)
        gain_to_go_on = 1 + 16 * torch.finfo(gain.dtype).eps
        for _ in range(100):
            trial = fill(system.amplifier_efficiency / (best[..., None] * math.log(2)) - lowest)
            value = link_objective(system, gain, trial, circuit_w)
            better = value > best * gain_to_go_on
            if not better.any():
                break
            power = torch.where(better[..., None], trial, power)
            best = torch.where(better, value, best)
        power = power * (gain > 0)
    return power, link_objective(system, gain, power, circuit_w)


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
    """What keeps the closed form from being known to be optimal for `system`, or None.

    This is an allow-list: a class, setting, value or formula that the proof has not met is named.
    """
    if type(system) is not System:
        return f"the subclass {type(system).__name__}"
    for name, value in system:
        if name not in ANY_VALUE and value not in ONLY_VALUES.get(name, ()):
            return f"{name}={value!r}"
    if system.users_per_subcarrier > 1 and not system.multiple_access.decodes:
        return f"access={system.access!r}"
    methods = tuple(filter(inspect.isfunction, vars(System).values()))
    return None if _model_agrees(system, methods) else "an edited formula of the model"


@lru_cache(maxsize=256)
def _model_agrees(system: System, _methods: tuple) -> bool:
    """Whether the model scores the closed form as `link_objective` does, on one small draw."""
    users = {name: min(getattr(system, name), 2) for name in ("users_transmit", "users_reflect")}
    small = system.model_copy(update=PROBE | users)
    channels = channels_from_arrays(small, draw_arrays(small, 0, slice(0, 1)))
    height = torch.full((1, small.antennas), 0.3, dtype=torch.float64)
    scattering = torch.full((1, 2, small.groups, 1, 1), 0.5 + 0.5j, dtype=torch.complex128)
    rows = channel_rows(small, channels, height, scattering)
    link = Downlink(small, channels, closed_form(small, rows, height, scattering))
    circuit_w = small.static_power_w + small.morphing_power_w * height.sum(-1)
    expected = water_fill(small, squared(rows).sum(-1).amax(-2), circuit_w)[1]
    if small.variables() or not link.excess.keys() <= set(CONSTRAINTS.split()):
        return False
    if small.users_per_subcarrier > 1 and "sic" not in link.excess:
        return False
    return torch.allclose(link.metrics().utility, expected, rtol=1e-9, atol=0)
