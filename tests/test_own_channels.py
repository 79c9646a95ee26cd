"""Users' ray-traced paths and matrices, against fields computed from distances alone."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import torch

import fim_lib as fim
from fim_lib.model.physics import channel_rows

LIGHT = 299_792_458.0
CARRIER = 60e9
WAVELENGTH = LIGHT / CARRIER
BS, RIS = np.array([900.0, -700, 300]), np.array([0.0, 500, 100])
USERS = np.array([[300.0, 1500, -200], [-800, -400, 50], [600, -100, -300]])
WALLS = np.array([[2000.0, 300, 900], [-1500, -900, -700]])
SYSTEM = fim.System(
    users_transmit=1, users_reflect=2, antennas_x=3, ris_elements=6, group_size=2, subcarriers=3
)


def angles(vector):
    x, y, z = vector
    return np.degrees([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))])


def field(route, frequency):
    """The amplitude after travelling through the points of `route`."""
    length = np.linalg.norm(np.diff(route, axis=0), axis=1).sum()
    return np.exp(-2j * np.pi * frequency * length / LIGHT) / length, length / LIGHT


def trace(start, end, bounces):
    routes = [[start, *bounce, end] for bounce in bounces]
    paths = [(*field(r, CARRIER), *angles(r[1] - r[0]), *angles(r[-2] - r[-1])) for r in routes]
    return fim.Rays(*zip(*paths, strict=True))


# Three paths, one path and no path; then the same the other way round.
DIRECT = [[[], [WALLS[0]], [WALLS[1]]], [[WALLS[1]]], []]
FROM_RIS = DIRECT[::-1]
TO_RIS = [[], [WALLS[0]]]
SCENE = fim.Scene(
    [trace(BS, user, bounces) for user, bounces in zip(USERS, DIRECT, strict=True)],
    trace(BS, RIS, TO_RIS),
    [trace(RIS, user, bounces) for user, bounces in zip(USERS, FROM_RIS, strict=True)],
    USERS,
    BS,
    RIS,
)


def turned(turn, tilt, roll):
    (cz, cx, cy), (sz, sx, sy) = (f(np.radians([turn, tilt, roll])) for f in (np.cos, np.sin))
    about_z = np.array([[cz, -sz, 0], [sz, cz, 0], [0, 0, 1]])
    about_x = np.array([[1, 0, 0], [0, cx, -sx], [0, sx, cx]])
    return about_z @ about_x @ np.array([[cy, 0, sy], [0, 1, 0], [-sy, 0, cy]])


def library_rows(system, channels, height, scattering):
    tensors = fim.channel_tensors(system, channels)
    rows = channel_rows(system, tensors, torch.tensor(height), torch.tensor(scattering))
    return rows.numpy(force=True) * system.noise_power_w**0.5


def gaussian(seed, *shape):
    return np.random.default_rng(seed).normal(size=(*shape, 2)) @ [1, 1j]


def test_rows_equal_the_field_between_the_physical_elements():
    height = np.random.default_rng(0).random(6)
    blocks = 300 * gaussian(1, 2, 3, 2, 2)  # Large, so that both routes weigh alike.
    grid = np.array([[i % 3, 0, i // 3] for i in range(6)]) / 2
    antennas = BS + WAVELENGTH * (grid + np.outer(height, [0, 1, 0])) @ turned(40, -25, 70).T
    elements = RIS + WAVELENGTH * grid @ turned(10, 5, 30).T
    groups = [[0, 1, 2], [0, 2, 1]]
    channels = fim.channels_from_rays(
        SYSTEM,
        SCENE,
        groups,
        bs_orientation_deg=(40, -25, 70),
        ris_orientation_deg=(10, 5, 30),
        ris_rows=2,
        subcarrier_spacing_hz=120e3,
    )
    rows = library_rows(SYSTEM, channels, height, blocks)

    def link(starts, ends, bounces, f):
        return np.array(
            [[sum(field([s, *b, e], f)[0] for b in bounces) for s in starts] for e in ends]
        )

    for (draw, column), user in np.ndenumerate(groups):
        phi = scipy.linalg.block_diag(*blocks[min(column, 1)])
        for n, f in enumerate(CARRIER + 120e3 * np.array([-1, 0, 1])):
            cascade = link(elements, [USERS[user]], FROM_RIS[user], f) @ phi
            expected = cascade @ link(antennas, elements, TO_RIS, f)
            expected += link(antennas, [USERS[user]], DIRECT[user], f)
            assert np.abs(rows[draw, column, n] - expected).max() < 1e-3 * np.abs(expected).max()


def test_a_user_with_no_path_at_all_has_a_zero_channel():
    system = fim.System(users_transmit=0, users_reflect=1, ris="none")
    channels = fim.channels_from_rays(system, fim.Scene([fim.Rays()]), [0])
    metrics = fim.evaluate(system, channels, fim.solve(system, channels))
    assert metrics.energy_efficiency.item() == 0


def with_first(**changes):
    return SCENE._replace(direct=[SCENE.direct[0]._replace(**changes), *SCENE.direct[1:]])


@pytest.mark.parametrize(
    ("scene", "groups", "options", "message"),
    [
        (SCENE, [1, 0, 2], {}, "user 1 is on the reflect side"),
        (SCENE, [0, 1, 3], {}, "numbered 0 to 2"),
        (SCENE, [0, 1, -1], {}, "numbered 0 to 2"),
        (SCENE, [0, 1], {}, "one row of 3 users"),
        (SCENE, [0, 1, 2], {"ris_rows": 4}, "ris_rows=4"),
        (SCENE, [0, 1, 2], {"bs_orientation_deg": 90}, "bs_orientation_deg"),
        (SCENE._replace(bs_ris=None), [0, 1, 2], {}, "lacks bs_ris"),
        (with_first(gain=[1, np.nan, 1]), [0, 1, 2], {}, r"direct\[0\]: gain holds NaN"),
        (with_first(delay_s=[0, 0]), [0, 1, 2], {}, "delay_s has shape"),
        (with_first(delay_s=[50, 60, 70]), [0, 1, 2], {}, "give seconds"),
        (with_first(departure_elevation_deg=[0, 0, 120]), [0, 1, 2], {}, "from the horizon"),
    ],
)
def test_bad_rays_are_refused_by_name(scene, groups, options, message):
    with pytest.raises(ValueError, match=message):
        fim.channels_from_rays(SYSTEM, scene, groups, **options)


@pytest.fixture
def folder(tmp_path):
    files = {
        "AP_pos": "AP positions (x y z)\n1 2 3",
        "RIS_pos": "0 5 3",
        "UE_pos": "UE positions (x y z)\n1 1 1\n2 2 1\n3 3 1\n\n",
        "Info_BR": "0 1e-8 -30 1 2 3 4",
        "Info_BM": "90 2e-8 -10 10 20 30 40\n0\t3e-8  -30 1 2 3 4 #\n<ue>\n<UE> \n0 0 0 0 0 0 0",
        "Info_RM": "<ue>\n<ue>\n",
    }
    for name, text in files.items():
        (tmp_path / f"{name}.txt").write_text(text, "utf-8-sig", newline="\r\n")
    return tmp_path


def test_a_folder_is_read_as_its_format_says(folder):
    scene = fim.read_scene(folder)
    assert [len(rays.gain) for rays in scene.direct] == [2, 0, 1]
    np.testing.assert_allclose(np.array(scene.direct[0])[:, 0], [0.01j, 2e-8, 30, 40, 10, 20])
    assert scene.bs_position_m.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,5 1e-8 -30 1 2 3 4", "line 1: expected 7"),
        ("\n0 1e-8 nan 1 2 3 4", "line 2: expected 7 finite"),
        ("", "holds no numbers"),
        ("0 1e-8 -30 1 2 3", "line 1: expected 7"),
        ("0 1e-8 -30 1 2 3 4\n<ue>", "2 blocks of paths, but UE_pos.txt lists 3"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(folder, text, message):
    (folder / "Info_BM.txt").write_text(text)
    with pytest.raises(ValueError, match=f"Info_BM.txt.*{message}"):
        fim.read_scene(folder)


def test_the_factory_lines_of_sight_agree_with_its_positions():
    beside = Path(__file__).parents[2] / "shared/data/factory-60ghz"
    folder = Path(os.environ.get("FIM_FACTORY_DATA") or beside)
    if not folder.is_dir():
        pytest.skip("set FIM_FACTORY_DATA to the data of github.com/WiSeCom-Lab/RIS-ray-tracing")
    scene = fim.read_scene(folder)
    users, bs, ris = scene[3:]
    ends = [(scene.bs_ris, bs, ris)]
    ends += [(rays, bs, user) for rays, user in zip(scene.direct, users, strict=True)]
    ends += [(rays, ris, user) for rays, user in zip(scene.ris_user, users, strict=True)]
    for rays, start, end in ends:
        gain, delay, *seen = (values[0] for values in rays)
        assert delay * LIGHT == pytest.approx(np.linalg.norm(end - start), abs=1e-3)
        error = np.array(seen) - [*angles(end - start), *angles(start - end)]
        assert np.abs((error + 180) % 360 - 180).max() < 0.01
        # Phase falls with delay, as we assume, though at the rate of a 1 GHz carrier.
        assert abs(np.angle(gain * np.exp(2j * np.pi * 1e9 * delay))) < 1e-3
    with pytest.raises(ValueError, match="is on the reflect side"):
        fim.channels_from_rays(fim.System(), scene, [0, 1, 2, 3])


RIGID = SYSTEM.replace(morphing_range_wavelengths=0, ris_elements=4, group_size=4, subcarriers=2)
ARRAYS = {"D": gaussian(2, 6, 3, 2, 5), "B": gaussian(3, 4, 6), "R": gaussian(4, 5, 2, 3, 4)}
LINKS = {
    "direct": ("D", "antenna user subcarrier draw"),
    "bs_ris": ("B", ["element", "antenna"]),
    "ris_user": ("R", "draw, subcarrier, user, element"),
}


def save_matlab_hdf5(path, arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in arrays.items():
            file[name] = np.rec.fromarrays([values.real.T, values.imag.T], names="real,imag")


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("c.npz", lambda p, a: np.savez(p, **a)),
        ("c.mat", scipy.io.savemat),
        ("c.mat", save_matlab_hdf5),
    ],
)
def test_physical_matrices_give_the_physical_row(tmp_path, name, save):
    save(tmp_path / name, ARRAYS)
    channels = fim.channels_from_matrices(RIGID, tmp_path / name, **LINKS, convention="physical")
    phi = gaussian(5, 2, 1, 4, 4)
    expected = np.einsum("dnuk,ukl,lm->dunm", ARRAYS["R"], phi[[0, 1, 1], 0], ARRAYS["B"])
    expected += ARRAYS["D"].transpose(3, 1, 2, 0)
    np.testing.assert_allclose(library_rows(RIGID, channels, np.zeros(6), phi), expected)


def test_each_link_may_have_its_own_convention():
    mixed = {"direct": "paper", "bs_ris": "physical", "ris_user": "paper"}
    arrays = {**ARRAYS, "D": ARRAYS["D"].conj(), "R": ARRAYS["R"].conj()}
    channels = fim.channels_from_matrices(RIGID, arrays, **LINKS, convention=mixed)
    assert channels.equals(
        fim.channels_from_matrices(RIGID, ARRAYS, **LINKS, convention="physical")
    )


def test_trailing_axes_that_matlab_dropped_are_restored(tmp_path):
    scipy.io.savemat(tmp_path / "c.mat", {"D": ARRAYS["D"][:, :, 0, 0]})
    system = RIGID.replace(ris="none", subcarriers=1)
    channels = fim.channels_from_matrices(
        system, tmp_path / "c.mat", direct=LINKS["direct"], convention="paper"
    )
    np.testing.assert_array_equal(channels.direct[0, :, 0], ARRAYS["D"][:, :, 0, 0].T)


@pytest.mark.parametrize(
    ("system", "arrays", "links", "message"),
    [
        (RIGID.replace(morphing_range_wavelengths=1), {}, {}, "cannot morph"),
        (RIGID, {"B": ARRAYS["B"] * np.nan}, {}, "bs_ris, the array 'B'.*NaN"),
        (RIGID, {"B": ARRAYS["B"].T}, {}, "6 along 'element'; the system needs 4"),
        (RIGID, {"R": ARRAYS["R"][:1]}, {}, "number of draws"),
        (RIGID, {"B": np.array([{}])}, {}, "allow_pickle=False"),
        (RIGID, {"B": ARRAYS["B"][0]}, {"bs_ris": ("B", "antenna")}, "no axis is named 'element'"),
        (RIGID, {}, {"bs_ris": ("B", "elements antenna")}, "did you mean 'element'"),
        (RIGID, {}, {"bs_ris": ("B", "draw element antenna")}, "3 axes are named"),
        (RIGID, {}, {"bs_ris": ("G", "element antenna")}, "unknown array 'G'"),
        (RIGID, {}, {"bs_ris": None}, "give both"),
    ],
)
def test_bad_matrices_are_refused_by_name(tmp_path, system, arrays, links, message):
    np.savez(tmp_path / "c.npz", **ARRAYS | arrays)
    with pytest.raises(ValueError, match=message):
        fim.channels_from_matrices(system, tmp_path / "c.npz", **LINKS | links, convention="paper")


def test_the_axis_order_is_never_guessed():
    with pytest.raises(TypeError, match="direct needs a name and an axis order"):
        fim.channels_from_matrices(RIGID, ARRAYS, **LINKS | {"direct": "D"}, convention="paper")
