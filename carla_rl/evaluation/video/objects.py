"""The panel of a video for `obs="objects"`. It is drawn from the observation's numbers alone."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from carla_rl.env.obs.features import DISTANCE_SCALE, SPEED_SCALE
from carla_rl.env.obs.objects import lanes, road_users, route, signals
from carla_rl.rendering.scene import EGO, LIGHTS, ROAD_USERS, ROUTE
from carla_rl.rendering.town import YELLOW_PAINT, Camera, Colour, draw_polylines, fill_circle, fill_polygons
from carla_rl.rendering.widgets import CHART_BACKGROUND, MUTED, TEXT, draw_text
from carla_rl.sim.looks import Paint
from carla_rl.sim.scene import CAR_EXTENTS, BodyKind, Light

VIEW = 88.0  # the panel's side, m
BEHIND = 22.0  # of which this much lies behind the ego
MIN_HALF_SIZE = 0.6  # a walker or a cone is drawn larger than life, m
ARROW_SECONDS = 1.0
EDGE = 4  # pixels from the panel's edge to the dot of a body beyond it
MIN_SIDE_FOR_TEXT = 200
LEGAL_LANES = (78, 104, 160)

KIND_COLOURS = {
    "vehicle": ROAD_USERS[BodyKind.VEHICLE],
    "walker": ROAD_USERS[BodyKind.WALKER],
    "prop": Paint.ORANGE.value,
    "bicycle": (192, 132, 252),
    "emergency": Paint.RED.value,
    "door": TEXT,
}
_CORNERS = np.array([1 + 1j, 1 - 1j, -1 - 1j, -1 + 1j])


class _Panel:
    """Places are complex numbers in the ego's axes: metres ahead, plus 1j times metres to the right."""

    def __init__(self, side: int, route_numbers: np.ndarray) -> None:
        self.image = np.full((side, side, 3), CHART_BACKGROUND, np.uint8)
        self._camera = Camera(VIEW / 2 - BEHIND, 0.0, side / VIEW, side, side, up=0.0)
        lateral, heading_error = route_numbers[: route.ERRORS]
        heading = -heading_error / route.HEADING_GAIN
        ahead, right, turn, _ = route_numbers[route.ERRORS :].reshape(len(route.LOOKAHEAD), -1).T
        self._distances = np.append(0.0, route.LOOKAHEAD)
        self._headings = heading + np.append(0.0, turn)
        self.route = np.append(-1j * lateral * np.exp(1j * heading), (ahead + 1j * right) * route.LOOKAHEAD)

    def pixels(self, places: np.ndarray | complex) -> np.ndarray:
        return self._camera.pixels(np.stack([np.real(places), np.imag(places)], -1))

    def line(self, places: np.ndarray, colour: Colour, width: int) -> None:
        draw_polylines(self.image, self.pixels(places)[None], colour, width)

    def across_route(self, distance: float, left: float, right: float, colour: Colour, width: int) -> None:
        """A line between two offsets from the route, that far along it."""
        if distance > self._distances[-1]:
            return
        direction = np.exp(1j * np.interp(distance, self._distances, self._headings))
        centre = np.interp(distance, self._distances, self.route) + min(distance, 0.0) * direction
        self.line(centre + 1j * direction * np.array([left, right]), colour, width)

    def box(self, centre: complex, direction: complex, length: float, width: float, colour: Colour) -> None:
        corners = _CORNERS.real * max(length / 2, MIN_HALF_SIZE) + 1j * _CORNERS.imag * max(width / 2, MIN_HALF_SIZE)
        fill_polygons(self.image, self.pixels(centre + direction * corners)[None], colour)


def draw_objects(image: np.ndarray, x: int, y: int, side: int, observation: Mapping[str, np.ndarray]) -> None:
    """Draws the first of a batch from above, in a square, with the ego heading up."""
    own = {key: values[0] for key, values in observation.items()}
    panel = _Panel(side, own["route"])
    _draw_lanes(panel, own["lanes"])
    panel.line(panel.route, ROUTE, 1)
    signal = dict(zip(signals.NAMES, own["signal"].tolist(), strict=True))
    _draw_signals(panel, signal)
    rows = own["objects"][own["mask"] > 0]
    for row in rows[::-1]:
        _draw_body(panel, dict(zip(road_users.COLUMNS, row.tolist(), strict=True)))
    panel.box(0j, 1 + 0j, 2 * CAR_EXTENTS[0], 2 * CAR_EXTENTS[1], EGO)
    if side >= MIN_SIDE_FOR_TEXT:
        draw_text(panel.image, 6, side - 20, f"{len(rows)} of {len(own['mask'])} rows", 12, MUTED)
        limit = f"limit {signal['limit'] * SPEED_SCALE:.0f} m/s"
        draw_text(panel.image, side - 6, side - 20, limit, 12, MUTED, align=1)
    image[y : y + side, x : x + side] = panel.image


def _draw_lanes(panel: _Panel, numbers: np.ndarray) -> None:
    """Each cross-section is a bar: yellow for oncoming lanes, blue for the other legal ones, and grey for its own."""
    sections = numbers.reshape(len(lanes.LOOKAHEAD), -1)[:, : len(lanes.EDGES)] * lanes.WIDTH_SCALE
    colours = (YELLOW_PAINT, LEGAL_LANES, MUTED)
    for distance, edges in zip(lanes.LOOKAHEAD, sections, strict=True):
        for depth, colour in enumerate(colours):
            panel.across_route(distance, edges[depth], edges[-1 - depth], colour, 2)


def _draw_signals(panel: _Panel, signal: Mapping[str, float]) -> None:
    lines = [
        ("red", "to_light", Light.RED),
        ("yellow", "to_light", Light.YELLOW),
        ("green", "to_light", Light.GREEN),
        ("stop_sign", "to_stop_sign", Light.RED),
        ("stop_sign_served", "to_stop_sign", Light.GREEN),
    ]
    for flag, distance, light in lines:
        if signal[flag]:
            panel.across_route(signal[distance] * DISTANCE_SCALE, -2.5, 2.5, LIGHTS[light], 3)


def _draw_body(panel: _Panel, row: Mapping[str, float]) -> None:
    """A box, with a line as long as it moves in ARROW_SECONDS. One beyond the panel is a dot at its edge."""
    colour = next(colour for kind, colour in KIND_COLOURS.items() if row[kind])
    centre = complex(row["ahead"], row["right"]) * DISTANCE_SCALE
    pixel = panel.pixels(centre)
    side = len(panel.image)
    if not ((pixel >= 0) & (pixel < side)).all():
        fill_circle(panel.image, pixel.clip(EDGE, side - EDGE), 2, colour)
        return
    direction = complex(row["cos"], row["sin"])
    panel.line(centre + direction * np.array([0, row["speed"] * SPEED_SCALE * ARROW_SECONDS]), colour, 1)
    panel.box(centre, direction, row["length"] * road_users.SIZE_SCALE, row["width"] * road_users.SIZE_SCALE, colour)
