"""Ray-traced paths as channels.

A path of gain a and delay τ that leaves along the unit vector d, and is seen arriving from the
direction e, multiplies the signal from a transmit element at r to a receive element at s by

    a · exp(−j2π Δf τ) · exp(+j2π d·r) · exp(+j2π e·s),

with r and s in wavelengths and Δf measured from the carrier. The row hᴴ Φ Hᴴ + gᴴ of (1) is made
equal to that physical channel. So g, H and h are its conjugates, and the steering vector
exp(+j2π u·r) points along u = −d.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from fim_lib.model import datasets
from fim_lib.model.channels import whole_number
from fim_lib.model.memory import require_memory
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

    With the positions, each user is checked to be on its side of the RIS.
    """

    direct: Sequence[Rays]
    bs_ris: Rays | None = None
    ris_user: Sequence[Rays] | None = None
    user_position_m: ArrayLike | None = None  # (users, 3)
    bs_position_m: ArrayLike | None = None  # (3,)
    ris_position_m: ArrayLike | None = None  # (3,)


def _columns(rays: Rays, what: str, fields: int) -> list[np.ndarray]:
    """The first `fields` fields of a link, checked."""
    if not isinstance(rays, Rays):
        raise TypeError(f"{what} must be a fim_lib.Rays, not {type(rays).__name__}")
    columns = [np.atleast_1d(values) for values in rays[:fields]]
    for name, values in zip(Rays._fields, columns, strict=False):
        if values.shape != (columns[0].size,):
            raise ValueError(f"{what}: {name} has shape {values.shape}, not ({columns[0].size},)")
        if values.dtype.kind not in ("iufc" if name == "gain" else "iuf"):
            raise ValueError(f"{what}: {name} cannot hold {values.dtype} values")
        if not np.isfinite(values).all():
            raise ValueError(f"{what}: {name} holds NaN or infinite values")
        if "elevation" in name and (np.abs(values) > 90 + 1e-6).any():
            raise ValueError(f"{what}: {name} must lie within ±90°; it rises from the horizon")
        if name == "delay_s" and (np.abs(values) > 1).any():
            raise ValueError(f"{what}: delay_s reaches {np.abs(values).max():g}; give seconds")
    return columns


def _padded(links: dict[str, Rays], fields: int = 4) -> list[np.ndarray]:
    """Each field over (link, path). Links with fewer paths are filled with paths of no gain."""
    columns = [_columns(rays, what, fields) for what, rays in links.items()]
    paths = max(1, *(len(link[0]) for link in columns))
    require_memory(16 * fields * len(links) * paths, f"{len(links):,} links of {paths:,} paths")
    padded = np.zeros((fields, len(links), paths), complex)
    for index, link in enumerate(columns):
        padded[:, index, : len(link[0])] = link
    return [padded[0], *padded[1:].real]


def _axes(name: str, orientation_deg: ArrayLike) -> np.ndarray:
    """A surface's x, y and z axes in the scene, as columns."""
    angles = np.asarray(orientation_deg, float)
    if angles.shape != (3,) or not np.isfinite(angles).all():
        raise ValueError(f"{name} must be three angles (turn, tilt, roll), not {orientation_deg!r}")
    return Rotation.from_euler("ZXY", angles, degrees=True).as_matrix()


