"""Drives generated routes of City in one batch, and keeps what happened in each world."""

import dataclasses
import functools

import numpy as np

from carla_rl.env.gym_env import DrivingVectorEnv
from carla_rl.roads.graph import SPACING
from carla_rl.scenarios.registry import scenario_types
from carla_rl.scenarios.runtime.cues import Phase
from carla_rl.scenarios.runtime.engine import FIRST_PARKED_SLOT, FIRST_SCENARIO_SLOT
from carla_rl.sim.models import MODELS

TYPES = sorted(name for name, each in scenario_types().items() if each.family != "custom")
BRAKE = (-1.0, 0.0)


def careful(core):
    return core.kind.expert_actions(core.state, yields=True)


def careless(core):
    return core.kind.expert_actions(core.state, yields=False)


def speed_of(bodies):
    return np.hypot(bodies["vx"], bodies["vy"])


def distance(a, b):
    return np.hypot(a["x"] - b["x"], a["y"] - b["y"])


def seen_from(a, b):
    """How far ahead of one the other is, and how far to its right."""
    dx = b["x"] - a["x"]
    dy = b["y"] - a["y"]
    return dx * np.cos(a["yaw"]) + dy * np.sin(a["yaw"]), dy * np.cos(a["yaw"]) - dx * np.sin(a["yaw"])


def turn(a, b):
    """From one's heading to the other's, in degrees to the right."""
    return (np.degrees(b["yaw"] - a["yaw"]) + 180) % 360 - 180


@dataclasses.dataclass
class Track:
    """One actor, from its first step to its last."""

    slot: int
    model: str
    source: int  # which of a scenario's props, movers and flows it is of
    steps: np.ndarray
    bodies: np.ndarray

    @property
    def first(self):
        return self.bodies[0]

    @property
    def last(self):
        return self.bodies[-1]

    @property
    def kind(self):
        return self.first["kind"]

    @property
    def speeds(self):
        return speed_of(self.bodies)

    @property
    def sets_off(self):
        return self.steps[self.speeds > 0][0]

    @property
    def metres(self):
        return distance(self.bodies[1:], self.bodies[:-1]).sum()

    def at(self, step):
        assert self.steps[0] <= step <= self.steps[-1]
        return self.bodies[step - self.steps[0]]


@dataclasses.dataclass
class Drive:
    """The arrays from `s` on have a row for each step."""

    town: object
    program: object
    failure: str | None
    tracks: list
    s: np.ndarray
    lateral: np.ndarray
    phases: np.ndarray
    statuses: np.ndarray
    lights: np.ndarray
    offences: np.ndarray  # the counts so far
    hits: np.ndarray  # the slot that the ego touches, or -1

    @property
    def type(self):
        return self.program.placed[0].type

    @functools.cached_property
    def given(self):
        """The scenario's parameters."""
        return scenario_types()[self.type].arguments(self.program.spec.scenarios[0].parameters)

    @property
    def ego(self):
        return self.tracks[0]

    @property
    def actors(self):
        """The scenario's, in the order in which its type names them."""
        return sorted(
            (each for each in self.tracks if each.slot >= FIRST_SCENARIO_SLOT),
            key=lambda each: (each.source, each.steps[0]),
        )

    @property
    def background(self):
        return [each for each in self.tracks if 0 < each.slot < FIRST_PARKED_SLOT]

    def of_kind(self, kind):
        return [each for each in self.actors if each.kind == kind]

    @property
    def trigger(self):
        return self.program.tables.scenarios["trigger"][0]

    @property
    def junction(self):
        return next(each for each in self.program.junctions if each.leave > self.trigger + 2)

    @property
    def start(self):
        return np.flatnonzero(self.phases >= Phase.RUNNING)[0]

    @property
    def end(self):
        return np.flatnonzero(self.phases == Phase.ENDED)[0]

    def point(self, metres):
        """Of the route, that far after the trigger."""
        return self.program.route.points[round((self.trigger + metres) / SPACING)]

    def limit(self):
        return self.program.route.corridor["limit"][round(self.trigger / SPACING)]

    def locate(self, body):
        """Metres along the route from the trigger, and to the right of the route."""
        points = self.program.route.points
        index = distance(points, body).argmin()
        ahead, right = seen_from(points[index], body)
        return index * SPACING + ahead - self.trigger, right

    def reaches(self, metres):
        """The step at which the ego is that far past the trigger."""
        return np.flatnonzero(self.s >= self.trigger + metres)[0]

    def cue(self, place, seconds, metres):
        """The first step after the start at which the ego is within those seconds or metres of a place."""
        is_near = distance(self.ego.bodies, place) < np.maximum(metres, seconds * self.ego.speeds)
        return self.start + np.flatnonzero(is_near[self.start :])[0]

    def driven(self, metres, since):
        """The step at which the ego has gone that far."""
        return since + 1 + np.flatnonzero(0.1 * self.ego.speeds[since + 1 :].cumsum() >= metres)[0]

    def first_hit(self):
        """The Track of the first thing that the ego touches, or None."""
        for step in np.flatnonzero(self.hits > 0)[:1]:
            return next(each for each in self.tracks if each.slot == self.hits[step] and step in each.steps)
        return None


