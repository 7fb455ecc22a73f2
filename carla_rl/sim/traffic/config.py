"""The settings of the background traffic."""

from __future__ import annotations

from typing import Literal

from carla_rl.settings import Settings, setting
from carla_rl.sim.scene import ActorCounts

DENSITIES = {"empty": (0, 0), "regular": (20, 50), "dense": (100, 250)}  # NoCrash's vehicles and walkers in Town01


class TrafficConfig(Settings):
    """The cars, walkers and signals that share the road with the ego."""

    density: Literal["empty", "regular", "dense"] = setting("empty", "0 cars and 0 walkers, 20 and 50, or 100 and 250")
    vehicles: int | None = setting(None, "Cars, instead of the density's; fewer start if space is short", ge=0, le=2000)
    walkers: int | None = setting(None, "Walkers, instead of the density's; they need sidewalks", ge=0, le=5000)
    placement: Literal["town", "route", "crossing"] = setting(
        "town", "Traffic starts anywhere; keeps around the route; or has its cars on their way to cross the route"
    )
    reach: float = setting(100.0, "How far from the route, or from its crossings, such cars are, m", ge=20, le=1000)
    leader: bool = setting(False, "A car drives the route ahead of the ego, and brakes now and then")
    speed: float = setting(8.0, "The other cars' desired speeds are spread around this, m/s", ge=1, le=40)
    crossing_every: float = setting(150.0, "Mean distance that a walker goes before crossing the road, m", ge=2)
    signals: bool = setting(False, "Whether traffic lights and stop signs are in force")
    green_seconds: float = setting(10.0, "How long each phase of a light is green, s", ge=2, le=600)
    driver: Literal["ours", "manager"] = setting("ours", "Who drives the cars: our model, or CARLA's Traffic Manager")

    @property
    def actor_counts(self) -> ActorCounts:
        vehicles, walkers = DENSITIES[self.density]
        if self.vehicles is not None:
            vehicles = self.vehicles
        if self.walkers is not None:
            walkers = self.walkers
        managed = vehicles if self.driver == "manager" else 0
        return ActorCounts(1 + self.leader + vehicles, walkers, managed=managed)

    @property
    def is_empty(self) -> bool:
        """Whether the ego is alone, with nothing to obey."""
        return self.actor_counts.size == 1 and not self.signals
