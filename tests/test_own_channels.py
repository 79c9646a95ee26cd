"""Users' ray-traced paths and matrices, against fields computed from distances alone."""

import os
import shutil
import subprocess
from pathlib import Path

import matio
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


@pytest.mark.parametrize("origin", ["first", "centre"])
def test_rows_equal_the_field_between_the_physical_elements(origin):
    height = np.random.default_rng(0).random(6)
    blocks = 300 * gaussian(1, 2, 3, 2, 2)  # Large, so that both routes weigh alike.
    grid = np.array([[i % 3, 0, i // 3] for i in range(6)]) / 2
    grid -= grid.mean(0) * (origin == "centre")
    antennas = BS + WAVELENGTH * (grid + np.outer(height, [0, 1, 0])) @ turned(40, -25, 70).T
    elements = RIS + WAVELENGTH * grid @ turned(10, 5, 30).T
    groups = [[0, 1, 2], [0, 2, 1]]
    channels = fim.channels_from_rays(
        SYSTEM,
        SCENE._replace(phase_origin=origin),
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


@pytest.mark.parametrize(
    ("ris", "bs_ris", "reached"),
    [("star", SCENE.bs_ris, [0, 1, 2]), ("star", fim.Rays(), [0, 1]), ("none", None, [0, 1])],
)
def test_a_user_with_no_path_is_refused_and_can_be_left_out(ris, bs_ris, reached):
    """User 2 is reached through the RIS alone, and user 3 has nothing but padding."""
    padding = fim.Rays(*6 * [[np.nan, 0]])
    scene = fim.Scene([*SCENE.direct, padding], bs_ris, [*SCENE.ris_user, padding])
    system = fim.System(users_transmit=0, users_reflect=1, ris=ris)
    users = fim.users_with_paths(system, scene)
    assert users.tolist() == reached
    channels = fim.channels_from_rays(system, scene, users[:, None])
    assert (fim.evaluate(system, channels, fim.solve(system, channels)).sum_rate > 0).all()
    for user in {2, 3} - set(reached):
        with pytest.raises(ValueError, match=f"user {user} has no path.*users_with_paths"):
            fim.channels_from_rays(system, scene, [[0], [user]])


def test_padding_is_dropped():
    """DeepMIMO pads with NaN, and Sionna with a gain of 0 and a delay of −1."""
    padding = [[np.nan, 0], [np.nan, -1]] + 4 * [[np.nan, 0]]
    padded = [fim.Rays(*map(np.append, rays, padding)) for rays in SCENE.direct[:2]]
    channels = fim.channels_from_rays(
        SYSTEM, SCENE._replace(direct=[*padded, fim.Rays()]), [0, 1, 2]
    )
    assert channels.equals(fim.channels_from_rays(SYSTEM, SCENE, [0, 1, 2]))


def in_radians(rays):
    return fim.Rays(*rays[:2], *np.radians(rays[2:]))


IN_RADIANS = fim.Scene(
    [*map(in_radians, SCENE.direct)], in_radians(SCENE.bs_ris), [*map(in_radians, SCENE.ris_user)]
)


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
        (with_first(delay_s=[0, 0, -1]), [0, 1, 2], {}, "between 0 and 1"),
        (with_first(departure_elevation_deg=[0, 0, 120]), [0, 1, 2], {}, "from the horizon"),
        (with_first(gain=[-130, -135, -140]), [0, 1, 2], {}, "no passive path"),
        (with_first(gain=[1, 0.5j, 0.3]), [0, 1, 2], {}, "direct link.*no path loss"),
        (IN_RADIANS, [0, 1, 2], {}, "like radians"),
        (SCENE._replace(phase_origin="center"), [0, 1, 2], {}, "did you mean 'centre'"),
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
    with pytest.raises(ValueError, match="give transmit_power_dbm"):
        fim.read_scene(folder)
    scene = fim.read_scene(folder, transmit_power_dbm=30)
    assert [len(rays.gain) for rays in scene.direct] == [2, 0, 1]
    np.testing.assert_allclose(np.array(scene.direct[0])[:, 0], [0.01j, 2e-8, 30, 40, 10, 20])
    assert scene.bs_position_m.tolist() == [1, 2, 3]


def test_the_factorys_dipoles_and_carrier_are_taken_out(folder):
    """At 60° of elevation a half-wave dipole has 2.15 − 7.58 dBi; 3 m lose 41.99 dB at 1 GHz."""
    (folder / "Info_BR.txt").write_text(f"0 {3 / LIGHT} {2 * (2.15 - 7.58) - 41.99} 0 60 180 -60")
    (gain,) = fim.read_scene(folder).bs_ris.gain
    assert gain == pytest.approx(WAVELENGTH / (4 * np.pi * 3), rel=1e-3)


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
    users, bs, ris = scene[3:6]
    ends = [(scene.bs_ris, bs, ris)]
    ends += [(rays, bs, user) for rays, user in zip(scene.direct, users, strict=True)]
    ends += [(rays, ris, user) for rays, user in zip(scene.ris_user, users, strict=True)]
    for rays, start, end in ends:
        gain, delay, *seen = (values[0] for values in rays)
        assert delay * LIGHT == pytest.approx(np.linalg.norm(end - start), abs=1e-3)
        error = np.array(seen) - [*angles(end - start), *angles(start - end)]
        assert np.abs((error + 180) % 360 - 180).max() < 0.01
        assert abs(gain) == pytest.approx(
            WAVELENGTH / (4 * np.pi * delay * LIGHT), rel=1e-3
        )  # Friis
        assert (np.abs(rays.gain) * rays.delay_s).max() < 1.001 * abs(gain) * delay
        # Phase falls with delay, as we assume, though at the rate of a 1 GHz carrier.
        assert abs(np.angle(gain * np.exp(2j * np.pi * 1e9 * delay))) < 1e-3
    with pytest.raises(ValueError, match="is on the reflect side"):
        fim.channels_from_rays(fim.System(), scene, [0, 1, 2, 3])


RIGID = SYSTEM.replace(morphing_range_wavelengths=0, ris_elements=4, group_size=4, subcarriers=2)
RIGID = RIGID.replace(noise_density_dbm_hz=30, subcarrier_bandwidth_hz=1)  # σ² = 1 W
ARRAYS = {"D": gaussian(2, 6, 3, 2, 5), "B": gaussian(3, 4, 6), "R": gaussian(4, 5, 2, 3, 4)}
LINKS = {
    "direct": ("D", "antenna user subcarrier draw"),
    "bs_ris": ("B", ["element", "antenna"]),
    "ris_user": ("R", "draw, subcarrier, user, element"),
}


def save_each(folder, arrays):
    folder.mkdir()
    for name, values in arrays.items():
        np.save(folder / f"{name}.npy", values)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("c.npz", lambda p, a: np.savez(p, **a)),
        ("c.mat", scipy.io.savemat),
        ("c.mat", matio.save_to_mat),
        ("folder", save_each),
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
        (RIGID, {"B": ARRAYS["B"].T}, {}, r"shape \(6, 4\) does not fit.*'element': 4"),
        (RIGID, {"R": ARRAYS["R"][:1]}, {}, "conflicting sizes for dimension 'draw'"),
        (RIGID, {"B": np.array([{}])}, {}, "allow_pickle=False"),
        (RIGID, {"B": ARRAYS["B"][0]}, {"bs_ris": ("B", "antenna")}, "no axis is named 'element'"),
        (RIGID, {}, {"bs_ris": ("B", "elements antenna")}, "did you mean 'element'"),
        (RIGID, {}, {"bs_ris": ("B", "subcarrier element antenna")}, "does not fit"),
        (RIGID, {"B": gaussian(0, 6, 1, 4)}, {}, "does not fit"),
        (RIGID, {}, {"bs_ris": ("G", "element antenna")}, "unknown array 'G'"),
        (RIGID, {}, {"bs_ris": None}, "give both"),
    ],
)
def test_bad_matrices_are_refused_by_name(tmp_path, system, arrays, links, message):
    np.savez(tmp_path / "c.npz", **ARRAYS | arrays)
    with pytest.raises(ValueError, match=message):
        fim.channels_from_matrices(system, tmp_path / "c.npz", **LINKS | links, convention="paper")


THERMAL = RIGID.replace(noise_density_dbm_hz=-174, subcarrier_bandwidth_hz=15e3, group_size=1)
FADING = {name: values / np.sqrt(2) for name, values in ARRAYS.items()}  # Of unit power.


def scaled(system, **factors):
    arrays = {name: factor * FADING[name] for name, factor in factors.items()}
    return fim.channels_from_matrices(system, arrays, **LINKS, convention="paper")


@pytest.mark.parametrize(
    ("factors", "link"),
    [
        ({"D": 1, "B": 1e-3, "R": 1e-3}, "direct"),
        ({"D": 64**-0.5, "B": 1e-3, "R": 1e-3}, "direct"),  # Of unit norm over 64 antennas.
        ({"D": 1e-6, "B": 1, "R": 1}, "cascaded"),
    ],
)
def test_a_link_with_no_path_loss_needs_normalised_noise(factors, link):
    for system in (THERMAL, RIGID.replace(noise_density_dbm_hz=-80)):
        with pytest.raises(ValueError, match=f"the {link} link.*no path loss"):
            scaled(system, **factors)
    for snr_db in (0, 60):
        channels = scaled(RIGID.replace(noise_density_dbm_hz=30 - snr_db), **factors)
        np.testing.assert_array_equal(channels.bs_ris[0, 0], factors["B"] * FADING["B"])


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("db", [-60, -30, 60])
def test_a_link_in_db_is_refused_however_faint_the_others(link, db):
    name = LINKS[link][0]
    arrays = {key: 1e-9 * values for key, values in FADING.items()} | {name: db + FADING[name].real}
    with pytest.raises(ValueError, match=f"the {link} link.*in dB"):
        fim.channels_from_matrices(THERMAL, arrays, **LINKS, convention="paper")


def test_one_hop_may_carry_the_loss_of_both():
    rows = [
        library_rows(THERMAL, scaled(THERMAL, D=0, B=b, R=r), np.zeros(6), gaussian(5, 2, 4, 1, 1))
        for b, r in [(1e-3, 1e-3), (1, 1e-6), (1e-6, 1)]
    ]
    np.testing.assert_allclose(rows[1:], [rows[0], rows[0]])


def test_a_cascade_needs_the_loss_of_two_hops():
    cascade = FADING["R"][..., None] * FADING["B"]
    link = {"cascaded": ("G", "draw subcarrier user element antenna"), "convention": "paper"}
    for values in (cascade, 20 * np.log10(np.abs(1e-6 * cascade))):
        with pytest.raises(ValueError, match="the cascaded link.*in dB or has no path loss"):
            fim.channels_from_matrices(THERMAL, {"G": values}, **link)
    channels = fim.channels_from_matrices(THERMAL, {"G": 1e-6 * cascade}, **link)
    product = channels.ris_user * channels.bs_ris
    np.testing.assert_allclose(product.transpose(*link["cascaded"][1].split()), 1e-6 * cascade)


def test_the_axis_order_is_never_guessed():
    with pytest.raises(TypeError, match="direct needs a name and an axis order"):
        fim.channels_from_matrices(RIGID, ARRAYS, **LINKS | {"direct": "D"}, convention="paper")


PAIR = RIGID.replace(ris="none", users_reflect=1, antennas_x=2, subcarriers=1)
H = gaussian(6, 2, 4)


def imported(source, name="H", axes="user antenna"):
    channels = fim.channels_from_matrices(PAIR, source, direct=(name, axes), convention="paper")
    return channels.direct.values[:, :, 0]


def cells(*parts):
    row = np.empty((1, len(parts)), object)
    for place, part in enumerate(parts):
        row[0, place] = part
    return row


@pytest.mark.parametrize("version", ["v7", "v7.3"])
def test_every_form_in_a_workspace_gives_the_matrix(tmp_path, version):
    workspace = {
        "label": np.array([["a MATLAB string object"]], np.dtypes.StringDType()),
        "H": H,
        "h1": H[:1].T,
        "h2": H[1:].T,
        "setup": {"H": H, "inner": {"trials": cells(2 * H, H)}},
        "runs": np.array([[(2 * H,), (H,)]], [("H", object)]),
        "trials": cells(H, 2 * H),
        "each": cells(H[:1], H[1:]),
        "spare": H[None, :, None],
        "thin": scipy.sparse.csc_array(H),
        "note": np.array(["abcd", "efgh"]),
    }
    matio.save_to_mat(path := tmp_path / "w.mat", workspace, version)
    parts = ["setup.H", "setup.inner.trials{2}", "runs(2).H", "trials{1}", "trials{1, 1}"]
    for name in ["H", ["h1", "h2"], "each", "spare", "thin", *parts]:
        np.testing.assert_array_equal(imported(path, name), [H], err_msg=str(name))
    np.testing.assert_array_equal(imported(path, "trials", "draw user antenna"), [H, 2 * H])
    refused = dict.fromkeys(["note", "label", "setup"], "not an array of numbers") | {
        "trials{0}": "no cell or struct 0",
        "trials{3}": "no cell or struct 3",
        "H(1)": "no cell or struct 1",
        "runs.H": "not a single struct",
        "setup.G": "unknown field 'G'",
        "trial": "did you mean 'trials'",
        "H'": "expected a name such as",
    }
    for name, message in refused.items():
        with pytest.raises(ValueError, match=message):
            imported(path, name)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(ValueError, match="w.mat: the file is damaged"):
        imported(path)


@pytest.mark.skipif(not shutil.which("octave"), reason="needs Octave")
def test_octaves_files_are_read_or_say_how_to_save(tmp_path):
    theirs, ours = ["text", "binary", "hdf5", "zip"], ["v7", "v6", "v4"]
    saves = "".join(f"save -{form} {form}.mat H;" for form in theirs + ours)
    script = f"H = [1 2 3 4; 5 6 7 8i]; {saves}"
    subprocess.run(["octave", "-qf", "--eval", script], cwd=tmp_path, check=True)
    for form in ours:
        assert imported(tmp_path / f"{form}.mat").tolist() == [[[1, 2, 3, 4], [5, 6, 7, 8j]]]
    for form in theirs:
        with pytest.raises(ValueError, match="in Octave, save with -v7"):
            imported(tmp_path / f"{form}.mat")


def test_tensors_npy_files_and_sionnas_six_axes(tmp_path):
    np.save(tmp_path / "response.npy", H.reshape(2, 1, 1, 4, 1, 1))
    lazy = torch.tensor(H.conj(), requires_grad=True).conj()
    for source in ({"H": lazy}, {"H": list(lazy)}, tmp_path / "response.npy"):
        np.testing.assert_array_equal(imported(source), [H])
    six = imported(tmp_path / "response.npy", axes="user antenna subcarrier")
    np.testing.assert_array_equal(six, [H])
    with pytest.raises(ValueError, match="holds one array"):
        fim.channels_from_matrices(RIGID, tmp_path / "response.npy", **LINKS, convention="paper")


@pytest.mark.parametrize("convention", ["physical", "paper"])
def test_a_cascaded_channel_without_a_direct_link_gives_its_row(convention):
    system, phi = RIGID.replace(group_size=1), gaussian(5, 2, 4, 1, 1)
    physical = ARRAYS["R"][..., None] * ARRAYS["B"]
    physical[:, :, 0, 1] = physical[:, :, :, 2] = 0  # Elements that one user, or nobody, sees.
    given = {"G": physical if convention == "physical" else physical.conj()}
    link = {"cascaded": ("G", "draw subcarrier user element antenna"), "convention": convention}
    channels = fim.channels_from_matrices(system, given, **link)
    expected = np.einsum("dnukm,uk->dunm", physical, phi[[0, 1, 1], :, 0, 0])
    np.testing.assert_allclose(library_rows(system, channels, np.zeros(6), phi), expected)
    with pytest.raises(ValueError, match="describe a diagonal surface"):
        fim.channels_from_matrices(RIGID, given, **link)
    with pytest.raises(ValueError, match="do not share one link"):
        fim.channels_from_matrices(system, {"G": gaussian(0, *physical.shape)}, **link)


def test_the_committed_street_has_lines_of_sight_that_agree_with_its_positions():
    saved = np.load(Path(__file__).parents[1] / "notebooks/explore/street.npz")
    users, bs, ris = (saved[f"{name}_position_m"] for name in ("user", "bs", "ris"))
    links = saved["links"]
    seen = [(links[0], bs, ris), *zip(links[13:25], 12 * [bs], users[12:], strict=True)]
    for link, start, end in seen:
        gain, delay, *leaving = link[:4, np.abs(link[0]).argmax()]
        distance = np.linalg.norm(end - start)
        # Friis, less a little for the polarisation of the tilted base station.
        assert 0.99 < abs(gain) * 4 * np.pi * distance * 10e9 / LIGHT < 1.0001
        np.testing.assert_allclose(
            [delay * LIGHT, *leaving], [distance, *angles(end - start)], atol=1e-3
        )
