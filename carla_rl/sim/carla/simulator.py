"""One world on a CARLA server, reported as a scene."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from carla_rl.errors import SimulatorError
from carla_rl.roads.town import Town
from carla_rl.sim import contact
from carla_rl.sim.carla import towns
from carla_rl.sim.carla.address import Server
from carla_rl.sim.carla.connection import Connection
from carla_rl.sim.scene import FOREIGN_SLOTS, STEP, TICKS, ActorCounts, EpisodeWeather, Kind, Light, Scene, bodies_at
from carla_rl.sim.settings import CameraConfig

if TYPE_CHECKING:
    from carla_rl.sim.carla.actors import Actors
    from carla_rl.sim.carla.lights import Lights
    from carla_rl.sim.carla.traffic_manager import Manager

RECOUNT = 10  # snapshots after which all actors are listed again
Shape = tuple[float, float, Kind, float]  # half its length and width, its kind, and its underside's offset


class CarlaSimulator:
    """After a SimulatorError, the next `place` connects afresh."""

    def __init__(
        self,
        server: Server,
        town: str,
        preferred_town: str,
        blueprint: str,
        actor_counts: ActorCounts,
        ticks: int = TICKS,
        cameras: Mapping[str, CameraConfig] | None = None,
    ) -> None:
        self._ticks = ticks
        self._mounts = cameras or {}
        self._sky: EpisodeWeather | None = None
        self._wanted = (town, preferred_town)
        self._blueprint = blueprint
        self._actor_counts = actor_counts
        self._stack = contextlib.ExitStack()
        self._finaliser = weakref.finalize(self, self._stack.close)  # also at exit: a forgotten world would stand still
        try:
            self._server = self._stack.enter_context(server.claim())
            self._connection = Connection(self._server)
            self._stack.callback(self._connection.close)
            self.name = self._connection.simulator
            self.town = self._connect()
        except BaseException:
            self.close()
            raise
        self.scene = Scene.empty(self.town, 1, actor_counts.slots)

    def _connect(self) -> Town:
        from carla_rl.sim.carla.actors import Actors
        from carla_rl.sim.carla.cameras import Cameras
        from carla_rl.sim.carla.traffic_manager import Manager

        connection = self._connection
        connection.open()
        connection.take_over()
        town = towns.enter(connection, *self._wanted)
        connection.synchronise(STEP / self._ticks, renders=bool(self._mounts))
        self._cameras = Cameras(connection, self._mounts)
        with connection.guard("listing its blueprints"):
            self._actors: Actors = Actors(
                connection, self._blueprint, self._actor_counts, STEP / self._ticks, self._cameras
            )
            connection.world.tick()
        with connection.guard("starting the Traffic Manager"):
            self._manager: Manager | None = Manager(connection) if self._actor_counts.managed else None
        self._lights: Lights | None = None
        self._shapes: dict[int, Shape] = {}  # of every actor
        self._users: list[int] = []  # the road users among them
        self._surveys = 0
        return town

    def place(self, worlds: np.ndarray, starts: np.ndarray, lights: np.ndarray | None = None) -> np.ndarray:
        if self._connection.world is None:
            if not self._finaliser.alive:
                raise SimulatorError(f"the environment on {self._server} is closed. Make a new one.")
            self._server.wait()
            if self._connect().digest != self.town.digest:
                self._connection.close()
                raise SimulatorError(f"the server {self._server} came back with another {self.town.name}.")
        actor_counts = self._actor_counts
        actors = self._actors
        manager = self._manager
        managed = slice(actor_counts.cars - actor_counts.managed, actor_counts.cars)
        with self._connection.guard("starting an episode"):
            starts = self._clear_of_foreigners(starts[0])
            if not starts["kind"][0]:
                return np.array([False])
            if manager:
                manager.release(actors.ids[managed])
                manager.seed(starts)
            if self._sky:
                from carla_rl.sim.carla import weather

                self._connection.set_weather(weather.parameters(self._sky))
            # The Traffic Manager would obey lights that the ego cannot see.
            unlit = np.full_like(self.scene.lights, Light.OFF) if manager else None
            self._show(unlit if lights is None else lights, afresh=manager is not None)
            if placed := actors.place(starts):
                self._surveys = -1
                self._read()
                if manager:
                    manager.take(actors.ids[managed])
        return np.array([placed])

    def _clear_of_foreigners(self, starts: np.ndarray) -> np.ndarray:
        """Empties the STARTs that other clients' actors stand on. A teleport, unlike a spawn, is never refused."""
        foreign = np.array(self._survey(self._connection.world.get_snapshot())[1], self.scene.bodies.dtype)
        starts, bodies = starts.copy(), bodies_at(starts)
        for slot in range(len(starts)) if len(foreign) else ():
            if contact.first_overlap(np.append(bodies[slot], foreign)[None], 0)[0] >= 0:
                starts["kind"][slot] = Kind.NONE
        return starts

    def step(self, controls: np.ndarray, lights: np.ndarray | None = None) -> None:
        with self._open("ticking"):
            self._show(lights)
            self._actors.control(controls[0])
            for _ in range(self._ticks):
                self._connection.tick()
            self._read()

    def replace(self, world: int, slot: int, start: np.void) -> None:
        with self._open("replacing a car"):
            self._actors.replace(slot, start)

    def set_cars(self, worlds: np.ndarray, traits: np.ndarray) -> None:
        """The server's car is its own."""

    def set_weather(self, sky: EpisodeWeather) -> None:
        self._sky = sky

    def state(self) -> list[np.ndarray] | None:
        return None

    def close(self) -> None:
        self._finaliser()

    def _open(self, doing: str) -> contextlib.AbstractContextManager[None]:
        if self._connection.world is None:
            raise SimulatorError(f"the connection to the server {self._server} is closed. Reset to connect again.")
        return self._connection.guard(doing)

    def _show(self, lights: np.ndarray | None, afresh: bool = False) -> None:
        if lights is not None:
            from carla_rl.sim.carla.lights import Lights

            self._lights = self._lights or Lights(self._connection, self.town)
            self._lights.show(lights[0], afresh)

    def _read(self) -> None:
        snapshot = self._connection.world.get_snapshot()
        row = self.scene.bodies[0]
        size = self._actor_counts.size
        self._actors.find_ego(snapshot)
        own, foreign = self._survey(snapshot)
        if 0 not in own:
            raise RuntimeError("its physics gave NaN")
        foreign.sort(key=lambda body: math.dist(body[:2], own[0][:2]))
        own.update(enumerate(foreign[:FOREIGN_SLOTS], size))
        row["kind"] = Kind.NONE
        for slot, body in own.items():
            row[slot] = body
        if lost := [slot for slot, actor in enumerate(self._actors.ids) if actor and slot not in own]:
            self._actors.remove(lost)
        self.scene.pictures = self._cameras.pictures(snapshot.frame)
        self.scene.ego_collisions = self._actors.collisions.take(self._actors.ids[: self._actor_counts.learners])
        self.scene.collided[0] = self.scene.ego_collisions[0]
        if self._lights:
            self.scene.lights[0] = self._lights.read()

    def _survey(self, snapshot: Any) -> tuple[dict[int, tuple[float, ...]], list[tuple[float, ...]]]:
        """The BODY of each of our road users by its slot, and those of other clients. Leaves out any with NaN."""
        states = {actor: snapshot.find(actor) for actor in self._users}
        self._surveys += 1
        # An actor of no interest may also have left just as a road user came.
        if len(snapshot) != len(self._shapes) or not all(states.values()) or self._surveys % RECOUNT == 0:
            self._learn_shapes([state.id for state in snapshot])
            states = {actor: snapshot.find(actor) for actor in self._users}
        slots = {actor: slot for slot, actor in enumerate(self._actors.ids)}
        own = {}
        foreign = []
        for actor, state in states.items():
            if math.isfinite(sum(body := _body(state, self._shapes[actor]))):
                if actor in slots:
                    own[slots[actor]] = body
                elif actor not in self._actors.removed:
                    foreign.append(body)
        return own, foreign

    def _learn_shapes(self, present: list[int]) -> None:
        """Asks about each actor once; a bounding box costs a round trip."""
        from carla_rl.sim.carla.collisions import kind_of

        new = [actor for actor in present if actor not in self._shapes and actor not in self._actors.removed]
        self._shapes = {actor: self._shapes.get(actor, (0.0, 0.0, Kind.NONE, 0.0)) for actor in present}
        for actor in self._connection.world.get_actors(new) if new else ():
            if kind := kind_of(actor.type_id, Kind.NONE):
                box = actor.bounding_box
                drop = box.location.z - box.extent.z if kind == Kind.WALKER else 0.0
                self._shapes[actor.id] = (box.extent.x, box.extent.y, kind, drop)
        self._users = [actor for actor, shape in self._shapes.items() if shape[2]]


def _body(state: Any, shape: Shape) -> tuple[float, ...]:
    """A BODY. This is where CARLA's degrees become radians."""
    transform = state.get_transform()
    velocity = state.get_velocity()
    at = transform.location
    rotation = transform.rotation
    pose = at.x, at.y, at.z + shape[3], math.radians(rotation.yaw), math.tan(math.radians(rotation.pitch))
    return *pose, velocity.x, velocity.y, math.radians(state.get_angular_velocity().z), *shape[:3]
