"""The cars and walkers of a lite server: the built-in model, plus the habits of Unreal's that a client must cope with.

A new car falls to the ground and ignores the throttle at first. A teleport keeps velocity and control. A car that is
given a velocity loses some in spinning up its engine, and more unless it is in a suitable gear. Those are estimates.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from carla_rl.jit import kernel
from carla_rl.roads.town import Town
from carla_rl.server import wire
from carla_rl.sim import contact, vehicle
from carla_rl.sim.scene import BODY, CAR_EXTENTS, WALKER_EXTENTS, Kind
from carla_rl.sim.settings import VehicleConfig

START_UP_LAG = 2.0
SKID_SECONDS, ENGINE_INERTIA = 0.08, 1.0  # the time constant with which a new speed reaches the engine; kg m²
GEARS = (4.584, 2.964, 1.912, 1.446, 1.0, 0.746)
FINAL_RATIO = 3.21
UP_RATIO = 0.46
MAX_RPM = 6500.0
WHEEL_RADIUS = 0.355
SHIFT_SECONDS = 0.5
OVER_REV_DRAG = 1.0
MASS = 1696.0
WALKER_MASS = 80.0
TAKE_OFF = 1.0  # m/s away from the ground
CONTACT = 0.02  # how close to the ground counts as on it

EXTENTS = {Kind.VEHICLE: CAR_EXTENTS, Kind.WALKER: WALKER_EXTENTS}
ROAD = -2  # in place of a slot, for what was hit

_CONTROL = ("throttle", "steer", "brake", "hand_brake", "reverse", "manual", "wanted_gear")
_STATE = np.dtype(
    [(name, "f8") for name in (*_CONTROL, "walk_x", "walk_y", "walk_speed", "age", "vz", "slip", "shifting", "mass")]
    + [(name, "i8") for name in ("actor", "gear", "grounded", "simulated", "weightless")]
    + [("reported", "f8", 3)]  # the velocity at the last tick
)


class Bodies:
    """Each has a slot in three arrays. A walker's `z` is its underside here, and its middle on the wire."""

    def __init__(self, town: Town, has_terrain: bool, car: VehicleConfig) -> None:
        """A built town has terrain beside its roads. A generated one has nothing."""
        self._town = town
        self._has_terrain = has_terrain
        self._car = car
        self.bodies = np.zeros(1, BODY)
        self.motions = np.zeros(1, vehicle.MOTION)
        self.states = np.zeros(1, _STATE)

    def add(self, actor: int, kind: Kind, transform: wire.Transform) -> int | None:
        """Returns its slot, or None if the place is taken or below ground."""
        if self.bodies["kind"].all():
            arrays = self.bodies, self.motions, self.states
            self.bodies, self.motions, self.states = (np.concatenate([each, np.zeros_like(each)]) for each in arrays)
        slot = int(np.argmin(self.bodies["kind"]))
        body = self.bodies[slot]
        state = self.states[slot]
        body["kind"], body["half_length"], body["half_width"] = kind, *EXTENTS[kind][:2]
        state["actor"] = actor
        state["simulated"] = True
        self.retune(slot, {}, MASS if kind == Kind.VEHICLE else WALKER_MASS)
        self.teleport(slot, transform)
        if self._dug_in(self._ground(), 0.0)[slot] or contact.first_overlap(self.bodies[None], slot)[0] >= 0:
            self.remove(slot)
            return None
        return slot

    def remove(self, slot: int) -> None:
        self.bodies[slot] = 0
        self.motions[slot] = 0
        self.states[slot] = 0

    def retune(self, slot: int, gains: Mapping[str, float], mass: float) -> None:
        """`gains` multiply traits of the server's car."""
        factors = [gains.get(name, 1.0) for name in VehicleConfig.model_fields]
        vehicle.give_traits(self.motions, slot, vehicle.traits(self._car) * factors)
        self.states["mass"][slot] = max(mass, 1.0)

    def _middle(self, slot: int) -> float:
        return WALKER_EXTENTS[2] * (self.bodies["kind"][slot] == Kind.WALKER)

    def transform(self, slot: int) -> wire.Transform:
        x, y, z, yaw, slope, *_ = self.bodies[slot].item()
        return [[x, y, z + float(self._middle(slot))], [math.degrees(math.atan(slope)), math.degrees(yaw), 0.0]]

    def teleport(self, slot: int, transform: wire.Transform) -> None:
        (x, y, z), (pitch, yaw, _) = transform
        body = self.bodies[slot]
        nudged = math.hypot(x - body["x"], y - body["y"]) < 5 and abs(z - self._middle(slot) - body["z"]) < 0.25
        body["x"] = x
        body["y"] = y
        body["z"] = z - self._middle(slot)
        body["yaw"] = math.remainder(math.radians(yaw), math.tau)
        body["slope"] = math.tan(math.radians(max(min(pitch, 80), -80)))
        self.states["grounded"][slot] &= nudged

    def drive(self, slot: int, control: Sequence[float]) -> None:
        self.states[list(_CONTROL)][slot] = tuple(control)

    def walk(self, slot: int, direction: Sequence[float], speed: float) -> None:
        state = self.states[slot]
        length = math.hypot(*direction[:2])
        state["walk_x"], state["walk_y"] = (axis / length if length else 0.0 for axis in direction[:2])
        state["walk_speed"] = speed

    def move(self, slot: int, velocity: Sequence[float]) -> float:
        """Gives it a velocity, of which a car on the ground keeps the part ahead. Returns the change in that."""
        body = self.bodies[slot]
        motion = self.motions[slot]
        state = self.states[slot]
        body["vx"], body["vy"], state["vz"] = velocity
        change = body["vx"] * math.cos(body["yaw"]) + body["vy"] * math.sin(body["yaw"]) - motion["speed"]
        motion["speed"] += change
        state["grounded"] &= state["vz"] < motion["speed"] * body["slope"] + TAKE_OFF
        return change

    def set_velocity(self, slot: int, velocity: Sequence[float]) -> None:
        change = self.move(slot, velocity)
        motion = self.motions[slot]
        state = self.states[slot]
        motion["gear"] = 0
        state["slip"] = max(state["slip"] + change, 0.0)  # how much faster it goes than its engine
        wrong_gear = motion["speed"] > 1 and state["gear"] < _gear_for(motion["speed"])
        state["shifting"] = SHIFT_SECONDS if wrong_gear else 0.0

    def set_yaw_rate(self, slot: int, radians: float) -> None:
        self.bodies["yaw_rate"][slot], speed = radians, self.motions["speed"][slot]
        self.motions["curvature"][slot] = radians / speed if abs(speed) > 1 else 0.0

    def _ground(self) -> np.ndarray:
        """The height and slope under each; NaN where there is no ground."""
        ground = contact.ground_under(self._town, self.bodies, deepest=1000.0)
        if self._has_terrain and (off := np.isnan(ground[:, 0])).any():
            z = self.bodies["z"][off]
            ground[off, 0] = np.where(self.states["grounded"][off], z, np.minimum(z, 0.0))
            ground[off, 1] = 0.0
        return ground

    def _dug_in(self, ground: np.ndarray, depth: float) -> np.ndarray:
        """Whether either end of each is this far below the ground."""
        tilt = np.abs(self.bodies["slope"] - ground[:, 1]) * self.bodies["half_length"]
        return self.bodies["z"] - tilt < ground[:, 0] - depth + CONTACT

    def tick(self, seconds: float) -> list[tuple[int, int, float]]:
        """Moves everybody. Returns each hit: a slot, the other slot or ROAD, and the speed."""
        bodies = self.bodies
        states = self.states
        hits = []
        if (flying := (states["simulated"] > states["grounded"])).any():
            hits = [(slot, ROAD, 1.0) for slot in np.flatnonzero(flying & self._dug_in(self._ground(), 0.1)).tolist()]
        before = bodies.copy()
        _prepare(bodies, self.motions, states, seconds, vehicle.GRAVITY, int(Kind.WALKER))
        vehicle.drive(bodies, self.motions, seconds)
        _meet_ground(bodies, self.motions, states, self._ground())

        touched = contact.first_overlaps(bodies, int(Kind.VEHICLE))
        for pair in {frozenset((slot, touched[slot])) for slot in np.flatnonzero(touched >= 0).tolist()}:
            a, b = map(int, pair)
            speed = math.hypot(bodies["vx"][a] - bodies["vx"][b], bodies["vy"][a] - bodies["vy"][b])
            for own, other in ((a, b), (b, a)):
                hits.append((own, other, speed))
                body = bodies[own]
                if (before["x"][other] - body["x"]) * body["vx"] + (before["y"][other] - body["y"]) * body["vy"] > 0:
                    bodies[own] = before[own]
                    body["vx"] = body["vy"] = body["yaw_rate"] = self.motions["speed"][own] = 0.0
        return hits

    def records(self, seconds: float) -> np.ndarray:
        """A wire.ACTOR for each slot after a tick. As in Unreal, acceleration is a difference of velocities."""
        bodies = self.bodies
        states = self.states
        records = np.zeros(len(self.bodies), wire.ACTOR)
        records["motion"] = _report(bodies, states, seconds, WALKER_EXTENTS[2], int(Kind.WALKER))
        records["id"] = states["actor"]
        records["active"] = bodies["kind"] != Kind.NONE
        for field in _CONTROL[:-1]:
            records[field] = states[field]
        records["gear"] = states["gear"]
        records["speed_limit"] = 30.0
        records["light_state"] = 2
        if (walks := bodies["kind"] == Kind.WALKER).any():
            records["detail"][walks] = 0
            records["walk"][walks] = np.stack(
                [states["walk_x"], states["walk_y"], 0 * states["age"], states["walk_speed"]], 1
            )[walks]
        return records


