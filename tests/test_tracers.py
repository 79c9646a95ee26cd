"""The importers against Sionna RT's and DeepMIMO's own frequency responses."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from test_install_and_docs import examples
from test_own_channels import gaussian, library_rows

import fim_lib as fim

SYSTEM = fim.System(
    users_transmit=0, users_reflect=2, ris="none", subcarriers=3, subcarrier_bandwidth_hz=1e6
)
WITH_RIS = SYSTEM.replace(ris="reflect", ris_elements=6, group_size=6)
PHI = 3000 * gaussian(0, 2, 1, 6, 6)  # Large, so that both routes weigh alike.
USERS = [[20, 3, 1.5], [-5, -4, 1.5], [-40, 30, 1.5]]  # The last is indoors, and has no path.
RIS = [10, 8, 5]


def rows(system, scene, height=0.0, **options):
    channels = fim.channels_from_rays(system, scene, [0, 1], **options)
    return library_rows(system, channels, height + np.zeros(system.antennas), PHI)[0]


def assert_same(ours, theirs, within=1e-4):
    """Both libraries work in single precision."""
    assert np.abs(theirs[:2]).min() > 0 and not theirs[2].any()
    np.testing.assert_allclose(ours, theirs[:2], rtol=0, atol=within * np.abs(theirs).max())


@pytest.fixture(scope="module")
def rt():
    return pytest.importorskip("sionna.rt")


def planar(rt, rows=1, columns=1, polarization="V"):
    return rt.PlanarArray(
        num_rows=rows, num_cols=columns, pattern="dipole", polarization=polarization
    )


def placed(rt, positions):
    """An array with antennas at these positions, in wavelengths; it faces +x."""
    array = planar(rt)
    return rt.AntennaArray(array.antenna_pattern, type(array.normalized_positions)(positions.T))


def trace(rt, sending, receiving=None, ris=False, **options):
    site = rt.load_scene(rt.scene.simple_street_canyon)
    site.frequency, site.tx_array, site.rx_array = 10e9, sending, receiving or planar(rt)
    site.add(rt.Transmitter("bs", position=[-30, 1, 10], orientation=[0.3, 0.2, -0.4]))
    for user, position in enumerate(USERS):
        site.add(rt.Receiver(f"user {user}", position=position))
    if ris:
        site.add(rt.Transmitter("ris", position=RIS, orientation=[-1.7, 0.1, 0.1]))
        site.add(rt.Receiver("ris input", position=RIS, orientation=[-1.7, 0.1, 0.1]))
    options |= {"max_depth": 2, "refraction": False, "samples_per_src": 20_000}
    return site, rt.PathSolver()(site, **options)


def response(paths):
    """(receiver, transmitter, subcarrier, receiving antenna, sending antenna)."""
    values = paths.cfr([-1e6, 0, 1e6], normalize_delays=False, out_type="numpy")
    return values[..., 0, :].transpose(0, 2, 4, 1, 3)


@pytest.mark.parametrize(("shape", "x", "z"), [((1, 4), 4, 1), ((2, 2), 2, 2), ((2, 3), 2, 3)])
def test_a_rigid_array_has_sionnas_response_in_sionnas_numbering(rt, shape, x, z):
    site, paths = trace(rt, planar(rt, *shape))
    scene = fim.scene_from_sionna(site, paths)
    assert_same(
        rows(SYSTEM.replace(antennas_x=x, antennas_z=z), scene), response(paths)[:, 0, :, 0]
    )
    assert fim.users_with_paths(SYSTEM, scene).tolist() == [0, 1]
    with pytest.raises(ValueError, match=f"antennas_x={x}, antennas_z={z} and spacing_wav.*=0.5,"):
        rows(SYSTEM.replace(antennas_x=3, antennas_z=2), scene)


def test_moved_antennas_and_both_ris_hops_have_sionnas_response(rt):
    height = np.random.default_rng(0).random(6)
    flat = np.array([[0, (i % 3 - 1) / 2, (i // 3 - 0.5) / 2] for i in range(6)])
    moved = placed(rt, flat + np.outer(height, [1, 0, 0]))
    direct = response(trace(rt, moved, ris=True)[1])[:3, 0, :, 0]
    to_ris = response(trace(rt, moved, placed(rt, flat), ris=True)[1])[3, 0]
    from_ris = response(trace(rt, placed(rt, flat), ris=True)[1])[:3, 1, :, 0]
    cascade = np.einsum("unk,kl,nlm->unm", from_ris, PHI[1, 0], to_ris)
    assert 0.1 < np.abs(cascade).max() / np.abs(direct).max() < 10

    for receiving in (planar(rt), planar(rt, 2, 2)):  # A receiver's array plays no part.
        scene = fim.scene_from_sionna(*trace(rt, planar(rt), receiving, ris=True), ris="ris")
        ours = rows(WITH_RIS.replace(antennas_x=3), scene, height, ris_rows=2)
        assert_same(ours, direct + cascade)
    with pytest.raises(ValueError, match="user 0 is on the reflect side"):
        rows(WITH_RIS.replace(users_transmit=1, users_reflect=1), scene)


def test_traces_that_do_not_fit_the_model_are_refused(rt):
    with pytest.raises(ValueError, match="one polarisation"):
        fim.scene_from_sionna(*trace(rt, planar(rt, polarization="VH")))
    with pytest.raises(ValueError, match="synthetic_array=True"):
        fim.scene_from_sionna(*trace(rt, planar(rt, 1, 2), synthetic_array=False))
    site, paths = trace(rt, planar(rt), ris=True, synthetic_array=False)
    assert len(fim.scene_from_sionna(site, paths, bs="bs").direct) == 4
    with pytest.raises(ValueError, match="name the base station"):
        fim.scene_from_sionna(site, paths)
    with pytest.raises(ValueError, match="unknown transmitter 'RIS'"):
        fim.scene_from_sionna(site, paths, ris="RIS")
    with pytest.raises(ValueError, match="needs a receiver there too"):
        fim.scene_from_sionna(site, paths, ris="bs")
    site.get("user 0").position = [0, 0, 1]
    with pytest.raises(ValueError, match="trace it again"):
        fim.scene_from_sionna(site, paths, ris="ris")


@pytest.fixture(scope="module")
def dm():
    return pytest.importorskip("deepmimo")


def dataset(dm, seed, sender, receivers):
    """Random paths in DeepMIMO's units, padded as it pads them: four, two and no paths."""
    ranges = {"power": (-90, -70), "phase": (-180, 180), "delay": (1e-8, 5e-7)}
    ranges |= {f"{end}_az": (-180, 180) for end in ("aod", "aoa")}
    ranges |= {f"{end}_el": (0, 180) for end in ("aod", "aoa")}
    rng, padding = np.random.default_rng(seed), np.arange(4) >= np.array([[4], [2], [0]])
    data = {k: np.where(padding, np.nan, rng.uniform(*v, (3, 4))) for k, v in ranges.items()}
    places = {"tx_pos": np.array([sender], float), "rx_pos": np.array(receivers, float)}
    return dm.Dataset(data | places | {"scene": dm.Scene()})


