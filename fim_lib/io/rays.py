"""Ray-traced paths as channels, by the formula and the conventions of docs/channels.md."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from fim_lib.io.matrices import require_path_loss
from fim_lib.model import datasets
from fim_lib.model.channels import whole_number
from fim_lib.model.memory import require_memory
from fim_lib.model.settings import refuse_unknown
from fim_lib.model.system import System


class Rays(NamedTuple):
    """The paths of one link, one entry each; `Rays()` is a link with no path."""

    gain: ArrayLike = ()  # complex amplitude at the carrier, path loss included
    delay_s: ArrayLike = ()
    departure_azimuth_deg: ArrayLike = ()  # from the scene's x axis towards y
    departure_elevation_deg: ArrayLike = ()  # up from the horizon
    arrival_azimuth_deg: ArrayLike = ()  # back along the path; needed from the BS to the RIS only
    arrival_elevation_deg: ArrayLike = ()


class Scene(NamedTuple):
    """The traced links of a site, with one `Rays` per user in `direct` and in `ris_user`."""

    direct: Sequence[Rays]
    bs_ris: Rays | None = None
    ris_user: Sequence[Rays] | None = None
    user_position_m: ArrayLike | None = None  # (users, 3), to check each one's side of the RIS
    bs_position_m: ArrayLike | None = None  # (3,)
    ris_position_m: ArrayLike | None = None  # (3,)
    phase_origin: Literal["first", "centre"] = "first"  # where on each surface the gains hold
    # A tracer's importer fills in the rest, so that its layout and numbering carry over.
    bs_axes: np.ndarray | None = None  # (3, 3), the surface's x, y and z as columns
    ris_axes: np.ndarray | None = None
    bs_grid: np.ndarray | None = None  # (M, 2), each traced antenna's x and z from the first, in λ
    ris_grid: np.ndarray | None = None
    subcarriers: np.ndarray | None = None  # their numbers from the carrier, or the first one's
    subcarrier_spacing_hz: float | None = None


def _columns(rays: Rays, what: str, fields: int) -> np.ndarray:
    """The first `fields` fields of a link, (field, path), checked and without padding."""
    columns = dict(zip(Rays._fields, map(np.atleast_1d, rays[:fields]), strict=False))
    for name, values in columns.items():
        if values.shape != (paths := columns["gain"].size,):
            raise ValueError(f"{what}: {name} has shape {values.shape}, not ({paths},)")
        if values.dtype.kind not in ("iufc" if name == "gain" else "iuf"):
            raise ValueError(f"{what}: {name} cannot hold {values.dtype} values")
    table = np.array(list(columns.values()), complex)
    table = table[:, (table[0] != 0) & ~np.isnan(table).all(0)]
    for name, values in zip(columns, table, strict=True):
        if not np.isfinite(values).all():
            raise ValueError(f"{what}: {name} holds NaN or infinite values")
    if (np.abs(table[0]) > 1).any():
        raise ValueError(f"{what}: gain exceeds 1, which no passive path does; give 10**(dB / 20)")
    if (np.abs(table[1] - 0.5) > 0.5).any():
        raise ValueError(f"{what}: delay_s must lie between 0 and 1; give seconds")
    if (np.abs(table[3::2]) > 90 + 1e-4).any():
        raise ValueError(f"{what}: an elevation must lie within ±90°; it rises from the horizon")
    return table


def _refuse_radians(scene: Scene) -> None:
    """Refuse a scene whose paths leave in several directions, yet all within 2π degrees of x."""
    links = *scene.direct, scene.bs_ris or Rays(), *(scene.ris_user or ())
    seen = np.unique(np.nan_to_num(np.hstack([rays.departure_azimuth_deg for rays in links])))
    if np.count_nonzero(seen % 1) >= 3 and np.abs(seen).max() <= 2 * np.pi + 1e-4:
        raise ValueError("departure_azimuth_deg is within ±2π, like radians; if degrees, add 360")


def _axes(name: str, orientation_deg: ArrayLike | None, traced: np.ndarray | None) -> np.ndarray:
    """A surface's x, y and z axes in the scene, as columns."""
    if orientation_deg is None:
        return np.eye(3) if traced is None else traced
    angles = np.asarray(orientation_deg, float)
    if angles.shape != (3,) or not np.isfinite(angles).all():
        raise ValueError(f"{name} must be three angles (turn, tilt, roll), not {orientation_deg!r}")
    return Rotation.from_euler("ZXY", angles, degrees=True).as_matrix()


