"""dataset.json: what made a data set, and the list of its chunks. A chunk counts only once it is listed here."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import pydantic

from carla_rl.agents.replay.buffer import transition_bytes
from carla_rl.agents.spaces import SpaceSpec
from carla_rl.errors import CarlaRLError
from carla_rl.files import check_format, write_json

FORMAT = 1
KIND = "carla_rl data set"
INDEX_NAME = "dataset.json"
CHUNKS_NAME = "chunks"


class _Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True)


class ChunkEntry(_Record):
    """A chunk's file, and totals from which a summary is made without reading it."""

    size: pydantic.PositiveInt  # bytes
    sha256: str
    rows: pydantic.PositiveInt
    steps: pydantic.PositiveInt
    episodes: pydantic.PositiveInt
    endings: dict[str, pydantic.PositiveInt]  # how many episodes had each
    judged: pydantic.NonNegativeInt  # the episodes that are known to have succeeded or failed
    successes: pydantic.NonNegativeInt
    return_sum: float  # of the episodes that were not cut
    cost_sum: float  # of the same


class Header(_Record):
    """What is known of a data set before its first step."""

    layout: dict[str, Any]  # a SpaceSpec's `as_dict`
    environment: dict[str, dict[str, Any]]  # an EnvSpec's `notes`; empty if an imported one names none
    source: dict[str, Any] = {}  # the driver, noise, seeds and simulator, or where it was imported from
    provenance: dict[str, Any] = {}  # `commit` and `versions`
    has_labels: bool = False  # whether the driver's own actions are stored beside those that were taken
    has_costs: bool = True  # whether the environment reported any

    @pydantic.field_validator("layout")
    @classmethod
    def _check_layout(cls, layout: dict[str, Any]) -> dict[str, Any]:
        try:
            transition_bytes(SpaceSpec.from_dict(layout))
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"is not that of an environment's spaces ({error})") from None
        return layout

    @property
    def space_spec(self) -> SpaceSpec:
        return SpaceSpec.from_dict(self.layout)


class Index(Header):
    complete: bool = False  # whether it has all the steps that were asked for
    towns: dict[str, str] = {}  # the digest of each, by name
    chunks: tuple[ChunkEntry, ...] = ()

    @property
    def steps(self) -> int:
        return sum(chunk.steps for chunk in self.chunks)


def chunk_path(folder: Path, number: int) -> Path:
    return folder / CHUNKS_NAME / f"{number:06d}.npz"


def write_index(folder: Path, index: Index) -> None:
    write_json(folder / INDEX_NAME, {"kind": KIND, "format": FORMAT, **index.model_dump(mode="json")})


def read_index(folder: Path) -> Index:
    path = folder / INDEX_NAME
    if not path.is_file():
        raise CarlaRLError(_why_no_dataset(folder))
    try:
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise CarlaRLError(f"cannot read {path}: {error.strerror}. Fix that, or choose another data set.") from None
    except (ValueError, RecursionError):
        raise damaged(path, "it is not JSON") from None
    if not isinstance(stored, dict) or stored.get("kind") != KIND:
        raise CarlaRLError(f"{path} was not written by carla_rl. Give a folder that `carla-rl collect` made.")
    check_format(stored.get("format"), FORMAT, f"the data set {folder}")
    try:
        return Index.model_validate(stored)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise damaged(path, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


def damaged(path: Path, reason: str) -> CarlaRLError:
    return CarlaRLError(f"{path} is damaged: {reason}. Copy the data set again, or collect it anew.")


def is_minari(folder: Path) -> bool:
    return (folder / "data" / "metadata.json").is_file()


def _why_no_dataset(folder: Path) -> str:
    if not folder.exists():
        return f"there is no data set {folder}. Check the path, or make one with `carla-rl collect`."
    if is_minari(folder):
        return f"{folder} is a Minari data set. Convert it with `carla-rl dataset import {folder} --out DIR`."
    if not folder.is_dir():
        return f"{folder} is a file, and a data set is a folder. Give the folder that `carla-rl collect` made."
    inner = sorted(folder.glob(f"*/{INDEX_NAME}"))
    fix = f"Did you mean {inner[0].parent}?" if inner else "Give a folder that `carla-rl collect` made."
    return f"{folder} is not a data set: it has no {INDEX_NAME}. {fix}"
