"""The vehicles and walkers of a lite server: the built-in model, plus Unreal's quirks that a client must cope with.

A new car falls to the ground and ignores the throttle at first. A teleport keeps velocity and control. A car that is
given a velocity loses some in spinning up its engine, and more unless it is in a suitable gear. Those are estimates.
A car passes through an invincible walker without a collision, and kills any other walker that it touches.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from carla_rl.jit import kernel
from carla_rl.roads.town import Town
from carla_rl.server import wire
from carla_rl.server.kerbs import Kerbs
from carla_rl.sim import contact, vehicle
from carla_rl.sim.config import VehicleConfig
from carla_rl.sim.scene import BODY, CAR_EXTENTS, WALKER_EXTENTS, BodyKind, Light

START_UP_SECONDS = 2.0  # for which a new car stays in neutral
SLIP_SECONDS = 0.08  # the time constant with which a new speed reaches the engine
ENGINE_INERTIA = 1.0  # kg m²
GEAR_RATIOS = (4.584, 2.964, 1.912, 1.446, 1.0, 0.746)
FINAL_RATIO = 3.21
UP_RATIO = 0.46  # the share of MAX_RPM above which the gearbox shifts up
MAX_RPM = 6500.0
WHEEL_RADIUS = 0.355  # m
SHIFT_SECONDS = 0.5
OVER_REV_DRAG = 1.0  # m/s², while the gearbox catches up with a new speed
VEHICLE_MASS = 1696.0  # kg
WALKER_MASS = 80.0
TAKE_OFF_SPEED = 1.0  # m/s away from the ground
CONTACT_DISTANCE = 0.02  # m; this close to the ground counts as on it
ROAD_COLLISION_DEPTH = 0.1  # m; an airborne body this far into the ground has hit the road
SHORT_TELEPORT_DISTANCE = 5.0  # m; a body that moves less than this, and
SHORT_TELEPORT_HEIGHT = 0.25  # rises or sinks less than this, stays on the ground
MAX_PITCH_DEGREES = 80
SPEED_LIMIT_KMH = 30.0  # reported everywhere
CORPSE_SECONDS = 10.0  # after which a dead walker is destroyed; `AfterLifeSpan` in CARLA's WalkerBase.h

EXTENTS = {BodyKind.VEHICLE: CAR_EXTENTS, BodyKind.WALKER: WALKER_EXTENTS}
ROAD = -2  # in place of a slot, in a collision with the road
KERB = -3  # and with a kerb

# Columns of a snapshot's `kinematics`; for a vector, that of its x.
_LOCATION = 0
_PITCH = 3
_YAW = 4
_VELOCITY = 6
_YAW_RATE = 11
_ACCELERATION = 12

_ECHOED_CONTROL_FIELDS = ("throttle", "steer", "brake", "hand_brake", "reverse", "manual_gear_shift")
_CONTROL_FIELDS = (*_ECHOED_CONTROL_FIELDS, "manual_gear")
_STATE = np.dtype(
    [
        *((name, "f8") for name in _CONTROL_FIELDS),
        ("walk_x", "f8"),  # a walker's direction, as a unit vector
        ("walk_y", "f8"),
        ("walk_speed", "f8"),
        ("age", "f8"),  # seconds since it was spawned
        ("vz", "f8"),
        ("slip", "f8"),  # how much faster it goes than its engine, in m/s
        ("shift_timer", "f8"),  # seconds until the next gear engages; 0 when not shifting
        ("mass", "f8"),
        ("dead_seconds", "f8"),  # since a walker was killed
        ("actor_id", "i8"),
        ("gear", "i8"),
        ("grounded", "i8"),
        ("simulate_physics", "i8"),
        ("gravity_disabled", "i8"),
        ("invincible", "i8"),
        ("dead", "i8"),
        ("previous_velocity", "f8", 3),  # in the last snapshot
    ]
)
"""What a server keeps about a body beside the built-in model's BODY and MOTION."""


class Collision(NamedTuple):
    slot: int
    other_slot: int  # or ROAD, or KERB
    speed: float  # relative, in m/s


