"""The settings of the ego's car and cameras, and of the weather."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import pydantic

from carla_rl.errors import CarlaRLError, unknown
from carla_rl.settings import Settings, read_toml, setting

LINCOLN = "vehicle.lincoln*"
PRESETS = (
    *(f"{sky}{time}" for time in ("Noon", "Sunset", "Night") for sky in ("Clear", "Cloudy", "Wet", "WetCloudy")),
    *(f"{rain}Rain{time}" for time in ("Noon", "Sunset", "Night") for rain in ("Soft", "Hard")),
    *("MidRainyNoon", "MidRainSunset", "MidRainyNight", "DustStorm"),
)


class VehicleConfig(Settings):
    """How a car differs from the measured Lincoln. A vehicle file holds these keys."""

    throttle: float = setting(1.0, "Multiplies what the throttle adds to coasting", ge=0.1, le=5)
    brake: float = setting(1.0, "Multiplies what the brake takes from coasting", ge=0.1, le=5)
    drag: float = setting(1.0, "Multiplies the deceleration of coasting", ge=0, le=5)
    steering: float = setting(1.0, "Multiplies the steering angle", ge=0.1, le=2)
    steering_lag: float = setting(0.15, "The steering's time constant, s", ge=0.01, le=2)
    shift_gap: float = setting(0.0, "Time without drive at each change up, s", ge=0, le=2)
    gearing: float = setting(1.0, "Multiplies the speeds of those changes", ge=0.3, le=3)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_file(cls, value: Any) -> Any:
        return cls.read(Path(value).expanduser()).as_dict() if isinstance(value, (str, os.PathLike)) else value

    @classmethod
    def read(cls, path: Path) -> VehicleConfig:
        if not (values := read_toml(path, "vehicle file")):
            raise CarlaRLError(f"the vehicle file {path} sets nothing. `carla-rl calibrate` writes one.")
        return cls.parse(values, str(path))


class RandomizationConfig(Settings):
    """How far each training episode's car may be from the task's. All are drawn uniformly."""

    gains: float = setting(0.0, "Share by which throttle, brake, steering and gearing each vary", ge=0, le=0.8)
    drag: float = setting(0.0, "Share by which the drag varies", ge=0, le=1)
    lag: float = setting(0.0, "Share by which the steering lag varies", ge=0, le=0.9)
    shift_gap: float = setting(0.0, "The most that is added to the gap at gear changes, s", ge=0, le=2)


class CameraConfig(Settings):
    """A camera on the ego. The defaults are the mounting of ManUtdMoon/Gym-Carla."""

    width: int = setting(96, "Of the camera's picture, pixels", ge=16, le=2048)
    height: int = setting(48, "Of the camera's picture, pixels", ge=16, le=2048)
    fov: float = setting(110.0, "Its horizontal field of view, degrees", ge=10, le=170)
    x: float = setting(1.8, "How far ahead of the car's centre it is, m", ge=-50, le=50)
    z: float = setting(1.5, "Its height, m", gt=0, le=100)
    pitch: float = setting(-10.0, "Its tilt; below 0 is down, degrees", ge=-90, le=90)


CHASE = CameraConfig(width=800, height=360, fov=90, x=-8.0, z=3.5, pitch=-12.0)


class WeatherConfig(Settings):
    presets: tuple[str, ...] = setting(("ClearNoon",), "CARLA's presets, one drawn for each episode; or all")
    jitter: float = setting(0.0, "How far the sun, clouds, fog and wetness stray from the preset", ge=0, le=1)

    @pydantic.field_validator("presets")
    @classmethod
    def _known(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        known = {name.lower(): (name,) for name in PRESETS} | {"all": PRESETS}
        for name in names or ("",):
            if name.lower() not in known:
                raise ValueError(unknown("weather", name, [*PRESETS, "all"]))
        return tuple(preset for name in names for preset in known[name.lower()])
