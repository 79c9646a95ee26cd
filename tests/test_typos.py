"""A slip that would give a plausible wrong figure is refused by name."""

from functools import cached_property

import gymnasium as gym
import numpy as np
import pytest
import torch
import xarray as xr

import fim_lib as fim

SYSTEM = fim.System()
CHANNELS = fim.draw_channels(SYSTEM, 2)
CHOSEN = fim.random_surfaces(SYSTEM, CHANNELS)
TAKE_A_PART = [
    fim.closed_form,
    fim.channel_matrices,
    lambda system, channels, part: fim.solve(system, channels, 0.01, start=part),
]


class Paying(fim.System):
    def variables(self):
        return {"paid": fim.Variable(units="W")}


def subclass(**members):
    return type("Mine", (fim.System,), members)


@pytest.mark.parametrize("take", TAKE_A_PART)
@pytest.mark.parametrize(("name", "hint"), [("heigth", "mean 'height'"), ("y", "from height")])
def test_a_partial_allocation_holds_only_known_variables(take, name, hint):
    with pytest.raises(ValueError, match=f"'{name}'.*{hint}"):
        take(SYSTEM, CHANNELS, CHOSEN[["height", "scattering"]].rename(height=name))


@pytest.mark.parametrize("take", [*TAKE_A_PART, fim.evaluate])
def test_a_whole_allocation_may_hold_anything_but_a_near_miss(take):
    noted = CHOSEN.assign(iterations=("draw", [3, 4]), beam_power=("draw", [1.0, 2.0]))
    xr.testing.assert_equal(take(SYSTEM, CHANNELS, noted), take(SYSTEM, CHANNELS, CHOSEN))
    with pytest.raises(ValueError, match="'Height'.*mean 'height'"):
        take(SYSTEM, CHANNELS, CHOSEN.assign(Height=0 * CHOSEN.height))


def test_the_solvers_trace_passes_in_a_partial_allocation():
    found = fim.solve(SYSTEM, CHANNELS, 0.01, trace=True)
    again = fim.closed_form(SYSTEM, CHANNELS, found.drop_vars(["beam", "assigned"]))
    np.testing.assert_allclose(again.beam, found.beam, atol=1e-6)


def test_a_subclasses_mistyped_variable_is_named():
    idle = fim.random_surfaces(Paying(), CHANNELS)
    for mistyped in (idle.rename(paid="payd"), idle.assign(payd=idle.paid + 1)):
        for take in (fim.evaluate, *TAKE_A_PART[1:]):
            with pytest.raises(ValueError, match="'payd'.*mean 'paid'"):
                take(Paying(), CHANNELS, mistyped)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("powr", "power"),
        ("pwoer", "power"),
        ("Power", "power"),
        ("noize", "noise"),
        ("rate", "rates"),
        ("gaol", "goal"),
        ("objective_values", "objective_value"),
        ("static_power_W", "static_power_w"),
    ],
)
@pytest.mark.parametrize("kind", [lambda f: f, property, cached_property, staticmethod])
def test_a_method_one_slip_from_ours_is_refused_when_the_class_is_defined(name, meant, kind):
    with pytest.raises(TypeError, match=f"Mine.{name} overrides nothing: did you mean '{meant}'"):
        subclass(**{name: kind(lambda self: 0)})


def test_a_slip_is_found_in_a_mixin_and_below_a_class_that_spells_it_right():
    slip = {"powr": lambda self, link: 0}
    with pytest.raises(TypeError, match="powr"):
        type("Mine", (type("Mixin", (), slip), fim.System), {})
    with pytest.raises(TypeError, match="powr"):
        type("Mine", (subclass(power=lambda self, link: 0),), slip)


def test_a_method_cannot_take_the_name_of_a_setting():
    with pytest.raises(TypeError, match="Mine.objective is a setting"):
        subclass(objective=lambda self, link: link.sum_rate)


