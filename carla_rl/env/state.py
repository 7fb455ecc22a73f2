"""Everything that observations, rewards and endings are computed from."""

from __future__ import annotations

import dataclasses
import enum

import numpy as np

from carla_rl.env.route_set import FRENET_STATE, RouteSet
from carla_rl.sim.scene import Scene

PAST_STEPS = 5  # how many steps ago the view's "past" is
SIGHT = 50.0  # how far off road users and signals are given as numbers, m


class Infraction(enum.IntEnum):
    """The first three are collisions, numbered as the Kind that was hit."""

    VEHICLE = 1
    WALKER = 2
    STATIC = 3
    RED_LIGHT = 4
    STOP_SIGN = 5


@dataclasses.dataclass
class EnvState:
    """A batch of episodes after a step or reset. Every array has one row for each world."""

    route_set: RouteSet
    scene: Scene
    past: np.ndarray  # BODY (worlds, any): the road users PAST_STEPS ago, the ego first
    frenet: np.ndarray  # FRENET_STATE
    action: np.ndarray  # (worlds, 2): the last one, clipped
    earlier_action: np.ndarray  # the one before it
    control: np.ndarray  # (worlds, 2): the pedal, and the steer that the last action stood for
    velocity: np.ndarray  # (worlds, 2): m/s ahead and to the right
    acceleration: np.ndarray  # (worlds, 2): m/s² ahead and to the right, over the last step
    gained: np.ndarray  # metres along the route in the last step
    limit: np.ndarray  # the speed that road users, signals and junctions allow; may be infinite
    clearance: np.ndarray  # metres to the nearest of those that the car must stop for; may be infinite
    hit: np.ndarray  # the Infraction of a collision that began in the last step, or 0
    ran: np.ndarray  # the Infraction of a signal that was run in the last step, or 0
    steps: np.ndarray  # taken in this episode
    standing: np.ndarray  # steps for which the car has stood with nothing to wait for
    allowed: np.ndarray  # metres that the target speed would have covered, or while `held`, those gained
    ending: np.ndarray  # an index into termination.NAMES; 0 while the episode runs
    agent_id: (
        np.ndarray
    )  # which car of a meeting it is, from 1; 0 for an empty seat, after its last step, or on its own
    junction_centre: np.ndarray  # (worlds, 2): x and y of the junction where they meet

    @staticmethod
    def empty(route_set: RouteSet, scene: Scene) -> EnvState:
        worlds = len(scene.bodies)
        return EnvState(
            route_set,
            scene,
            past=scene.bodies.copy(),
            frenet=np.zeros(worlds, FRENET_STATE),
            **{
                name: np.zeros((worlds, 2))
                for name in ("action", "earlier_action", "control", "velocity", "acceleration", "junction_centre")
            },
            **{name: np.zeros(worlds) for name in ("gained", "allowed")},
            **{name: np.full(worlds, np.inf) for name in ("limit", "clearance")},
            **{name: np.zeros(worlds, int) for name in ("hit", "ran", "steps", "standing", "ending", "agent_id")},
        )

    def columns(self) -> dict[str, np.ndarray]:
        """The arrays that are about the ego and its route."""
        return {name: value for name, value in vars(self).items() if name not in ("route_set", "scene", "past")}

    @property
    def held(self) -> np.ndarray:
        """Whether a road user, a signal or a junction sets the target speed."""
        return self.limit <= self.frenet["target"]

    @property
    def progress(self) -> np.ndarray:
        """0 at the start and 1 at the goal."""
        frenet = self.frenet
        return np.minimum(np.maximum((frenet["s"] - frenet["start"]) / (frenet["goal"] - frenet["start"]), 0.0), 1.0)
