"""Keeps each drive as it finishes, so that an evaluation can go on where it stopped."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from carla_rl.errors import CarlaRLError
from carla_rl.files import check_format, lock, remove_partials, write_bytes, write_json

FORMAT = 1
FOLDER = "drives"  # in --out
ABOUT = "about.json"


class Journal:
    """A drive is finished once its `N.json` is there. `N.zip` has its steps, until all drives are in one archive."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.finished: dict[int, dict[str, Any]] = {}  # by number

    @contextlib.contextmanager
    def opened(self, identity: Mapping[str, Any]) -> Iterator[Journal]:
        """`identity` has all that decides the results, each under the words for it in a message."""
        held = lock(self.folder / "lock")
        if held is None:
            raise CarlaRLError(f"another evaluation is writing to {self.folder.parent}. Give another --out.")
        with held:
            remove_partials(self.folder / "*")
            files = [path for path in self.folder.glob("*.json") if path.stem.isdecimal()]
            if files:
                self._check(json.loads(json.dumps(identity)))
            else:
                write_json(self.folder / ABOUT, {"format": FORMAT, "identity": identity})
            for path in files:
                with contextlib.suppress(ValueError):  # a damaged one is driven again
                    self.finished[int(path.stem)] = json.loads(path.read_bytes())
            yield self

    def _check(self, identity: Mapping[str, Any]) -> None:
        advice = f"Give another --out, or delete {self.folder} to start again."
        try:
            about = json.loads((self.folder / ABOUT).read_bytes())
            check_format(about["format"], FORMAT, str(self.folder / ABOUT))
            earlier = dict(about["identity"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise CarlaRLError(f"{self.folder / ABOUT} is missing or damaged. {advice}") from None
        different = [name for name in {**identity, **earlier} if identity.get(name) != earlier.get(name)]
        if different:
            raise CarlaRLError(
                f"{self.folder.parent} holds an evaluation that differs from this one in {', '.join(different)}. "
                f"{advice}"
            )

    def add(self, number: int, drive: dict[str, Any], steps: bytes | None) -> None:
        if steps is not None:
            write_bytes(self.steps_file(number), steps)
        write_bytes(self.folder / f"{number}.json", json.dumps(drive).encode())
        self.finished[number] = drive

    def steps_file(self, number: int) -> Path:
        return self.folder / f"{number}.zip"

    def has_all_steps(self) -> bool:
        return all(self.steps_file(number).exists() for number in self.finished)

    def remove_steps(self) -> None:
        for number in self.finished:
            self.steps_file(number).unlink(missing_ok=True)
