"""An actor of a lite server, and how it is described to clients."""

from __future__ import annotations

import dataclasses
from typing import Any

from carla_rl.server import blueprints, physics_control, wire
from carla_rl.server.catalogue import VEHICLES
from carla_rl.server.physics.bodies import KERB, ROAD
from carla_rl.sim.models import Model
from carla_rl.sim.scene import BodyKind
from carla_rl.sim.sensors.tags import Tag, tag_of

_TAGS_BY_BASE_TYPE = {"truck": Tag.TRUCK, "van": Tag.TRUCK, "bus": Tag.BUS, "motorcycle": Tag.MOTORCYCLE}
"""Unreal takes a tag from the folder of the actor's mesh, so these are estimates."""

EMPTY_BOX = [wire.ZERO_VECTOR, wire.ZERO_VECTOR, wire.ZERO_VECTOR, 0]
SERIALIZED_SCENERY = {
    ROAD: [0, 0, [0, "static.road", []], EMPTY_BOX, bytes([Tag.ROADS]), b""],
    KERB: [0, 0, [0, "static.sidewalk", []], EMPTY_BOX, bytes([Tag.SIDEWALKS]), b""],
}
"""The other actor in a collision with scenery, in the form of `CarlaActor.serialize`."""


@dataclasses.dataclass
class CarlaActor:
    """Anything with an actor id. Vehicles, walkers and props have a body; sensors, signals and the spectator do not."""

    id: int
    description: list[Any]  # the blueprint's uid, its id, and a [name, type, value] for each attribute
    parent_id: int = 0  # 0 if it is not attached
    kind: BodyKind = BodyKind.NONE  # that of its body, which is VEHICLE for a bicycle or an emergency vehicle too
    model: Model | None = None  # of its body
    slot: int = -1  # of its body, in `Bodies`
    # Read only for an actor without a body, and relative to its parent if it has one.
    transform: wire.Transform = dataclasses.field(default_factory=lambda: wire.IDENTITY)
    stream_token: bytes = b""  # a sensor's; its stream id is its actor id
    trigger_volume: list[list[float]] | None = None  # a light's or sign's: centre and half extents
    light_state: int = 0  # a vehicle's, as CARLA's bit mask
    physics: list[Any] = dataclasses.field(default_factory=lambda: physics_control.LINCOLN)

    @property
    def type_id(self) -> str:
        """The id of its blueprint, such as `sensor.other.imu`."""
        return self.description[1]

    @property
    def attributes(self) -> dict[str, str]:
        return {name: value for name, _, value in self.description[2]}

    @property
    def has_body(self) -> bool:
        return self.kind != BodyKind.NONE

    @property
    def is_invincible(self) -> bool:
        """A walker is, unless its attribute says otherwise."""
        return self.kind == BodyKind.WALKER and self.attributes.get("is_invincible", "true").lower() != "false"

    @property
    def tag(self) -> Tag:
        """The semantic tag of its body."""
        if self.model is None:
            return Tag.NONE
        if self.type_id == blueprints.MESH:  # a parked car
            return Tag.CAR
        base_type = VEHICLES[self.type_id].base_type if self.type_id in VEHICLES else ""
        return _TAGS_BY_BASE_TYPE.get(base_type) or tag_of(self.model)

    @property
    def bounding_box(self) -> list[Any]:
        """Centre, half extents, rotation and actor id."""
        if self.trigger_volume:
            centre, extents = self.trigger_volume
        elif model := self.model:
            extents = [model.half_length, model.half_width, model.half_height]
            # A walker's origin is at its centre, and any other's at its underside.
            centre = [0.0, 0.0, 0.0 if self.kind == BodyKind.WALKER else model.half_height]
        else:
            centre = extents = list(wire.ZERO_VECTOR)
        return [centre, extents, wire.ZERO_VECTOR, self.id]

    def serialize(self) -> list[Any]:
        """The fields of CARLA's `rpc::Actor`."""
        tags = bytes([self.tag]) if self.model else b""
        return [self.id, self.parent_id, self.description, self.bounding_box, tags, self.stream_token]
