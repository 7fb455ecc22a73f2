"""System identification: fits the built-in car to another simulator's, from step inputs of the pedal and steering."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from carla_rl.errors import SimulatorError
from carla_rl.roads.town import Town
from carla_rl.sim import vehicle
from carla_rl.sim.builtin import BuiltinSimulator
from carla_rl.sim.config import VehicleConfig
from carla_rl.sim.scene import START, STEP, BodyKind, Simulator

_LANE = '<lane id="{id}" type="driving"><width sOffset="0" a="4" b="0" c="0" d="0"/></lane>'
_LEFT_LANES = "".join(_LANE.format(id=number) for number in range(1, 7))
_RIGHT_LANES = "".join(_LANE.format(id=-number) for number in range(1, 7))
TEST_ROAD = (
    '<OpenDRIVE><header revMajor="1" revMinor="4" name="Pad"/><road id="1" length="400" junction="-1"><planView>'
    '<geometry s="0" x="0" y="0" hdg="0" length="400"><line/></geometry></planView><lanes><laneSection s="0">'
    f'<left>{_LEFT_LANES}</left><center><lane id="0" type="none"/></center><right>{_RIGHT_LANES}</right>'
    "</laneSection></lanes></road></OpenDRIVE>"
)
"""A level road, 48 m wide, as OpenDRIVE."""

START_X = 30.0
START_Y = 2.0
LEAD_IN_STEPS = 5  # at a steady speed before each manoeuvre, in which the skid of the start passes
MIN_STEERING_SPEED = 5  # m/s; a slower manoeuvre steers as it would at this speed
YAW_RATE_WEIGHT = 10.0  # an error of 0.1 rad/s counts as one of 1 m/s
GEARING_GUESSES = (0.6, 0.75, 0.9, 1.0, 1.1, 1.25, 1.5)
SHIFT_GAP_GUESS = 0.2  # s
NEGLIGIBLE_SHIFT_GAP = 0.01  # s; with no more than this, the gearing has no effect to fit


class Manoeuvre(NamedTuple):
    """An open-loop test drive."""

    start_speed: float
    controls: np.ndarray  # (steps, 2): pedal and steer


class RmsErrors(NamedTuple):
    speed: float  # m/s
    yaw_rate: float  # rad/s


def _manoeuvre(start_speed: float, *stages: tuple[float, float, float]) -> Manoeuvre:
    """A stage is its seconds, its pedal, and the lateral acceleration that its steer gives the Lincoln at the start."""
    seconds, pedals, lateral_accelerations = np.array(stages).T
    curvatures = lateral_accelerations / max(start_speed, MIN_STEERING_SPEED) ** 2
    steers = vehicle.steer_for(curvatures, np.array(start_speed))
    steps = (seconds / STEP).round().astype(int)
    return Manoeuvre(start_speed, np.stack([pedals, steers], axis=1).repeat(steps, axis=0))


_SLALOM = ((1, 0.45, 3), (2, 0.45, -3), (1, 0.45, 3))
FIT_MANOEUVRES = (
    # Throttle
    _manoeuvre(0, (6, 0.6, 0)),
    _manoeuvre(0, (6, 1.0, 0)),
    _manoeuvre(5, (6, 0.8, 0)),
    _manoeuvre(15, (3, 0.4, 0)),
    # Coasting and braking
    _manoeuvre(20, (3, 0.0, 0)),
    _manoeuvre(11, (2, 0.2, 0)),
    _manoeuvre(20, (2, -1.0, 0)),
    _manoeuvre(16, (2, -0.5, 0)),
    # Steering
    _manoeuvre(6, *_SLALOM),
    _manoeuvre(11, *_SLALOM),
    _manoeuvre(16, *_SLALOM),
)
HELD_OUT_MANOEUVRES = (
    _manoeuvre(7, (2, 0.7, 1), (1, 0.3, -2), (2, 0.9, 0.2), (1, -0.3, 0), (1, 0.5, -1)),
    _manoeuvre(17, (1, 0.1, -2), (2, 0.55, 2), (1, -0.7, -2), (3, 0.75, 0)),
)


def _starts(speeds: Sequence[float]) -> np.ndarray:
    """START (worlds, 1): one car on the test road for each speed."""
    starts = np.zeros((len(speeds), 1), START)
    starts["x"] = START_X
    starts["y"] = START_Y
    starts["kind"] = BodyKind.VEHICLE
    starts["speed"][:, 0] = speeds
    return starts


def _step(simulator: Simulator, controls: np.ndarray) -> np.ndarray:
    """Takes each world's pedal and steer, and returns its forward speed and yaw rate. Both are (worlds, 2)."""
    pedal, steer = controls.T
    throttle = pedal.clip(0)
    brake = (-pedal).clip(0)
    simulator.step(np.stack([throttle, steer, brake], axis=1)[:, None])
    ego = simulator.scene.ego
    forward_speed = ego["vx"] * np.cos(ego["yaw"]) + ego["vy"] * np.sin(ego["yaw"])
    return np.stack([forward_speed, ego["yaw_rate"]], axis=1)


