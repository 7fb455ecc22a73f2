"""The vehicles, walkers and props of a lite server: the built-in model, plus Unreal's quirks that a client must meet.

A new car falls to the ground and ignores the throttle at first. A teleport keeps velocity and control. A car that is
given a velocity loses some in spinning up its engine, and more unless it is in a suitable gear. Those are estimates.
A body without physics has no velocity.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from carla_rl.jit import kernel
from carla_rl.roads.town import Town
from carla_rl.server import wire
from carla_rl.server.physics.ground import Ground
from carla_rl.server.physics.kerbs import Kerbs
from carla_rl.sim import contact, vehicle
from carla_rl.sim.config import VehicleConfig
from carla_rl.sim.models import Model, open_door_of
from carla_rl.sim.scene import BODY, VEHICLE_KINDS, WALKER_EXTENTS, BodyKind, Light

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
TWO_WHEELER_MASS = 100.0  # with its rider
PROP_DENSITY = 200.0  # kg for each cubic metre of its box; an estimate
TAKE_OFF_SPEED = 1.0  # m/s away from the ground
CONTACT_DISTANCE = 0.02  # m; this close to the ground counts as on it
ROAD_COLLISION_DEPTH = 0.1  # m; an airborne body this far into the ground has hit the road
SHORT_TELEPORT_DISTANCE = 5.0  # m; a body that moves less than this, and
SHORT_TELEPORT_HEIGHT = 0.25  # rises or sinks less than this, stays on the ground
MAX_PITCH_DEGREES = 80
FIRST_SPEED_LIMIT_KMH = 30.0  # until a vehicle passes a sign
CORPSE_SECONDS = 10.0  # after which a dead walker is destroyed; `AfterLifeSpan` in CARLA's WalkerBase.h

PROP_KINDS = (BodyKind.STATIC, BodyKind.DEBRIS)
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
_STATE = np.dtype(
    [
        ("control", "f8", 7),  # the fields of `carla.VehicleControl`
        ("walk_x", "f8"),  # a walker's direction, as a unit vector
        ("walk_y", "f8"),
        ("walk_speed", "f8"),
        ("age", "f8"),  # seconds since it was spawned
        ("vz", "f8"),
        ("slip", "f8"),  # how much faster it goes than its engine, in m/s
        ("shift_timer", "f8"),  # seconds until the next gear engages; 0 when not shifting
        ("mass", "f8"),
        ("dead_seconds", "f8"),  # since a walker was killed
        ("speed_limit", "f8"),  # km/h
        ("seconds_at_stop", "f8"),  # since it reached the stop sign that it is at
        ("actor_id", "i8"),
        ("model_kind", "i8"),  # its box is a VEHICLE also for a bicycle or an emergency vehicle
        ("gear", "i8"),
        ("grounded", "i8"),
        ("simulate_physics", "i8"),
        ("gravity_disabled", "i8"),
        ("invincible", "i8"),
        ("dead", "i8"),
        ("knocked_over_by", "i8"),  # an actor id, or 0
        ("previous_velocity", "f8", 3),  # in the last snapshot
    ]
)
"""What a server keeps about a body beside the built-in model's BODY and MOTION."""


class Collision(NamedTuple):
    slot: int
    other_slot: int  # or ROAD, or KERB
    speed: float  # relative, in m/s


