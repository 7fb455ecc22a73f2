"""An actor of a lite server, and how it is described to clients."""

from __future__ import annotations

import dataclasses
from typing import Any

from carla_rl.server import physics_control, wire
from carla_rl.server.bodies import EXTENTS
from carla_rl.sim.scene import Kind

TAGS = {Kind.VEHICLE: 14, Kind.WALKER: 12}
ROAD_TAG = 1
NOWHERE = [[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]]
ROAD_RECORD = [0, 0, [0, "static.road", []], [*[[0.0] * 3] * 3, 0], bytes([ROAD_TAG]), b""]


@dataclasses.dataclass
class Actor:
    id: int
    description: list[Any]
    parent: int = 0
    kind: Kind = Kind.NONE
    slot: int = -1  # among the bodies, for a car or a walker
    pose: wire.Transform = dataclasses.field(default_factory=lambda: NOWHERE)  # without a body; in its parent's frame
    token: bytes = b""  # a sensor's stream has the number `id`
    trigger: list[list[float]] | None = None  # a light's: the centre and half extents of where it affects cars
    lamps: int = 0  # a car's, as CARLA's bit mask
    physics: list[Any] = dataclasses.field(default_factory=lambda: physics_control.LINCOLN)

    @property
    def name(self) -> str:
        return self.description[1]

    @property
    def box(self) -> list[Any]:
        extents = list(EXTENTS.get(self.kind, (0.0, 0.0, 0.0)))
        own = [[0.0, 0.0, extents[2] * (self.kind == Kind.VEHICLE)], extents]
        return [*(self.trigger or own), [0.0, 0.0, 0.0], self.id]

    @property
    def record(self) -> list[Any]:
        tags = bytes([TAGS[self.kind]] if self.kind else [])
        return [self.id, self.parent, self.description, self.box, tags, self.token]
