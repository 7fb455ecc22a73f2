"""The two halves of a step, with no tick inside either.

`compute_controls` turns actions into controls. Whoever owns the world applies those, ticks, and refreshes the scene.
`process_scene` then turns the new scene into observations, rewards and endings.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from carla_rl.env import rewards
from carla_rl.env.actions import to_controls
from carla_rl.env.state import PAST_STEPS, EnvState, Infraction
from carla_rl.env.tasks import pace
from carla_rl.env.tasks.base import TaskKind
from carla_rl.jit import Fields, inner
from carla_rl.roads.town import Town
from carla_rl.sim.scene import STEP, BodyKind, Scene
from carla_rl.sim.traffic.model import TrafficModel
from carla_rl.sim.traffic.network import network_of

INFO_KEYS = ("x", "y", "yaw", "speed", "target_speed", "lateral_error", "heading_error", "progress")
SAME_COLLISION = round(5.0 / STEP)  # steps within which touching the same kind of thing again is no new collision
_SIGNAL_INFRACTIONS = np.array([0, Infraction.RED_LIGHT, Infraction.STOP_SIGN])  # by a CAR's `ran`


class StepCommand(NamedTuple):
    """What the owner of the world is to do for one step. The first three are as a `Simulator` takes them."""

    respawns: Sequence[tuple[int, int, np.void]]  # for `replace`, before the ticks
    controls: np.ndarray
    lights: np.ndarray | None
    action: np.ndarray  # (worlds, 2), clipped
    pedal_and_steer: np.ndarray  # (worlds, 2), with CARLA's steer


class EnvCore:
    """A task's episodes in a batch of worlds. It reads `scene`, which its owner updates in place."""

    def __init__(self, kind: TaskKind, town: Town, scene: Scene, split: str = "train") -> None:
        task = kind.task
        worlds = len(scene.bodies)
        self.task = task
        self.kind = kind
        self.town = town
        self.route_set = kind.make_routes(town).for_split(split, town)
        self.state = EnvState.empty(self.route_set, scene)
        self.terms: rewards.Terms = {}  # of the last step's reward
        self._observer = task.observation_builder(task).observer(town)
        self._reward_fn = kind.reward_fn()
        self._judges_pace = task.endings.judges_pace

        self.traffic: TrafficModel | None = None
        self.scenarios = kind.make_scenarios(self.state)
        if not (self.scenarios or task.traffic.is_empty):
            itineraries, self._itinerary_index = self.route_set.itineraries(network_of(town).link_of_lane)
            routes = np.split(self.route_set.points, self.route_set.bounds[1:-1])
            self.traffic = TrafficModel(task.traffic, town, worlds, task.target_speed, itineraries, routes)

        self._history = np.zeros((PAST_STEPS + 1, *scene.bodies.shape), scene.bodies.dtype)  # a ring of past bodies
        self._history_head = np.zeros(1, int)
        self._same_collision_until = np.zeros((worlds, BodyKind.STATIC + 1), int)  # the step, for each kind of hit

    def live_arrays(self) -> list[np.ndarray]:
        """Those that, with the simulator's own, decide all that follows. Checkpoints hold them by position."""
        scene = self.state.scene
        arrays = [*self.state.columns().values(), scene.bodies, scene.collided, scene.lights]
        arrays += [self._history, self._history_head, self._same_collision_until]
        if self.traffic:
            arrays += self.traffic.state()
        if self._judges_pace:
            arrays.append(self.state.pace)
        if self.scenarios:
            arrays += self.scenarios.live_arrays()
        return arrays

    def resume(self) -> bool:
        """Call after `live_arrays` were overwritten. False if those episodes' routes have changed since."""
        return self.scenarios is None or self.scenarios.reload()

    def start_lights(self) -> np.ndarray | None:
        """Those that go with `draw_starts`."""
        if self.scenarios:
            return self.scenarios.engine.lights
        return self.traffic.lights() if self.traffic else None

    # A reset, in two halves as a step is

    def draw_starts(
        self,
        worlds: np.ndarray,
        generators: Sequence[np.random.Generator],
        evaluating: bool,
        routes: np.ndarray | None = None,
    ) -> np.ndarray:
        """Gives these worlds routes, and returns a START for each of their slots.

        Every world has a generator, and in `routes` the number of a route to drive instead of a random one.
        """
        own_generators = [generators[world] for world in worlds]
        if routes is None:
            egos = self.kind.draw_starts(self.state, worlds, own_generators, evaluating)
        else:
            egos = self.kind.start_routes(self.state, worlds, routes[worlds].tolist())
        if self.scenarios:
            self.scenarios.reset(worlds, generators, egos)
        if self.traffic is None:
            return egos[:, None]

        frenet = self.state.frenet[worlds]
        points = [frenet["index"]]
        starts = [egos]
        if self.task.traffic.leader:
            draws = np.array([generator.random() for generator in own_generators])
            leader_points, leaders = self.route_set.draw_leaders(frenet, draws)
            points.append(leader_points)
            starts.append(leaders)
        itinerary_index = self._itinerary_index[np.stack(points, 1)]
        self.traffic.follow_routes(worlds, self.route_set.route_of(frenet))
        return self.traffic.reset(worlds, generators, np.stack(starts, 1), itinerary_index, self.task.spawn.winnable)

    def begin_episodes(self, worlds: np.ndarray) -> None:
        """Call once the scene shows these worlds at their starts."""
        state = self.state
        self._locate(worlds)
        _fill_velocities(state.scene.bodies, state.velocity)
        state.frenet["start"][worlds] = state.frenet["s"][worlds]
        self._history[:, worlds] = state.scene.bodies[worlds]
        state.past_bodies = self._oldest_bodies()
        if not self.terms:
            self.terms = {name: np.zeros(len(state.frenet)) for name in self._reward_fn(state)}
        for array in (
            state.action,
            state.previous_action,
            state.control,
            state.acceleration,
            state.distance_gained,
            state.new_collision,
            state.signal_violation,
            state.steps,
            state.blocked_steps,
            state.target_distance,
            state.ending,
            self._same_collision_until,
            *self.terms.values(),
        ):
            array[worlds] = 0
        if self._judges_pace:
            pace.begin(state, worlds)
        self.kind.after_reset(state, worlds)

    # A step

    def compute_controls(self, actions: np.ndarray) -> StepCommand:
        """The first half, for float64 actions (worlds, 2). `state` does not change, so a failed tick loses nothing."""
        state = self.state
        traffic = self.traffic
        actions = self.kind.override_actions(state, actions)
        controls = traffic.controls(state.scene) if traffic else np.empty((len(actions), 1, 3))
        clipped, pedal_and_steer = to_controls(actions, state.velocity, self.task.raw_steer, controls)
        self.kind.adapt_controls(state, controls[:, 0])
        if self.scenarios:
            self.scenarios.advance(controls)
            return StepCommand((), controls, self.scenarios.engine.lights, clipped, pedal_and_steer)
        if traffic is None:
            return StepCommand((), controls, None, clipped, pedal_and_steer)
        return StepCommand(traffic.respawn(state.scene), controls, traffic.lights(STEP), clipped, pedal_and_steer)

    def process_scene(self, command: StepCommand, seconds: float = STEP) -> None:
        """The second half. Call once the scene shows the world that many seconds after `command` was applied."""
        state = self.state
        state.previous_action = state.action
        state.action = command.action
        state.control = command.pedal_and_steer
        has_others = state.past_bodies.shape[1] > 1
        if has_others:
            self._history_head += 1
            _as_bytes(self._history[self._history_head[0] % len(self._history)])[:] = _as_bytes(state.scene.bodies)
            state.past_bodies = self._oldest_bodies()

        previous_s = state.frenet["s"].copy()
        self._locate()
        motion = state.velocity, state.acceleration, state.distance_gained, state.target_distance, state.steps
        _update_motion(motion, state.frenet, state.scene.bodies, previous_s, state.safe_speed, seconds)
        if has_others or self.traffic:
            self._update_infractions()
        if self._judges_pace:
            pace.update(state, self.kind.may_wait(state))
        self.kind.update_endings(state)
        self.terms = self._reward_fn(state)

    def _oldest_bodies(self) -> np.ndarray:
        return self._history[(self._history_head[0] + 1) % len(self._history)]

    def _locate(self, reset_worlds: np.ndarray | None = None) -> None:
        """Finds each ego on its route, and how fast it may go there."""
        state = self.state
        self.route_set.locate(state.frenet, state.scene.bodies)
        if self.traffic:
            self.traffic.update(state.scene, reset_worlds)
            state.safe_speed[:] = self.traffic.cars["limit"][:, 0]
            state.clearance[:] = self.traffic.cars["clearance"][:, 0]
            state.accepted_gap = self.traffic.accepted_gaps
        if self.scenarios:
            self.scenarios.update(reset_worlds)
        if self.traffic or self.scenarios:
            np.minimum(state.frenet["target"], state.safe_speed, out=state.frenet["target"])
        self.kind.update_safe_speed(state)

    def _update_infractions(self) -> None:
        state = self.state
        state.new_collision[:] = 0
        for world in state.scene.collided.nonzero()[0].tolist():
            hit = state.scene.collided[world]
            if state.steps[world] > self._same_collision_until[world, hit]:
                state.new_collision[world] = hit
            self._same_collision_until[world, hit] = state.steps[world] + SAME_COLLISION
        if self.traffic:
            state.signal_violation = _SIGNAL_INFRACTIONS[self.traffic.cars["ran"][:, 0]]

    # Results

    def observe(self) -> Any:
        return self._observer(self.state)

    def reward(self) -> np.ndarray:
        return np.add.reduce(list(self.terms.values()))

    def terminated_and_truncated(self) -> tuple[np.ndarray, np.ndarray]:
        terminated = self.kind.terminated(self.state)
        return terminated, (self.state.ending > 0) & ~terminated

    def info(self) -> dict[str, np.ndarray]:
        """The measurements reported at every step, as copies."""
        return dict(zip(INFO_KEYS, self.measurements(), strict=True))

    def measurements(self) -> np.ndarray:
        """The same as one array, (INFO_KEYS, worlds)."""
        values = np.empty((len(INFO_KEYS), len(self.state.frenet)))
        _measure(self.state.frenet, self.state.scene.bodies, values)
        return values