def direction(azimuth_deg: np.ndarray, elevation_deg: np.ndarray) -> np.ndarray:
    """Unit vectors (..., 3) in the scene's frame."""
    azimuth, elevation = np.radians(azimuth_deg), np.radians(elevation_deg)
    level = np.cos(elevation)
    return np.stack([level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)], -1)


def _grid(system: System, scene: Scene, surface: str, columns: int, rows: int) -> np.ndarray:
    """A flat surface's elements (count, 3) from its phase origin, if it is the traced one."""
    z, x = np.divmod(np.arange(columns * rows), columns)
    grid = system.spacing_wavelengths * np.stack([x, 0 * x, z], -1)
    traced = scene.ris_grid if surface == "RIS" else scene.bs_grid
    if traced is None or len(traced) == 1:  # One antenna's paths serve any surface.
        traced = grid[:, ::2]
    if len(traced) != len(grid) or not np.allclose(traced, grid[:, ::2], atol=1e-4):
        columns, rows = (len(np.unique(along.round(4))) for along in traced.T)
        array = f"antennas_x={columns}, antennas_z={rows}"
        ris = f"ris_elements={len(traced)}, ris_rows={rows}"
        raise ValueError(
            f"the traced {surface} has {ris if surface == 'RIS' else array} and "
            f"spacing_wavelengths={np.abs(traced[1]).max():.4g}, as the tracer numbers it. "
            "The system needs the same even grid; for any other, trace with one antenna"
        )
    return grid - grid.mean(0) * (scene.phase_origin == "centre")


def _offsets_hz(system: System, scene: Scene, spacing_hz: float | None) -> np.ndarray:
    """Each subcarrier's frequency from the carrier."""
    if spacing_hz is None:
        spacing_hz = scene.subcarrier_spacing_hz or system.subcarrier_bandwidth_hz
    if not 0 < spacing_hz < np.inf:
        raise ValueError(f"subcarrier_spacing_hz must be positive, not {spacing_hz!r}")
    numbers = [(1 - system.subcarriers) / 2] if scene.subcarriers is None else scene.subcarriers
    if len(numbers) not in (1, system.subcarriers):
        raise ValueError(f"the scene has subcarriers={len(numbers)}, and the system needs as many")
    return spacing_hz * np.add(numbers, np.arange(system.subcarriers) if len(numbers) == 1 else 0)


def users_with_paths(system: System, scene: Scene) -> np.ndarray:
    """The numbers of the users whom a path reaches, directly or through the system's RIS."""

    def has_path(links: Sequence[Rays]) -> np.ndarray:
        if not all(isinstance(rays, Rays) for rays in links):
            raise TypeError("scene: each link must be a fim_lib.Rays")
        return np.array([(np.abs(rays.gain) > 0).any() for rays in links], bool)

    if not system.has_ris:
        return np.flatnonzero(has_path(scene.direct))
    if scene.bs_ris is None or len(ris_user := scene.ris_user or ()) != len(scene.direct):
        raise ValueError("the scene lacks bs_ris or a user's ris_user; give them or set ris='none'")
    return np.flatnonzero(has_path(scene.direct) | (has_path([scene.bs_ris]) & has_path(ris_user)))


def _checked_groups(system: System, scene: Scene, groups: ArrayLike) -> np.ndarray:
    users = np.atleast_2d(groups)
    if users.dtype.kind not in "iu" or users.shape[1:] != (system.users,) or not users.size:
        raise ValueError(f"groups must hold whole numbers, one row of {system.users} users a draw")
    if users.min() < 0 or users.max() >= len(scene.direct):
        raise ValueError(f"groups: the scene's users are numbered 0 to {len(scene.direct) - 1}")
    if len(lost := np.setdiff1d(users, users_with_paths(system, scene))):
        raise ValueError(f"user {lost[0]} has no path; choose from users_with_paths(system, scene)")
    return users


def _require_sides(system: System, scene: Scene, groups: np.ndarray, normal: np.ndarray) -> None:
    """Refuse a user whom the system would serve from the wrong sector."""
    if scene.user_position_m is None or scene.bs_position_m is None or scene.ris_position_m is None:
        return
    ahead = np.subtract(scene.user_position_m, scene.ris_position_m) @ normal
    ahead = ahead * (np.subtract(scene.bs_position_m, scene.ris_position_m) @ normal)
    if ahead.shape != (len(scene.direct),) or not np.isfinite(ahead).all():
        raise ValueError(f"scene: the positions must be finite, for {len(scene.direct)} users")
    side = np.where(np.arange(system.users) < system.users_transmit, -1, 1)
    if len(wrong := groups[ahead[groups] * side < 0]):
        raise ValueError(
            f"user {wrong[0]} is on the {'reflect' if ahead[wrong[0]] > 0 else 'transmit'} side of the "
            f"RIS, but a row of groups has the transmit side's {system.users_transmit} users first"
        )


