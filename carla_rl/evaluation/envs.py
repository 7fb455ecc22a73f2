"""The evaluation environments of a task: one for each of its towns."""

from __future__ import annotations

from collections.abc import Callable

from carla_rl.env.config.task import TaskConfig
from carla_rl.env.gym_env import DrivingVectorEnv, make_vector_env
from carla_rl.evaluation.rollouts import Driver, drive
from carla_rl.runs.episode import Episode
from carla_rl.sim.carla.address import ServerAddress

MAX_WORLDS = 100

Heartbeat = Callable[..., None]
"""Says that work goes on; with `connecting=True`, that a server may now take long."""


class EvalEnvs:
    """Drives a set number of episodes, shared evenly among a task's towns."""

    def __init__(
        self,
        task: TaskConfig,
        server: ServerAddress | None,
        episodes: int,
        heartbeat: Heartbeat = lambda **_: None,
        split: str = "test",
        is_batched: bool = True,
    ) -> None:
        self._task = task
        self._server = server
        self._episodes = episodes
        self._split = split
        self._max_worlds = MAX_WORLDS if is_batched and not server else 1
        self._heartbeat = heartbeat
        self._env: DrivingVectorEnv | None = None
        self._town = 0  # of `_env`

    def env(self, town: int) -> DrivingVectorEnv:
        """Stays open until another town is needed, since an idle Unreal server would render at full speed."""
        if self._env is None or self._town != town:
            self.close()
            self._heartbeat(connecting=True)
            worlds = min(len(self._episode_numbers(town)), self._max_worlds)
            self._env = make_vector_env(
                self._task, town, self._server, worlds * self._task.kind.num_agents, self._split
            )
            self._town = town
        return self._env

    def _episode_numbers(self, town: int) -> range:
        return range(town, self._episodes, len(self._task.towns))

    def drive(
        self, make_driver: Callable[[DrivingVectorEnv], Driver], first_seed: int, leaderboard: str | None = None
    ) -> list[Episode]:
        episodes = []
        for town in range(min(len(self._task.towns), self._episodes)):
            env = self.env(town)
            numbers = self._episode_numbers(town)
            episodes += drive(env, make_driver(env), first_seed, numbers, self._heartbeat, leaderboard)
        return episodes

    def close(self) -> None:
        env = self._env
        self._env = None  # first, since closing may fail
        if env is not None:
            env.close()
