"""A task posed on a batch of worlds. The Gymnasium environments are thin shells around this."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from carla_rl.env import rewards, termination
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.obs import observer_for
from carla_rl.env.randomization import EpisodeRandomizer
from carla_rl.env.route_set import RouteSet, route_set_for
from carla_rl.env.state import PAST_STEPS, EnvState, Infraction
from carla_rl.errors import CarlaRLError
from carla_rl.jit import inner
from carla_rl.roads.town import Town
from carla_rl.sim.scene import STEP, Simulator
from carla_rl.sim.traffic.model import TrafficModel
from carla_rl.sim.traffic.network import network_of

HALF_STEER_SPEED = 6.0
INFO = ("x", "y", "yaw", "speed", "target_speed", "lateral_error", "heading_error", "progress")
SAME_COLLISION = round(5.0 / STEP)  # steps within which touching the same kind of thing again is no new collision
_SIGNALS = np.array([0, Infraction.RED_LIGHT, Infraction.STOP_SIGN])  # by a CAR's `ran`


def steer_scale(speed: np.ndarray, raw: bool = False) -> np.ndarray:
    """CARLA's steer for a full steering action.

    It falls with the square of the speed, so that a full action asks for a little more than the tyres' grip. Unscaled,
    nine tenths of the action's range would mean the same skid at 15 m/s.
    """
    return 1 / (1 + (0.0 if raw else 1.0) * (speed / HALF_STEER_SPEED) ** 2)


_steer_scale: Any = inner(steer_scale)


class EnvCore:
    def __init__(self, task: TaskConfig, simulator: Simulator, evaluating: bool) -> None:
        self.task = task
        self.simulator = simulator
        self.evaluating = evaluating
        town = simulator.town
        scene = simulator.scene
        self.route_set = self.route_set_in(task, town)
        self.observer = observer_for(task, town)
        self._pay = rewards.reward_for(task)
        self.state = EnvState.empty(self.route_set, scene)
        self._conditions = EpisodeRandomizer(task, evaluating)
        self.terms: rewards.Terms = {}
        self.traffic: TrafficModel | None = None
        if not task.traffic.is_still:
            itineraries, self._scripts = self.route_set.itineraries(network_of(town).link_of_lane)
            self.traffic = TrafficModel(task.traffic, town, len(scene.bodies), task.target_speed, itineraries)
        self._recent = np.zeros((PAST_STEPS + 1, *scene.bodies.shape), scene.bodies.dtype)  # a ring of scenes
        self._turns = np.zeros(1, int)  # of that ring
        self._touched = np.zeros((len(scene.bodies), 4), int)  # by Kind, the step until which a touch is not new

    @staticmethod
    def route_set_in(task: TaskConfig, town: Town) -> RouteSet:
        return route_set_for(task, town)

    def live_arrays(self) -> list[np.ndarray]:
        """The live arrays that, with the simulator's own, decide all that follows."""
        scene = self.state.scene
        own = [*self.state.columns().values(), scene.bodies, scene.collided, scene.lights]
        own += [self._recent, self._turns, self._touched]
        return own + (self.traffic.state() if self.traffic else [])

    def reset(self, worlds: np.ndarray, generators: Sequence[np.random.Generator]) -> None:
        """Starts new episodes in these worlds, each drawn from its own generator (one for every world)."""
        state = self.state
        waiting = worlds
        conditions = self._conditions
        for world in worlds if conditions.has_weather else ():
            self.simulator.set_weather(conditions.sky(generators[world]))
        for _ in range(self.task.spawn.max_tries):
            starts = self._draw(waiting, generators)
            waiting = waiting[~self.simulator.place(waiting, starts, self.traffic.lights() if self.traffic else None)]
            if not len(waiting):
                break
        else:
            raise CarlaRLError(
                f"the ego could not be spawned in {self.simulator.town.name}: all {self.task.spawn.max_tries} starts "
                "tried were taken or refused. Clear other vehicles from the route, or raise spawn.max_tries."
            )
        if conditions.has_own_car:
            self.simulator.set_cars(worlds, conditions.cars([generators[world] for world in worlds]))
        self._sense(worlds)
        _own_velocities(state.scene.bodies, state.velocity)
        state.frenet["start"][worlds] = state.frenet["s"][worlds]
        self._recent[:, worlds] = state.scene.bodies[worlds]
        state.past = self._recent[(self._turns[0] + 1) % len(self._recent)]
        motion = state.action, state.earlier_action, state.control, state.acceleration, state.gained
        counters = state.hit, state.ran, state.steps, state.standing, state.allowed, state.ending, self._touched
        self.terms = self.terms or {name: np.zeros(len(state.frenet)) for name in self._pay(state)}
        for array in (*motion, *counters, *self.terms.values()):
            array[worlds] = 0

    def _draw(self, worlds: np.ndarray, generators: Sequence[np.random.Generator]) -> np.ndarray:
        """Sets these worlds' places, and returns a START for every slot."""
        leader = self.task.traffic.leader
        draws = np.array([generators[world].random(5 + leader) for world in worlds])
        frenet, ego = self._start(draws)
        self.state.frenet[worlds] = frenet
        if self.traffic is None:
            return ego[:, None]
        routed = [(frenet["index"], ego), *([self.route_set.draw_leaders(frenet, draws[:, 5])] if leader else [])]
        points, starts = (np.stack(column, 1) for column in zip(*routed, strict=True))
        return self.traffic.populate(worlds, generators, starts, self._scripts[points])

    def _start(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.route_set.draw_starts(draws, self.evaluating)

    def _decide(self) -> None:
        termination.decide(self.state)

    def _shift(self, controls: np.ndarray) -> None:
        """A task with a reverse gear changes the ego's controls here."""

    def over(self) -> np.ndarray:
        """The worlds that are due a reset."""
        return np.flatnonzero(self.state.ending)

    def step(self, actions: np.ndarray) -> None:
        """Advances every world by one decision. If the simulator fails, the situation has not changed."""
        state = self.state
        traffic = self.traffic
        controls = traffic.controls(state.scene) if traffic else np.empty((len(actions), 1, 3))
        clipped = np.empty((len(actions), 2))
        control = np.empty((len(actions), 2))
        if not _take_actions(actions, state.velocity, self.task.raw_steer, clipped, control, controls):
            raise CarlaRLError("an action is NaN or infinite. Actions are two numbers from -1 to 1: pedal and steer.")
        self._shift(controls)
        for change in traffic.turnover(state.scene) if traffic else ():
            self.simulator.replace(*change)
        self.simulator.step(controls, traffic.lights(STEP) if traffic else None)

        state.earlier_action = state.action
        state.action = clipped
        state.control = control
        if state.past.shape[1] > 1:
            self._turns += 1
            self._recent[self._turns[0] % len(self._recent)] = state.scene.bodies
            state.past = self._recent[(self._turns[0] + 1) % len(self._recent)]
        before = state.frenet["s"].copy()
        self._sense()
        _keep_accounts(
            state.frenet, state.scene.bodies, before, state.limit, state.velocity, state.acceleration, state.gained, state.allowed,
            state.steps, STEP,
        )  # fmt: skip
        if state.past.shape[1] > 1 or traffic:
            self._note_infractions()
        self._decide()
        self.terms = self._pay(state)

    def _sense(self, reset: np.ndarray | None = None) -> None:
        state = self.state
        self.route_set.locate(state.frenet, state.scene.bodies)
        if self.traffic:
            self.traffic.look(state.scene, reset)
            state.limit[:] = self.traffic.cars["limit"][:, 0]
            state.clearance[:] = self.traffic.cars["clearance"][:, 0]
            np.minimum(state.frenet["target"], state.limit, out=state.frenet["target"])

    def _note_infractions(self) -> None:
        state = self.state
        kinds = self.state.scene.collided
        state.hit[:] = 0
        for world in kinds.nonzero()[0].tolist():
            state.hit[world] = kinds[world] * (state.steps[world] > self._touched[world, kinds[world]])
            self._touched[world, kinds[world]] = state.steps[world] + SAME_COLLISION
        if self.traffic:
            state.ran = _SIGNALS[self.traffic.cars["ran"][:, 0]]

    def observe(self) -> Any:
        return self.observer(self.state)

    def reward(self) -> np.ndarray:
        return np.add.reduce(list(self.terms.values()))

    def info(self) -> dict[str, np.ndarray]:
        """The measurements reported at every step, as copies."""
        return dict(zip(INFO, self.measurements(), strict=True))

    def measurements(self) -> np.ndarray:
        """The same as (INFO, worlds)."""
        values = np.empty((len(INFO), len(self.state.frenet)))
        _measure(self.state.frenet, self.state.scene.bodies, values)
        return values


@inner
def _take_actions(
    actions: np.ndarray, velocity: np.ndarray, raw: bool, clipped: np.ndarray, control: np.ndarray, controls: np.ndarray
) -> bool:
    """Fills the last three, the ego's slot of `controls` alone. False if an action is not finite."""
    for world in range(len(actions)):
        if not (math.isfinite(actions[world, 0]) and math.isfinite(actions[world, 1])):
            return False
        pedal = min(max(actions[world, 0], -1.0), 1.0)
        steer = min(max(actions[world, 1], -1.0), 1.0)
        clipped[world, 0] = pedal
        clipped[world, 1] = steer
        control[world, 0] = pedal
        control[world, 1] = controls[world, 0, 1] = steer * _steer_scale(velocity[world, 0], raw)
        controls[world, 0, 0] = max(pedal, 0.0)
        controls[world, 0, 2] = max(-pedal, 0.0)
    return True


@inner
def _own_velocities(bodies: np.ndarray, velocity: np.ndarray) -> None:
    for world in range(len(bodies)):
        ego = bodies[world, 0]
        cos = math.cos(ego.yaw)
        sin = math.sin(ego.yaw)
        velocity[world, 0] = ego.vx * cos + ego.vy * sin
        velocity[world, 1] = ego.vy * cos - ego.vx * sin


@inner
def _keep_accounts(
    frenet: np.ndarray,
    bodies: np.ndarray,
    before: np.ndarray,
    limit: np.ndarray,
    velocity: np.ndarray,
    acceleration: np.ndarray,
    gained: np.ndarray,
    allowed: np.ndarray,
    steps: np.ndarray,
    seconds: float,
) -> None:
    """Brings a EnvState's arrays from `velocity` on up to date. `before` is each one's `s` before the step."""
    for world in range(len(frenet)):
        place = frenet[world]
        was = velocity[world, 0]
        _own_velocities(bodies[world : world + 1], velocity[world : world + 1])
        # Taken from velocities, not from the simulator, whose own figure spikes after a reset.
        acceleration[world, 0] = (velocity[world, 0] - was) / seconds
        acceleration[world, 1] = velocity[world, 0] * bodies[world, 0].yaw_rate
        gained[world] = place.s - before[world]
        due = place.target * seconds
        # How far back a driver stays from a hazard is its own choice.
        allowed[world] += min(max(gained[world], 0.0), due) if limit[world] <= place.target else due
        steps[world] += 1


@inner
def _measure(frenet: np.ndarray, bodies: np.ndarray, values: np.ndarray) -> None:
    for world in range(len(frenet)):
        place = frenet[world]
        ego = bodies[world, 0]
        progress = min(max((place.s - place.start) / (place.goal - place.start), 0.0), 1.0)
        for row, value in enumerate(
            (ego.x, ego.y, ego.yaw, place.speed, place.target, place.lateral, place.heading, progress)
        ):
            values[row, world] = value
