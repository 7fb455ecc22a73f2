"""The user's copy of the official evaluator, as the environment names it."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import carla_rl
from carla_rl.errors import CarlaRLError

INSIDE = Path(__file__).parent / "inside"
EVALUATOR = "leaderboard/leaderboard_evaluator.py"
_CLIENT_VERSION = "import py_trees, pkg_resources; print(pkg_resources.get_distribution('carla').version)"


@dataclasses.dataclass(frozen=True)
class Installation:
    leaderboard: Path
    scenario_runner: Path
    agents: Path
    python: str

    @staticmethod
    def from_environment() -> Installation:
        python = shutil.which(os.environ.get("LEADERBOARD_PYTHON", ""))
        installation = Installation(
            _folder("LEADERBOARD_ROOT", EVALUATOR, "a checkout of carla-simulator/leaderboard, 2.0 or 2.1"),
            _folder("SCENARIO_RUNNER_ROOT", "srunner", "a checkout of carla-simulator/scenario_runner"),
            _folder("CARLA_AGENTS", "agents/navigation", "CARLA's PythonAPI/carla"),
            python or "",
        )
        if python is None:
            raise CarlaRLError("set LEADERBOARD_PYTHON to a Python 3.8 that has `carla` and the evaluator's packages.")
        return installation

    def other_version(self) -> Installation | None:
        """With the Leaderboard of OTHER_LEADERBOARD_ROOT, if that is set."""
        if not os.environ.get("OTHER_LEADERBOARD_ROOT"):
            return None
        root = _folder("OTHER_LEADERBOARD_ROOT", EVALUATOR, "a checkout of the Leaderboard's other version")
        return dataclasses.replace(self, leaderboard=root)

    @property
    def version(self) -> str:
        """Only 2.0 has a table of the penalties that are percentages."""
        source = (self.leaderboard / "leaderboard/utils/statistics_manager.py").read_text()
        return "2.0" if "PENALTY_PERC_DICT" in source else "2.1"

    def environment(self) -> dict[str, str]:
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, (self.agents, self.scenario_runner, self.leaderboard))),
            "SCENARIO_RUNNER_ROOT": str(self.scenario_runner),
            "CARLA_RL_PYTHON": sys.executable,
            "CARLA_RL_AGENT": str(Path(carla_rl.__file__).with_name("leaderboard_agent.py")),
        }

    def client_version(self) -> str:
        return self._output(["-c", _CLIENT_VERSION]).strip()

    def scores(self, records: Sequence[dict[str, Any]]) -> list[float]:
        """What this version's own code gives for the infractions of these records."""
        return json.loads(self._output([str(INSIDE / "rescore.py")], json.dumps(records)))

    def _output(self, arguments: list[str], given: str = "") -> str:
        done = subprocess.run(
            [self.python, *arguments], input=given, env=self.environment(), capture_output=True, text=True
        )
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise CarlaRLError(f"{self.python} failed: {cause}. Install `carla` and the evaluator's packages in it.")
        return done.stdout


def _folder(variable: str, member: str, meaning: str) -> Path:
    if not os.environ.get(variable):
        raise CarlaRLError(f"{variable} is not set. Set it to {meaning}.")
    folder = Path(os.environ[variable]).expanduser().resolve()
    if not (folder / member).exists():
        raise CarlaRLError(f"{variable} is {folder}, which has no {member}. Set it to {meaning}.")
    return folder
