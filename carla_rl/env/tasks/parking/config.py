"""The [lot] table of a task file."""

from __future__ import annotations

from carla_rl.env.config.task import TaskConfig
from carla_rl.settings import Settings, setting


class LotConfig(Settings):
    """A parking lot: an aisle with a row of bays on each side. The goal is to stop in one of them."""

    centre: tuple[float, float, float] = setting((0.0, 0.0, 0.0), "The aisle's middle: x, y and yaw in degrees")
    bays: int = setting(8, "Bays in each row", ge=1, le=50)
    bay_width: float = setting(3.0, "Width of each bay, m", ge=2.3, le=10)
    bay_depth: float = setting(6.0, "Depth of each bay, m", ge=5.2, le=15)
    aisle: float = setting(10.0, "The width between the rows, m", ge=6, le=50)
    backwards: float = setting(0.5, "Fraction of the goals that face the aisle, so that the car backs in", ge=0, le=1)
    max_distance: float = setting(0.5, "Greatest distance from the bay's centre that counts as parked, m", gt=0, le=5)
    max_heading: float = setting(10.0, "Greatest heading error that counts as parked, degrees", gt=0, le=90)
    max_speed: float = setting(0.5, "Greatest speed that counts as parked, m/s", gt=0, le=5)


class ParkingConfig(TaskConfig):
    lot: LotConfig
