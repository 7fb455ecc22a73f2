"""Records a batch of a driving task. A world whose episode has ended takes the next, so none waits for the slowest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.utils import seeding

from carla_rl.collect.plan import Job
from carla_rl.collect.tape import Tape
from carla_rl.env import termination
from carla_rl.env.config.task import policy_io_settings
from carla_rl.env.simulation.simulated_core import make_core
from carla_rl.env.simulation.task_view import TaskView
from carla_rl.env.tasks.missing_features import missing_features
from carla_rl.evaluation.routes.driving import FULL_BRAKE, act
from carla_rl.runs.datasets.chunks import EpisodeInfo, Recording
from carla_rl.runs.datasets.episodes import from_env
from carla_rl.runs.env_spec import TaskEnvSpec
from carla_rl.sim.carla.address import ServerAddress


class TaskRecorder:
    """Drives batches in one town, on its training routes."""

    def __init__(self, job: Job, town: int, server: ServerAddress | None) -> None:
        assert job.simulated is not None
        assert isinstance(job.recorded, TaskEnvSpec)
        assert isinstance(job.seen, TaskEnvSpec)
        task = job.simulated
        self._job = job
        self._space_spec = job.header.space_spec
        self._agents = task.kind.num_agents
        rows = job.worlds * self._agents
        self._core = make_core(task.kind, rows, task.towns[town] if town else None, server, "train")
        try:
            self._recorded = TaskView(self._core, job.recorded.task)
            recorded_io = policy_io_settings(job.recorded.task.as_dict())
            is_same = policy_io_settings(job.seen.task.as_dict()) == recorded_io
            self._seen = self._recorded if is_same else TaskView(self._core, job.seen.task)
            self._driver: Any = job.make_driver(self._seen)
        except BaseException:
            self.close()
            raise
        self.towns = {self._core.town.name: self._core.town.digest}
        self.warnings = missing_features(task, self._core.town)
        self.has_costs = True

        self._tape = Tape(job.header, job.worlds)
        self._generators = [np.random.default_rng(0) for _ in range(rows)]
        self._seeds = [0 for _ in range(job.worlds)]  # of each world's episode
        self._active = np.zeros(rows, bool)  # the agents whose steps are being recorded
        self._endings = np.zeros(rows, int)  # of the agents that have finished; 0 for an absent one
        self._successes = np.zeros(rows, bool)
        self._observation: Any = None  # the recorded one

    def close(self) -> None:
        self._core.simulator.close()

    def record(self, batch: int, report: Callable[[int], None]) -> list[Recording]:
        """Its episodes, in the order of their seeds. `report` is told the steps so far, after each."""
        next_seed = self._job.seed_of(batch)
        noise_generator = np.random.default_rng([next_seed, 2])
        finished: dict[int, Recording] = {}  # by seed
        free = list(range(self._job.worlds))
        steps = 0
        while True:
            if free and steps < self._job.batch_steps:
                self._start(free, next_seed)
                next_seed += len(free)
            if not self._active.any():
                return [finished[seed] for seed in sorted(finished)]
            steps += int(np.count_nonzero(self._active))
            free = self._step(noise_generator)
            finished.update((self._seeds[world], self._take(world)) for world in free)
            report(steps)

    def _rows_of(self, world: int) -> range:
        return range(world * self._agents, (world + 1) * self._agents)

    def _busy_worlds(self) -> np.ndarray:
        return np.asarray(self._active.reshape(-1, self._agents).any(1))

    def _start(self, worlds: list[int], first_seed: int) -> None:
        starting = np.zeros_like(self._active)
        for seed, world in enumerate(worlds, first_seed):
            self._seeds[world] = seed
            for row in self._rows_of(world):
                starting[row] = True
                self._generators[row] = seeding.np_random(seed)[0]
                if hasattr(self._driver, "seed_world"):
                    self._driver.seed_world(row, seed * self._agents + row % self._agents)
        self._core.reset(np.flatnonzero(starting), self._generators)
        if hasattr(self._driver, "reset"):
            self._driver.reset(None if starting.all() else starting)
        self._active |= starting & (self._core.state.ending == 0)
        self._endings[starting] = 0
        self._observation = self._recorded.observe()
        self._tape.append(worlds, self._space_spec.pack(self._observation))

    def _step(self, noise_generator: np.random.Generator) -> list[int]:
        """Returns the worlds whose episodes have ended."""
        core = self._core
        active = self._active
        was_busy = self._busy_worlds()
        core.state.ending[~np.repeat(was_busy, self._agents)] = termination.HALTED  # the expert does not plan for them
        label = self._ask_driver()
        action = self._job.noise.apply(label, self._space_spec, noise_generator)
        pedal_and_steer = self._recorded.kind.action_set.decode(self._space_spec.to_env(action), active.shape)
        core.step(np.where(active[:, None], pedal_and_steer, FULL_BRAKE))

        terminated, truncated = core.terminated_and_truncated()
        self._observation = self._recorded.observe()
        self._tape.append(
            np.flatnonzero(was_busy).tolist(),
            self._space_spec.pack(self._observation),
            action=action,
            label=label,
            reward=core.reward(),
            cost=core.kind.cost(core.state),
            terminated=terminated,
            truncated=truncated,
            linked=active,
        )
        ended = active & (terminated | truncated)
        if not ended.any():
            return []
        self._endings[ended] = core.state.ending[ended]
        self._successes[ended] = core.kind.succeeded(core.state)[ended]
        self._active = active & ~ended
        return np.flatnonzero(was_busy & ~self._busy_worlds()).tolist()

    def _ask_driver(self) -> np.ndarray:
        """Its actions, as the nearest ones of those that are recorded."""
        observation = self._observation if self._seen is self._recorded else self._seen.observe()
        pedal_and_steer = act(self._seen, self._driver, observation, self._active)
        return from_env(self._space_spec, self._recorded.kind.action_set.encode(pedal_and_steer))

    def _take(self, world: int) -> Recording:
        """Several cars succeed if all do. Their ending is that of one that failed, if any did."""
        cars = [row for row in self._rows_of(world) if self._endings[row]]
        shown = min(cars, key=lambda row: (self._successes[row], self._endings[row] == termination.HALTED))
        scenarios = self._core.scenarios
        info = EpisodeInfo(
            ending=termination.NAMES[self._endings[shown]],
            success=bool(self._successes[cars].all()),
            seed=self._seeds[world],
            town=self._core.town.name,
            route=int(scenarios.numbers[world]) if scenarios else None,
        )
        return self._tape.take(world, info)
