"""The rules of the intersection. Each car is a row of the batch, and MAX_AGENTS adjacent rows share a world.

A car that has arrived is driven on by the expert until the others have. A failure ends the episode for all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np

from carla_rl.env import rewards, termination
from carla_rl.env.state import EnvState
from carla_rl.env.tasks.intersection import expert, observation
from carla_rl.env.tasks.intersection.config import MAX_AGENTS, IntersectionConfig
from carla_rl.env.tasks.intersection.junctions import JunctionRoutes, junctions_for
from carla_rl.env.tasks.route.task import RouteTask
from carla_rl.roads.town import Town
from carla_rl.sim.scene import ActorCounts, BodyKind

SLOWEST_START = 0.75  # as a fraction of the target speed


class IntersectionTask(RouteTask):
    task: IntersectionConfig

    Config = IntersectionConfig
    unsupported_settings = ("traffic", "routes", "listed_routes", "chase", "vehicle", "randomise")

    num_agents = MAX_AGENTS
    has_driving_score = False

    state_features = (observation.AGENT_ID,)
    vector_features = (observation.ARMS,)

    def check(self) -> None:
        if self.task.sensors():
            raise ValueError("the cars of an [intersection] have no cameras and no lidar; use obs 'vector' or 'bev'")

    def actor_counts(self) -> ActorCounts:
        return ActorCounts(MAX_AGENTS, learners=MAX_AGENTS)

    def make_routes(self, town: Town) -> JunctionRoutes:
        return junctions_for(self.task, town)

    def draw_starts(
        self, state: EnvState, worlds: np.ndarray, generators: Sequence[np.random.Generator], evaluating: bool
    ) -> np.ndarray:
        route_set = cast(JunctionRoutes, state.route_set)
        config = self.task.intersection
        generators = generators[::MAX_AGENTS]  # each world draws from its first agent's
        drawn = np.array([route_set.draw_routes(generator, self.task.spawn.max_tries) for generator in generators])
        draws = np.concatenate([generator.random((MAX_AGENTS, 4)) for generator in generators])
        present = drawn.ravel() >= 0
        route = np.where(drawn < 0, drawn[:, :1], drawn).ravel()  # an absent agent borrows the first one's

        centre = (route_set.entries + route_set.exits)[route] / 2
        distance = centre - config.distance + (2 * draws[:, 0] - 1) * config.spread
        furthest = route_set.entries[route] - 2 * expert.WAITING_GAP  # a wide junction's centre is far inside
        distance = np.maximum(np.minimum(distance, furthest), 0)
        draws[:, 3] = SLOWEST_START + (1 - SLOWEST_START) * draws[:, 3]

        state.frenet[worlds], starts = route_set.starts_at(route, distance, draws[:, 1:])
        state.agent_id[worlds] = np.where(present, worlds % MAX_AGENTS + 1, 0)
        state.junction_centre[worlds] = route_set.centres[route]
        starts["kind"] = np.where(present, BodyKind.VEHICLE, BodyKind.NONE)
        return starts

    def after_reset(self, state: EnvState, worlds: np.ndarray) -> None:
        absent = worlds[state.agent_id[worlds] == 0]
        state.ending[absent] = termination.HALTED

    def override_actions(self, state: EnvState, actions: np.ndarray) -> np.ndarray:
        done = state.ending > 0
        return np.where(done[:, None], self.expert_actions(state, yields=True), actions)

    def update_safe_speed(self, state: EnvState) -> None:
        """It is for the expert alone: the target speed, and so the reward, does not follow it."""
        state.safe_speed[:] = expert.safe_speed(cast(JunctionRoutes, state.route_set), state)

    def may_wait(self, state: EnvState) -> np.ndarray:
        """Until a car is through the junction: the cars choose their own order, which need not be the expert's."""
        route_set = cast(JunctionRoutes, state.route_set)
        return state.frenet["s"] < route_set.exits[route_set.route_of(state.frenet)]

    def update_endings(self, state: EnvState) -> None:
        earlier = state.ending.copy()
        super().update_endings(state)
        was_done = earlier > 0
        state.ending[was_done] = earlier[was_done]
        state.agent_id[was_done] = 0
        any_failed = np.repeat(termination.failed(state).reshape(-1, MAX_AGENTS).any(1), MAX_AGENTS)
        state.ending[any_failed & (state.ending == 0)] = termination.HALTED

    def reward_fn(self) -> rewards.RewardFn:
        reward = super().reward_fn()

        def for_active_agents(state: EnvState) -> rewards.Terms:
            inactive = state.agent_id == 0
            return {name: np.where(inactive, 0.0, term) for name, term in reward(state).items()}

        return for_active_agents

    def cost(self, state: EnvState) -> np.ndarray:
        return np.where(state.agent_id == 0, 0.0, super().cost(state))

    def worlds_to_reset(self, state: EnvState) -> np.ndarray:
        all_done = state.ending.reshape(-1, MAX_AGENTS).all(1)
        return np.flatnonzero(np.repeat(all_done, MAX_AGENTS))
