"""The Gymnasium environments: one world, or a batch in one simulator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from carla_rl.env import termination as endings
from carla_rl.env.config.task import Task
from carla_rl.env.core import INFO, Driving
from carla_rl.env.factory import open_driving
from carla_rl.env.obs import action_space, observation_space
from carla_rl.env.tasks import goals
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
        self._mode, self._window = mode, Window() if mode == "human" else None

    def pictures(self, driving: Driving) -> tuple[np.ndarray, ...] | None:
        return self._draw(driving, len(driving.now.places)) if self._mode == "rgb_array" else None

    def show(self, driving: Driving) -> None:
        if self._window and self._window.is_open:
            title = f"{driving.task.name} in {driving.simulator.town.name}: {driving.now.places['speed'][0]:.1f} m/s"
            self._window.show(self._draw(driving, min(len(driving.now.places), MOST_WORLDS)), title)

    def _draw(self, driving: Driving, worlds: int) -> tuple[np.ndarray, ...]:
        from carla_rl.env.drawing import draw_scene  # OpenCV is loaded only by those who render

        return tuple(draw_scene(driving.simulator.town, driving.now, world) for world in range(worlds))

    def close(self) -> None:
        if self._window:
            self._window.close()


class DrivingEnv(gymnasium.Env[Any, np.ndarray]):
    """Drive along a route at a target speed. docs/environment.md describes the spaces, reward and endings."""

    metadata = METADATA

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        self._renderer = _Renderer(render_mode)
        self.driving = self._open(**options)
        self.render_mode = render_mode
        self.observation_space = observation_space(self.driving.task)
        self.action_space = action_space()

    def _open(self, **options: Any) -> Driving:
        return open_driving(1, **options)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.driving.reset(np.zeros(1, int), [self.np_random])
        self._renderer.show(self.driving)
        return self._observation(), self._info()

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._np_random is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        self.driving.step(_as_actions(action, (2,)))
        self._renderer.show(self.driving)
        now, info = self.driving.now, self._info()
        terminated = truncated = False
        if now.ending[0]:
            info.update(is_success=bool(endings.succeeded(now)[0]), ending=endings.NAMES[now.ending[0]])
            terminated, truncated = bool(endings.terminated(now)[0]), bool(endings.truncated(now)[0])
        return self._observation(), sum(info["reward_terms"].values()), terminated, truncated, info

    def render(self) -> Any:
        return pictures[0] if (pictures := self._renderer.pictures(self.driving)) else None

    def close(self) -> None:
        self._renderer.close()
        self.driving.simulator.close()

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any = None) -> Any:
        """The sparse reward for one pair of goals or a batch, as hindsight relabelling needs it."""
        return self._judge(achieved_goal, desired_goal)[0]

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any = None) -> Any:
        return self._judge(achieved_goal, desired_goal)[1]

    def compute_truncated(self, achieved_goal: Any, desired_goal: Any, info: Any = None) -> Any:
        """No goal truncates an episode."""
        return np.zeros_like(self.compute_terminated(achieved_goal, desired_goal))

    def _judge(self, reached: Any, wanted: Any) -> tuple[np.ndarray, np.ndarray]:
        if (lot := self.driving.task.lot) is None:
            raise CarlaRLError(f"{self.driving.task.name} has no goals. Use a task with a [lot], such as Park.")
        return goals.judge(lot, np.asarray(reached), np.asarray(wanted))

    def _observation(self) -> Any:
        batch = self.driving.observe()
        return {key: value[0] for key, value in batch.items()} if isinstance(batch, dict) else batch[0]

    def _info(self) -> dict[str, Any]:
        info: dict[str, Any] = dict(zip(INFO, self.driving.measurements().ravel().tolist(), strict=True))
        return {**info, "reward_terms": {name: value.item() for name, value in self.driving.terms.items()}}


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
        self.driving = open_driving(num_envs, **options)
        self.num_envs, self.render_mode = num_envs, render_mode
        self.single_observation_space = observation_space(self.driving.task)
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
        mask, seats = (options or {}).get("reset_mask", np.ones(self.num_envs, bool)), self.driving.task.seats
        worlds = np.flatnonzero(np.repeat(np.reshape(mask, (-1, seats)).any(1), seats))
        for world in worlds.tolist():
            if seeds[world] is not None:
                self._generators[world] = seeding.np_random(seeds[world])[0]
        self.driving.reset(worlds, self._generators)
        self._renderer.show(self.driving)
        return self.driving.observe(), self._info()

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if not self._generators:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        driving, actions = self.driving, _as_actions(actions, (self.num_envs, 2))
        ended = driving.over()
        if len(ended) < self.num_envs:
            driving.step(actions)
        if len(ended):
            driving.reset(ended, self._generators)
        self._renderer.show(driving)
        now = driving.now
        return driving.observe(), driving.reward(), endings.terminated(now), endings.truncated(now), self._info()

    def render(self) -> Any:
        return self._renderer.pictures(self.driving)

    def close_extras(self, **kwargs: Any) -> None:
        self._renderer.close()
        self.driving.simulator.close()

    def state(self) -> tuple[list[np.ndarray], list[np.random.Generator]] | None:
        """The live arrays and generators that decide all that follows; None on a server, which keeps its own."""
        own = self.driving.simulator.state()
        return None if own is None else ([*self.driving.state(), *own], self._generators)

    def _info(self) -> dict[str, Any]:
        now, everywhere = self.driving.now, np.ones(self.num_envs, bool)

        def masked(values: dict[str, Any], mask: np.ndarray) -> dict[str, Any]:
            return {**values, **{f"_{key}": mask for key in values}}

        terms = masked({name: value.copy() for name, value in self.driving.terms.items()}, everywhere)
        info = masked({**self.driving.info(), "reward_terms": terms}, everywhere)
        ended = now.ending > 0
        if self.driving.task.meeting:
            info.update(masked({"resting": now.seat == 0}, everywhere))
            ended &= now.seat > 0
        if ended.any():
            names = np.array([None, *endings.NAMES[1:]], object)[now.ending]
            info.update(masked({"is_success": endings.succeeded(now), "ending": names}, ended))
        return info


def open_env(task: Task, town: int, server: Server | None, worlds: int, mode: str) -> DrivingVectorEnv:
    """The task in its town of that number. On a server, `carla_town` may stand in for the first."""
    town %= len(task.towns)
    return DrivingVectorEnv(worlds, task=task, town=task.towns[town] if town else None, server=server, mode=mode)
