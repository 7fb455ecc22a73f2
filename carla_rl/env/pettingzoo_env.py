"""A task with several learning cars, as a PettingZoo parallel environment."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from carla_rl.env.config.files import load_task
from carla_rl.env.config.task import MAX_AGENTS, TaskConfig
from carla_rl.env.gym_env import METADATA, DrivingVectorEnv
from carla_rl.env.obs import action_space
from carla_rl.errors import CarlaRLError

try:
    from pettingzoo import ParallelEnv
except ImportError:
    ParallelEnv = object


def parallel_env(task: str | os.PathLike[str] = "Crossing", **options: Any) -> ParallelEnv:
    """Makes a task with a [intersection] as a PettingZoo `ParallelEnv`. The options are those of `gymnasium.make`."""
    if ParallelEnv is object:
        raise CarlaRLError("parallel_env needs the `pettingzoo` extra. Run: pip install pettingzoo")
    changes = TaskConfig.with_current_names(options)
    if not (posed := load_task(task, {key: changes[key] for key in changes.keys() & {"intersection"}})).intersection:
        raise CarlaRLError(f"{posed.name} has one learning car. Use gymnasium.make, or a task such as Crossing.")
    return DrivingParallelEnv(DrivingVectorEnv(MAX_AGENTS, task=task, **options))


def _row(tree: Any, row: int) -> Any:
    """One world's part of a batch of observations or infos."""
    if not isinstance(tree, Mapping):
        return tree[row].item() if isinstance(tree[row], np.generic) else tree[row]
    kept = [key for key in tree if not key.startswith("_") and (f"_{key}" not in tree or tree[f"_{key}"][row])]
    return {key: _row(tree[key], row) for key in kept if key != "resting"}


class DrivingParallelEnv(ParallelEnv):
    metadata = METADATA | {"name": "carla_rl_meeting_v0"}

    def __init__(self, seats: DrivingVectorEnv) -> None:
        self._seats = seats
        self.core = seats.core
        self.render_mode = seats.render_mode
        self.possible_agents = [f"car_{seat}" for seat in range(MAX_AGENTS)]
        self.agents: list[str] = []
        self.observation_spaces = dict.fromkeys(self.possible_agents, seats.single_observation_space)
        self.action_spaces = {agent: action_space() for agent in self.possible_agents}
        self.state_space = spaces.flatten_space(seats.observation_space)

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        observations, infos = self._seats.reset(seed=seed)
        self._list_agents()
        return self._by_agent(observations), self._by_agent(infos)

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        if not self.agents:
            raise gymnasium.error.ResetNeeded("Call reset before step, and again when no agent is left.")
        if not isinstance(actions, Mapping) or any(np.shape(actions.get(agent, ())) != (2,) for agent in self.agents):
            raise CarlaRLError(
                f"step needs a dictionary with a pedal and a steer for each of {', '.join(self.agents)}."
            )
        batch = [actions[agent] if agent in self.agents else (0, 0) for agent in self.possible_agents]
        results = tuple(map(self._by_agent, self._seats.step(np.array(batch))))
        self._list_agents()
        return results

    def state(self) -> np.ndarray:
        """For central critics: every seat's observation, flattened, with zeros where no car is in play."""
        playing = self.core.state.agent_id > 0
        seen = self.core.observe()
        for array in seen.values() if isinstance(seen, dict) else [seen]:
            array[~playing] = 0
        return np.asarray(spaces.flatten(self._seats.observation_space, seen))

    def render(self) -> np.ndarray | None:
        """Around the first car that is still in play."""
        pictures = self._seats.render()
        return pictures and pictures[int(np.argmax(self.core.state.agent_id > 0))]

    def close(self) -> None:
        self._seats.close()

    def _list_agents(self) -> None:
        self.agents = [self.possible_agents[seat] for seat in np.flatnonzero(self.core.state.ending == 0)]

    def _by_agent(self, batch: Any) -> dict[str, Any]:
        return {agent: _row(batch, self.possible_agents.index(agent)) for agent in self.agents}
