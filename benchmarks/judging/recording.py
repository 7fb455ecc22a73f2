"""What was recorded of a drive under the official evaluator. Units are metres, seconds and radians."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured

from carla_rl.files import check_format

FORMAT = 1
ABOVE_GROUND = 20.0  # the evaluator keeps an actor 50 m or more below the road until it is needed, m

TICK = np.dtype(
    [("frame", "i8")]
    + [(name, "f8") for name in ("seconds", "speed_limit", "throttle", "steer", "brake")]
    + [("scenario_is_running", "?")]
)
BODY = np.dtype([("tick", "i8"), ("id", "i8")] + [(name, "f8") for name in ("x", "y", "z", "yaw", "vx", "vy")])


class Actor(NamedTuple):
    id: int
    type_id: str
    role: str  # "hero", "background", or that of a scenario's actor
    half_length: float
    half_width: float


class Collision(NamedTuple):
    frame: int
    other_id: int  # 0 for scenery
    type_id: str


@dataclasses.dataclass(frozen=True)
class Recording:
    ticks: np.ndarray  # TICK, 20 a second
    bodies: np.ndarray  # BODY: every vehicle, walker and prop at every tick, in the order of the ticks
    actors: dict[int, Actor]
    ego_id: int
    collisions: list[Collision]  # from a sensor of our own
    light_ids: list[str]  # OpenDRIVE's
    lights: np.ndarray  # (ticks, lights): a `carla.TrafficLightState`
    route: np.ndarray  # (n, 4): x, y, z and yaw of the evaluator's dense route

    @staticmethod
    def load(file: Path | str) -> Recording:
        with np.load(file) as arrays:
            about = json.loads(arrays["about"].item())
            check_format(about["format"], FORMAT, str(file))
            return Recording(
                ticks=unstructured_to_structured(arrays["ticks"], TICK),
                bodies=unstructured_to_structured(arrays["bodies"], BODY),
                actors={row[0]: Actor(*row) for row in about["actors"]},
                ego_id=about["ego_id"],
                collisions=[Collision(*row) for row in about["collisions"]],
                light_ids=about["light_ids"],
                lights=arrays["lights"],
                route=arrays["route"],
            )

    def track(self, actor_id: int) -> np.ndarray:
        """An actor's BODY at each tick at which it existed."""
        return self.bodies[self.bodies["id"] == actor_id]

    @property
    def ego(self) -> np.ndarray:
        return self.track(self.ego_id)

    def background(self) -> np.ndarray:
        ids = [actor.id for actor in self.actors.values() if actor.role == "background"]
        return self.bodies[np.isin(self.bodies["id"], ids)]

    def scenario_bodies(self) -> np.ndarray:
        """Those of the scenario's actors, while they are above ground. The evaluator's parked cars are left out."""
        ids = [
            actor.id
            for actor in self.actors.values()
            if actor.role not in ("hero", "background") and actor.type_id != "static.prop.mesh"
        ]
        bodies = self.bodies[np.isin(self.bodies["id"], ids)]
        return bodies[bodies["z"] > self.ego["z"][bodies["tick"]] - ABOVE_GROUND]

    @property
    def has_triggered(self) -> bool:
        """The evaluator's flag may be left over from the route before, so it must have risen."""
        return bool((np.diff(self.ticks["scenario_is_running"].astype(int)) > 0).any())
