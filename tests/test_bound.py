"""`upper_bound`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_solve import DEFAULT, LINK, solved

import fim_lib as fim


def test_the_median_gap_is_under_ten_percent():
    channels = fim.draw_channels(DEFAULT, 64)
    bound = fim.upper_bound(DEFAULT, channels)
    gap = bound / solved(DEFAULT, channels) - 1
    assert bound.dims == ("draw",) and gap.min() > 0 and gap.median() < 0.1


@given(
    st.fixed_dictionaries(
        {
            "users_transmit": st.integers(0, 2),
            "users_reflect": st.integers(1, 2),
            "antennas_x": st.integers(1, 2),
            "subcarriers": st.sampled_from([1, 2, 7]),
            "ris": st.sampled_from(["star", "reflect", "split", "none"]),
            "ris_elements": st.just(4),
            "group_size": st.integers(1, 2),
            "morphing_range_wavelengths": st.sampled_from([0, 0.13, 2]),
            "max_power_w": st.sampled_from([1e-4, 0.02, 10]),
            "power_budget": st.sampled_from(["per_subcarrier", "total"]),
            "blockage_db": st.sampled_from([10, 40, 80]),
        }
    )
)
def test_solve_never_exceeds_the_bound(changes):
    system = LINK.replace(**changes)
    channels = fim.draw_channels(system, 6)
    assert (solved(system, channels, effort=0.2) <= fim.upper_bound(system, channels)).all()


@pytest.mark.parametrize(
    ("changes", "slack"),
    [
        ({"morphing_range_wavelengths": 0}, 1e-8),
        ({"morphing_range_wavelengths": 0, "group_size": 4}, 1e-8),
        ({"ris": "none", "antennas_x": 3}, 0.01),
        ({"ris_elements": 1, "users_transmit": 1, "morphing_range_wavelengths": 3}, 0.01),
    ],
)
def test_the_bound_is_tight_where_its_relaxations_lose_nothing(changes, slack):
    system = LINK.replace(**changes)
    channels = fim.draw_channels(system, 50)
    gap = fim.upper_bound(system, channels) / solved(system, channels) - 1
    np.testing.assert_array_less(0, gap)
    assert gap.median() < slack


def test_sdma_is_refused_by_name():
    with pytest.raises(ValueError, match="sdma"):
        fim.upper_bound(DEFAULT.replace(access="sdma"), fim.draw_channels(DEFAULT))
