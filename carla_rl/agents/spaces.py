"""The shape of an observation, and its compact form in replay."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from carla_rl.errors import CarlaRLError
from carla_rl.jit import kernel

Packed = dict[str, np.ndarray]
"""A batch of observations by field: float32 (n, size) for numbers, uint8 (n, bytes) for an image."""

WHOLE = "observation"  # the name of the only field of an observation that is not a dictionary
ACHIEVED = "achieved_goal"
DESIRED = "desired_goal"
SMALLEST_IMAGE = 8  # bytes with a shorter side are taken as plain numbers


@dataclasses.dataclass(frozen=True)
class Field:
    name: str  # keys of nested dictionaries are joined by "/"
    shape: tuple[int, ...]  # as the environment gives it
    bits: tuple[int, ...] = ()
    """Empty for numbers. For an image, each channel's depth: 1, 2, 4 or 8. Packed, channels follow one another, each
    row by row, with the first pixel of a byte in its lowest bits."""
    channels_last: bool = False

    @staticmethod
    def of(name: str, space: spaces.Space[Any], bits: tuple[int, ...] | None) -> Field:
        if not isinstance(space, spaces.Box):
            where = "" if name == WHOLE else f" (under '{name}')"
            raise CarlaRLError(
                f"the observation space {type(space).__name__}{where} is not supported. Use a Box or a Dict of them; "
                "gymnasium.wrappers.FlattenObservation turns most spaces into a Box."
            )
        shape = space.shape
        if space.dtype != np.uint8 or len(shape) not in (2, 3) or sorted(shape)[-2] < SMALLEST_IMAGE:
            return Field(name, shape)
        last = bits is None and len(shape) == 3 and (shape[2] < shape[0] or shape[0] == shape[1] != shape[2])
        return Field(name, shape, bits or (8,) * (1 if len(shape) == 2 else shape[2 if last else 0]), last)

    @property
    def planes(self) -> tuple[int, ...]:
        """An image's channels, height and width."""
        return (len(self.bits), *(self.shape[:2] if self.channels_last else self.shape[-2:]))

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """Where each channel of a packed image begins, and where the last one ends."""
        return np.cumsum([0, *self.bits]) * math.prod(self.planes[1:]) // 8

    @property
    def packed_size(self) -> int:
        return int(self.offsets[-1]) if self.bits else math.prod(self.shape)

    @property
    def packed_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if self.bits else np.float32)

    def pack(self, batch: Any) -> np.ndarray:
        values = np.moveaxis(batch, 3, 1) if self.channels_last else batch
        values = np.ascontiguousarray(values, self.packed_dtype)
        if set(self.bits) <= {8}:
            return values.reshape(len(values), self.packed_size)
        channels = values.reshape(len(values), len(self.bits), math.prod(self.planes[1:]))
        return _pack(channels.view(np.uint64), np.array(self.bits), self.offsets)


