"""What every simulator reports, and what it is asked to do. CARLA's world frame; metres, seconds and radians."""

from __future__ import annotations

import dataclasses
import enum
from typing import NamedTuple, Protocol

import numpy as np

from carla_rl.roads.town import Town

STEP = 0.1  # between decisions
TICKS = 2  # of physics in each, unless a task asks otherwise
JITTER_SIZE = 5


class Kind(enum.IntEnum):
    NONE = 0  # an empty slot
    VEHICLE = 1
    WALKER = 2
    STATIC = 3  # scenery, which has no slot but can be hit


class Light(enum.IntEnum):
    """Numbered as in CARLA."""

    RED = 0
    YELLOW = 1
    GREEN = 2
    OFF = 3


POSE = ("x", "y", "z", "yaw", "slope")

BODY = np.dtype(
    [(name, "f8") for name in (*POSE, "vx", "vy", "yaw_rate", "half_length", "half_width")] + [("kind", "i8")]
)
"""A road user's box, by its centre. `z` is the height of its underside and `slope` its rise per metre ahead."""

START = np.dtype([(name, "f8") for name in (*POSE, "speed")] + [("kind", "i8")])
"""Where a road user begins, or with Kind.NONE, that its slot is empty. `z` and `slope` are the ground's."""

CAR_EXTENTS = (2.4508, 1.0642, 0.7554)  # half the length, width and height of the Lincoln MKZ
WALKER_EXTENTS = (0.19, 0.19, 0.93)
FOREIGN_SLOTS = 16  # on a server, for the nearest of whatever other clients have spawned


def bodies_at(starts: np.ndarray) -> np.ndarray:
    bodies = np.zeros(starts.shape, BODY)
    for field in (*POSE, "kind"):
        bodies[field] = starts[field]
    bodies["vx"] = starts["speed"] * np.cos(starts["yaw"])
    bodies["vy"] = starts["speed"] * np.sin(starts["yaw"])
    walks = starts["kind"] == Kind.WALKER
    for axis, field in enumerate(("half_length", "half_width")):
        bodies[field] = np.where(walks, WALKER_EXTENTS[axis], CAR_EXTENTS[axis])
    return bodies


@dataclasses.dataclass(frozen=True)
class ActorCounts:
    """The road users of one world, in the order of their slots."""

    cars: int = 1  # the ego first
    walkers: int = 0
    managed: int = 0  # how many of the last cars are left to CARLA's Traffic Manager
    learners: int = 1  # how many of the first cars need a collision sensor on a server

    @property
    def size(self) -> int:
        return self.cars + self.walkers

    @property
    def slots(self) -> int:
        """The most that a scene of this cast has."""
        return self.size + FOREIGN_SLOTS


class EpisodeWeather(NamedTuple):
    preset: str  # of CARLA's weather
    jitter: tuple[float, ...]  # JITTER_SIZE numbers from -1 to 1: how far its sun, clouds and so on are moved


@dataclasses.dataclass
class Scene:
    """A batch of independent worlds. The simulator overwrites these arrays at each reset and step."""

    bodies: np.ndarray  # BODY (worlds, slots); slot 0 is the ego
    collided: np.ndarray  # int8 (worlds,): the Kind that the ego touched during the last step
    lights: np.ndarray  # int8 (worlds, the town's stop lines): a Light
    ego_collisions: np.ndarray | None = None  # from a server's sensors: `collided` for each of the cast's learners
    pictures: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """uint8 (worlds, height, width, 3) in RGB, from each camera on a server. Elsewhere they are drawn when needed."""

    @staticmethod
    def empty(town: Town, worlds: int, slots: int) -> Scene:
        lights = np.full((worlds, len(town.stop_lines)), Light.OFF, np.int8)
        return Scene(np.zeros((worlds, slots), BODY), np.zeros(worlds, np.int8), lights)

    @property
    def ego(self) -> np.ndarray:
        return self.bodies[:, 0]


class Simulator(Protocol):
    name: str  # labels results: "builtin", "lite" or "carla"
    town: Town
    scene: Scene

    def place(self, worlds: np.ndarray, starts: np.ndarray, lights: np.ndarray | None = None) -> np.ndarray:
        """Begins an episode in each of these worlds, from a START for each slot of the cast. Returns False for those
        where the ego's spot was taken; another's slot then stays empty. `lights` is as in `step`."""

    def step(self, controls: np.ndarray, lights: np.ndarray | None = None) -> None:
        """Holds the controls for STEP seconds. `controls` is (worlds, the cast's slots, 3): for a car throttle, steer
        and brake, as in CARLA, but with a throttle below 0 for reverse; for a walker its speed and yaw. `lights` is
        shaped as the scene's, and says what they are to show; with None, the scene has none."""

    def replace(self, world: int, slot: int, start: np.void) -> None:
        """Takes a car out of an episode under way, and puts in a new one at rest unless the START is empty."""

    def set_cars(self, worlds: np.ndarray, traits: np.ndarray) -> None:
        """After `place`, gives these worlds' egos `vehicle.traits`. A server's car is its own."""

    def set_weather(self, sky: EpisodeWeather) -> None:
        """For the next `place`. Only a server has weather."""

    def state(self) -> list[np.ndarray] | None:
        """The live arrays that, with the scene, decide all that follows. None for a server, which keeps its own."""

    def close(self) -> None: ...
