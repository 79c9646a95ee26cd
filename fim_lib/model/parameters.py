"""Every setting of the system. The defaults are Table I; docs/model.md explains the others."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from fim_lib.model.access import SCHEMES, Access
from fim_lib.model.settings import Settings, refuse_unknown

Count = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Position = Annotated[  # x, y and z in metres; z may be left out
    tuple[float, ...], Field(min_length=2, max_length=3), AfterValidator(lambda p: (*p, 0.0)[:3])
]


class Parameters(Settings):
    """The settings of a `System`, and what follows from them alone."""

    users_transmit: int = Field(default=2, ge=0, le=4096)
    users_reflect: int = Field(default=2, ge=0, le=4096)
    antennas_x: Count = 2
    antennas_z: Count = 2
    ris_elements: Count = 4
    subcarriers: Count = 4
    max_users_per_subcarrier: Count = 2
    access: str = "noma"  # one of access.SCHEMES
    min_rate: NonNegative | tuple[NonNegative, ...] = 0.0  # bit/s/Hz, summed over subcarriers
    objective: Literal["energy_efficiency", "sum_rate", "transmit_power", "max_min_rate"] = (
        "energy_efficiency"
    )
    user_weights: tuple[NonNegative, ...] | None = None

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
    bs_position_m: Position = (0.0, 0.0, 0.0)
    ris_position_m: Position | None = None  # None is `ris_distance_m` from the BS, along y
    user_centre_m: Position | None = None  # likewise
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

    @field_validator("min_rate")
    @classmethod
    def _no_targets_are_zero(cls, rate: Any) -> Any:
        return rate if not isinstance(rate, tuple) or any(rate) else 0.0

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        refuse_unknown([self.access], SCHEMES, "access")
        if self.users == 0:
            raise ValueError("users_transmit and users_reflect are both 0: there is no user")
        if self.ris_elements % self.group_size:
            raise ValueError(
                f"group_size={self.group_size} does not divide ris_elements={self.ris_elements}"
            )
        if self.ris == "split" and (self.ris_elements // 2) % self.group_size:
            raise ValueError(f"ris='split' needs group_size={self.group_size} to divide each half")
        if self.group_size > 1 and (self.phase_bits or self.coupled_phases):
            raise ValueError("phase_bits and coupled_phases are defined for group_size=1 only")
        for name in ("min_rate", "user_weights"):
            values = getattr(self, name)
            if isinstance(values, tuple) and len(values) != self.users:
                raise ValueError(f"{name} has {len(values)} entries for {self.users} users")
        if self.user_weights and not any(self.user_weights):
            raise ValueError("user_weights are all 0")
        if self.objective == "transmit_power" and (self.user_weights or not self.min_rate):
            raise ValueError("objective='transmit_power' needs a min_rate, and no user_weights")
        return self

    @model_validator(mode="after")
    def _check_geometry(self) -> Self:
        bs, ris, centre = self.positions_m
        if not self.user_min_distance_m <= self.user_max_distance_m < math.dist(bs, centre):
            reach = "the distance to user_centre_m" if self.user_centre_m else "ris_distance_m"
            raise ValueError(f"need user_min_distance_m <= user_max_distance_m < {reach}")
        if ris[1] <= bs[1]:
            raise ValueError("ris_position_m must have a larger y than bs_position_m")
        behind = centre[1] - ris[1]
        if self.has_ris and (self.users_transmit * behind < 0 or self.users_reflect * behind > 0):
            raise ValueError(
                f"the RIS lies along x at y={ris[1]:g}, and the users' centre is at y={centre[1]:g}, "
                "so some users would be on the wrong side: give ris_position_m and user_centre_m "
                "the same y, or have users on one side only"
            )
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
    def sizes(self) -> dict[str, int]:
        """U, N, M and K, by the names of their dimensions."""
        return {
            "user": self.users,
            "subcarrier": self.subcarriers,
            "antenna": self.antennas,
            "element": self.ris_elements,
        }

    @property
    def groups(self) -> int:
        """The number of diagonal blocks in each sector's scattering matrix."""
        return self.ris_elements // self.group_size

    @property
    def has_ris(self) -> bool:
        """Whether there is a RIS."""
        return self.ris != "none"

    @property
    def splits_energy(self) -> bool:
        """Whether each RIS element serves both sides, as a STAR surface's does."""
        return self.ris == "star"

    @property
    def positions_m(self) -> tuple[Position, Position, Position]:
        """The base station, the RIS, and the centre of the users' ring."""
        x, y, z = self.bs_position_m
        ahead = x, y + self.ris_distance_m, z
        return self.bs_position_m, self.ris_position_m or ahead, self.user_centre_m or ahead

    @property
    def multiple_access(self) -> Access:
        """What `access` means for sharing, cancelling and decoding."""
        return SCHEMES[self.access]

    @property
    def users_per_subcarrier(self) -> int:
        """The limit in force in (3c)."""
        return min(self.max_users_per_subcarrier, self.users) if self.multiple_access.shares else 1

    @property
    def total_budget_w(self) -> float:
        """The most that (3d) lets all subcarriers radiate together."""
        return self.max_power_w * (1 if self.power_budget == "total" else self.subcarriers)

    @property
    def noise_power_w(self) -> float:
        """σ² on one subcarrier."""
        return math.pow(10, (self.noise_density_dbm_hz - 30) / 10) * self.subcarrier_bandwidth_hz

    @property
    def static_power_w(self) -> float:
        """P_T1, the power drawn whatever the allocation."""
        ris = self.ris_static_power_w + self.ris_elements * self.ris_element_power_w
        base_station = self.bs_static_power_w + self.antennas * self.antenna_power_w
        return base_station + (ris if self.has_ris else 0.0)
