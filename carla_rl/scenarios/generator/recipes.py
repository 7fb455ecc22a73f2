"""The ranges from which each type's scenarios are drawn. They follow the routes that the field trains on."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from carla_rl.scenarios.registry import Range, ScenarioType

MIN_FLOW_SPEED = 8.0  # to which a flow slows down where its road is short or slow, m/s


class Flow(NamedTuple):
    speed: Range  # m/s
    least_gap: Range  # s
    greatest_gap: Range
    untagged: float = 0.0  # the share that keep their type's default flow, whatever the road

    def draw(self, rng: random.Random, top_speed: float) -> dict[str, Any]:
        if self.untagged and rng.random() < self.untagged:
            return {}
        high = min(self.speed[1], max(top_speed, MIN_FLOW_SPEED))
        speed = round(rng.uniform(min(self.speed[0], 0.85 * high), high), 1)
        gaps = tuple(round(speed * rng.uniform(*seconds)) for seconds in (self.least_gap, self.greatest_gap))
        return {"flow_speed": speed, "source_dist_interval": gaps}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Distances are in metres."""

    site: str = ""  # where the type needs more than its registered site has
    lead_in: Range = (15, 50)  # from the start to the trigger
    approach: Range = (20, 60)  # from the trigger to its junction
    lengths: Mapping[str, Range] = dataclasses.field(default_factory=dict)  # parameters that take up road
    extent: float = 30  # of suitable road that it needs beyond those
    tail: float = 20  # from there, or from its junction, to where it has ended
    seconds: float = 0  # for which it runs even if the ego drives at the limit
    ranges: Mapping[str, Range] = dataclasses.field(default_factory=dict)  # other parameters
    choices: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    flow: Flow | None = None
    sides: tuple[str, ...] = ("left", "right")  # its `direction`s
    meets: bool = False  # whether what it sends must cross or join the route
    is_ours: bool = True  # the parameters of a user's type are not drawn


_SPEED = {"speed": (40, 60)}
_RIDE = {"distance": (50, 95), "bicycle_drive_distance": (50, 120)}
_BLOCKERS = (
    *(f"static.prop.{name}" for name in ("advertisement", "container", "busstoplb", "foodcart", "haybalelb")),
    "static.prop.vendingmachine",
    "vehicle.lincoln.mkz_2020",
)
_TURN_FLOW = Flow((8, 16), (1.0, 2.5), (4.2, 6.2))
_TURN = Recipe(approach=(12, 60), flow=_TURN_FLOW, meets=True)
# Routes that were converted from Leaderboard 1.0 have no tags, so their flows run at 20 m/s even in a small town.
_SIGNALIZED_TURN = dataclasses.replace(_TURN, flow=_TURN_FLOW._replace(untagged=0.5))
_MERGE = Recipe(approach=(40, 110), lead_in=(20, 80), tail=10, meets=True)
_FAST_MERGE = dataclasses.replace(_MERGE, flow=Flow((15, 21), (0.8, 1.8), (2.5, 4.6)))
_SLOW_MERGE = dataclasses.replace(_MERGE, flow=Flow((8.5, 14), (0.9, 1.8), (2.8, 3.9)))
_CROSSING = Recipe(approach=(30, 80), tail=30, meets=True)
_VANILLA = Recipe(approach=(15, 50))

