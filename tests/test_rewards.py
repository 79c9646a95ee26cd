"""The three rewards, on numbers worked by hand."""

import math

import numpy as np
import pytest
import torch

import fim_lib as fim
from fim_lib.learning.rewards import Reward, efficiency_unit, printed_terms
from fim_lib.model.metrics import CONSTRAINTS, Metrics


def steps(*each):
    """Metrics of one run from (EE, {constraint: its term}) per step."""
    efficiency = torch.tensor([[value for value, _ in each]], dtype=torch.float64)
    violation = [[math.expm1(terms.get(name, 0)) for name in CONSTRAINTS] for _, terms in each]
    return Metrics(efficiency, None, None, None, None, torch.tensor([violation]), *[None] * 4)


UNIT = efficiency_unit(fim.System())
EPISODE = steps((2, {}), (4, {"sic": 0.2}), (6, {"sic": 0.4, "power": 0.9}), (12, {}))


def test_the_unit_of_efficiency_by_hand():
    system = fim.System(ris="none")  # 1 W of circuits, so 0.4 W radiated, 0.1 W a subcarrier.
    gain = 4 * (0.03 / 4 / math.pi) ** 2 * 20**-3.5 * 1e-4 / (10**-20.4 * 15e3)
    assert efficiency_unit(system) == pytest.approx(4 * math.log2(1 + 0.1 * gain) / 2 / 3)


def test_aiw_weights_by_hand():
    reward = Reward(fim.System(), fim.Training(), runs=1)
    terms, earned = reward.observe(EPISODE, None)
    # Mean violations are 0.3 and 0.9, so the weights are 3/4 and 1/4.
    np.testing.assert_allclose(reward.weights()[0, 0], [1 / UNIT, 0.75, 0, 0.25, 0, 0], rtol=1e-5)
    both = -(0.75 * 0.4 + 0.25 * 0.9)
    np.testing.assert_allclose(earned[0], [2 / UNIT, -0.2, both, 12 / UNIT], rtol=1e-5)
    replayed = reward.replayed(terms, earned)[0]
    np.testing.assert_allclose(replayed, [2 / UNIT, -0.75 * 0.2, both, 12 / UNIT], rtol=1e-5)
    reward.clear()
    assert not reward.weights()[..., 1:].any()


def test_every_user_below_the_minimum_rate_counts():
    metrics = steps((1, {"min_rate": math.log(2)}))._replace(
        rate=torch.tensor([[[[0.0, 0.0], [0.5, 1.0], [2.0, 9.0]]]])
    )
    terms, _ = Reward(fim.System(min_rate=2), fim.Training(), runs=1).observe(metrics, None)
    assert terms[0, 0, -1].item() == pytest.approx(math.log(1 + 1 + 0.25))


def test_fixed_weights_do_not_adapt():
    training = fim.Training(reward="fixed", fixed_weights=(1, 0, 2, 0, 0))
    _, earned = Reward(fim.System(), training, runs=1).observe(EPISODE, None)
    np.testing.assert_allclose(earned[0], [2 / UNIT, -0.2, -(0.4 + 2 * 0.9), 12 / UNIT], rtol=1e-5)


def printed(silent):
    system = fim.System()
    channels = fim.draw_channels(system, 1)
    best = fim.solve(system, channels)
    y, w, alpha, phi = (torch.tensor(best[name].values)[None] for name in fim.Allocation._fields)
    allocation = fim.Allocation(y, w, alpha.double() * (not silent), phi)
    return system, fim.score(system, fim.channel_tensors(system, channels), allocation), allocation


def test_the_printed_terms_pay_for_slack():
    # Silence: no EE, no SINR, N·U_max free places, all of P_max, and |K − 2K| = K.
    np.testing.assert_allclose(printed_terms(*printed(True))[0, 0], [0, 0, 8, 10, 4, 0], atol=1e-5)


def test_the_printed_reward_follows_equations_4_to_7():
    system, metrics, allocation = printed(False)
    reward = Reward(system, fim.Training(reward="as_printed"), runs=1)
    terms, earned = reward.observe(metrics, allocation)
    f = terms[0, 0, :5].numpy()
    weights = (1 / abs(f)) / (1 / abs(f)).sum()
    assert earned.item() == pytest.approx(weights @ (f * [1, 1, 1, 1, -1]), rel=1e-5)
    assert reward.replayed(terms, earned) is earned