def test_helpers_and_settings_of_ones_own_are_fine():
    names = ["outgoing", "output_power", "like", "rate_gap", "noise_power", "_power", "ratio"]
    names += ["check_geometry", "rate", "rates"]  # Beside `rates` itself, `rate` is a helper.
    helpful = subclass(**dict.fromkeys(names, lambda self: 1))

    class Mine(helpful):
        powers: tuple[float, ...] = (2.0,)

    assert [getattr(Mine(), name)() for name in names] == [1] * len(names)
    assert Mine().powers == (2.0,)


@pytest.mark.parametrize("given", [{}, {"infeasible": 0}, {"infeasible": np.nan}])
def test_a_cost_must_say_what_an_infeasible_draw_costs(given):
    with pytest.raises(ValueError, match="infeasible="):
        fim.Goal("Delay", "s", minimise=True, **given)


def test_a_method_that_is_never_feasible_has_the_stated_cost():
    system = subclass(
        objective_value=lambda self, link: link.total_power,
        goal=property(lambda self: fim.Goal("Power", "W", minimise=True, infeasible=200)),
    )()
    table = fim.compare(
        system, CHANNELS, {"loud": lambda *_: CHOSEN.assign(beam=1e3 * CHOSEN.beam)}
    )
    assert (table.feasible_objective == 200).all()


def constrained(excess):
    return lambda self, link: fim.System.constraints(self, link) | {"mine": excess(link)}


STARTS = [
    lambda system: gym.make("fim_lib/FimNoma-v0", system=system),
    lambda system: gym.make_vec("fim_lib/FimNoma-v0", 2, system=system),
    lambda system: fim.train(system, episodes=1),
]


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize(
    ("method", "override", "message"),
    [
        ("power", lambda self, link: link.radiated.sum(), "power has shape"),
        ("power", lambda self, link: 1 + link.radiated.sum(1), "power has shape"),
        ("power", lambda self, link: (link.transmit_power - 1e3).sqrt(), "NaN"),
        ("rates", lambda self, link: link.sinr.sum(-1, keepdim=True), "rates has shape"),
        ("rates", lambda self, link: link.sinr / link.allocation.assigned, "NaN"),
        ("constraints", constrained(lambda link: link.sum_rate), "'mine' has shape"),
        ("constraints", constrained(lambda link: (-1 - link.user_rate).log()), "'mine' is NaN"),
        ("objective_value", lambda self, link: -link.sum_rate, "negative"),
        ("variables", lambda self: {"rate": fim.Variable()}, "'rate' is taken"),
    ],
)
def test_learning_refuses_a_subclass_that_cannot_be_scored(start, method, override, message):
    with pytest.raises(ValueError, match=message):
        start(subclass(**{method: override})())


@pytest.mark.parametrize(("value", "message"), [(np.nan, "is NaN"), (-1.0, "is negative")])
def test_a_fault_that_only_some_actions_reach_is_refused_at_that_step(value, message):
    def objective_value(self, link):
        return torch.where(link.transmit_power > 0, link.sum_rate, value)

    env = STARTS[0](subclass(objective_value=objective_value)())
    env.reset(seed=0)
    assert env.step(np.ones(env.action_space.shape))[4]["objective"] > 0
    with pytest.raises(ValueError, match=f"objective_value {message}"):
        env.step(-np.ones(env.action_space.shape))


def test_a_fault_that_only_some_channels_reach_stops_training():
    def power(self, link):
        return fim.System.power(self, link) * (1 - link.ris_user.abs().mean((-3, -2, -1))).sqrt()

    strong = CHANNELS.assign(ris_user=1e6 * CHANNELS.ris_user)
    with pytest.raises(ValueError, match="Mine: power is NaN"):
        fim.train(subclass(power=power)(), episodes=1, channels=strong)


def test_a_run_that_diverges_is_not_blamed_on_the_subclass(monkeypatch):
    monkeypatch.setattr("fim_lib.learning.runs.solve", fim.random_allocation)  # It is quicker.

    def actor(inputs, outputs):
        layer = torch.nn.Linear(inputs, outputs)
        torch.nn.init.constant_(layer.bias, np.nan)
        return layer

    assert fim.train(Paying(), agent="sac", episodes=2, actor=actor).dataset.diverged.all()
