"""What the explorers compute. test_explorers_in_browser.py covers what only a browser shows."""

import re
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import reference
import xarray as xr
from explorers.morphing import Morphing, lacking_shapes, preset
from explorers.one_draw import Draw
from explorers.runs import Runs, distinct_looks
from explorers.splitting import Splitting

import fim_lib as fim

ROOT = Path(__file__).parents[1]


def numbers(view):
    return {k.rstrip(":"): float(x) for k, _, x in (text.rpartition(" ") for text in view.numbers)}


def reasons(explorer):
    """The sentence under each control that has one, by the control's label."""
    cells = explorer.cells.values()
    return {cell.control.description: cell.reason.value for cell in cells if cell.reason.value}


def greyed(explorer):
    return {control.description for control in explorer.cells if control.disabled}


def water_filled(system, rows):
    """The EE of serving each subcarrier's strongest user, by a scan over the water level."""
    gain = (abs(rows) ** 2).sum(-1).max(0) / system.noise_power_w
    power = np.clip(np.geomspace(1e-4, 20, 20_000)[:, None] - 1 / gain, 0, system.max_power_w)
    total = system.static_power_w + power.sum(-1) / system.amplifier_efficiency
    return (np.log2(1 + power * gain).sum(-1) / total).max()


def first_draw(system):
    channels = fim.draw_channels(system, 1)
    arrays = {name: array.values[0] for name, array in channels.items()}
    return arrays, Draw(system, 0).solved.isel(draw=0)


def test_a_shape_by_hand_scores_as_the_equations_say():
    explorer, system, height = Morphing("smoke"), fim.System(), np.array([0, 0.4, 0, 0])
    explorer.heights[1].value = 0.4
    options = [first_draw(one) for one in (system, system.replace(morphing_range_wavelengths=0))]
    rows = [reference.rows(system, x, height, best.scattering.values) for x, best in options]
    expected = max(water_filled(system, one) for one in rows)
    assert numbers(explorer.update(None))["yours"] == pytest.approx(expected, abs=1e-3)


def test_a_surface_by_hand_scores_as_the_equations_say():
    explorer, system = Splitting("smoke"), fim.System()
    explorer.splits[2].value, explorer.phases[1].value, explorer.phases[6].value = 0.9, 90, -90
    half = 0.5**0.5
    entries = np.array([[half, 1j * half, 0.1**0.5, half], [half, half, -1j * 0.9**0.5, half]])
    arrays, best = first_draw(system)
    rows = reference.rows(system, arrays, best.height.values, entries[..., None, None])
    view = explorer.update(None)
    assert numbers(view)["yours"] == pytest.approx(water_filled(system, rows), abs=1e-3)
    assert not view.problems and "(3g)" in view.note


@pytest.mark.parametrize("size", [(1, 1), (2, 1), (1, 2), (1, 3), (2, 2), (3, 2), (4, 4), (8, 8)])
def test_the_shapes_on_offer_differ_and_fill_the_range(size):
    system = fim.System(antennas_x=size[0], antennas_z=size[1])
    offered = {"ramp", "saddle", "dome"} - lacking_shapes(system).keys()
    heights = [preset(system, name) for name in offered]
    assert all((height.min(), height.max()) == (0, 1) for height in heights)
    assert len({tuple(height) for height in heights}) == len(offered)
    assert ("dome" in offered) == (max(size) > 2)


def test_morphing_says_what_an_array_cannot_do():
    explorer = Morphing("smoke")
    explorer.array.value = (3, 3)
    explorer.shape.value = "dome"
    dome = [0, 0.5, 0, 0.5, 1, 0.5, 0, 0.5, 0]
    assert [slider.value for slider in explorer.heights[:9]] == dome
    assert not reasons(explorer)

    explorer.array.value = (2, 2)
    assert "dome" not in explorer.shape.options and "shape: flat" in explorer.picture.value
    assert reasons(explorer) == {"Shape": "A dome needs 3 antennas in a row."}
    explorer.redraw(explorer.optimise)
    assert "Optimise" not in reasons(explorer)
    explorer.redraw(explorer.optimise)
    assert reasons(explorer)["Optimise"] == "It found nothing better."

    explorer.reach.value = 0
    assert greyed(explorer) == {"Shape", "Optimise", *(f"Height {m}" for m in range(4))}
    assert reasons(explorer) == dict.fromkeys(greyed(explorer), "Needs a range above 0.")
    explorer.reach.value = 1
    assert not greyed(explorer) and "shape: best found" in explorer.picture.value
    assert "by hand" in lacking_shapes(fim.System(antennas_x=8, antennas_z=8))


