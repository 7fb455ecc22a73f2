"""A top-down picture of one world: the road, the route, the trail, the signals and the road users."""

from __future__ import annotations

import math

import cv2
import numpy as np

from carla_rl.env.config.task import LotConfig
from carla_rl.env.state import EnvState
from carla_rl.env.tasks.parking import goals
from carla_rl.rendering.town import WHITE_PAINT, YELLOW_PAINT, Camera, Colour, dot, draw_town, fill, stroke
from carla_rl.roads.graph import SPACING
from carla_rl.roads.shapes import boxes, stop_line_outlines
from carla_rl.roads.town import LEVEL_GAP, Signal, Town
from carla_rl.sim.scene import Kind, Light

ROUTE = (45, 212, 191)
TRAIL = (251, 146, 60)
GOAL = (240, 244, 248)
EGO = (238, 242, 247)
GLASS = (30, 41, 59)
BRAKE_LIGHT = (255, 60, 60)
HEADLIGHT = (255, 238, 170)
ROAD_USERS = {Kind.VEHICLE: (96, 165, 250), Kind.WALKER: (244, 114, 182)}
LIGHTS = {Light.RED: (248, 82, 82), Light.YELLOW: (250, 204, 21), Light.GREEN: (74, 222, 128)}
METRES_HIGH = 44.0  # or the view's range, if that is more
WALKER_RADIUS = 0.4  # larger than life

# Parts of a car, in shares of its half length (ahead) and half width (right).
_BODY = np.array([(1, -0.5), (0.92, -0.8), (0.7, -0.9), (-0.8, -0.9), (-0.96, -0.78), (-1, -0.5)])
_BODY = np.concatenate([_BODY, _BODY[::-1] * (1, -1)])
_WINDOWS = np.array(
    [
        [(0.46, -0.7), (0.46, 0.7), (0.16, 0.58), (0.16, -0.58)],
        [(-0.46, -0.56), (-0.46, 0.56), (-0.68, 0.64), (-0.68, -0.64)],
    ]
)
_LAMPS = np.array(
    [[(0.99, side * 0.42), (0.93, side * 0.76), (0.88, side * 0.76), (0.92, side * 0.42)] for side in (-1, 1)]
)
_ARROW = np.array([1.2, -0.6 + 0.7j, -0.6 - 0.7j])
_OCTAGON = np.array([(math.cos(angle), math.sin(angle)) for angle in np.arange(0.5, 8) * math.pi / 4])


def draw_scene(
    town: Town, state: EnvState, row: int, size: tuple[int, int] = (512, 512), trail: np.ndarray | None = None
) -> np.ndarray:
    """uint8 (height, width, 3)."""
    bodies = state.scene.bodies[row]
    ego = state.scene.bodies[row, 0]
    lot = state.route_set.task.lot
    image, camera = (
        _draw_lot(town, lot, goals.bay_of(state)[[row]], size) if lot else _draw_route(town, state, row, size)
    )
    if trail is not None and len(trail) > 1:
        stroke(image, camera.pixels(np.stack([trail["x"], trail["y"]], 1))[None], TRAIL, 0.2 * camera.scale)

    _draw_signals(image, camera, town, state.scene.lights[row], ego["z"])

    others = bodies[1:][np.hypot(bodies["x"][1:] - camera.x, bodies["y"][1:] - camera.y) < 2 * size[1] / camera.scale]
    for body in others[others["kind"] == Kind.VEHICLE]:
        _draw_car(image, camera, body, ROAD_USERS[Kind.VEHICLE], braking=math.hypot(body["vx"], body["vy"]) < 0.5)
    for body in others[others["kind"] == Kind.WALKER]:
        dot(
            image,
            camera.pixels(np.array([body["x"], body["y"]])),
            WALKER_RADIUS * camera.scale,
            ROAD_USERS[Kind.WALKER],
        )
    _draw_car(
        image, camera, ego, EGO, braking=state.action[row, 0] * (np.sign(state.velocity[row, 0]) if lot else 1) < -0.02
    )
    return image


