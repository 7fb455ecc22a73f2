"""What a lite server can spawn. Every car has the Lincoln's box and dynamics, and every walker is alike."""

from __future__ import annotations

from typing import Any, NamedTuple

from carla_rl.server.wire import BOOL, COLOUR, FLOAT, INT, STRING, Dialect
from carla_rl.sim.scene import Kind
from carla_rl.sim.vehicle import BLUEPRINTS

COLLISION = "sensor.other.collision"
INVASION = "sensor.other.lane_invasion"
GNSS = "sensor.other.gnss"
IMU = "sensor.other.imu"
RGB = "sensor.camera.rgb"

_CARS = """audi.a2 audi.etron audi.tt bmw.grandtourer chevrolet.impala citroen.c3 dodge.charger_2020 ford.crown
ford.mustang jeep.wrangler_rubicon mercedes.coupe mercedes.coupe_2020 mini.cooper_s mini.cooper_s_2021 nissan.micra
nissan.patrol nissan.patrol_2021 seat.leon tesla.cybertruck tesla.model3 toyota.prius"""
KINDS = {
    **dict.fromkeys(sorted([*BLUEPRINTS, *(f"vehicle.{name}" for name in _CARS.split())]), Kind.VEHICLE),
    **dict.fromkeys((f"walker.pedestrian.{number:04d}" for number in range(1, 11)), Kind.WALKER),
}


class Attribute(NamedTuple):
    name: str
    type: int
    values: str  # those recommended, the default first
    modifiable: bool = True


def _floats(**defaults: float) -> list[Attribute]:
    return [Attribute(name, FLOAT, str(float(value))) for name, value in defaults.items()]


_BY_KIND = {
    Kind.VEHICLE: [
        Attribute("role_name", STRING, "autopilot scenario ego_vehicle"),
        Attribute("color", COLOUR, "16,16,16 200,200,200 140,20,20 20,40,120"),
        Attribute("sticky_control", BOOL, "true"),
        Attribute("terramechanics", BOOL, "false"),
        Attribute("number_of_wheels", INT, "4", False),
        Attribute("generation", INT, "2", False),
        Attribute("base_type", STRING, "car", False),
        Attribute("has_lights", BOOL, "true", False),
    ],
    Kind.WALKER: [
        Attribute("role_name", STRING, "pedestrian"),
        Attribute("is_invincible", BOOL, "true"),
        Attribute("speed", FLOAT, "0.0 1.7 4.0"),
        Attribute("generation", INT, "2", False),
    ],
}
_ROLE = Attribute("role_name", STRING, "front back left right")
_TIMED = [_ROLE, *_floats(sensor_tick=0)]
_NOISY = [*_TIMED, Attribute("noise_seed", INT, "0")]
GNSS_AXES = ("lat", "lon", "alt")
IMU_NOISES = ("accel_stddev", "gyro_stddev", "gyro_bias")
ATTRIBUTES = {
    **{name: _BY_KIND[kind] for name, kind in KINDS.items()},
    COLLISION: [_ROLE],
    INVASION: [_ROLE],
    GNSS: _NOISY + _floats(**{f"noise_{axis}_{noise}": 0 for axis in GNSS_AXES for noise in ("stddev", "bias")}),
    IMU: _NOISY + _floats(**{f"noise_{noise}_{axis}": 0 for noise in IMU_NOISES for axis in "xyz"}),
    RGB: [
        *_TIMED,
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


def definitions(dialect: Dialect) -> list[Any]:
    def described(each: Attribute) -> list[Any]:
        values = each.values.split()
        return [each.name, each.type + dialect.first_attribute_type, values[0], values, each.modifiable, False]

    return [
        [uid, name, ",".join(name.split(".")), list(map(described, listed))]
        for uid, (name, listed) in enumerate(ATTRIBUTES.items(), 1)
    ]
