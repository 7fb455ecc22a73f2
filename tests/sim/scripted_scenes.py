"""Builds scripted bodies for tests."""

import numpy as np

from carla_rl.sim.models import MODEL_NUMBERS, MODELS
from carla_rl.sim.scene import START, BodyKind, ScriptedBodies, bodies_at

CAR = "vehicle.lincoln.mkz_2020"
LANE_Y = 2.0  # in Grid, the centre of a lane that runs east from x = 12 to x = 108


def ego_starts(worlds=1, x=30.0, speed=0.0):
    starts = np.zeros((worlds, 1), START)
    starts["x"] = x
    starts["y"] = LANE_Y
    starts["speed"] = speed
    starts["kind"] = BodyKind.VEHICLE
    return starts


def put(scripted, slot, blueprint, x, y=LANE_Y, world=0, **fields):
    """Gives the slot a new actor, and returns its body."""
    model = MODELS[MODEL_NUMBERS[blueprint]]
    scripted.bodies[world, slot] = 0
    body = scripted.bodies[world, slot]
    sizes = {"half_length": model.half_length, "half_width": model.half_width}
    for name, value in {"kind": model.kind, "x": x, "y": y, **sizes, **fields}.items():
        body[name] = value
    scripted.models[world, slot] = MODEL_NUMBERS[blueprint]
    scripted.serials[world, slot] += 1
    return body


def throttle(value, worlds=1):
    return np.tile([value, 0.0, 0.0], (worlds, 1, 1))


def ego_behind(blueprint, gap=10.0, **fields):
    """The BODY of an ego and of one model ahead of it."""
    scripted = ScriptedBodies.empty(1, 1)
    put(scripted, 0, blueprint, x=30.0 + gap, **fields)
    return np.concatenate([bodies_at(ego_starts()[0]), scripted.bodies[0]])