def _drive(simulator: Simulator, manoeuvre: Manoeuvre) -> np.ndarray:
    """(steps + 1, 2): the speed and yaw rate after the lead-in, and after each step of the manoeuvre."""
    placed = simulator.place(np.zeros(1, int), _starts([manoeuvre.start_speed]))
    if not placed[0]:
        raise SimulatorError("the car could not be placed on the test road. Stop other clients of the server.")
    speed = np.array([manoeuvre.start_speed])
    cruise_pedal = vehicle.pedal_to_follow(np.zeros(1), speed, speed, np.zeros(1))[0]
    lead_in = np.tile([cruise_pedal, 0.0], (LEAD_IN_STEPS, 1))
    controls = np.concatenate([lead_in, manoeuvre.controls])
    responses = np.concatenate([_step(simulator, control[None]) for control in controls])
    return responses[LEAD_IN_STEPS - 1 :]


def measure(simulator: Simulator, manoeuvres: Sequence[Manoeuvre]) -> Measurements:
    """Drives the manoeuvres on a simulator of one world, whose town is TEST_ROAD."""
    responses = [_drive(simulator, manoeuvre) for manoeuvre in manoeuvres]
    return Measurements(simulator.town, manoeuvres, responses)


class Measurements:
    """How a car responded in some manoeuvres, to compare the built-in car with."""

    def __init__(self, town: Town, manoeuvres: Sequence[Manoeuvre], responses: Sequence[np.ndarray]) -> None:
        self._simulator = BuiltinSimulator(town, len(manoeuvres))
        self._start_speeds = [response[0, 0] for response in responses]
        # The manoeuvres are replayed as one batch, so the shorter ones are padded.
        max_steps = max(len(manoeuvre.controls) for manoeuvre in manoeuvres)
        self._controls = np.zeros((max_steps, len(manoeuvres), 2))
        self._responses = np.full((max_steps, len(manoeuvres), 2), np.nan)
        for world, (manoeuvre, response) in enumerate(zip(manoeuvres, responses, strict=True)):
            steps = len(manoeuvre.controls)
            self._controls[:steps, world] = manoeuvre.controls
            self._responses[:steps, world] = response[1:]

    def _residuals(self, parameters: np.ndarray) -> np.ndarray:
        """(steps of all manoeuvres, 2): the errors in speed and yaw rate of a built-in car with these parameters."""
        simulator = self._simulator
        worlds = np.arange(len(self._start_speeds))
        simulator.place(worlds, _starts(self._start_speeds))
        simulator.set_vehicle_parameters(worlds, parameters)
        predicted = np.array([_step(simulator, controls) for controls in self._controls])
        residuals = predicted - self._responses
        return residuals[np.isfinite(residuals[:, :, 0])]

    def _weighted_residuals(self, parameters: np.ndarray) -> np.ndarray:
        return (self._residuals(parameters) * (1, YAW_RATE_WEIGHT)).ravel()

    def rms_errors(self, config: VehicleConfig) -> RmsErrors:
        mean_squares = np.square(self._residuals(vehicle.parameter_vector(config))).mean(0)
        speed, yaw_rate = np.sqrt(mean_squares).tolist()
        return RmsErrors(speed, yaw_rate)

    def fit(self) -> VehicleConfig:
        """The least-squares fit. It starts from several guesses, since the error is not smooth in the gearing."""
        bounds = _parameter_bounds()
        fits = []
        for gearing in GEARING_GUESSES:
            guess = vehicle.parameter_vector(VehicleConfig(shift_gap=SHIFT_GAP_GUESS, gearing=gearing))
            fits.append(least_squares(self._weighted_residuals, guess, bounds=bounds, diff_step=0.02, max_nfev=30))
        best = min(fits, key=lambda fit: fit.cost)
        values = dict(zip(VehicleConfig.model_fields, best.x.round(3).tolist(), strict=True))
        if values["shift_gap"] <= NEGLIGIBLE_SHIFT_GAP:
            values["shift_gap"] = 0.0
            values["gearing"] = 1.0
        return VehicleConfig(**values)


def _parameter_bounds() -> tuple[list[float], list[float]]:
    """The least and the greatest value of each field of VehicleConfig."""
    lower = []
    upper = []
    for field in VehicleConfig.model_fields.values():
        for constraint in field.metadata:
            if hasattr(constraint, "ge"):
                lower.append(constraint.ge)
            if hasattr(constraint, "le"):
                upper.append(constraint.le)
    return lower, upper
