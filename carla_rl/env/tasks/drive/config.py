"""The [drive] table of a task file."""

from __future__ import annotations

from typing import Any, Literal

import pydantic

from carla_rl.env.config.task import TaskConfig
from carla_rl.settings import Settings, setting


class ScenariosConfig(Settings):
    """Where the routes and their scenarios come from, and whose rules end an episode."""

    routes_file: str = setting("", "A Leaderboard route file, or a folder of them; without one, routes are generated")
    route_ids: str = setting("", "Which of the file's routes to drive, as in 0,3-5; by default all")
    types: tuple[str, ...] = setting((), "The scenario types of generated routes; by default all that the town allows")
    count: int = setting(1, "Scenarios on each generated route", ge=1, le=100)
    background: bool = setting(True, "Whether a bubble of background traffic moves with the ego")
    parked: float = setting(0.3, "The share of parking places beside the route that have a car", ge=0, le=1)
    replay_failures: float = setting(
        0.0, "The share of training episodes that drive a route again on which one has lately failed", ge=0, le=0.95
    )
    leaderboard: Literal["1.0", "2.0", "2.1"] | None = setting(
        None, "With a version, no infraction ends an episode: it goes on to that Leaderboard's endings"
    )

    @property
    def traffic_goes_by_signs(self) -> bool:
        """In CARLA a limit belongs to the vehicle, so a route begins at 30 km/h, until the ego has passed a sign."""
        return bool(self.routes_file and self.leaderboard)

    @pydantic.field_validator("route_ids", "leaderboard", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        """People type 2.0, and 3 or [0, 3] for ids."""
        if isinstance(value, (list, tuple, range)):
            return ",".join(map(str, value))
        return str(value) if isinstance(value, (int, float)) else value

    @pydantic.model_validator(mode="after")
    def _check_source(self, info: pydantic.ValidationInfo) -> ScenariosConfig:
        if info.context:  # only a part so far
            return self
        if self.routes_file and (self.types or self.count != 1):
            raise ValueError("types and count are for generated routes; leave them out, or leave out routes_file")
        if self.route_ids and not self.routes_file:
            raise ValueError("route_ids selects among the routes of a file; give routes_file too")
        return self


class DriveConfig(TaskConfig):
    drive: ScenariosConfig
