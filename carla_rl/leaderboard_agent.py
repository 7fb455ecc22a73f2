"""An agent for the CARLA Leaderboard's evaluator, on the MAP track. Run as a command, it prints its path for --agent.

--agent-config names the policy: expert, a shipped policy, a run folder or a policy file.

The evaluators need Python 3.7 or 3.8, and carla_rl needs 3.10. So this file imports nothing of carla_rl. It reads the
world with the evaluator's client, and a child process in carla_rl's own Python decides.
"""

from __future__ import annotations

import argparse
import atexit
import importlib.util
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parent
WORLD_READER = PACKAGE / "sim" / "carla" / "reading" / "world_reader.py"
PICKLE_PROTOCOL = 4
TRUST_FLAG = " --trust-code"
LIDAR = "sensor.lidar.ray_cast"

if not __package__:  # the evaluator put our folder on its path, where names such as `agents` would hide its own
    sys.path[:] = [entry for entry in sys.path if not entry or Path(entry).resolve() != PACKAGE]

try:
    from leaderboard.autoagents.autonomous_agent import AutonomousAgent, Track
except ModuleNotFoundError:
    if not __package__ and __name__ != "__main__":
        raise
    AutonomousAgent = object


def get_entry_point() -> str:
    return "CarlaRLAgent"


class CarlaRLAgent(AutonomousAgent):
    """A privileged agent: it reads the actors and the lights from the evaluator's world, and keeps the dense route."""

    def set_global_plan(self, global_plan_gps: Any, global_plan_world_coord: Any) -> None:
        super().set_global_plan(global_plan_gps, global_plan_world_coord)
        locations = [transform.location for transform, _ in global_plan_world_coord]
        self._keypoints = [(location.x, location.y, location.z) for location in locations]

    def setup(self, path_to_conf_file: str) -> None:
        from srunner.scenariomanager.carla_data_provider import CarlaDataProvider

        self.track = Track.MAP
        self._pilot = PilotProcess.shared()
        self._sensors = self._pilot.call("load_driver", *parse_config(path_to_conf_file))
        self._world = CarlaDataProvider.get_world()
        self._ego_id = CarlaDataProvider.get_hero_actor().id
        self._reader = _load_world_reader().WorldReader(self._world)
        carla_map = CarlaDataProvider.get_map()
        town = carla_map.name.rpartition("/")[2]
        reading = self._reader.read(self._world.get_snapshot(), self._ego_id)
        self._pilot.call("start_route", town, carla_map.to_opendrive(), self._ego_id, self._keypoints, reading)

    def sensors(self) -> list[dict[str, Any]]:
        if not self._sensors:  # the evaluator marks the results of an agent without any sensor as invalid
            return [{"type": "sensor.other.gnss", "id": "gnss", "x": 0.0, "y": 0.0, "z": 0.0}]
        return [dict(sensor) for sensor in self._sensors]

    def run_step(self, input_data: dict[str, Any], timestamp: float) -> Any:
        import carla

        snapshot = self._world.get_snapshot()
        lidars = [sensor["id"] for sensor in self._sensors if sensor["type"] == LIDAR]
        cameras = [sensor["id"] for sensor in self._sensors if sensor["type"] != LIDAR]
        for name in lidars:
            matrix = snapshot.find(self._ego_id).get_transform().get_matrix()
            self._pilot.call("add_half_turn", name, input_data[name][1].tobytes(), matrix)
        control = self._pilot.call("held_control", snapshot.timestamp.elapsed_seconds)
        if control is None:
            images = {name: input_data[name][1].tobytes() for name in cameras}
            control = self._pilot.call("decide", self._reader.read(snapshot, self._ego_id), images)
        return carla.VehicleControl(*control)

    def destroy(self) -> None:
        """The child process stays for the next route, since it takes seconds to start."""
        self._reader = None
        self._world = None


class PilotProcess:
    """The child process, which runs `carla_rl.deploy.pipe`."""

    _shared: PilotProcess | None = None

    def __init__(self) -> None:
        self._python = find_python()
        environment = dict(os.environ)
        if self._python != sys.executable:  # the evaluator's packages are for another Python
            environment.pop("PYTHONPATH", None)
            environment.pop("PYTHONHOME", None)
        command = [self._python, "-m", "carla_rl.deploy.pipe"]
        try:
            self._process: Any = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
            )
        except OSError as error:
            raise RuntimeError(f"cannot run {self._python}: {error.strerror}. Check CARLA_RL_PYTHON.") from None
        self._is_in_step = True  # whether every call has had its answer
        atexit.register(self.close)

    @classmethod
    def shared(cls) -> PilotProcess:
        """A new one if the last has died, or if the evaluator's watchdog interrupted a call."""
        if cls._shared is None or not cls._shared._is_in_step or cls._shared._process.poll() is not None:
            if cls._shared is not None:
                cls._shared.close()
            cls._shared = cls()
        return cls._shared

    def call(self, method: str, *arguments: Any) -> Any:
        self._is_in_step = False
        try:
            self._process.stdin.write(pickle.dumps((method, arguments), PICKLE_PROTOCOL))
            self._process.stdin.flush()
            message, result = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise RuntimeError(
                f"carla_rl's process ended, and printed the cause above. It ran in {self._python}; if carla_rl is "
                "installed elsewhere, set CARLA_RL_PYTHON to that Python."
            ) from None
        self._is_in_step = True
        if message is not None:
            raise RuntimeError(message)
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def _load_world_reader() -> Any:
    spec: Any = importlib.util.spec_from_file_location("world_reader", WORLD_READER)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def find_python() -> str:
    """One that has carla_rl: CARLA_RL_PYTHON, this one, or that of the environment or the checkout around this file."""
    if os.environ.get("CARLA_RL_PYTHON"):
        return os.path.expanduser(os.environ["CARLA_RL_PYTHON"])  # noqa: PTH111 (it may be a bare command)
    if all(importlib.util.find_spec(name) for name in ("carla_rl", "numba")) and sys.version_info[:2] > (3, 9):
        return sys.executable
    python = PACKAGE.parent / ".venv" / "bin" / "python"
    if PACKAGE.parent.name == "site-packages":  # in PREFIX/lib/python3.N
        python = PACKAGE.parents[3] / "bin" / PACKAGE.parents[1].name
    if python.is_file():
        return str(python)
    raise RuntimeError("cannot find the Python in which carla_rl is installed. Set CARLA_RL_PYTHON to its path.")


def parse_config(config: str | None) -> tuple[str, bool]:
    """The policy, and whether to trust its code. Bench2Drive appends a plus sign and a name at every route."""
    text = (config or "").strip()
    policy, trust_flag, _ = text.partition(TRUST_FLAG)
    while "+" in policy and not os.path.exists(os.path.expanduser(policy)):  # noqa: PTH110, PTH111 (Path may raise)
        policy = policy.rpartition("+")[0]
    if not policy.strip():
        raise RuntimeError("no policy was named. Give --agent-config expert, a shipped policy, a run folder or a file.")
    return policy.strip(), bool(trust_flag)


if __name__ == "__main__":
    summary = "Prints the path of the Leaderboard agent, for the evaluator's --agent. --agent-config names the policy."
    argparse.ArgumentParser("python -m carla_rl.leaderboard_agent", description=summary).parse_args()
    print(Path(__file__).resolve())