def _draw_route(town: Town, state: EnvState, row: int, size: tuple[int, int]) -> tuple[np.ndarray, Camera]:
    """The route points up, not the car, so that the car's weaving shows as its own."""
    place = state.frenet[row]
    ego = state.scene.bodies[row, 0]
    route = state.route_set.points[place["first"] : place["end"]]
    along = np.arange(len(route)) * SPACING
    around = place["s"] + np.linspace(-6, 10, 17)
    up = float(np.interp(around, along, route["yaw"]).mean())
    x, y = (float(np.interp(place["s"], along, route[axis])) for axis in "xy")
    metres = max(METRES_HIGH, state.route_set.task.view.range)
    lead = 0.2 * metres
    camera = Camera(x + lead * math.cos(up), y + lead * math.sin(up), size[1] / metres, *size, up)
    image = draw_town(town, camera, level=ego["z"])

    shown = route[(along > place["s"] - 40) & (along < place["s"] + 70) & (along <= place["goal"])]
    if len(shown) > 1:
        line = camera.pixels(np.stack([shown["x"], shown["y"]], 1))[None]
        band = image.copy()
        stroke(band, line, ROUTE, 2 * state.route_set.task.endings.max_offset * camera.scale)
        cv2.addWeighted(band, 0.2, image, 0.8, 0, image)
        stroke(image, line, ROUTE, 1)
    goal = route[[round(place["goal"] / SPACING)]]
    fill(image, camera.pixels(boxes(goal["x"], goal["y"], goal["yaw"], 0.2, goal["width"] / 2)), GOAL)
    return image, camera


def _draw_lot(town: Town, lot: LotConfig, bay: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, Camera]:
    """The whole lot, with its edge, its bays, and an arrow in the one to park in."""
    (origin, axis) = goals.frame(lot)
    (length, width) = goals.reach(lot)
    scale = min(size[0] / (2 * length + 4), size[1] / (2 * width + 10))
    camera = Camera(origin.real, origin.imag, scale, *size, math.radians(lot.centre[2] - 90))
    image = draw_town(town, camera, level=bay["z"][0])

    def pixels(points: np.ndarray) -> np.ndarray:
        return camera.pixels(np.stack([points.real, points.imag], -1))

    along = (np.arange(lot.bays + 1)[:, None] - lot.bays / 2) * lot.bay_width
    for side in (1j, -1j):
        stroke(image, pixels(origin + axis * (along + side * np.array([lot.aisle / 2, width]))), WHITE_PAINT, 2)
    corners = length * np.array([1, 1, -1, -1, 1]) + 1j * width * np.array([1, -1, -1, 1, 1])
    stroke(image, pixels(origin + axis * corners)[None], YELLOW_PAINT, 2)
    tinted = image.copy()
    fill(tinted, camera.pixels(boxes(bay["x"], bay["y"], bay["yaw"], lot.bay_depth / 2, lot.bay_width / 2)), ROUTE)
    cv2.addWeighted(tinted, 0.3, image, 0.7, 0, image)
    fill(image, pixels(bay["x"] + 1j * bay["y"] + np.exp(1j * bay["yaw"]) * _ARROW)[None], ROUTE)
    return image, camera


def _draw_signals(image: np.ndarray, camera: Camera, town: Town, lights: np.ndarray, level: float) -> None:
    """Stop lines in the colour of their light. That of a stop sign carries an octagon."""
    for light, colour in LIGHTS.items():
        lines = town.stop_lines[(lights == light) & (np.abs(town.stop_lines["z"] - level) < 2 * LEVEL_GAP)]
        fill(image, camera.pixels(stop_line_outlines(lines, 0.5)), colour)
        for sign in lines[lines["kind"] == Signal.STOP_SIGN]:
            for radius, paint in ((0.95, GOAL), (0.8, colour)):
                fill(image, camera.pixels(radius * _OCTAGON + (sign["x"], sign["y"]))[None], paint)


def _draw_car(image: np.ndarray, camera: Camera, body: np.ndarray, colour: Colour, braking: bool) -> None:
    cos = math.cos(body["yaw"])
    sin = math.sin(body["yaw"])
    frame = np.array([[cos, sin], [-sin, cos]]) * [[body["half_length"]], [body["half_width"]]]

    def part(shapes: np.ndarray, colour: Colour) -> None:
        fill(image, camera.pixels(shapes @ frame + (body["x"], body["y"])), colour)

    part(_BODY[None], colour)
    part(_WINDOWS, GLASS)
    part(_LAMPS, HEADLIGHT)
    part(-_LAMPS, BRAKE_LIGHT if braking else (150, 60, 60))
