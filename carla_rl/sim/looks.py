"""What each model looks like: a few painted boxes, which the camera, the videos and the review page all draw.

Ordinary cars and walkers have no parts here, since each picture has its own way to draw them.
"""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import numpy as np

from carla_rl.jit import kernel
from carla_rl.sim.models import MODELS
from carla_rl.sim.scene import BodyKind

SAME_CAR = 0.01  # m; a car whose size is no closer than this to a model's is drawn as the first model


class Paint(enum.Enum):
    """RGB."""

    WHITE = (240, 240, 236)
    GREY = (150, 156, 166)
    BLACK = (20, 22, 28)
    GLASS = (36, 46, 62)
    RED = (226, 46, 46)
    ORANGE = (249, 115, 22)
    YELLOW = (250, 214, 60)
    LIME = (163, 230, 53)
    GREEN = (60, 140, 96)
    BLUE = (40, 110, 255)
    NAVY = (44, 62, 140)
    DOOR = (96, 165, 250)
    DIRT = (146, 112, 78)
    STRAW = (214, 184, 110)
    SKIN = (232, 190, 160)


Span = tuple[float, float]


class Part(NamedTuple):
    """A box, in fractions of the body's half length, half width and whole height."""

    paint: Paint
    ahead: Span = (-1, 1)
    right: Span = (-1, 1)
    up: Span = (0, 1)


def _light_bar(ahead: Span, bottom: float) -> list[Part]:
    return [Part(Paint.RED, ahead, (-0.75, 0), (bottom, 1)), Part(Paint.BLUE, ahead, (0, 0.75), (bottom, 1))]


def _van(paint: Paint) -> list[Part]:
    """With a cab, and a light bar behind its windscreen."""
    return [
        Part(paint, up=(0.08, 0.5)),
        Part(Paint.GLASS, (0.6, 0.82), (-0.9, 0.9), (0.5, 0.8)),
        Part(paint, (-1, 0.6), up=(0.5, 0.9)),
        Part(Paint.WHITE, (0.36, 0.6), (-0.85, 0.85), (0.9, 0.92)),
        *_light_bar((0.4, 0.56), 0.92),
    ]


def _square(paint: Paint, half_side: float, up: Span) -> Part:
    return Part(paint, (-half_side, half_side), (-half_side, half_side), up)


