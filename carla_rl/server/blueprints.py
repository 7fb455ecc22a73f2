"""A lite server's blueprint library. Every vehicle has the Lincoln's dynamics, and all walkers are alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from carla_rl.server.catalogue import BODY_MODELS, TWO_WHEELED, VEHICLES
from carla_rl.server.wire import BOOL, COLOUR, FLOAT, INT, STRING, ProtocolVersion, RpcError
from carla_rl.sim.models import PARKED_MESHES, Model, parked_extents
from carla_rl.sim.scene import BodyKind

COLLISION = "sensor.other.collision"
LANE_INVASION = "sensor.other.lane_invasion"
GNSS = "sensor.other.gnss"
IMU = "sensor.other.imu"
RGB_CAMERA = "sensor.camera.rgb"
SEMANTIC_CAMERA = "sensor.camera.semantic_segmentation"
DEPTH_CAMERA = "sensor.camera.depth"
LIDAR = "sensor.lidar.ray_cast"
SEMANTIC_LIDAR = "sensor.lidar.ray_cast_semantic"
MESH = "static.prop.mesh"
FRICTION_TRIGGER = "static.trigger.friction"
MAX_MESH_SCALE = 100.0


class Attribute(NamedTuple):
    name: str
    type: int
    values: str  # the recommended ones, separated by spaces; the first is the default
    modifiable: bool = True

    @property
    def default(self) -> str:
        return self.values.partition(" ")[0]

    def serialize(self, protocol: ProtocolVersion) -> list[Any]:
        type_code = self.type + protocol.attribute_type_offset
        restrict_to_recommended = False
        return [self.name, type_code, self.default, self.values.split(), self.modifiable, restrict_to_recommended]


def _floats(**defaults: float) -> list[Attribute]:
    return [Attribute(name, FLOAT, str(float(value))) for name, value in defaults.items()]


def _vehicle_attributes(model: Model) -> list[Attribute]:
    vehicle = VEHICLES[model.blueprint]
    return [
        Attribute("role_name", STRING, "autopilot scenario ego_vehicle"),
        Attribute("color", COLOUR, "16,16,16 200,200,200 140,20,20 20,40,120"),
        Attribute("sticky_control", BOOL, "true"),
        Attribute("terramechanics", BOOL, "false"),
        Attribute("number_of_wheels", INT, "2" if vehicle.base_type in TWO_WHEELED else "4", modifiable=False),
        Attribute("generation", INT, str(vehicle.generation), modifiable=False),
        Attribute("base_type", STRING, vehicle.base_type, modifiable=False),
        Attribute("special_type", STRING, vehicle.special_type, modifiable=False),
        Attribute("has_lights", BOOL, str(vehicle.has_lights).lower(), modifiable=False),
        Attribute("has_dynamic_doors", BOOL, str(vehicle.has_doors).lower(), modifiable=False),
    ]


_PROP_ATTRIBUTES = [Attribute("role_name", STRING, "prop")]
_OTHER_ATTRIBUTES = {
    BodyKind.STATIC: _PROP_ATTRIBUTES,
    BodyKind.DEBRIS: _PROP_ATTRIBUTES,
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
_CAMERA = [
    *_PERIODIC_SENSOR,
    Attribute("image_size_x", INT, "800"),
    Attribute("image_size_y", INT, "600"),
    *_floats(fov=90),
    # Accepted, without effect:
    *_floats(lens_circle_multiplier=0, lens_circle_falloff=5, lens_k=-1, lens_kcube=0),
    *_floats(lens_x_size=0.08, lens_y_size=0.08),
]
_LASERS = [
    Attribute("channels", INT, "32"),
    Attribute("points_per_second", INT, "56000"),
    *_floats(range=10, rotation_frequency=10, upper_fov=10, lower_fov=-30, horizontal_fov=360),
]

ATTRIBUTES = {
    **{name: _OTHER_ATTRIBUTES.get(model.kind) or _vehicle_attributes(model) for name, model in BODY_MODELS.items()},
    MESH: [*_PROP_ATTRIBUTES, Attribute("mesh_path", STRING, ""), *_floats(mass=0, scale=1)],
    FRICTION_TRIGGER: [
        Attribute("role_name", STRING, "default"),
        *_floats(friction=3.5, extent_x=1, extent_y=1, extent_z=1),  # accepted, without effect
    ],
    COLLISION: [_SENSOR_ROLE],
    LANE_INVASION: [_SENSOR_ROLE],
    GNSS: _NOISY_SENSOR + _floats(**_GNSS_NOISE),
    IMU: _NOISY_SENSOR + _floats(**_IMU_NOISE),
    RGB_CAMERA: [
        *_CAMERA,
        # Accepted, without effect:
        Attribute("enable_postprocess_effects", BOOL, "true"),
        Attribute("exposure_mode", STRING, "histogram manual"),
        *_floats(gamma=2.2, iso=100, fstop=1.4, shutter_speed=200, exposure_compensation=0, bloom_intensity=0.675),
        *_floats(motion_blur_intensity=0.45, motion_blur_max_distortion=0.35, lens_flare_intensity=0.1),
        *_floats(chromatic_aberration_intensity=0, chromatic_aberration_offset=0),
    ],
    SEMANTIC_CAMERA: _CAMERA,
    DEPTH_CAMERA: _CAMERA,
    LIDAR: [
        *_NOISY_SENSOR,
        *_LASERS,
        *_floats(atmosphere_attenuation_rate=0.004, noise_stddev=0),
        *_floats(dropoff_general_rate=0.45, dropoff_intensity_limit=0.8, dropoff_zero_intensity=0.4),
    ],
    SEMANTIC_LIDAR: _PERIODIC_SENSOR + _LASERS,
}
"""The attributes of every blueprint, by its id."""


def model_of(type_id: str, attributes: Mapping[str, str]) -> Model | None:
    """The body of an actor with this blueprint and these attributes. A sensor has none."""
    if type_id != MESH:
        return BODY_MODELS.get(type_id)
    path = attributes.get("mesh_path", "")
    extents = parked_extents(path)
    if extents is None:
        raise RpcError(f"the lite server has no mesh {path!r}. It has the cars in {PARKED_MESHES}")
    scale = float(attributes.get("scale", 1))
    if not 0 < scale <= MAX_MESH_SCALE:
        raise RpcError(f"the attribute scale must be above 0, and at most {MAX_MESH_SCALE:g}")
    return Model(MESH, BodyKind.STATIC, *(scale * extent for extent in extents))


def definitions(protocol: ProtocolVersion) -> list[Any]:
    """The blueprint library as the client reads it: each blueprint's uid, id, tags and attributes."""
    blueprints = []
    for uid, (type_id, attributes) in enumerate(ATTRIBUTES.items(), 1):
        tags = type_id.replace(".", ",")
        blueprints.append([uid, type_id, tags, [attribute.serialize(protocol) for attribute in attributes]])
    return blueprints