def test_splitting_greys_what_a_ris_lacks_and_says_why():
    explorer, splits = Splitting("smoke"), {f"Split {k}" for k in range(4)}
    lacking = {
        "reflect": splits | {f"Transmit {k}" for k in range(4)},
        "split": splits | {"Reflect 0", "Reflect 1", "Transmit 2", "Transmit 3"},
        "none": {"Power gain", "Optimise"},
        "star": set(),
    }
    for kind, expected in lacking.items():
        explorer.kind.value = kind
        assert greyed(explorer) == expected
        assert all("Idle" not in reasons(explorer)[name] for name in expected)


@pytest.mark.parametrize("users_transmit", [0, 2])
def test_a_phase_is_called_idle_exactly_if_it_changes_nothing(users_transmit, tmp_path):
    def efficiency():
        return draw.efficiency(explorer.allocation(draw))

    system = f"{{users_transmit: {users_transmit}, blockage_db: 60}}"
    (profile := tmp_path / "other.yaml").write_text(f"system: {system}")
    explorer = Splitting(str(profile))
    explorer.splits[0].value = 0
    explorer.splits[1].value = 1
    said, draw = reasons(explorer), explorer.solved(explorer.system, 0)
    assert said["Reflect 0"] == "Idle: the element reflects nothing."
    assert said["Transmit 1"] == "Idle: the element transmits nothing."
    for phase in explorer.phases:
        phase.unobserve_all()  # It is scored here, with no redraw.
        before = efficiency()
        phase.value = 1
        assert (efficiency() == pytest.approx(before, rel=1e-12)) == (phase.description in said)
    explorer.gain.value = 0
    assert list(reasons(explorer).values()) == ["Idle: the power gain is 0."] * 12


def test_optimise_keeps_a_shape_that_beats_the_solver(monkeypatch):
    """The solver here stays flat unless it is asked to search on from a start."""
    system, solve = fim.System(antennas_x=3, antennas_z=3), fim.solve
    thorough = first_draw(system)[1].height.values

    def weak(system, channels, effort=1, start=None):
        flat = system.replace(morphing_range_wavelengths=0)
        return solve(flat, channels) if effort == 1 else solve(system, channels, effort, start)

    monkeypatch.setattr(fim, "solve", weak)
    explorer = Morphing("smoke")
    explorer.array.value = (3, 3)
    for slider, value in zip(explorer.heights, thorough, strict=False):
        slider.value = value
    before = numbers(explorer.update(None))
    assert before["yours"] > before["best found"]
    after = numbers(explorer.update(explorer.optimise))
    assert after["yours"] == after["best found"] >= before["yours"]


@pytest.mark.parametrize("kind", [Morphing, Splitting])
@pytest.mark.parametrize(
    "system",
    [
        "{ris: none, antennas_x: 1, antennas_z: 1, users_transmit: 0, morphing_range_wavelengths: 0}",
        "{ris: split, ris_elements: 3, antennas_x: 5, antennas_z: 4, access: oma, min_rate: 1}",
        "{ris: reflect, group_size: 2, objective: sum_rate, estimation_error: 0.1}",
    ],
)
def test_other_systems_can_be_explored(kind, system, tmp_path):
    (profile := tmp_path / "other.yaml").write_text(f"system: {system}")
    explorer = kind(str(profile))
    view = explorer.update(explorer.optimise)
    assert numbers(view)["yours"] == pytest.approx(numbers(view)["best found"], abs=2e-3)
    assert not view.problems


def test_a_failed_redraw_shows_its_cause_and_no_numbers(monkeypatch):
    explorer = Morphing("smoke")
    with monkeypatch.context() as patch:
        patch.setattr(fim, "solve", MagicMock(side_effect=MemoryError("<too> large")))
        explorer.draw.value = 1
    assert "MemoryError: &lt;too&gt; large" in explorer.picture.value
    assert "yours" not in explorer.picture.value
    explorer.draw.value = 2
    assert "channel draw 2," in explorer.picture.value