def record(driver, rounds, types=TYPES, is_done=None, **settings):
    """A Drive for each type in each of these rounds. `is_done` may end worlds early. `settings` are Drive's."""
    numbers = [each * len(types) + index for each in rounds for index in range(len(types))]
    env = DrivingVectorEnv(len(numbers), task="Drive", obs="vector", mode="test", drive={"types": types, **settings})
    env.reset(seed=numbers, options={"route": numbers})
    core = env.core
    state = core.state
    engine = core.scenarios.engine
    programs = dict(state.route_set.programs)
    lengths = np.zeros(len(numbers), int)
    failures = {}
    rows = []
    seen = []
    while not lengths.all():
        state.ending[lengths > 0] = 1  # the expert plans for no world that has ended
        core.step(np.where(lengths[:, None] > 0, BRAKE, driver(core)))
        worlds, slots = np.nonzero((state.scene.bodies["kind"] > 0) & (lengths[:, None] == 0))
        serials = np.where(slots > 0, engine.scripted.serials[worlds, slots - 1], 0)
        steps = np.full(len(slots), len(rows))
        details = (each[worlds, slots] for each in (engine.models, engine.actors["source"], state.scene.bodies))
        seen.append((worlds, slots, serials, steps, *details))
        hits = np.where(state.scene.collided, engine.hit_slots, -1)
        row = state.frenet["s"], state.frenet["lateral"], engine.phases[:, 0], engine.statuses, state.scene.lights
        rows.append([each.copy() for each in (*row, engine.criteria["counts"], hits)])
        has_ended = (state.ending > 0) | (is_done(core) if is_done else False)
        for world in np.flatnonzero(has_ended & (lengths == 0)):
            lengths[world] = len(rows)
            failures[world] = core.kind.failure_reasons(state)[world]
    env.close()
    columns = [np.stack(column, 1) for column in zip(*rows, strict=True)]
    tracks = _tracks(*map(np.concatenate, zip(*seen, strict=True)))
    return [
        Drive(core.town, programs[world], failures[world], tracks[world], *(each[world, :length] for each in columns))
        for world, length in enumerate(lengths)
    ]


def _tracks(worlds, slots, serials, steps, models, sources, bodies):
    """By world, each with the ego's first."""
    order = np.lexsort((steps, serials, slots, worlds))
    keys = np.stack([worlds, slots, serials], 1)[order]
    tracks = {}
    for own in np.split(order, np.flatnonzero(np.diff(keys, axis=0).any(1)) + 1):
        track = Track(slots[own[0]], MODELS[models[own[0]]].blueprint, sources[own[0]], steps[own], bodies[own])
        tracks.setdefault(worlds[own[0]], []).append(track)
    return tracks
