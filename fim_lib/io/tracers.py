"""Sionna RT's and DeepMIMO's own objects as a `Scene`."""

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
        raise ValueError(f"the RIS transmits from {position_m}, and needs a receiver there too")
    return int(distance.argmin())


def scene_from_sionna(scene: Any, paths: Any, *, bs: str = "", ris: str = "") -> Scene:
    """A Sionna RT scene and the `Paths` that its solver found, with the arrays as they lie there.

    `bs` and `ris` name transmitters; `bs` may be left out if there is no other. The receiver at
    the RIS's position is the RIS, and the others are the users, in order, of one antenna each.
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
    devices = [*scene.transmitters.values(), *scene.receivers.values()]
    senders_m, receivers_m = paths.sources.numpy().T, paths.targets.numpy().T
    now = np.array([device.position.numpy().ravel() for device in devices])
    traced = np.concatenate([senders_m, receivers_m])
    if now.shape != traced.shape or not np.allclose(now, traced, atol=1e-3):
        raise ValueError("the scene's devices have changed since these paths: trace it again")
    turns = Rotation.from_euler("ZYX", [one.orientation.numpy().ravel() for one in devices])
    sender_axes, receiver_axes = np.split(turns.as_matrix(), [len(names)])

    gain, delay = paths.cir(normalize_delays=False, out_type="numpy")
    gain = gain[:, 0, :, 0, :, 0]  # (receiver, transmitter, path)
    radians = [getattr(paths, name).numpy() for name in ("phi_t", "theta_t", "phi_r", "theta_r")]
    angles = np.degrees(radians, dtype=float).reshape(4, *gain.shape)
    angles[1::2] = 90 - angles[1::2]
    # Sionna's gains hold each antenna's phase from its array's centre. Take out antenna 0's.
    sending, receiving = (array.normalized_positions.numpy().T.astype(float) for array in arrays)
    cycles = np.einsum("rtpi,ti->rtp", direction(*angles[:2]), sender_axes @ sending[0])
    cycles += np.einsum("rtpi,ri->rtp", direction(*angles[2:]), receiver_axes @ receiving[0])
    fields = gain * np.exp(-2j * np.pi * cycles), delay.reshape(gain.shape), *angles

    station = names.index(candidates[0])
    order = BY_COLUMN if np.ptp(sending[:2, 2]) else BY_ROW
    direct = _links(*(field[:, station] for field in fields))
    result = Scene(direct, user_position_m=receivers_m, bs_position_m=senders_m[station])
    result = result._replace(bs_axes=sender_axes[station] @ order, phase_origin="centre")
    result = result._replace(bs_grid=((sending - sending[0]) @ order)[:, ::2])
    if not ris:
        return result
    surface = names.index(ris)
    own = _receiver_at(senders_m[surface], receivers_m)
    users = [user for user in range(len(receivers_m)) if user != own]
    return result._replace(
        direct=[direct[user] for user in users],
        bs_ris=direct[own],
        ris_user=_links(*(field[users, surface] for field in fields)),
        user_position_m=receivers_m[users],
        ris_position_m=senders_m[surface],
        ris_axes=sender_axes[surface] @ BY_ROW,
    )


def _chosen(dataset: Any, group: str) -> set[str]:
    """The settings in a group of `ch_params` that are not at DeepMIMO's default."""
    from deepmimo import ChannelParameters  # It is optional.

    given, default = dataset.ch_params[group], ChannelParameters()[group]
    return {name for name, value in default.items() if not np.array_equal(given[name], value)}


def _deepmimo(dataset: Any, what: str) -> tuple[Any, Scene]:
    """One transmitter's dataset, and its links, array and subcarriers as a scene."""
    if len(parts := getattr(dataset, "__dict__", {}).get("datasets", [dataset])) != 1:
        raise ValueError(f"{what} holds {len(parts)} DeepMIMO datasets; pick one, as in {what}[0]")
    data = parts[0]
    panel, ofdm = data.ch_params.bs_antenna, data.ch_params.ofdm
    if ofdm.rx_filter or not data.ch_params.freq_domain:
        raise ValueError(f"{what}: the model is unfiltered OFDM; set rx_filter=0 and freq_domain=1")
    names = "pwr_ant_gain", "phase", "delay", "aod_az", "aod_el", "aoa_az", "aoa_el"
    paths = min(data.ch_params.num_paths, data.delay.shape[1])
    table = np.array([data[name][:, :paths] for name in names], float)
    power, phase, delay, phi_t, theta_t, phi_r, theta_r = table
    spacing_hz = ofdm.bandwidth / ofdm.subcarriers
    gain = np.sqrt(power) * np.exp(1j * np.radians(phase))
    gain[delay * spacing_hz >= 1] = 0  # DeepMIMO drops a path that is later than one symbol.
    # Its defaults bind nothing, until they have made a channel that ours could differ from.
    computed = data.hasattr("channel")
    grid = panel.spacing * np.indices(panel.shape).T.reshape(-1, 2)
    return data, Scene(
        _links(gain, delay, phi_t, 90 - theta_t, phi_r, 90 - theta_r),
        user_position_m=np.array(data.rx_pos),
        bs_position_m=np.ravel(data.tx_pos),
        bs_axes=Rotation.from_euler("xyz", panel.rotation, degrees=True).as_matrix() @ BY_ROW,
        bs_grid=grid if computed or _chosen(data, "bs_antenna") & {"shape", "spacing"} else None,
        subcarriers=np.array(ofdm.selected_subcarriers),
        subcarrier_spacing_hz=spacing_hz if computed or _chosen(data, "ofdm") else None,
    )


def scene_from_deepmimo(direct: Any, *, bs_ris: Any = None, ris_user: Any = None) -> Scene:
    """DeepMIMO v4 datasets, with the panels, subcarriers and `num_paths` of their `ch_params`.

    `direct` runs from the base station to the users, `ris_user` from the RIS to the same users,
    and `bs_ris` from the base station to any receivers among which one is at the RIS.
    """
    direct, result = _deepmimo(direct, "direct")
    if bs_ris is None and ris_user is None:
        return result
    if bs_ris is None or ris_user is None:
        raise ValueError("give both bs_ris and ris_user, or neither")
    bs_ris, incoming = _deepmimo(bs_ris, "bs_ris")
    ris_user, outgoing = _deepmimo(ris_user, "ris_user")
    same_users = np.array_equal(ris_user.rx_pos, direct.rx_pos)
    if not same_users or not np.array_equal(bs_ris.tx_pos, direct.tx_pos):
        raise ValueError("ris_user needs the users of direct, and bs_ris its base station")
    for data, group, leading in (  # Each panel, and the band, is described more than once.
        (bs_ris, "bs_antenna", direct.ch_params.bs_antenna),
        (bs_ris, "ue_antenna", ris_user.ch_params.bs_antenna),
        (bs_ris, "ofdm", direct.ch_params.ofdm),
        (ris_user, "ofdm", direct.ch_params.ofdm),
    ):
        for name in sorted(_chosen(data, group) - {"radiation_pattern"}):
            if not np.array_equal(data.ch_params[group][name], leading[name]):
                raise ValueError(f"direct, bs_ris and ris_user disagree on {group}.{name}")
    return result._replace(
        bs_ris=incoming.direct[_receiver_at(np.ravel(ris_user.tx_pos), np.array(bs_ris.rx_pos))],
        ris_user=outgoing.direct,
        ris_position_m=outgoing.bs_position_m,
        ris_axes=outgoing.bs_axes,
        ris_grid=outgoing.bs_grid,
    )
