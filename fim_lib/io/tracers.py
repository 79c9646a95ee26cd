"""Sionna RT's and DeepMIMO's own objects as a `Scene`. Neither library is imported here."""

import math
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from fim_lib.io.rays import Rays, Scene, direction
from fim_lib.model.settings import refuse_unknown

# Both libraries' arrays face +x. These columns are our x, y and z, for antennas that are numbered
# along a row first, and down a column first.
BY_ROW = np.array([[0, 1, 0], [1, 0, 0], [0, 0, 1]])
BY_COLUMN = np.array([[0, 1, 0], [0, 0, 1], [-1, 0, 0]])


def _links(*fields: np.ndarray) -> list[Rays]:
    """The fields of `Rays`, each (receiver, path), as one `Rays` a receiver, without padding."""
    present = np.abs(fields[0]) > 0
    return [Rays(*(field[i, paths] for field in fields)) for i, paths in enumerate(present)]


def _receiver_at(position_m: np.ndarray, receivers_m: np.ndarray) -> int:
    distance = np.linalg.norm(receivers_m - position_m, axis=-1)
    if distance.min() > 1e-3:
        raise ValueError(
            f"the RIS transmits from {position_m}, and needs a receiver there too; "
            f"the nearest is {distance.min():.3g} m away"
        )
    return int(distance.argmin())


def scene_from_sionna(scene: Any, paths: Any, *, bs: str = "", ris: str = "") -> Scene:
    """A Sionna RT scene and the `Paths` that its solver found, with the arrays as they lie there.

    `bs` and `ris` name transmitters; `bs` may be left out if there is no other. The receiver at
    the RIS's position is the RIS, and the others are the users, in order. A receiver counts as one
    antenna at its position. Antenna patterns stay in the gains.
    """
    names = list(scene.transmitters)
    refuse_unknown(filter(None, (bs, ris)), names, "transmitter")
    candidates = [name for name in names if name != ris and bs in ("", name)]
    if len(candidates) != 1:
        raise ValueError(f"name the base station with bs=, apart from the RIS, among {names}")
    arrays = paths.tx_array, paths.rx_array
    if any(array.num_ant != array.array_size for array in arrays):
        raise ValueError("the model has one polarisation: trace with polarization='V' or 'H'")
    if not paths.synthetic_array and any(array.num_ant > 1 for array in arrays):
        raise ValueError("the antennas must share their paths: trace with synthetic_array=True")
    senders, receivers = list(scene.transmitters.values()), list(scene.receivers.values())
    senders_m, receivers_m = paths.sources.numpy().T, paths.targets.numpy().T
    now = np.array([device.position.numpy().ravel() for device in senders + receivers])
    traced = np.concatenate([senders_m, receivers_m])
    if now.shape != traced.shape or not np.allclose(now, traced, atol=1e-3):
        raise ValueError("the scene's devices have changed since these paths: trace it again")

    def turn(device: Any) -> np.ndarray:
        return Rotation.from_euler("ZYX", device.orientation.numpy().ravel()).as_matrix()

    # Sionna's gains hold each antenna's phase from its array's centre. Take out antenna 0's.
    sending, receiving = (array.normalized_positions.numpy().T.astype(float) for array in arrays)
    gain, delay = paths.cir(normalize_delays=False, out_type="numpy")
    gain = gain[:, 0, :, 0, :, 0]  # (receiver, transmitter, path)
    phi_t, theta_t, phi_r, theta_r = (
        np.degrees(angle.numpy().reshape(gain.shape), dtype=float)
        for angle in (paths.phi_t, paths.theta_t, paths.phi_r, paths.theta_r)
    )
    angles = phi_t, 90 - theta_t, phi_r, 90 - theta_r
    cycles = np.einsum("rtpi,tij,j->rtp", direction(*angles[:2]), [*map(turn, senders)], sending[0])
    cycles += np.einsum(
        "rtpi,rij,j->rtp", direction(*angles[2:]), [*map(turn, receivers)], receiving[0]
    )
    fields = gain * np.exp(-2j * math.pi * cycles), delay.reshape(gain.shape), *angles

    station = names.index(candidates[0])
    order = BY_COLUMN if np.ptp(sending[:2, 2]) else BY_ROW
    result = Scene(
        _links(*(field[:, station] for field in fields)),
        user_position_m=receivers_m,
        bs_position_m=senders_m[station],
        phase_origin="centre",
        bs_axes=turn(senders[station]) @ order,
        bs_grid=(sending @ order)[:, ::2] if len(sending) > 1 else None,
    )
    if not ris:
        return result
    surface = names.index(ris)
    own = _receiver_at(senders_m[surface], receivers_m)
    users = [user for user in range(len(receivers)) if user != own]
    return result._replace(
        direct=[result.direct[user] for user in users],
        bs_ris=result.direct[own],
        ris_user=_links(*(field[users, surface] for field in fields)),
        user_position_m=receivers_m[users],
        ris_position_m=senders_m[surface],
        ris_axes=turn(senders[surface]) @ BY_ROW,
    )


def _deepmimo(dataset: Any, what: str) -> tuple[list[Rays], np.ndarray, np.ndarray, np.ndarray]:
    """One transmitter's links, its receivers' positions, its own, and its array's axes."""
    if len(parts := getattr(dataset, "__dict__", {}).get("datasets", [dataset])) != 1:
        raise ValueError(f"{what} holds {len(parts)} DeepMIMO datasets; pick one, as in {what}[0]")
    settings = parts[0].ch_params
    power, phase, delay, phi_t, theta_t, phi_r, theta_r = (
        np.asarray(parts[0][name], float)[:, : settings.num_paths]
        for name in ("pwr_ant_gain", "phase", "delay", "aod_az", "aod_el", "aoa_az", "aoa_el")
    )
    gain = np.sqrt(power) * np.exp(1j * np.radians(phase))
    links = _links(gain, delay, phi_t, 90 - theta_t, phi_r, 90 - theta_r)
    turn = Rotation.from_euler("xyz", settings.bs_antenna["rotation"], degrees=True).as_matrix()
    return links, np.array(parts[0].rx_pos), np.array(parts[0].tx_pos).ravel(), turn @ BY_ROW


def scene_from_deepmimo(direct: Any, *, bs_ris: Any = None, ris_user: Any = None) -> Scene:
    """DeepMIMO v4 datasets, with the rotation, patterns and `num_paths` of their `ch_params`.

    `direct` runs from the base station to the users, `ris_user` from the RIS to the same users,
    and `bs_ris` from the base station to any receivers among which one is at the RIS.
    """
    links, users_m, bs_m, axes = _deepmimo(direct, "direct")
    result = Scene(links, user_position_m=users_m, bs_position_m=bs_m, bs_axes=axes)
    result = result._replace(first_subcarrier_at_carrier=True)
    if bs_ris is None and ris_user is None:
        return result
    if bs_ris is None or ris_user is None:
        raise ValueError("give both bs_ris and ris_user, or neither")
    incoming, receivers_m, sender_m, _ = _deepmimo(bs_ris, "bs_ris")
    outgoing, served_m, ris_m, axes = _deepmimo(ris_user, "ris_user")
    if not (np.array_equal(served_m, users_m) and np.array_equal(sender_m, bs_m)):
        raise ValueError("ris_user needs the users of direct, and bs_ris its base station")
    own = incoming[_receiver_at(ris_m, receivers_m)]
    return result._replace(bs_ris=own, ris_user=outgoing, ris_position_m=ris_m, ris_axes=axes)
