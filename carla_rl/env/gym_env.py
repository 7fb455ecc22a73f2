"""The Gymnasium environments: one world, or a batch in one simulator."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from carla_rl.env import termination
from carla_rl.env.config.files import load_task
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.core import INFO_KEYS
from carla_rl.env.render import RENDER_MODES, Renderer
from carla_rl.env.route_split import SPLITS
from carla_rl.env.simulation.lazy_core import LazyCore
from carla_rl.env.simulation.simulated_core import SimulatedEnvCore, TownChoice
from carla_rl.env.tasks.missing_features import warn_of_other_towns
from carla_rl.errors import CarlaRLError, unknown
from carla_rl.sim.carla.address import ServerAddress
from carla_rl.sim.scene import STEP

METADATA: dict[str, Any] = {"render_modes": RENDER_MODES, "render_fps": round(1 / STEP)}
MODES = (*SPLITS, "eval")
"""`eval` is the name that `test` had in 0.1.0."""
INACTIVE_KEY = "resting"
"""The key of a vector environment's `info` that marks the rows whose agent is absent or has finished."""

MAX_ROUTES = 2**32

_ENDING_NAMES = np.array([None, *termination.NAMES[1:]], object)


def _core_from_options(
    rows: int,
    task: TaskConfig | str | os.PathLike[str] = "Straight",
    town: TownChoice = None,
    server: ServerAddress | str | None = None,
    mode: str = "train",
    warn: bool = True,
    **changes: Any,
) -> LazyCore:
    """Takes the keywords of `gymnasium.make`. `changes` are task settings, such as `obs="vector"`."""
    if mode not in MODES:
        raise CarlaRLError(unknown("mode", mode, MODES))
    return LazyCore(load_task(task, changes).kind, rows, town, server, "test" if mode == "eval" else mode, warn)


def check_reset_options(options: Mapping[str, Any] | None, known: Sequence[str] = ()) -> None:
    for name in options or {}:
        if name in known:
            continue
        takes = f"takes only {', '.join(map(repr, known))}" if known else "takes none"
        raise CarlaRLError(f"unknown reset option {name!r}: this environment {takes}. Give settings to gymnasium.make.")


def _route_numbers(options: Mapping[str, Any] | None, worlds: int) -> np.ndarray | None:
    """The reset option `route`, as a number for each world."""
    if not options or options.get("route") is None:
        return None
    numbers = np.asarray(options["route"])
    is_whole = numbers.dtype.kind in "iu" and numbers.shape in ((), (worlds,))
    if not is_whole or (numbers < 0).any() or (numbers >= MAX_ROUTES).any():
        each = f", or one for each of the {worlds} environments" if worlds > 1 else ""
        raise CarlaRLError(
            f"the reset option 'route' is {options['route']!r}. Give a whole number from 0, of 32 bits{each}."
        )
    return np.broadcast_to(numbers, worlds)


class DrivingEnv(gymnasium.Env[Any, Any]):
    """One car's task. docs/environment.md describes the spaces, reward and endings."""

    metadata = METADATA

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        self._renderer = Renderer(render_mode)
        self.render_mode = render_mode
        self._lazy_core = self._make_core(**options)
        self.kind = self._lazy_core.kind
        self.observation_space = self.kind.task.observation_builder(self.kind.task).space()
        self.action_space = self.kind.action_set.space()
        self._was_reset = False
        self._has_ended = False
        if self.kind.has_goals:  # other libraries take any environment with these methods to be goal-conditioned
            self.compute_reward = self._compute_reward
            self.compute_terminated = self._compute_terminated
            self.compute_truncated = self._compute_truncated

    def _make_core(self, **options: Any) -> LazyCore:
        return _core_from_options(1, **options)

    @property
    def core(self) -> SimulatedEnvCore:
        return self._lazy_core.get()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        check_reset_options(options, known=["route"])
        routes = _route_numbers(options, 1)
        super().reset(seed=seed)
        self._lazy_core.move_to(self.kind.town_for(None if routes is None else routes.item(), self.np_random))
        self.core.reset(np.zeros(1, int), [self.np_random], routes)
        self._was_reset = True
        self._has_ended = False
        self._renderer.show(self.core)
        return self._observation(), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._was_reset:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        if self._has_ended:
            gymnasium.logger.warn(
                "step() was called after the episode had ended, so its result belongs to no episode. "
                "Call reset() once terminated or truncated is True."
            )
        core = self.core
        core.step(self.kind.action_set.decode(action))
        self._renderer.show(core)

        info = self._info()
        reward = sum(info["reward_terms"].values())
        ending = core.state.ending[0]
        if not ending:
            return self._observation(), reward, False, False, info
        self._has_ended = True
        info["is_success"] = bool(core.kind.succeeded(core.state)[0])
        info["ending"] = termination.NAMES[ending]
        info["failure_reason"] = core.kind.failure_reasons(core.state)[0]
        terminated, truncated = core.terminated_and_truncated()
        return self._observation(), reward, bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        if not self._was_reset:
            raise gymnasium.error.ResetNeeded("Call reset before render.")
        images = self._renderer.render(self.core)
        return images[0] if images else None

    def close(self) -> None:
        self._renderer.close()
        self._lazy_core.close()

    def _compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any = None) -> Any:
        """The sparse reward for one pair of goals or a batch, as hindsight relabelling needs it."""
        return self.kind.judge_goals(np.asarray(achieved_goal), np.asarray(desired_goal))[0]

    def _compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any = None) -> Any:
        return self.kind.judge_goals(np.asarray(achieved_goal), np.asarray(desired_goal))[1]

    def _compute_truncated(self, achieved_goal: Any, desired_goal: Any, info: Any = None) -> Any:
        """No goal truncates an episode."""
        return np.zeros_like(self._compute_terminated(achieved_goal, desired_goal))

    def _observation(self) -> Any:
        batch = self.core.observe()
        if isinstance(batch, dict):
            return {key: value[0] for key, value in batch.items()}
        return batch[0]

    def _info(self) -> dict[str, Any]:
        core = self.core
        info: dict[str, Any] = dict(zip(INFO_KEYS, core.measurements().ravel().tolist(), strict=True))
        info["cost"] = core.kind.cost(core.state).item()
        info["reward_terms"] = {name: value.item() for name, value in core.terms.items()}
        if core.scenarios:
            info["route"] = core.scenarios.numbers.item()
        return info


