"""Resolves a config for this machine, or refuses it before anything starts."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from carla_rl.agents.cost_limit import cost_limit_of
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.agents.replay.buffer import MIN_ROWS, expected_bytes
from carla_rl.agents.spaces import SpaceSpec
from carla_rl.errors import START_SERVERS, CarlaRLError
from carla_rl.fleet.selection import check_renders, choose_servers
from carla_rl.runs.datasets.reader import Dataset
from carla_rl.runs.env_spec import EnvSpec, env_spec_from
from carla_rl.settings import merge
from carla_rl.sim.carla.address import ServerAddress
from carla_rl.training.config.code_check import check_user_code
from carla_rl.training.config.schema import Config, algorithms_that
from carla_rl.training.config.workers import (
    ActorConfig,
    EvaluatorConfig,
    HeartbeatConfig,
    LearnerConfig,
    RayConfig,
    TeacherConfig,
)
from carla_rl.training.data.datasets import bytes_in_memory, load_datasets, open_datasets, unpacked_bytes
from carla_rl.training.data.teacher import check_teacher
from carla_rl.training.loggers import check_installed
from carla_rl.training.rate_limiter import (
    Budget,
    OfflineRateLimiter,
    OffPolicyRateLimiter,
    OnPolicyRateLimiter,
    OverlappedRateLimiter,
    RateLimiter,
)
from carla_rl.training.ray.nodes import Node, list_nodes
from carla_rl.training.runtime import resources
from carla_rl.training.shared_state import SharedState


class Defaults(NamedTuple):
    """The defaults that depend on where steps come from."""

    steps: int
    warmup: int
    steps_per_update: float
    eval_every: int
    eval_episodes: int


BUILTIN_DEFAULTS = Defaults(steps=120_000, warmup=4000, steps_per_update=24.0, eval_every=10_000, eval_episodes=50)
# Steps on a server are expensive, so there are fewer of them and more updates for each.
SERVER_DEFAULTS = Defaults(steps=40_000, warmup=2000, steps_per_update=8.0, eval_every=8000, eval_episodes=10)
GYM_DEFAULTS = Defaults(steps=30_000, warmup=1000, steps_per_update=2.0, eval_every=5000, eval_episodes=20)
OFFLINE_UPDATES = 4000
OFFLINE_EVAL_EVERY = 1000
ROWS_PER_STEP = 1.25  # a generous bound: the start of each episode takes a row of the replay buffer too
SERVER_MAX_UPDATES_PER_STEP = 1.0  # from benchmarks/ratio.py
DEFAULT_REPLAY_SIZE = 300_000
MIN_REPLAY_SIZE = 1000
MIN_STEPS = 100
MIN_STEPS_PER_WARMUP = 4  # a default warm-up is shortened to this fraction of the run
MAX_REPLAY_MEMORY_FRACTION = 0.8
MAX_LEARNER_THREADS = 4  # small batches gain little from more
MAX_DEFAULT_ACTORS = 4
MIN_WORLDS_FOR_A_GPU = 64  # of one actor
MIN_WORLDS_PER_ACTOR = 32  # by default, on-policy; with fewer, most of a step is spent in Python


@dataclasses.dataclass(frozen=True)
class ResolvedConfig:
    """A config with its defaults filled in and its devices and servers chosen. It hands each part its own slice."""

    config: Config  # only `steps` or `minutes` may still be None, and the algorithm's `unused_keys`
    env_spec: EnvSpec
    space_spec: SpaceSpec
    devices: tuple[str, ...]  # one for each learner
    servers: tuple[ServerAddress, ...]  # one for each actor, then the evaluator's if it has its own; or none
    datasets: tuple[Dataset, ...] = ()
    teacher: TeacherConfig | None = None

    @functools.cached_property
    def policy_spec(self) -> PolicySpec:
        return PolicySpec.of(self.config.algo, self.space_spec, self.config.agent)

    @property
    def num_actors(self) -> int:
        return self.config.actors or 0

    @property
    def envs_per_actor(self) -> int:
        """Each agent of a shared world counts as one."""
        worlds = 1 if self.servers or not self.num_actors else math.ceil(self.config.collect.num_envs / self.num_actors)
        return self.space_spec.agents * worlds

    @property
    def replay_size(self) -> int:
        """Of the actors' steps. Those of data sets come on top."""
        if not self.num_actors:
            return 0
        if self.config.collect.replay_size:
            return self.config.collect.replay_size
        # On-policy: one actor may collect a whole rollout, with a reset after each step and one agent in each world.
        agent = self.config.agent
        rollout = 2 * self.space_spec.agents * agent.rollout_steps
        spare_rows = 2 * (MIN_ROWS + 2 * agent.observation.steps_back[-1])
        rollouts = 2 if agent.overlaps_rollouts else 1
        return rollouts * self.num_actors * (rollout + spare_rows * self.envs_per_actor)

    @property
    def evaluator_takes_turns(self) -> bool:
        """Whether every server has an actor, so that the last actor gives up its own for each evaluation."""
        return len(self.servers) == self.num_actors > 0

    @property
    def replay_bytes(self) -> int:
        """The memory that the actors' steps will take. The buffer takes it only as it fills."""
        return min(self.replay_size, self.config.steps or self.replay_size) * expected_bytes(self.space_spec)

    @property
    def dataset_bytes(self) -> int:
        """The memory that the data sets will take."""
        return bytes_in_memory(unpacked_bytes(self.datasets, self.space_spec), self.replay_bytes)

    def make_shared_state(self, say: Callable[[str], None] = lambda message: None) -> SharedState:
        """It reads the data sets."""
        dataset = None
        if self.datasets:
            use_labels = not self.config.algorithm.USES_REWARDS
            dataset = load_datasets(self.datasets, self.space_spec, use_labels, self.replay_bytes, say)
        return SharedState(self.space_spec, self.replay_size, self.num_actors, self.envs_per_actor, dataset)

    def make_rate_limiter(self, shared: SharedState) -> RateLimiter:
        config = self.config
        budget = Budget(config.steps, config.minutes)
        if config.algorithm.OFFLINE:
            return OfflineRateLimiter(shared, budget)
        if config.algorithm.ON_POLICY:
            limiter_class = OverlappedRateLimiter if config.agent.overlaps_rollouts else OnPolicyRateLimiter
            return limiter_class(shared, budget, config.agent.rollout_steps)
        return OffPolicyRateLimiter(
            shared,
            budget,
            warmup=config.collect.warmup or 0,
            steps_per_update=config.collect.steps_per_update or 1,
            max_updates_per_step=config.collect.max_updates_per_step or 0,
            batch_size=config.agent.batch_size,
            wait_for_policy=bool(config.init_from),
        )

    def actor_config(self, index: int) -> ActorConfig:
        return ActorConfig(
            index=index,
            env_spec=self.env_spec,
            server=self.servers[index] if self.servers else None,
            num_envs=self.envs_per_actor,
            policy_spec=self.policy_spec,
            exploration=self.config.agent.action_noise,
            random_warmup=not self.config.init_from,
            seed=self.config.seed,
            teacher=self.teacher,
            devices=self._actor_devices(index),
        )

    def learner_config(self) -> LearnerConfig:
        return LearnerConfig(
            algorithm=self.config.algorithm,
            agent=self.config.agent,
            policy_spec=self.policy_spec,
            env_spec=self.env_spec,
            seed=self.config.seed,
            init_from=self.config.init_from,
            devices=self.devices,
            threads=self._learner_threads(),
            repeatable=self.config.serial,
            uses_servers=bool(self.servers),
            has_teacher=self.teacher is not None,
        )

    def evaluator_config(self) -> EvaluatorConfig:
        return EvaluatorConfig(
            algorithm=self.config.algorithm,
            agent=self.config.agent,
            policy_spec=self.policy_spec,
            env_spec=self.env_spec,
            server=self.servers[-1] if self.servers else None,
            seed=self.config.seed,
            eval=self.config.eval,
        )

    def ray_config(self) -> RayConfig | None:
        if not self.config.ray:
            return None
        return RayConfig(self.config.ray, self.num_actors, self.config.timeouts, self.config.faults)

    def heartbeat_config(self) -> HeartbeatConfig:
        timeouts = self.config.timeouts
        return HeartbeatConfig(
            timeout=self.config.faults.heartbeat_timeout,
            tick=timeouts.tick if self.servers else 0.0,
            connect=timeouts.start + timeouts.load,
        )

    def _actor_devices(self, index: int) -> tuple[str, ...]:
        """Actors share the learners' GPUs. Each that tries one takes about 0.5 GB of its memory."""
        config = self.config
        gpu = self.devices[index % len(self.devices)]
        if config.collect.device == "cuda":
            return (gpu,)
        may_pay = gpu != "cpu" and self.envs_per_actor >= MIN_WORLDS_FOR_A_GPU and not (config.serial or config.ray)
        return ("cpu", gpu) if config.collect.device == "auto" and may_pay else ("cpu",)

    def _learner_threads(self) -> int:
        """One thread makes a serial run the same on any number of cores."""
        if self.config.serial or self.devices[0] != "cpu":
            return 1
        local_actors = 0 if self.config.ray else self.num_actors
        free_cores = resources.cores() - 1 - local_actors
        return min(max(free_cores // len(self.devices), 1), MAX_LEARNER_THREADS)


def resolve(config: Config, warn: Callable[[str], None], trust_code: bool = False) -> ResolvedConfig:
    """`trust_code` allows a teacher's stored code to run."""
    check_installed(config.logger)
    env_spec = env_spec_from(config.as_dict())
    space_spec = env_spec.space_spec()
    nodes = list_nodes(config.ray) if config.ray else []
    servers = [] if config.env else _available_servers(config, nodes)
    actors = 0
    if not config.algorithm.OFFLINE:
        actors = config.actors or _default_actors(config, env_spec.num_towns, len(servers), nodes)
        _check_actors(actors, env_spec.num_towns, len(servers), nodes)
    spare_servers = servers[actors:]
    servers = servers[:actors] + spare_servers[-1:]
    for server in servers:
        if config.task and config.task.cameras(evaluating=server is servers[-1]):
            check_renders(server)
    _check_algorithm_fits(config, env_spec, space_spec)
    config.algorithm.check_env(config.agent, env_spec.name, space_spec, env_spec.goal_reward_fn)
    datasets = open_datasets(config, env_spec, warn)
    teacher = None
    if config.teacher:
        teacher = check_teacher(TeacherConfig(config.teacher, trust_code, config.agent.teaching), env_spec, warn)

    values = merge({"actors": actors or None}, _default_values(config, space_spec, bool(servers)), config.as_dict())
    if not config.env:
        values["sim"] = "carla" if servers else "builtin"
        values["servers"] = [str(server) for server in servers]
    config = Config.parse(values)
    devices = resources.choose_devices(config.device.lower(), config.gpus, config.learners, warn)
    if config.collect.device == "cuda" and (devices[0] == "cpu" or config.ray):
        raise CarlaRLError('collect.device = "cuda" needs local actors, and a learner on a GPU. Leave it out.')
    resolved = ResolvedConfig(config, env_spec, space_spec, devices, tuple(servers), datasets, teacher)
    if actors:
        _check_sizes(resolved)
    if config.algorithm.NEEDS_TEACHER and config.steps and config.steps > resolved.replay_size:
        warn(
            f"WARNING: the replay buffer holds {resolved.replay_size:,} of the {config.steps:,} steps, so the student "
            "will lose the teacher's oldest labels. To keep them all, raise collect.replay_size."
        )
    check_user_code(resolved.policy_spec, config.agent)
    return resolved


def default_replay_size(bytes_per_transition: int, wanted: int = DEFAULT_REPLAY_SIZE) -> int:
    """At most a quarter of the memory."""
    affordable = resources.memory() // 4 // bytes_per_transition
    return max(min(wanted, affordable), MIN_REPLAY_SIZE)


def _default_values(config: Config, space_spec: SpaceSpec, uses_servers: bool) -> dict[str, Any]:
    """The budget, the evaluation schedule and the off-policy rates, as a layer to go under the config."""
    if config.env:
        defaults = GYM_DEFAULTS
    elif uses_servers:
        defaults = SERVER_DEFAULTS
    else:
        defaults = BUILTIN_DEFAULTS
    if config.algorithm.OFFLINE:
        defaults = defaults._replace(steps=OFFLINE_UPDATES, eval_every=OFFLINE_EVAL_EVERY)
    task_multiplier = config.task.budget_multiplier if config.task else 1
    multiplier = task_multiplier * config.algorithm.BUDGET_MULTIPLIER
    steps = config.steps
    if steps is None and config.minutes is None:
        steps = max(round(defaults.steps * multiplier), MIN_STEPS)
    values: dict[str, Any] = {
        "steps": steps,
        "eval": {"every": math.ceil(defaults.eval_every * multiplier), "episodes": defaults.eval_episodes},
    }
    if not (config.algorithm.ON_POLICY or config.algorithm.OFFLINE):
        replay_size = DEFAULT_REPLAY_SIZE
        if config.teacher and steps:  # a label never goes stale
            replay_size = max(replay_size, round(ROWS_PER_STEP * steps))
        values["collect"] = {
            "warmup": defaults.warmup if steps is None else min(defaults.warmup, steps // MIN_STEPS_PER_WARMUP),
            "steps_per_update": defaults.steps_per_update,
            "max_updates_per_step": SERVER_MAX_UPDATES_PER_STEP if uses_servers and not config.serial else 0.0,
            "replay_size": default_replay_size(expected_bytes(space_spec), replay_size),
        }
    return values


def _available_servers(config: Config, nodes: Sequence[Node]) -> list[ServerAddress]:
    """The last is the evaluator's. On a cluster, every node's started servers are used, and this node's come last."""
    cluster_has_servers = any(node.ports for node in nodes)
    if config.servers or config.sim == "builtin" or not cluster_has_servers:
        return choose_servers(config.sim, config.servers, config.timeouts)
    if not any(node.is_local and node.ports for node in nodes):
        raise CarlaRLError(f"the evaluator needs a server on this machine. Run {START_SERVERS} here too.")
    servers = []
    for node in sorted(nodes, key=lambda node: (node.is_local, node.ip)):
        host = "127.0.0.1" if node.is_local else node.ip
        servers += [ServerAddress(host, port, config.timeouts) for port in node.ports]
    return servers


def _default_actors(config: Config, num_towns: int, num_servers: int, nodes: Sequence[Node]) -> int:
    """From three servers on, the evaluator has one to itself. One built-in actor outruns an off-policy learner."""
    if num_servers:
        evaluator_has_own_server = bool(nodes) or num_servers > max(2, num_towns)
        return max(num_servers - 1, 1) if evaluator_has_own_server else num_servers
    if nodes:
        return max(num_towns, sum(node.cpus >= 1 for node in nodes))
    if config.serial:
        return num_towns
    actors = min(resources.cores() // 3, MAX_DEFAULT_ACTORS)
    if config.algorithm.ON_POLICY:  # its steps cost about as much as their updates
        actors = max(actors, min(resources.cores() // 2, config.collect.num_envs // MIN_WORLDS_PER_ACTOR))
    return max(num_towns, actors)


def _check_algorithm_fits(config: Config, env_spec: EnvSpec, space_spec: SpaceSpec) -> None:
    if space_spec.discrete and not config.algorithm.DISCRETE_ACTIONS:
        capable = algorithms_that(lambda each: each.DISCRETE_ACTIONS)
        raise CarlaRLError(
            f"{config.algo} needs continuous actions, and {env_spec.name} has {space_spec.choices} discrete ones. "
            f"Use {capable}."
        )
    if config.env and config.agent.smoothness_weight and not config.algorithm.USES_REWARDS:
        raise CarlaRLError(
            f"{config.algo} smooths towards the last action in a task's observation, and cannot find one in that of "
            f"{env_spec.name}. Leave out agent.smoothness."
        )
    if cost_limit_of(config.agent) is not None:
        env_spec.check_reports_cost()


def _check_actors(actors: int, num_towns: int, num_servers: int, nodes: Sequence[Node]) -> None:
    servers_needed = actors + 1 if nodes else actors
    if 0 < num_servers < servers_needed:
        reason = " (on a cluster the evaluator needs its own)" if nodes else ""
        raise CarlaRLError(
            f"{actors} actors need {servers_needed} servers{reason}, and there are {num_servers}. "
            "Start more, or lower --actors."
        )
    if actors < num_towns:
        raise CarlaRLError(
            f"{num_towns} towns need as many actors, each with a server if servers are used, and there are "
            f"{actors}. Give fewer towns, or more actors."
        )
    cpus = sum(node.cpus for node in nodes)
    if nodes and actors > cpus:
        raise CarlaRLError(f"{actors} actors need a CPU each, and the cluster has {cpus:g}. Lower --actors.")


def _check_sizes(resolved: ResolvedConfig) -> None:
    config = resolved.config
    agent = config.agent
    size = resolved.replay_size
    num_envs = resolved.num_actors * resolved.envs_per_actor
    min_rows = max(MIN_ROWS, 2 * (agent.observation.steps_back[-1] + agent.td_steps))
    if size < max(agent.batch_size, min_rows * num_envs):
        raise CarlaRLError(
            f"collect.replay_size ({size:,}) must hold a batch ({agent.batch_size:,}), and {min_rows:,} steps of "
            f"each of the {num_envs:,} worlds. Raise it, or lower those."
        )

    bytes_per_transition = expected_bytes(resolved.space_spec)
    capacity = resources.memory() // bytes_per_transition
    if size > MAX_REPLAY_MEMORY_FRACTION * capacity:
        if config.algorithm.ON_POLICY:
            remedy = f"Lower {agent.ROLLOUT_KEY}"
        else:
            remedy = f"Set collect.replay_size to {capacity // 2:,} or less"
        raise CarlaRLError(
            f"a replay buffer of {size:,} transitions needs {size * bytes_per_transition / 1e9:,.1f} GB, and this "
            f"machine has {resources.memory() / 1e9:.1f} GB of memory. {remedy}."
        )

    warmup = config.collect.warmup or 0
    if config.steps and warmup >= config.steps:
        raise CarlaRLError(
            f"collect.warmup ({warmup:,}) would use up all {config.steps:,} steps, and nothing would be learned. "
            "Lower it, or raise --steps."
        )
