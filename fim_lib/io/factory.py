"""The text files of the ray-traced factory at github.com/WiSeCom-Lab/RIS-ray-tracing."""

import math
from pathlib import Path

import numpy as np

from fim_lib.io.rays import Rays, Scene

# The powers were traced at 1 GHz, for 0 dBm sent between vertical half-wave dipoles.
TRACED_HZ, CARRIER_HZ, DIPOLE_GAIN = 1e9, 60e9, 1.641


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


def _dipole(elevation_deg: np.ndarray) -> np.ndarray:
    """A vertical half-wave dipole's amplitude over an isotropic antenna's."""
    elevation = np.radians(elevation_deg)
    return DIPOLE_GAIN**0.5 * np.cos(math.pi / 2 * np.sin(elevation)) / np.cos(elevation)


def read_scene(folder: str | Path, transmit_power_dbm: float | None = None) -> Scene:
    """The factory in `folder`, with the powers of isotropic antennas at 60 GHz.

    Info_BM.txt, Info_RM.txt and Info_BR.txt hold the direct, RIS–user and BS–RIS paths, one a
    line: phase (°), delay (s), received power (dBm), and azimuth and elevation of arrival and then
    of departure (°). A line `<ue>` starts the next user. The `_pos` files hold x, y and z (m).
    For other data in this format, give `transmit_power_dbm`: the powers are then used as written.
    """
    folder = Path(folder).expanduser()

    def rays(block: np.ndarray) -> Rays:
        phase, delay, dbm, *angles = block.T
        gain = 10 ** ((dbm - (transmit_power_dbm or 0)) / 20) * np.exp(1j * np.radians(phase))
        if transmit_power_dbm is None:
            gain *= TRACED_HZ / CARRIER_HZ / (_dipole(angles[1]) * _dipole(angles[3]))
        return Rays(gain, delay, *angles[2:], *angles[:2])

    def links(name: str, count: int, reason: str) -> list[Rays]:
        blocks = _read_blocks(folder / name, 7)
        if len(blocks) != count:
            raise ValueError(f"{folder / name} has {len(blocks)} blocks of paths, but {reason}")
        return list(map(rays, blocks))

    def position(name: str) -> np.ndarray:
        rows = np.concatenate(_read_blocks(folder / name, 3))
        if len(rows) != 1:
            raise ValueError(f"{folder / name} must hold one position, but holds {len(rows)}")
        return rows[0]

    users = np.concatenate(_read_blocks(folder / "UE_pos.txt", 3))
    listed = f"UE_pos.txt lists {len(users)} users"
    direct = links("Info_BM.txt", len(users), listed)
    (bs_ris,) = links("Info_BR.txt", 1, "there is one RIS")
    ris_user = links("Info_RM.txt", len(users), listed)
    over_free_space = np.abs(bs_ris.gain) * 4 * math.pi * CARRIER_HZ * np.array(bs_ris.delay_s)
    if transmit_power_dbm is None and abs(over_free_space.max() - 1) > 0.01:
        raise ValueError(
            f"{folder / 'Info_BR.txt'} does not have the factory's line of sight between dipoles; "
            "give transmit_power_dbm to use the powers as written"
        )
    return Scene(direct, bs_ris, ris_user, users, position("AP_pos.txt"), position("RIS_pos.txt"))
