"""The vehicles, walkers and props that a lite server can spawn.

The vehicles and their attributes are those of CARLA's vehicle catalogue. The boxes have the source that `sim/models.py`
names, and those that it lists are taken from there.
"""

from __future__ import annotations

from typing import NamedTuple

from carla_rl.sim.models import MODELS, VOLKSWAGEN_T2_EXTENTS, Model
from carla_rl.sim.scene import WALKER_EXTENTS, BodyKind


class Vehicle(NamedTuple):
    extents: tuple[float, float, float] | None = None  # half its length, width and height, unless MODELS has them
    base_type: str = "car"
    special_type: str = ""
    generation: int = 1
    has_lights: bool = False
    has_doors: bool = False  # that open


_MODERN = Vehicle(generation=2, has_lights=True, has_doors=True)
VEHICLES = {
    "vehicle.audi.a2": Vehicle((1.853, 0.894, 0.775)),
    "vehicle.audi.etron": Vehicle((2.428, 1.016, 0.825), special_type="electric"),
    "vehicle.audi.tt": Vehicle(),
    "vehicle.bh.crossbike": Vehicle(base_type="bicycle"),
    "vehicle.bmw.grandtourer": Vehicle((2.306, 1.121, 0.834)),
    "vehicle.carlamotors.carlacola": Vehicle((2.602, 1.313, 1.234), "truck"),
    "vehicle.carlamotors.european_hgv": Vehicle((3.968, 1.446, 1.731), "truck", generation=2),
    "vehicle.carlamotors.firetruck": _MODERN._replace(base_type="truck", special_type="emergency"),
    "vehicle.chevrolet.impala": Vehicle((2.679, 1.017, 0.705)),
    "vehicle.citroen.c3": Vehicle((1.994, 0.925, 0.809)),
    "vehicle.diamondback.century": Vehicle(base_type="bicycle"),
    "vehicle.dodge.charger_2020": _MODERN,
    "vehicle.dodge.charger_police": Vehicle((2.487, 1.019, 0.771), special_type="emergency"),
    "vehicle.dodge.charger_police_2020": _MODERN._replace(special_type="emergency"),
    "vehicle.ford.ambulance": _MODERN._replace(base_type="van", special_type="emergency"),
    "vehicle.ford.crown": _MODERN._replace(special_type="taxi"),
    "vehicle.ford.mustang": Vehicle((2.359, 0.947, 0.650)),
    "vehicle.gazelle.omafiets": Vehicle(base_type="bicycle"),
    "vehicle.harley-davidson.low_rider": Vehicle((1.175, 0.383, 0.825), "motorcycle"),
    "vehicle.jeep.wrangler_rubicon": Vehicle((1.933, 0.953, 0.939)),
    "vehicle.kawasaki.ninja": Vehicle((1.022, 0.398, 0.762), "motorcycle"),
    "vehicle.lincoln.mkz_2017": Vehicle((2.451, 1.064, 0.755)),
    "vehicle.lincoln.mkz_2020": _MODERN,
    "vehicle.mercedes.coupe": Vehicle((2.513, 1.076, 0.825)),
    "vehicle.mercedes.coupe_2020": _MODERN,
    "vehicle.mercedes.sprinter": _MODERN._replace(extents=(2.958, 0.994, 1.280), base_type="van"),
    "vehicle.micro.microlino": Vehicle((1.104, 0.740, 0.688), special_type="electric"),
    "vehicle.mini.cooper_s": Vehicle(),
    "vehicle.mini.cooper_s_2021": _MODERN,
    "vehicle.mitsubishi.fusorosa": Vehicle((5.136, 1.972, 2.126), "bus", generation=2, has_lights=True),
    "vehicle.nissan.micra": Vehicle((1.817, 0.923, 0.751)),
    "vehicle.nissan.patrol": Vehicle((2.302, 0.966, 0.927)),
    "vehicle.nissan.patrol_2021": _MODERN,
    "vehicle.seat.leon": Vehicle((2.096, 0.908, 0.737)),
    "vehicle.tesla.cybertruck": Vehicle((3.137, 1.195, 1.049), "truck", "electric", generation=2),
    "vehicle.tesla.model3": Vehicle(special_type="electric"),
    "vehicle.toyota.prius": Vehicle((2.257, 1.003, 0.762), special_type="electric"),
    "vehicle.vespa.zx125": Vehicle((0.909, 0.433, 0.795), "motorcycle"),
    "vehicle.volkswagen.t2": Vehicle((2.240, 1.035, 1.019), "van"),
    "vehicle.volkswagen.t2_2021": _MODERN._replace(extents=VOLKSWAGEN_T2_EXTENTS, base_type="van"),
    "vehicle.yamaha.yzf": Vehicle((1.095, 0.433, 0.765), "motorcycle"),
}
TWO_WHEELED = ("bicycle", "motorcycle")

_WALKERS = [f"walker.pedestrian.{number:04d}" for number in range(1, 11)]
_EXAMPLE_PROPS = (  # ScenarioRunner's examples use these
    Model("static.prop.chainbarrier", BodyKind.STATIC, 0.842, 0.122, 0.346),
    Model("static.prop.streetbarrier", BodyKind.STATIC, 0.607, 0.186, 0.535),
)


def _kind(vehicle: Vehicle) -> BodyKind:
    if vehicle.base_type in TWO_WHEELED:
        return BodyKind.BICYCLE
    return BodyKind.EMERGENCY if vehicle.special_type == "emergency" else BodyKind.VEHICLE


_MODELS = [
    *(Model(name, _kind(vehicle), *vehicle.extents) for name, vehicle in VEHICLES.items() if vehicle.extents),
    *(Model(name, BodyKind.WALKER, *WALKER_EXTENTS) for name in _WALKERS),
    *(model for model in MODELS if model.kind != BodyKind.DOOR),
    *_EXAMPLE_PROPS,
]
BODY_MODELS = {model.blueprint: model for model in sorted(_MODELS)}
"""By blueprint id."""
