"""Every setting of a training run. docs/agents.md says which are Table I's and which are ours."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fim_lib.model.parameters import NonNegative, Positive
from fim_lib.model.settings import Settings

Width = Annotated[int, Field(ge=1, le=65536)]


class Training(Settings):
    """What `train` takes besides the system, the seeds and the device."""

    agent: Literal["sac", "meta_sac", "ddpg", "meta_ddpg", "unfolded"] = "meta_sac"
    reward: Literal["aiw", "fixed", "as_printed"] = "aiw"
    actions: Literal["polar", "surfaces", "as_printed"] = "polar"
    protocol: Literal["fixed", "fresh"] = "fixed"

    episodes: int = Field(default=8000, ge=1)
    batch_size: int = Field(default=32, ge=2)
    actor_learning_rate: Positive = 1e-4
    critic_learning_rate: Positive = 1e-4
    discount: float = Field(default=0.99, ge=0, lt=1)
    soft_replacement: float = Field(default=0.01, gt=0, le=1)
    replay_capacity: int = Field(default=1_000_000, ge=1)
    action_amplifier: Positive = 10.0

    steps_per_episode: int = Field(default=10, ge=1)
    updates_per_episode: int = Field(default=2, ge=0)
    hidden: tuple[Width, ...] = Field(default=(64, 64), min_length=1)
    meta_learning_rate: Positive = 1e-3
    initial_temperature: Positive = 0.003
    temperature_learning_rate: NonNegative = 1e-4
    exploration_noise: Positive = 0.3  # DDPG's standard deviation, and where SAC's starts
    saturation_penalty: NonNegative = 0.01  # on the actor's squared mean, before tanh
    centring: bool = True
    sac_target_actor: bool = False
    power_range_db: Positive = 36.0
    fixed_weights: tuple[NonNegative, ...] = Field(default=(0.2,) * 5, min_length=5, max_length=5)

    scores: int = Field(default=40, ge=1)  # how many times the noiseless policy is scored
    score_draws: int = Field(default=100, ge=1)  # under the fresh protocol
    change: Literal["none", "channel", "geometry"] = "none"  # half-way through the fixed protocol

    @field_validator("hidden", mode="before")
    @classmethod
    def _one_width_means_two_layers(cls, value: Any) -> Any:
        return (value, value) if isinstance(value, int | float | str) else value

    @model_validator(mode="before")
    @classmethod
    def _unfolded_learns_from_fresh_draws(cls, values: Any) -> Any:
        unfolded = isinstance(values, dict) and values.get("agent") == "unfolded"
        return {"protocol": "fresh", **values} if unfolded else values

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.agent == "unfolded" and self.protocol != "fresh":
            raise ValueError("agent='unfolded' needs protocol='fresh'")
        if self.replay_capacity < self.steps_per_episode:
            raise ValueError("replay_capacity must hold at least steps_per_episode steps")
        if self.change != "none" and self.protocol != "fixed":
            raise ValueError(f"change={self.change!r} needs protocol='fixed'")
        return self
