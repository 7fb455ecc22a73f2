"""Copies a data set into Minari's local store, an episode at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_dataset import parse_dataset_id
from minari.storage import get_dataset_path

from carla_rl.agents.spaces import SpaceSpec
from carla_rl.errors import CarlaRLError
from carla_rl.runs.datasets.chunks import EpisodeInfo
from carla_rl.runs.datasets.episodes import DatasetEpisode, nest
from carla_rl.runs.datasets.fit import stored_env_spec
from carla_rl.runs.datasets.index import FORMAT, Header
from carla_rl.runs.datasets.reader import Dataset
from carla_rl.runs.env_spec import TaskEnvSpec
from carla_rl.runs.trust_code import check_trust

METADATA_KEY = "carla_rl"
"""In the metadata of a Minari data set and of its episodes: what Minari has no place for, as JSON."""

ANY_TASK_ID = "CarlaRL/Straight-v0"  # a whole task as its keywords replaces its own
MAX_SEED = 2**63 - 1  # that HDF5 holds


class _Described(gymnasium.Env[Any, Any]):
    """Gives Minari an environment's spaces and spec. Given the spec alone, it would make the environment."""

    def __init__(self, observation_space: Any, action_space: Any, spec: Any = None) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.spec = spec


def export_dataset(dataset: Dataset, dataset_id: str, trust_code: bool) -> Path:
    """Returns the new folder. Nothing is left of it after an error."""
    try:
        parse_dataset_id(dataset_id)
    except (TypeError, ValueError):
        raise CarlaRLError(f"'{dataset_id}' is not a Minari id. Write NAME-vN, as in curve/expert-v0.") from None
    folder = Path(get_dataset_path(dataset_id))
    if folder.exists():
        raise CarlaRLError(f"Minari has {dataset_id} already. Choose another id, or run `minari delete {dataset_id}`.")
    if not dataset.steps:
        raise CarlaRLError(f"the data set {dataset.path} has no steps yet. Run its `collect` command again.")
    check_trust(dataset.index.environment, f"the data set {dataset.path}", trust_code)
    env = _describe_env(dataset)
    try:
        _write(dataset, dataset_id, env)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


def _write(dataset: Dataset, dataset_id: str, env: _Described) -> None:
    of_episodes = []

    def buffers() -> Iterator[EpisodeBuffer]:
        for episode in dataset:
            info = {name: getattr(episode, name) for name in EpisodeInfo._fields}
            of_episodes.append({METADATA_KEY: json.dumps(info)})
            yield _buffer(episode, dataset.index, env)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`.*` is set to None|env_spec is None")  # the author and the like
        created = minari.create_dataset_from_buffers(
            dataset_id,
            buffers(),
            env=env,
            algorithm_name=dataset.index.source.get("driver", {}).get("label"),
            description=f"Episodes of {dataset.env_name}, exported from carla_rl.",
            data_format="hdf5",
            jpeg_encoding=False,
        )
    created.storage.update_episode_metadata(of_episodes)
    if dataset.space_spec.agents == 1:  # several cars' episodes could not be put together again
        header = {"format": FORMAT, **dataset.index.model_dump(mode="json", include={*Header.model_fields, "towns"})}
        created.storage.update_metadata({METADATA_KEY: json.dumps(header)})


def _buffer(episode: DatasetEpisode, header: Header, env: _Described) -> EpisodeBuffer:
    """Minari's `infos` begin with that of the reset, so each has one more entry than there are steps."""
    infos = {}
    if header.has_costs:
        infos["cost"] = _after_reset(episode.costs)
    if header.has_labels:
        infos["label"] = _after_reset(episode.labels)
    if episode.success is not None:
        infos["is_success"] = np.append(np.zeros(len(episode), bool), episode.success)
    return EpisodeBuffer(
        seed=episode.seed if episode.seed is not None and episode.seed <= MAX_SEED else None,
        observations=_cast(episode.observations, env.observation_space),
        actions=_cast(episode.actions, env.action_space),
        rewards=episode.rewards,
        terminations=episode.terminations,
        truncations=episode.truncations,
        infos=infos,
    )


def _after_reset(values: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros_like(values[:1]), values])


def _cast(values: Any, space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _cast(values[key], subspace) for key, subspace in space.items()}
    return values.astype(space.dtype, copy=False)


def _describe_env(dataset: Dataset) -> _Described:
    env_spec = stored_env_spec(dataset)
    if env_spec is None:
        return _from_layout(dataset.space_spec)
    if not isinstance(env_spec, TaskEnvSpec):
        with contextlib.closing(env_spec.env.make()) as env:
            return _Described(env.observation_space, env_spec.env.spaces()[1], _storable(env.spec))
    task = env_spec.task
    spec = None
    if task.kind.num_agents == 1:
        named = gymnasium.registry.get(f"CarlaRL/{dataset.env_name}") or gymnasium.spec(ANY_TASK_ID)
        spec = dataclasses.replace(named, kwargs=task.as_dict())
    return _Described(task.observation_builder(task).space(), task.kind.action_set.space(), spec)


def _storable(spec: Any) -> Any:
    """Minari stores a spec as JSON. None if this one cannot be: the data set then has no `recover_environment`."""
    if callable(spec.entry_point):
        name = getattr(spec.entry_point, "__qualname__", "")
        if not name.isidentifier():
            return None
        spec = dataclasses.replace(spec, entry_point=f"{spec.entry_point.__module__}:{name}")
    try:
        spec.to_json()
    except (TypeError, ValueError):
        return None
    return spec


def _from_layout(space_spec: SpaceSpec) -> _Described:
    """For a data set that names no environment. The bounds of its vectors are not known."""
    boxes: dict[str, Any] = {}
    for field in space_spec.fields:
        if field.is_image:
            boxes[field.name] = spaces.Box(0, 255, field.shape, np.uint8)
        else:
            boxes[field.name] = spaces.Box(-np.inf, np.inf, field.shape, np.float32)
    if space_spec.discrete:
        return _Described(_as_space(nest(boxes)), spaces.Discrete(space_spec.choices, start=space_spec.start))
    low, high = np.array([space_spec.low, space_spec.high], np.float32).reshape(2, *space_spec.action_shape)
    return _Described(_as_space(nest(boxes)), spaces.Box(low, high))


def _as_space(tree: Any) -> Any:
    return spaces.Dict({key: _as_space(value) for key, value in tree.items()}) if isinstance(tree, dict) else tree
