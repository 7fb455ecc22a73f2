"""An episode's weather, as CARLA takes it."""

from __future__ import annotations

from typing import Any

import carla

from carla_rl.sim.scene import EpisodeWeather

_FIELDS = [name for name, value in vars(carla.WeatherParameters).items() if isinstance(value, property)]
_SPREAD = {  # how far each may stray, and its bounds
    "sun_azimuth_angle": (180, -360, 720),
    "sun_altitude_angle": (20, -90, 90),
    "cloudiness": (40, 0, 100),
    "fog_density": (20, 0, 100),
    "wetness": (40, 0, 100),
}


def parameters(sky: EpisodeWeather) -> Any:
    preset = getattr(carla.WeatherParameters, sky.preset)  # shared by the whole process, so it is copied
    weather = carla.WeatherParameters()
    for name in _FIELDS:
        setattr(weather, name, getattr(preset, name))
    for (name, (spread, least, most)), stray in zip(_SPREAD.items(), sky.jitter, strict=True):
        if stray:
            value = min(max(getattr(preset, name) + spread * stray, least), most)
            setattr(weather, name, value % 360 if name == "sun_azimuth_angle" else value)
    return weather