def generate(dm, data, bs_antenna, ue_antenna=None, ofdm=None, **settings):
    """(receiver, subcarrier, receiving antenna, sending antenna), without DeepMIMO's 1/√N."""
    band = {"subcarriers": 16, "bandwidth": 16e6, "selected_subcarriers": np.arange(3)}
    parameters = dm.ChannelParameters(
        bs_antenna=bs_antenna, ue_antenna=ue_antenna or {}, ofdm=band | (ofdm or {}), **settings
    )
    channel = np.array(data.compute_channels(parameters)).transpose(0, 3, 1, 2)
    return channel * parameters.ofdm.subcarriers**0.5


BS_PANEL = {"shape": [3, 2], "rotation": [20, -30, 50]}
RIS_PANEL = {"shape": [3, 2], "rotation": [5, 10, -100]}


@pytest.mark.parametrize("pattern", ["isotropic", "halfwave-dipole"])
def test_a_rigid_array_and_both_ris_hops_have_deepmimos_response(dm, pattern):
    bs, system = [-30, 1, 10], WITH_RIS.replace(antennas_x=3)
    direct, ris_user = dataset(dm, 1, bs, USERS), dataset(dm, 2, RIS, USERS)
    bs_ris = dataset(dm, 3, bs, [[0, 0, 0], RIS, [1, 1, 1]])
    panel = BS_PANEL | {"radiation_pattern": pattern}
    expected = generate(dm, direct, panel, num_paths=3)[:, :, 0]
    assert_same(rows(system.replace(ris="none"), fim.scene_from_deepmimo(direct)), expected)

    hops = generate(dm, ris_user, RIS_PANEL)[:, :, 0], generate(dm, bs_ris, panel, RIS_PANEL)[1]
    expected += np.einsum("unk,kl,nlm->unm", hops[0], PHI[1, 0], hops[1])
    scene = fim.scene_from_deepmimo(dm.MacroDataset([direct]), bs_ris=bs_ris, ris_user=ris_user)
    assert_same(rows(system, scene, ris_rows=2), expected)
    with pytest.raises(ValueError, match="traced RIS has ris_elements=6, ris_rows=2 and spacing"):
        rows(system, scene, ris_rows=3)
    for change in ({"spacing": 0.3}, {"rotation": [0, 0, 9]}):
        for group, ends in [
            ("bs", (panel | change, RIS_PANEL)),
            ("ue", (panel, RIS_PANEL | change)),
        ]:
            generate(dm, bs_ris, *ends)
            with pytest.raises(ValueError, match=f"disagree on {group}_antenna.{min(change)}"):
                fim.scene_from_deepmimo(direct, bs_ris=bs_ris, ris_user=ris_user)
    generate(dm, bs_ris, panel, RIS_PANEL, ofdm={"bandwidth": 8e6})
    with pytest.raises(ValueError, match="disagree on ofdm.bandwidth"):
        fim.scene_from_deepmimo(direct, bs_ris=bs_ris, ris_user=ris_user)
    with pytest.raises(ValueError, match="ris_user needs the users of direct"):
        fim.scene_from_deepmimo(direct, bs_ris=ris_user, ris_user=bs_ris)
    with pytest.raises(ValueError, match=r"pick one, as in direct\[0\]"):
        fim.scene_from_deepmimo(dm.MacroDataset([direct, ris_user]))


