"""A route's weather: mostly fair daylight, with some rain, fog, low sun and night."""

from __future__ import annotations

import random

from carla_rl.roads.leaderboard.route_file import DEFAULT_WEATHER

RAIN_CHANCE = 0.2
FOG_CHANCE = 0.1
NIGHT_CHANCE = 0.1


def draw_weather(rng: random.Random) -> tuple[dict[str, float], ...]:
    """The same at the route's start and at its end."""
    rain = rng.uniform(20, 100) if rng.random() < RAIN_CHANCE else 0.0
    drawn = {
        "cloudiness": max(rain, 5 + 75 * rng.random() ** 2),
        "precipitation": rain,
        "precipitation_deposits": rain * rng.uniform(0.5, 1),
        "wetness": rain * rng.uniform(0.5, 1),
        "wind_intensity": rng.uniform(5, 20 + 0.8 * rain),
        "sun_azimuth_angle": rng.uniform(0, 360),
        "sun_altitude_angle": rng.uniform(-90, -10) if rng.random() < NIGHT_CHANCE else rng.uniform(5, 90),
        "fog_density": rng.uniform(10, 60) if rng.random() < FOG_CHANCE else 2.0,
    }
    weather = DEFAULT_WEATHER | {name: float(round(value)) for name, value in drawn.items()}
    return tuple({"route_percentage": percentage, **weather} for percentage in (0.0, 100.0))
