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


def sum_rate(system, channels):
    metrics = fim.evaluate(system, channels, fim.solve(system, channels))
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


def test_the_cvxpy_baseline_is_feasible_and_near_solve_but_not_above():
    pytest.importorskip("cvxpy")
    benchmark = runpy.run_path(str(Path(__file__).parents[1] / "notebooks/benchmark/solvers.py"))
    system = fim.System()
    channels = fim.draw_channels(system, 4)
    share = solved(system, channels, benchmark["cvxpy_method"]()) / solved(system, channels)
    assert share.min() > 0.99 and share.max() < 1.001
