"""What every periodic sensor of a lite server has."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from carla_rl.roads.town import Town
from carla_rl.server import blueprints, wire
from carla_rl.server.actor import CarlaActor
from carla_rl.server.projection import Projection
from carla_rl.sim.perspective import Atmosphere
from carla_rl.sim.sensors.view import SeenBodies

MAX_ATTRIBUTE = 1e9


class VisibleActors(NamedTuple):
    """Every body and open door."""

    seen: SeenBodies  # for a batch of one
    ids: np.ndarray  # of their actors


class SensorInput(NamedTuple):
    """What a sensor can measure at one tick."""

    matrix: np.ndarray  # (4, 4): from the sensor's frame to the world's
    dt: float  # the tick's length, s
    yaw_rate: float  # of the body that it is attached to, in radians a second
    boxes: Callable[[], np.ndarray]  # gives a BODY for everything that the RGB camera can see
    actors: Callable[[], VisibleActors]  # for the other cameras and the lidars
    light_states: Callable[[], np.ndarray]  # by stop line
    air: Atmosphere | None  # None while rendering is off


class Sensor(abc.ABC):
    """Configured by the attributes of its actor's blueprint."""

    TYPE: ClassVar[int]  # the sensor type in the header of its messages

    def __init__(self, actor: CarlaActor, town: Town, projection: Projection) -> None:
        defaults = {attribute.name: attribute.default for attribute in blueprints.ATTRIBUTES[actor.type_id]}
        _, _, attributes = actor.description
        self._attributes = defaults | {name: value for name, _, value in attributes}
        self._period = self._attribute("sensor_tick")
        self._seconds_since_due = math.inf
        self._set_up(town, projection)

    def _attribute(self, name: str, low: float = 0.0, high: float = MAX_ATTRIBUTE) -> float:
        value = float(self._attributes[name])
        if not low <= value <= high:
            raise wire.RpcError(f"the attribute {name} must be from {low:g} to {high:g}")
        return value

    def tick(self, dt: float, matrix: np.ndarray) -> bool:
        """Called at every tick, with the sensor's pose. Returns whether a measurement is due."""
        self._seconds_since_due += dt
        is_due = self._seconds_since_due >= self._period - 1e-6
        if is_due:
            self._seconds_since_due = 0.0
        return is_due

    @abc.abstractmethod
    def _set_up(self, town: Town, projection: Projection) -> None:
        """Reads the attributes of this kind of sensor."""

    @abc.abstractmethod
    def measure(self, inputs: SensorInput) -> bytes:
        """The payload of one message."""
