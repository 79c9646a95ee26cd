"""Every setting of a training run. docs/agents.md says which are Table I's and which are ours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NoReturn, Self

import numpy as np
import xarray as xr
from pydantic import ConfigDict, Field, field_serializer, field_validator, model_validator

from fim_lib.model.parameters import Fraction, NonNegative, Positive
from fim_lib.model.settings import Settings

Width = Annotated[int, Field(ge=1, le=65536)]
Code = Callable[..., Any]
OWN = "own: "  # starts the name that a saved run keeps in place of a user's code or channels
CORRELATION = 0.999

# Defaults that go with a choice. docs/agents.md says how they were tuned.
SHARED = dict(
    actions="surfaces", episodes=2000, steps_per_episode=10, updates_per_episode=4,
    actor_learning_rate=1e-3, critic_learning_rate=1e-3, action_gain=3.0, saturation_penalty=0.01,
    initial_temperature=0.003, temperature_learning_rate=1e-4, recency=1.0,
)  # fmt: skip
MATCHED = SHARED | dict(
    critic_learning_rate=3e-3, initial_temperature=0.3, temperature_learning_rate=1e-3,
    saturation_penalty=0.06, replay_capacity=3000,
)  # fmt: skip
DDPG = dict(recency=6.0, saturation_penalty=0.03, action_gain=12.0, exploration_noise=0.225)


def _own_defaults(values: dict[str, Any]) -> dict[str, Any]:
    if values.get("networks") == "shared":
        return MATCHED if values.get("actions") == "matched" else SHARED
    return DDPG if values.get("agent") in ("ddpg", "meta_ddpg") else {}


@dataclass(frozen=True)
class Absent:
    """Stands for a part of the user's that a loaded run has not been given."""

    field: str
    name: str

    def __call__(self, *_: Any) -> NoReturn:
        raise ValueError(
            f"this run was trained with your {self.field} ({self.name}), which no file holds: "
            f"pass it, as in fim.Run(dataset, {self.field}=...)"
        )