def channels_from_rays(
    system: System,
    scene: Scene,
    groups: ArrayLike,
    *,
    bs_orientation_deg: ArrayLike | None = None,
    ris_orientation_deg: ArrayLike | None = None,
    ris_rows: int = 1,
    subcarrier_spacing_hz: float | None = None,
) -> xr.Dataset:
    """One draw for each row of `groups`, which lists the scene's users, transmit side first.

    An orientation is (turn, tilt, roll), from facing +y; without one, a surface lies as traced.
    By default, subcarriers are as traced, or else `subcarrier_bandwidth_hz` apart.
    """
    groups = _checked_groups(system, scene, groups)
    refuse_unknown([scene.phase_origin], ["first", "centre"], "phase_origin")
    bs_axes = _axes("bs_orientation_deg", bs_orientation_deg, scene.bs_axes)
    first_antenna = _grid(system, scene, "array", system.antennas_x, system.antennas_z)[0]
    offset_hz = _offsets_hz(system, scene, subcarrier_spacing_hz)
    used, place = np.unique(groups, return_inverse=True)
    elements = system.ris_elements * system.has_ris

    def traced(links: dict[str, Any], fields: int = 4) -> tuple[np.ndarray, ...]:
        """The gains (link, subcarrier, path), and the directions of departure and any arrival."""
        columns = [_columns(rays, what, fields) for what, rays in links.items()]
        paths = max(1, *(link.shape[1] for link in columns))
        size = system.users * elements + (system.users + elements) * paths
        require_memory(32 * size * len(groups) * system.subcarriers, f"{len(groups):,} draws")
        padded = [np.pad(link, [(0, 0), (0, paths - link.shape[1])]) for link in columns]
        table = np.stack(padded, 1)
        delay, *angles = table[1:].real
        gain = table[0, :, None] * np.exp(-2j * np.pi * offset_hz[:, None] * delay[:, None])
        return gain, *map(direction, angles[::2], angles[1::2])

    def from_station(gain: np.ndarray, leaving: np.ndarray) -> dict[str, np.ndarray]:
        """The conjugate gains at antenna 0, and φ and θ of the steering vectors along −d."""
        gain = gain * np.exp(2j * np.pi * leaving @ bs_axes @ first_antenna)[:, None]
        x, y, z = np.moveaxis(-leaving @ bs_axes, -1, 0)
        elevation = np.arctan2(np.hypot(x, y), z)
        return {"gain": gain.conj(), "azimuth": np.arctan2(y, x), "elevation": elevation}

    direct = from_station(*traced({f"direct[{user}]": scene.direct[user] for user in used}))
    arrays = {f"direct_{name}": values[place] for name, values in direct.items()}
    if system.has_ris and scene.ris_user:
        if elements % whole_number("ris_rows", ris_rows, 1):
            raise ValueError(f"ris_rows={ris_rows} does not divide ris_elements={elements}")
        ris_axes = _axes("ris_orientation_deg", ris_orientation_deg, scene.ris_axes)
        _require_sides(system, scene, groups, ris_axes[:, 1])
        grid = ris_axes @ _grid(system, scene, "RIS", elements // ris_rows, ris_rows).T

        gain, leaving = traced({f"ris_user[{user}]": scene.ris_user[user] for user in used})
        arrays["ris_user"] = (gain @ np.exp(2j * np.pi * leaving @ grid)).conj()[place]

        gain, leaving, arriving = traced({"bs_ris": scene.bs_ris}, fields=6)
        hop = from_station(gain, leaving)
        across = np.exp(-2j * np.pi * arriving @ grid)
        arrays["bs_ris_gain"] = (hop.pop("gain")[:, :, None] * across.mT).repeat(len(groups), 0)
        arrays |= {f"bs_ris_{k}": np.tile(v, (len(groups), elements, 1)) for k, v in hop.items()}
    if scene.bs_axes is None:  # An importer has converted its angles itself.
        _refuse_radians(scene)
    require_path_loss(system, {name.removesuffix("_gain"): one for name, one in arrays.items()})
    labels = {"draw": np.arange(len(groups)), "scene_user": (("draw", "user"), groups)}
    return datasets.make_dataset(system, arrays, **labels)
