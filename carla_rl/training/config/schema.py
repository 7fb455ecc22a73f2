"""Every setting of a run. Those left as None are filled in by resolve.py to suit the machine and the simulator."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import pydantic

from carla_rl.agents.algorithms import ALGORITHMS, DEFAULT_ALGORITHM, algorithm_class
from carla_rl.agents.config import AgentConfig, checked_reference, validate_agent_config
from carla_rl.env.config.external_env import ExternalEnvConfig
from carla_rl.env.config.task import TaskConfig
from carla_rl.settings import Settings, registered_name, setting
from carla_rl.sim.carla.address import Timeouts
from carla_rl.user_code import is_reference

if TYPE_CHECKING:
    from carla_rl.agents.algorithms.base import Algorithm

OFF_POLICY_KEYS = ("warmup", "steps_per_update", "max_updates_per_step", "replay_size")
"""The keys of `collect` that an on-policy algorithm has no use for."""


def unused_keys(algorithm: type[Algorithm[Any]]) -> list[str]:
    """The dotted keys, outside of `agent`, that the algorithm has no use for."""
    keys = [] if algorithm.TAKES_TEACHER else ["teacher"]
    if algorithm.ON_POLICY:
        keys += ["dataset", *(f"collect.{key}" for key in OFF_POLICY_KEYS)]
    if algorithm.OFFLINE:
        keys += ["actors", "ray", *(f"collect.{key}" for key in CollectConfig.model_fields)]
    return keys


def algorithms_that(has_trait: Callable[[Any], bool]) -> str:
    """Such as: --algo bc or --algo iql."""
    return " or ".join(f"--algo {name}" for name in ALGORITHMS if has_trait(algorithm_class(name)))


class CollectConfig(Settings):
    num_envs: int = setting(32, "Worlds or environments, divided among the actors; a server has one", ge=1, le=65_536)
    warmup: int | None = setting(None, "Steps of random actions, or a teacher's, before learning starts", ge=1)
    steps_per_update: float | None = setting(None, "Steps for each update; the faster side waits", ge=0.01, le=10_000)
    max_updates_per_step: float | None = setting(
        None, "The update-to-data ratio that an idle learner goes up to", ge=0, le=100
    )
    replay_size: int | None = setting(None, "Transitions that the replay buffer holds", ge=1000)
    device: Literal["auto", "cpu", "cuda"] = setting(
        "cpu", "Where actors run the policy; auto, as in new on-policy runs, times a GPU beside a CPU"
    )


class EvalConfig(Settings):
    every: int | None = setting(None, "Steps between evaluations", ge=1)
    episodes: int | None = setting(None, "Validation episodes in each evaluation", ge=1, le=100_000)
    videos: int = setting(1, "Videos from each evaluation", ge=0, le=1000)
    video_every: int = setting(0, "Steps between the evaluations that have videos; 0 for all", ge=0)
    final_videos: int = setting(3, "Videos of the best policy at the end", ge=0, le=1000)
    bias_episodes: int = setting(2, "Minimum episodes for measuring value bias; 0 for none", ge=0, le=100_000)
    stop_at_return: float | None = setting(None, "Stop once the best policy's validation return reaches this")
    stop_at_success: float | None = setting(None, "The same for its success rate; with both set, both", gt=0, le=1)


class CheckpointConfig(Settings):
    seconds: float = setting(30.0, "Time between checkpoints, s", gt=0)
    keep: int = setting(3, "Checkpoints to keep", ge=2, le=10_000)
    replay: bool = setting(True, "Whether checkpoints hold the replay buffer")
    snapshot_every: int = setting(0, "Steps between numbered copies of the policy; 0 for none", ge=0)


class FaultConfig(Settings):
    heartbeat_timeout: float = setting(60.0, "A worker that sends no heartbeat for this long is restarted, s", ge=1)
    retries: int = setting(5, "How often one worker may fail in a row, with no progress in between", ge=0)
    wait: float = setting(300.0, "How long a lost server may take to come back, s", gt=0)
    recycle_steps: int = setting(0, "Restart a server of ours after this many steps; 0 for never", ge=0)
    recycle_megabytes: int = setting(0, "Restart a server of ours that uses more memory; 0 for never", ge=0)


class Config(Settings):
    """What config.toml holds. `agent` is an instance of the chosen algorithm's own config class."""

    KEY = ""
    FILE_FORMAT = 2

    name: str = setting("", "The run's label in reviews, comparisons and loggers")
    algo: str = setting(
        DEFAULT_ALGORITHM, "The learning algorithm: one of ours, or yours as FILE.py:NAME or module:NAME"
    )
    seed: int = setting(0, "Seeds the networks, exploration and training episodes", ge=0, le=2**63 - 1)
    steps: int | None = setting(None, "Stop after this many environment steps in all; offline, updates", ge=100)
    minutes: float | None = setting(None, "Stop after this long in all; alone, it lifts the step budget", gt=0)
    sim: Literal["auto", "builtin", "carla"] = setting("auto", "The simulator; auto prefers servers that we started")
    servers: tuple[str, ...] = setting((), "Servers, each as HOST:PORT")
    actors: int | None = setting(None, "Actor processes", ge=1, le=1024)
    learners: int = setting(1, "Learner processes, one for each GPU; they share each batch", ge=1, le=64)
    ray: str = setting("", "The address of a Ray cluster to run the actors on")
    device: str = setting("auto", "The learner's device: auto, cpu, cuda or cuda:N")
    gpus: tuple[int, ...] = setting((), "The GPUs that learners may choose from; by default all")
    serial: bool = setting(False, "Run everything in one process, repeatably")
    init_from: str = setting("", "The policy whose weights the run starts from")
    dataset: tuple[str, ...] = setting((), "Data sets to learn from offline, or to seed the replay buffer with")
    teacher: str = setting("", "The policy that dagger or ppo imitates, or expert")
    logger: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = setting(
        (), "Where else to log: wandb or mlflow. TensorBoard is always written"
    )
    task: TaskConfig | None = None
    env: ExternalEnvConfig | None = None
    agent: AgentConfig = pydantic.Field(default_factory=dict, validate_default=True)
    collect: CollectConfig = CollectConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    timeouts: Timeouts = Timeouts()
    faults: FaultConfig = FaultConfig()

    @property
    def algorithm(self) -> type[Algorithm[Any]]:
        return algorithm_class(self.algo)

    def as_dict(self) -> dict[str, Any]:
        """References stay as they are, with their code."""
        values = super().as_dict()
        values["algo"] = self.algo
        values["agent"]["network"]["encoder"] = self.agent.network.encoder
        return values

    @pydantic.field_validator("algo", mode="plain")
    @classmethod
    def _registered_algorithm(cls, value: Any) -> str:
        return checked_reference(value) if is_reference(value) else registered_name(value, ALGORITHMS)

    @pydantic.field_validator("name")
    @classmethod
    def _one_line(cls, name: str) -> str:
        if not name.isprintable():
            raise ValueError(f"{name!r} has a character that cannot be shown. Give one line of text.")
        return name.strip()

    @pydantic.field_validator("agent", mode="before")
    @classmethod
    def _config_of_the_algorithm(cls, values: Any, info: pydantic.ValidationInfo) -> Any:
        if not isinstance(values, Mapping):
            return values
        if "algo" not in info.data:  # its name was refused
            return validate_agent_config(DEFAULT_ALGORITHM, values, partial=True)
        return validate_agent_config(info.data["algo"], values, partial=bool(info.context))

    @pydantic.model_validator(mode="after")
    def _check_combinations(self, info: pydantic.ValidationInfo) -> Config:
        if info.context:  # more layers will follow
            return self
        if self.agent.network.separate and not self.algorithm.SEPARATE_ACTORS:
            capable = ", ".join(name for name in ALGORITHMS if algorithm_class(name).SEPARATE_ACTORS)
            raise ValueError(
                f"agent.network.separate is for {capable}; {self.algo} has one policy for all. Leave it out."
            )
        if self.agent.network.encoder_kwargs and not self.agent.network.encoder:
            raise ValueError("agent.network.encoder_kwargs are for your own encoder. Set agent.network.encoder too.")
        if self.algorithm.ON_POLICY:
            self._check_rollout()
        self._check_sources()
        if self.env and (self.task or self.servers or self.sim == "carla"):
            raise ValueError("--env goes with no task, town, --obs or server. Leave those out.")
        if self.agent.batch_size % self.learners:
            raise ValueError(f"agent.batch_size ({self.agent.batch_size}) must be a multiple of --learners.")
        if self.agent.capture == "on":
            self._check_capture()
        if self.serial and (self.learners > 1 or self.ray):
            raise ValueError("--serial is one process, so it cannot go with --learners or --ray.")
        if self.ray and (self.faults.recycle_steps or self.faults.recycle_megabytes):
            raise ValueError("servers on a cluster cannot be recycled. Leave out the faults.recycle_* settings.")
        return self

    def _check_capture(self) -> None:
        from carla_rl.agents.algorithms.base import capture_obstacle

        obstacle = capture_obstacle(self.agent, self.algo, self.learners)
        if obstacle:
            raise ValueError(f'agent.capture = "on" cannot go with {obstacle}. Leave out one of the two.')

    def _check_sources(self) -> None:
        """Of what the run learns from: its actors, data sets and teacher."""
        algorithm = self.algorithm
        if self.teacher and not algorithm.TAKES_TEACHER:
            taught = algorithms_that(lambda each: each.TAKES_TEACHER)
            raise ValueError(f"{self.algo} has no use for --teacher. Give {taught}, or leave it out.")
        if algorithm.NEEDS_TEACHER and not self.teacher:
            raise ValueError(f"{self.algo} needs a teacher. Give --teacher expert, or --teacher POLICY.")
        if self.dataset and algorithm.ON_POLICY:
            raise ValueError(
                f"{self.algo} learns only from its own rollouts, so it has no use for --dataset. Train --algo bc on "
                "the data set, and go on from that run with --init-from."
            )
        if len(set(self.dataset)) < len(self.dataset):
            raise ValueError("--dataset names a data set twice. Give each once.")
        if algorithm.OFFLINE:
            self._check_offline()

    def _check_offline(self) -> None:
        if not self.dataset:
            raise ValueError(f"{self.algo} learns from a data set. Give --dataset DIR, as `carla-rl collect` makes it.")
        given = [f"collect.{key}" for key in self.collect.model_dump(exclude_defaults=True)]
        given += [f"--{key}" for key in ("actors", "ray") if getattr(self, key)]
        if given:
            raise ValueError(
                f"{given[0]} has no effect on {self.algo}, which is offline and has no actors. Leave it out."
            )

    def _check_rollout(self) -> None:
        agent = self.agent
        for key in OFF_POLICY_KEYS:
            if getattr(self.collect, key) is not None:
                raise ValueError(f"collect.{key} has no effect on {self.algo}, which is paced by {agent.ROLLOUT_KEY}.")
        exceeds_budget = self.steps is not None and agent.rollout_steps > self.steps
        if agent.rollout_steps < agent.batch_size or exceeds_budget:
            raise ValueError(
                f"{agent.ROLLOUT_KEY} ({agent.rollout_steps:,}) must be at least agent.batch_size "
                f"({agent.batch_size:,}), and at most --steps. Change one of them."
            )
