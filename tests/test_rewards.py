"""The rewards, on numbers worked by hand."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fim_lib as fim
from fim_lib.learning.environment import Environment
from fim_lib.learning.rewards import Reward, printed_terms
from fim_lib.model.metrics import CONSTRAINTS, Downlink


def reward_of(system=None, **training):
    return Reward(Environment(system or fim.System(), fim.Training(**training)), runs=1)


def steps(*each, **excess):
    """A link and the metrics of one run, from (utility, {constraint: its term}) per step."""
    utility = torch.tensor([[value for value, _ in each]], dtype=torch.float64)
    violation = [[math.expm1(terms.get(name, 0)) for name in CONSTRAINTS] for _, terms in each]
    link = SimpleNamespace(constraint_names=list(CONSTRAINTS), excess=excess)
    return link, SimpleNamespace(utility=utility, violation=torch.tensor([violation]))


UNIT = reward_of().unit
EPISODE = steps((2, {}), (4, {"sic": 0.2}), (6, {"sic": 0.4, "power": 0.9}), (12, {}))


def test_the_unit_of_each_objective_by_hand():
    system = fim.System(ris="none")  # 1 W of circuits, so 0.4 W radiated, 0.1 W a subcarrier.
    gain = 4 * (0.03 / 4 / math.pi) ** 2 * 20**-3.5 * 1e-4 / (10**-20.4 * 15e3)
    rate = 4 * math.log2(1 + 0.1 * gain)
    typical = {"energy_efficiency": rate / 2, "sum_rate": rate, "max_min_rate": rate / 4}
    for objective, utility in (typical | {"transmit_power": 1 / 0.4}).items():
        unit = reward_of(system.replace(objective=objective, min_rate=1)).unit
        assert unit == pytest.approx(utility / 3)


def test_aiw_weights_by_hand():
    reward = reward_of()
    terms, earned = reward.observe(*EPISODE)
    # Mean violations are 0.3 and 0.9, so the weights are 3/4 and 1/4.
    np.testing.assert_allclose(reward.weights()[0, 0], [1 / UNIT, 0.75, 0, 0.25, 0, 0], rtol=1e-5)
    both = -(0.75 * 0.4 + 0.25 * 0.9)
    np.testing.assert_allclose(earned[0], [2 / UNIT, -0.2, both, 12 / UNIT], rtol=1e-5)
    replayed = reward.replayed(terms, earned, 0, reward.weights())[0]
    np.testing.assert_allclose(replayed, [2 / UNIT, -0.75 * 0.2, both, 12 / UNIT], rtol=1e-5)
    reward.clear()
    assert not reward.weights()[..., 1:].any()


def test_the_additive_reward_weighs_ee_and_each_violation_by_its_mean_over_all_steps():
    reward = reward_of(reward="additive")
    terms, earned = reward.observe(*EPISODE)
    inverse = np.array([1 / 6, 1 / 0.15, 0, 1 / 0.225, 0, 0])  # 24, 0.6 and 0.9 over four steps
    nu = inverse / inverse.sum()
    np.testing.assert_allclose(reward.weights()[0, 0], nu, rtol=1e-4)
    assert earned[0, 0] == pytest.approx(2) and earned[0, 3] == pytest.approx(12 * nu[0], rel=1e-4)
    third = reward.replayed(terms, earned, 0, reward.weights())[0, 2]
    assert third == pytest.approx(6 * nu[0] - 0.4 * nu[1] - 0.9 * nu[3], rel=1e-4)


def test_every_user_below_the_minimum_rate_counts():
    step = steps((1, {"min_rate": math.log(2)}), min_rate=torch.tensor([[[1, 0.25, -4.5]]]))
    terms, _ = reward_of(fim.System(min_rate=2)).observe(*step)
    assert terms[0, 0, -1].item() == pytest.approx(math.log(1 + 1 + 0.25))


def test_fixed_weights_do_not_adapt():
    _, earned = reward_of(reward="fixed", fixed_weights=(1, 0, 2, 0, 0)).observe(*EPISODE)
    np.testing.assert_allclose(earned[0], [2 / UNIT, -0.2, -(0.4 + 2 * 0.9), 12 / UNIT], rtol=1e-5)


def printed(silent):
    system = fim.System()
    channels = fim.draw_channels(system, 1)
    best = fim.solve(system, channels)
    y, w, alpha, phi = (torch.tensor(best[name].values)[None] for name in fim.Allocation._fields)
    allocation = fim.Allocation(y, w, alpha.double() * (not silent), phi)
    link = Downlink(system, fim.channel_tensors(system, channels), allocation)
    return link, link.metrics()


def test_the_printed_terms_pay_for_slack():
    # Silence: no EE, no SINR, N·U_max free places, all of P_max, and |K − 2K| = K.
    np.testing.assert_allclose(printed_terms(*printed(True))[0, 0], [0, 0, 8, 10, 4], atol=1e-5)


def test_the_printed_reward_follows_equations_4_to_7():
    reward = reward_of(reward="as_printed")
    terms, earned = reward.observe(*printed(False))
    f = terms[0, 0, :5].numpy()
    weights = (1 / abs(f)) / (1 / abs(f)).sum()
    assert earned.item() == pytest.approx(weights @ (f * [1, 1, 1, 1, -1]), rel=1e-5)
    assert reward.replayed(terms, earned, 0, reward.weights()) is earned
