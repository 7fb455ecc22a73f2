"""The child process of the Leaderboard agent: it answers the agent's calls over its standard input and output.

A call is a pickled pair of a method's name and its arguments. An answer is a pickled pair of an error's message, or
None, and the result. Both hold only built-in types, since the agent's Python may be older and lacks our packages.
"""

from __future__ import annotations

import os
import pickle
import signal
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from carla_rl.deploy import evaluator_sensors
from carla_rl.deploy.driver import Driver
from carla_rl.deploy.pilot import BRAKE, Control, Pilot
from carla_rl.errors import CarlaRLError
from carla_rl.roads import town_cache
from carla_rl.sim.config import LidarConfig

if TYPE_CHECKING:
    from carla_rl.sim.carla.reading.world_reader import Reading

PICKLE_PROTOCOL = 4  # the newest that Python 3.7 reads
OVERRUN = 5.0  # the evaluator ends a route once the ego has passed its last point, so that is no place to stop, m


class Session:
    """One route at a time."""

    def load_driver(self, policy: str, trust_code: bool) -> list[dict[str, Any]]:
        """Returns the sensors to ask the evaluator for."""
        self._driver = Driver(policy, trust_code, f'give --agent-config "{policy} --trust-code"')
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)  # more would spin on the cores that the server needs
        return evaluator_sensors.specifications(self._driver.sensors)

    def start_route(self, town: str, opendrive: str, ego_id: int, keypoints: list[Any], reading: Reading) -> None:
        compiled = town_cache.from_text(opendrive, town, f"{town} of the server")
        self._pilot = Pilot(self._driver, compiled, ego_id, OVERRUN)
        self._pilot.set_plan(np.array(keypoints), reading)
        self._turns = {
            name: evaluator_sensors.LidarTurn(config)
            for name, config in self._driver.sensors.items()
            if isinstance(config, LidarConfig)
        }

    def add_half_turn(self, name: str, raw_data: bytes, vehicle_matrix: list[list[float]]) -> None:
        """A lidar's data, at every tick."""
        self._turns[name].add(raw_data, vehicle_matrix)

    def held_control(self, seconds: float) -> Control | None:
        return self._pilot.held_control(seconds)

    def decide(self, reading: Reading, raw_data: dict[str, bytes]) -> Control:
        """`raw_data` is that of the cameras."""
        for name, turn in self._turns.items():
            points = turn.raw_data()
            if points is None:
                return BRAKE
            raw_data[name] = points
        return self._pilot.decide(reading, raw_data)


def serve() -> None:
    """Until the agent's end of the pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the evaluator handles Ctrl-C, and may go on with the next route
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever is printed must stay out of the answers
    session = Session()
    answer: tuple[str | None, Any]
    while True:
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            answer = None, getattr(session, method)(*arguments)
        except CarlaRLError as error:
            answer = str(error), None
        pickle.dump(answer, answers, PICKLE_PROTOCOL)
        answers.flush()


if __name__ == "__main__":
    serve()
