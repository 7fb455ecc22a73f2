"""The simulator interface: the `Scene` that every simulator reports, and the `Simulator` protocol.

Everything is in CARLA's world frame, in metres, seconds and radians. A slot is the index of a road user in its world.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.roads.town import Town

STEP = 0.1  # seconds between decisions
TICKS = 2  # physics ticks in each step, unless a task sets another number
JITTER_SIZE = 5  # how many weather parameters are randomised


class BodyKind(enum.IntEnum):
    """What a slot holds, or what a car has hit."""

    NONE = 0  # an empty slot
    VEHICLE = 1
    WALKER = 2
    STATIC = 3  # a prop, or scenery, which has no slot but can be hit
    BICYCLE = 4
    EMERGENCY = 5  # a police car, ambulance or fire engine
    DOOR = 6  # the open door of a car
    DEBRIS = 7  # lies flat, and cannot be hit


HIT_AS = np.array([0, 1, 2, 3, 1, 1, 1, 0], np.int8)
"""For each BodyKind, what a collision with it is reported as: NONE, VEHICLE, WALKER or STATIC."""

VEHICLE_KINDS = (BodyKind.VEHICLE, BodyKind.BICYCLE, BodyKind.EMERGENCY, BodyKind.DOOR)
"""Those that observations show as vehicles."""


class Light(enum.IntEnum):
    """The state of a traffic light, numbered as in CARLA."""

    RED = 0
    YELLOW = 1
    GREEN = 2
    OFF = 3


POSE = ("x", "y", "z", "yaw", "slope")
_POSE_FIELDS = [(name, "f8") for name in POSE]

BODY = np.dtype(
    [
        *_POSE_FIELDS,
        ("vx", "f8"),
        ("vy", "f8"),
        ("yaw_rate", "f8"),
        ("half_length", "f8"),
        ("half_width", "f8"),
        ("kind", "i8"),
    ]
)
"""A road user's box, by its centre. `z` is the height of its underside and `slope` its rise per metre ahead."""

START = np.dtype([*_POSE_FIELDS, ("speed", "f8"), ("kind", "i8")])
"""A road user's initial state. `z` and `slope` are the ground's. With BodyKind.NONE, its slot is left empty."""

CAR_EXTENTS = (2.4462, 0.9184, 0.7451)  # half the length, width and height of `vehicle.lincoln.mkz_2020`
WALKER_EXTENTS = (0.19, 0.19, 0.93)
EXTERNAL_SLOTS = 16  # on a server, extra slots for the nearest road users that other clients have spawned


def bodies_at(starts: np.ndarray) -> np.ndarray:
    """The BODY of a road user at each START."""
    bodies = np.zeros(starts.shape, BODY)
    for field in POSE:
        bodies[field] = starts[field]
    bodies["kind"] = starts["kind"]
    bodies["vx"] = starts["speed"] * np.cos(starts["yaw"])
    bodies["vy"] = starts["speed"] * np.sin(starts["yaw"])
    is_walker = starts["kind"] == BodyKind.WALKER
    bodies["half_length"] = np.where(is_walker, WALKER_EXTENTS[0], CAR_EXTENTS[0])
    bodies["half_width"] = np.where(is_walker, WALKER_EXTENTS[1], CAR_EXTENTS[1])
    return bodies


@dataclasses.dataclass(frozen=True)
class ActorCounts:
    """How many road users we control in one world. Cars take the first slots, and walkers the next."""

    cars: int = 1  # the ego first
    walkers: int = 0
    managed: int = 0  # how many of the last cars CARLA's Traffic Manager drives
    learners: int = 1  # how many of the first cars are egos, which need a collision sensor on a server
    scripted: int = 0  # the slots of `ScriptedBodies`, which follow those of the walkers

    @property
    def size(self) -> int:
        """The number of road users that take controls."""
        return self.cars + self.walkers

    @property
    def slots(self) -> int:
        """The most slots that a scene can have, with those for other clients' road users."""
        return self.size + self.scripted + EXTERNAL_SLOTS

    @property
    def managed_slots(self) -> slice:
        """The slots of the cars that CARLA's Traffic Manager drives."""
        return slice(self.cars - self.managed, self.cars)


