"""`solve` against other people's results, and against the CVXPY baseline."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from test_solve import solved

import fim_lib as fim

CONNECTED = Path(__file__).parents[2] / "shared/data/cases/connected_32.npz"
CARRIER = fim.System(
    subcarriers=1,
    subcarrier_bandwidth_hz=1,
    access="sdma",
    max_users_per_subcarrier=4,
    objective="sum_rate",
    morphing_range_wavelengths=0,
)


def sum_rate(system, channels, effort=1):
    metrics = fim.evaluate(system, channels, fim.solve(system, channels, effort))
    assert metrics.feasible.all()
    return metrics.sum_rate.values


def test_the_two_user_sum_rates_of_mao_clerckx_and_li_are_reached():
    system = CARRIER.replace(users_transmit=0, ris="none", noise_density_dbm_hz=30, max_power_w=100)
    h = np.exp(1j * np.pi / 9 * np.einsum("d,u,m->dum", [1, 2, 3, 4], [0, 1], np.arange(4)))
    channels = fim.channels_from_matrices(
        system, {"h": h}, direct=("h", "draw user antenna"), convention="physical"
    )
    published = [9.8683, 13.2256, 14.7090, 15.2504]
    np.testing.assert_allclose(sum_rate(system, channels), published, atol=2e-3)


@pytest.mark.skipif(not CONNECTED.exists(), reason="needs the draws of Li, Shen and Clerckx's code")
def test_a_fully_connected_surface_matches_li_shen_and_clerckx():
    system = CARRIER.replace(ris_elements=32, noise_density_dbm_hz=-80, max_power_w=10**-2.5)
    channels = fim.channels_from_matrices(
        system,
        CONNECTED,
        bs_ris=("bs_ris", "draw element antenna"),
        ris_user=("ris_user", "draw element user"),
        convention={"bs_ris": "physical", "ris_user": "paper"},
    )
    theirs = np.load(CONNECTED)["fully_connected_sum_rate"]
    single, full = (sum_rate(system.replace(group_size=b), channels, 0.24) for b in (1, 32))
    assert full.mean() >= theirs.mean() * (1 - 1e-4) and (full >= 0.99 * theirs).all()
    assert (single < full).all()


def test_the_cvxpy_baseline_is_feasible_and_near_solve_but_not_above():
    pytest.importorskip("cvxpy")
    benchmark = runpy.run_path(str(Path(__file__).parents[1] / "notebooks/benchmark/solvers.py"))
    system = fim.System()
    channels = fim.draw_channels(system, 4)
    share = solved(system, channels, benchmark["cvxpy_method"]()) / solved(system, channels)
    assert share.min() > 0.99 and share.max() < 1.001
