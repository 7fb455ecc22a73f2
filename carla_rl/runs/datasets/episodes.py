"""Episodes as the environment gave them, and their conversion from and to the stored form."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from carla_rl.agents.spaces import SOLE_FIELD, Field, SpaceSpec
from carla_rl.runs.datasets.chunks import Recording


@dataclasses.dataclass(frozen=True)
class DatasetEpisode:
    """One agent's episode of `len(episode)` steps. Arrays have time first, and the environment's own units."""

    observations: Any  # an array or a dict of them, with one more than the steps: the last is the final observation
    actions: np.ndarray  # those that were taken
    labels: np.ndarray  # the driver's own, before any noise
    rewards: np.ndarray
    costs: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    ending: str
    success: bool | None
    seed: int | None
    town: str | None
    route: int | None

    def __len__(self) -> int:
        return len(self.rewards)


def unpack_episodes(recording: Recording, space_spec: SpaceSpec) -> Iterator[DatasetEpisode]:
    """One for each agent that took part."""
    for agent, steps in enumerate(recording.rows["linked"].sum(0).tolist()):
        if not steps:
            continue
        cells = {name: column[: steps + 1, agent] for name, column in recording.rows.items()}
        arrays = {field.name: unpack(field, cells[f"obs.{field.name}"]) for field in space_spec.fields}
        yield DatasetEpisode(
            observations=nest(arrays),
            actions=space_spec.to_env(cells["action"][1:]),
            labels=space_spec.to_env(cells.get("label", cells["action"])[1:]),
            rewards=cells["reward"][1:].copy(),
            costs=cells["cost"][1:].copy(),
            terminations=cells["terminated"][1:].copy(),
            truncations=cells["truncated"][1:].copy(),
            **recording.info._asdict(),
        )


def unpack(field: Field, packed: np.ndarray) -> np.ndarray:
    """(n, packed_size) to (n, *shape). The levels of a channel of fewer than 8 bits are spread from 0 to 255."""
    count = len(packed)
    if not field.is_image:
        return field.unpack_vector(packed).reshape(count, *field.shape).copy()
    channels = []
    for depth, start, end in zip(field.bits, field.offsets[:-1], field.offsets[1:], strict=True):
        top = (1 << depth) - 1
        shifts = np.arange(0, 8, depth, dtype=np.uint8)
        levels = (packed[:, start:end, None] >> shifts) & np.uint8(top)
        channels.append(levels.reshape(count, -1) * np.uint8(255 // top))
    images = np.stack(channels, 1).reshape(count, *field.chw_shape)
    if field.channels_last:
        images = np.moveaxis(images, 1, 3)
    return np.ascontiguousarray(images).reshape(count, *field.shape)


def nest(leaves: dict[str, Any]) -> Any:
    """Values by field name, in the dictionaries that the environment has them in."""
    if leaves.keys() == {SOLE_FIELD}:
        return leaves[SOLE_FIELD]
    tree: dict[str, Any] = {}
    for name, value in leaves.items():
        *parents, key = name.split("/")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[key] = value
    return tree


def from_env(space_spec: SpaceSpec, actions: Any) -> np.ndarray:
    """The inverse of `SpaceSpec.to_env`: float32 (n, actions), clipped from -1 to 1, or else indices."""
    flat = np.asarray(actions, float).reshape(-1, space_spec.actions)
    if space_spec.discrete:
        return (flat - space_spec.start).astype(np.float32)
    low = np.array(space_spec.low)
    high = np.array(space_spec.high)
    half_range = np.where(high > low, (high - low) / 2, 1)
    return np.clip((flat - (high + low) / 2) / half_range, -1, 1).astype(np.float32)
