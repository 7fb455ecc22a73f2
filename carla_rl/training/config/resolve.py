"""Turns a config into a plan that this machine can carry out, or refuses it before anything starts."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from carla_rl.agents.names import ON_POLICY
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.agents.replay.buffer import LEAST_ROWS, transition_bytes
from carla_rl.agents.spaces import DESIRED, SpaceSpec
from carla_rl.errors import CarlaRLError
from carla_rl.fleet.selection import check_renders, choose_servers
from carla_rl.runs.env_spec import EnvSpec, env_spec_from
from carla_rl.settings import merge
from carla_rl.sim.carla.address import Server
from carla_rl.training.config.schema import Config
from carla_rl.training.ray.nodes import Node, survey
from carla_rl.training.runtime import resources

# Steps on a server are dear, so there are fewer of them and each is learnt from more often.
BUILTIN = {"steps": 120_000, "warmup": 4000, "steps_per_update": 24.0, "every": 10_000, "episodes": 50}
SERVERS = {"steps": 40_000, "warmup": 2000, "steps_per_update": 8.0, "every": 8000, "episodes": 10}
FOREIGN = {"steps": 30_000, "warmup": 1000, "steps_per_update": 2.0, "every": 5000, "episodes": 20}
SPARE_UPDATES = 1.0  # from benchmarks/ratio.py
REPLAY_SIZE = 300_000
ON_POLICY_STEPS = 2  # how many times as many steps it is given


@dataclasses.dataclass(frozen=True)
class Plan:
    config: Config  # resolved: only `steps` and `minutes` may still be None, and for PPO the pacing in `collect`
    env_spec: EnvSpec
    space_spec: SpaceSpec
    devices: tuple[str, ...]  # one for each learner
    servers: tuple[Server, ...]  # empty without servers

    @functools.cached_property
    def policy_spec(self) -> PolicySpec:
        return PolicySpec.of(self.config.algo, self.space_spec, self.config.agent)

    @property
    def actors(self) -> int:
        return self.config.actors or 1

    @property
    def worlds(self) -> int:
        """For each actor. Each agent of a shared world counts as one."""
        return self.space_spec.agents * (1 if self.servers else math.ceil(self.config.collect.num_envs / self.actors))

    @property
    def replay_size(self) -> int:
        """For PPO, one actor may gather a whole rollout, with a reset after each step and one agent in each world."""
        agent = self.config.agent
        rows = 2 * (LEAST_ROWS + 2 * agent.observation.steps_back[-1])
        rollouts = self.actors * (2 * self.space_spec.agents * agent.ppo.rollout_steps + rows * self.worlds)
        return self.config.collect.replay_size or rollouts

    def server_of(self, actor: int) -> Server | None:
        return self.servers[actor] if self.servers else None

    @property
    def evaluator_takes_turns(self) -> bool:
        """Whether every server has an actor, so that the last actor gives up its own for each evaluation."""
        return len(self.servers) == self.actors

    @property
    def evaluator_server(self) -> Server | None:
        return self.servers[-1] if self.servers else None

    @property
    def learner_threads(self) -> int:
        """Small batches gain little from more than four. One thread makes a serial run the same on any core count."""
        if self.config.serial or self.devices[0] != "cpu":
            return 1
        busy = 1 + (0 if self.config.ray else self.actors)
        return min(max((resources.cores() - busy) // len(self.devices), 1), 4)


def default_replay_size(bytes_each: int) -> int:
    return max(min(REPLAY_SIZE, resources.memory() // 4 // bytes_each), 1000)


def make_plan(config: Config, warn: Callable[[str], None]) -> Plan:
    env_spec = env_spec_from(config.as_dict())
    space_spec = env_spec.space_spec()
    nodes = survey(config.ray) if config.ray else []
    servers = [] if config.env else _servers(config, nodes)
    defaults = FOREIGN if config.env else SERVERS if servers else BUILTIN
    actors = config.actors or _default_actors(config, env_spec.num_towns, len(servers), nodes)
    if servers and (needed := actors + bool(nodes)) > len(servers):
        besides = " (on a cluster the evaluator needs its own)" * bool(nodes)
        raise CarlaRLError(
            f"{actors} actors need {needed} servers{besides}, and there are {len(servers)}. "
            "Start more, or lower --actors."
        )
    if actors < env_spec.num_towns:
        raise CarlaRLError(
            f"{env_spec.num_towns} towns need as many actors, each with a server if servers are used, and there are "
            f"{actors}. Give fewer towns, or more actors."
        )
    if nodes and actors > (cpus := sum(node.cpus for node in nodes)):
        raise CarlaRLError(f"{actors} actors need a CPU each, and the cluster has {cpus:g}. Lower --actors.")
    servers = servers[:actors] + servers[actors:][-1:]
    for server in servers:
        if config.task and config.task.cameras(evaluating=server is servers[-1]):
            check_renders(server)

    _check_method(config, env_spec, space_spec)

    on_policy = config.algo in ON_POLICY
    budget_multiplier = (config.task.budget_multiplier if config.task else 1) * (ON_POLICY_STEPS if on_policy else 1)
    steps = config.steps or (None if config.minutes else max(round(defaults["steps"] * budget_multiplier), 100))
    resolved: dict[str, Any] = {
        "steps": steps,
        "actors": actors,
        "collect": {
            "warmup": min(defaults["warmup"], (steps or math.inf) // 4),
            "steps_per_update": defaults["steps_per_update"],
            "max_updates_per_step": SPARE_UPDATES if servers and not config.serial else 0.0,
            "replay_size": default_replay_size(transition_bytes(space_spec)),
        },
        "eval": {"every": math.ceil(defaults["every"] * budget_multiplier), "episodes": defaults["episodes"]},
    }
    if on_policy:
        del resolved["collect"]
    chosen = {"sim": "carla" if servers else "builtin", "servers": [str(server) for server in servers]}
    config = Config.parse(merge(resolved, config.as_dict(), {} if config.env else chosen))
    devices = resources.choose_devices(config.device.lower(), config.gpus, config.learners, warn)
    plan = Plan(config, env_spec, space_spec, devices, tuple(servers))
    _check_sizes(plan)
    return plan


def _check_method(config: Config, env_spec: EnvSpec, space_spec: SpaceSpec) -> None:
    agent = config.agent
    if config.algo == "maddpg" and space_spec.agents == 1:
        raise CarlaRLError(
            f"maddpg needs several learning cars, and {env_spec.name} has one. Use --task Crossing, or ddpg."
        )
    for name, used in (
        ("hindsight", agent.hindsight.enabled),
        ("observation.goal_frame", agent.observation.goal_frame),
    ):
        if used and not space_spec.has_goals:
            raise CarlaRLError(
                f"agent.{name} needs an observation with `achieved_goal` and `desired_goal`, as in Park; "
                f"{env_spec.name} gives {space_spec}. Leave it out."
            )
    if agent.observation.goal_frame and next(f.packed_size for f in space_spec.fields if f.name == DESIRED) < 4:
        raise CarlaRLError("agent.observation.goal_frame needs goals that begin x, y, cos, sin. Leave it out.")
    if agent.hindsight.enabled:
        env_spec.goal_reward_fn()


def _servers(config: Config, nodes: Sequence[Node]) -> list[Server]:
    """The last is the evaluator's. On a cluster, every node's started servers are used, and this node's come last."""
    if not nodes or config.servers or config.sim == "builtin" or not any(node.ports for node in nodes):
        return choose_servers(config.sim, config.servers, config.timeouts)
    if not any(node.is_here and node.ports for node in nodes):
        raise CarlaRLError("the evaluator needs a server on this machine. Run launch/start_servers.sh here too.")
    ordered = sorted(nodes, key=lambda node: (node.is_here, node.ip))
    return [Server("127.0.0.1" if n.is_here else n.ip, port, config.timeouts) for n in ordered for port in n.ports]


