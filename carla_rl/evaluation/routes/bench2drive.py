"""Bench2Drive's rule of success, and its five abilities."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from carla_rl.scenarios.runtime.criteria import Offence
from carla_rl.sim.scene import STEP

VERSIONS = ("2.0", "2.1")  # whose endings come no sooner than its own
MAX_SECONDS = 200.0
BLOCKED_SECONDS = 60.0
INTO_JUNCTION = 8.0  # m

_JUNCTION_TURNS = (
    "SignalizedJunctionLeftTurn",
    "SignalizedJunctionLeftTurnEnterFlow",
    "SignalizedJunctionRightTurn",
    "NonSignalizedJunctionLeftTurn",
    "NonSignalizedJunctionLeftTurnEnterFlow",
    "NonSignalizedJunctionRightTurn",
)
_CROSSERS_AT_JUNCTIONS = (
    "OppositeVehicleRunningRedLight",
    "OppositeVehicleTakingPriority",
    "PedestrianCrossing",
    "VehicleTurningRoute",
    "VehicleTurningRoutePedestrian",
)
TRAFFIC_SIGNS = "Traffic_Signs"
ABILITIES = {
    "Overtaking": (
        "Accident",
        "AccidentTwoWays",
        "ConstructionObstacle",
        "ConstructionObstacleTwoWays",
        "HazardAtSideLane",
        "HazardAtSideLaneTwoWays",
        "ParkedObstacle",
        "ParkedObstacleTwoWays",
        "VehicleOpensDoorTwoWays",
    ),
    "Merging": (
        *_JUNCTION_TURNS,
        "CrossingBicycleFlow",
        "EnterActorFlow",
        "HighwayCutIn",
        "HighwayExit",
        "InterurbanActorFlow",
        "InterurbanAdvancedActorFlow",
        "MergerIntoSlowTraffic",
        "MergerIntoSlowTrafficV2",
        "ParkingExit",
        "SequentialLaneChange",
    ),
    "Emergency_Brake": (
        *_CROSSERS_AT_JUNCTIONS,
        "BlockedIntersection",
        "ControlLoss",
        "DynamicObjectCrossing",
        "HardBreakRoute",
        "ParkingCrossingPedestrian",
        "ParkingCutIn",
        "StaticCutIn",
    ),
    "Give_Way": ("InvadingTurn", "YieldToEmergencyVehicle"),
    TRAFFIC_SIGNS: (
        *_JUNCTION_TURNS,
        *_CROSSERS_AT_JUNCTIONS,
        "BlockedIntersection",
        "CrossingBicycleFlow",
        "EnterActorFlow",
        "T_Junction",
        "VanillaNonSignalizedTurn",
        "VanillaNonSignalizedTurnEncounterStopsign",
        "VanillaSignalizedTurnEncounterGreenLight",
        "VanillaSignalizedTurnEncounterRedLight",
    ),
}
"""The scenario types that test each."""


class Verdict(NamedTuple):
    success: bool
    obeyed_signs: bool  # the second test of TRAFFIC_SIGNS


def judge(criteria: np.ndarray, first_junction: float | None) -> Verdict:
    """From the CRITERIA at each step of a drive, as far as Bench2Drive would have let it go on."""
    allowed = criteria[: round(MAX_SECONDS / STEP) + 1]
    is_blocked = allowed["standing"] >= BLOCKED_SECONDS
    last = allowed[is_blocked.argmax() if is_blocked.any() else -1]
    has_entered = first_junction is not None and last["furthest"] > first_junction + INTO_JUNCTION
    ran_signal = last["counts"][[Offence.RED_LIGHT, Offence.STOP_SIGN]].any()
    return Verdict(bool(last["has_arrived"] and not last["counts"].any()), bool(has_entered and not ran_signal))
