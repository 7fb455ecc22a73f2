"""Our cars and walkers on a server: spawning them, starting them at speed, and applying their controls."""

from __future__ import annotations

import collections
import math
from typing import Any

import carla
import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.sim import vehicle
from carla_rl.sim.carla.collisions import CollisionSensors
from carla_rl.sim.carla.connection import ROLE_NAME, Connection
from carla_rl.sim.carla.reading.scene_reader import find_ego
from carla_rl.sim.carla.sensors import Sensors
from carla_rl.sim.scene import WALKER_EXTENTS, ActorCounts, BodyKind

EGO = 0  # its slot
CAR_SPAWN_HEIGHT = 0.3  # m; a car placed level with the road is refused, or hits it
WALKER_SPAWN_HEIGHT = WALKER_EXTENTS[2] + 0.5  # a walker is placed by its middle, and the kerb is not in OpenDRIVE

# Settling: cars drop onto their suspension.
MAX_SETTLE_SECONDS = 3.0
REST_SECONDS = 0.1  # for which all must stay below REST_SPEED
REST_SPEED = 0.05  # m/s
MAX_DRIFT = 0.5  # m; a car that ends up further from where it was put has hit something
MAX_HEIGHT_ERROR = 1.0  # m

# Launching: cars are brought to their start speeds. It ends when they lose less speed than SPUN_UP_DECELERATION, or
# lose it steadily and at less than COASTING_DECELERATION. All three are in m/s².
MAX_LAUNCH_SECONDS = 1.5
SPUN_UP_DECELERATION = 0.6
COASTING_DECELERATION = 4.0
STEADY_TOLERANCE = SPUN_UP_DECELERATION / 4

CONTROL_TOLERANCE = 1e-3  # a server holds a control, so one this close to the last is not sent

command = carla.command


