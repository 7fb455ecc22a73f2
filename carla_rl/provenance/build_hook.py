"""Hatch runs this as it builds a wheel or a source distribution, to note the commit that it is built from."""

from __future__ import annotations

import json
import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CommitHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        root = Path(self.root)
        if version == "editable" or not (root / ".git").exists():
            return
        commits = runpy.run_path(str(root / "carla_rl/provenance/commits.py"))  # the package's imports are missing
        commit = commits["commit_of"](root)
        if commit is not None:
            file = Path(self._folder.name, "commit.json")
            file.write_text(json.dumps(commit))
            build_data["force_include"][str(file)] = f"carla_rl/{commits['BUILT_FROM']}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