def _direction(azimuth_deg: np.ndarray, elevation_deg: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Unit vectors (..., 3) in the frame of a surface with these axes."""
    azimuth, elevation = np.radians(azimuth_deg), np.radians(elevation_deg)
    level = np.cos(elevation)
    return (
        np.stack([level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)], -1) @ axes
    )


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
    bs_orientation_deg: ArrayLike = (0, 0, 0),
    ris_orientation_deg: ArrayLike = (0, 0, 0),
    ris_rows: int = 1,
    subcarrier_spacing_hz: float | None = None,
) -> xr.Dataset:
    """One draw for each row of `groups`, which lists the scene's users, transmit side first.

    Unturned, a surface lies along the scene's x and z axes and faces +y, the way that heights
    grow. An orientation turns it about z, then tilts it about its own x, then rolls it about its
    own y. The RIS has `ris_rows` rows, x running fastest, at the system's spacing. Subcarriers are
    centred on the carrier, `subcarrier_bandwidth_hz` apart by default. Gains are used as traced:
    the system's geometry, path counts, path loss and `blockage_db` play no part.
    """
    groups = _checked_groups(system, scene, groups)
    bs_axes = _axes("bs_orientation_deg", bs_orientation_deg)
    spacing = (
        system.subcarrier_bandwidth_hz if subcarrier_spacing_hz is None else subcarrier_spacing_hz
    )
    if not 0 < spacing < math.inf:
        raise ValueError(f"subcarrier_spacing_hz must be positive, not {spacing!r}")
    offset_hz = spacing * (np.arange(system.subcarriers) - (system.subcarriers - 1) / 2)
    used, place = np.unique(groups, return_inverse=True)

    def at_subcarriers(gain: np.ndarray, delay_s: np.ndarray, columns: int) -> np.ndarray:
        """(link, subcarrier, path), if `columns` values for each user and subcarrier will fit."""
        size = groups.size * system.subcarriers * (gain.shape[1] + columns)
        size += gain.size * (system.subcarriers + system.ris_elements)
        require_memory(32 * size, f"{len(groups):,} ray-traced draws")
        return gain[:, None] * np.exp(-2j * math.pi * offset_hz[:, None] * delay_s[:, None])

    gain, delay, *leaving = _padded({f"direct[{user}]": scene.direct[user] for user in used})
    azimuth, elevation = _steering_angles(_direction(leaving[0], leaving[1], bs_axes))
    arrays = {
        "direct_gain": at_subcarriers(gain, delay, 0).conj()[place],
        "direct_azimuth": azimuth[place],
        "direct_elevation": elevation[place],
    }
    if system.ris != "none":
        if scene.bs_ris is None or scene.ris_user is None:
            raise ValueError("the scene lacks bs_ris or ris_user; give both, or set ris='none'")
        if len(scene.ris_user) != len(scene.direct):
            raise ValueError(
                f"scene: direct has {len(scene.direct)} users, ris_user {len(scene.ris_user)}"
            )
        elements = system.ris_elements
        if elements % whole_number("ris_rows", ris_rows, 1):
            raise ValueError(f"ris_rows={ris_rows} does not divide ris_elements={elements}")
        ris_axes = _axes("ris_orientation_deg", ris_orientation_deg)
        _require_sides(system, scene, groups, ris_axes[:, 1])
        z, x = np.divmod(np.arange(elements), elements // ris_rows)
        phase = 2j * math.pi * system.spacing_wavelengths * np.stack([x, 0 * x, z])

        gain, delay, *leaving = _padded(
            {f"ris_user[{user}]": scene.ris_user[user] for user in used}
        )
        tones = at_subcarriers(gain, delay, elements)
        across = np.exp(_direction(leaving[0], leaving[1], ris_axes) @ phase)
        arrays["ris_user"] = (tones @ across).conj()[place]

        gain, delay, *angles = _padded({"bs_ris": scene.bs_ris}, fields=6)
        tones = at_subcarriers(gain, delay, elements * gain.size // system.users)
        across = np.exp(_direction(angles[2], angles[3], ris_axes) @ phase)
        arrays["bs_ris_gain"] = (tones[:, :, None] * across.mT).conj().repeat(len(groups), 0)
        azimuth, elevation = _steering_angles(_direction(angles[0], angles[1], bs_axes))
        arrays["bs_ris_azimuth"] = np.tile(azimuth, (len(groups), elements, 1))
        arrays["bs_ris_elevation"] = np.tile(elevation, (len(groups), elements, 1))
    labels = {"draw": np.arange(len(groups)), "scene_user": (("draw", "user"), groups)}
    return datasets.make_dataset(system, arrays, **labels)


def _read_blocks(path: Path, columns: int) -> list[np.ndarray]:
    """The rows of numbers between `<ue>` lines, without comments or a heading above them."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it again as UTF-8") from error
    blocks: list[list[list[float]]] = [[]]
    for number, line in enumerate(lines, 1):
        words = line.partition("#")[0].split()
        if [word.lower() for word in words] == ["<ue>"]:
            blocks.append([])
            continue
        try:
            row = [float(word) for word in words]
        except ValueError:
            if blocks == [[]] and not any(word.lstrip("+-.")[:1].isdigit() for word in words):
                continue
            row = [math.nan]
        if row and (len(row) != columns or not all(map(math.isfinite, row))):
            raise ValueError(
                f"{path}, line {number}: expected {columns} finite numbers, with decimal points "
                f"and separated by spaces, but found {line[:200]!r}"
            )
        blocks[-1] += [row] if row else []
    if blocks == [[]]:
        raise ValueError(f"{path} holds no numbers")
    return [np.reshape(block, (-1, columns)) for block in blocks]


def read_scene(folder: str | Path, transmit_power_dbm: float = 30.0) -> Scene:
    """Read a folder in the format of github.com/WiSeCom-Lab/RIS-ray-tracing.

    Info_BM.txt, Info_RM.txt and Info_BR.txt hold the direct, RIS–user and BS–RIS paths, one a
    line: phase (°), delay (s), power received for `transmit_power_dbm` sent (dBm), and azimuth and
    elevation of arrival and then of departure (°). A line `<ue>` starts the next user. AP_pos.txt,
    RIS_pos.txt and UE_pos.txt hold x, y and z in metres.
    """
    folder = Path(folder).expanduser()

    def links(name: str, count: int, reason: str) -> list[Rays]:
        blocks = _read_blocks(folder / name, 7)
        if len(blocks) != count:
            raise ValueError(f"{folder / name} has {len(blocks)} blocks of paths, but {reason}")
        return [
            Rays(
                10 ** ((dbm - transmit_power_dbm) / 20) * np.exp(1j * np.radians(phase)),
                delay,
                *angles[2:],
                *angles[:2],
            )
            for phase, delay, dbm, *angles in (block.T for block in blocks)
        ]

    def position(name: str) -> np.ndarray:
        rows = np.concatenate(_read_blocks(folder / name, 3))
        if len(rows) != 1:
            raise ValueError(f"{folder / name} must hold one position, but holds {len(rows)}")
        return rows[0]

    users = np.concatenate(_read_blocks(folder / "UE_pos.txt", 3))
    listed = f"UE_pos.txt lists {len(users)} users"
    return Scene(
        direct=links("Info_BM.txt", len(users), listed),
        bs_ris=links("Info_BR.txt", 1, "there is one RIS")[0],
        ris_user=links("Info_RM.txt", len(users), listed),
        user_position_m=users,
        bs_position_m=position("AP_pos.txt"),
        ris_position_m=position("RIS_pos.txt"),
    )
