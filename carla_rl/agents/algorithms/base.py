"""The base of every algorithm: its traits, optimizers, learning-rate schedule and stored state."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from carla_rl.agents.config import AgentConfig
from carla_rl.agents.distributed import DistributedContext
from carla_rl.agents.networks.actors import PolicyNetwork
from carla_rl.agents.networks.critics import Critics
from carla_rl.agents.networks.encoders import ImageEncoder
from carla_rl.agents.networks.inputs import CPU
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.agents.replay.buffer import ReplayBuffer
from carla_rl.agents.replay.her import GoalRewardFn
from carla_rl.agents.replay.loader import Loader
from carla_rl.agents.spaces import DESIRED, SpaceSpec
from carla_rl.errors import CarlaRLError

SINGLE_LEARNER = DistributedContext()
FIRST_BF16_CAPABILITY = 8  # NVIDIA's Ampere
POSE_SIZE = 4  # x, y, cos, sin

BatchType = TypeVar("BatchType")
"""The kind of batch that an algorithm learns from."""

GoalRewardFactory = Callable[[], GoalRewardFn]
"""Returns the environment's `compute_reward`, or raises if it has none."""


class UpdateInfo(NamedTuple):
    """What an update reports. It stays on the device, so that nothing waits for it."""

    scalars: dict[str, Tensor]
    errors: Tensor  # (batch,): absolute TD errors