class Actors:
    """The actor in each of our slots. Actors are reused from episode to episode.

    It keeps ids rather than client objects, which all belong to the connection. A server may refuse or lose any actor
    but the ego, and that slot is then empty. It destroys a walker 10 s after a car has killed it.
    """

    def __init__(
        self,
        connection: Connection,
        blueprint_filter: str,
        actor_counts: ActorCounts,
        tick_seconds: float,
        sensors: Sensors,
    ) -> None:
        self._connection = connection
        self._actor_counts = actor_counts
        self._tick_seconds = tick_seconds
        self._sensors = sensors
        self._blueprint_library = connection.world.get_blueprint_library()
        self._blueprint_ids = self._choose_blueprints(blueprint_filter)
        self.ids = [0] * actor_counts.size  # by slot; 0 for an empty one
        # Destroyed actors stay in the snapshot until the next tick.
        self.destroyed_ids: collections.deque[int] = collections.deque(maxlen=actor_counts.size)
        self.collision_sensors = CollisionSensors(connection, self._blueprint_library)
        self._sent_controls = np.full((actor_counts.size, 3), np.nan)
        self._gear_top_speeds: list[float] = []  # the ego's

    def _choose_blueprints(self, ego_filter: str) -> list[str]:
        """The blueprint id for each slot."""
        server = self._connection.server
        matches = [name for name in self._find_blueprints(ego_filter) if name.startswith("vehicle.")]
        if not matches:
            raise CarlaRLError(
                f"the blueprint filter '{ego_filter}' matches no vehicle of the server {server}. "
                f"Set spawn.blueprint to one of: {', '.join(self._find_blueprints('vehicle.*'))}."
            )
        ego = next((name for name in vehicle.BLUEPRINTS if name in matches), matches[0])
        # The others are the car that our model of the pedals and the steering was measured on.
        other_car = next((name for name in vehicle.BLUEPRINTS if self._find_blueprints(name)), ego)
        blueprint_ids = [ego] + [other_car] * (self._actor_counts.cars - 1)
        if self._actor_counts.walkers:
            walkers = self._find_blueprints("walker.pedestrian.*")
            if not walkers:
                raise CarlaRLError(f"the server {server} has no walkers. Set traffic.walkers to 0.")
            blueprint_ids += [walkers[0]] * self._actor_counts.walkers
        return blueprint_ids

    def _find_blueprints(self, pattern: str) -> list[str]:
        return sorted(blueprint.id for blueprint in self._blueprint_library.filter(pattern))

    def _blueprint(self, slot: int) -> Any:
        blueprint = self._blueprint_library.find(self._blueprint_ids[slot])
        blueprint.set_attribute("role_name", ROLE_NAME)
        if blueprint.has_attribute("is_invincible"):  # hitting such a walker often raises no collision
            blueprint.set_attribute("is_invincible", "false")
        return blueprint

    def _is_car(self, slot: int) -> bool:
        return slot < self._actor_counts.cars

    def place(self, starts: np.ndarray) -> bool:
        """Puts each slot's actor at its START. Returns False if the ego's spot is occupied."""
        transforms = {}
        unused_slots = []
        for slot, start in enumerate(starts):
            if start["kind"] != BodyKind.NONE:
                transforms[slot] = _spawn_transform(start, self._tick_seconds)
            elif self.ids[slot]:
                unused_slots.append(slot)
        self.destroy(unused_slots)

        teleports = {slot: self._teleport_commands(slot, transforms[slot]) for slot in transforms if self.ids[slot]}
        dead_or_gone_slots = self._send(teleports)
        self.destroy(dead_or_gone_slots)
        if not self.ids[EGO]:
            spawned = self._spawn_ego(transforms[EGO])
            if not spawned:
                return False
        self._spawn({slot: transforms[slot] for slot in transforms if not self.ids[slot]})

        displaced_slots = self._settle({slot: transforms[slot].location for slot in transforms if self._is_car(slot)})
        if EGO in displaced_slots:
            return False
        self.destroy(displaced_slots)

        self._launch({slot: starts[slot] for slot in range(self._actor_counts.cars) if self.ids[slot]})
        self.collision_sensors.episode_start_frame = self._connection.world.get_snapshot().frame
        self._sent_controls[:] = np.nan
        return True

    def replace(self, slot: int, start: np.void) -> None:
        """Destroys a slot's actor, and spawns a new one at rest unless the START is empty."""
        if self.ids[slot]:
            self.destroy([slot])
        if start["kind"] != BodyKind.NONE:
            self._spawn({slot: _spawn_transform(start, self._tick_seconds)})

    def destroy(self, slots: list[int]) -> None:
        for slot in slots:
            self.collision_sensors.detach(self.ids[slot])
        self._send({slot: [command.DestroyActor(self.ids[slot])] for slot in slots})
        for slot in slots:
            self._connection.spawned_ids.discard(self.ids[slot])
            self.destroyed_ids.append(self.ids[slot])
            self.ids[slot] = 0
            self._sent_controls[slot] = np.nan

    def control_commands(self, controls: np.ndarray) -> list[Any]:
        """For one world's controls, (slots, 3) as in `Simulator.step`. They must be sent with the next tick."""
        commands = []
        for slot in self._slots_to_control(controls):
            actor_id = self.ids[slot]
            if not actor_id:
                continue
            if self._is_car(slot):
                throttle, steer, brake = controls[slot].tolist()
                control = carla.VehicleControl(abs(throttle), steer, brake, reverse=throttle < 0)
                commands.append(command.ApplyVehicleControl(actor_id, control))
            else:
                speed, yaw, _ = controls[slot].tolist()
                control = carla.WalkerControl(carla.Vector3D(math.cos(yaw), math.sin(yaw), 0.0), speed)
                commands.append(command.ApplyWalkerControl(actor_id, control))
        return commands

    def _slots_to_control(self, controls: np.ndarray) -> list[int]:
        """The ego's slot, and the others that we drive whose control has changed. Records their controls as sent."""
        if self._actor_counts.size == 1:
            return [EGO]
        unchanged = (np.abs(controls - self._sent_controls) < CONTROL_TOLERANCE).all(1)
        to_send = ~unchanged
        to_send[self._actor_counts.managed_slots] = False
        to_send[EGO] = True
        self._sent_controls[to_send] = controls[to_send]
        return np.flatnonzero(to_send).tolist()

    def _send(self, commands_by_slot: dict[int, list[Any]]) -> list[int]:
        """Sends the commands in one batch. Those for the ego must succeed. Returns the slots for which one failed."""
        others = []
        slots = []
        for slot, commands in commands_by_slot.items():
            if slot != EGO:
                others += commands
                slots += [slot] * len(commands)
        actor_ids = self._connection.apply_batch(required=commands_by_slot.get(EGO, []), optional=others)
        return sorted({slot for slot, actor_id in zip(slots, actor_ids, strict=True) if not actor_id})

    def _stop_command(self, slot: int, actor_id: int) -> Any:
        if self._is_car(slot):
            return command.ApplyVehicleControl(actor_id, carla.VehicleControl(brake=1.0, hand_brake=True))
        return command.ApplyWalkerControl(actor_id, carla.WalkerControl(speed=0.0))

    def _teleport_commands(self, slot: int, transform: Any) -> list[Any]:
        """Moves an actor and stops it. A teleport alone would keep its velocity and its control."""
        actor_id = self.ids[slot]
        commands = [command.ApplyTransform(actor_id, transform), self._stop_command(slot, actor_id)]
        if self._is_car(slot):
            commands.append(command.ApplyTargetVelocity(actor_id, carla.Vector3D()))
            commands.append(command.ApplyTargetAngularVelocity(actor_id, carla.Vector3D()))
        else:
            # Only this command fails for a dead walker. Releases differ in the height that it sets, so it goes first.
            commands.insert(0, command.ApplyWalkerState(actor_id, transform, 0.0))
        return commands

    def _spawn(self, transforms: dict[int, Any]) -> None:
        """Spawns these slots' actors in one batch. The slot of one that is refused stays empty."""
        commands = []
        for slot, transform in transforms.items():
            spawn = command.SpawnActor(self._blueprint(slot), transform)
            commands.append(spawn.then(self._stop_command(slot, command.FutureActor)))
        actor_ids = self._connection.apply_batch(optional=commands)
        for slot, actor_id in zip(transforms, actor_ids, strict=True):
            self.ids[slot] = actor_id
            if not actor_id:
                continue
            self._connection.spawned_ids.add(actor_id)
            if slot < self._actor_counts.learners:
                self.collision_sensors.attach(self._connection.world.get_actor(actor_id))

    def _spawn_ego(self, transform: Any) -> bool:
        """Spawns the ego with its sensors. Returns False if its spot is occupied."""
        connection = self._connection
        try:  # not try_spawn_actor, which reports a dead server as an occupied spot
            ego = connection.world.spawn_actor(self._blueprint(EGO), transform)
        except RuntimeError as error:
            if "collision" in str(error):
                return False
            raise
        connection.actors.append(ego)
        self.ids[EGO] = ego.id
        self.collision_sensors.attach(ego)
        self._send({EGO: [self._stop_command(EGO, ego.id)]})
        connection.world.tick()
        self._sensors.attach(ego)
        self._gear_top_speeds = _gear_top_speeds(ego.get_physics_control())
        return True

    def _settle(self, locations: dict[int, Any]) -> list[int]:
        """Ticks until these slots' cars rest on their suspension, and returns those that are not where they were put.

        One slow tick is not enough: a car is slow at the top of a bounce.
        """
        required_ticks = max(round(REST_SECONDS / self._tick_seconds), 2)
        ticks_at_rest = 0
        for _ in range(round(MAX_SETTLE_SECONDS / self._tick_seconds)):
            self._connection.tick()
            snapshot = self._connection.world.get_snapshot()
            find_ego(snapshot, self.ids[EGO])
            states = self._find_states(snapshot, list(locations))
            at_rest = all(state.get_velocity().length() < REST_SPEED for state in states.values())
            ticks_at_rest = ticks_at_rest + 1 if at_rest else 0
            if ticks_at_rest >= required_ticks:
                break

        displaced_slots = []
        for slot, state in states.items():
            error = state.get_transform().location - locations[slot]
            if math.hypot(error.x, error.y) > MAX_DRIFT or abs(error.z + CAR_SPAWN_HEIGHT) > MAX_HEIGHT_ERROR:
                displaced_slots.append(slot)
        return displaced_slots

    def _launch(self, starts: dict[int, np.void]) -> None:
        """Brings cars that rest at their STARTs up to speed.

        A velocity is given to the body alone, which would lose up to half of it in spinning up the engine. So it is
        given again at each tick, in place, until it lasts.
        """
        world = self._connection.world
        slots = list(starts)
        states = self._find_states(world.get_snapshot(), slots)
        rest_transforms = {slot: state.get_transform() for slot, state in states.items()}

        # A tick in a manual gear ends a new car's start-up lag, and releases Unreal's brake.
        controls = {}
        for slot, start in starts.items():
            controls[slot] = carla.VehicleControl(manual_gear_shift=True, gear=self._gear_for(start["speed"]))
        self._connection.tick([command.ApplyVehicleControl(self.ids[slot], controls[slot]) for slot in slots])

        speeds = np.array([start["speed"] for start in starts.values()])
        cruise_pedals = vehicle.pedal_for(np.zeros_like(speeds), speeds)
        commands = []
        for slot, pedal in zip(slots, cruise_pedals, strict=True):
            actor_id = self.ids[slot]
            controls[slot].throttle = max(pedal, 0.0)
            if slot in rest_transforms:
                commands.append(command.ApplyTransform(actor_id, rest_transforms[slot]))
            commands.append(command.ApplyVehicleControl(actor_id, controls[slot]))
            commands.append(command.ApplyTargetVelocity(actor_id, _start_velocity(starts[slot])))

        previous_deceleration = math.inf
        for _ in range(round(MAX_LAUNCH_SECONDS / self._tick_seconds)):
            self._connection.tick(commands)
            states = self._find_states(world.get_snapshot(), slots)
            speed_losses = [starts[slot]["speed"] - state.get_velocity().length() for slot, state in states.items()]
            deceleration = max(speed_losses, default=0.0) / self._tick_seconds
            is_coasting = previous_deceleration - STEADY_TOLERANCE < deceleration < COASTING_DECELERATION
            if deceleration < SPUN_UP_DECELERATION or is_coasting:
                break
            previous_deceleration = deceleration

    def _find_states(self, snapshot: Any, slots: list[int]) -> dict[int, Any]:
        """The `carla.ActorSnapshot` of each of these slots whose actor is in the world."""
        states = {slot: snapshot.find(self.ids[slot]) for slot in slots}
        return {slot: state for slot, state in states.items() if state is not None}

    def _gear_for(self, speed: float) -> int:
        """The lowest gear that reaches this speed, or else the highest."""
        for gear, top_speed in enumerate(self._gear_top_speeds, start=1):
            if speed <= top_speed:
                return gear
        return max(len(self._gear_top_speeds), 1)