_POLICE_CAR = [
    Part(Paint.NAVY, up=(0.1, 0.58)),
    Part(Paint.GLASS, (-0.6, 0.45), (-0.8, 0.8), (0.58, 0.86)),
    Part(Paint.WHITE, (-0.42, 0.22), (-0.8, 0.8), (0.86, 0.9)),
    *_light_bar((-0.16, 0.06), 0.9),
]
_AMBULANCE = [
    *_van(Paint.YELLOW),
    Part(Paint.RED, (-0.6, -0.1), (-0.2, 0.2), (0.9, 0.91)),
    Part(Paint.RED, (-0.425, -0.275), (-0.66, 0.66), (0.9, 0.91)),
]
_FIRE_ENGINE = [*_van(Paint.RED), Part(Paint.GREY, (-0.95, 0.28), (-0.3, 0.3), (0.9, 0.97))]
_CYCLIST = [
    Part(Paint.GREY, (-1, -0.2), (-0.15, 0.15), (0, 0.4)),
    Part(Paint.GREY, (0.2, 1), (-0.15, 0.15), (0, 0.4)),
    Part(Paint.NAVY, (-0.25, 0.1), (-0.55, 0.55), (0.18, 0.56)),
    Part(Paint.LIME, (0.2, 0.55), up=(0.6, 0.65)),
    Part(Paint.LIME, (-0.35, 0.2), (-0.8, 0.8), (0.56, 0.86)),
    Part(Paint.SKIN, (-0.05, 0.2), (-0.3, 0.3), (0.86, 1)),
]
_CONE = [
    _square(Paint.ORANGE, 1, (0, 0.08)),
    _square(Paint.ORANGE, 0.65, (0.08, 0.42)),
    _square(Paint.WHITE, 0.45, (0.42, 0.68)),
    _square(Paint.ORANGE, 0.27, (0.68, 1)),
]
_ARROW_BOARD = [
    Part(Paint.ORANGE, (-0.8, 0.8), (-0.6, 0.45), (0.05, 0.22)),
    Part(Paint.GREY, (-0.1, 0.1), (0.45, 1), (0.08, 0.13)),
    *(
        Part(paint, (-1 + 0.4 * stripe, -0.6 + 0.4 * stripe), (-1, -0.6), (0.1, 0.45))
        for stripe, paint in enumerate([Paint.RED, Paint.WHITE, Paint.RED, Paint.WHITE, Paint.RED])
    ),
    Part(Paint.BLACK, (-0.9, 0.9), (-0.68, -0.6), (0.45, 1)),
    Part(Paint.YELLOW, (-0.6, 0.6), (-0.72, -0.68), (0.68, 0.78)),
]
_WARNING_SIGN = [
    Part(Paint.GREY, (-0.7, -0.55), up=(0, 0.05)),
    Part(Paint.GREY, (0.55, 0.7), up=(0, 0.05)),
    Part(Paint.GREY, (-0.7, -0.55), (-0.08, 0.08), (0.05, 0.4)),
    Part(Paint.GREY, (0.55, 0.7), (-0.08, 0.08), (0.05, 0.4)),
    Part(Paint.RED, (-1, 1), (-0.2, 0.2), (0.4, 0.6)),
    Part(Paint.RED, (-0.66, 0.66), (-0.2, 0.2), (0.6, 0.8)),
    Part(Paint.RED, (-0.3, 0.3), (-0.2, 0.2), (0.8, 1)),
    Part(Paint.YELLOW, (-0.4, 0.4), (-0.4, 0.4), (0.48, 0.74)),
]
_DEBRIS = [
    Part(Paint.DIRT, (-1, 0.2), (-0.7, 0.3), (0, 0.5)),
    Part(Paint.DIRT, (-0.3, 0.6), (0, 1), (0, 0.7)),
    Part(Paint.DIRT, (0.4, 1), (-1, -0.3), (0, 0.6)),
    Part(Paint.GREY, (-0.3, 0), (-0.3, 0.1), (0.5, 1)),
]
_DOOR = [
    Part(Paint.DOOR, up=(0.25, 0.9)),
    Part(Paint.GLASS, (-1, 0.4), (-0.3, 0.3), (0.9, 1.3)),
    Part(Paint.DOOR, (-1, 0.4), up=(1.3, 1.35)),
]
_BY_KIND = {
    BodyKind.BICYCLE: _CYCLIST,
    BodyKind.EMERGENCY: _POLICE_CAR,
    BodyKind.STATIC: [Part(Paint.ORANGE)],
    BodyKind.DEBRIS: _DEBRIS,
    BodyKind.DOOR: _DOOR,
}
_BY_BLUEPRINT = {
    "vehicle.ford.ambulance": _AMBULANCE,
    "vehicle.carlamotors.firetruck": _FIRE_ENGINE,
    "static.prop.constructioncone": _CONE,
    "static.prop.trafficwarning": _ARROW_BOARD,
    "static.prop.warningaccident": _WARNING_SIGN,
    "static.prop.warningconstruction": _WARNING_SIGN,
    "static.prop.vendingmachine": [Part(Paint.RED, up=(0, 0.95)), _square(Paint.WHITE, 0.6, (0.95, 1))],
    "static.prop.advertisement": [Part(Paint.GREY, (-0.8, 0.8), up=(0, 0.2)), Part(Paint.WHITE, up=(0.2, 1))],
    "static.prop.container": [Part(Paint.GREEN, up=(0, 0.9)), _square(Paint.GREY, 0.75, (0.9, 1))],
    "static.prop.foodcart": [
        Part(Paint.GREY, (-0.85, 0.85), (-0.9, 0.9), (0.05, 0.75)),
        Part(Paint.WHITE, up=(0.75, 0.85)),
        Part(Paint.ORANGE, (-0.3, 0.3), (-0.7, 0.7), (0.85, 1)),
    ],
    "static.prop.busstoplb": [
        Part(Paint.GLASS, (0.85, 1), up=(0, 0.93)),
        Part(Paint.GLASS, right=(-1, -0.93), up=(0, 0.93)),
        Part(Paint.GLASS, right=(0.93, 1), up=(0, 0.93)),
        Part(Paint.GREY, up=(0.93, 1)),
    ],
    "static.prop.haybalelb": [Part(Paint.STRAW)],
}

LOOKS = tuple(
    sorted(_BY_BLUEPRINT.get(model.blueprint, _BY_KIND.get(model.kind, [])), key=lambda part: part.up[1])
    for model in MODELS
)
"""The parts of each model, lowest first, which is the order to draw them in from above."""

_SIZES = np.array([(model.kind, model.half_length, model.half_width) for model in MODELS], float)


def models_of(bodies: np.ndarray) -> np.ndarray:
    """The model to draw each BODY as: that of its kind which is nearest in size. A scene does not name models."""
    return _nearest_models(bodies, _SIZES, int(BodyKind.VEHICLE))


def sketch_rows(bodies: np.ndarray, with_models: bool) -> np.ndarray:
    """What the review page draws each BODY from: x, y, yaw and kind, and perhaps half length, half width and model."""
    columns = [bodies[field] for field in ("x", "y", "yaw", "kind")]
    if with_models:
        columns += [bodies["half_length"], bodies["half_width"], models_of(bodies)]
    return np.stack(columns, 1)


@kernel
def _nearest_models(bodies: np.ndarray, sizes: np.ndarray, car_kind: int) -> np.ndarray:
    models = np.zeros(len(bodies), np.int64)
    for slot, body in enumerate(bodies):
        least_error = SAME_CAR if body.kind == car_kind else math.inf
        for model in range(len(sizes)):
            if sizes[model, 0] != body.kind:
                continue
            error = abs(sizes[model, 1] - body.half_length) + abs(sizes[model, 2] - body.half_width)
            if error < least_error:
                least_error = error
                models[slot] = model
    return models
