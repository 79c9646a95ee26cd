"""`upper_bound`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_solve import DEFAULT, LINK, solved

import fim_lib as fim
from fim_lib.solvers.bound import relaxation
from fim_lib.solvers.bound.branching import branch_and_bound
from fim_lib.solvers.closed_form import moves

SMALL = LINK.replace(users_transmit=1, antennas_x=2, subcarriers=2, ris_elements=2)
VARIANTS = [
    {},
    {"ris": "reflect"},
    {"ris": "none"},
    {"morphing_range_wavelengths": 0},
    {"max_power_w": 0.01},
    {"max_power_w": 0.02, "power_budget": "total"},
    {"objective": "sum_rate", "power_budget": "total", "max_power_w": 1},
    {"morphing_power_w": 0.02, "separate_angles": True},
]


def best_found(system, channels, effort=1):
    return fim.evaluate(system, channels, fim.solve(system, channels, effort)).objective.values


def test_without_a_gap_the_median_is_within_ten_percent():
    channels = fim.draw_channels(DEFAULT, 12)
    bound = fim.upper_bound(DEFAULT, channels)
    gap = bound / solved(DEFAULT, channels) - 1
    assert bound.dims == ("draw",) and bound.units == "bit/J/Hz" and "gap" not in bound.coords
    assert gap.min() > 0 and gap.median() < 0.1


@pytest.mark.parametrize("changes", VARIANTS[:6])
def test_a_draw_of_full_size_is_proven_to_one_percent(changes):
    system = DEFAULT.replace(**changes)
    channels = fim.draw_channels(system)
    bound = fim.upper_bound(system, channels, gap=0.01)
    np.testing.assert_allclose(bound.gap, bound / solved(system, channels) - 1)
    assert 0 < bound.gap.item() <= 0.01


@pytest.mark.parametrize("changes", VARIANTS)
def test_a_level_below_the_best_known_is_never_proven(changes):
    """The bound closes in on the optimum, so a step that was not valid would take it below."""
    system = SMALL.replace(**changes)
    channels = fim.draw_channels(system, 3, seed=1)
    tensors, ratios = fim.channel_tensors(system, channels), []
    for draw, best in enumerate(best_found(system, channels, effort=2)):
        one = tensors.map(lambda values, draw=draw: values[draw])
        ratios.append(branch_and_bound(system, one, 0.999 * best, 12_000) / best)
    assert min(ratios) >= 1 and np.median(ratios) < 1.003


@given(
    st.fixed_dictionaries(
        {
            "users_transmit": st.integers(0, 2),
            "users_reflect": st.integers(1, 2),
            "antennas_x": st.integers(1, 2),
            "subcarriers": st.sampled_from([1, 2, 7]),
            "ris": st.sampled_from(["star", "reflect", "split", "none"]),
            "group_size": st.integers(1, 2),
            "morphing_range_wavelengths": st.sampled_from([0, 0.13, 2]),
            "max_power_w": st.sampled_from([1e-4, 0.02, 10]),
            "power_budget": st.sampled_from(["per_subcarrier", "total"]),
            "blockage_db": st.sampled_from([10, 40, 80]),
            "objective": st.sampled_from(["energy_efficiency", "sum_rate"]),
        }
    )
)
def test_solve_never_exceeds_the_bound(changes):
    system = LINK.replace(**changes)
    channels = fim.draw_channels(system, 2)
    assert (best_found(system, channels, 0.2) <= fim.upper_bound(system, channels, work=4000)).all()


@given(st.floats(-2, 2), st.floats(-4, 1), st.floats(-1, 4), st.floats(-3, 1))
def test_the_intercept_is_that_of_a_fine_grid(price, slope, ceiling, budget):
    price, slope, ceiling, budget = 10 ** np.array([price, slope, ceiling, budget])
    gain = np.geomspace(1e-6 * ceiling, ceiling, 1500)[:, None]
    power = np.geomspace(1e-6 * budget, budget, 500)
    grid = max(0, (np.log1p(gain * power) - price * power - slope * gain).max())
    values = map(torch.tensor, (slope, ceiling, price))
    exact = relaxation.intercept(fim.System(max_power_w=budget), *values).item()
    assert grid - 1e-12 <= exact <= grid + 1e-3


@pytest.mark.parametrize(("steps", "excess"), [(1, 10), (50, 1.1)])
def test_no_surface_exceeds_the_dual_even_from_a_poor_guess(monkeypatch, steps, excess):
    monkeypatch.setattr(relaxation, "POINT_STEPS", steps)
    torch.manual_seed(0)
    v = torch.randn(50, 2, 3, 2, dtype=torch.cdouble)
    form, guess = v @ v.mH, torch.randn(2, 3, 2, dtype=torch.cdouble)
    blocks = torch.randn(4000, 1, 2, 2, 1, 1, dtype=torch.cdouble)
    phi = moves.align(SMALL, blocks)[..., 0, 0]
    x = torch.cat([torch.ones_like(phi[..., :1]), phi], -1)[..., None]
    reached = (x.mH @ form @ x).real.sum((2, 3, 4)).amax(0)
    ratio = relaxation.largest_form(form, guess) / reached
    assert ratio.min() >= 1 and ratio.median() < excess


@pytest.mark.parametrize(
    ("changes", "slack"),
    [
        ({"morphing_range_wavelengths": 0}, 1e-8),
        ({"morphing_range_wavelengths": 0, "group_size": 4}, 1e-8),
        ({"ris": "none", "antennas_x": 3}, 0.01),
        ({"ris_elements": 1, "users_transmit": 1, "morphing_range_wavelengths": 3}, 0.01),
    ],
)
def test_the_first_bound_is_tight_where_its_relaxations_lose_nothing(changes, slack):
    system = LINK.replace(**changes)
    channels = fim.draw_channels(system, 50)
    gap = fim.upper_bound(system, channels, work=0.5) / solved(system, channels) - 1
    np.testing.assert_array_less(0, gap)
    assert gap.median() < slack


def test_at_the_work_limit_the_bound_is_valid_and_says_its_gap():
    channels = fim.draw_channels(DEFAULT)
    gaps = [fim.upper_bound(DEFAULT, channels, 1e-4, work).gap.item() for work in (1, 3e3, 4e4)]
    assert gaps[0] > gaps[1] > gaps[2] > 1e-4


def test_the_gap_is_to_what_solve_reaches_under_the_impairments():
    system = SMALL.replace(phase_bits=1, estimation_error=0.1)
    channels = fim.draw_channels(system, 2)
    bound = fim.upper_bound(system, channels, gap=0.01, work=2000)
    np.testing.assert_allclose(bound.gap, bound / solved(system, channels) - 1)
    assert (bound >= solved(SMALL, channels)).all()
    with pytest.raises(ValueError, match="estimate"):
        fim.upper_bound(system, fim.estimate_channels(system, channels))


@pytest.mark.parametrize("name", ["gap", "work"])
@pytest.mark.parametrize("value", [0, -1, "1%", True, float("nan"), float("inf")])
def test_a_bad_gap_or_work_is_refused(name, value):
    with pytest.raises(ValueError, match=name):
        fim.upper_bound(DEFAULT, fim.draw_channels(DEFAULT), **{name: value})
