"""Domain randomization: what differs from episode to episode besides the starts. That is the car and the weather."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from carla_rl.env.config.task import TaskConfig
from carla_rl.sim import vehicle
from carla_rl.sim.config import RandomizationConfig, VehicleConfig, WeatherConfig
from carla_rl.sim.scene import JITTER_SIZE, EpisodeWeather


class EpisodeRandomizer:
    """Draws no random number for what a task does not vary. Only training varies the car."""

    def __init__(self, task: TaskConfig, evaluating: bool) -> None:
        config = RandomizationConfig() if evaluating else task.randomise
        self._weather = task.weather
        self._car = vehicle.parameter_vector(task.vehicle)
        self._varies_car = config != RandomizationConfig()
        self.has_own_car = self._varies_car or task.vehicle != VehicleConfig()
        self.has_weather = task.weather != WeatherConfig() or bool(task.cameras(evaluating))

        parameters = list(VehicleConfig.model_fields)
        fractions = {"drag": config.drag, "steering_lag": config.lag, "shift_gap": 0.0}
        spread = self._car * [fractions.get(name, config.gains) for name in parameters]
        self._lowest = self._car - spread
        self._highest = self._car + spread
        self._highest[parameters.index("shift_gap")] += config.shift_gap

    def draw_cars(self, generators: Sequence[np.random.Generator]) -> np.ndarray:
        """The `vehicle.parameter_vector` of a car for each generator."""
        if not self._varies_car:
            return np.array([self._car for _ in generators])
        return np.array([generator.uniform(self._lowest, self._highest) for generator in generators])

    def draw_weather(self, generator: np.random.Generator) -> EpisodeWeather:
        presets = self._weather.presets
        preset = presets[generator.integers(len(presets))] if len(presets) > 1 else presets[0]
        bound = self._weather.jitter
        jitter = generator.uniform(-bound, bound, JITTER_SIZE) if bound else np.zeros(JITTER_SIZE)
        return EpisodeWeather(preset, tuple(jitter.tolist()))