class ScriptedBodies(NamedTuple):
    """Bodies that have no dynamics: their owner works out where they are. Each array is (worlds, scripted slots)."""

    bodies: np.ndarray  # BODY
    models: np.ndarray  # int16: an index into `models.MODELS`
    serials: np.ndarray  # int32: changes whenever a slot gets another actor

    @staticmethod
    def empty(worlds: int, slots: int) -> ScriptedBodies:
        shape = worlds, slots
        return ScriptedBodies(np.zeros(shape, BODY), np.zeros(shape, np.int16), np.zeros(shape, np.int32))

    def check_shape(self, worlds: int, slots: int) -> None:
        for name, array in self._asdict().items():
            if array.shape != (worlds, slots):
                raise CarlaRLError(
                    f"the scripted {name} have the shape {array.shape}, but the simulator has {worlds} worlds with "
                    f"{slots} scripted slots each. Set ActorCounts.scripted to the number of slots."
                )


class EpisodeWeather(NamedTuple):
    """The weather drawn for one episode."""

    preset: str  # the name of one of CARLA's weather presets
    jitter: tuple[float, ...]  # JITTER_SIZE numbers from -1 to 1: how far its sun, clouds and so on are moved


@dataclasses.dataclass
class Scene:
    """The state of a batch of independent worlds. The simulator overwrites these arrays at each reset and step."""

    bodies: np.ndarray  # BODY (worlds, slots); slot 0 is the ego
    collided: np.ndarray  # int8 (worlds,): the BodyKind that the ego touched during the last step
    lights: np.ndarray  # int8 (worlds, the town's stop lines): a Light
    ego_collisions: np.ndarray | None = None  # int8 (egos,): `collided` for each ego, from a server's sensors
    images: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """uint8 (worlds, height, width, 3) in RGB, from each camera on a server. Elsewhere they are drawn when needed."""
    readings: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """From a server's other sensors: tags or metres (1, height, width), or the lidar's points (1, points, 3)."""
    stored_views: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """In a recorded episode, in place of `readings`: the images that the policy was given."""
    sensed_slot: int = -1
    """The scripted body that the ego hit, by a server's sensor, or -1. There, the two boxes need not overlap."""

    @staticmethod
    def empty(town: Town, worlds: int, slots: int) -> Scene:
        """A scene in which every slot is empty and every light is off."""
        return Scene(
            bodies=np.zeros((worlds, slots), BODY),
            collided=np.zeros(worlds, np.int8),
            lights=np.full((worlds, len(town.stop_lines)), Light.OFF, np.int8),
        )

    @property
    def ego(self) -> np.ndarray:
        """BODY (worlds,): a view of each world's ego."""
        return self.bodies[:, 0]


class Simulator(Protocol):
    """What the environment needs of a simulator. `worlds` is always an array of indices into the scene's batch."""

    name: str  # labels results: "builtin", "lite" or "carla"
    town: Town
    scene: Scene

    def place(self, worlds: np.ndarray, starts: np.ndarray, lights: np.ndarray | None = None) -> np.ndarray:
        """Begins an episode in each of these worlds. `starts` is START (worlds, ActorCounts.size).

        Returns False for each world in which the ego's spot was occupied. If another road user's spot is occupied,
        its slot stays empty. `lights` is as in `step`.
        """

    def step(self, controls: np.ndarray, lights: np.ndarray | None = None) -> None:
        """Holds the controls for STEP seconds, and updates the scene.

        `controls` is (worlds, ActorCounts.size, 3). For a car it is throttle, steer and brake, as in CARLA, but with a
        throttle below 0 for reverse. For a walker it is speed and yaw. `lights` is shaped as the scene's, and gives
        the states that they are to show; with None, the scene has no lights.
        """

    def replace(self, world: int, slot: int, start: np.void) -> None:
        """Removes a car during an episode, and spawns a new one at rest unless the START is empty."""

    def set_scripted(self, scripted: ScriptedBodies) -> None:
        """Keeps these arrays, which the caller updates in place. Each `place` and `step` ends with the bodies there."""

    def set_vehicle_parameters(self, worlds: np.ndarray, parameters: np.ndarray) -> None:
        """After `place`, gives these worlds' egos a `vehicle.parameter_vector` each. A server ignores it."""

    def set_weather(self, weather: EpisodeWeather) -> None:
        """Sets the weather for the next `place`. Only a server has weather."""

    def set_weather_parameters(self, values: Mapping[str, float]) -> None:
        """Sets a server's weather at once, in place of `set_weather`'s, from fields of `carla.WeatherParameters`.

        Those left out have CARLA's defaults. Images show it from the next `place` or `step`.
        """

    def state(self) -> list[np.ndarray] | None:
        """The live arrays that, with the scene, determine all later steps. None for a server, which keeps its own."""

    def close(self) -> None:
        """Releases what the simulator holds, and leaves a server as it was found."""