def _default_actors(config: Config, num_towns: int, servers: int, nodes: Sequence[Node]) -> int:
    """From three servers on, the evaluator has one to itself. One built-in actor outruns a learner on a CPU."""
    if servers:
        return max(servers - 1, 1) if nodes or servers > max(2, num_towns) else servers
    if nodes:
        return max(num_towns, sum(node.cpus >= 1 for node in nodes))
    return max(num_towns, 1 if config.serial else min(resources.cores() // 3, 4))


def _check_sizes(plan: Plan) -> None:
    config = plan.config
    each = transition_bytes(plan.space_spec)
    size = plan.replay_size
    warmup = config.collect.warmup or 0
    fitting = resources.memory() // each
    rows = max(LEAST_ROWS, 2 * (config.agent.observation.steps_back[-1] + config.agent.n_step))
    if size < max(config.agent.batch_size, rows * plan.actors * plan.worlds):
        raise CarlaRLError(
            f"collect.replay_size ({size:,}) must hold a batch ({config.agent.batch_size:,}), and {rows:,} steps of "
            f"each of the {plan.actors * plan.worlds:,} worlds. Raise it, or lower those."
        )
    if size > 0.8 * fitting:
        remedy = (
            "Lower agent.ppo.rollout_steps"
            if plan.policy_spec.on_policy
            else f"Set collect.replay_size to {fitting // 2:,} or less"
        )
        raise CarlaRLError(
            f"a replay of {size:,} transitions needs {size * each / 1e9:,.1f} GB, and this machine has "
            f"{resources.memory() / 1e9:.1f} GB of memory. {remedy}."
        )
    if config.steps and warmup >= config.steps:
        raise CarlaRLError(
            f"collect.warmup ({warmup:,}) would use up all {config.steps:,} steps, and nothing would be learnt. "
            "Lower it, or raise --steps."
        )