@pytest.mark.parametrize(
    "settings",
    [
        {"ofdm": {"subcarriers": 64, "bandwidth": 20e6}},
        {"ofdm": {"selected_subcarriers": [9, 2, 15]}},
        {"ofdm": {"subcarriers": 4, "bandwidth": 12e6}},  # Some paths outlast the symbol.
        {"ue_antenna": {"shape": [2, 2], "rotation": [9, 8, 7]}},  # Each user is its antenna 0.
        {"doppler": 1},  # At time 0.
    ],
)
def test_deepmimos_settings_are_followed(dm, settings):
    data = dataset(dm, 1, [0, 0, 9], USERS)
    data.set_doppler(500.0)
    expected = generate(dm, data, BS_PANEL | {"spacing": 0.3}, **settings)[:, :, 0]
    system = SYSTEM.replace(antennas_x=3, spacing_wavelengths=0.3, subcarrier_bandwidth_hz=15e3)
    assert_same(rows(system, fim.scene_from_deepmimo(data)), expected)


@pytest.mark.parametrize(
    ("panel", "settings", "message"),
    [
        ({"spacing": 0.3}, {}, "antennas_x=3, antennas_z=2 and spacing_wavelengths=0.3,"),
        ({"shape": [2, 3]}, {}, "antennas_x=2, antennas_z=3"),
        ({"shape": [8, 1]}, {}, "antennas_x=8, antennas_z=1"),  # DeepMIMO's default.
        ({}, {"ofdm": {"selected_subcarriers": [0, 1]}}, "subcarriers=2"),
        ({}, {"ofdm": {"rx_filter": 1}}, "rx_filter=0"),
        ({}, {"freq_domain": 0}, "freq_domain=1"),
    ],
)
def test_deepmimos_settings_that_the_system_cannot_follow_are_refused(dm, panel, settings, message):
    generate(dm, data := dataset(dm, 1, [0, 0, 9], USERS), BS_PANEL | panel, **settings)
    with pytest.raises(ValueError, match=message):
        rows(SYSTEM.replace(antennas_x=3), fim.scene_from_deepmimo(data))


