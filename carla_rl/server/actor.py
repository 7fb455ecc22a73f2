"""An actor of a lite server, and how it is described to clients."""

from __future__ import annotations

import dataclasses
from typing import Any

from carla_rl.server import physics_control, wire
from carla_rl.server.bodies import EXTENTS, KERB, ROAD
from carla_rl.sim.scene import BodyKind

SEMANTIC_TAGS = {BodyKind.VEHICLE: 14, BodyKind.WALKER: 12}
ROAD_TAG = 1
SIDEWALK_TAG = 2
EMPTY_BOX = [wire.ZERO_VECTOR, wire.ZERO_VECTOR, wire.ZERO_VECTOR, 0]
SERIALIZED_SCENERY = {
    ROAD: [0, 0, [0, "static.road", []], EMPTY_BOX, bytes([ROAD_TAG]), b""],
    KERB: [0, 0, [0, "static.sidewalk", []], EMPTY_BOX, bytes([SIDEWALK_TAG]), b""],
}
"""The other actor in a collision with scenery, in the form of `CarlaActor.serialize`."""


@dataclasses.dataclass
class CarlaActor:
    """Anything with an actor id. Only vehicles and walkers have a body; sensors, lights and the spectator have none."""

    id: int
    description: list[Any]  # the blueprint's uid, its id, and a [name, type, value] for each attribute
    parent_id: int = 0  # 0 if it is not attached
    kind: BodyKind = BodyKind.NONE
    slot: int = -1  # of its body, in `Bodies`
    # Read only for an actor without a body, and relative to its parent if it has one.
    transform: wire.Transform = dataclasses.field(default_factory=lambda: wire.IDENTITY)
    stream_token: bytes = b""  # a sensor's; its stream id is its actor id
    trigger_volume: list[list[float]] | None = None  # a traffic light's: centre and half extents
    light_state: int = 0  # a vehicle's, as CARLA's bit mask
    physics: list[Any] = dataclasses.field(default_factory=lambda: physics_control.LINCOLN)

    @property
    def type_id(self) -> str:
        """The id of its blueprint, such as `sensor.other.imu`."""
        return self.description[1]

    @property
    def has_body(self) -> bool:
        return self.kind != BodyKind.NONE

    @property
    def is_invincible(self) -> bool:
        """A walker is, unless its attribute says otherwise."""
        _, _, attributes = self.description
        values = {name: value for name, _, value in attributes}
        return self.kind == BodyKind.WALKER and values.get("is_invincible", "true").lower() != "false"

    @property
    def bounding_box(self) -> list[Any]:
        """Centre, half extents, rotation and actor id."""
        if self.trigger_volume:
            centre, extents = self.trigger_volume
        else:
            extents = list(EXTENTS.get(self.kind, wire.ZERO_VECTOR))
            # A vehicle's origin is at its underside, and a walker's at its centre.
            centre = [0.0, 0.0, extents[2] if self.kind == BodyKind.VEHICLE else 0.0]
        return [centre, extents, wire.ZERO_VECTOR, self.id]

    def serialize(self) -> list[Any]:
        """The fields of CARLA's `rpc::Actor`."""
        tags = bytes([SEMANTIC_TAGS[self.kind]]) if self.has_body else b""
        return [self.id, self.parent_id, self.description, self.bounding_box, tags, self.stream_token]
