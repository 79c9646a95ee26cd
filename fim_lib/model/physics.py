"""From heights and scattering matrices to each user's channel row (Section II).

Every function takes any leading batch axes, written `...`, and broadcasts over them. Sizes are
U users, N subcarriers, M antennas, K elements in G groups of B, and P or L paths.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fim_lib.model.parameters import Parameters
from fim_lib.model.tensors import phasor, product


class Paths(NamedTuple):
    """The paths from the FIM to R receivers, which are users or RIS elements."""

    gain: Tensor  # (..., R, N, P), amplitude over the noise amplitude
    steering: Tensor  # (..., R, P, M), the steering vector of the flat array
    slope: Tensor  # (..., R, P), radians of phase per wavelength of height
    direction: Tensor  # (..., R, P, 3), the unit vector along which each path leaves


class Channels(NamedTuple):
    """Channels as tensors, scaled so that the noise power is 1."""

    direct: Paths
    bs_ris: Paths
    ris_user: Tensor  # (..., U, N, K)
    data: dict[str, Tensor]  # the dataset's further variables

    def map(self, function: Callable[[Tensor], Tensor]) -> "Channels":
        """Apply `function` to every tensor, for example `lambda x: x[:, None]` to add an axis."""
        direct, bs_ris = (Paths(*map(function, paths)) for paths in (self.direct, self.bs_ris))
        data = {name: function(values) for name, values in self.data.items()}
        return Channels(direct, bs_ris, function(self.ris_user), data)


class Allocation(NamedTuple):
    """The variables of problem (3)."""

    height: Tensor  # (..., M), wavelengths
    beam: Tensor  # (..., U, N, M), √W
    assigned: Tensor  # (..., U, N), α as 0.0 or 1.0
    scattering: Tensor  # (..., 2, G, B, B), the transmit and then the reflect sector


def antenna_positions(system: Parameters) -> tuple[Tensor, Tensor]:
    """x and z of each antenna in wavelengths, both (M,); x runs fastest."""
    index = torch.arange(system.antennas)
    x, z = index % system.antennas_x, index // system.antennas_x
    return x.double() * system.spacing_wavelengths, z.double() * system.spacing_wavelengths


def make_paths(system: Parameters, gain: Tensor, azimuth: Tensor, elevation: Tensor) -> Paths:
    """Paths from gains (..., R, N, P) and the angles φ and θ in radians, both (..., R, P).

    Antenna m has phase 2π(x_m sinθ cosφ + y_m sinθ sinφ + z_m cosθ). The part in x and z is fixed
    here, and `array_response` adds the part in y.
    """
    x, z = (2 * math.pi * position.to(azimuth) for position in antenna_positions(system))
    sine, across = elevation.sin(), azimuth.sin()
    along = sine * azimuth.cos(), sine * across, elevation.cos()
    phase = along[0][..., None] * x + along[2][..., None] * z
    return Paths(gain, phasor(phase), 2 * math.pi * sine * across, torch.stack(along, dim=-1))


def array_response(paths: Paths, height: Tensor) -> Tensor:
    """Σ_p γ_p v(y, φ_p, θ_p), (..., R, N, M): g for users, and H's columns for RIS elements."""
    steering = paths.steering * phasor(paths.slope[..., None] * height[..., None, None, :])
    return product(paths.gain, steering)


def user_sector(system: Parameters, device: torch.device | None = None) -> Tensor:
    """(U,): 0 for a user on the transmit side and 1 on the reflect side."""
    return (torch.arange(system.users, device=device) >= system.users_transmit).long()


def through_surface(system: Parameters, ris_user: Tensor, scattering: Tensor) -> Tensor:
    """(Φˢ)ᴴ h for every user and subcarrier, (..., U, N, K), s being the user's sector."""
    transmits = user_sector(system, scattering.device)[:, None, None, None] == 0
    transmit, reflect = scattering.conj().split(1, dim=-4)
    blocks = torch.where(transmits, transmit, reflect)  # Unlike indexing, this keeps the layout.
    if blocks.shape[-1] == 1:
        return ris_user * blocks[..., None, :, 0, 0]
    grouped = ris_user.unflatten(-1, blocks.shape[-3:-1]).transpose(-3, -2)  # (..., U, G, N, B)
    return product(grouped, blocks).transpose(-3, -2).flatten(-2)


def combine(
    system: Parameters, direct: Tensor, bs_ris: Tensor, ris_user: Tensor, scattering: Tensor
) -> Tensor:
    """The rows hᴴ Φˢ Hᴴ + gᴴ of (1), (..., U, N, M), from g (..., U, N, M) and H (..., K, N, M)."""
    if not system.has_ris:
        return direct.conj()
    weights = through_surface(system, ris_user, scattering)
    cascaded = product(weights.transpose(-3, -2), bs_ris.transpose(-3, -2))
    return (direct + cascaded.transpose(-3, -2)).conj()


def channel_rows(
    system: Parameters, channels: Channels, height: Tensor, scattering: Tensor
) -> Tensor:
    """Each user's channel row in (1) over the noise amplitude, (..., U, N, M)."""
    direct = array_response(channels.direct, height)
    bs_ris = array_response(channels.bs_ris, height) if system.has_ris else direct
    return combine(system, direct, bs_ris, channels.ris_user, scattering)