def _gear_top_speeds(physics: Any) -> list[float]:
    """The speed at which each forward gear of a `carla.VehiclePhysicsControl` shifts up, m/s."""
    metres_per_turn = math.tau * physics.wheels[0].radius / 100 / physics.final_ratio  # the radius is in centimetres
    return [gear.up_ratio * physics.max_rpm / 60 * metres_per_turn / gear.ratio for gear in physics.forward_gears]


def _start_velocity(start: np.void) -> Any:
    direction = carla.Vector3D(math.cos(start["yaw"]), math.sin(start["yaw"]), start["slope"])
    return direction * start["speed"]


def _spawn_transform(start: np.void, tick_seconds: float) -> Any:
    """Where to put an actor down: one tick's travel before its START, since the tick that sets a velocity moves it."""
    x, y, z, yaw, slope, speed, kind = start.item()
    distance = speed * tick_seconds
    x -= distance * math.cos(yaw)
    y -= distance * math.sin(yaw)
    z -= distance * slope
    z += WALKER_SPAWN_HEIGHT if kind == BodyKind.WALKER else CAR_SPAWN_HEIGHT
    rotation = carla.Rotation(pitch=math.degrees(math.atan(slope)), yaw=math.degrees(yaw))
    return carla.Transform(carla.Location(x, y, z), rotation)
