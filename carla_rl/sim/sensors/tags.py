"""CARLA's semantic tags, as they have been numbered since 0.9.14."""

from __future__ import annotations

import enum

import numpy as np

from carla_rl.sim.models import MODELS, Model
from carla_rl.sim.scene import BodyKind


class Tag(enum.IntEnum):
    """The values of `carla.CityObjectLabel`."""

    NONE = 0
    ROADS = 1
    SIDEWALKS = 2
    BUILDINGS = 3
    WALLS = 4
    FENCES = 5
    POLES = 6
    TRAFFIC_LIGHT = 7
    TRAFFIC_SIGNS = 8
    VEGETATION = 9
    TERRAIN = 10
    SKY = 11
    PEDESTRIANS = 12
    RIDER = 13
    CAR = 14
    TRUCK = 15
    BUS = 16
    TRAIN = 17
    MOTORCYCLE = 18
    BICYCLE = 19
    STATIC = 20
    DYNAMIC = 21
    OTHER = 22
    WATER = 23
    ROAD_LINES = 24
    GROUND = 25
    BRIDGE = 26
    RAIL_TRACK = 27
    GUARD_RAIL = 28


_BY_KIND = {
    BodyKind.WALKER: Tag.PEDESTRIANS,
    BodyKind.BICYCLE: Tag.BICYCLE,
    BodyKind.STATIC: Tag.DYNAMIC,
    BodyKind.DEBRIS: Tag.DYNAMIC,
}
_TRUCKS = ("vehicle.ford.ambulance", "vehicle.carlamotors.firetruck")


def tag_of(model: Model) -> Tag:
    """For one of MODELS. Unreal takes it from the folder of the actor's mesh, so a prop's is an estimate."""
    return Tag.TRUCK if model.blueprint in _TRUCKS else _BY_KIND.get(model.kind, Tag.CAR)


MODEL_TAGS = np.array([tag_of(model) for model in MODELS], np.uint8)
