"""Copies a Minari data set into our format, an episode at a time."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import minari
import numpy as np
from minari.storage import get_dataset_path

from carla_rl.dataset.minari_export import METADATA_KEY
from carla_rl.dataset.minari_header import header_of
from carla_rl.errors import CarlaRLError
from carla_rl.files import expand_path
from carla_rl.runs.datasets.chunks import CHUNK_BYTES, CUT, EpisodeInfo, Recording, encode_chunk, stored_dtypes
from carla_rl.runs.datasets.episodes import from_env
from carla_rl.runs.datasets.index import Header, Index, is_minari
from carla_rl.runs.datasets.writer import DatasetWriter, check_holds_nothing_else

CLIP_TOLERANCE = 1e-4  # by which an action may leave its bounds unremarked
MINARI_ERRORS = (OSError, ValueError, KeyError, IndexError, TypeError, AssertionError, gymnasium.error.Error)
"""What Minari and h5py raise for a damaged data set."""


def import_dataset(source: str, out: Path, trust_code: bool) -> list[str]:
    """`source` is a Minari id or folder. Returns any warnings."""
    folder = _find(source)
    check_holds_nothing_else(out)
    warnings: list[str] = []
    with _reading(folder):
        metadata = dict(json.loads((folder / "data" / "metadata.json").read_bytes()))
        if not (trust_code or {"observation_space", "action_space"} <= metadata.keys()):
            raise CarlaRLError(
                f"{folder} does not store its spaces, so Minari would import the environment that it names. To allow "
                "that, add --trust-code."
            )
        opened = minari.MinariDataset(folder / "data")
    header = header_of(opened, metadata, trust_code, warnings.append)
    converter = _Converter(header)

    with DatasetWriter(out, header) as writer:
        if writer.index.chunks:
            if writer.index.complete or writer.index.source != header.source:
                raise CarlaRLError(f"{out} holds a data set already. Choose another --out.")
            writer.update(**dict(Index(**dict(header))))  # an import that was stopped begins again
        for recordings in _chunks(converter, opened, folder):
            writer.add(encode_chunk(recordings), has_costs=header.has_costs or converter.has_costs)
        if not writer.index.chunks:
            raise CarlaRLError(f"the Minari data set {folder} has no steps. Choose another.")
        writer.update(complete=True)
    if converter.clipped:
        warnings.append(f"{converter.clipped:,} actions were outside the action space, and are clipped to it.")
    return warnings


def _find(source: str) -> Path:
    path = expand_path(source)
    for folder in (path, path.parent) if path.name == "data" else (path,):
        if is_minari(folder):
            return folder
    in_store = Path(get_dataset_path(source))
    if is_minari(in_store):
        return in_store
    if path.exists():
        raise CarlaRLError(f"{path} is not a Minari data set: it has no data/metadata.json. Give an id, or its folder.")
    raise CarlaRLError(
        f"there is no Minari data set {source}, here or in {get_dataset_path()}. For a published one, first run "
        f"`minari download {source}`."
    )


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise CarlaRLError(f"cannot read the Minari data set {folder}: {error}") from None
    except MINARI_ERRORS as error:
        raise CarlaRLError(
            f"cannot read the Minari data set {folder} ({type(error).__name__}: {error}). Download or copy it again."
        ) from None


def _chunks(converter: _Converter, opened: Any, folder: Path) -> Iterator[list[Recording]]:
    recordings: list[Recording] = []
    size = 0
    with _reading(folder):
        of_episodes = opened.storage.get_episode_metadata(range(opened.total_episodes))
        for episode, metadata in zip(opened.iterate_episodes(), of_episodes, strict=True):
            for recording in converter.convert(episode, metadata):
                recordings.append(recording)
                size += sum(column.nbytes for column in recording.rows.values())
            if size >= CHUNK_BYTES:
                yield recordings
                recordings = []
                size = 0
    if recordings:
        yield recordings


class _Converter:
    def __init__(self, header: Header) -> None:
        self.has_costs = False  # until an episode has had some
        self.clipped = 0  # actions
        self._header = header
        self._space_spec = header.space_spec

    def convert(self, episode: Any, metadata: Mapping[str, Any]) -> Iterator[Recording]:
        """One episode, or several if it goes on after a termination or a truncation."""
        steps = len(episode.rewards)
        if not steps:
            return
        rows = self._rows(episode, steps)
        is_end = (rows["terminated"] | rows["truncated"])[:, 0]
        bounds = sorted({0, *np.flatnonzero(is_end).tolist(), steps})
        successes = _info_by_step(episode, "is_success", steps)
        for first, last in itertools.pairwise(bounds):
            part = {name: column[first : last + 1].copy() for name, column in rows.items()}
            for name, column in part.items():
                if not name.startswith("obs."):
                    column[0] = 0
            if not is_end[last]:
                part["truncated"][-1] = True
                info = EpisodeInfo(CUT)
            else:
                ending = "terminated" if part["terminated"][-1] else "truncated"
                info = EpisodeInfo(ending, None if successes is None else bool(successes[last - 1]))
            if first == 0 and metadata.get("seed") is not None:
                info = info._replace(seed=int(metadata["seed"]))
            if METADATA_KEY in metadata and len(bounds) == 2:
                info = EpisodeInfo(**json.loads(metadata[METADATA_KEY]))
            yield Recording(part, info)

    def _rows(self, episode: Any, steps: int) -> dict[str, np.ndarray]:
        space_spec = self._space_spec
        dtypes = stored_dtypes(self._header)
        rows = {name: np.zeros((steps + 1, 1, *dtype.shape), dtype.base) for name, dtype in dtypes.items()}
        costs = _info_by_step(episode, "cost", steps)
        self.has_costs |= costs is not None
        with np.errstate(over="ignore"):  # an infinite value is refused when the chunk is made
            for name, packed in space_spec.pack(episode.observations).items():
                if len(packed) != steps + 1:
                    raise ValueError(f"episode {episode.id} has {len(packed)} observations for {steps} steps")
                rows[f"obs.{name}"][:, 0] = packed
            rows["reward"][1:, 0] = np.reshape(episode.rewards, steps)
            rows["cost"][1:, 0] = 0 if costs is None else costs
        rows["action"][1:, 0] = self._actions(episode.actions).reshape(steps, -1)
        if self._header.has_labels:
            rows["label"][1:, 0] = from_env(space_spec, episode.infos["label"][1:])
        rows["terminated"][1:, 0] = np.reshape(episode.terminations, steps)
        rows["truncated"][1:, 0] = np.reshape(episode.truncations, steps)
        rows["linked"][1:] = True
        return rows

    def _actions(self, actions: np.ndarray) -> np.ndarray:
        space_spec = self._space_spec
        flat = np.reshape(actions, (-1, space_spec.actions))
        is_low = flat < np.array(space_spec.low) - CLIP_TOLERANCE
        is_high = flat > np.array(space_spec.high) + CLIP_TOLERANCE
        outside = int(np.count_nonzero((is_low | is_high).any(1)))
        if outside and space_spec.discrete:
            raise ValueError("an action is outside the action space")
        self.clipped += outside
        return from_env(space_spec, flat)


def _info_by_step(episode: Any, key: str, steps: int) -> np.ndarray | None:
    """That entry of its `infos`, if it is one number a step. Most have one more at the start, of the reset."""
    values = np.asarray((episode.infos or {}).get(key, ()))
    if values.dtype.kind not in "biuf" or values.size not in (steps, steps + 1):
        return None
    return values.ravel()[-steps:]
