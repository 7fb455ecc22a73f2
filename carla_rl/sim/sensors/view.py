"""All that a batch of sensors can see, with CARLA's semantic tags."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from carla_rl.roads.town import Town
from carla_rl.sim.looks import Paint
from carla_rl.sim.sensors import boxes, scenery
from carla_rl.sim.sensors.quads import Quads
from carla_rl.sim.sensors.tags import MODEL_TAGS, Tag

_WHEELS = boxes.material_of(Paint.GREY)  # the rest of a two-wheeler's look is its rider


class SeenBodies(NamedTuple):
    """Each array is (sensors, slots). Unless `heights` and `tags` are given, they are those of the nearest models."""

    bodies: np.ndarray  # BODY
    heights: np.ndarray | None = None
    tags: np.ndarray | None = None


class View(NamedTuple):
    poses: np.ndarray  # (sensors, 4, 4)
    layers: list[Quads]  # in the order to draw them, the bodies last
    owners: np.ndarray  # for each quad of the last layer, the index of its body in the flattened batch


def view_of(town: Town, poses: np.ndarray, seen: SeenBodies, with_paint: bool = False) -> View:
    layers = [scenery.solids_of(town).near(poses)]
    if scenery.has_terrain(town):
        layers.append(scenery.terrain_near(poses, layers[0]))
    if with_paint:
        layers.append(scenery.paint_of(town).near(poses))

    body_boxes, models = boxes.of_bodies(poses, seen.bodies, seen.heights)
    owners = body_boxes.owners
    tags = MODEL_TAGS[models[owners]] if seen.tags is None else seen.tags.ravel()[owners]
    is_two_wheeler = (tags == Tag.BICYCLE.value) | (tags == Tag.MOTORCYCLE.value)
    tags[is_two_wheeler & (body_boxes.materials != _WHEELS)] = Tag.RIDER.value
    num_faces = len(boxes.FACES)
    layers.append(Quads.in_turn(boxes.faces(body_boxes.shapes), tags.repeat(num_faces), num_faces * body_boxes.bounds))
    return View(poses, layers, owners.repeat(num_faces))
