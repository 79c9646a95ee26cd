"""Two effects that the paper's steering vector leaves out: coupling, and curved wavefronts."""

import math
from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

import fim_lib as fim


class Coupled(fim.System):
    """Isotropic antennas that couple, behind a lossless matching network (Ivrlač and Nossek, 2010).

    Currents i draw the power iᴴCi, where C = (1 − ℓ)·sinc(2π·distance) + ℓ·I, and ℓ is the share
    of a lone antenna's power that turns to heat. With C = LLᵀ, a beam w drives the currents L⁻ᵀw.
    So ‖w‖² is still the power that the amplifiers deliver, and a lone antenna is as in `System`.
    """

    ohmic_loss: float = Field(default=0.01, ge=0, le=1)

    def coupling(self, link: fim.Downlink) -> Tensor:
        """C, (..., M, M)."""
        apart = link.positions[..., :, None, :] - link.positions[..., None, :, :]
        itself = torch.eye(self.antennas).to(apart)
        distance = (apart.square().sum(-1) + itself).sqrt()  # A root has no gradient at zero.
        return itself + (1 - self.ohmic_loss) * (1 - itself) * torch.sinc(2 * distance)

    def rows(self, link: fim.Downlink) -> Tensor:
        rows = super().rows(link)
        currents = torch.linalg.inv(torch.linalg.cholesky(self.coupling(link))).mT
        return rows @ currents[..., None, :, :].to(rows)


class NearField(fim.System):
    """Each path is a spherical wave to a scatterer, which lies along the path's direction.

    Distances count from antenna 0 of the flat array, where a path has the gain that was drawn. So
    the draws are those of the far field, which is the limit as `scatterer_wavelengths` grows.
    """

    scatterer_wavelengths: float = 10.0

    @model_validator(mode="after")
    def _check_distance(self) -> Self:
        sides = [(n - 1) * self.spacing_wavelengths for n in (self.antennas_x, self.antennas_z)]
        reach = math.hypot(*sides, self.morphing_range_wavelengths)
        if self.scatterer_wavelengths <= reach:
            raise ValueError(f"scatterer_wavelengths must exceed the array's reach of {reach:.3g}")
        return self

    def direct(self, link: fim.Downlink) -> Tensor:
        paths = link.channels.direct
        return paths.gain @ _spherical(paths.direction, self.scatterer_wavelengths, link.positions)

    def bs_ris(self, link: fim.Downlink) -> Tensor:
        paths = link.channels.bs_ris
        distance = paths.direction.new_full(
            paths.direction.shape[-2:-1], self.scatterer_wavelengths
        )
        if self.rician_factor:  # The last path is the line of sight, which ends at the RIS.
            distance[-1] = math.dist(*self.positions_m[:2]) / self.wavelength_m
        return paths.gain @ _spherical(paths.direction, distance[:, None], link.positions)


def _spherical(direction: Tensor, distance: Tensor | float, positions: Tensor) -> Tensor:
    """(r/d)·exp(2πj(r − d)), (..., R, P, M), where d runs from an antenna to the point r·direction."""
    along = direction @ positions.mT[..., None, :, :]
    gap = 2 * distance * along - positions.square().sum(-1)[..., None, None, :]  # r² − d²
    length = (distance**2 - gap).sqrt()
    lead = gap / (distance + length)  # r − d, which a subtraction would lose at a large r
    return torch.polar(distance / length, 2 * math.pi * lead)
