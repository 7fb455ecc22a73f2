"""Reads a run's folder, which may be in use or somebody else's. It takes no lock and runs no stored code."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.record import read_evaluation
from carla_rl.former_names import with_current_names
from carla_rl.runs.code_copy import read_copy
from carla_rl.runs.folder import RunPaths
from carla_rl.settings import read_toml
from carla_rl.user_code import Reference

TEST_FOLDER = "test"
TEST_EPISODES = 100  # as `evaluate` drives by default, so that an outside baseline gets the same ones


class StoredRun(RunPaths):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.test = path / TEST_FOLDER

    def read_config(self) -> dict[str, Any]:
        return with_current_names(read_toml(self.config, "config file"), source=str(self.config))

    @property
    def is_finished(self) -> bool:
        return self.read_record().get("status") == "finished"

    def read_test(self) -> dict[str, Any] | None:
        """The evaluation in test/, unless it is missing, damaged, or of a policy that has since been replaced."""
        try:
            evaluation = read_evaluation(self.test)
        except CarlaRLError:
            return None
        if evaluation is None or "policy" not in evaluation:
            return None
        policy = next((path for path in (self.best, self.last) if path.is_file()), None)
        if policy is not None and hashlib.sha256(policy.read_bytes()).hexdigest() != evaluation["policy"]["digest"]:
            return None
        return evaluation

    def code_digests(self) -> dict[str, str]:
        """Of its copies of the user's "algo" and "encoder", where it has any."""
        copies = {role: read_copy(self.path, role) for role in ("algo", "encoder")}
        return {role: code_digest(copy) for role, copy in copies.items() if copy is not None}

    def test_arguments(self, episodes: int) -> list[str]:
        """Those of `evaluate` that store the run's test scores, less the choice of a simulator."""
        return [str(self.path.absolute()), f"--out={self.test.absolute()}", f"--episodes={episodes}"]


def code_digest(reference: Reference) -> str:
    """A hash of the name and the text, wherever the files lie. A pickle, which runs more than its text, differs."""
    stored = reference.as_stored()
    texts = sorted(stored.get("files", {}).values())
    return hashlib.sha256(json.dumps([reference, texts, "pickle" in stored]).encode()).hexdigest()
