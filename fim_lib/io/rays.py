"""Ray-traced paths as channels.

A path of gain a and delay τ that leaves along the unit vector d, and is seen arriving from the
direction e, multiplies the signal from a transmit element at r to a receive element at s by

    a · exp(−j2π Δf τ) · exp(+j2π d·r) · exp(+j2π e·s),

with r and s in wavelengths from each surface's phase origin, and Δf from the carrier. The row
hᴴ Φ Hᴴ + gᴴ of (1) is made equal to that physical channel. So g, H and h are its conjugates, and
the steering vector exp(+j2π u·r) points along u = −d.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from fim_lib.model import datasets
from fim_lib.model.channels import whole_number
from fim_lib.model.memory import require_memory
from fim_lib.model.physics import antenna_positions
from fim_lib.model.settings import refuse_unknown
from fim_lib.model.system import System


class Rays(NamedTuple):
    """The paths of one link, one entry each; `Rays()` is a link with no path.

    Azimuth turns from the scene's x axis towards y, and elevation rises from the horizon. Arrival
    angles point back along the path, and only the link from the BS to the RIS needs them.
    """

    gain: ArrayLike = ()  # complex amplitude at the carrier, path loss included
    delay_s: ArrayLike = ()
    departure_azimuth_deg: ArrayLike = ()
    departure_elevation_deg: ArrayLike = ()
    arrival_azimuth_deg: ArrayLike = ()
    arrival_elevation_deg: ArrayLike = ()


class Scene(NamedTuple):
    """The traced links of a site, with one `Rays` per user in `direct` and in `ris_user`.

    The gains are those at `phase_origin`: element 0 of each flat surface, or its centre. With the
    positions, each user is checked to be on its side of the RIS.
    """

    direct: Sequence[Rays]
    bs_ris: Rays | None = None
    ris_user: Sequence[Rays] | None = None
    user_position_m: ArrayLike | None = None  # (users, 3)
    bs_position_m: ArrayLike | None = None  # (3,)
    ris_position_m: ArrayLike | None = None  # (3,)
    phase_origin: Literal["first", "centre"] = "first"
    # A tracer's importer fills in the rest, so that its layout and numbering carry over.
    bs_axes: np.ndarray | None = None  # (3, 3), the surface's x, y and z as columns
    ris_axes: np.ndarray | None = None
    bs_grid: np.ndarray | None = None  # (M, 2), x and z of each traced antenna, in wavelengths
    first_subcarrier_at_carrier: bool = False  # otherwise the band is centred on it


def _columns(rays: Rays, what: str, fields: int) -> np.ndarray:
    """The first `fields` fields of a link, (field, path), checked and without padding."""
    if not isinstance(rays, Rays):
        raise TypeError(f"{what} must be a fim_lib.Rays, not {type(rays).__name__}")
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
        if "elevation" in name and (np.abs(values) > 90 + 1e-4).any():
            raise ValueError(f"{what}: {name} must lie within ±90°; it rises from the horizon")
    if np.abs(table[0]).max(initial=0) > 1:
        raise ValueError(f"{what}: gain exceeds 1, which no passive path does; give 10**(dB / 20)")
    if (np.abs(table[1] - 0.5) > 0.5).any():
        raise ValueError(f"{what}: delay_s must lie between 0 and 1; give seconds")
    return table


def _refuse_radians(scene: Scene) -> None:
    """Refuse a scene whose paths leave in several directions, yet all within 2π degrees of x."""
    seen: set[float] = set()
    for rays in (*scene.direct, scene.bs_ris or Rays(), *(scene.ris_user or ())):
        seen.update(np.nan_to_num(np.ravel(rays.departure_azimuth_deg)))
        if max(map(abs, seen), default=0) > 2 * math.pi + 1e-4:
            return
    if sum(angle % 1 != 0 for angle in seen) >= 3:
        raise ValueError(
            "scene: every departure_azimuth_deg is within ±2π, like radians; give degrees. "
            "If they are degrees, add 360 to them"
        )


def _padded(links: dict[str, Rays], fields: int = 4) -> list[np.ndarray]:
    """Each field over (link, path). Links with fewer paths are filled with paths of no gain."""
    columns = [_columns(rays, what, fields) for what, rays in links.items()]
    paths = max(1, *(len(link[0]) for link in columns))
    require_memory(16 * fields * len(links) * paths, f"{len(links):,} links of {paths:,} paths")
    padded = np.zeros((fields, len(links), paths), complex)
    for index, link in enumerate(columns):
        padded[:, index, : len(link[0])] = link
    return [padded[0], *padded[1:].real]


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


def _first_antenna(system: System, scene: Scene) -> np.ndarray:
    """Antenna 0 from the phase origin, (3,) in wavelengths, if the array is the traced one."""
    grid = np.stack(antenna_positions(system), -1)
    traced = grid if scene.bs_grid is None else scene.bs_grid - scene.bs_grid[0]
    if traced.shape != grid.shape or not np.allclose(traced, grid, atol=1e-4):
        x, z = (len(np.unique(along.round(4))) for along in traced.T)
        raise ValueError(
            f"the traced array has antennas_x={x}, antennas_z={z} and spacing_wavelengths="
            f"{traced[1, 0]:.4g}, as the tracer numbers it. The system needs the same even grid; "
            "for any other, trace with one antenna"
        )
    return -np.insert(grid.mean(0), 1, 0) * (scene.phase_origin == "centre")


def _steering_angles(departure: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """φ and θ of the steering vector along −d."""
    x, y, z = np.moveaxis(-departure, -1, 0)
    return np.arctan2(y, x), np.arctan2(np.hypot(x, y), z)


def _checked_groups(system: System, scene: Scene, groups: ArrayLike) -> np.ndarray:
    users = np.atleast_2d(groups)
    if users.dtype.kind not in "iu" or users.shape[1:] != (system.users,) or not users.size:
        raise ValueError(
            f"groups must hold whole numbers, one row of {system.users} users for each draw, "
            f"but holds {users.dtype} values in shape {users.shape}"
        )
    if users.min() < 0 or users.max() >= len(scene.direct):
        raise ValueError(f"groups: the scene's users are numbered 0 to {len(scene.direct) - 1}")
    return users


def _require_sides(system: System, scene: Scene, groups: np.ndarray, normal: np.ndarray) -> None:
    """Refuse a user whom the system would serve from the wrong sector."""
    if scene.user_position_m is None or scene.bs_position_m is None or scene.ris_position_m is None:
        return
    users, bs = (
        np.subtract(position, scene.ris_position_m) @ normal
        for position in (scene.user_position_m, scene.bs_position_m)
    )
    if np.shape(users) != (len(scene.direct),) or not np.isfinite(users + bs).all():
        raise ValueError(f"scene: the positions must be finite, for {len(scene.direct)} users")
    side = np.where(np.arange(system.users) < system.users_transmit, -1, 1)
    wrong = np.argwhere(users[groups] * bs * side < 0)
    if len(wrong):
        draw, column = wrong[0]
        actual = "reflect" if side[column] < 0 else "transmit"
        raise ValueError(
            f"user {groups[draw, column]} is on the {actual} side of the RIS, but is in column "
            f"{column} of groups, and the system takes the first "
            f"users_transmit={system.users_transmit} columns as the transmit side"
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

    Unturned, a surface lies along the scene's x and z axes and faces +y, the way that heights
    grow. An orientation turns it about z, then tilts it about its own x, then rolls it about its
    own y; without one, it lies as traced. The RIS has `ris_rows` rows, x running fastest, at the
    system's spacing. Subcarriers are `subcarrier_bandwidth_hz` apart by default. The system's
    geometry, path counts, path loss and `blockage_db` play no part.
    """
    groups = _checked_groups(system, scene, groups)
    refuse_unknown([scene.phase_origin], ["first", "centre"], "phase_origin")
    bs_axes = _axes("bs_orientation_deg", bs_orientation_deg, scene.bs_axes)
    first_antenna = _first_antenna(system, scene)
    spacing = (
        system.subcarrier_bandwidth_hz if subcarrier_spacing_hz is None else subcarrier_spacing_hz
    )
    if not 0 < spacing < math.inf:
        raise ValueError(f"subcarrier_spacing_hz must be positive, not {spacing!r}")
    carrier = 0 if scene.first_subcarrier_at_carrier else (system.subcarriers - 1) / 2
    offset_hz = spacing * (np.arange(system.subcarriers) - carrier)
    used, place = np.unique(groups, return_inverse=True)

    def at_subcarriers(gain: np.ndarray, delay_s: np.ndarray, columns: int) -> np.ndarray:
        """(link, subcarrier, path), if `columns` values for each user and subcarrier will fit."""
        size = groups.size * system.subcarriers * (gain.shape[1] + columns)
        size += gain.size * (system.subcarriers + system.ris_elements)
        require_memory(32 * size, f"{len(groups):,} ray-traced draws")
        return gain[:, None] * np.exp(-2j * math.pi * offset_hz[:, None] * delay_s[:, None])

    gain, delay, *angles = _padded({f"direct[{user}]": scene.direct[user] for user in used})
    leaving = direction(*angles) @ bs_axes
    gain = gain * np.exp(2j * math.pi * leaving @ first_antenna)
    azimuth, elevation = _steering_angles(leaving)
    arrays = {
        "direct_gain": at_subcarriers(gain, delay, 0).conj()[place],
        "direct_azimuth": azimuth[place],
        "direct_elevation": elevation[place],
    }
    if system.has_ris:
        if scene.bs_ris is None or scene.ris_user is None:
            raise ValueError("the scene lacks bs_ris or ris_user; give both, or set ris='none'")
        if len(scene.ris_user) != len(scene.direct):
            raise ValueError(
                f"scene: direct has {len(scene.direct)} users, ris_user {len(scene.ris_user)}"
            )
        elements = system.ris_elements
        if elements % whole_number("ris_rows", ris_rows, 1):
            raise ValueError(f"ris_rows={ris_rows} does not divide ris_elements={elements}")
        ris_axes = _axes("ris_orientation_deg", ris_orientation_deg, scene.ris_axes)
        _require_sides(system, scene, groups, ris_axes[:, 1])
        z, x = np.divmod(np.arange(elements), elements // ris_rows)
        grid = system.spacing_wavelengths * ris_axes @ np.stack([x, 0 * x, z])
        if scene.phase_origin == "centre":
            grid -= grid.mean(1, keepdims=True)

        gain, delay, *angles = _padded({f"ris_user[{user}]": scene.ris_user[user] for user in used})
        tones = at_subcarriers(gain, delay, elements)
        across = np.exp(2j * math.pi * direction(*angles) @ grid)
        arrays["ris_user"] = (tones @ across).conj()[place]

        gain, delay, *angles = _padded({"bs_ris": scene.bs_ris}, fields=6)
        leaving = direction(*angles[:2]) @ bs_axes
        gain = gain * np.exp(2j * math.pi * leaving @ first_antenna)
        tones = at_subcarriers(gain, delay, elements * gain.size // system.users)
        across = np.exp(2j * math.pi * direction(*angles[2:]) @ grid)
        arrays["bs_ris_gain"] = (tones[:, :, None] * across.mT).conj().repeat(len(groups), 0)
        azimuth, elevation = _steering_angles(leaving)
        arrays["bs_ris_azimuth"] = np.tile(azimuth, (len(groups), elements, 1))
        arrays["bs_ris_elevation"] = np.tile(elevation, (len(groups), elements, 1))
    if scene.bs_axes is None:  # An importer has converted its angles itself.
        _refuse_radians(scene)
    labels = {"draw": np.arange(len(groups)), "scene_user": (("draw", "user"), groups)}
    return datasets.make_dataset(system, arrays, **labels)
