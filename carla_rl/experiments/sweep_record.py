"""sweep.json: the variants and seeds of a sweep's folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import pydantic

from carla_rl.errors import CarlaRLError
from carla_rl.files import check_format, write_json

FORMAT = 1
RECORD = "sweep.json"


class StoredVariant(pydantic.BaseModel):
    changes: dict[str, str]  # the value of each --vary, as it was typed
    settings: dict[str, Any]  # by dotted key, before the defaults that depend on the machine
    name: str  # its runs' --name
    runs: dict[int, str]  # the folder of each seed

    @pydantic.field_validator("runs")
    @classmethod
    def _check_inside(cls, runs: dict[int, str]) -> dict[int, str]:
        if any("/" in folder or folder in ("", ".", "..") for folder in runs.values()):
            raise ValueError("a run's folder lies outside the sweep's")
        return runs


class SweepRecord(pydantic.BaseModel):
    varied: list[str] = []  # the settings that any --vary has named
    test_episodes: int
    variants: list[StoredVariant] = []

    def run_folders(self) -> list[str]:
        return [folder for variant in self.variants for folder in variant.runs.values()]

    @staticmethod
    def read(folder: Path) -> SweepRecord | None:
        path = folder / RECORD
        if not path.is_file():
            return None
        try:
            values = json.loads(path.read_bytes())
            check_format(values["format"], FORMAT, str(path))
            return SweepRecord.model_validate(values)
        except (ValueError, KeyError, TypeError):
            raise CarlaRLError(f"{path} is damaged. Restore it, or move the runs to another folder.") from None

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, {"format": FORMAT, **self.model_dump(mode="json")})
