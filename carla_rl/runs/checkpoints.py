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
from carla_rl.runs.replay_archive import READ_ERRORS, ReplayBufferStore

FORMAT = 1
_STATE = "state.json"
_NAME_PATTERN = "checkpoint-" + "[0-9]" * 6 + ".zip"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The contents of one checkpoint file."""

    state: dict[str, Any]  # stored as JSON
    parts: dict[str, bytes]  # safetensors files by name


class Checkpoints:
    """A run's checkpoints/ folder, which holds the newest `keep` checkpoints and their replay buffer."""

    def __init__(self, folder: Path, keep: int, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._keep = keep
        self._warn = warn
        self._archive = ReplayBufferStore(folder / "replay")

    def _paths(self) -> list[Path]:
        """Newest first."""
        return sorted(self._folder.glob(_NAME_PATTERN), reverse=True)

    def save(self, checkpoint: Checkpoint, replay: ReplayBuffer, with_rows: bool) -> None:
        """Safe while actors write to `replay`. Nothing older is removed until the new checkpoint is complete.

        Without `with_rows`, the replay buffer's counters are saved but not its transitions.
        """
        numbers = [int(path.stem.removeprefix("checkpoint-")) for path in self._paths()]
        number = max(numbers, default=0) + 1
        replay_index = self._archive.save(replay, number, with_rows)
        state = {"format": FORMAT, **checkpoint.state, "replay": replay_index}
        with atomic(self._folder / f"checkpoint-{number:06d}.zip") as partial, zipfile.ZipFile(partial, "w") as file:
            file.writestr(_STATE, json.dumps(state))
            for name, data in checkpoint.parts.items():
                file.writestr(name, data)
        self._prune()

    def newest(self) -> Checkpoint | None:
        """The newest one that is intact, or None if there never was one."""
        paths = self._paths()
        for path in paths:
            try:
                return _read(path)
            except READ_ERRORS:
                self._warn(f"{path} is damaged; trying the checkpoint before it.")
        if paths:
            raise CarlaRLError(
                f"every checkpoint in {self._folder} is damaged. Restore one from a backup, or start a new run; "
                "the files in policies/ may still be evaluated."
            )
        return None

    def fill(self, replay: ReplayBuffer, checkpoint: Checkpoint) -> bool:
        """Loads the checkpoint's transitions into an empty buffer. Returns whether it is exactly as it was."""
        return self._archive.load(replay, checkpoint.state["replay"], self._warn)

    def _prune(self) -> None:
        kept: list[Checkpoint] = []
        for path in self._paths():
            if len(kept) >= self._keep:
                path.unlink()
                continue
            with contextlib.suppress(*READ_ERRORS):  # a damaged one does not count as kept
                kept.append(_read(path))
        self._archive.prune([checkpoint.state["replay"] for checkpoint in kept])


def _read(path: Path) -> Checkpoint:
    with zipfile.ZipFile(path) as file:
        state = json.loads(file.read(_STATE))
        check_format(state["format"], FORMAT, f"the checkpoint {path}")
        parts = {name: file.read(name) for name in file.namelist() if name != _STATE}
    return Checkpoint(state, parts)
