"""The settings of the ego's car and sensors, and of the weather."""

from __future__ import annotations

import itertools
import math
import os
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

import pydantic

from carla_rl.errors import CarlaRLError, unknown
from carla_rl.files import expand_path
from carla_rl.settings import Settings, read_toml, setting

LINCOLN = "vehicle.lincoln*"
PRESETS = (
    "ClearNoon",
    "CloudyNoon",
    "WetNoon",
    "WetCloudyNoon",
    "ClearSunset",
    "CloudySunset",
    "WetSunset",
    "WetCloudySunset",
    "ClearNight",
    "CloudyNight",
    "WetNight",
    "WetCloudyNight",
    "SoftRainNoon",
    "HardRainNoon",
    "SoftRainSunset",
    "HardRainSunset",
    "SoftRainNight",
    "HardRainNight",
    "MidRainyNoon",
    "MidRainSunset",
    "MidRainyNight",
    "DustStorm",
)
"""The names of CARLA's weather presets."""


class VehicleConfig(Settings):
    """How a car differs from the measured Lincoln. A vehicle file holds these keys."""

    throttle: float = setting(1.0, "Multiplies the acceleration that the throttle adds to coasting", ge=0.1, le=5)
    brake: float = setting(1.0, "Multiplies the deceleration that the brake adds to coasting", ge=0.1, le=5)
    drag: float = setting(1.0, "Multiplies the deceleration of coasting", ge=0, le=5)
    steering: float = setting(1.0, "Multiplies the steering angle", ge=0.1, le=2)
    steering_lag: float = setting(0.15, "The steering's time constant, s", ge=0.01, le=2)
    shift_gap: float = setting(0.0, "Time without drive at each upshift, s", ge=0, le=2)
    gearing: float = setting(1.0, "Multiplies the speeds at which the car shifts gear", ge=0.3, le=3)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_file(cls, value: Any) -> Any:
        """Accepts the path of a vehicle file in place of the values."""
        if isinstance(value, (str, os.PathLike)):
            return cls.read(expand_path(value)).as_dict()
        return value

    @classmethod
    def read(cls, path: Path) -> VehicleConfig:
        values = read_toml(path, "vehicle file")
        if not values:
            raise CarlaRLError(f"the vehicle file {path} sets nothing. `carla-rl calibrate` writes one.")
        return cls.parse(values, str(path))


class RandomizationConfig(Settings):
    """Domain randomisation: how far each training episode's car may be from the task's. All are drawn uniformly."""

    gains: float = setting(0.0, "Fraction by which throttle, brake, steering and gearing each vary", ge=0, le=0.8)
    drag: float = setting(0.0, "Fraction by which the drag varies", ge=0, le=1)
    lag: float = setting(0.0, "Fraction by which the steering lag varies", ge=0, le=0.9)
    shift_gap: float = setting(0.0, "The most that is added to the time without drive at upshifts, s", ge=0, le=2)


class CameraConfig(Settings):
    """A camera on the ego. The defaults are the mounting of ManUtdMoon/Gym-Carla."""

    BLUEPRINT: ClassVar[str] = "sensor.camera.rgb"

    width: int = setting(96, "The image's width, pixels", ge=16, le=2048)
    height: int = setting(48, "The image's height, pixels", ge=16, le=2048)
    fov: float = setting(110.0, "The camera's horizontal field of view, degrees", ge=10, le=170)
    x: float = setting(1.8, "The camera's distance ahead of the car's centre, m", ge=-50, le=50)
    z: float = setting(1.5, "The camera's height, m", gt=0, le=100)
    pitch: float = setting(-10.0, "The camera's pitch; below 0 is down, degrees", ge=-90, le=90)


CHASE = CameraConfig(width=800, height=360, fov=90, x=-8.0, z=3.5, pitch=-12.0)  # follows the ego, for videos

SemanticClass = Literal[
    "road", "markings", "sidewalks", "vehicles", "walkers", "props", "lights", "signs", "terrain", "scenery", "sky",
]  # fmt: skip