def test_deepmimos_defaults_bind_nothing_but_a_setting_does_at_once(dm):
    data, system = dataset(dm, 1, [0, 0, 9], USERS), SYSTEM.replace(antennas_x=3)
    untouched = rows(system, fim.scene_from_deepmimo(data))
    data.ch_params.ofdm.bandwidth = 512 * 2e6
    wider = rows(system, fim.scene_from_deepmimo(data))
    data.ch_params.bs_antenna.spacing = 0.3
    with pytest.raises(ValueError, match="spacing_wavelengths=0.3"):
        rows(system, fim.scene_from_deepmimo(data))
    assert_same(untouched, generate(dm, data, {"shape": [3, 2]})[:, :, 0])
    assert_same(wider, generate(dm, data, {"shape": [3, 2]}, ofdm={"bandwidth": 32e6})[:, :, 0])


def test_a_field_of_view_is_followed(dm):
    data = dataset(dm, 1, [0, 0, 9], USERS)
    data.update({"inter": 0 * data.phase, "inter_pos": np.zeros((3, 4, 1, 3))})
    data.set_channel_params(dm.ChannelParameters(bs_antenna=BS_PANEL))
    data = data.trim_by_fov(bs_fov=[240, 180])
    scene = fim.scene_from_deepmimo(data)
    assert len(scene.direct[0].gain) < 4
    assert_same(rows(SYSTEM.replace(antennas_x=3), scene), generate(dm, data, BS_PANEL)[:, :, 0])


def test_moved_antennas_have_deepmimos_response(dm):
    """DeepMIMO has flat panels only. One turned by 90° has its row along our heights."""
    data, steps = dataset(dm, 1, [0, 0, 9], USERS), [0, 3, 1, 2]
    turn = Rotation.from_euler("xyz", BS_PANEL["rotation"], degrees=True)
    edge_on = (turn * Rotation.from_euler("z", -90, degrees=True)).as_euler("xyz", degrees=True)
    lattice = generate(dm, data, {"shape": [4, 7], "spacing": 0.25, "rotation": edge_on})[:, :, 0]
    generate(dm, data, BS_PANEL | {"shape": [1, 1]})
    column = SYSTEM.replace(antennas_x=1, antennas_z=4)
    ours = rows(column, fim.scene_from_deepmimo(data), np.array(steps) / 4)
    assert_same(ours, lattice[..., 8 * np.arange(4) + steps])


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) >= "2.3.0", reason="its converter's limit")
def test_a_scenario_that_deepmimo_converted_and_loaded(dm, rt, tmp_path, monkeypatch):
    from deepmimo.exporters.sionna_exporter import sionna_exporter

    monkeypatch.chdir(tmp_path)
    sionna_exporter(*trace(rt, planar(rt)), {"max_depth": 2}, "street")
    assert dm.convert("street", overwrite=True, vis_scene=False) == "street"
    data = dm.load("street")
    expected = generate(dm, data, BS_PANEL)[:, :, 0]
    assert_same(rows(SYSTEM.replace(antennas_x=3), fim.scene_from_deepmimo(data)), expected)


def test_the_documented_examples_run(dm, rt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    links = [dataset(dm, seed, [0, 0, 9], USERS) for seed in (1, 2)]
    monkeypatch.setattr(dm, "load", lambda name: dm.MacroDataset(links))  # It would download.
    names = {}
    exec(examples((Path(__file__).parents[1] / "docs/channels.md").read_text("utf-8")), names)
    assert np.abs(names["street"].ris_user).min() > 0
    assert np.abs(names["campus"].direct_gain).max() > 0