def test_a_panel_keeps_nothing_of_earlier_redraws():
    explorer = Splitting("smoke")
    first = explorer.picture.value
    for control, value in [(explorer.kind, "reflect"), (explorer.blockage, 0), (explorer.draw, 5)]:
        before, control.value = control.value, value
        assert explorer.picture.value != first
        control.value = before
    assert explorer.picture.value == first


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setenv("FIM_OUTPUT", str(tmp_path))
    return fim.Study("smoke", ablation=True, workers=1)


def test_runs_lists_each_named_dataset_of_runs_with_its_own_curves(study):
    each = {("a", 1): {"episodes": 4}, ("b", 2): {"agent": "unfolded", "protocol": "fresh"}}
    history = study.train(each, over=("x", "y"), name="mine")
    study.run(seeds=[3], name="figure_9")
    study.sweep({"a": study.system}, {"random": fim.random_allocation}, name="swept")
    shown = Runs("smoke").figures
    assert list(shown) == ["figure_9", "mine"] and list(shown["mine"]) == ["a, 1", "b, 2"]
    short, unfolded = shown["mine"].values()
    xr.testing.assert_equal(short.reward, history.reward.sel(x="a", y=1, drop=True)[:, :4])
    assert "reward_weight" in short and "reward_weight" not in unfolded


def test_own_runs_are_listed_whole_or_with_the_reason_why_not(study, tmp_path):
    assert "No run is stored" in Runs("smoke").picture.value
    small = {"episodes": 2, "steps_per_episode": 2, "hidden": 8, "scores": 1}
    run = fim.train(fim.System(), actor_learning_rate=[0.1, 0.01], **small)
    files = [tmp_path / "a/_$x$.nc", tmp_path / "b/_$x$.nc", tmp_path / "channels.nc"]
    for path, saved in zip(files, [run, run, fim.draw_channels(fim.System())], strict=True):
        fim.save(saved, path)
    study.train({"SAC": {"agent": "sac"}}, name="mine")
    explorer = Runs("smoke", [study.folders[0] / "mine.nc", *files, tmp_path / "absent.nc"])
    explorer.figure.value = "Your own runs"
    view = explorer.update(None)
    rates = [f"{path}, actor learning rate {rate}" for path in files[:2] for rate in (0.1, 0.01)]
    assert list(numbers(view)) == [f"{name} (yours)" for name in ["mine.nc, curve SAC", *rates]]
    assert len(view.panels[0].axes[0].get_legend().get_texts()) == 6  # with "best found"
    causes = ["channels.nc holds no training run", "absent.nc"]
    assert all(cause in text for cause, text in zip(causes, view.problems, strict=True))


def test_runs_says_why_a_control_is_greyed(study, tmp_path):
    explorer = Runs("smoke")
    assert greyed(explorer) == reasons(explorer).keys() == {"Metric", "Weights of", "Curves"}
    history = study.run(seeds=[0]).history
    files = [tmp_path / "whole.nc", tmp_path / "bare.nc"]
    fim.save(history, files[0])
    fim.save(history.drop_vars("reward_weight"), files[1])
    explorer = Runs("smoke", files)
    explorer.figure.value = "Your own runs"
    assert not greyed(explorer) and not reasons(explorer)
    explorer.picked.value = ["bare.nc (yours)"]
    assert greyed(explorer) == {"Weights of"}
    assert reasons(explorer) == {"Weights of": "No picked curve records its reward's weights."}
    explorer.picked.value = []
    assert greyed(explorer) == reasons(explorer).keys() == {"Metric", "Weights of"}


def test_no_two_curves_share_a_look():
    looks = distinct_looks(["AIW-Meta-SAC", "STAR", "solver", *map(str, range(40))])
    assert len({(look["color"], look["linestyle"]) for look in looks.values()}) == 43


def test_make_lab_opens_the_first_notebook():
    (opened,) = re.findall(r"default_url=/lab/tree/(\S+)", (ROOT / "Makefile").read_text())
    assert ROOT / opened == min(ROOT.glob("notebooks/*.ipynb"))
