"""Records a batch of another Gymnasium environment, an episode after another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from carla_rl.agents.spaces import Packed
from carla_rl.collect.plan import Job
from carla_rl.collect.tape import Tape
from carla_rl.env.config.external_env import cost_in
from carla_rl.evaluation.rollouts import reset_driver
from carla_rl.runs.datasets.chunks import EpisodeInfo, Recording
from carla_rl.runs.datasets.episodes import from_env
from carla_rl.runs.env_spec import ExternalEnvSpec


class ExternalRecorder:
    def __init__(self, job: Job) -> None:
        assert isinstance(job.recorded, ExternalEnvSpec)
        self._job = job
        self._space_spec = job.header.space_spec
        self._env = job.recorded.env.make()
        self._driver = job.make_driver(self._env)
        self._tape = Tape(job.header, worlds=1)
        self.towns: dict[str, str] = {}
        self.warnings: list[str] = []
        self.has_costs = False  # until a step has had one

    def close(self) -> None:
        self._env.close()

    def record(self, batch: int, report: Callable[[int], None]) -> list[Recording]:
        """Its episodes, in the order of their seeds. `report` is told the steps so far, after each."""
        first_seed = self._job.seed_of(batch)
        noise_generator = np.random.default_rng([first_seed, 2])
        self._env.action_space.seed(first_seed + 2**31)  # for the driver `random`; no episode has this seed
        recordings: list[Recording] = []
        steps = 0
        while steps < self._job.batch_steps:
            seed = first_seed + len(recordings)
            observation, _ = self._env.reset(seed=seed)
            reset_driver(self._driver)
            self._tape.append([0], self._pack(observation))
            ending = ""
            while not ending:
                observation, ending, success = self._step(observation, noise_generator)
                steps += 1
                report(steps)
            recordings.append(self._tape.take(0, EpisodeInfo(ending, success, seed)))
        return recordings

    def _step(self, observation: Any, noise_generator: np.random.Generator) -> tuple[Any, str, bool | None]:
        """Returns the next observation, the ending if there is one, and `is_success` if that is reported."""
        label = from_env(self._space_spec, self._driver(observation))
        action = self._job.noise.apply(label, self._space_spec, noise_generator)
        observation, reward, terminated, truncated, info = self._env.step(self._space_spec.to_env(action)[0])
        cost = cost_in(info)
        self.has_costs |= cost is not None
        self._tape.append(
            [0],
            self._pack(observation),
            action=action,
            label=label,
            reward=float(reward),
            cost=cost or 0.0,
            terminated=terminated,
            truncated=truncated,
            linked=True,
        )
        success = bool(info["is_success"]) if "is_success" in info else None
        if terminated:
            return observation, "terminated", success
        return observation, "truncated" if truncated else "", success

    def _pack(self, observation: Any) -> Packed:
        return self._space_spec.pack(self._space_spec.batch(observation)[0])