class Training(Settings):
    """What `train` takes besides the system, the seeds and the device."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    agent: Literal["sac", "meta_sac", "ddpg", "meta_ddpg", "unfolded"] | Code = "meta_sac"
    reward: Literal["aiw", "fixed", "additive", "as_printed"] | Code = "aiw"
    actions: Literal["free", "polar", "surfaces", "matched", "as_printed"] = "free"
    networks: Literal["flat", "shared"] = "flat"
    protocol: Literal["fixed", "fresh"] = "fixed"

    episodes: int = Field(default=8000, ge=1)
    batch_size: int = Field(default=32, ge=2)
    actor_learning_rate: Positive = 1e-4
    critic_learning_rate: Positive = 1e-4
    discount: float = Field(default=0.99, ge=0, lt=1)
    soft_replacement: float = Field(default=0.01, gt=0, le=1)
    replay_capacity: int = Field(default=1_000_000, ge=1)
    action_amplifier: Positive = 10.0

    steps_per_episode: int = Field(default=5, ge=1)
    updates_per_episode: int = Field(default=1, ge=0)
    hidden: tuple[Width, ...] = Field(default=(32, 32), min_length=1)
    meta_learning_rate: Positive = 1e-3
    initial_temperature: Positive = 0.01
    temperature_learning_rate: NonNegative = 3e-4
    exploration_noise: Positive = 0.3  # DDPG's standard deviation, and where SAC's starts
    saturation_penalty: NonNegative = 0.025  # on the actor's squared mean, before tanh
    action_gain: Positive = 16.0  # on a critic's input, or the observation would drown the action
    recency: float = Field(default=3.0, ge=1)  # 1 samples replay evenly; more favours new steps
    centring: bool = True
    sac_target_actor: bool = False
    power_range_db: Positive = 40.0
    fixed_weights: tuple[NonNegative, ...] = Field(default=(0.2,) * 5, min_length=5)

    scores: int = Field(default=40, ge=1)  # how many times the noiseless policy is scored
    score_draws: int = Field(default=100, ge=1)  # under the fresh protocol
    change: Literal["none", "channel", "geometry", "drift", "held_out"] = "none"
    changes: int = Field(default=1, ge=1)  # of the channel or geometry, evenly spaced
    correlation: Fraction = CORRELATION  # of the fading from one episode to the next, as it drifts
    execution: Literal["auto", "eager", "traced", "compiled"] = "auto"

    # A user's own parts. A network is a function of these sizes, or a module that each run copies.
    actor: Code | None = None  # (observation size, outputs)
    critic: Code | None = None  # (observation size, action size)
    meta_critic: Code | None = None  # (size of the actor's last hidden layer)
    critic_count: Width | None = None  # by default 2 for SAC and 1 for DDPG
    actor_delay: Width = 1  # the critics' updates for each of the actor's
    critic_loss: Code | None = None  # these four take what those in losses.py take
    actor_loss: Code | None = None
    auxiliary_loss: Code | None = None
    meta_loss: Code | None = None
    observation: Code | None = None  # of a Downlink, as is a function given as `reward`
    channels: xr.Dataset | Absent | None = None  # episode i uses draw i, whatever the protocol
    channel_gains: tuple[float, float, float] | None = None  # of g, H and h; set from `channels`

    @property
    def soft(self) -> bool:
        """Whether the agent is SAC rather than DDPG."""
        return self.agent in ("sac", "meta_sac")

    @property
    def meta(self) -> bool:
        """Whether the agent has the meta-critic."""
        return self.agent in ("meta_sac", "meta_ddpg")

    @property
    def own(self) -> dict[str, Any]:
        """The user's code and channels, by field."""
        return {k: v for k, v in self if callable(v) or isinstance(v, xr.Dataset)}

    def replace(self, **changes: Any) -> Self:
        """A changed copy. A setting at its default follows a new `agent` or `networks` to theirs."""
        plain = {name: field.default for name, field in type(self).model_fields.items()}
        old, new = (plain | _own_defaults(x) for x in (dict(self), dict(self) | changes))
        following = {k: new[k] for k in old if old[k] != new[k] and getattr(self, k) == old[k]}
        return super().replace(**(following | changes))

    @field_serializer(
        "agent", "reward", "actor", "critic", "meta_critic", "critic_loss", "actor_loss",
        "auxiliary_loss", "meta_loss", "observation", "channels", when_used="json",
    )  # fmt: skip
    def _name_own(self, value: Any) -> Any:
        if isinstance(value, str | None):
            return value
        name = value.name if isinstance(value, Absent) else getattr(value, "__name__", None)
        return OWN + (name if isinstance(name, str) else type(value).__name__)

    @field_validator("hidden", mode="before")
    @classmethod
    def _one_width_means_two_layers(cls, value: Any) -> Any:
        return (value, value) if isinstance(value, int | float | str) else value

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        named = {k: v for k, v in values.items() if isinstance(v, str) and v.startswith(OWN)}
        values = values | {k: Absent(k, name.removeprefix(OWN)) for k, name in named.items()}
        if isinstance(channels := values.get("channels"), xr.Dataset):
            values["channel_gains"] = mean_gains(channels)
        elif "channels" in values and channels is None:
            values["channel_gains"] = None
        fresh = {"protocol": "fresh"} if values.get("agent") == "unfolded" else {}
        return fresh | _own_defaults(values) | values

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.agent == "unfolded" and self.protocol != "fresh":
            raise ValueError("agent='unfolded' needs protocol='fresh'")
        if self.replay_capacity < self.steps_per_episode:
            raise ValueError("replay_capacity must hold at least steps_per_episode steps")
        if self.change != "none" and self.protocol != "fixed":
            raise ValueError(f"change={self.change!r} needs protocol='fixed'")
        if self.change != "none" and self.channels is not None:
            raise ValueError(f"change={self.change!r} cannot go with channels of your own")
        if self.changes > 1 and self.change not in ("channel", "geometry"):
            raise ValueError("changes needs change='channel' or 'geometry'")
        if self.correlation != CORRELATION and self.change != "drift":
            raise ValueError("correlation needs change='drift'")
        if self.networks == "shared":
            self._check_shared()
        elif self.actions == "matched":
            raise ValueError("actions='matched' needs networks='shared'")
        unused = self.own.keys() - {"agent", "channels"}
        if self.agent != "unfolded":
            unused -= {"reward", "observation"}
            if not callable(self.agent):
                unused &= set() if self.meta else {"meta_critic", "auxiliary_loss", "meta_loss"}
        if unused:
            raise ValueError(f"agent={self.agent!r} would never use your {min(unused)}")
        return self

    def _check_shared(self) -> None:
        if self.agent == "unfolded" or callable(self.agent):
            raise ValueError("networks='shared' is for our SAC and DDPG agents")
        if self.actions not in ("surfaces", "matched"):
            raise ValueError("networks='shared' needs actions='surfaces' or 'matched'")
        if self.observation:
            raise ValueError("networks='shared' has its own observation, and would never use yours")


def mean_gains(channels: xr.Dataset) -> list[float]:
    """The mean power of an entry of g, H and h."""
    return [_mean_power(channels, link) for link in ("direct", "bs_ris", "ris_user")]


def _mean_power(channels: xr.Dataset, link: str) -> float:
    """The mean power of an entry of one link's matrix, whose paths add in power."""
    values = channels.get(link, channels.get(f"{link}_gain", xr.DataArray(0.0)))
    paths = values.sizes.get("path", values.sizes.get("ris_path", 1))
    return float(np.nan_to_num(np.abs(values.values) ** 2).mean() * paths)