def _as_bytes(bodies: np.ndarray) -> np.ndarray:
    """numpy would copy records field by field."""
    return bodies.view(np.uint8)


class _Motion(NamedTuple):
    """Those arrays of an EnvState that follow from the ego's movement."""

    velocity: np.ndarray
    acceleration: np.ndarray
    distance_gained: np.ndarray
    target_distance: np.ndarray
    steps: np.ndarray


@inner
def _fill_velocities(bodies: np.ndarray, velocity: np.ndarray) -> None:
    """In each ego's own axes."""
    for world in range(len(bodies)):
        ego = bodies[world, 0]
        cos = math.cos(ego.yaw)
        sin = math.sin(ego.yaw)
        velocity[world, 0] = ego.vx * cos + ego.vy * sin
        velocity[world, 1] = ego.vy * cos - ego.vx * sin


@inner
def _update_motion(
    motion_fields: Fields,
    frenets: np.ndarray,
    bodies: np.ndarray,
    previous_s: np.ndarray,
    safe_speed: np.ndarray,
    seconds: float,
) -> None:
    motion = _Motion(*motion_fields)
    velocity = motion.velocity
    for world, frenet in enumerate(frenets):
        previous_speed = velocity[world, 0]
        _fill_velocities(bodies[world : world + 1], velocity[world : world + 1])
        # Taken from velocities, not from the simulator, whose own figure spikes after a reset.
        motion.acceleration[world, 0] = (velocity[world, 0] - previous_speed) / seconds
        motion.acceleration[world, 1] = velocity[world, 0] * bodies[world, 0].yaw_rate

        gained = frenet.s - previous_s[world]
        expected = frenet.target * seconds
        if safe_speed[world] <= frenet.target:  # how far back a driver stays from a hazard is its own choice
            expected = min(max(gained, 0.0), expected)
        motion.distance_gained[world] = gained
        motion.target_distance[world] += expected
        motion.steps[world] += 1


@inner
def _measure(frenets: np.ndarray, bodies: np.ndarray, values: np.ndarray) -> None:
    for world, frenet in enumerate(frenets):
        ego = bodies[world, 0]
        progress = min(max((frenet.s - frenet.start) / (frenet.goal - frenet.start), 0.0), 1.0)
        column = ego.x, ego.y, ego.yaw, frenet.speed, frenet.target, frenet.lateral, frenet.heading, progress
        for row, value in enumerate(column):
            values[row, world] = value
