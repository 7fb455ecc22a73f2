"""The settings that all algorithms share. Each algorithm adds its own in its file. Loads without torch."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import pydantic
import tomli_w

from carla_rl.agents.algorithms import ALGORITHMS, algorithm_class
from carla_rl.errors import CarlaRLError
from carla_rl.settings import Settings, setting
from carla_rl.user_code import Reference, is_reference


def checked_reference(value: str) -> Reference:
    """For a validator. Text is refused, so that parsing a stored config can never run the code that it names."""
    if not isinstance(value, Reference):
        raise ValueError(f"{value} names code, which is not loaded here.")
    return value


class NetworkConfig(Settings):
    KEY = "agent.network"

    filters: int = setting(16, "Filters of the first convolution; the next two have twice as many", ge=1, le=256)
    features: int = setting(64, "Size of the feature vector that an image or a set is encoded to", ge=1, le=2048)
    width: int = setting(128, "Units in each hidden layer of the actor and critics", ge=1, le=2048)
    depth: int = setting(2, "Hidden layers of the actor and critics", ge=1, le=8)
    masked_channels: tuple[int, ...] = setting((), "Channels of an image that the networks ignore, numbered from 0")
    separate: bool = setting(False, "maddpg: an actor and a critic for each agent, rather than one for all")
    encoder: str = setting("", "Your own encoder, as FILE.py:NAME or module:NAME; it replaces `filters` and `features`")
    encoder_kwargs: dict[str, Any] = setting({}, "Keyword arguments for your own encoder")

    @pydantic.field_validator("encoder", mode="plain")
    @classmethod
    def _encoder_reference(cls, value: Any) -> str:
        if value == "":
            return value
        if not is_reference(value):
            raise ValueError(f"{value!r} is not FILE.py:NAME or module:NAME. Write it as in mine.py:Encoder.")
        return checked_reference(value)

    @pydantic.field_validator("encoder_kwargs")
    @classmethod
    def _storable(cls, values: dict[str, Any]) -> dict[str, Any]:
        try:
            tomli_w.dumps(values)
        except (TypeError, ValueError):
            raise ValueError("they are stored as TOML. Give numbers, text, booleans, lists and tables.") from None
        return values

    def as_stored(self) -> dict[str, Any]:
        """Without an encoder of the user's, it has only keys that 0.1.0 knows."""
        stored = super().as_stored()
        return {key: value for key, value in stored.items() if self.encoder or not key.startswith("encoder")}


class PreprocessingConfig(Settings):
    history: int = setting(1, "How many observations are stacked for the policy", ge=1, le=16)
    spacing: Literal["even", "doubling"] = setting("even", "They are 0, 1, 2, 3... or 0, 1, 3, 7... steps back")
    normalise: bool = setting(False, "Normalise by a running mean and standard deviation, stored with the policy")
    goal_frame: bool = setting(False, "For goals that begin x, y, cos, sin: also give each in the other's frame")

    @property
    def steps_back(self) -> tuple[int, ...]:
        """The age of each stacked observation, in steps."""
        if self.spacing == "even":
            return tuple(range(self.history))
        return tuple(2**i - 1 for i in range(self.history))


class ExplorationConfig(Settings):
    """Noise on the actions of a deterministic actor, in half-ranges of the action."""

    kind: Literal["gaussian", "ou"] = setting("gaussian", "Independent noise, or Ornstein-Uhlenbeck")
    std: float = setting(0.1, "The noise's initial standard deviation", ge=0, le=2)
    final_fraction: float = setting(1.0, "Fraction of that left at the end, after a linear decay", ge=0, le=1)
    theta: float = setting(0.15, "How far Ornstein-Uhlenbeck noise returns to zero in a step", gt=0, le=1)


class PriorityConfig(Settings):
    """Prioritized experience replay."""

    enabled: bool = setting(False, "Prioritized replay: sample transitions by their TD error, not uniformly")
    alpha: float = setting(0.6, "Exponent that turns a TD error into a priority", ge=0, le=1)
    beta: float = setting(0.4, "Initial exponent of the importance weights; it rises to 1", ge=0, le=1)


class HindsightConfig(Settings):
    """Hindsight experience replay (HER)."""

    enabled: bool = setting(False, "Hindsight replay (HER): relabel transitions with goals that were achieved")
    relabel_fraction: float = setting(0.8, "Fraction of each batch that is relabelled", gt=0, le=1)
    horizon: int = setting(100, "The new goal is one achieved within this many later steps", ge=1, le=1000)


class BetaConfig(Settings):
    """DAgger's β: the probability that a step takes the teacher's action. It is 1 during `collect.warmup`."""

    initial: float = setting(0.5, "The share of steps that the teacher drives, once the warm-up is over", ge=0, le=1)
    until: float = setting(0.3, "The fraction of the run by which that share has fallen to 0, linearly", gt=0, le=1)

    def at(self, progress: float) -> float:
        return self.initial * max(1 - progress / self.until, 0.0)


class KickstartConfig(Settings):
    """How an on-policy student imitates its teacher."""

    warmup: float = setting(0.3, "With --teacher: the first fraction of the run, in which it only imitates", ge=0, lt=1)
    learning_rate: float = setting(1e-3, "Adam's initial learning rate in that warm-up", gt=0, le=1)
    weight: float = setting(4.0, "The weight of the imitation loss after the warm-up; it falls linearly", gt=0, le=1000)
    until: float = setting(1.0, "The fraction of the rest of the run by which that weight is 0", gt=0, le=1)
    label_share: float = setting(0.25, "The share of steps that the expert labels after the warm-up", gt=0, le=1)
    std: float = setting(0.2, "The standard deviation before tanh that a Gaussian policy imitates", ge=0.01, le=2)

    def after_warmup(self, progress: float) -> float:
        """The fraction of the rest of the run that has passed."""
        return max(progress - self.warmup, 0) / (1 - self.warmup)

    def weight_at(self, progress: float) -> float:
        return self.weight * max(1 - self.after_warmup(progress) / self.until, 0.0)

    def label_share_at(self, progress: float) -> float:
        if progress < self.warmup:
            return 1.0
        return self.label_share if self.weight_at(progress) else 0.0


