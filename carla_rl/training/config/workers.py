"""The slice of a resolved config that each kind of worker is given. They are pickled to the worker's process."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from carla_rl.agents.algorithms.base import Algorithm
    from carla_rl.agents.config import AgentConfig, ExplorationConfig
    from carla_rl.agents.policy.spec import PolicySpec
    from carla_rl.runs.env_spec import EnvSpec
    from carla_rl.sim.carla.address import ServerAddress, Timeouts
    from carla_rl.training.config.schema import EvalConfig, FaultConfig


@dataclasses.dataclass(frozen=True)
class ActorConfig:
    """It holds nothing from an algorithm's file, so a Ray proxy unpickles it without loading torch."""

    index: int
    env_spec: EnvSpec
    server: ServerAddress | None
    num_envs: int  # each agent of a shared world counts as one
    policy_spec: PolicySpec
    exploration: ExplorationConfig
    random_warmup: bool  # False if the run starts from a trained policy
    seed: int


@dataclasses.dataclass(frozen=True)
class LearnerConfig:
    algorithm: type[Algorithm[Any]]
    agent: AgentConfig
    policy_spec: PolicySpec
    env_spec: EnvSpec
    seed: int
    init_from: str
    devices: tuple[str, ...]  # one for each learner
    threads: int
    repeatable: bool  # forbids prefetching batches
    uses_servers: bool


@dataclasses.dataclass(frozen=True)
class EvaluatorConfig:
    algorithm: type[Algorithm[Any]]
    agent: AgentConfig
    policy_spec: PolicySpec
    env_spec: EnvSpec
    server: ServerAddress | None
    seed: int
    eval: EvalConfig


@dataclasses.dataclass(frozen=True)
class RayConfig:
    """What an actor on a cluster and its proxy need besides the ActorConfig."""

    address: str
    num_actors: int
    timeouts: Timeouts
    faults: FaultConfig


@dataclasses.dataclass(frozen=True)
class HeartbeatConfig:
    """What a worker's heartbeat timeout is made of, in seconds."""

    timeout: float  # always allowed
    tick: float  # added for one tick of a server; 0 without servers
    connect: float  # added while a server starts and loads its town