class Bodies:
    """Each body has a slot in three arrays. A walker's `z` is its underside here, and its centre on the wire."""

    def __init__(self, town: Town, has_terrain: bool, vehicle_config: VehicleConfig) -> None:
        """A built town has terrain beside its roads. A generated one has nothing."""
        self._town = town
        self._kerbs = Kerbs(town)
        self._has_terrain = has_terrain
        self._vehicle_config = vehicle_config
        self.boxes = np.zeros(1, BODY)
        self.motions = np.zeros(1, vehicle.MOTION)
        self.states = np.zeros(1, _STATE)

    def add(self, actor_id: int, kind: BodyKind, transform: wire.Transform) -> int | None:
        """Returns the new body's slot, or None if the place is occupied or below ground."""
        slot = self._free_slot()
        half_length, half_width, _ = EXTENTS[kind]
        body = self.boxes[slot]
        body["kind"] = kind
        body["half_length"] = half_length
        body["half_width"] = half_width
        state = self.states[slot]
        state["actor_id"] = actor_id
        state["simulate_physics"] = True
        self.set_dynamics(slot, {}, VEHICLE_MASS if kind == BodyKind.VEHICLE else WALKER_MASS)
        self.teleport(slot, transform)
        if self._below_ground(0.0)[slot] or contact.first_overlap(self.boxes[None], slot)[0] >= 0:
            self.remove(slot)
            return None
        return slot

    def _free_slot(self) -> int:
        """Doubles the arrays if they are full."""
        if self.boxes["kind"].all():
            self.boxes = _doubled(self.boxes)
            self.motions = _doubled(self.motions)
            self.states = _doubled(self.states)
        return int(np.argmin(self.boxes["kind"]))

    def remove(self, slot: int) -> None:
        self.boxes[slot] = 0
        self.motions[slot] = 0
        self.states[slot] = 0

    def set_dynamics(self, slot: int, gains: Mapping[str, float], mass: float) -> None:
        """`gains` multiply the fields of the server's vehicle config that they name."""
        factors = [gains.get(name, 1.0) for name in VehicleConfig.model_fields]
        vehicle.set_parameters(self.motions, slot, vehicle.parameter_vector(self._vehicle_config) * factors)
        self.states["mass"][slot] = max(mass, 1.0)

    def _origin_height(self, slot: int) -> float:
        """How far the actor's origin is above the body's underside."""
        return WALKER_EXTENTS[2] if self.boxes["kind"][slot] == BodyKind.WALKER else 0.0

    def transform(self, slot: int) -> wire.Transform:
        x, y, z, yaw, slope, *_ = self.boxes[slot].item()
        location = [x, y, z + self._origin_height(slot)]
        rotation = [math.degrees(math.atan(slope)), math.degrees(yaw), 0.0]
        return [location, rotation]

    def teleport(self, slot: int, transform: wire.Transform) -> None:
        (x, y, origin_z), (pitch, yaw, _) = transform
        z = origin_z - self._origin_height(slot)
        pitch = max(min(pitch, MAX_PITCH_DEGREES), -MAX_PITCH_DEGREES)
        body = self.boxes[slot]
        distance = math.hypot(x - body["x"], y - body["y"])
        is_short = distance < SHORT_TELEPORT_DISTANCE and abs(z - body["z"]) < SHORT_TELEPORT_HEIGHT
        body["x"] = x
        body["y"] = y
        body["z"] = z
        body["yaw"] = math.remainder(math.radians(yaw), math.tau)
        body["slope"] = math.tan(math.radians(pitch))
        self.states["grounded"][slot] &= is_short

    def set_vehicle_control(self, slot: int, control: Sequence[float]) -> None:
        """`control` has the fields of `carla.VehicleControl`, in order."""
        self.states[list(_CONTROL_FIELDS)][slot] = tuple(control)

    def set_walker_control(self, slot: int, direction: Sequence[float], speed: float) -> None:
        """A dead walker ignores it."""
        if self.states["dead"][slot]:
            return
        x, y, _ = direction
        length = math.hypot(x, y)
        state = self.states[slot]
        state["walk_x"] = x / length if length else 0.0
        state["walk_y"] = y / length if length else 0.0
        state["walk_speed"] = speed

    def set_velocity(self, slot: int, velocity: Sequence[float]) -> float:
        """A car on the ground keeps only the forward part. Returns the change in forward speed."""
        body = self.boxes[slot]
        motion = self.motions[slot]
        state = self.states[slot]
        body["vx"], body["vy"], state["vz"] = velocity
        forward_speed = body["vx"] * math.cos(body["yaw"]) + body["vy"] * math.sin(body["yaw"])
        change = forward_speed - motion["speed"]
        motion["speed"] += change
        state["grounded"] &= state["vz"] < motion["speed"] * body["slope"] + TAKE_OFF_SPEED
        return change

    def set_target_velocity(self, slot: int, velocity: Sequence[float]) -> None:
        """Like `set_velocity`, but the engine and the gearbox have to catch up."""
        change = self.set_velocity(slot, velocity)
        motion = self.motions[slot]
        state = self.states[slot]
        motion["gear"] = 0
        state["slip"] = max(state["slip"] + change, 0.0)
        gear_too_low = motion["speed"] > 1 and state["gear"] < _gear_for(motion["speed"])
        state["shift_timer"] = SHIFT_SECONDS if gear_too_low else 0.0

    def set_yaw_rate(self, slot: int, yaw_rate: float) -> None:
        """In radians a second."""
        speed = self.motions["speed"][slot]
        self.boxes["yaw_rate"][slot] = yaw_rate
        self.motions["curvature"][slot] = yaw_rate / speed if abs(speed) > 1 else 0.0

    def _ground(self) -> np.ndarray:
        """(slots, 2): the height and slope under each body; NaN where there is no ground."""
        ground = contact.ground_under(self._town, self.boxes, max_depth=1000.0)
        if not self._has_terrain:
            return ground
        off_road = np.isnan(ground[:, 0])
        if off_road.any():
            z = self.boxes["z"][off_road]
            ground[off_road, 0] = np.where(self.states["grounded"][off_road], z, np.minimum(z, 0.0))
            ground[off_road, 1] = 0.0
        return ground

    def _below_ground(self, depth: float) -> np.ndarray:
        """For each body, whether either end is `depth` metres below the ground."""
        ground = self._ground()
        end_drop = np.abs(self.boxes["slope"] - ground[:, 1]) * self.boxes["half_length"]
        return self.boxes["z"] - end_drop < ground[:, 0] - depth + CONTACT_DISTANCE

    def tick(self, dt: float) -> list[Collision]:
        """Moves every body. A collision between two is listed once for each."""
        road_collisions = self._road_collisions()
        previous = self.boxes.copy()
        _apply_controls(self.boxes, self.motions, self.states, dt, vehicle.GRAVITY, int(BodyKind.WALKER))
        vehicle.drive(self.boxes, self.motions, dt)
        _snap_to_ground(self.boxes, self.motions, self.states, self._ground())
        return road_collisions + self._resolve_collisions(previous)

    def _road_collisions(self) -> list[Collision]:
        airborne = self.states["simulate_physics"] > self.states["grounded"]
        if not airborne.any():
            return []
        slots = np.flatnonzero(airborne & self._below_ground(ROAD_COLLISION_DEPTH))
        return [Collision(slot, ROAD, speed=1.0) for slot in slots.tolist()]

    def kerb_collisions(self, slots: Sequence[int]) -> list[Collision]:
        """After a tick, one for each of these cars that moves while it straddles a kerb."""
        speeds = np.abs(self.motions["speed"])
        moving = [slot for slot in slots if speeds[slot] > 0 and self.states["grounded"][slot]]
        if not moving:
            return []
        straddling = np.compress(self._kerbs.straddled_by(self.boxes[moving]), moving)
        return [Collision(slot, KERB, float(speeds[slot])) for slot in straddling.tolist()]

    def expired_actor_ids(self) -> list[int]:
        """Those of the walkers that have been dead for CORPSE_SECONDS."""
        return self.states["actor_id"][self.states["dead_seconds"] >= CORPSE_SECONDS].tolist()

    def _resolve_collisions(self, previous: np.ndarray) -> list[Collision]:
        """Of two cars that overlap, each that was moving towards the other stops at its `previous` place.

        A walker dies instead, and the car drives on.
        """
        boxes = self.boxes
        overlaps = contact.first_overlaps(self._solid_boxes(), int(BodyKind.VEHICLE))
        pairs = {frozenset((slot, overlaps[slot])) for slot in np.flatnonzero(overlaps >= 0).tolist()}
        collisions = []
        for pair in pairs:
            a, b = map(int, pair)
            speed = math.hypot(boxes["vx"][a] - boxes["vx"][b], boxes["vy"][a] - boxes["vy"][b])
            collisions += [Collision(a, b, speed), Collision(b, a, speed)]
            walkers = [slot for slot in (a, b) if boxes["kind"][slot] == BodyKind.WALKER]
            if walkers:
                self._kill(walkers[0])
                continue
            for slot, other in ((a, b), (b, a)):
                body = boxes[slot]
                dx = previous["x"][other] - body["x"]
                dy = previous["y"][other] - body["y"]
                if dx * body["vx"] + dy * body["vy"] > 0:
                    boxes[slot] = previous[slot]
                    body["vx"] = body["vy"] = body["yaw_rate"] = 0.0
                    self.motions["speed"][slot] = 0.0
        return collisions

    def _solid_boxes(self) -> np.ndarray:
        """The boxes, with an empty slot for each walker that is invincible or dead."""
        intangible = np.flatnonzero(self.states["invincible"] | self.states["dead"])
        if len(intangible) == 0:
            return self.boxes
        boxes = self.boxes.copy()
        boxes["kind"][intangible] = BodyKind.NONE
        return boxes

    def _kill(self, slot: int) -> None:
        state = self.states[slot]
        state["dead"] = True
        state["walk_speed"] = 0.0

    def take_snapshots(self, dt: float) -> np.ndarray:
        """A wire.ACTOR_SNAPSHOT for each slot. Call it once a tick: as in Unreal, acceleration is a difference of
        velocities."""
        states = self.states
        snapshots = np.zeros(len(self.boxes), wire.ACTOR_SNAPSHOT)
        snapshots["kinematics"] = _kinematics(self.boxes, states, dt, WALKER_EXTENTS[2], int(BodyKind.WALKER))
        snapshots["id"] = states["actor_id"]
        snapshots["active"] = self.boxes["kind"] != BodyKind.NONE
        for field in _ECHOED_CONTROL_FIELDS:
            snapshots[field] = states[field]
        snapshots["gear"] = states["gear"]
        snapshots["speed_limit"] = SPEED_LIMIT_KMH
        snapshots["traffic_light_state"] = int(Light.GREEN)
        is_walker = self.boxes["kind"] == BodyKind.WALKER
        if is_walker.any():
            walk_z = np.zeros(len(states))
            controls = np.stack([states["walk_x"], states["walk_y"], walk_z, states["walk_speed"]], axis=1)
            snapshots["type_dependent"][is_walker] = 0
            snapshots["walker_control"][is_walker] = controls[is_walker]
        return snapshots


