"""Which scattering matrices a RIS can take: (3g), its wiring, and its hardware limits."""

import math

import torch
from torch import Tensor

from fim_lib.model.parameters import Parameters
from fim_lib.model.tensors import phasor, product, squared


def wiring(system: Parameters, block_size: int, device: torch.device | None = None) -> Tensor:
    """Which entries of blocks (2, G, B, B) may be non-zero, for the RIS type and group size."""
    element = torch.arange(system.ris_elements, device=device).view(-1, block_size)
    group = element // system.group_size
    connected = group[:, :, None] == group[:, None, :]
    transmits = element[:, :, None] < system.ris_elements // 2
    if system.ris == "split":
        return torch.stack([connected & transmits, connected & ~transmits])
    return torch.stack([connected & (system.ris != "reflect"), connected])


def quantise_phase(phase: Tensor, bits: int | None) -> Tensor:
    """The nearest multiple of 2π/2^bits; the phase itself if `bits` is None."""
    if bits is None:
        return phase
    step = 2 * math.pi / 2**bits
    return (phase / step).round() * step


def diagonal_scattering(system: Parameters, split: Tensor, phases: Tensor) -> Tensor:
    """Feasible 1×1 blocks (..., 2, K, 1, 1) from split angles (..., K) and phases (..., 2, K).

    An element transmits cos(split) and reflects sin(split) of the amplitude, unless the RIS type
    fixes its side. Phases in radians are moved to the nearest that the hardware can take.
    """
    phases = quantise_phase(phases, system.phase_bits)
    amplitude = torch.stack([split.cos(), split.sin()], dim=-2)
    if not system.splits_energy:
        amplitude = wiring(system, 1, split.device)[..., 0, 0].to(split).expand_as(amplitude)
    elif system.coupled_phases and system.phase_bits == 1:
        # 0 and π are never a quarter turn apart, so an element serves one side only.
        transmits = amplitude[..., 0, :].abs() > amplitude[..., 1, :].abs()
        amplitude = torch.stack([transmits, ~transmits], dim=-2).to(split)
    elif system.coupled_phases:
        transmit, reflect = phases.unbind(-2)
        leads = ((reflect - transmit).sin() >= 0).to(split)
        phases = torch.stack([transmit, transmit + (leads - 0.5) * math.pi], dim=-2)
    return (amplitude * phasor(phases))[..., None, None]


def nearest_scattering(system: Parameters, blocks: Tensor) -> Tensor:
    """Feasible blocks near any complex `blocks` (..., 2, G, B, B), where B is the group size.

    Without hardware limits this is the nearest one: the polar factor of each [Φᵀ; Φᴿ].
    """
    if system.group_size == 1:
        entries = blocks[..., 0, 0]
        transmit, reflect = entries.abs().unbind(-2)
        return diagonal_scattering(system, torch.atan2(reflect, transmit), entries.angle())
    allowed = wiring(system, system.group_size, blocks.device)
    if system.splits_energy:
        left, _, right = torch.linalg.svd(torch.cat(blocks.unbind(-4), -2), full_matrices=False)
        return torch.stack((left @ right).chunk(2, dim=-2), dim=-4)
    left, _, right = torch.linalg.svd((blocks * allowed).sum(-4, keepdim=True))
    return (left @ right) * allowed


def excess(system: Parameters, scattering: Tensor) -> dict[str, Tensor]:
    """How far Φ is from (3g), and from each hardware limit that the system has; each (..., 1)."""
    if not system.has_ris:
        return {}
    # (3g) is Σ_s ΦˢᴴΦˢ = I per block. Its excess is the largest error, or entry with no wire.
    size = scattering.shape[-1]
    gram = squared(scattering) if size == 1 else product(scattering.mH, scattering)
    worst = (gram.sum(-4) - torch.eye(size, device=scattering.device)).abs().amax((-3, -2, -1))
    if size > 1 or not system.splits_energy:
        stray = scattering.abs() * ~wiring(system, size, scattering.device)
        worst = torch.maximum(worst, stray.amax((-4, -3, -2, -1)))
    each = {"scattering": worst}
    if system.phase_bits:  # The distance to the same amplitude at an allowed phase.
        nearest = scattering.abs() * phasor(quantise_phase(scattering.angle(), system.phase_bits))
        each["phase_bits"] = (scattering - nearest).abs().amax((-4, -3, -2, -1))
    if system.coupled_phases:  # Re(Φᵀ conj Φᴿ) is 0 when the phases are a quarter turn apart.
        transmit, reflect = scattering.unbind(-4)
        each["coupled_phases"] = (transmit * reflect.conj()).real.abs().amax((-3, -2, -1))
    return {name: value[..., None] for name, value in each.items()}
