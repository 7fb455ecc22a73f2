"""Road users, props and signals from above. Each function draws on an RGB image, in place."""

from __future__ import annotations

import math

import numpy as np

from carla_rl.rendering.town import Camera, Colour, draw_polylines, fill_circle, fill_polygons
from carla_rl.roads.shapes import stop_line_outlines
from carla_rl.roads.town import LEVEL_GAP, Signal, Town
from carla_rl.sim.looks import LOOKS, models_of
from carla_rl.sim.scene import BodyKind, Light

ROUTE = (45, 212, 191)
TRAIL = (251, 146, 60)
GOAL = (240, 244, 248)
EGO = (238, 242, 247)
GLASS = (30, 41, 59)
HEADLIGHT = (255, 238, 170)
TAIL_LIGHT = (150, 60, 60)
BRAKE_LIGHT = (255, 60, 60)
ROAD_USERS = {BodyKind.VEHICLE: (96, 165, 250), BodyKind.WALKER: (244, 114, 182)}
LIGHTS = {Light.RED: (248, 82, 82), Light.YELLOW: (250, 204, 21), Light.GREEN: (74, 222, 128)}

WALKER_RADIUS = 0.4  # larger than life, m
STANDING_SPEED = 0.5  # other cars show brake lights below this, m/s

# Parts of a car, in fractions of its half length (ahead) and half width (right).
_LEFT_SIDE = np.array([(1, -0.56), (0.92, -0.89), (0.7, -1), (-0.8, -1), (-0.96, -0.87), (-1, -0.56)])
_BODY = np.concatenate([_LEFT_SIDE, _LEFT_SIDE[::-1] * (1, -1)])
_WINDOWS = np.array(
    [
        [(0.46, -0.78), (0.46, 0.78), (0.16, 0.64), (0.16, -0.64)],
        [(-0.46, -0.62), (-0.46, 0.62), (-0.68, 0.71), (-0.68, -0.71)],
    ]
)
_LAMPS = np.array(
    [[(0.99, side * 0.47), (0.93, side * 0.84), (0.88, side * 0.84), (0.92, side * 0.47)] for side in (-1, 1)]
)
_OCTAGON = np.array([(math.cos(angle), math.sin(angle)) for angle in np.arange(0.5, 8) * math.pi / 4])


def draw_trail(image: np.ndarray, camera: Camera, bodies: np.ndarray) -> None:
    if len(bodies) > 1:
        line = camera.pixels(np.stack([bodies["x"], bodies["y"]], 1))
        draw_polylines(image, line[None], TRAIL, 0.2 * camera.scale)


def draw_signals(image: np.ndarray, camera: Camera, town: Town, lights: np.ndarray, level: float) -> None:
    """Stop lines near that height, in the colour of their light. That of a stop sign is white, with an octagon."""
    is_near = np.hypot(town.stop_lines["x"] - camera.x, town.stop_lines["y"] - camera.y) < camera.radius
    shown = np.flatnonzero(is_near & (np.abs(town.stop_lines["z"] - level) < 2 * LEVEL_GAP))
    for light, colour in LIGHTS.items():
        lines = town.stop_lines[shown[lights[shown] == light]]
        is_sign = lines["kind"] == Signal.STOP_SIGN
        fill_polygons(image, camera.pixels(stop_line_outlines(lines[~is_sign], 0.5)), colour)
        fill_polygons(image, camera.pixels(stop_line_outlines(lines[is_sign], 0.5)), GOAL)
        for sign in lines[is_sign]:
            right = np.array([-math.sin(sign["yaw"]), math.cos(sign["yaw"])])
            centre = (sign["x"], sign["y"]) + right * sign["width"] / 2  # at the lane's edge, where no car hides it
            fill_polygons(image, camera.pixels(0.95 * _OCTAGON + centre)[None], GOAL)
            fill_polygons(image, camera.pixels(0.8 * _OCTAGON + centre)[None], colour)


def draw_road_users(image: np.ndarray, camera: Camera, bodies: np.ndarray, ego_is_braking: bool) -> None:
    """`bodies` has the ego first."""
    others = bodies[1:]
    distances = np.hypot(others["x"] - camera.x, others["y"] - camera.y)
    others = others[distances < 2 * camera.height / camera.scale]
    _draw_looks(image, camera, others, BodyKind.DEBRIS, BodyKind.STATIC, BodyKind.DOOR)
    for car in others[others["kind"] == BodyKind.VEHICLE]:
        standing = math.hypot(car["vx"], car["vy"]) < STANDING_SPEED
        _draw_car(image, camera, car, ROAD_USERS[BodyKind.VEHICLE], braking=standing)
    _draw_looks(image, camera, others, BodyKind.EMERGENCY, BodyKind.BICYCLE)
    for walker in others[others["kind"] == BodyKind.WALKER]:
        centre = camera.pixels(np.array([walker["x"], walker["y"]]))
        fill_circle(image, centre, WALKER_RADIUS * camera.scale, ROAD_USERS[BodyKind.WALKER])
    _draw_car(image, camera, bodies[0], EGO, ego_is_braking)


def _draw_looks(image: np.ndarray, camera: Camera, bodies: np.ndarray, *kinds: BodyKind) -> None:
    """Draws the bodies of these kinds, each kind over the one before."""
    for kind in kinds:
        chosen = bodies[bodies["kind"] == kind]
        if not len(chosen):
            continue
        for body, model in zip(chosen, models_of(chosen), strict=True):
            for part in LOOKS[model]:
                back, front = part.ahead
                left, right = part.right
                corners = np.array([[(back, left), (front, left), (front, right), (back, right)]])
                _draw_part(image, camera, body, corners, part.paint.value)


def _draw_car(image: np.ndarray, camera: Camera, body: np.ndarray, colour: Colour, braking: bool) -> None:
    _draw_part(image, camera, body, _BODY[None], colour)
    _draw_part(image, camera, body, _WINDOWS, GLASS)
    _draw_part(image, camera, body, _LAMPS, HEADLIGHT)
    _draw_part(image, camera, body, -_LAMPS, BRAKE_LIGHT if braking else TAIL_LIGHT)


def _draw_part(image: np.ndarray, camera: Camera, body: np.ndarray, shapes: np.ndarray, colour: Colour) -> None:
    """`shapes` are in fractions of the body's half length and half width."""
    cos = math.cos(body["yaw"])
    sin = math.sin(body["yaw"])
    axes = np.array([[cos, sin], [-sin, cos]]) * [[body["half_length"]], [body["half_width"]]]
    fill_polygons(image, camera.pixels(shapes @ axes + (body["x"], body["y"])), colour)