class Algorithm(nn.Module, abc.ABC, Generic[BatchType]):
    """Networks and their update. The class attributes are its traits: all that training needs to know of its kind."""

    CONFIG: ClassVar[type[AgentConfig]] = AgentConfig
    ON_POLICY: ClassVar[bool] = False  # learns in rounds, each from one rollout; its config gives `rollout_steps`
    DETERMINISTIC: ClassVar[bool] = False  # the actor outputs an action, and explores with added noise
    SEPARATE_ACTORS: ClassVar[bool] = False  # supports agent.network.separate
    BUDGET_MULTIPLIER: ClassVar[int] = 1  # scales the default step budget and evaluation interval
    # The default critic warm-up with --init-from: untrained critics would ruin the policy.
    FINE_TUNING_WARMUP_UPDATES: ClassVar[int] = 500

    policy: PolicyNetwork

    def __init__(
        self,
        policy_spec: PolicySpec,
        settings: AgentConfig,
        seed: int,
        device: torch.device = CPU,
        distributed: DistributedContext = SINGLE_LEARNER,
    ) -> None:
        super().__init__()
        self.policy_spec = policy_spec
        self.settings = settings
        self.seed = seed
        self.device = device
        self.distributed = distributed
        self.generator = torch.Generator(device).manual_seed(seed + 1)
        self.updates = 0
        self._optimizers: list[tuple[torch.optim.Optimizer, float]] = []  # each with its initial learning rate
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.build()
        self.to(device)
        self.make_optimizers()

    @classmethod
    def check_env(
        cls, settings: AgentConfig, env_name: str, space_spec: SpaceSpec, make_goal_reward_fn: GoalRewardFactory
    ) -> None:
        """Raises before training starts if the algorithm cannot learn this environment with these settings."""
        if settings.observation.goal_frame:
            require_goals("agent.observation.goal_frame", env_name, space_spec)
            goal = next(field for field in space_spec.fields if field.name == DESIRED)
            if goal.packed_size < POSE_SIZE:
                raise CarlaRLError("agent.observation.goal_frame needs goals that begin x, y, cos, sin. Leave it out.")

    @abc.abstractmethod
    def build(self) -> None:
        """Makes the networks, on the CPU."""

    @abc.abstractmethod
    def make_optimizers(self) -> None:
        """Makes the optimizers, with `adam`."""

    @abc.abstractmethod
    def make_loader(
        self, replay: ReplayBuffer, make_goal_reward_fn: GoalRewardFactory, prefetch: bool
    ) -> Loader[BatchType]:
        """The source of this learner's batches. `prefetch` allows a background thread."""

    @abc.abstractmethod
    def update(self, batch: BatchType) -> UpdateInfo:
        """One gradient update."""

    @abc.abstractmethod
    def estimate(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor | None]:
        """The Q that the actor maximises, and its σ if the critics predict one. Each is (batch,)."""

    @property
    def alpha(self) -> Tensor:
        """The weight of entropy in the return that Q estimates."""
        return torch.zeros((), device=self.device)

    @property
    def critic_is_warming_up(self) -> bool:
        """Whether the actor and the encoder are still frozen."""
        return self.updates < self.settings.critic_warmup_updates

    def start_from(self, policy: PolicyNetwork) -> None:
        """Takes the weights of a trained policy."""
        self.policy.load_state_dict(policy.state_dict())

    def accelerate(self) -> None:
        """Applies the `precision` and `compile` settings.

        Only convolutions use bf16: a Q of 20 would move in steps of 0.125.
        """
        use_bf16 = self.settings.precision == "bf16"
        if self.settings.precision == "auto" and self.device.type == "cuda":
            use_bf16 = torch.cuda.get_device_capability(self.device)[0] >= FIRST_BF16_CAPABILITY
        compilable: list[nn.Module] = []
        for module in self.modules():
            if isinstance(module, ImageEncoder):
                module.bf16 = use_bf16
                compilable += [module.convolutions, module.features]  # the first layer may be a kernel of ours
            elif isinstance(module, Critics):
                compilable.append(module)
        if self.settings.compile:
            for module in compilable:
                module.compile()

    def learn(self, batch: BatchType, progress: float) -> UpdateInfo:
        """One update, with learning rates annealed for a run that is `progress` (0 to 1) of the way through."""
        final = self.settings.final_lr_fraction
        fraction = final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2
        for optimizer, initial_rate in self._optimizers:
            optimizer.param_groups[0]["lr"] = initial_rate * fraction
        info = self.update(batch)
        self.updates += 1
        return info

    def randn(self, count: int, *shape: int) -> Tensor:
        """Standard normal noise for `count` transitions.

        Each learner draws it for the whole batch and takes its slice, so any number of learners make the same update.
        """
        noise = torch.randn((self.distributed.size * count, *shape), generator=self.generator, device=self.device)
        first = self.distributed.rank * count
        return noise[first : first + count]

    def optimizer_step(self, optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float | None = None) -> None:
        """One step on `loss`, averaged over the learners. Only the optimizer's own gradients are computed."""
        parameters = optimizer.param_groups[0]["params"]
        optimizer.zero_grad()
        loss.backward(inputs=parameters)
        self.distributed.average([parameter.grad for parameter in parameters if parameter.grad is not None])
        if max_norm is not None:
            nn.utils.clip_grad_norm_(parameters, max_norm)
        optimizer.step()

    def adam(self, parameters: Iterable[Tensor], learning_rate: float) -> torch.optim.Optimizer:
        """An optimizer that is annealed and stored with the algorithm."""
        optimizer = torch.optim.Adam(parameters, learning_rate, fused=True)
        self._optimizers.append((optimizer, learning_rate))
        return optimizer

    def snapshot(self) -> dict[str, Tensor]:
        """Everything needed to resume exactly, on the CPU."""
        state = {f"networks.{name}": value for name, value in self.state_dict().items()}
        for i, (optimizer, _) in enumerate(self._optimizers):
            for parameter, parameter_state in optimizer.state_dict()["state"].items():
                for name, value in parameter_state.items():
                    state[f"optimisers.{i}.{parameter}.{name}"] = value
        state[f"generator.{self.device.type}"] = self.generator.get_state()
        state["updates"] = torch.tensor(self.updates)
        return {name: value.detach().cpu().contiguous() for name, value in state.items()}

    def restore(self, arrays: Mapping[str, Tensor | np.ndarray]) -> None:
        """Loads a snapshot made on any device."""
        state = {name: torch.tensor(np.asarray(array)) for name, array in arrays.items()}
        self.load_state_dict(_with_prefix(state, "networks."))
        for i, (optimizer, _) in enumerate(self._optimizers):
            optimizer_state: dict[int, dict[str, Tensor]] = {}
            for key, value in _with_prefix(state, f"optimisers.{i}.").items():
                parameter, name = key.split(".")
                optimizer_state.setdefault(int(parameter), {})[name] = value
            param_groups = optimizer.state_dict()["param_groups"]
            optimizer.load_state_dict({"state": optimizer_state, "param_groups": param_groups})
        rng_state = state.get(f"generator.{self.device.type}")
        if rng_state is not None:
            self.generator.set_state(rng_state)
        self.updates = int(state["updates"])


def require_goals(key: str, env_name: str, space_spec: SpaceSpec) -> None:
    """Refuses the setting `key` unless the environment is goal-conditioned."""
    if not space_spec.has_goals:
        raise CarlaRLError(
            f"{key} needs an observation with `achieved_goal` and `desired_goal`, as in Park; "
            f"{env_name} gives {space_spec}. Leave it out."
        )


@torch.no_grad()
def polyak_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """θ′ ← (1 − τ)θ′ + τθ."""
    for target_parameter, parameter in zip(target.parameters(), source.parameters(), strict=True):
        target_parameter.lerp_(parameter, tau)


def _with_prefix(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