def _doubled(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array, np.zeros_like(array)])


@kernel
def _gear_for(speed: float) -> int:
    """The gear that the automatic gearbox would be in at this speed."""
    shaft_rpm = abs(speed) / WHEEL_RADIUS * FINAL_RATIO * 60 / (2 * math.pi)
    gear = 1
    while gear < len(GEAR_RATIOS) and shaft_rpm * GEAR_RATIOS[gear - 1] > UP_RATIO * MAX_RPM:
        gear += 1
    return gear


@kernel
def _apply_controls(
    boxes: np.ndarray, motions: np.ndarray, states: np.ndarray, dt: float, gravity: float, walker_kind: int
) -> None:
    """Shifts gears, and moves walkers and airborne cars. Cars on the ground get their inputs for `vehicle.drive`."""
    for slot in range(len(boxes)):
        body = boxes[slot]
        motion = motions[slot]
        state = states[slot]
        motion.gear_sign = 0
        if state.dead:
            state.dead_seconds += dt
        if not state.simulate_physics:
            continue
        state.age += dt
        target_gear = _gear_for(motion.speed)
        if state.manual_gear_shift:
            state.gear = int(state.manual_gear)
            state.shift_timer = 0.0
        elif state.shift_timer > 0:
            state.shift_timer -= dt
            if state.shift_timer <= 1e-9:
                state.gear += 1
                state.shift_timer = SHIFT_SECONDS if state.gear < target_gear else 0.0
        elif state.gear or state.age > START_UP_SECONDS:
            state.gear = target_gear  # the pedal table already includes ordinary gear shifts

        if body.kind == walker_kind:
            body.vx = state.walk_x * state.walk_speed
            body.vy = state.walk_y * state.walk_speed
            if state.walk_speed:
                body.yaw = math.atan2(state.walk_y, state.walk_x)
        if body.kind == walker_kind or not state.grounded:
            if not state.grounded and not state.gravity_disabled:
                state.vz -= gravity * dt
            body.x += body.vx * dt
            body.y += body.vy * dt
            body.z += state.vz * dt
            body.yaw += body.yaw_rate * dt
            continue

        in_gear = state.gear != 0 and state.shift_timer == 0
        motion.throttle = min(max(state.throttle, 0.0), 1.0) if in_gear else 0.0
        motion.steer = min(max(state.steer, -1.0), 1.0)
        motion.brake = 1.0 if state.hand_brake else min(max(state.brake, 0.0), 1.0)
        motion.gear_sign = -1 if state.reverse or state.gear < 0 else 1
        # Spinning up the engine slows the car, as if it had picked up this much mass at rest.
        engine_mass = ENGINE_INERTIA * (GEAR_RATIOS[target_gear - 1] * FINAL_RATIO / WHEEL_RADIUS) ** 2
        absorbed_slip = state.slip * (1 - math.exp(-dt / SLIP_SECONDS))
        spin_up_drag = absorbed_slip * engine_mass / (engine_mass + VEHICLE_MASS) / dt
        shift_drag = OVER_REV_DRAG if state.shift_timer > 0 else 0.0
        motion.drag = spin_up_drag + shift_drag
        state.slip -= absorbed_slip