class DrivingVectorEnv(VectorEnv[Any, np.ndarray, np.ndarray]):
    """Many worlds in one simulator. World `i` under seed `s` is exactly a `DrivingEnv` under seed `s + i`."""

    metadata = METADATA | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self, num_envs: int = 1, render_mode: str | None = None, max_episode_steps: int | None = None, **options: Any
    ) -> None:
        if num_envs < 1:
            raise CarlaRLError(f"num_envs must be at least 1; got {num_envs}.")
        if max_episode_steps is not None:
            options["max_steps"] = max_episode_steps
        self._renderer = Renderer(render_mode)
        self.render_mode = render_mode
        self.num_envs = num_envs
        self._lazy_core = _core_from_options(num_envs, **options)
        self.kind = self._lazy_core.kind
        self.single_observation_space = self.kind.task.observation_builder(self.kind.task).space()
        self.single_action_space = self.kind.action_set.space()
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._generators: list[np.random.Generator] = []
        if options.get("warn", True) and options.get("town") is None:
            warn_of_other_towns(self.kind)

    @property
    def core(self) -> SimulatedEnvCore:
        return self._lazy_core.get()

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        check_reset_options(options, known=["reset_mask", "route"])
        routes = _route_numbers(options, self.num_envs)
        seeds = self._seeds(seed)
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        if not self._generators:
            if self.core.scenarios and not np.all(mask):
                raise CarlaRLError("the first reset must start every environment. Leave out `reset_mask` for it.")
            self._generators = [np.random.default_rng() for _ in seeds]
        agents = self.kind.num_agents
        whole_worlds = np.repeat(np.reshape(mask, (-1, agents)).any(1), agents)
        worlds = np.flatnonzero(whole_worlds)
        for world in worlds.tolist():
            if seeds[world] is not None:
                self._generators[world] = seeding.np_random(seeds[world])[0]
        self.core.reset(worlds, self._generators, routes)
        self._renderer.show(self.core)
        return self.core.observe(), self._info()

    def _seeds(self, seed: int | Sequence[int | None] | None) -> Sequence[int | None]:
        if seed is None:
            return [None] * self.num_envs
        if isinstance(seed, (int, np.integer)):
            super().reset(seed=int(seed))
            return range(seed, seed + self.num_envs)
        if len(seed) != self.num_envs:
            raise CarlaRLError(f"got {len(seed)} seeds for {self.num_envs} environments. Give one each, or one number.")
        return seed

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if not self._generators:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        core = self.core
        actions = self.kind.action_set.decode(actions, (self.num_envs,))
        ended = core.kind.worlds_to_reset(core.state)
        if len(ended) < self.num_envs:
            core.step(actions)
        if len(ended):
            core.reset(ended, self._generators)
        self._renderer.show(core)
        terminated, truncated = core.terminated_and_truncated()
        return core.observe(), core.reward(), terminated, truncated, self._info()

    def render(self) -> Any:
        return self._renderer.render(self.core)

    def close_extras(self, **kwargs: Any) -> None:
        self._renderer.close()
        self._lazy_core.close()

    def state(self) -> tuple[list[np.ndarray], list[np.random.Generator]] | None:
        """The live arrays and generators that decide all that follows; None on a server, which keeps its own."""
        simulator_arrays = self.core.simulator.state()
        if simulator_arrays is None:
            return None
        return [*self.core.live_arrays(), *simulator_arrays], self._generators

    def _info(self) -> dict[str, Any]:
        core = self.core
        state = core.state
        everywhere = np.ones(self.num_envs, bool)
        terms = _with_masks({name: value.copy() for name, value in core.terms.items()}, everywhere)
        info = _with_masks({**core.info(), "cost": core.kind.cost(state), "reward_terms": terms}, everywhere)
        if core.scenarios:
            info |= _with_masks({"route": core.scenarios.numbers.copy()}, everywhere)
        ended = state.ending > 0
        if core.kind.num_agents > 1:
            inactive = state.agent_id == 0
            info |= _with_masks({INACTIVE_KEY: inactive}, everywhere)
            ended &= ~inactive
        if ended.any():
            outcome = {
                "is_success": core.kind.succeeded(state),
                "ending": _ENDING_NAMES[state.ending],
                "failure_reason": core.kind.failure_reasons(state),
            }
            info |= _with_masks(outcome, ended)
        return info


def _with_masks(values: dict[str, Any], mask: np.ndarray) -> dict[str, Any]:
    """Gymnasium marks the rows that have a value under `_key`."""
    return values | {f"_{key}": mask for key in values}


def make_vector_env(
    task: TaskConfig, town: int, server: ServerAddress | None, worlds: int, mode: str
) -> DrivingVectorEnv:
    """The task in its town of that number. On a server, `carla_town` may stand in for the first.

    It does not warn of what the town lacks: a command does that once, for all its processes.
    """
    town %= len(task.towns)
    name = task.towns[town] if town else None
    return DrivingVectorEnv(worlds, task=task, town=name, server=server, mode=mode, warn=False)
