"""A task with several learning cars, as a PettingZoo parallel environment."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from carla_rl.env.config.files import load_task
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.gym_env import INACTIVE_KEY, METADATA, DrivingVectorEnv
from carla_rl.env.simulation.simulated_core import SimulatedEnvCore
from carla_rl.errors import CarlaRLError

try:
    from pettingzoo import ParallelEnv
except ImportError:
    ParallelEnv = object


def parallel_env(task: str | os.PathLike[str] = "Crossing", **options: Any) -> ParallelEnv:
    """Makes a task with several learning cars as a PettingZoo `ParallelEnv`. It takes `gymnasium.make`'s options."""
    if ParallelEnv is object:
        raise CarlaRLError("parallel_env needs the `pettingzoo` extra. Run: pip install pettingzoo")
    setting_names = TaskConfig.all_fields()
    changes = {key: value for key, value in TaskConfig.with_current_names(options).items() if key in setting_names}
    config = load_task(task, changes)
    if config.kind.num_agents == 1:
        raise CarlaRLError(f"{config.name} has one learning car. Use gymnasium.make, or a task such as Crossing.")
    return DrivingParallelEnv(DrivingVectorEnv(config.kind.num_agents, task=task, **options))


def _row(batch: Any, row: int) -> Any:
    """One agent's part of a batch of observations, rewards or infos."""
    if not isinstance(batch, Mapping):
        value = batch[row]
        return value.item() if isinstance(value, np.generic) else value
    own = {}
    for key, values in batch.items():
        mask = batch.get(f"_{key}")
        if not key.startswith("_") and key != INACTIVE_KEY and (mask is None or mask[row]):
            own[key] = _row(values, row)
    return own


class DrivingParallelEnv(ParallelEnv):
    """A vector environment of one world, with a row for each agent."""

    metadata = METADATA | {"name": "carla_rl_meeting_v0"}

    def __init__(self, env: DrivingVectorEnv) -> None:
        self._env = env
        self.render_mode = env.render_mode
        self.possible_agents = [f"car_{index}" for index in range(env.num_envs)]
        self.agents: list[str] = []
        self.observation_spaces = dict.fromkeys(self.possible_agents, env.single_observation_space)
        self.action_spaces = {agent: env.kind.action_set.space() for agent in self.possible_agents}
        self.state_space = spaces.flatten_space(env.observation_space)

    @property
    def core(self) -> SimulatedEnvCore:
        return self._env.core

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        if options:  # no error, since PettingZoo's own API test passes an option that no environment knows
            warnings.warn(f"the reset options {options!r} have no effect: this environment takes none.", stacklevel=2)
        observations, infos = self._env.reset(seed=seed)
        self._update_agents()
        return self._by_agent(observations), self._by_agent(infos)

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        if not self.agents:
            raise gymnasium.error.ResetNeeded("Call reset before step, and again when no agent is left.")
        shape = self._env.single_action_space.shape
        given = actions if isinstance(actions, Mapping) else {}
        if not all(agent in given and np.shape(given[agent]) == shape for agent in self.agents):
            action = self._env.kind.action_set.description
            raise CarlaRLError(f"step needs a dictionary with {action} for each of {', '.join(self.agents)}.")
        unused = np.zeros(shape or (), int)
        batch = [actions[agent] if agent in self.agents else unused for agent in self.possible_agents]
        results = tuple(self._by_agent(result) for result in self._env.step(np.array(batch)))
        self._update_agents()
        return results

    def state(self) -> np.ndarray:
        """For central critics: every agent's observation, flattened, with zeros for those that are not active."""
        inactive = self.core.state.agent_id == 0
        observations = self.core.observe()
        arrays = observations.values() if isinstance(observations, dict) else [observations]
        for array in arrays:
            array[inactive] = 0
        return np.asarray(spaces.flatten(self._env.observation_space, observations))

    def render(self) -> np.ndarray | None:
        """Around the first car that is still active."""
        images = self._env.render()
        if images is None:
            return None
        return images[int(np.argmax(self.core.state.agent_id > 0))]

    def close(self) -> None:
        self._env.close()

    def _update_agents(self) -> None:
        self.agents = [self.possible_agents[index] for index in np.flatnonzero(self.core.state.ending == 0)]

    def _by_agent(self, batch: Any) -> dict[str, Any]:
        return {agent: _row(batch, self.possible_agents.index(agent)) for agent in self.agents}
