"""Where the closed form may run, and `fim.closed_form`."""

import numpy as np
import pytest
import torch
import xarray as xr

import fim_lib as fim
from fim_lib.model import access
from fim_lib.solvers.closed_form import closed_form_obstacle
from fim_lib.solvers.closed_form import formula as module

DEFAULT = fim.System()
CHANNELS = fim.draw_channels(DEFAULT, 5)
SURFACES = fim.random_allocation(DEFAULT, CHANNELS)[["height", "scattering"]]


def assert_refused(system, cause):
    assert cause in closed_form_obstacle(system)
    with pytest.raises(ValueError, match=cause):
        fim.closed_form(system, CHANNELS, SURFACES)
    with pytest.raises(ValueError, match=cause):
        fim.upper_bound(system, CHANNELS)


def test_the_allow_list_names_exactly_the_settings_of_the_system():
    assert {*module.ANY_VALUE, *module.ONLY_VALUES} == set(fim.System.model_fields)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"access": "sdma", "max_users_per_subcarrier": 1},
        {"objective": "sum_rate", "power_budget": "total", "morphing_power_w": 0.1},
        {"ris": "none", "users_transmit": 0, "noise_density_dbm_hz": 100},
        {"ris": "split", "ris_elements": 64, "group_size": 32, "noise_density_dbm_hz": -400},
        {"phase_bits": 1, "coupled_phases": True, "sic_residual": 0.5, "antenna_power_w": 1},
    ],
)
def test_the_proven_systems_are_allowed(changes):
    assert closed_form_obstacle(DEFAULT.replace(**changes)) is None


@pytest.mark.parametrize(
    "changes", [{"access": "sdma"}, {"user_weights": (1, 1, 2, 2)}, {"objective": "max_min_rate"}]
)
def test_other_problems_are_refused_by_name(changes):
    assert_refused(DEFAULT.replace(**changes), next(iter(changes)))


def test_a_subclass_is_refused():
    class Mine(fim.System):
        pass

    assert_refused(Mine(), "Mine")


def test_a_new_access_scheme_is_refused(monkeypatch):
    monkeypatch.setitem(access.SCHEMES, "rsma", access.SCHEMES["noma"])
    assert_refused(fim.System(access="rsma"), "rsma")


def test_a_setting_that_is_not_listed_is_refused_even_at_its_default(monkeypatch):
    monkeypatch.setattr(module, "ANY_VALUE", set(module.ANY_VALUE) - {"sic_residual"})
    assert_refused(DEFAULT, "sic_residual")


@pytest.mark.parametrize(
    ("method", "edit"),
    [
        ("rates", lambda rates: 1.01 * rates),
        ("noise", lambda noise: noise / 2),
        ("rows", lambda rows: rows.roll(1, -1)),
        ("power", lambda power: power - 0.1),
        ("circuit_power", lambda power: power - 0.1),
        ("objective_value", torch.sqrt),
        ("constraints", lambda excess: excess | {"leakage": excess["power"]}),
        ("constraints", lambda excess: {k: v for k, v in excess.items() if k != "sic"}),
    ],
)
def test_an_edited_formula_is_refused(monkeypatch, method, edit):
    assert closed_form_obstacle(DEFAULT) is None
    original = getattr(fim.System, method)
    monkeypatch.setattr(fim.System, method, lambda *arguments: edit(original(*arguments)))
    assert_refused(DEFAULT, "edited formula")


@pytest.mark.parametrize("changes", [{}, {"ris": "none"}, {"estimation_error": 0.1}])
def test_the_labelled_closed_form_completes_the_surfaces_that_solve_found(changes):
    system = DEFAULT.replace(**changes)
    best = fim.solve(system, CHANNELS, effort=0.1)
    surfaces = best[["height", "scattering"] if system.has_ris else ["height"]]
    again = fim.closed_form(system, CHANNELS, surfaces.isel(draw=slice(None, None, -1)))
    xr.testing.assert_allclose(again[["height", "beam"]], best[["height", "beam"]])


def test_surfaces_without_a_scattering_matrix_are_refused():
    with pytest.raises(ValueError, match="scattering"):
        fim.closed_form(DEFAULT, CHANNELS, SURFACES[["height"]])


@pytest.mark.parametrize("budget", ["per_subcarrier", "total"])
def test_the_sum_rate_gets_classical_water_filling(budget):
    system = DEFAULT.replace(objective="sum_rate", power_budget=budget, max_power_w=0.002)
    rows = fim.channel_matrices(system, CHANNELS, SURFACES).rows
    floor = system.noise_power_w / (abs(rows) ** 2).sum("antenna").max("user").values
    beam = fim.closed_form(system, CHANNELS, SURFACES).beam
    power = (abs(beam) ** 2).sum(["user", "antenna"]).values
    np.testing.assert_allclose(power.sum(1), system.total_budget_w)
    level = (power + floor).min(1, keepdims=True)
    expected = (level - floor).clip(min=0) if budget == "total" else 0.002
    np.testing.assert_allclose(power, expected, atol=1e-12)