@kernel
def _snap_to_ground(boxes: np.ndarray, motions: np.ndarray, states: np.ndarray, ground: np.ndarray) -> None:
    """Lands falling bodies, drops those that have no ground under them, and keeps the rest on it."""
    for slot in range(len(boxes)):
        body = boxes[slot]
        motion = motions[slot]
        state = states[slot]
        if not state.simulate_physics:
            continue
        height = ground[slot, 0]
        slope = ground[slot, 1]
        if not state.grounded and body.z <= height + CONTACT_DISTANCE:
            state.grounded = True
            motion.speed = body.vx * math.cos(body.yaw) + body.vy * math.sin(body.yaw)
        elif math.isnan(height):
            state.grounded = False
        if state.grounded:
            body.z = height
            body.slope = slope
            state.vz = motion.speed * slope


@kernel
def _kinematics(
    boxes: np.ndarray, states: np.ndarray, dt: float, walker_half_height: float, walker_kind: int
) -> np.ndarray:
    """(slots, 15): the `kinematics` field of each snapshot. Updates `previous_velocity`."""
    kinematics = np.zeros((len(boxes), 15))
    for slot in range(len(boxes)):
        body = boxes[slot]
        state = states[slot]
        row = kinematics[slot]
        row[_LOCATION] = body.x
        row[_LOCATION + 1] = body.y
        row[_LOCATION + 2] = body.z + (walker_half_height if body.kind == walker_kind else 0.0)
        row[_PITCH] = math.degrees(math.atan(body.slope))
        row[_YAW] = math.degrees(body.yaw)
        row[_YAW_RATE] = math.degrees(body.yaw_rate)
        for axis, velocity in enumerate((body.vx, body.vy, state.vz)):
            row[_VELOCITY + axis] = velocity
            row[_ACCELERATION + axis] = (velocity - state.previous_velocity[axis]) / dt
            state.previous_velocity[axis] = velocity
    return kinematics
