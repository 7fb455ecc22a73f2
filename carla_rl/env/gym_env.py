"""The Gymnasium environments: one world, or a batch in one simulator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from carla_rl.env import termination
from carla_rl.env.batch import make_core
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.core import INFO, EnvCore
from carla_rl.env.obs import action_space, observation_space
from carla_rl.env.tasks.parking import goals
from carla_rl.errors import CarlaRLError, unknown
from carla_rl.rendering.window import MOST_WORLDS, Window
from carla_rl.sim.carla.address import Server
from carla_rl.sim.scene import STEP

METADATA: dict[str, Any] = {"render_modes": ["human", "rgb_array"], "render_fps": round(1 / STEP)}


def _as_actions(actions: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(actions, float, order="C")
    if array.shape != shape:
        raise CarlaRLError(f"expected actions of shape {shape} (pedal, then steer), and got {array.shape}.")
    return array.reshape(-1, 2)


class _Renderer:
    def __init__(self, mode: str | None) -> None:
        if mode not in (None, *METADATA["render_modes"]):
            raise CarlaRLError(unknown("render_mode", str(mode), METADATA["render_modes"]))
        self._mode = mode
        self._window = Window() if mode == "human" else None

    def pictures(self, core: EnvCore) -> tuple[np.ndarray, ...] | None:
        return self._draw(core, len(core.state.frenet)) if self._mode == "rgb_array" else None

    def show(self, core: EnvCore) -> None:
        if self._window and self._window.is_open:
            title = f"{core.task.name} in {core.simulator.town.name}: {core.state.frenet['speed'][0]:.1f} m/s"
            self._window.show(self._draw(core, min(len(core.state.frenet), MOST_WORLDS)), title)

    def _draw(self, core: EnvCore, worlds: int) -> tuple[np.ndarray, ...]:
        from carla_rl.rendering.scene import draw_scene  # OpenCV is loaded only by those who render

        return tuple(draw_scene(core.simulator.town, core.state, world) for world in range(worlds))

    def close(self) -> None:
        if self._window:
            self._window.close()


class DrivingEnv(gymnasium.Env[Any, np.ndarray]):
    """Drive along a route at a target speed. docs/environment.md describes the spaces, reward and endings."""

    metadata = METADATA

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        self._renderer = _Renderer(render_mode)
        self.core = self._open(**options)
        self.render_mode = render_mode
        self.observation_space = observation_space(self.core.task)
        self.action_space = action_space()

    def _open(self, **options: Any) -> EnvCore:
        return make_core(1, **options)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.core.reset(np.zeros(1, int), [self.np_random])
        self._renderer.show(self.core)
        return self._observation(), self._info()

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._np_random is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        self.core.step(_as_actions(action, (2,)))
        self._renderer.show(self.core)
        state = self.core.state
        info = self._info()
        terminated = truncated = False
        if state.ending[0]:
            info.update(is_success=bool(termination.succeeded(state)[0]), ending=termination.NAMES[state.ending[0]])
            terminated = bool(termination.terminated(state)[0])
            truncated = bool(termination.truncated(state)[0])
        return self._observation(), sum(info["reward_terms"].values()), terminated, truncated, info

    def render(self) -> Any:
        return pictures[0] if (pictures := self._renderer.pictures(self.core)) else None

    def close(self) -> None:
        self._renderer.close()
        self.core.simulator.close()

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any = None) -> Any:
        """The sparse reward for one pair of goals or a batch, as hindsight relabelling needs it."""
        return self._judge(achieved_goal, desired_goal)[0]

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any = None) -> Any:
        return self._judge(achieved_goal, desired_goal)[1]

    def compute_truncated(self, achieved_goal: Any, desired_goal: Any, info: Any = None) -> Any:
        """No goal truncates an episode."""
        return np.zeros_like(self.compute_terminated(achieved_goal, desired_goal))

    def _judge(self, reached: Any, wanted: Any) -> tuple[np.ndarray, np.ndarray]:
        if (lot := self.core.task.lot) is None:
            raise CarlaRLError(f"{self.core.task.name} has no goals. Use a task with a [lot], such as Park.")
        return goals.judge(lot, np.asarray(reached), np.asarray(wanted))

    def _observation(self) -> Any:
        batch = self.core.observe()
        return {key: value[0] for key, value in batch.items()} if isinstance(batch, dict) else batch[0]

    def _info(self) -> dict[str, Any]:
        info: dict[str, Any] = dict(zip(INFO, self.core.measurements().ravel().tolist(), strict=True))
        return {**info, "reward_terms": {name: value.item() for name, value in self.core.terms.items()}}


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
        self._renderer = _Renderer(render_mode)
        self.core = make_core(num_envs, **options)
        self.num_envs = num_envs
        self.render_mode = render_mode
        self.single_observation_space = observation_space(self.core.task)
        self.single_action_space = action_space()
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._generators: list[np.random.Generator] = []

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        seeds: Sequence[int | None]
        if isinstance(seed, (int, np.integer)):
            super().reset(seed=int(seed))
            seeds = range(seed, seed + self.num_envs)
        else:
            seeds = [None] * self.num_envs if seed is None else seed
        if len(seeds) != self.num_envs:
            raise CarlaRLError(
                f"got {len(seeds)} seeds for {self.num_envs} environments. Give one each, or one number."
            )
        self._generators = self._generators or [np.random.default_rng() for _ in seeds]
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        num_agents = self.core.task.num_agents
        worlds = np.flatnonzero(np.repeat(np.reshape(mask, (-1, num_agents)).any(1), num_agents))
        for world in worlds.tolist():
            if seeds[world] is not None:
                self._generators[world] = seeding.np_random(seeds[world])[0]
        self.core.reset(worlds, self._generators)
        self._renderer.show(self.core)
        return self.core.observe(), self._info()

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if not self._generators:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        core = self.core
        actions = _as_actions(actions, (self.num_envs, 2))
        ended = core.over()
        if len(ended) < self.num_envs:
            core.step(actions)
        if len(ended):
            core.reset(ended, self._generators)
        self._renderer.show(core)
        state = core.state
        return core.observe(), core.reward(), termination.terminated(state), termination.truncated(state), self._info()

    def render(self) -> Any:
        return self._renderer.pictures(self.core)

    def close_extras(self, **kwargs: Any) -> None:
        self._renderer.close()
        self.core.simulator.close()

    def state(self) -> tuple[list[np.ndarray], list[np.random.Generator]] | None:
        """The live arrays and generators that decide all that follows; None on a server, which keeps its own."""
        own = self.core.simulator.state()
        return None if own is None else ([*self.core.live_arrays(), *own], self._generators)

    def _info(self) -> dict[str, Any]:
        state = self.core.state
        everywhere = np.ones(self.num_envs, bool)

        def masked(values: dict[str, Any], mask: np.ndarray) -> dict[str, Any]:
            return {**values, **{f"_{key}": mask for key in values}}

        terms = masked({name: value.copy() for name, value in self.core.terms.items()}, everywhere)
        info = masked({**self.core.info(), "reward_terms": terms}, everywhere)
        ended = state.ending > 0
        if self.core.task.intersection:
            info.update(masked({"resting": state.agent_id == 0}, everywhere))
            ended &= state.agent_id > 0
        if ended.any():
            names = np.array([None, *termination.NAMES[1:]], object)[state.ending]
            info.update(masked({"is_success": termination.succeeded(state), "ending": names}, ended))
        return info


def make_vector_env(task: TaskConfig, town: int, server: Server | None, worlds: int, mode: str) -> DrivingVectorEnv:
    """The task in its town of that number. On a server, `carla_town` may stand in for the first."""
    town %= len(task.towns)
    return DrivingVectorEnv(worlds, task=task, town=task.towns[town] if town else None, server=server, mode=mode)
