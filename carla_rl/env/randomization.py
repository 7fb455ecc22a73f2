"""What differs from episode to episode besides the starts: the car, and the weather."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from carla_rl.env.config.task import TaskConfig
from carla_rl.sim import vehicle
from carla_rl.sim.scene import JITTER_SIZE, EpisodeWeather
from carla_rl.sim.settings import RandomizationConfig, VehicleConfig, WeatherConfig


class EpisodeRandomizer:
    """Draws no random number for what a task does not vary."""

    def __init__(self, task: TaskConfig, evaluating: bool) -> None:
        self._weather = task.weather
        self._car = vehicle.traits(task.vehicle)
        spread = RandomizationConfig() if evaluating else task.randomise
        shares = {"drag": spread.drag, "steering_lag": spread.lag, "shift_gap": 0.0}
        reach = self._car * [shares.get(name, spread.gains) for name in VehicleConfig.model_fields]
        gap = spread.shift_gap * np.array([name == "shift_gap" for name in VehicleConfig.model_fields])
        self._least = self._car - reach
        self._most = self._car + reach + gap
        self._varies = spread != RandomizationConfig()
        self.has_own_car = self._varies or task.vehicle != VehicleConfig()
        self.has_weather = task.weather != WeatherConfig() or bool(task.cameras(evaluating))

    def cars(self, generators: Sequence[np.random.Generator]) -> np.ndarray:
        """The traits of a car for each generator."""
        return np.array([each.uniform(self._least, self._most) if self._varies else self._car for each in generators])

    def sky(self, generator: np.random.Generator) -> EpisodeWeather:
        presets = self._weather.presets
        jitter = self._weather.jitter
        preset = presets[generator.integers(len(presets)) if len(presets) > 1 else 0]
        return EpisodeWeather(
            preset, tuple(generator.uniform(-jitter, jitter, JITTER_SIZE).tolist()) if jitter else (0.0,) * JITTER_SIZE
        )
