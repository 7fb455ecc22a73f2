"""Everything that observations, rewards and endings are computed from."""

from __future__ import annotations

import dataclasses
import enum

import numpy as np

from carla_rl.env.config.task import TaskConfig
from carla_rl.env.route_set import FRENET_STATE, RouteSet
from carla_rl.scenarios.runtime.criteria import CRITERIA
from carla_rl.sim.scene import Scene

PAST_STEPS = 5  # how many steps ago the view's "past" is
SENSING_RANGE = 50.0  # how far off road users and signals are given as numbers, m

PACE = np.dtype(
    [
        ("expected", "f8"),  # the speed that the car could be at by now, up to its target, m/s
        ("shortfall", "f8"),  # the sum over the steps of the square of how far it was below that
        ("excess", "f8"),  # and of how far it was above the route's speed
        ("steps", "f8"),  # those steps, where one of waiting counts by the fraction of the route's speed driven
    ]
)

_NOT_COLUMNS = {
    "route_set",
    "scene",
    "past_bodies",
    "pace",
    "criteria",
    "accepted_gap",
    "in_scenario",
    "speed_allowance",
}


class Infraction(enum.IntEnum):
    """The first three are collisions, numbered as the BodyKind that was hit."""

    VEHICLE = 1
    WALKER = 2
    STATIC = 3
    RED_LIGHT = 4
    STOP_SIGN = 5


@dataclasses.dataclass
class EnvState:
    """A batch of episodes after a step or reset. Every array has one row for each world.

    Checkpoints hold the arrays by position, so their order is part of that format.
    """

    route_set: RouteSet
    scene: Scene
    past_bodies: np.ndarray  # BODY (worlds, any): the road users PAST_STEPS ago, the ego first
    frenet: np.ndarray  # FRENET_STATE
    action: np.ndarray  # (worlds, 2): the last one, clipped
    previous_action: np.ndarray  # the one before it
    control: np.ndarray  # (worlds, 2): the pedal, and CARLA's steer that the last action stood for
    velocity: np.ndarray  # (worlds, 2): m/s ahead and to the right
    acceleration: np.ndarray  # (worlds, 2): m/s² ahead and to the right, over the last step
    distance_gained: np.ndarray  # metres along the route in the last step
    safe_speed: np.ndarray  # what road users, signals and junctions allow; may be infinite
    clearance: np.ndarray  # metres to the nearest of those that the car must stop for; may be infinite
    new_collision: np.ndarray  # the Infraction of a collision that began in the last step, or 0
    signal_violation: np.ndarray  # the Infraction of a signal that was run in the last step, or 0
    steps: np.ndarray  # taken in this episode
    blocked_steps: np.ndarray  # for which the car has stood with nothing to wait for
    target_distance: np.ndarray  # metres that the target speed would have covered; while yielding, those gained
    ending: np.ndarray  # an index into termination.NAMES; 0 while the episode runs
    agent_id: np.ndarray  # with several agents in a world: from 1, or 0 for one that is absent or has finished
    junction_centre: np.ndarray  # (worlds, 2): x and y of the junction that those agents share
    # These are no columns: stored episodes keep only the verdict.
    pace: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, PACE))
    criteria: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, CRITERIA))  # in a task with scenarios
    # On entering a junction out of turn: the seconds until a car with the right of way arrives. Otherwise infinite.
    accepted_gap: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    # Whether a scenario is running, and a speed that it needs of the ego. No observation shows these.
    in_scenario: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1, bool))
    speed_allowance: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1))

    @staticmethod
    def empty(route_set: RouteSet, scene: Scene) -> EnvState:
        worlds = len(scene.bodies)
        return EnvState(
            route_set,
            scene,
            past_bodies=scene.bodies.copy(),
            frenet=np.zeros(worlds, FRENET_STATE),
            action=np.zeros((worlds, 2)),
            previous_action=np.zeros((worlds, 2)),
            control=np.zeros((worlds, 2)),
            velocity=np.zeros((worlds, 2)),
            acceleration=np.zeros((worlds, 2)),
            distance_gained=np.zeros(worlds),
            safe_speed=np.full(worlds, np.inf),
            clearance=np.full(worlds, np.inf),
            new_collision=np.zeros(worlds, int),
            signal_violation=np.zeros(worlds, int),
            steps=np.zeros(worlds, int),
            blocked_steps=np.zeros(worlds, int),
            target_distance=np.zeros(worlds),
            ending=np.zeros(worlds, int),
            agent_id=np.zeros(worlds, int),
            junction_centre=np.zeros((worlds, 2)),
            pace=np.zeros(worlds, PACE),
            criteria=np.zeros(worlds, CRITERIA),
            accepted_gap=np.full(worlds, np.inf),
            in_scenario=np.zeros(worlds, bool),
            speed_allowance=np.zeros(worlds),
        )

    def columns(self) -> dict[str, np.ndarray]:
        """The arrays that are about the ego and its route."""
        return {name: value for name, value in vars(self).items() if name not in _NOT_COLUMNS}

    @property
    def task(self) -> TaskConfig:
        return self.route_set.task

    @property
    def route_speed(self) -> np.ndarray:
        """The task's speed as lowered for limits and bends, but not for hazards; or what a scenario needs."""
        targets = self.route_set.targets
        index = self.frenet["index"]
        return np.maximum(np.maximum(targets[index], targets[index + 1]), self.speed_allowance)

    @property
    def is_yielding(self) -> np.ndarray:
        """Whether a road user, a signal or a junction sets the target speed."""
        return self.safe_speed <= self.frenet["target"]

    @property
    def progress(self) -> np.ndarray:
        """0 at the start and 1 at the goal."""
        frenet = self.frenet
        fraction = (frenet["s"] - frenet["start"]) / (frenet["goal"] - frenet["start"])
        return np.minimum(np.maximum(fraction, 0.0), 1.0)
