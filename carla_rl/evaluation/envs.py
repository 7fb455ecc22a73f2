"""A task across all of its towns."""

from __future__ import annotations

from collections.abc import Callable

from carla_rl.env.config.task import TaskConfig
from carla_rl.env.gym_env import DrivingVectorEnv, make_vector_env
from carla_rl.evaluation.rollouts import Driver, drive
from carla_rl.runs.episode import Episode
from carla_rl.sim.carla.address import Server

MOST_WORLDS = 100

Heartbeat = Callable[..., None]
"""Says that work goes on; with `connecting=True`, that a server may now take long."""


class EvalEnvs:
    """Drives a set number of episodes, shared evenly among a task's towns."""

    def __init__(
        self, task: TaskConfig, server: Server | None, episodes: int, heartbeat: Heartbeat = lambda **_: None
    ) -> None:
        self._task = task
        self._server = server
        self._episodes = episodes
        self._heartbeat = heartbeat
        self._open: tuple[int, DrivingVectorEnv] | None = None

    def env(self, town: int) -> DrivingVectorEnv:
        """Stays open until another town is needed, since an idle Unreal server would render at full speed."""
        if self._open is None or self._open[0] != town:
            self.close()
            self._heartbeat(connecting=True)
            worlds = 1 if self._server else min(len(self._numbers(town)), MOST_WORLDS)
            self._open = town, make_vector_env(self._task, town, self._server, worlds * self._task.num_agents, "eval")
        return self._open[1]

    def _numbers(self, town: int) -> range:
        return range(town, self._episodes, len(self._task.towns))

    def drive(
        self, make_driver: Callable[[DrivingVectorEnv], Driver], first_seed: int, leaderboard: str | None = None
    ) -> list[Episode]:
        episodes = []
        for town in range(min(len(self._task.towns), self._episodes)):
            env = self.env(town)
            episodes += drive(env, make_driver(env), first_seed, self._numbers(town), self._heartbeat, leaderboard)
        return episodes

    def close(self) -> None:
        if self._open is not None:
            (_, env) = self._open
            self._open = None
            env.close()
