"""The base of every algorithm: its traits, optimizers, learning-rate schedule and stored state."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from carla_rl.agents.algorithms.hook_checks import HookChecks
from carla_rl.agents.capture.updates import CapturedUpdates
from carla_rl.agents.config import AgentConfig
from carla_rl.agents.cost_limit import cost_limit_of
from carla_rl.agents.distributed import DistributedContext
from carla_rl.agents.networks.actors import MLP, PolicyNetwork
from carla_rl.agents.networks.critics import Critics
from carla_rl.agents.networks.encoders import ImageEncoder
from carla_rl.agents.networks.inputs import CPU
from carla_rl.agents.networks.modes import TrainingMode, seeded
from carla_rl.agents.networks.precision import has_bf16
from carla_rl.agents.networks.set_encoder import SetEncoder
from carla_rl.agents.optimizer import Adam
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.agents.policy.warm_start import copy_policy
from carla_rl.agents.replay.buffer import ReplayBuffer
from carla_rl.agents.replay.her import GoalRewardFn
from carla_rl.agents.replay.loader import Loader
from carla_rl.agents.spaces import DESIRED, SpaceSpec
from carla_rl.errors import CarlaRLError
from carla_rl.user_code import UserCodeError, is_reference, reported

SINGLE_LEARNER = DistributedContext()
MIN_BF16_BATCH = 512  # in a smaller one, the hidden layers lose more by converting than they gain
POSE_SIZE = 4  # x, y, cos, sin
RUN_METRICS = (
    "step",
    "updates",
    "seconds",
    "steps_per_second",
    "updates_per_second",
    "replay_size",
    "return",
    "success_rate",
    "cost",
)
"""The training metrics that come from elsewhere. An update cannot log these names."""

BatchType = TypeVar("BatchType")
"""The kind of batch that an algorithm learns from."""

GoalRewardFactory = Callable[[], GoalRewardFn]
"""Returns the environment's `compute_reward`, or raises if it has none."""


class UpdateInfo(NamedTuple):
    """What an update reports. It stays on the device, so that nothing waits for it."""

    scalars: dict[str, Tensor]  # a subclass of the user's may add floats, and tensors of any shape
    errors: Tensor  # (batch,): absolute TD errors


