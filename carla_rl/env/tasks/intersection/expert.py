"""The expert at the intersection: cars take turns in the order of their agents. Learners must agree by themselves."""

from __future__ import annotations

import numpy as np

from carla_rl.env.route_set import BRAKING
from carla_rl.env.state import EnvState
from carla_rl.env.tasks.intersection.config import MAX_AGENTS
from carla_rl.env.tasks.intersection.junctions import JunctionRoutes
from carla_rl.roads import routes
from carla_rl.sim.scene import BodyKind

WAITING_GAP = 4.0  # how far before the junction it waits, m
QUEUE_HEAD = routes.RUN_OUT - 8  # how far past its goal the first car to arrive stops, m
QUEUE_GAP = 8.0  # and how far behind that each later one


def safe_speed(route_set: JunctionRoutes, state: EnvState) -> np.ndarray:
    """The speed from which each car can stop: before the junction until its turn, and then in the queue beyond."""
    frenet = state.frenet.reshape(-1, MAX_AGENTS)
    route = route_set.route_of(frenet)
    present = state.scene.ego["kind"].reshape(-1, MAX_AGENTS) != BodyKind.NONE

    # Arrays of three axes are (world, agent, other agent).
    clear_at = route_set.clear_at[route[:, :, None], route[:, None]]
    in_the_way = present[:, None] & (frenet["s"][:, None] < clear_at)
    goes_first = np.tri(MAX_AGENTS, k=-1, dtype=bool)
    waits = (in_the_way & goes_first).any(2)

    past_goal = np.where(present, frenet["s"] - frenet["goal"], -np.inf)
    cars_ahead = (past_goal[:, None] > past_goal[:, :, None]).sum(2)
    place_in_queue = QUEUE_HEAD - QUEUE_GAP * cars_ahead + frenet["goal"]

    stop_at = np.where(waits, route_set.entries[route] - WAITING_GAP, place_in_queue)
    return np.sqrt(2 * BRAKING * np.maximum(stop_at - frenet["s"], 0)).ravel()