@dataclasses.dataclass(frozen=True)
class SpaceSpec:
    fields: tuple[Field, ...]
    action_shape: tuple[int, ...]
    low: tuple[float, ...]  # what -1 stands for in each action
    high: tuple[float, ...]  # and 1
    agents: int = 1
    """How many adjacent worlds of a batch are agents of one world. With several, an observation's last numbers say
    which it is: one of them is 1, or none for an agent that does not act."""

    @staticmethod
    def of(
        observations: spaces.Space[Any], actions: spaces.Space[Any], bits: Mapping[str, tuple[int, ...]]
    ) -> SpaceSpec:
        """`bits` gives the depths of images that use less than a byte."""
        if not isinstance(actions, spaces.Box) or not np.issubdtype(actions.dtype, np.floating):
            kind = f"Box of {actions.dtype}" if isinstance(actions, spaces.Box) else type(actions).__name__
            raise CarlaRLError(f"the action space {kind} is not supported. These methods need a Box of floats.")
        fields = tuple(Field.of(name, space, bits.get(name)) for name, space in _flatten(observations).items())
        if not fields:
            raise CarlaRLError("the observation space is an empty Dict, so there is nothing to learn from.")
        # Actions are 32-bit floats, so bounds that are not are rounded inwards.
        low, high = (bound.astype(np.float32).ravel() for bound in (actions.low, actions.high))
        low = np.where(low < actions.low.ravel(), np.nextafter(low, high), low)
        high = np.where(high > actions.high.ravel(), np.nextafter(high, low), high)
        return SpaceSpec(fields, actions.shape, tuple(low.tolist()), tuple(high.tolist()))

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> SpaceSpec:
        fields = [Field(f["name"], tuple(f["shape"]), tuple(f["bits"]), f["channels_last"]) for f in stored["fields"]]
        return SpaceSpec(
            tuple(fields),
            tuple(stored["action_shape"]),
            tuple(stored["low"]),
            tuple(stored["high"]),
            stored["agents"],
        )

    def __str__(self) -> str:
        return _describe({field.name: field.shape for field in self.fields})

    @property
    def actions(self) -> int:
        return len(self.low)

    @property
    def has_goals(self) -> bool:
        numbers = {field.name: field.shape for field in self.fields if not field.bits}
        return len(numbers.get(ACHIEVED, ())) == 1 and numbers[ACHIEVED] == numbers.get(DESIRED)

    def inactive_mask(self, worlds: int, info: Mapping[str, Any]) -> np.ndarray:
        """Which rows of a vector environment have no agent. Until its world is reset, such a row stays truncated."""
        return info["resting"].copy() if self.agents > 1 else np.zeros(worlds, bool)

    def place_of(self, name: str) -> int:
        """Where a field begins among the numbers."""
        numbers = [field for field in self.fields if not field.bits]
        return sum(field.packed_size for field in itertools.takewhile(lambda field: field.name != name, numbers))

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """A batch of flat actions from -1 to 1, in the environment's own bounds and shape."""
        low = np.array(self.low)
        high = np.array(self.high)
        scaled = np.minimum(np.maximum((high + low) / 2 + (high - low) / 2 * actions, low), high)
        return scaled.astype(np.float32).reshape(-1, *self.action_shape)

    def stacked(self, count: int) -> SpaceSpec:
        """The layout of `count` packed observations that are joined field by field."""
        fields = [
            Field(f.name, (count * len(f.bits), *f.planes[1:]) if f.bits else (count * f.packed_size,), f.bits * count)
            for f in self.fields
        ]
        return dataclasses.replace(self, fields=tuple(fields))

    def batch(self, observation: Any) -> tuple[dict[str, np.ndarray], bool]:
        """Checks one observation or a batch. Returns it as a batch by field, and whether it was a single one."""
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise CarlaRLError("got (observation, info), which is what `reset` returns. Pass the observation alone.")
        arrays = {name: np.asarray(value) for name, value in _flatten(observation).items()}
        if arrays.keys() == {field.name for field in self.fields}:
            first = self.fields[0]
            single = arrays[first.name].shape == first.shape
            lead = () if single else arrays[first.name].shape[:1]
            if all(arrays[field.name].shape == lead + field.shape for field in self.fields):
                return {name: array[None] if single else array for name, array in arrays.items()}, single
        raise CarlaRLError(
            f"the policy takes {self}, but was given {_describe({name: a.shape for name, a in arrays.items()})}. "
            "Make the environment with the settings that the policy was trained with, such as `obs` and `view`."
        )

    def pack(self, batch: Any) -> Packed:
        given = _flatten(batch)
        return {field.name: field.pack(given[field.name]) for field in self.fields}


def _flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(tree, Mapping):
        return {prefix[:-1] or WHOLE: tree}
    return {name: leaf for key in tree for name, leaf in _flatten(tree[key], f"{prefix}{key}/").items()}


def _describe(shapes: Mapping[str, tuple[int, ...]]) -> str:
    return " and ".join(f"{'an array' if name == WHOLE else name} of shape {shape}" for name, shape in shapes.items())


@kernel
def _pack(words: np.ndarray, bits: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """`words` is (images, channels, pixels / 8): eight pixels each, the first in the lowest byte."""
    packed = np.empty((len(words), offsets[-1]), np.uint8)
    for image in range(len(words)):
        for channel in range(len(bits)):
            source = words[image, channel]
            target = packed[image, offsets[channel] : offsets[channel + 1]]
            depth = bits[channel]
            if depth == 1:  # one multiplication gathers the top bit of every byte
                for i in range(len(source)):
                    tops = (source[i] >> np.uint64(7)) & np.uint64(0x0101010101010101)
                    target[i] = (tops * np.uint64(0x0102040810204080)) >> np.uint64(56)
                continue
            mask = np.uint64((1 << depth) - 1)
            for i in range(len(source)):
                gathered = np.uint64(0)
                for pixel in range(8 if source[i] else 0):
                    gathered |= ((source[i] >> np.uint64(8 * pixel + 8 - depth)) & mask) << np.uint64(pixel * depth)
                for byte in range(depth):
                    target[i * depth + byte] = (gathered >> np.uint64(8 * byte)) & np.uint64(255)
    return packed