class Algorithm(nn.Module, abc.ABC, Generic[BatchType]):
    """Networks and their update. The class attributes are its traits: all that training needs to know of its kind."""

    CONFIG: ClassVar[type[AgentConfig]] = AgentConfig
    Config: ClassVar[Any] = AgentConfig  # always the same as CONFIG, so that a subclass can nest its config class
    ON_POLICY: ClassVar[bool] = False  # learns in rounds, each from one rollout; its config gives `rollout_steps`
    OFFLINE: ClassVar[bool] = False  # learns from data sets alone: its run has no actors, and a step is an update
    TAKES_TEACHER: ClassVar[bool] = False  # actors can store a teacher's actions; its config gives `teaching`
    NEEDS_TEACHER: ClassVar[bool] = False  # it learns from nothing else
    USES_REWARDS: ClassVar[bool] = True  # if not, it has no critic, and takes a data set's actions before their noise
    DETERMINISTIC: ClassVar[bool] = False  # the actor outputs an action, and explores with added noise
    DISCRETE_ACTIONS: ClassVar[bool] = False  # takes a Discrete action space as well as a Box
    SEPARATE_ACTORS: ClassVar[bool] = False  # supports agent.network.separate
    BUDGET_MULTIPLIER: ClassVar[int] = 1  # scales the default step budget and evaluation interval
    # Settings for a new run that is not serial. A stored run that lacks these keys does not get them.
    PARALLEL_DEFAULTS: ClassVar[dict[str, Any]] = {}
    # The default critic warm-up with --init-from: untrained critics would ruin the policy.
    FINE_TUNING_WARMUP_UPDATES: ClassVar[int] = 500
    SUCCESSOR_RAMP_UPDATES: ClassVar[int] = 0  # the default `actor_ramp_updates` of a run that starts from its policy

    policy: PolicyNetwork
    has_teacher = False  # its learner sets it

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "Config" in vars(cls):
            cls.CONFIG = cls.Config
        cls.Config = cls.CONFIG

    def __init__(
        self,
        policy_spec: PolicySpec,
        settings: AgentConfig,
        seed: int,
        device: torch.device = CPU,
        distributed: DistributedContext = SINGLE_LEARNER,
        *,
        learns: bool = True,
        last_action_inputs: Sequence[int] = (),
    ) -> None:
        """Unless it `learns`, it has no optimizers.

        `last_action_inputs` are the positions, among the policy's numbers, of those that give earlier actions away.
        The last action itself comes first.
        """
        super().__init__()
        self.policy_spec = policy_spec
        self.settings = settings
        self.seed = seed
        self.device = device
        self.distributed = distributed
        self.last_action_inputs = last_action_inputs
        self.generator = torch.Generator(device).manual_seed(seed + 1)
        self.updates = 0
        self._optimizers: list[Adam] = []
        self._logged: dict[str, Any] = {}
        self._added_losses: dict[torch.optim.Optimizer, Tensor] = {}
        self._captured: CapturedUpdates[UpdateInfo] | None = None
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.build()
        self.to(device)
        self._training_mode = TrainingMode(self, self.policy.encoder) if policy_spec.code else None
        self._hook_checks = HookChecks(self) if policy_spec.code else None
        if learns:
            self.make_optimizers()
            if self._hook_checks and "encoder" in policy_spec.code:
                self._hook_checks.watch_encoder(self.policy.encoder)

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
        """The source of this learner's batches. `prefetch` allows it to work ahead, which cannot be repeated."""

    @abc.abstractmethod
    def update(self, batch: BatchType) -> UpdateInfo:
        """One gradient update."""

    @abc.abstractmethod
    def estimate(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor | None]:
        """The Q that the actor maximises, and its σ if the critics predict one. Each is (batch,)."""

    @property
    def action_dim(self) -> int:
        return self.policy_spec.space_spec.actions

    @property
    def alpha(self) -> Tensor:
        """The weight of entropy in the return that Q estimates."""
        return torch.zeros((), device=self.device)

    @property
    def critic_is_warming_up(self) -> bool:
        """Whether the actor and the encoder are still frozen."""
        return self.updates < self.settings.critic_warmup_updates

    @property
    def _phase(self) -> Hashable | None:
        """Equal for updates that run the same operators with the same constants. None if this one has no equal."""
        return self.critic_is_warming_up

    def start_from(self, policy: PolicyNetwork) -> None:
        """Takes the weights of a trained policy."""
        copy_policy(policy, self.policy)

    def accelerate(self) -> None:
        """Applies the `precision`, `compile` and `capture` settings.

        No output layer uses bf16: a Q of 20 would move in steps of 0.125.
        """
        # Runs of 0.1.0 do not overlap their rollouts, and so keep their precision.
        is_large = self.settings.overlaps_rollouts and self.settings.batch_size >= MIN_BF16_BATCH
        use_bf16 = self.settings.precision == "bf16"
        if self.settings.precision == "auto":
            use_bf16 = has_bf16(self.device) and (is_large or self.device != CPU)
        compilable: list[nn.Module] = []
        for module in self.modules():
            if isinstance(module, (MLP, Critics, SetEncoder)):
                module.bf16 = use_bf16 and is_large
            if isinstance(module, ImageEncoder):
                module.bf16 = use_bf16
                compilable += [module.convolutions, module.features]  # the first layer may be a kernel of ours
            elif isinstance(module, Critics):
                compilable.append(module)
        if self.settings.compile:
            for module in compilable:
                module.compile()
        wants_capture = self.settings.capture == "on" or (self.settings.capture == "auto" and self.device == CPU)
        if wants_capture and not capture_obstacle(self.settings, self.policy_spec.algo, self.distributed.size):
            self._captured = CapturedUpdates(self._run_update, self.generator)
            for optimizer in self._optimizers:
                optimizer.keep_rates_in_tensors()

    def learn(self, batch: BatchType, progress: float) -> UpdateInfo:
        """One update, with learning rates annealed for a run that is `progress` (0 to 1) of the way through."""
        fraction = self._learning_rate_fraction(progress)
        for optimizer in self._optimizers:
            optimizer.anneal(fraction)
        self._added_losses.clear()
        if self._training_mode is not None:
            info = self._update_with_user_code(batch)
        elif self._captured is None or self._phase is None:
            info = self._run_update(batch)
        else:
            scalars, errors = self._captured.run(batch, self._phase)
            info = UpdateInfo(scalars, errors.clone())  # the loader's thread may read them after the next update
        self.updates += 1
        return info

    def _learning_rate_fraction(self, progress: float) -> float:
        final = self.settings.final_lr_fraction
        return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2

    def log(self, name: str, value: float | Tensor) -> None:
        """Adds a training metric, from any method that an update calls. Of a tensor, the mean is logged."""
        self._logged[name] = value

    def first_nan(self) -> str | None:
        """The override or the encoder of the user's that first returned NaN or infinity, if one has."""
        return self._hook_checks.first_nan() if self._hook_checks else None

    def _run_update(self, batch: BatchType) -> UpdateInfo:
        """`update`, and whatever must be done however a subclass has replaced that."""
        return self.update(batch)

    def _update_with_user_code(self, batch: BatchType) -> UpdateInfo:
        assert self._training_mode is not None
        with (
            seeded(self.device, [self.seed, self.updates, self.distributed.rank]),
            self._training_mode.active(with_encoder=not self.critic_is_warming_up),
            reported(f"an update of {self.policy_spec.algo}"),
        ):
            info = self._checked_info(self._run_update(batch))
        if self.distributed.size > 1:  # each learner's batch norm has seen only its share of the batch
            buffers = [buffer for buffer in self.buffers() if buffer.is_floating_point()]
            if buffers:
                self.distributed.average(buffers)
        return info

    def _checked_info(self, returned: Any) -> UpdateInfo:
        """What a user's `update` returned and logged, with each value as a tensor of one number."""
        source = f"`update` of {self.policy_spec.algo}"
        if isinstance(returned, Mapping):
            if self.settings.prioritizes:
                raise UserCodeError(f"prioritized replay needs TD errors from {source}. Return an UpdateInfo.")
            returned = UpdateInfo(dict(returned), torch.zeros(0))
        if not isinstance(returned, UpdateInfo):
            raise UserCodeError(
                f"{source} returned {type(returned).__name__}. Return what `super().update(batch)` returns, or a "
                "dict of values to log."
            )
        scalars = {}
        for name, value in {**returned.scalars, **self._logged}.items():
            if name in RUN_METRICS or not isinstance(name, str):
                raise UserCodeError(f"{source} logs {name!r}, a name that the run uses itself. Choose another.")
            try:
                scalars[name] = torch.as_tensor(value).detach().float().mean()
            except (TypeError, ValueError, RuntimeError):
                raise UserCodeError(
                    f"{source} logs a {type(value).__name__} as '{name}'. Log a number or a tensor."
                ) from None
        self._logged.clear()
        return UpdateInfo(scalars, returned.errors.detach())

    def randn(self, count: int, *shape: int) -> Tensor:
        """Standard normal noise for `count` transitions.

        Each learner draws it for the whole batch and takes its slice, so any number of learners make the same update.
        """
        noise = torch.randn((self.distributed.size * count, *shape), generator=self.generator, device=self.device)
        first = self.distributed.rank * count
        return noise[first : first + count]

    def add_loss(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        """That optimizer's next step in this update descends this loss as well as its own."""
        self._added_losses[optimizer] = loss + self._added_losses.get(optimizer, 0)

    def optimizer_step(self, optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float | None = None) -> None:
        """One step on `loss`, averaged over the learners. Only the optimizer's own gradients are computed."""
        parameters = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
        if optimizer in self._added_losses:
            loss = loss + self._added_losses.pop(optimizer)
        optimizer.zero_grad()
        loss.backward(inputs=parameters)
        self.distributed.average([parameter.grad for parameter in parameters if parameter.grad is not None])
        if max_norm is not None:
            nn.utils.clip_grad_norm_(parameters, max_norm)
        optimizer.step()

    def adam(self, parameters: Iterable[Tensor], learning_rate: float) -> torch.optim.Optimizer:
        """An optimizer that is annealed and stored with the algorithm. It leaves out frozen parameters."""
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        optimizer = Adam(trainable, learning_rate)
        self._optimizers.append(optimizer)
        return optimizer

    def snapshot(self) -> dict[str, Tensor]:
        """Everything needed to resume exactly, on the CPU."""
        state = {f"networks.{name}": value for name, value in self.state_dict().items()}
        for i, optimizer in enumerate(self._optimizers):
            state |= {f"optimisers.{i}.{name}": value for name, value in optimizer.snapshot().items()}
        state[f"generator.{self.device.type}"] = self.generator.get_state()
        state["updates"] = torch.tensor(self.updates)
        return {name: value.detach().cpu().contiguous() for name, value in state.items()}

    def restore(self, arrays: Mapping[str, Tensor | np.ndarray]) -> None:
        """Loads a snapshot made on any device."""
        state = {name: torch.tensor(np.asarray(array)) for name, array in arrays.items()}
        try:
            self.load_state_dict(_with_prefix(state, "networks."))
        except RuntimeError as error:
            if not self.policy_spec.code:
                raise
            raise UserCodeError(
                f"the checkpoint does not fit the networks that your code builds now. {error}\n"
                "Resume with the run's own copy of the code, or start a new run."
            ) from None
        for i, optimizer in enumerate(self._optimizers):
            optimizer.restore(_with_prefix(state, f"optimisers.{i}."))
        rng_state = state.get(f"generator.{self.device.type}")
        if rng_state is not None:
            self.generator.set_state(rng_state)
        self.updates = int(state["updates"])


def capture_obstacle(settings: AgentConfig, algo: str, learners: int) -> str | None:
    """What keeps updates from being captured, if anything. Each of these runs Python that a graph would skip."""
    obstacles = {
        "an algorithm or an encoder of your own": is_reference(algo) or settings.network.encoder,
        "agent.cost_limit": cost_limit_of(settings) is not None,
        "agent.compile": settings.compile,
        "several learners": learners > 1,
    }
    return next((name for name, applies in obstacles.items() if applies), None)


def require_goals(key: str, env_name: str, space_spec: SpaceSpec) -> None:
    """Refuses the setting `key` unless the environment is goal-conditioned."""
    if not space_spec.has_goals:
        raise CarlaRLError(
            f"{key} needs an observation with `achieved_goal` and `desired_goal`, as in Park; "
            f"{env_name} gives {space_spec}. Leave it out."
        )


@torch.no_grad()
def polyak_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """θ′ ← (1 − τ)θ′ + τθ. Buffers, such as batch norm's running statistics, are copied."""
    parameters: list[Tensor] = list(source.parameters())
    if parameters:
        torch._foreach_lerp_(list(target.parameters()), parameters, tau)
    for target_buffer, buffer in zip(target.buffers(), source.buffers(), strict=True):
        target_buffer.copy_(buffer)


def _with_prefix(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
