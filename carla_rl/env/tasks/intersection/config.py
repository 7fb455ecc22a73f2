"""The [intersection] table of a task file."""

from __future__ import annotations

import pydantic

from carla_rl.env.config.task import TaskConfig
from carla_rl.settings import Settings, setting

MAX_AGENTS = 4  # one for each arm of a crossroads


class ApproachConfig(Settings):
    """Several learning cars approach one junction, each on an arm of its own."""

    min_cars: int = setting(2, "The least number of cars in an episode", ge=2, le=MAX_AGENTS)
    max_cars: int = setting(4, "The greatest number; a junction of three arms takes three", ge=2, le=MAX_AGENTS)
    distance: float = setting(30.0, "How far from the junction's centre they start, m", ge=20, le=200)
    spread: float = setting(2.0, "How much that distance varies either way, m", ge=0, le=100)

    @pydantic.model_validator(mode="after")
    def _check_order(self) -> ApproachConfig:
        if self.min_cars > self.max_cars:
            raise ValueError(f"min_cars ({self.min_cars}) is above max_cars ({self.max_cars}); raise that")
        return self


class IntersectionConfig(TaskConfig):
    intersection: ApproachConfig
