"""The slice of a resolved config that each kind of worker is given. They are pickled to the worker's process."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from carla_rl.agents.algorithms import algorithm_class

if TYPE_CHECKING:
    from carla_rl.agents.algorithms.base import Algorithm
    from carla_rl.agents.config import AgentConfig, BetaConfig, ExplorationConfig, KickstartConfig
    from carla_rl.agents.policy.spec import PolicySpec
    from carla_rl.runs.env_spec import EnvSpec
    from carla_rl.sim.carla.address import ServerAddress, Timeouts
    from carla_rl.training.config.schema import EvalConfig, FaultConfig


@dataclasses.dataclass(frozen=True)
class TeacherConfig:
    source: str  # as --teacher takes it
    trust_code: bool
    teaching: BetaConfig | KickstartConfig
    policy_file: bytes | None = None  # if it is a policy of ours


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
    teacher: TeacherConfig | None = None
    devices: tuple[str, ...] = ("cpu",)  # that it may run the policy on


@dataclasses.dataclass(frozen=True)
class _WithAlgorithm:
    """A user's classes cannot be pickled by name, so each process makes them anew from the policy spec's code."""

    algorithm: type[Algorithm[Any]]
    agent: AgentConfig
    policy_spec: PolicySpec

    def __getstate__(self) -> dict[str, Any]:
        values = {**self.agent.model_dump(mode="json"), "network": self.agent.network}
        return {**vars(self), "algorithm": None, "agent": values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        algorithm = algorithm_class(state["policy_spec"].algo)
        vars(self).update(state, algorithm=algorithm, agent=algorithm.CONFIG.model_validate(state["agent"]))


@dataclasses.dataclass(frozen=True)
class LearnerConfig(_WithAlgorithm):
    env_spec: EnvSpec
    seed: int
    init_from: str
    devices: tuple[str, ...]  # one for each learner
    threads: int
    repeatable: bool  # forbids prefetching batches
    uses_servers: bool
    has_teacher: bool = False


@dataclasses.dataclass(frozen=True)
class EvaluatorConfig(_WithAlgorithm):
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
