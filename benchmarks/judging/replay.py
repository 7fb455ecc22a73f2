"""Puts a recorded drive through the environment's own step, criteria and endings, in place of a simulator.

It takes the bodies, the lights and the contacts, and no verdict. Our own scenario runs beside the recorded ego, and
decides when the oncoming lane is legal, when time is up, and when an emergency vehicle must have passed.
"""

from __future__ import annotations

import collections
import math
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from carla_rl.env import termination
from carla_rl.env.gym_env import DrivingVectorEnv
from carla_rl.env.tasks.drive import player
from carla_rl.roads.town import Signal, Town
from carla_rl.scenarios.runtime.engine import BACKGROUND_SLOTS, Engine
from carla_rl.sim.carla.collisions import KERB_TYPE
from carla_rl.sim.scene import STEP, TICKS, BodyKind, Light
from judging.recording import Collision, Recording

UNFINISHED = "unfinished"  # our criteria would have let the drive go on
COASTING = (2.0, 2.0)  # the seconds and metres for which the last tick is carried on, until we end the drive too
_MOTION = ("x", "y", "z", "yaw", "vx", "vy")
_HIT_KINDS = {"vehicle": BodyKind.VEHICLE, "walker": BodyKind.WALKER}


class Replayed(NamedTuple):
    criteria: np.ndarray  # a CRITERIA for each step
    length: float  # of our route, m
    ending: str


class _ReplayEngine(Engine):
    """Judges the recorded background and contacts. Its own actors only keep the scenario's time."""

    hit_id = 0
    _emergency_vehicle: np.void | None = None

    def show_background(self, cars: np.ndarray) -> None:
        """Only their mean speed is judged, so if there are more than slots, the slots hold cars at that speed."""
        slots = self.scripted.bodies[0, :BACKGROUND_SLOTS]
        slots["kind"] = BodyKind.NONE
        slots["kind"][: len(cars)] = BodyKind.VEHICLE
        slots["z"] = -math.inf  # out of our actors' way
        speeds = np.hypot(cars["vx"], cars["vy"])
        slots["vx"][: len(cars)] = speeds if len(cars) <= BACKGROUND_SLOTS else speeds.mean()

    def show_emergency_vehicle(self, bodies: np.ndarray) -> None:
        """`bodies` are the scenario's, and one that has such a vehicle has no other. It stays where it was last."""
        if len(bodies):
            self._emergency_vehicle = bodies[0]
        source = self.tables["scenarios"]["must_pass"][0, 0]
        if source >= 0 and self._emergency_vehicle is not None:
            state = self._source_states[0, 0, source]
            state["x"] = self._emergency_vehicle["x"]
            state["y"] = self._emergency_vehicle["y"]
            state["has_arrived"] = False

    def _look_ahead(self, *arguments: object) -> None:
        """Nobody is driven."""

    def _note_contacts(self) -> None:
        self._hit_serials[0] = self.hit_id or -1


def replay(route_file: Path, recording: Recording, version: str) -> Replayed:
    settings = {"routes_file": str(route_file), "leaderboard": version, "background": False, "parked": 0}
    with mock.patch.object(player, "Engine", _ReplayEngine):
        env = DrivingVectorEnv(1, task="Drive", obs="vector", mode="test", drive=settings)
        env.reset(seed=[0], options={"route": [0]})
    core = env.core
    state = core.state
    engine = core.scenarios.engine
    egos = _with_coasting(recording.ego)
    background = _by_tick(recording.background(), len(recording.ticks))
    scenario_bodies = _by_tick(recording.scenario_bodies(), len(recording.ticks))
    lights = _stop_line_states(core.town, recording)
    hits = _hits_by_step(recording)

    rows = []
    for step, ego in enumerate(egos[TICKS - 1 :: TICKS]):
        tick = ego["tick"]
        command = core.compute_controls(np.zeros((1, 2)))
        for name in _MOTION:
            state.scene.bodies[name][0, 0] = ego[name]
        state.scene.lights[0] = lights[tick]
        state.scene.collided[0], engine.hit_id = _gravest(hits[step])
        is_coasting = (step + 1) * TICKS > len(recording.ticks)
        engine.show_background(background[tick][:0] if is_coasting else background[tick])
        engine.show_emergency_vehicle(scenario_bodies[tick])
        core.process_scene(command)
        rows.append(state.criteria[0].copy())
        if state.ending[0]:
            break
    env.close()
    ending = termination.NAMES[state.ending[0]] if state.ending[0] else UNFINISHED
    return Replayed(np.array(rows), float(state.frenet["goal"][0]), ending)


def _with_coasting(ego: np.ndarray) -> np.ndarray:
    """Their route stops up to 2 m short of its goal, so their drive may end a little before ours would."""
    last = ego[-1]
    seconds = min(COASTING[0], COASTING[1] / max(math.hypot(last["vx"], last["vy"]), 1e-3))
    times = np.arange(1, math.ceil(seconds / STEP) * TICKS + 1) * STEP / TICKS
    coasting = np.repeat(ego[-1:], len(times))
    coasting["x"] += last["vx"] * times
    coasting["y"] += last["vy"] * times
    return np.concatenate([ego, coasting])


def _by_tick(bodies: np.ndarray, num_ticks: int) -> list[np.ndarray]:
    return np.split(bodies, np.searchsorted(bodies["tick"], range(1, num_ticks)))


def _stop_line_states(town: Town, recording: Recording) -> np.ndarray:
    """(ticks, stop lines): a Light."""
    states = np.full((len(recording.ticks), len(town.stop_lines)), Light.OFF, np.int8)
    for column, light_id in enumerate(recording.light_ids):
        lines = (town.stop_lines["kind"] == Signal.LIGHT) & (town.stop_lines["signal"] == light_id.encode())
        states[:, lines] = np.minimum(recording.lights[:, column, None], Light.OFF)
    return states


def _hits_by_step(recording: Recording) -> dict[int, list[Collision]]:
    """Without kerbs, as from our own sensor on a server."""
    hits = collections.defaultdict(list)
    for hit in recording.collisions:
        if KERB_TYPE not in hit.type_id and hit.frame >= recording.ticks["frame"][0]:
            hits[int(np.searchsorted(recording.ticks["frame"], hit.frame)) // TICKS].append(hit)
    return hits


def _gravest(hits: list[Collision]) -> tuple[BodyKind, int]:
    """The kind and the id of the one that a step reports: road users come before scenery."""
    kinds = [(_HIT_KINDS.get(hit.type_id.partition(".")[0], BodyKind.STATIC), hit.other_id) for hit in hits]
    return min(kinds, key=lambda each: each[0], default=(BodyKind.NONE, 0))
