"""Channels that change, for 3_meta_critic.ipynb and the summary."""

import torch
import xarray as xr

import fim_lib as fim
from fim_lib.learning.draws import Draws

SCENARIOS = {
    "slow drift": {"change": "drift", "correlation": 0.9999},
    "fast drift": {"change": "drift", "correlation": 0.99},
    "repeated changes": {"change": "channel", "changes": 3},
    "held-out geometry": {"change": "held_out"},
}
AGENTS = {"AIW-Meta-SAC": "meta_sac", "SAC": "sac"}


def curves(study: fim.Study) -> dict[tuple[str, str, str], dict]:
    """Each scenario with each kind of network and agent. Shared networks need fewer episodes."""
    episodes = study.profile.ablation_episodes
    budgets = {"flat": episodes, "shared": max(4, episodes // 16)}
    return {
        (networks, scenario, label): dict(changes, networks=networks, episodes=budget, agent=agent)
        for networks, budget in budgets.items()
        for scenario, changes in SCENARIOS.items()
        for label, agent in AGENTS.items()
    }


def best_along(system: fim.System, training: fim.Training, seeds: list, scored: list) -> xr.Dataset:
    """The best EE found on the channel that each seed has at each of the `scored` episodes."""
    draws, values = Draws(system, training), []
    for seed in seeds:
        stages = [draws.stage(episode - 1) for episode in scored]
        each = {k: draws.dataset(seed, e - 1) for k, e in zip(stages, scored, strict=True)}
        channels = xr.concat(each.values(), "draw").drop_vars("draw").drop_attrs()
        best = fim.evaluate(system, channels, fim.solve(system, channels)).energy_efficiency.values
        values.append([best[list(each).index(stage)] for stage in stages])
    best = ("seed", "scored_episode"), values, {"units": "bit/J/Hz"}
    return xr.Dataset({"best": best}, {"seed": seeds, "scored_episode": scored})


def centred_on_the_batch(agent, batch):
    """SAC's critic loss, with the batch's mean value taken out in place of each state's own."""
    with torch.no_grad():
        action, log_probability, _ = agent.target_actor(batch.next_observation, batch.noise)
        value = agent.target_critics(batch.next_observation, action).amin(0)
        value = value - agent.temperature * log_probability
        target = batch.reward + agent.settings.discount * (value - value.mean())
    return (agent.critics(batch.observation, batch.action) - target).square().mean()
