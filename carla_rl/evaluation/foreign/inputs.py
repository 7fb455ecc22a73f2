"""Matches a policy's inputs with an environment's observations, which training may have transposed or stacked."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces

from carla_rl.agents.spaces import SOLE_FIELD

Shape = tuple[int | None, ...]  # None is any length
Shapes = dict[str, Shape]
Arrays = dict[str, np.ndarray]


class Fit(NamedTuple):
    """What is done to an observation, in this order."""

    transposed: frozenset[str] = frozenset()  # images whose channels are moved to the front
    frames: int = 1
    stacking: Literal["VecFrameStack", "FrameStackObservation"] = "VecFrameStack"


def leaves(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Of an observation or a space, by key. The keys of nested dictionaries are joined by "/"."""
    if not isinstance(tree, (Mapping, spaces.Dict)):
        return {prefix.removesuffix("/") or SOLE_FIELD: tree}
    return {name: leaf for key, value in tree.items() for name, leaf in leaves(value, f"{prefix}{key}/").items()}


def arrays_of(observation: Any) -> Arrays:
    return {name: np.asarray(value) for name, value in leaves(observation).items()}


def as_observation(arrays: Arrays, space: spaces.Space[Any]) -> Any:
    """The inverse of `arrays_of`, for a space that is not nested."""
    return arrays if isinstance(space, spaces.Dict) else arrays[SOLE_FIELD]


def shapes_of(space: spaces.Space[Any]) -> dict[str, Any]:
    """A space such as a Tuple has None."""
    return {name: leaf.shape for name, leaf in leaves(space).items()}


def describe(shapes: Mapping[str, Any]) -> str:
    if list(shapes) == [SOLE_FIELD]:
        return f"an array of shape {shapes[SOLE_FIELD]}"
    return " and ".join(f"'{name}' of shape {shape}" for name, shape in shapes.items())


def is_image(space: spaces.Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8


def fit(wanted: Mapping[str, Shape], space: spaces.Space[Any]) -> Fit | None:
    """The simplest way to give these shapes, if there is one."""
    given = leaves(space)
    if given.keys() != wanted.keys() or any(leaf.shape is None for leaf in given.values()):
        return None
    channels_last = frozenset(name for name, leaf in given.items() if is_image(leaf) and np.argmin(leaf.shape) == 2)
    name = next(iter(given))
    frames = int(np.prod([length or 1 for length in wanted[name]]) // np.prod(given[name].shape))
    candidates = [Fit(), Fit(channels_last)]
    if frames > 1 and all(isinstance(leaf, spaces.Box) and leaf.shape for leaf in given.values()):
        candidates += [
            Fit(channels_last, frames),
            Fit(frames=frames),
            Fit(frames=frames, stacking="FrameStackObservation"),
        ]
    for candidate in candidates:
        samples = {name: np.zeros((1, *leaf.shape), leaf.dtype) for name, leaf in given.items()}
        made = Preprocessor(candidate)(samples, np.ones(1, bool))
        if all(matches(wanted[name], made[name].shape[1:]) for name in given):
            return candidate
    return None


def matches(wanted: Shape, shape: tuple[int, ...]) -> bool:
    return len(wanted) == len(shape) and all(own in (None, other) for own, other in zip(wanted, shape, strict=True))


def stacking_warning(label: str, fit: Fit) -> str:
    return (
        f"{label} takes {fit.frames} times the environment's observation, so it is given the last {fit.frames}, as "
        f"{fit.stacking} stacks them. If it was trained otherwise, these scores are wrong: give a function instead."
    )


class Preprocessor:
    """Carries out a Fit on batches, with the oldest frame first.

    VecFrameStack joins frames along an image's channels or else the last axis, and has zeros before an episode's
    start. FrameStackObservation gives them an axis of their own, and repeats the first one.
    """

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._frames: Arrays = {}  # (rows, frames, ...)

    def __call__(self, batch: Arrays, episode_start: np.ndarray) -> Arrays:
        moved = {name: np.moveaxis(batch[name], 3, 1) for name in self._fit.transposed}
        batch = batch | moved
        if self._fit.frames == 1:
            return batch
        return {name: self._stack(name, latest, episode_start) for name, latest in batch.items()}

    def _stack(self, name: str, latest: np.ndarray, episode_start: np.ndarray) -> np.ndarray:
        has_own_axis = self._fit.stacking == "FrameStackObservation"
        if name not in self._frames:
            self._frames[name] = np.repeat(latest[:, None], self._fit.frames, axis=1)
        frames = np.roll(self._frames[name], -1, axis=1)
        frames[episode_start] = latest[episode_start, None] if has_own_axis else 0
        frames[:, -1] = latest
        self._frames[name] = frames
        if has_own_axis:
            return frames
        has_channels_first = latest.ndim == 4 and latest.dtype == np.uint8 and np.argmin(latest.shape[1:]) == 0
        return np.concatenate(list(frames.swapaxes(0, 1)), axis=1 if has_channels_first else -1)
