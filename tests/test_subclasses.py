"""A subclass of System is followed by the model, and never given a shortcut."""

import re
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import reference

import fim_lib as fim

PLAIN = fim.System(access="sdma")
CHANNELS, CHOSEN = fim.draw_channels(PLAIN, 3), reference.any_allocation(PLAIN, 3)


class Jammed(fim.System):
    """A jammer's power doubles the noise unless it is paid off, at 1 W for all of it."""

    def variables(self):
        return {"paid": fim.Variable(units="W")}

    def noise(self, link):
        return super().noise(link) * (2 - link.allocation.paid[..., None, None])

    def power(self, link):
        return super().power(link) + link.allocation.paid


def test_noise_power_and_a_new_variable_reach_evaluate():
    system = Jammed(access="sdma")
    metrics = fim.evaluate(system, CHANNELS, CHOSEN.assign(paid=("draw", [0, 1, 1.25])))
    for draw, (factor, paid) in enumerate([(2, 0), (1, 1), (0.75, 1.25)]):
        noisy = PLAIN.replace(subcarrier_bandwidth_hz=15e3 * factor)
        expected = reference.score(noisy, CHANNELS, CHOSEN)[draw]
        efficiency = expected["sum_rate"] / (expected["total_power"] + paid)
        assert metrics.objective[draw] == pytest.approx(efficiency)
    assert metrics.violation.sel(constraint="paid_range").values.tolist() == [0, 0, 0.25]
    with pytest.raises(ValueError, match="'paid' is missing"):
        fim.evaluate(system, CHANNELS, CHOSEN)


def test_a_baseline_leaves_new_variables_idle_and_they_survive_a_file(tmp_path):
    fim.save(fim.random_allocation(Jammed(), CHANNELS), tmp_path / "chosen.nc")
    chosen = fim.load(tmp_path / "chosen.nc")
    assert (chosen.paid == 0).all() and chosen.paid.units == "W"
    assert fim.evaluate(Jammed(), CHANNELS, chosen).feasible.all()


def test_an_objective_of_ones_own_is_reported_even_if_it_is_labelled_ee():
    class Halved(fim.System):
        goal = property(lambda self: fim.Goal("EE", "bit/J/Hz"))

        def objective_value(self, link):
            return super().objective_value(link) / 2

    system = Halved()
    table = fim.compare(system, fim.draw_channels(system, 2), {"low": fim.random_allocation})
    assert (table.energy_efficiency > 0).all()
    np.testing.assert_allclose(table.objective, table.energy_efficiency / 2)


def test_an_overridden_objective_is_not_called_energy_efficiency():
    class Fair(fim.System):
        def objective_value(self, link):
            return link.user_rate.log1p().sum(-1)

    table = fim.compare(Fair(), CHANNELS, {"random": fim.random_allocation})
    summary = fim.summarise(table)
    expected = np.log1p(table.rate.sum("subcarrier")).sum("user").mean()
    assert summary.feasible_objective.item() == pytest.approx(expected)
    assert summary.attrs["label"] == "Objective"


@pytest.mark.parametrize(
    ("method", "override", "message"),
    [
        ("power", lambda self, link: link.radiated.sum(), "power has shape"),
        ("rates", lambda self, link: link.sinr.sum(-1, keepdim=True), "rates has shape"),
        ("constraints", lambda self, link: {"mine": link.sum_rate}, "'mine' has shape"),
        ("objective_value", lambda self, link: -link.sum_rate, "negative"),
        ("variables", lambda self: {"rate": fim.Variable()}, "'rate' is taken"),
    ],
)
def test_a_faulty_override_is_refused_by_name(method, override, message):
    chosen = fim.random_allocation(PLAIN, CHANNELS)
    with pytest.raises(ValueError, match=message):
        fim.evaluate(type("Faulty", (fim.System,), {method: override})(), CHANNELS, chosen)


def test_the_documented_subclass_is_solved_within_its_own_constraint():
    page = (Path(__file__).parents[1] / "docs/extending.md").read_text(encoding="utf-8")
    names = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["table"].feasible.sel(scheme="solver").all()
    assert names["table"].violation.sel(scheme="unaware", constraint="antenna_power").all()
    with pytest.raises(ValueError, match="subclass"):
        fim.upper_bound(names["system"], names["channels"])


class Priced(fim.System):
    """Each user's link costs its own power, and some users cost more on top."""

    link_power_w: list[float] = [0.1, 0.2, 0.3, 0.4]
    surcharge_w: dict = {3: 0.5}

    def power(self, link):
        each = [cost + self.surcharge_w.get(u, 0) for u, cost in enumerate(self.link_power_w)]
        links = link.allocation.assigned.sum(-1)
        return super().power(link) + (links * links.new_tensor(each)).sum(-1)


def test_a_list_and_a_dict_are_followed_by_evaluate_solve_and_compare():
    system = Priced(access="sdma")
    extra = CHOSEN.assigned.sum("subcarrier").values @ [0.1, 0.2, 0.3, 0.9]
    expected = fim.evaluate(PLAIN, CHANNELS, CHOSEN).total_power + extra
    np.testing.assert_allclose(fim.evaluate(system, CHANNELS, CHOSEN).total_power, expected)
    methods = {"solver": partial(fim.solve, effort=0.25), "unaware": fim.random_surfaces}
    table = fim.compare(Priced(ris="none"), CHANNELS.isel(draw=[0]), methods)
    assert fim.summarise(table).difference["unaware"] < 0
    assert {system: 1}[Priced(access="sdma")] == 1 and system != system.replace(surcharge_w={})
    assert "($0.1$, $0.2$, $0.3$, $0.4$)" in fim.to_latex(system)


def test_a_method_that_edits_a_list_of_the_system_fails_alone():
    def editing(system, channels):
        system.link_power_w[0] = 0.0
        return CHOSEN

    system = Priced(access="sdma")
    with pytest.warns(UserWarning, match="changed its input"):
        fim.compare(system, CHANNELS, {"editing": editing})
    assert system == Priced(access="sdma")


def test_a_list_and_a_dict_are_followed_by_learning_and_survive_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("fim_lib.learning.runs.solve", fim.random_allocation)  # It is quicker.
    system, powers = Priced(), []
    for one in (fim.System(), system):
        env = gym.make("fim_lib/FimNoma-v0", system=one)
        env.reset(seed=0)
        powers.append(env.step(np.ones(env.action_space.shape))[4]["total_power"])
    assert powers[1] - powers[0] == pytest.approx(4 * 1.5, rel=1e-3)  # Every link is assigned.
    fim.save(fim.train(system, episodes=2), tmp_path / "run.nc")
    run = fim.Run(fim.load(tmp_path / "run.nc"), system=system)
    metrics = fim.evaluate(run.system, run.channels(0), run.policy(0)(system, run.channels(0)))
    np.testing.assert_allclose(run.history.score_total_power[0, -1], metrics.total_power, 1e-4)
    assert fim.Run(run.dataset, system=Priced).system.link_power_w == system.link_power_w
    with pytest.raises(ValueError, match="another link_power_w"):
        fim.Run(run.dataset, system=system.replace(link_power_w=[0] * 4)).channels(0)
