"""Checks a run's data sets, and unpacks them into a shard of the replay buffer. None is ever cut to fit."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from typing import Any

from carla_rl.agents.cost_limit import cost_limit_of
from carla_rl.agents.replay.buffer import Shard, shard_bytes
from carla_rl.agents.shared_memory import MemFd, SharedMemory
from carla_rl.agents.spaces import SpaceSpec
from carla_rl.errors import CarlaRLError
from carla_rl.files import home
from carla_rl.runs.datasets.fit import check_fits
from carla_rl.runs.datasets.reader import Dataset
from carla_rl.runs.env_spec import EnvSpec
from carla_rl.training.config.schema import Config
from carla_rl.training.runtime import resources

MAX_MEMORY_FRACTION = 0.5  # for the data sets and the replay buffer together; beyond it, the data go on the disk


def open_datasets(config: Config, env_spec: EnvSpec, warn: Callable[[str], None]) -> tuple[Dataset, ...]:
    """Reads only their indexes. Raises unless the run can learn from all of them."""
    datasets = tuple(Dataset(path) for path in config.dataset)
    for dataset in datasets:
        for warning in check_fits(dataset, env_spec, uses_rewards=config.algorithm.USES_REWARDS):
            warn(f"WARNING: {warning}")
        if cost_limit_of(config.agent) is not None and not dataset.index.has_costs:
            raise CarlaRLError(
                f"the data set {dataset.path} has no costs, which agent.cost_limit needs. Leave out one of the two."
            )
    return datasets


def unpacked_bytes(datasets: Sequence[Dataset], space_spec: SpaceSpec) -> int:
    return shard_bytes(space_spec, _shard_rows(datasets), space_spec.agents) if datasets else 0


def bytes_in_memory(size: int, replay_bytes: int) -> int:
    """How much memory data sets of this unpacked `size` take beside the replay buffer: all of that, or nothing."""
    return size if size + replay_bytes <= MAX_MEMORY_FRACTION * resources.memory() else 0


def load_datasets(
    datasets: Sequence[Dataset], space_spec: SpaceSpec, use_labels: bool, replay_bytes: int, say: Callable[[str], None]
) -> Shard:
    """With `use_labels`, the actions are the driver's own, and not those that were taken after noise was added."""
    size = unpacked_bytes(datasets, space_spec)
    if bytes_in_memory(size, replay_bytes):
        block = SharedMemory(size)
    else:
        block = _block_on_disk(size)
        say(
            f"WARNING: the data sets unpack to {size / 1e9:.1f} GB, too much for the memory. All of their steps are "
            f"read from a temporary file in {home()} instead, which is slower."
        )
    shard = Shard(space_spec, _shard_rows(datasets), space_spec.agents, block)
    for dataset in datasets:
        say(f"Reading {dataset.steps:,} steps of {dataset.env_name} from {dataset.path}")
        for rows in dataset.chunks():
            shard.fill(rows | {"action": rows["label"]} if use_labels else rows)
    return shard


def describe_datasets(datasets: Sequence[Dataset]) -> list[dict[str, Any]]:
    """For run.json."""
    return [{"path": str(dataset.path), "steps": dataset.steps, "digest": dataset.digest} for dataset in datasets]


def _shard_rows(datasets: Sequence[Dataset]) -> int:
    """A shard keeps one row free, for the one that is being written."""
    return sum(dataset.rows for dataset in datasets) + 1


def _block_on_disk(size: int) -> SharedMemory:
    folder = home()
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if size > free:
        raise CarlaRLError(
            f"the data sets unpack to {size / 1e9:,.1f} GB. That fits neither in {resources.memory() / 1e9:.1f} GB of "
            f"memory nor in the {free / 1e9:,.1f} GB free in {folder}. Set CARLA_RL_HOME to a larger disk, or give "
            "fewer data sets."
        )
    file = MemFd(folder)
    os.ftruncate(file.descriptor, size)
    if hasattr(os, "posix_fallocate"):  # or a disk that fills up meanwhile would kill the process
        os.posix_fallocate(file.descriptor, 0, size)
    return SharedMemory(size, file)