@kernel
def _gear_for(speed: float) -> int:
    rpm = abs(speed) / WHEEL_RADIUS * FINAL_RATIO * 60 / (2 * math.pi)
    gear = 1
    while gear < len(GEARS) and rpm * GEARS[gear - 1] > UP_RATIO * MAX_RPM:
        gear += 1
    return gear


@kernel
def _prepare(
    bodies: np.ndarray, motions: np.ndarray, states: np.ndarray, seconds: float, gravity: float, walker: int
) -> None:
    """Changes gear, and moves those who fall or walk. The rest get the MOTION to drive with."""
    for slot in range(len(bodies)):
        body = bodies[slot]
        motion = motions[slot]
        state = states[slot]
        motion.gear_sign = 0
        if not state.simulated:
            continue
        state.age += seconds
        wanted = _gear_for(motion.speed)
        if state.manual:
            state.gear = int(state.wanted_gear)
            state.shifting = 0.0
        elif state.shifting > 0:
            state.shifting -= seconds
            if state.shifting <= 1e-9:
                state.gear += 1
                state.shifting = SHIFT_SECONDS if state.gear < wanted else 0.0
        elif state.gear or state.age > START_UP_LAG:
            state.gear = wanted  # the pedal table already includes ordinary changes of gear

        if body.kind == walker:
            body.vx = state.walk_x * state.walk_speed
            body.vy = state.walk_y * state.walk_speed
            body.yaw = math.atan2(state.walk_y, state.walk_x) if state.walk_speed else body.yaw
        if body.kind == walker or not state.grounded:
            state.vz -= gravity * seconds * (not state.grounded and not state.weightless)
            body.x += body.vx * seconds
            body.y += body.vy * seconds
            body.z += state.vz * seconds
            body.yaw += body.yaw_rate * seconds
            continue
        motion.throttle = min(max(state.throttle, 0.0), 1.0) * (state.gear != 0 and state.shifting == 0)
        motion.steer = min(max(state.steer, -1.0), 1.0)
        motion.brake = 1.0 if state.hand_brake else min(max(state.brake, 0.0), 1.0)
        motion.gear_sign = -1 if state.reverse or state.gear < 0 else 1
        engine = ENGINE_INERTIA * (GEARS[wanted - 1] * FINAL_RATIO / WHEEL_RADIUS) ** 2
        taken_up = state.slip * (1 - math.exp(-seconds / SKID_SECONDS))
        motion.drag = taken_up * engine / (engine + MASS) / seconds + OVER_REV_DRAG * (state.shifting > 0)
        state.slip -= taken_up


