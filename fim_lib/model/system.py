"""Every setting of the system. The defaults are Table I; docs/model.md explains the others."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fim_lib.model.settings import Settings

Count = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class System(Settings):
    """A base station with a FIM, a two-sector RIS and their users. Frozen: use `replace`."""

    users_transmit: int = Field(default=2, ge=0, le=4096)
    users_reflect: int = Field(default=2, ge=0, le=4096)
    antennas_x: Count = 2
    antennas_z: Count = 2
    ris_elements: Count = 4
    subcarriers: Count = 4
    max_users_per_subcarrier: Count = 2
    access: Literal["noma", "noma_as_printed", "oma", "sdma"] = "noma"
    min_rate: NonNegative = 0.0  # bit/s/Hz per user, summed over subcarriers

    ris: Literal["star", "reflect", "split", "none"] = "star"
    group_size: Count = 1
    wavelength_m: Positive = 0.03
    spacing_wavelengths: Positive = 0.5
    morphing_range_wavelengths: float = Field(default=1.0, ge=0, le=100)

    max_power_w: Positive = 10.0
    power_budget: Literal["per_subcarrier", "total"] = "per_subcarrier"
    amplifier_efficiency: float = Field(default=0.4, gt=0, le=1)
    bs_static_power_w: Positive = 1.0
    ris_static_power_w: NonNegative = 0.1
    ris_element_power_w: NonNegative = 0.33e-3
    antenna_power_w: NonNegative = 0.0
    noise_density_dbm_hz: float = Field(default=-174.0, ge=-400, le=100)
    subcarrier_bandwidth_hz: Positive = 15e3

    paths: Count = 2
    ris_paths: Count = 2
    ris_distance_m: Positive = 20.0
    user_min_distance_m: Positive = 1.0
    user_max_distance_m: Positive = 5.0
    ris_path_loss_exponent: NonNegative = 2.2
    direct_path_loss_exponent: NonNegative = 3.5
    blockage_db: NonNegative = 40.0
    rician_factor: NonNegative = 0.0  # line-of-sight over scattered power on both RIS hops
    separate_angles: bool = False

    estimation_error: Fraction = 0.0  # share of an estimate's power that is noise
    sic_residual: Fraction = 0.0  # share of a cancelled stream's power that remains
    phase_bits: int | None = Field(default=None, ge=1, le=16)
    coupled_phases: bool = False
    morphing_power_w: NonNegative = 0.0  # per antenna and wavelength of height

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.users == 0:
            raise ValueError("users_transmit and users_reflect are both 0: there is no user")
        if not self.user_min_distance_m <= self.user_max_distance_m < self.ris_distance_m:
            raise ValueError("need user_min_distance_m <= user_max_distance_m < ris_distance_m")
        if self.ris_elements % self.group_size:
            raise ValueError(
                f"group_size={self.group_size} does not divide ris_elements={self.ris_elements}"
            )
        if self.ris == "split" and (self.ris_elements // 2) % self.group_size:
            raise ValueError(f"ris='split' needs group_size={self.group_size} to divide each half")
        if self.group_size > 1 and (self.phase_bits or self.coupled_phases):
            raise ValueError("phase_bits and coupled_phases are defined for group_size=1 only")
        return self

    @property
    def users(self) -> int:
        """U. Transmit-side users come first."""
        return self.users_transmit + self.users_reflect

    @property
    def antennas(self) -> int:
        """M."""
        return self.antennas_x * self.antennas_z

    @property
    def groups(self) -> int:
        """The number of diagonal blocks in each sector's scattering matrix."""
        return self.ris_elements // self.group_size

    @property
    def users_per_subcarrier(self) -> int:
        """The limit in force in (3c)."""
        return 1 if self.access == "oma" else min(self.max_users_per_subcarrier, self.users)

    @property
    def noise_power_w(self) -> float:
        """σ² on one subcarrier."""
        return math.pow(10, (self.noise_density_dbm_hz - 30) / 10) * self.subcarrier_bandwidth_hz

    @property
    def static_power_w(self) -> float:
        """P_T1, the power drawn whatever the allocation."""
        ris = self.ris_static_power_w + self.ris_elements * self.ris_element_power_w
        base_station = self.bs_static_power_w + self.antennas * self.antenna_power_w
        return base_station + (0.0 if self.ris == "none" else ris)
