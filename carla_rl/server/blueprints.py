"""A lite server's blueprint library. Every vehicle has the Lincoln's box and dynamics, and all walkers are alike."""

from __future__ import annotations

from typing import Any, NamedTuple

from carla_rl.server.wire import BOOL, COLOUR, FLOAT, INT, STRING, ProtocolVersion
from carla_rl.sim.scene import BodyKind
from carla_rl.sim.vehicle import BLUEPRINTS

COLLISION = "sensor.other.collision"
LANE_INVASION = "sensor.other.lane_invasion"
GNSS = "sensor.other.gnss"
IMU = "sensor.other.imu"
RGB_CAMERA = "sensor.camera.rgb"

_OTHER_VEHICLES = """audi.a2 audi.etron audi.tt bmw.grandtourer chevrolet.impala citroen.c3 dodge.charger_2020
ford.crown ford.mustang jeep.wrangler_rubicon mercedes.coupe mercedes.coupe_2020 mini.cooper_s mini.cooper_s_2021
nissan.micra nissan.patrol nissan.patrol_2021 seat.leon tesla.cybertruck tesla.model3 toyota.prius"""
_VEHICLES = sorted([*BLUEPRINTS, *(f"vehicle.{name}" for name in _OTHER_VEHICLES.split())])
_WALKERS = [f"walker.pedestrian.{number:04d}" for number in range(1, 11)]
BODY_KINDS = dict.fromkeys(_VEHICLES, BodyKind.VEHICLE) | dict.fromkeys(_WALKERS, BodyKind.WALKER)
"""The blueprints whose actors have a body."""


class Attribute(NamedTuple):
    name: str
    type: int
    values: str  # the recommended ones, separated by spaces; the first is the default
    modifiable: bool = True

    @property
    def default(self) -> str:
        return self.values.split()[0]

    def serialize(self, protocol: ProtocolVersion) -> list[Any]:
        type_code = self.type + protocol.attribute_type_offset
        restrict_to_recommended = False
        return [self.name, type_code, self.default, self.values.split(), self.modifiable, restrict_to_recommended]


def _floats(**defaults: float) -> list[Attribute]:
    return [Attribute(name, FLOAT, str(float(value))) for name, value in defaults.items()]


_BODY_ATTRIBUTES = {
    BodyKind.VEHICLE: [
        Attribute("role_name", STRING, "autopilot scenario ego_vehicle"),
        Attribute("color", COLOUR, "16,16,16 200,200,200 140,20,20 20,40,120"),
        Attribute("sticky_control", BOOL, "true"),
        Attribute("terramechanics", BOOL, "false"),
        Attribute("number_of_wheels", INT, "4", modifiable=False),
        Attribute("generation", INT, "2", modifiable=False),
        Attribute("base_type", STRING, "car", modifiable=False),
        Attribute("has_lights", BOOL, "true", modifiable=False),
    ],
    BodyKind.WALKER: [
        Attribute("role_name", STRING, "pedestrian"),
        Attribute("is_invincible", BOOL, "true"),
        Attribute("speed", FLOAT, "0.0 1.7 4.0"),
        Attribute("generation", INT, "2", modifiable=False),
    ],
}
_SENSOR_ROLE = Attribute("role_name", STRING, "front back left right")
_PERIODIC_SENSOR = [_SENSOR_ROLE, *_floats(sensor_tick=0)]
_NOISY_SENSOR = [*_PERIODIC_SENSOR, Attribute("noise_seed", INT, "0")]
GNSS_AXES = ("lat", "lon", "alt")
_GNSS_NOISE = {f"noise_{axis}_{term}": 0 for axis in GNSS_AXES for term in ("stddev", "bias")}
_IMU_NOISE = {f"noise_{term}_{axis}": 0 for term in ("accel_stddev", "gyro_stddev", "gyro_bias") for axis in "xyz"}

ATTRIBUTES = {
    **{name: _BODY_ATTRIBUTES[kind] for name, kind in BODY_KINDS.items()},
    COLLISION: [_SENSOR_ROLE],
    LANE_INVASION: [_SENSOR_ROLE],
    GNSS: _NOISY_SENSOR + _floats(**_GNSS_NOISE),
    IMU: _NOISY_SENSOR + _floats(**_IMU_NOISE),
    RGB_CAMERA: [
        *_PERIODIC_SENSOR,
        Attribute("image_size_x", INT, "800"),
        Attribute("image_size_y", INT, "600"),
        *_floats(fov=90),
        # Accepted, without effect:
        Attribute("enable_postprocess_effects", BOOL, "true"),
        Attribute("exposure_mode", STRING, "histogram manual"),
        *_floats(gamma=2.2, iso=100, fstop=1.4, shutter_speed=200, exposure_compensation=0, bloom_intensity=0.675),
        *_floats(motion_blur_intensity=0.45, motion_blur_max_distortion=0.35, lens_flare_intensity=0.1),
        *_floats(lens_circle_multiplier=0, lens_circle_falloff=5, lens_k=-1, lens_kcube=0),
        *_floats(chromatic_aberration_intensity=0, chromatic_aberration_offset=0),
    ],
}
"""The attributes of every blueprint, by its id."""


def definitions(protocol: ProtocolVersion) -> list[Any]:
    """The blueprint library as the client reads it: each blueprint's uid, id, tags and attributes."""
    blueprints = []
    for uid, (type_id, attributes) in enumerate(ATTRIBUTES.items(), 1):
        tags = type_id.replace(".", ",")
        blueprints.append([uid, type_id, tags, [attribute.serialize(protocol) for attribute in attributes]])
    return blueprints