@kernel
def _meet_ground(bodies: np.ndarray, motions: np.ndarray, states: np.ndarray, ground: np.ndarray) -> None:
    for slot in range(len(bodies)):
        body = bodies[slot]
        motion = motions[slot]
        state = states[slot]
        if not state.simulated:
            continue
        if not state.grounded and body.z <= ground[slot, 0] + CONTACT:
            state.grounded = True
            motion.speed = body.vx * math.cos(body.yaw) + body.vy * math.sin(body.yaw)
        elif math.isnan(ground[slot, 0]):
            state.grounded = False
        if state.grounded:
            body.z = ground[slot, 0]
            body.slope = ground[slot, 1]
            state.vz = motion.speed * ground[slot, 1]


@kernel
def _report(bodies: np.ndarray, states: np.ndarray, seconds: float, middle: float, walker: int) -> np.ndarray:
    motions = np.zeros((len(bodies), 15))
    for slot in range(len(bodies)):
        body = bodies[slot]
        state = states[slot]
        row = motions[slot]
        row[0] = body.x
        row[1] = body.y
        row[2] = body.z + middle * (body.kind == walker)
        row[3] = math.degrees(math.atan(body.slope))
        row[4] = math.degrees(body.yaw)
        row[11] = math.degrees(body.yaw_rate)
        for axis, velocity in enumerate((body.vx, body.vy, state.vz)):
            row[6 + axis] = velocity
            row[12 + axis] = (velocity - state.reported[axis]) / seconds
            state.reported[axis] = velocity
    return motions
