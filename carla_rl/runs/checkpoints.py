"""Checkpoints: zip files, whose checksums reveal damage, written atomically and pruned."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from carla_rl.agents.replay.buffer import ReplayBuffer
from carla_rl.errors import CarlaRLError
from carla_rl.files import atomic, check_format
from carla_rl.runs.replay_archive import DAMAGE, ReplayArchive

FORMAT = 1
_STATE = "state.json"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    state: dict[str, Any]
    parts: dict[str, bytes]  # safetensors files by name


class Checkpoints:
    def __init__(self, folder: Path, keep: int, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._keep = keep
        self._warn = warn
        self._archive = ReplayArchive(folder / "replay")

    def _paths(self) -> list[Path]:
        """Newest first."""
        return sorted(self._folder.glob(f"checkpoint-{'[0-9]' * 6}.zip"), reverse=True)

    def save(self, checkpoint: Checkpoint, replay: ReplayBuffer, with_rows: bool) -> None:
        """Safe while actors write to `replay`. Nothing older is removed until the new checkpoint is whole."""
        number = max((int(path.stem[-6:]) for path in self._paths()), default=0) + 1
        state = {"format": FORMAT, **checkpoint.state, "replay": self._archive.save(replay, number, with_rows)}
        with atomic(self._folder / f"checkpoint-{number:06d}.zip") as partial, zipfile.ZipFile(partial, "w") as file:
            file.writestr(_STATE, json.dumps(state))
            for name, data in checkpoint.parts.items():
                file.writestr(name, data)
        self._prune()

    def newest(self) -> Checkpoint | None:
        """The newest one that is whole, or None if there never was one."""
        paths = self._paths()
        for path in paths:
            try:
                return _read(path)
            except DAMAGE:
                self._warn(f"{path} is damaged; trying the checkpoint before it.")
        if paths:
            raise CarlaRLError(
                f"every checkpoint in {self._folder} is damaged. Restore one from a backup, or start a new run; "
                "the files in policies/ may still be evaluated."
            )
        return None

    def fill(self, replay: ReplayBuffer, checkpoint: Checkpoint) -> bool:
        """Loads the checkpoint's transitions into an empty replay. Returns whether it is exactly as it was."""
        return self._archive.load(replay, checkpoint.state["replay"], self._warn)

    def _prune(self) -> None:
        kept: list[Checkpoint] = []
        for path in self._paths():
            if len(kept) >= self._keep:
                path.unlink()
                continue
            with contextlib.suppress(*DAMAGE):  # a damaged one does not count as kept
                kept.append(_read(path))
        self._archive.prune([checkpoint.state["replay"] for checkpoint in kept])


def _read(path: Path) -> Checkpoint:
    with zipfile.ZipFile(path) as file:
        state = json.loads(file.read(_STATE))
        check_format(state["format"], FORMAT, f"the checkpoint {path}")
        return Checkpoint(state, {name: file.read(name) for name in file.namelist() if name != _STATE})