class Bodies:
    """Each body has a slot in three arrays. A walker's `z` is its underside here, and its centre on the wire.

    Kinds are compared by `value`, which numpy does many times faster.
    """

    def __init__(self, town: Town, has_terrain: bool, vehicle_config: VehicleConfig) -> None:
        self.ground = Ground(town, has_terrain)
        self.kerbs = Kerbs(town)
        self._vehicle_config = vehicle_config
        self.boxes = np.zeros(1, BODY)
        self.motions = np.zeros(1, vehicle.MOTION)
        self.states = np.zeros(1, _STATE)
        self.open_doors: set[tuple[int, int]] = set()  # the car's slot, and the side as in `open_door_of`

    def add(self, actor_id: int, model: Model, transform: wire.Transform) -> int | None:
        """Returns the new body's slot, or None if the place is occupied or in the ground. A prop fits anywhere."""
        slot = self._free_slot()
        kind = BodyKind.VEHICLE if model.kind in VEHICLE_KINDS else model.kind
        body = self.boxes[slot]
        body["kind"] = kind
        body["half_length"] = model.half_length
        body["half_width"] = model.half_width
        state = self.states[slot]
        state["actor_id"] = actor_id
        state["model_kind"] = model.kind
        state["simulate_physics"] = kind not in PROP_KINDS
        state["speed_limit"] = FIRST_SPEED_LIMIT_KMH
        self.set_dynamics(slot, {}, _mass_of(model))
        self.teleport(slot, transform)
        if kind in PROP_KINDS:
            return slot
        if kind == BodyKind.WALKER:
            self._lift_walker(slot)
        if self._below_ground(np.array([slot]), 0.0)[0] or contact.first_overlap(self.boxes[None], slot)[0] >= 0:
            self.remove(slot)
            return None
        return slot

    def _lift_walker(self, slot: int) -> None:
        """As in Unreal, one that is spawned with its legs in the ground is set on top of it."""
        height = self._ground_under(np.array([slot]))[0, 0] + 2 * CONTACT_DISTANCE
        body = self.boxes[slot]
        if 0 < height - body["z"] < WALKER_EXTENTS[2] + 2 * CONTACT_DISTANCE:
            body["z"] = height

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
        self._close_doors(slot)

    def _close_doors(self, slot: int) -> None:
        self.open_doors -= {(slot, -1), (slot, 1)}

    def set_physics(self, slot: int, enabled: bool) -> None:
        """As in Unreal, a change stops the body and shuts its doors."""
        if enabled == self.states["simulate_physics"][slot]:
            return
        self.states["simulate_physics"][slot] = enabled
        self.states["vz"][slot] = 0.0
        self._stop(slot)
        self._close_doors(slot)

    def _stop(self, slot: int) -> None:
        body = self.boxes[slot]
        body["vx"] = body["vy"] = body["yaw_rate"] = 0.0
        self.motions["speed"][slot] = 0.0

    def _takes_velocity(self, slot: int) -> bool:
        """A prop with physics only falls."""
        state = self.states[slot]
        return bool(state["simulate_physics"]) and int(state["model_kind"]) not in PROP_KINDS

    def visible_boxes(self) -> np.ndarray:
        """A BODY for each slot, with its model's kind, and one for each open door."""
        boxes = self.boxes.copy()
        boxes["kind"] = self.states["model_kind"]
        doors = [open_door_of(boxes[slot], side) for slot, side in sorted(self.open_doors)]
        return np.concatenate([boxes, np.array(doors, BODY)])

    def set_dynamics(self, slot: int, gains: Mapping[str, float], mass: float) -> None:
        """`gains` multiply the fields of the server's vehicle config that they name."""
        factors = [gains.get(name, 1.0) for name in VehicleConfig.model_fields]
        vehicle.set_parameters(self.motions, slot, vehicle.parameter_vector(self._vehicle_config) * factors)
        self.states["mass"][slot] = max(mass, 1.0)

    def _origin_height(self, slot: int) -> float:
        """How far the actor's origin is above the body's underside."""
        return WALKER_EXTENTS[2] if self.boxes["kind"][slot] == BodyKind.WALKER.value else 0.0

    def transform(self, slot: int) -> wire.Transform:
        x, y, z, yaw, slope, *_ = self.boxes[slot].item()
        location = [x, y, z + self._origin_height(slot)]
        rotation = [math.degrees(math.atan(slope)), math.degrees(yaw), 0.0]
        return [location, rotation]

    def teleport(self, slot: int, transform: wire.Transform) -> None:
        (x, y, origin_z), (pitch, yaw, _) = transform
        z = origin_z - self._origin_height(slot)
        pitch = math.remainder(pitch, 360)  # many waypoints have a pitch of 360
        pitch = max(min(pitch, MAX_PITCH_DEGREES), -MAX_PITCH_DEGREES)
        body = self.boxes[slot]
        distance = math.hypot(x - body["x"], y - body["y"])
        is_short = distance < SHORT_TELEPORT_DISTANCE and abs(z - body["z"]) < SHORT_TELEPORT_HEIGHT
        body["x"] = x
        body["y"] = y
        body["z"] = z
        body["yaw"] = math.remainder(math.radians(yaw), math.tau)
        body["slope"] = math.tan(math.radians(pitch))
        state = self.states[slot]
        state["grounded"] &= is_short
        state["knocked_over_by"] = 0

    def set_vehicle_control(self, slot: int, control: Sequence[float]) -> None:
        """`control` has the fields of `carla.VehicleControl`, in order."""
        self.states["control"][slot] = control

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
        if not self._takes_velocity(slot):
            return 0.0
        body = self.boxes[slot]
        motion = self.motions[slot]
        state = self.states[slot]
        body["vx"], body["vy"], state["vz"] = velocity
        forward_speed = body["vx"] * math.cos(body["yaw"]) + body["vy"] * math.sin(body["yaw"])
        change = forward_speed - motion["speed"]
        motion["speed"] += change
        state["grounded"] &= state["vz"] < motion["speed"] * body["slope"] + TAKE_OFF_SPEED
        return change

    def set_planar_velocity(self, slot: int, vx: float, vy: float) -> None:
        """Like `set_velocity`, but a body on the ground stays there."""
        state = self.states[slot]
        was_grounded = state["grounded"]
        self.set_velocity(slot, (vx, vy, state["vz"]))
        state["grounded"] = was_grounded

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
        if not self._takes_velocity(slot):
            return
        speed = self.motions["speed"][slot]
        self.boxes["yaw_rate"][slot] = yaw_rate
        self.motions["curvature"][slot] = yaw_rate / speed if abs(speed) > 1 else 0.0

    def _ground_under(self, slots: np.ndarray) -> np.ndarray:
        """(slots, 2): the height and slope under each of these bodies; NaN where there is no ground."""
        return self.ground.under(self.boxes[slots], self.states["grounded"][slots])

    def _below_ground(self, slots: np.ndarray, depth: float) -> np.ndarray:
        """For each of these bodies, whether either end is `depth` metres below the ground."""
        ground = self._ground_under(slots)
        boxes = self.boxes[slots]
        end_drop = np.abs(boxes["slope"] - ground[:, 1]) * boxes["half_length"]
        end_drop[boxes["kind"] == BodyKind.WALKER.value] = 0.0
        return boxes["z"] - end_drop < ground[:, 0] - depth + CONTACT_DISTANCE

    def tick(self, dt: float) -> list[Collision]:
        """Moves every body, whatever other body is in its way. Returns the collisions with the road."""
        road_collisions = self._road_collisions()
        kinds = int(BodyKind.VEHICLE), int(BodyKind.WALKER)
        _apply_controls(self.boxes, self.motions, self.states, dt, vehicle.GRAVITY, *kinds)
        vehicle.drive(self.boxes, self.motions, dt)
        slots = np.flatnonzero(self.states["simulate_physics"])
        _snap_to_ground(self.boxes, self.motions, self.states, slots, self._ground_under(slots))
        return road_collisions

    def _road_collisions(self) -> list[Collision]:
        airborne = np.flatnonzero(self.states["simulate_physics"] > self.states["grounded"])
        if len(airborne) == 0:
            return []
        slots = airborne[self._below_ground(airborne, ROAD_COLLISION_DEPTH)]
        return [Collision(slot, ROAD, speed=1.0) for slot in slots.tolist()]

    def kerb_collisions(self, slots: Sequence[int]) -> list[Collision]:
        """After a tick, one for each of these cars that moves while it straddles a kerb."""
        speeds = np.abs(self.motions["speed"])
        moving = [slot for slot in slots if speeds[slot] > 0 and self.states["grounded"][slot]]
        if not moving:
            return []
        straddling = np.compress(self.kerbs.straddled_by(self.boxes[moving]), moving)
        return [Collision(slot, KERB, float(speeds[slot])) for slot in straddling.tolist()]

    def expired_actor_ids(self) -> list[int]:
        """Those of the walkers that have been dead for CORPSE_SECONDS."""
        return self.states["actor_id"][self.states["dead_seconds"] >= CORPSE_SECONDS].tolist()

    def kill(self, slot: int) -> None:
        state = self.states[slot]
        state["dead"] = True
        state["walk_speed"] = 0.0

    def knock_over(self, slot: int, by_slot: int) -> None:
        """Until it is teleported, it ignores its pedals, and the car that hit it drives over it."""
        self.states["knocked_over_by"][slot] = self.states["actor_id"][by_slot]
        self._stop(slot)

    def take_snapshots(self, dt: float) -> np.ndarray:
        """A wire.ACTOR_SNAPSHOT for each slot. Call it once a tick: as in Unreal, acceleration is a difference of
        velocities."""
        states = self.states
        snapshots = np.zeros(len(self.boxes), wire.ACTOR_SNAPSHOT)
        snapshots["kinematics"] = _kinematics(self.boxes, states, dt, WALKER_EXTENTS[2], int(BodyKind.WALKER))
        snapshots["id"] = states["actor_id"]
        snapshots["active"] = self.boxes["kind"] != BodyKind.NONE.value
        for column, field in enumerate(_ECHOED_CONTROL_FIELDS):
            snapshots[field] = states["control"][:, column]
        snapshots["gear"] = states["gear"]
        snapshots["speed_limit"] = states["speed_limit"]
        snapshots["traffic_light_state"] = int(Light.GREEN)
        is_walker = self.boxes["kind"] == BodyKind.WALKER.value
        if is_walker.any():
            walk_z = np.zeros(len(states))
            controls = np.stack([states["walk_x"], states["walk_y"], walk_z, states["walk_speed"]], axis=1)
            snapshots["type_dependent"][is_walker] = 0
            snapshots["walker_control"][is_walker] = controls[is_walker]
        snapshots["type_dependent"][self.boxes["kind"] > BodyKind.WALKER.value] = 0  # a prop has none
        return snapshots