_RECIPES = {
    "Accident": Recipe(lengths={"distance": (45, 150)}, extent=56, tail=15, ranges=_SPEED),
    "ParkedObstacle": Recipe(lengths={"distance": (45, 120)}, extent=40, tail=15, ranges=_SPEED),
    "ConstructionObstacle": Recipe(lengths={"distance": (40, 140)}, extent=48, tail=10, ranges=_SPEED),
    "HazardAtSideLane": Recipe(
        lengths=_RIDE, extent=40, tail=25, ranges={"speed": (30, 60), "bicycle_speed": (8, 15)}, sides=("right",)
    ),
    "AccidentTwoWays": Recipe(lengths={"distance": (34, 120)}, extent=60, tail=10),
    "ParkedObstacleTwoWays": Recipe(lengths={"distance": (40, 120)}, extent=44, tail=10),
    "ConstructionObstacleTwoWays": Recipe(lengths={"distance": (34, 120)}, extent=52, tail=10),
    "HazardAtSideLaneTwoWays": Recipe(
        site="two_way_cyclists", lengths=_RIDE, extent=50, tail=15, ranges={"bicycle_speed": (6, 11)}, sides=("right",)
    ),
    "VehicleOpensDoorTwoWays": Recipe(lengths={"distance": (40, 80)}, extent=44, tail=10),
    "BlockedIntersection": Recipe(approach=(12, 45)),
    "ParkingExit": Recipe(ranges={"front_vehicle_distance": (9, 11), "behind_vehicle_distance": (8, 10)}),
    "SignalizedJunctionLeftTurn": _SIGNALIZED_TURN,
    "SignalizedJunctionLeftTurnEnterFlow": dataclasses.replace(_TURN, site="signalized_left_into_flow", tail=40),
    "SignalizedJunctionRightTurn": dataclasses.replace(_SIGNALIZED_TURN, tail=40),
    "NonSignalizedJunctionLeftTurn": _TURN,
    "NonSignalizedJunctionLeftTurnEnterFlow": dataclasses.replace(_TURN, site="unsignalized_left_into_flow", tail=40),
    "NonSignalizedJunctionRightTurn": dataclasses.replace(_TURN, tail=40),
    "EnterActorFlow": _FAST_MERGE,
    "EnterActorFlowV2": _FAST_MERGE,
    "MergerIntoSlowTraffic": _SLOW_MERGE,
    "MergerIntoSlowTrafficV2": _SLOW_MERGE,
    "HighwayExit": Recipe(approach=(110, 230), flow=Flow((10, 15), (0.9, 1.9), (2.6, 3.4)), meets=True),
    "InterurbanActorFlow": Recipe(approach=(85, 150), flow=Flow((15, 20), (1.7, 3.2), (4.2, 6.0)), meets=True),
    "InterurbanAdvancedActorFlow": Recipe(
        approach=(65, 140), tail=10, flow=Flow((15, 18), (1.5, 3.3), (5.5, 6.8)), meets=True
    ),
    "CrossingBicycleFlow": Recipe(approach=(30, 80), flow=Flow((5.5, 10), (0.8, 2.5), (3.5, 4.8)), meets=True),
    "InvadingTurn": Recipe(lengths={"distance": (90, 155)}, extent=35, tail=5, ranges={"offset": (0.15, 0.3)}),
    "DynamicObjectCrossing": Recipe(
        site="roadside",
        lengths={"distance": (30, 60)},
        extent=15,
        tail=60,
        ranges={"crossing_angle": (0, 15)},
        choices={"blocker_model": _BLOCKERS},
    ),
    "ParkingCrossingPedestrian": Recipe(
        lengths={"distance": (30, 50)}, extent=15, tail=55, ranges={"crossing_angle": (0, 15)}
    ),
    "PedestrianCrossing": Recipe(approach=(30, 65), tail=25),
    "VehicleTurningRoute": Recipe(approach=(15, 45), tail=75),
    "VehicleTurningRoutePedestrian": Recipe(approach=(13, 35), tail=75),
    "OppositeVehicleRunningRedLight": _CROSSING,
    "OppositeVehicleTakingPriority": _CROSSING,
    "ParkingCutIn": Recipe(extent=60, tail=20),
    "StaticCutIn": Recipe(site="beside_lane", lengths={"distance": (60, 130)}, extent=75, tail=25),
    "HighwayCutIn": Recipe(approach=(75, 135), lead_in=(20, 40), meets=True),
    "YieldToEmergencyVehicle": Recipe(lead_in=(20, 40), ranges={"distance": (115, 140)}, tail=0, seconds=14),
    "HardBreakRoute": Recipe(lead_in=(50, 80), extent=55, tail=25, seconds=4),
    "ControlLoss": Recipe(extent=78, tail=37),
    "PriorityAtJunction": Recipe(approach=(30, 110)),
    "VanillaSignalizedTurnEncounterRedLight": _VANILLA,
    "VanillaSignalizedTurnEncounterGreenLight": dataclasses.replace(_VANILLA, seconds=10),
    "VanillaNonSignalizedTurn": _VANILLA,
    "VanillaNonSignalizedTurnEncounterStopsign": _VANILLA,
    "T_Junction": _VANILLA,
    "SequentialLaneChange": Recipe(),
}

BENCH2DRIVE_ONLY = frozenset(
    {name for name in _RECIPES if name.startswith("Vanilla") or name.endswith("EnterFlow")}
    | {"T_Junction", "SequentialLaneChange"}
)
"""The types that the Leaderboard's own evaluator skips."""


def recipe_of(scenario_type: ScenarioType) -> Recipe:
    """A user's type keeps its defaults, and gets room for its `distance`."""
    if scenario_type.family != "custom":
        return _RECIPES[scenario_type.name]
    parameters = scenario_type.parameters
    distance = parameters["distance"].default if "distance" in parameters else None
    lengths = {"distance": (distance, distance)} if isinstance(distance, (int, float)) else {}
    sides = ("left", "right") if "direction" in parameters else ("right",)
    return Recipe(lengths=lengths, extent=40 if lengths else 70, tail=70, sides=sides, is_ours=False)
