"""The text files of the ray-traced factory at github.com/WiSeCom-Lab/RIS-ray-tracing."""

from pathlib import Path

import numpy as np
import pandas as pd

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
        words = line.partition("#")[0].lower().split()
        if words == ["<ue>"]:
            blocks.append([])
        elif words and (blocks != [[]] or any(word.lstrip("+-.")[:1].isdigit() for word in words)):
            blocks[-1].append(row := pd.to_numeric(words, errors="coerce").tolist())
            if len(row) != columns or not np.isfinite(row).all():
                raise ValueError(
                    f"{path}, line {number}: expected {columns} finite numbers, with decimal points "
                    f"and separated by spaces, but found {line[:200]!r}"
                )
    if blocks == [[]]:
        raise ValueError(f"{path} holds no numbers")
    return [np.reshape(block, (-1, columns)) for block in blocks]


def _dipole(elevation_deg: np.ndarray) -> np.ndarray:
    """A vertical half-wave dipole's amplitude over an isotropic antenna's."""
    elevation = np.radians(elevation_deg)
    return DIPOLE_GAIN**0.5 * np.cos(np.pi / 2 * np.sin(elevation)) / np.cos(elevation)


def read_scene(folder: str | Path, transmit_power_dbm: float | None = None) -> Scene:
    """The factory in `folder`, for isotropic antennas at 60 GHz unless the power sent is given."""
    folder = Path(folder).expanduser()

    def rays(block: np.ndarray) -> Rays:
        phase, delay, dbm, *angles = block.T
        gain = 10 ** ((dbm - (transmit_power_dbm or 0)) / 20) * np.exp(1j * np.radians(phase))
        if transmit_power_dbm is None:
            gain *= TRACED_HZ / CARRIER_HZ / (_dipole(angles[1]) * _dipole(angles[3]))
        return Rays(gain, delay, *angles[2:], *angles[:2])

    def links(name: str, count: int, reason: str) -> list[Rays]:
        if len(blocks := _read_blocks(folder / name, 7)) != count:
            raise ValueError(f"{folder / name} has {len(blocks)} blocks of paths, but {reason}")
        return list(map(rays, blocks))

    names = "UE_pos.txt", "AP_pos.txt", "RIS_pos.txt"
    users, bs, ris = (np.concatenate(_read_blocks(folder / name, 3)) for name in names)
    if len(bs) != 1 or len(ris) != 1:
        raise ValueError(f"AP_pos.txt and RIS_pos.txt in {folder} must each hold one position")
    direct = links("Info_BM.txt", len(users), f"UE_pos.txt lists {len(users)} users")
    ris_user = links("Info_RM.txt", len(users), f"UE_pos.txt lists {len(users)} users")
    (bs_ris,) = links("Info_BR.txt", 1, "there is one RIS")
    over_free_space = np.abs(bs_ris.gain) * 4 * np.pi * CARRIER_HZ * np.array(bs_ris.delay_s)
    if transmit_power_dbm is None and abs(over_free_space.max() - 1) > 0.01:
        raise ValueError(
            f"{folder / 'Info_BR.txt'} does not have the factory's line of sight between dipoles; "
            "give transmit_power_dbm to use the powers as written"
        )
    return Scene(direct, bs_ris, ris_user, users, bs[0], ris[0])
