"""Our cars and walkers on a server: spawning them, starting them at speed, and driving them."""

from __future__ import annotations

import collections
import math
from typing import Any

import carla
import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.sim import vehicle
from carla_rl.sim.carla.cameras import Cameras
from carla_rl.sim.carla.collisions import Collisions
from carla_rl.sim.carla.connection import ROLE, Connection
from carla_rl.sim.scene import WALKER_EXTENTS, ActorCounts, Kind

LIFT = 0.3  # a car placed level with the road is refused, or hits it
WALKER_LIFT = WALKER_EXTENTS[2] + 0.5  # a walker is placed by its middle, and the kerb is not in OpenDRIVE
SETTLING_SECONDS = 3.0  # at most
CALM_SECONDS = 0.1
LAUNCHING_SECONDS = 1.5  # at most
SPUN_UP, COASTING = 0.6, 4.0  # m/s²; a launch ends below the first, or when steady below the second
AT_REST = 0.05  # m/s
MOST_DRIFT = 0.5  # a car that ends up further from where it was put has met something
SAME_CONTROL = 1e-3  # a server holds a control, so one this close to the last is not sent

command = carla.command


class Actors:
    """Keeps ids rather than client objects, which all belong to the connection. Actors are reused from episode to
    episode. A server may refuse or lose any but the ego, and that slot is then empty."""

    def __init__(
        self, connection: Connection, blueprint_filter: str, actor_counts: ActorCounts, tick: float, cameras: Cameras
    ) -> None:
        self._tick = tick
        self._cameras = cameras
        self._connection = connection
        self._library = connection.world.get_blueprint_library()
        self._actor_counts = actor_counts
        cars = [name for name in self._names(blueprint_filter) if name.startswith("vehicle.")]
        if not cars:
            raise CarlaRLError(
                f"the blueprint filter '{blueprint_filter}' matches no vehicle of the server {connection.server}. "
                f"Set spawn.blueprint to one of: {', '.join(self._names('vehicle.*'))}."
            )
        ego = next((name for name in vehicle.BLUEPRINTS if name in cars), cars[0])
        # The others are the car that our model of the pedals and the steering was measured on.
        other = next((name for name in vehicle.BLUEPRINTS if self._names(name)), ego)
        walkers = self._names("walker.pedestrian.*")[:1]
        if actor_counts.walkers and not walkers:
            raise CarlaRLError(f"the server {connection.server} has no walkers. Set traffic.walkers to 0.")
        self._blueprints = [ego, *[other] * (actor_counts.cars - 1), *walkers * actor_counts.walkers]
        self.ids = [0] * actor_counts.size  # 0 for an empty slot
        self.removed: collections.deque[int] = collections.deque(
            maxlen=actor_counts.size
        )  # they show until the next tick
        self._sent = np.full((actor_counts.size, 3), np.nan)
        self.collisions = Collisions(connection, self._library)
        self._top_speeds: list[float] = []  # of each gear

    def _names(self, pattern: str) -> list[str]:
        return sorted(found.id for found in self._library.filter(pattern))

    def _blueprint(self, name: str) -> Any:
        blueprint = self._library.find(name)
        blueprint.set_attribute("role_name", ROLE)
        return blueprint

    def place(self, starts: np.ndarray) -> bool:
        """Starts everybody at a START, or returns False if the server would not have the ego there."""
        self.remove([slot for slot in np.flatnonzero(starts["kind"] == Kind.NONE).tolist() if self.ids[slot]])
        transforms = {slot: _transform(starts[slot], self._tick) for slot in np.flatnonzero(starts["kind"]).tolist()}
        self._apply({slot: self._teleport(slot, at) for slot, at in transforms.items() if self.ids[slot]})
        if not self.ids[0] and not self._spawn_ego(transforms[0]):
            return False
        self._spawn({slot: at for slot, at in transforms.items() if not self.ids[slot]})
        astray = self._settle({slot: at.location for slot, at in transforms.items() if slot < self._actor_counts.cars})
        if 0 in astray:
            return False
        self.remove(astray)

        self._launch({slot: starts[slot] for slot in range(self._actor_counts.cars) if self.ids[slot]})
        self.collisions.since_frame = self._connection.world.get_snapshot().frame
        self._sent[:] = np.nan
        return True

    def _launch(self, cars: dict[int, np.void]) -> None:
        """Brings cars that rest at their STARTs up to speed. A velocity is given to the body alone, which would lose up
        to half of it in spinning up the engine. So it is given again at each tick, in place, until it lasts."""
        world = self._connection.world
        poses = {slot: state.get_transform() for slot in cars if (state := world.get_snapshot().find(self.ids[slot]))}
        # A tick in a manual gear ends a new car's start-up lag, and lets Unreal's brake go.
        controls = {slot: carla.VehicleControl(manual_gear_shift=True, gear=self._gear(cars[slot])) for slot in cars}
        self._apply({slot: [command.ApplyVehicleControl(self.ids[slot], controls[slot])] for slot in cars})
        self._connection.tick()
        speeds = np.array([start["speed"] for start in cars.values()])
        launches = {}
        for (slot, start), pedal in zip(cars.items(), vehicle.pedal_for(0 * speeds, speeds), strict=True):
            controls[slot].throttle = max(pedal, 0.0)
            actor = self.ids[slot]
            velocity = carla.Vector3D(math.cos(start["yaw"]), math.sin(start["yaw"]), start["slope"]) * start["speed"]
            launches[slot] = [
                *([command.ApplyTransform(actor, poses[slot])] if slot in poses else []),
                command.ApplyVehicleControl(actor, controls[slot]),
                command.ApplyTargetVelocity(actor, velocity),
            ]
        before = math.inf
        for _ in range(round(LAUNCHING_SECONDS / self._tick)):
            self._apply(launches)
            self._connection.tick()
            states = list(map(world.get_snapshot().find, (self.ids[slot] for slot in cars)))
            losses = [speed - each.get_velocity().length() for speed, each in zip(speeds, states, strict=True) if each]
            slowing = max(losses, default=0.0) / self._tick
            if slowing < SPUN_UP or before - SPUN_UP / 4 < slowing < COASTING:
                break
            before = slowing

    def replace(self, slot: int, start: np.void) -> None:
        self.remove([slot] if self.ids[slot] else [])
        self._spawn({slot: _transform(start, self._tick)} if start["kind"] else {})

    def remove(self, slots: list[int]) -> None:
        for slot in slots:
            self.collisions.release(self.ids[slot])
        self._apply({slot: [command.DestroyActor(self.ids[slot])] for slot in slots})
        for slot in slots:
            self._connection.spawned.discard(self.ids[slot])
            self.removed.append(self.ids[slot])
            self.ids[slot] = 0
            self._sent[slot] = np.nan

    def _apply(self, commands: dict[int, list[Any]]) -> None:
        """Sends the commands of these slots in one batch. Only those for the ego must succeed."""
        others = [each for slot, own in commands.items() if slot for each in own]
        self._connection.apply(commands.get(0, []), others)

    def _halt(self, slot: int, actor: int) -> Any:
        if slot >= self._actor_counts.cars:
            return command.ApplyWalkerControl(actor, carla.WalkerControl(speed=0.0))
        return command.ApplyVehicleControl(actor, carla.VehicleControl(brake=1.0, hand_brake=True))

    def _teleport(self, slot: int, transform: Any) -> list[Any]:
        """A teleport alone would keep the velocity and the control."""
        actor = self.ids[slot]
        still = carla.Vector3D()
        rest = [command.ApplyTargetVelocity(actor, still), command.ApplyTargetAngularVelocity(actor, still)]
        return [
            command.ApplyTransform(actor, transform),
            self._halt(slot, actor),
            *rest * (slot < self._actor_counts.cars),
        ]

    def _spawn(self, transforms: dict[int, Any]) -> None:
        spawns = [
            command.SpawnActor(self._blueprint(self._blueprints[slot]), at).then(self._halt(slot, command.FutureActor))
            for slot, at in transforms.items()
        ]
        for slot, actor in zip(transforms, self._connection.apply([], spawns), strict=True):
            self.ids[slot] = actor
            self._connection.spawned.update([actor] if actor else [])
            if actor and slot < self._actor_counts.learners:
                self.collisions.watch(self._connection.world.get_actor(actor))

    def _spawn_ego(self, transform: Any) -> bool:
        connection = self._connection
        try:  # not try_spawn_actor, which reports a dead server as a taken spot
            connection.actors.append(connection.world.spawn_actor(self._blueprint(self._blueprints[0]), transform))
        except RuntimeError as error:
            if "collision" in str(error):
                return False
            raise
        self.ids[0] = connection.actors[0].id
        self.collisions.watch(connection.actors[0])
        self._apply({0: [self._halt(0, self.ids[0])]})
        connection.world.tick()
        self._cameras.attach()
        physics = connection.actors[0].get_physics_control()
        metres_a_turn = math.tau * physics.wheels[0].radius / 100 / physics.final_ratio  # the radius is in centimetres
        self._top_speeds = [
            gear.up_ratio * physics.max_rpm / 60 * metres_a_turn / gear.ratio for gear in physics.forward_gears
        ]
        return True

    def _gear(self, start: np.void) -> int:
        fitting = (gear for gear, top in enumerate(self._top_speeds, 1) if start["speed"] <= top)
        return next(fitting, len(self._top_speeds) or 1)

    def _settle(self, wanted: dict[int, Any]) -> list[int]:
        """Ticks until these cars rest on their springs, and returns those that are not where they were put. One slow
        tick is not enough: a car is slow at the top of a bounce."""
        calm = 0
        for _ in range(round(SETTLING_SECONDS / self._tick)):
            self._connection.tick()
            snapshot = self._connection.world.get_snapshot()
            self.find_ego(snapshot)
            states = {slot: state for slot in wanted if (state := snapshot.find(self.ids[slot])) is not None}
            calm = calm + 1 if all(state.get_velocity().length() < AT_REST for state in states.values()) else 0
            if calm >= max(round(CALM_SECONDS / self._tick), 2):
                break
        errors = {slot: state.get_transform().location - wanted[slot] for slot, state in states.items()}
        return [slot for slot, off in errors.items() if math.hypot(off.x, off.y) > MOST_DRIFT or abs(off.z + LIFT) > 1]

    def find_ego(self, snapshot: Any) -> Any:
        state = snapshot.find(self.ids[0])
        if state is None:
            raise RuntimeError("our car is gone: another client destroyed it or loaded a town")
        return state

    def control(self, controls: np.ndarray) -> None:
        actor_counts = self._actor_counts
        commands = {}
        due = [0]
        if actor_counts.size > 1:
            changed = ~(np.abs(controls - self._sent) < SAME_CONTROL).all(1)
            changed[actor_counts.cars - actor_counts.managed : actor_counts.cars] = False
            changed[0] = True
            self._sent[changed] = controls[changed]
            due = np.flatnonzero(changed).tolist()
        for slot in due:
            first, second, third = controls[slot].tolist()
            if (actor := self.ids[slot]) and slot < actor_counts.cars:
                drive = carla.VehicleControl(abs(first), second, third, reverse=first < 0)
                commands[slot] = [command.ApplyVehicleControl(actor, drive)]
            elif actor:
                walk = carla.WalkerControl(carla.Vector3D(math.cos(second), math.sin(second), 0.0), first)
                commands[slot] = [command.ApplyWalkerControl(actor, walk)]
        self._apply(commands)


def _transform(start: np.void, tick: float) -> Any:
    """Where to put it down. The tick that sets a car's velocity also moves it."""
    x, y, z, yaw, slope, speed, kind = start.item()
    x = x - speed * tick * math.cos(yaw)
    y = y - speed * tick * math.sin(yaw)
    z = z - speed * tick * slope
    rotation = carla.Rotation(pitch=math.degrees(math.atan(slope)), yaw=math.degrees(yaw))
    return carla.Transform(carla.Location(x, y, z + (WALKER_LIFT if kind == Kind.WALKER else LIFT)), rotation)