def _mass_of(model: Model) -> float:
    if model.kind in PROP_KINDS:
        return PROP_DENSITY * 8 * model.half_length * model.half_width * model.half_height
    return {BodyKind.WALKER: WALKER_MASS, BodyKind.BICYCLE: TWO_WHEELER_MASS}.get(model.kind, VEHICLE_MASS)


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
    boxes: np.ndarray,
    motions: np.ndarray,
    states: np.ndarray,
    dt: float,
    gravity: float,
    vehicle_kind: int,
    walker_kind: int,
) -> None:
    """Shifts gears, and moves all but the cars on the ground. Those get their inputs for `vehicle.drive`."""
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
        throttle, steer, brake, hand_brake, reverse, manual_gear_shift, manual_gear = state.control
        if manual_gear_shift:
            state.gear = int(manual_gear)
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
        if body.kind != vehicle_kind or not state.grounded:
            if not state.grounded and not state.gravity_disabled:
                state.vz -= gravity * dt
            body.x += body.vx * dt
            body.y += body.vy * dt
            body.z += state.vz * dt
            body.yaw += body.yaw_rate * dt
            continue

        in_gear = state.gear != 0 and state.shift_timer == 0 and not state.knocked_over_by
        motion.throttle = min(max(throttle, 0.0), 1.0) if in_gear else 0.0
        motion.steer = min(max(steer, -1.0), 1.0)
        motion.brake = 1.0 if hand_brake or state.knocked_over_by else min(max(brake, 0.0), 1.0)
        motion.gear_sign = -1 if reverse or state.gear < 0 else 1
        # Spinning up the engine slows the car, as if it had picked up this much mass at rest.
        engine_mass = ENGINE_INERTIA * (GEAR_RATIOS[target_gear - 1] * FINAL_RATIO / WHEEL_RADIUS) ** 2
        absorbed_slip = state.slip * (1 - math.exp(-dt / SLIP_SECONDS))
        spin_up_drag = absorbed_slip * engine_mass / (engine_mass + VEHICLE_MASS) / dt
        shift_drag = OVER_REV_DRAG if state.shift_timer > 0 else 0.0
        motion.drag = spin_up_drag + shift_drag
        state.slip -= absorbed_slip


@kernel
def _snap_to_ground(
    boxes: np.ndarray, motions: np.ndarray, states: np.ndarray, slots: np.ndarray, ground: np.ndarray
) -> None:
    """Of the bodies in `slots`, lands those that fall, drops those without `ground`, and keeps the rest on it."""
    for row, slot in enumerate(slots):
        body = boxes[slot]
        motion = motions[slot]
        state = states[slot]
        height = ground[row, 0]
        slope = ground[row, 1]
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
