"""The vehicles, walkers and props that scenarios use, with the sizes of CARLA's blueprints.

The sizes are the bounding boxes that Scenic recorded from CARLA 0.9.15 and 0.9.16, which agree (BerkeleyLearnVerify/
Scenic, `src/scenic/simulators/carla/_blueprintData.py`). The door's size and place are estimates.

A prop's yaw is its actor's, and few face along it. The two warning signs face to their right, and the arrow board
(`trafficwarning`) to its left; that follows from how ScenarioRunner turns them towards the traffic.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from carla_rl.sim.scene import BODY, CAR_EXTENTS, WALKER_EXTENTS, BodyKind

DOOR_HINGE = 0.4  # how far ahead of a car's centre it is, as a fraction of the half length
DOOR_ANGLE = math.radians(60)  # by which a door opens


class Model(NamedTuple):
    blueprint: str
    kind: BodyKind
    half_length: float  # along its yaw, m
    half_width: float
    half_height: float

    @property
    def extents(self) -> tuple[float, float, float]:
        return self.half_length, self.half_width, self.half_height


MODELS = (
    Model("vehicle.lincoln.mkz_2020", BodyKind.VEHICLE, *CAR_EXTENTS),
    Model("vehicle.dodge.charger_2020", BodyKind.VEHICLE, 2.504, 0.941, 0.767),
    Model("vehicle.ford.crown", BodyKind.VEHICLE, 2.683, 0.900, 0.787),
    Model("vehicle.mercedes.coupe_2020", BodyKind.VEHICLE, 2.337, 0.906, 0.721),
    Model("vehicle.mini.cooper_s_2021", BodyKind.VEHICLE, 2.276, 1.049, 0.884),
    Model("vehicle.nissan.patrol_2021", BodyKind.VEHICLE, 2.783, 1.075, 1.023),
    Model("vehicle.audi.tt", BodyKind.VEHICLE, 2.091, 0.997, 0.693),
    Model("vehicle.tesla.model3", BodyKind.VEHICLE, 2.396, 1.082, 0.744),
    Model("vehicle.mini.cooper_s", BodyKind.VEHICLE, 1.903, 0.985, 0.738),
    Model("vehicle.dodge.charger_police_2020", BodyKind.EMERGENCY, 2.619, 0.965, 0.819),
    Model("vehicle.ford.ambulance", BodyKind.EMERGENCY, 3.183, 1.176, 1.216),
    Model("vehicle.carlamotors.firetruck", BodyKind.EMERGENCY, 4.234, 1.446, 1.914),
    Model("vehicle.bh.crossbike", BodyKind.BICYCLE, 0.755, 0.433, 0.806),
    Model("vehicle.diamondback.century", BodyKind.BICYCLE, 0.828, 0.291, 0.810),
    Model("vehicle.gazelle.omafiets", BodyKind.BICYCLE, 0.922, 0.330, 0.888),
    Model("walker.pedestrian.0001", BodyKind.WALKER, *WALKER_EXTENTS),
    Model("static.prop.constructioncone", BodyKind.STATIC, 0.172, 0.172, 0.293),
    Model("static.prop.trafficwarning", BodyKind.STATIC, 1.187, 1.435, 1.785),
    Model("static.prop.warningaccident", BodyKind.STATIC, 0.653, 0.528, 0.930),
    Model("static.prop.warningconstruction", BodyKind.STATIC, 0.653, 0.528, 0.930),
    Model("static.prop.vendingmachine", BodyKind.STATIC, 0.436, 0.551, 1.054),
    Model("static.prop.advertisement", BodyKind.STATIC, 0.775, 0.143, 1.221),
    Model("static.prop.container", BodyKind.STATIC, 0.966, 0.506, 0.857),
    Model("static.prop.foodcart", BodyKind.STATIC, 1.142, 2.319, 1.787),
    Model("static.prop.busstoplb", BodyKind.STATIC, 0.947, 1.938, 1.369),
    Model("static.prop.haybalelb", BodyKind.STATIC, 0.624, 0.597, 0.597),
    Model("static.prop.dirtdebris01", BodyKind.DEBRIS, 0.929, 0.757, 0.074),
    Model("static.prop.dirtdebris02", BodyKind.DEBRIS, 0.929, 0.757, 0.074),
    Model("door", BodyKind.DOOR, 0.55, 0.06, 0.5),  # an open front door of the car beside it; it has no blueprint
)
"""Checkpoints hold their numbers, so only append."""

MODEL_NUMBERS = {model.blueprint: number for number, model in enumerate(MODELS)}


def _extents(blueprint: str) -> tuple[float, float, float]:
    return MODELS[MODEL_NUMBERS[blueprint]].extents


VOLKSWAGEN_T2_EXTENTS = (2.221, 0.887, 0.994)
PARKED_MESHES = "/Game/Carla/Static/Car/4Wheeled/ParkedVehicles/"
PARKED_EXTENTS = {
    "Charger": _extents("vehicle.dodge.charger_2020"),
    "FordCrown": _extents("vehicle.ford.crown"),
    "Lincoln": _extents("vehicle.lincoln.mkz_2020"),
    "MercedesCCC": _extents("vehicle.mercedes.coupe_2020"),
    "Mini2021": _extents("vehicle.mini.cooper_s_2021"),
    "NissanPatrol2021": _extents("vehicle.nissan.patrol_2021"),
    "TeslaM3": _extents("vehicle.tesla.model3"),
    "VolkswagenT2": VOLKSWAGEN_T2_EXTENTS,
}
"""For each folder of PARKED_MESHES that the Leaderboard uses, the box of the vehicle that its mesh shows."""


def parked_extents(mesh_path: str) -> tuple[float, float, float] | None:
    """Half the length, width and height of one of the Leaderboard's parked cars, at a scale of 1."""
    folder, _, _ = mesh_path.removeprefix(PARKED_MESHES).partition("/")
    return PARKED_EXTENTS.get(folder) if mesh_path.startswith(PARKED_MESHES) else None


def open_door_of(car: np.void, side: int) -> np.void:
    """The BODY of a car's open front door, whose yaw points to its hinge. `side` is -1 for left and 1 for right."""
    model = MODELS[MODEL_NUMBERS["door"]]
    ahead = DOOR_HINGE * car["half_length"] - model.half_length * math.cos(DOOR_ANGLE)
    right = side * (car["half_width"] + model.half_length * math.sin(DOOR_ANGLE))
    door = np.zeros(1, BODY)[0]
    door["x"] = car["x"] + ahead * math.cos(car["yaw"]) - right * math.sin(car["yaw"])
    door["y"] = car["y"] + ahead * math.sin(car["yaw"]) + right * math.cos(car["yaw"])
    door["z"] = car["z"] + ahead * car["slope"]
    door["yaw"] = car["yaw"] - side * DOOR_ANGLE
    door["half_length"] = model.half_length
    door["half_width"] = model.half_width
    door["kind"] = BodyKind.DOOR
    return door