class AgentConfig(Settings):
    """The base of every algorithm's config. Through its properties, training reads what only some subclasses set."""

    KEY = "agent"
    ROLLOUT_KEY: ClassVar[str] = ""  # on-policy only: the setting behind `rollout_steps`, for messages
    SMOOTHNESS_KEY: ClassVar[str] = ""  # likewise, behind `smoothness_weight`

    batch_size: int = setting(128, "Transitions in each update, over all learners", ge=1, le=65_536)
    learning_rate: float = setting(1e-3, "Adam's initial learning rate for the networks", gt=0, le=1)
    final_lr_fraction: float = setting(
        0.02, "Fraction of each learning rate left after cosine annealing; 1 for none", ge=0, le=1
    )
    gamma: float = setting(0.95, "Discount factor for each step", ge=0, lt=1)
    critic_warmup_updates: int = setting(0, "Updates at the start in which only the critics learn", ge=0)
    reward_scale: float = setting(1.0, "Multiplies rewards for learning; returns are reported unscaled", gt=0)
    precision: Literal["auto", "fp32", "bf16"] = setting(
        "auto", "Of convolutions, and of hidden layers in overlapped PPO with large batches; auto is bf16 where it pays"
    )
    compile: bool = setting(False, "Run the networks through torch.compile; it needs a C++ compiler")
    capture: Literal["auto", "on", "off"] = setting(
        "auto", "Repeat updates from a trace, or on a GPU from CUDA graphs; auto is only on a CPU"
    )
    network: NetworkConfig = NetworkConfig()
    observation: PreprocessingConfig = PreprocessingConfig()

    @classmethod
    def variants(cls) -> Sequence[type[Settings]]:
        if cls is not AgentConfig:
            return [cls]
        return [algorithm_class(name).CONFIG for name in ALGORITHMS]

    @property
    def action_noise(self) -> ExplorationConfig:
        """What a deterministic actor explores with. A stochastic actor ignores it."""
        return ExplorationConfig()

    @property
    def teaching(self) -> BetaConfig | KickstartConfig:
        """What a teacher does, for an algorithm that has one: it drives a share of the steps, or only labels them."""
        return BetaConfig()

    @property
    def smoothness_weight(self) -> float:
        """The weight of the squared change of action in the actor's loss."""
        return 0.0

    def smoothness_at(self, progress: float) -> float:
        """That weight, in a run that is `progress` (0 to 1) of the way through."""
        return self.smoothness_weight

    @property
    def prioritizes(self) -> bool:
        """Whether replay is prioritized."""
        return False

    @property
    def td_steps(self) -> int:
        """How many rewards a critic's target sums before it bootstraps."""
        return 1

    @property
    def cost_episodes(self) -> int:
        """How many of the latest episodes' costs each batch brings, for a cost limit."""
        return 0

    @property
    def compiling_updates(self) -> int:
        """After this many updates every network has run, so torch.compile has finished."""
        return 4

    @property
    def rollout_steps(self) -> int:
        """On-policy only: the steps that are collected for one round of updates."""
        raise NotImplementedError

    @property
    def overlaps_rollouts(self) -> bool:
        """On-policy only: whether the actors go on collecting during a round."""
        return False


def algorithms_with(key: str) -> list[str]:
    """The names of the algorithms that have the setting `agent.<key>`."""
    return [name for name in ALGORITHMS if key in algorithm_class(name).CONFIG.model_fields]


def settings_for(algo: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The `agent` values without those that only other algorithms have. A key that none has stays, to be refused."""
    own_keys = algorithm_class(algo).CONFIG.model_fields
    return {key: value for key, value in values.items() if key in own_keys or not algorithms_with(key)}


def _check_known(algo: Reference, values: Mapping[str, Any]) -> None:
    """The usual message for an unknown key lists only the settings of our own algorithms."""
    fields = algorithm_class(algo).CONFIG.model_fields
    for key in values:
        if key not in fields:
            nearest = difflib.get_close_matches(key, fields, n=1)
            hint = f"Did you mean 'agent.{nearest[0]}'?" if nearest else "Declare it in the class's Config."
            raise CarlaRLError(f"unknown setting 'agent.{key}' for {algo}. {hint}")


def validate_agent_config(algo: str, values: Mapping[str, Any], partial: bool = False) -> AgentConfig:
    """The config of `algo`. Raises pydantic's error for a bad value.

    A config file of 0.1.0 lists the keys of all algorithms, so another algorithm's key is dropped if it has its
    default. At any other value it is refused, unless the values are `partial` and the algorithm may yet change.
    """
    own_values = settings_for(algo, values)
    if isinstance(algo, Reference):
        _check_known(algo, own_values)
    config = algorithm_class(algo).CONFIG.model_validate(own_values)
    for key, value in values.items():
        if key in own_values:
            continue
        owners = algorithms_with(key)
        owner_config = algorithm_class(owners[0]).CONFIG
        parsed = getattr(owner_config.model_validate({key: value}), key)
        if not partial and parsed != owner_config.model_fields[key].default:
            raise CarlaRLError(f"agent.{key} has no effect on {algo}; it is for {', '.join(owners)}.")
    return config