class SemanticConfig(CameraConfig):
    """The semantic camera, whose image has one plane for each class."""

    BLUEPRINT: ClassVar[str] = "sensor.camera.semantic_segmentation"

    fov: float = setting(90.0, "The camera's horizontal field of view, degrees", ge=10, le=170)
    classes: tuple[SemanticClass, ...] = setting(
        get_args(SemanticClass)[:6], "The image's planes, in order", min_length=1
    )

    @pydantic.model_validator(mode="after")
    def _check_classes(self) -> SemanticConfig:
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("classes names a class twice; list each once")
        return self


class DepthConfig(CameraConfig):
    """The depth camera, whose image is logarithmic between two depths."""

    BLUEPRINT: ClassVar[str] = "sensor.camera.depth"

    fov: float = setting(90.0, "The camera's horizontal field of view, degrees", ge=10, le=170)
    near: float = setting(1.0, "The depth that is shown as 255, m", ge=0.05, le=100)
    far: float = setting(80.0, "The depth that is shown as 0, m", ge=1, le=120)

    @pydantic.model_validator(mode="after")
    def _check_depths(self) -> DepthConfig:
        if self.near >= self.far:
            raise ValueError(f"near ({self.near:g}) must be less than far ({self.far:g})")
        return self


class LidarConfig(Settings):
    """The lidar and the histogram of its points. The lasers' defaults are those that the Leaderboard prescribes."""

    BLUEPRINT: ClassVar[str] = "sensor.lidar.ray_cast"

    size: int = setting(64, "Side of the histogram, cells", ge=16, le=2048)
    range: float = setting(32.0, "Side of the histogram, m", ge=8, le=512)
    behind: float = setting(6.0, "How much of that lies behind the car's centre, m", ge=0, le=512)
    heights: tuple[float, ...] = setting(
        (0.2, 3.0), "The top of each plane, above the car's underside, m", min_length=1
    )
    x: float = setting(0.0, "The lidar's distance ahead of the car's centre, m", ge=-50, le=50)
    z: float = setting(2.5, "The lidar's height, m", gt=0, le=100)
    channels: int = setting(64, "How many lasers it has", ge=1, le=256)
    points: int = setting(60_000, "Rays in one turn, of all lasers together", ge=256, le=500_000)
    upper_fov: float = setting(10.0, "The elevation of the top laser, degrees", ge=-90, le=90)
    lower_fov: float = setting(-30.0, "The elevation of the bottom laser, degrees", ge=-90, le=90)
    dropoff: float = setting(0.45, "The share of rays that is lost at random", ge=0, lt=1)
    noise: float = setting(0.0, "Standard deviation of a point's distance, m", ge=0, le=1)

    @property
    def reach(self) -> float:
        """The lasers' range: to the furthest corner of the histogram, from as far below the car as it reaches above."""
        lengthwise = max(abs(self.range - self.behind - self.x), abs(self.behind + self.x))
        return math.hypot(lengthwise, self.range / 2, self.z + abs(self.heights[-1]))

    @pydantic.model_validator(mode="after")
    def _check_consistent(self) -> LidarConfig:
        if self.behind >= self.range:
            raise ValueError(f"behind ({self.behind:g}) leaves nothing ahead; make it less than range ({self.range:g})")
        if any(lower >= upper for lower, upper in itertools.pairwise(self.heights)):
            raise ValueError("heights must rise from each plane to the next")
        if self.lower_fov > self.upper_fov:
            raise ValueError(f"lower_fov ({self.lower_fov:g}) must not be above upper_fov ({self.upper_fov:g})")
        return self


SensorConfig = CameraConfig | LidarConfig


class WeatherConfig(Settings):
    """The weather on a server."""

    presets: tuple[str, ...] = setting(("ClearNoon",), "CARLA's presets, one drawn for each episode; or all")
    jitter: float = setting(0.0, "How far the sun, clouds, fog and wetness vary from the preset", ge=0, le=1)

    @pydantic.field_validator("presets")
    @classmethod
    def _expand_presets(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        """Checks the names, spells them as CARLA does, and expands "all"."""
        choices = [*PRESETS, "all"]
        if not names:
            raise ValueError(unknown("weather", "", choices))
        by_lower_case = {preset.lower(): preset for preset in PRESETS}
        presets: list[str] = []
        for name in names:
            if name.lower() == "all":
                presets.extend(PRESETS)
            elif name.lower() in by_lower_case:
                presets.append(by_lower_case[name.lower()])
            else:
                raise ValueError(unknown("weather", name, choices))
        return tuple(presets)
