"""Converts an episode's weather to `carla.WeatherParameters`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import carla

from carla_rl.errors import CarlaRLError, unknown
from carla_rl.sim.scene import EpisodeWeather


class _Jitter(NamedTuple):
    """How one weather parameter is randomised."""

    max_change: float
    low: float
    high: float


_FIELDS = [name for name, value in vars(carla.WeatherParameters).items() if isinstance(value, property)]
_JITTERS = {  # in the order of EpisodeWeather.jitter
    "sun_azimuth_angle": _Jitter(180, low=-360, high=720),
    "sun_altitude_angle": _Jitter(20, low=-90, high=90),
    "cloudiness": _Jitter(40, low=0, high=100),
    "fog_density": _Jitter(20, low=0, high=100),
    "wetness": _Jitter(40, low=0, high=100),
}


def parameters_from(values: Mapping[str, float]) -> Any:
    """The fields that `values` leaves out have CARLA's defaults."""
    parameters = carla.WeatherParameters()
    for name, value in values.items():
        if name not in _FIELDS:
            raise CarlaRLError(unknown("weather parameter", name, _FIELDS))
        setattr(parameters, name, float(value))
    return parameters


def preset_parameters(weather: EpisodeWeather) -> Any:
    """The preset's parameters, with the jitter added."""
    preset = getattr(carla.WeatherParameters, weather.preset)  # shared by the whole process, so it is copied
    parameters = parameters_from({name: getattr(preset, name) for name in _FIELDS})
    for (name, jitter), amount in zip(_JITTERS.items(), weather.jitter, strict=True):
        if amount == 0:
            continue
        value = getattr(preset, name) + jitter.max_change * amount
        value = min(max(value, jitter.low), jitter.high)
        if name == "sun_azimuth_angle":
            value %= 360
        setattr(parameters, name, value)
    return parameters
