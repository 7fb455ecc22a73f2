"""Fitting the built-in car to another simulator's, from steps of the pedal and the steering."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from carla_rl.errors import SimulatorError
from carla_rl.roads.town import Town
from carla_rl.sim import vehicle
from carla_rl.sim.builtin import BuiltinSimulator
from carla_rl.sim.scene import START, STEP, Kind, Simulator
from carla_rl.sim.settings import VehicleConfig

_LANES = [
    "".join(
        f'<lane id="{side * i}" type="driving"><width sOffset="0" a="4" b="0" c="0" d="0"/></lane>' for i in range(1, 7)
    )
    for side in (1, -1)
]
PAD = (
    '<OpenDRIVE><header revMajor="1" revMinor="4" name="Pad"/><road id="1" length="400" junction="-1"><planView>'
    '<geometry s="0" x="0" y="0" hdg="0" length="400"><line/></geometry></planView><lanes><laneSection s="0">'
    f'<left>{_LANES[0]}</left><center><lane id="0" type="none"/></center><right>{_LANES[1]}</right>'
    "</laneSection></lanes></road></OpenDRIVE>"
)
"""A level road, 48 m wide, as OpenDRIVE."""

LEAD_IN = 5  # steps at a steady speed before each trial, in which the skid of the start passes
YAW_WEIGHT = 10.0  # an error of 0.1 rad/s counts as one of 1 m/s


class Trial(NamedTuple):
    speed: float  # at the start
    controls: np.ndarray  # (steps, 2): pedal and steer


class Errors(NamedTuple):
    """Root mean squares."""

    speed: float
    yaw_rate: float


def _trial(speed: float, *stages: tuple[float, float, float]) -> Trial:
    """A stage is its seconds, pedal, and the sideways acceleration that its steer gives the Lincoln at `speed`."""
    seconds, pedals, sideways = np.array(stages).T
    steers = vehicle.steer_for(sideways / max(speed, 5) ** 2, np.array(speed))
    return Trial(speed, np.stack([pedals, steers], 1).repeat((seconds / STEP).round().astype(int), 0))


PROGRAMME = (
    *(_trial(0, (6, 0.6, 0)), _trial(0, (6, 1.0, 0)), _trial(5, (6, 0.8, 0)), _trial(15, (3, 0.4, 0))),
    *(_trial(20, (3, 0.0, 0)), _trial(11, (2, 0.2, 0)), _trial(20, (2, -1.0, 0)), _trial(16, (2, -0.5, 0))),
    *(_trial(speed, (1, 0.45, 3), (2, 0.45, -3), (1, 0.45, 3)) for speed in (6, 11, 16)),
)
CHECK = (  # driven too, and never fitted
    _trial(7, (2, 0.7, 1), (1, 0.3, -2), (2, 0.9, 0.2), (1, -0.3, 0), (1, 0.5, -1)),
    _trial(17, (1, 0.1, -2), (2, 0.55, 2), (1, -0.7, -2), (3, 0.75, 0)),
)


def _starts(speeds: Sequence[float]) -> np.ndarray:
    starts = np.zeros((len(speeds), 1), START)
    starts["x"] = 30.0
    starts["y"] = 2.0
    starts["kind"] = Kind.VEHICLE
    starts["speed"][:, 0] = speeds
    return starts


def _step(simulator: Simulator, controls: np.ndarray) -> np.ndarray:
    """Takes each world's pedal and steer, and returns its speed ahead and yaw rate."""
    pedal, steer = controls.T
    simulator.step(np.stack([pedal.clip(0), steer, (-pedal).clip(0)], 1)[:, None])
    ego = simulator.scene.ego
    return np.stack([ego["vx"] * np.cos(ego["yaw"]) + ego["vy"] * np.sin(ego["yaw"]), ego["yaw_rate"]], 1)


def drive(simulator: Simulator, trial: Trial) -> np.ndarray:
    """The speed and yaw rate after the lead-in, and after each step."""
    if not simulator.place(np.zeros(1, int), _starts([trial.speed]))[0]:
        raise SimulatorError("the car could not be placed on the test road. Stop other clients of the server.")
    steady = vehicle.pedal_to_follow(np.zeros(1), np.array([trial.speed]), np.array([trial.speed]), np.zeros(1))[0]
    controls = np.concatenate([np.tile([steady, 0.0], (LEAD_IN, 1)), trial.controls])
    return np.concatenate([_step(simulator, control[None]) for control in controls])[LEAD_IN - 1 :]


class Record:
    """What a car did in some trials, for the built-in car to be held against."""

    def __init__(self, town: Town, trials: Sequence[Trial], measured: Sequence[np.ndarray]) -> None:
        self._simulator = BuiltinSimulator(town, len(trials))
        self._speeds = [each[0, 0] for each in measured]
        steps = max(len(trial.controls) for trial in trials)
        self._controls = np.zeros((steps, len(trials), 2))
        self._measured = np.full((steps, len(trials), 2), np.nan)
        for i, (trial, each) in enumerate(zip(trials, measured, strict=True)):
            self._controls[: len(trial.controls), i] = trial.controls
            self._measured[: len(trial.controls), i] = each[1:]

    def _misses(self, traits: np.ndarray) -> np.ndarray:
        simulator = self._simulator
        worlds = np.arange(len(self._speeds))
        simulator.place(worlds, _starts(self._speeds))
        simulator.set_cars(worlds, traits)
        misses = np.array([_step(simulator, controls) for controls in self._controls]) - self._measured
        return misses[np.isfinite(misses[:, :, 0])]

    def errors(self, car: VehicleConfig) -> Errors:
        return Errors(*np.sqrt(np.square(self._misses(vehicle.traits(car))).mean(0)).tolist())

    def fit(self) -> VehicleConfig:
        """From several guesses, since the error is not smooth in the speeds of the gear changes."""
        limits = [
            [getattr(rule, "ge", getattr(rule, "le", math.nan)) for rule in field.metadata]
            for field in VehicleConfig.model_fields.values()
        ]
        guesses = [VehicleConfig(shift_gap=0.2, gearing=gearing) for gearing in (0.6, 0.75, 0.9, 1.0, 1.1, 1.25, 1.5)]
        fits = [
            least_squares(
                lambda traits: (self._misses(traits) * (1, YAW_WEIGHT)).ravel(),
                vehicle.traits(guess),
                bounds=np.sort(limits).T,
                diff_step=0.02,
                max_nfev=30,
            )
            for guess in guesses
        ]
        found = dict(
            zip(VehicleConfig.model_fields, min(fits, key=lambda fit: fit.cost).x.round(3).tolist(), strict=True)
        )
        return VehicleConfig(**found | ({} if found["shift_gap"] > 0.01 else {"shift_gap": 0.0, "gearing": 1.0}))
