"""Observation and action spaces, and the packed form in which the replay buffer stores observations."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from carla_rl.errors import CarlaRLError
from carla_rl.jit import kernel

Packed = dict[str, np.ndarray]
"""A batch of observations by field: float32 (n, size) for a vector, int16 for a set, and uint8 for an image."""

SOLE_FIELD = "observation"  # the name of the only field of an observation that is not a dictionary
ACHIEVED = "achieved_goal"
DESIRED = "desired_goal"
MIN_IMAGE_SIDE = 8  # a uint8 array with a shorter side is treated as a vector
SET_STEPS = 2048  # a set and its mask are packed as whole numbers of 1 / SET_STEPS, so they must lie within ±16
MAX_SET_STEPS = 2**15 - 1

# For packing 1-bit channels eight pixels at a time.
_LOW_BIT_OF_EACH_BYTE = 0x0101010101010101
_GATHER_INTO_TOP_BYTE = 0x0102040810204080


@dataclasses.dataclass(frozen=True)
class Field:
    """One array of an observation: an image or a vector. Policy files store these attributes by name."""

    name: str  # keys of nested dictionaries are joined by "/"
    shape: tuple[int, ...]  # as the environment gives it
    bits: tuple[int, ...] = ()
    """Empty for a vector. For an image, each channel's bit depth: 1, 2, 4 or 8. Packed, channels follow one another,
    each row by row, with the first pixel of a byte in its lowest bits."""
    channels_last: bool = False
    role: str = ""
    """For a vector: "set" if it is the (rows, columns) of a padded set, and "mask" if it is 0 for their padding."""

    @staticmethod
    def of(name: str, space: spaces.Space[Any], bits: tuple[int, ...] | None, role: str = "") -> Field:
        """The field for a Box. An image whose `bits` are given has its channels first."""
        if not isinstance(space, spaces.Box):
            where = "" if name == SOLE_FIELD else f" (under '{name}')"
            raise CarlaRLError(
                f"the observation space {type(space).__name__}{where} is not supported. Use a Box or a Dict of them; "
                "gymnasium.wrappers.FlattenObservation turns most spaces into a Box."
            )
        shape = space.shape
        if not _is_image(space):
            return Field(name, shape, role=role)
        channels_last = bits is None and _looks_channels_last(shape)
        if len(shape) == 2:
            channels = 1
        elif channels_last:
            channels = shape[2]
        else:
            channels = shape[0]
        if not bits:
            bits = (8,) * channels
        return Field(name, shape, bits, channels_last)

    @property
    def is_image(self) -> bool:
        return bool(self.bits)

    @property
    def chw_shape(self) -> tuple[int, ...]:
        """An image's channels, height and width."""
        size = self.shape[:2] if self.channels_last else self.shape[-2:]
        return (len(self.bits), *size)

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """The byte at which each channel of a packed image begins, and where the last one ends."""
        pixels = math.prod(self.chw_shape[1:])
        return np.cumsum([0, *self.bits]) * pixels // 8

    @property
    def packed_size(self) -> int:
        """Bytes for an image, numbers for a vector."""
        return int(self.offsets[-1]) if self.is_image else math.prod(self.shape)

    @property
    def packed_dtype(self) -> np.dtype[Any]:
        if self.role:
            return np.dtype(np.int16)
        return np.dtype(np.uint8 if self.is_image else np.float32)

    def pack(self, batch: Any) -> np.ndarray:
        """(n, *shape) to (n, packed_size). A channel of fewer than 8 bits keeps the top bits of each pixel."""
        if self.role:
            return _to_fixed_point(np.ascontiguousarray(batch, np.float32).reshape(len(batch), self.packed_size))
        values = np.moveaxis(batch, 3, 1) if self.channels_last else batch
        values = np.ascontiguousarray(values, self.packed_dtype)
        if set(self.bits) <= {8}:  # a vector, or an image of whole bytes
            return values.reshape(len(values), self.packed_size)
        channels = values.reshape(len(values), len(self.bits), math.prod(self.chw_shape[1:]))
        return _pack_bits(channels.view(np.uint64), np.array(self.bits), self.offsets)

    def unpack_vector(self, packed: np.ndarray) -> np.ndarray:
        """A packed vector, set or mask as float32 of the same shape."""
        return np.multiply(packed, np.float32(1 / SET_STEPS), dtype=np.float32) if self.role else packed

    def stacked(self, count: int) -> Field:
        """The field of `count` packed values that are concatenated."""
        if not self.is_image:
            return Field(self.name, (count * self.packed_size,), role=self.role)
        channels, height, width = self.chw_shape
        return Field(self.name, (count * channels, height, width), self.bits * count)


@dataclasses.dataclass(frozen=True)
class SpaceSpec:
    """An environment's observation and action spaces. Policy files store these attributes by name."""

    fields: tuple[Field, ...]
    action_shape: tuple[int, ...]
    low: tuple[float, ...]  # the environment's value for a policy's -1, in each action dimension
    high: tuple[float, ...]  # and for its 1
    agents: int = 1
    """How many adjacent rows of a batch are agents of one world. With several, an observation ends in the agent's
    one-hot index, which is all zeros for an inactive agent."""
    discrete: bool = False
    """Whether the action is one whole number from `low` to `high`. A policy gives its index, from 0, as a float."""

    @staticmethod
    def of(
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        bits: Mapping[str, tuple[int, ...]],
        roles: Mapping[str, str] = {},
    ) -> SpaceSpec:
        """By field name, `bits` gives the depths of images that use less than a byte, and `roles` marks a set."""
        if not isinstance(action_space, (spaces.Box, spaces.Discrete)):
            raise _unsupported_action_space(type(action_space).__name__)
        if isinstance(action_space, spaces.Box) and not np.issubdtype(action_space.dtype, np.floating):
            raise _unsupported_action_space(f"Box of {action_space.dtype}")
        boxes = _flatten(observation_space)
        fields = tuple(Field.of(name, space, bits.get(name), roles.get(name, "")) for name, space in boxes.items())
        if not fields:
            raise CarlaRLError("the observation space is an empty Dict, so there is nothing to learn from.")
        if isinstance(action_space, spaces.Discrete):
            start = int(action_space.start)
            return SpaceSpec(fields, (), (start,), (start + int(action_space.n) - 1,), discrete=True)
        # Actions are 32-bit floats, so bounds that are not are rounded inwards.
        low = action_space.low.astype(np.float32).ravel()
        high = action_space.high.astype(np.float32).ravel()
        low = np.where(low < action_space.low.ravel(), np.nextafter(low, high), low)
        high = np.where(high > action_space.high.ravel(), np.nextafter(high, low), high)
        return SpaceSpec(fields, action_space.shape, tuple(low.tolist()), tuple(high.tolist()))

    def as_dict(self) -> dict[str, Any]:
        """As a policy file stores it. Without a set or discrete actions, it has only the keys of 0.1.0."""
        stored = dataclasses.asdict(self)
        if not self.discrete:
            del stored["discrete"]
        for field in stored["fields"]:
            if not field["role"]:
                del field["role"]
        return stored

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> SpaceSpec:
        """The inverse of `as_dict`, after a round trip through JSON."""
        fields = [
            Field(each["name"], tuple(each["shape"]), tuple(each["bits"]), each["channels_last"], each.get("role", ""))
            for each in stored["fields"]
        ]
        return SpaceSpec(
            tuple(fields),
            tuple(stored["action_shape"]),
            tuple(stored["low"]),
            tuple(stored["high"]),
            stored["agents"],
            stored.get("discrete", False),
        )

    def __str__(self) -> str:
        shapes = _describe_shapes({field.name: field.shape for field in self.fields})
        return f"{shapes} (with {self.choices} discrete actions)" if self.discrete else shapes

    @property
    def start(self) -> int:
        """The first action of a Discrete space."""
        return int(self.low[0])

    @property
    def choices(self) -> int:
        """How many actions a Discrete space has."""
        return int(self.high[0]) - self.start + 1

    @property
    def actions(self) -> int:
        """The number of action dimensions."""
        return len(self.low)

    @functools.cached_property
    def image_fields(self) -> tuple[Field, ...]:
        return tuple(field for field in self.fields if field.is_image)

    @functools.cached_property
    def vector_fields(self) -> tuple[Field, ...]:
        return tuple(field for field in self.fields if not field.is_image)

    @property
    def has_goals(self) -> bool:
        """Whether it has an achieved and a desired goal of one flat shape, as HER needs."""
        shapes = {field.name: field.shape for field in self.vector_fields}
        if ACHIEVED not in shapes:
            return False
        return len(shapes[ACHIEVED]) == 1 and shapes[ACHIEVED] == shapes.get(DESIRED)

    def inactive_mask(self, worlds: int, info: Mapping[str, Any]) -> np.ndarray:
        """Which rows of a vector environment have no agent. Until its world is reset, such a row stays truncated."""
        if self.agents > 1:
            return info["resting"].copy()
        return np.zeros(worlds, bool)

    def vector_offset(self, name: str) -> int:
        """Where a field begins in the concatenation of the vector fields."""
        offset = 0
        for field in self.vector_fields:
            if field.name == name:
                break
            offset += field.packed_size
        return offset

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """Turns a batch of flat actions, from -1 to 1 or else indices, into the environment's own."""
        if self.discrete:
            return actions[:, 0].astype(np.int64) + self.start
        low = np.array(self.low)
        high = np.array(self.high)
        scaled = (high + low) / 2 + (high - low) / 2 * actions
        clipped = np.minimum(np.maximum(scaled, low), high)
        return clipped.astype(np.float32).reshape(-1, *self.action_shape)

    def stacked(self, count: int) -> SpaceSpec:
        """The spec of `count` packed observations that are concatenated field by field."""
        return dataclasses.replace(self, fields=tuple(field.stacked(count) for field in self.fields))

    def batch(self, observation: Any) -> tuple[dict[str, np.ndarray], bool]:
        """Checks one observation or a batch. Returns it as a batch by field, and whether it was a single one."""
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise CarlaRLError("got (observation, info), which is what `reset` returns. Pass the observation alone.")
        arrays = {name: np.asarray(value) for name, value in _flatten(observation).items()}
        shapes = {name: array.shape for name, array in arrays.items()}
        if shapes == {field.name: field.shape for field in self.fields}:
            return {name: array[None] for name, array in arrays.items()}, True
        batch_shape = shapes.get(self.fields[0].name, ())[:1]
        if shapes == {field.name: batch_shape + field.shape for field in self.fields}:
            return arrays, False
        raise CarlaRLError(
            f"the policy takes {self}, but was given {_describe_shapes(shapes)}. "
            "Make the environment with the settings that the policy was trained with, such as `obs` and `view`."
        )

    def pack(self, batch: Any) -> Packed:
        """A batch of the environment's observations, in the form that the replay buffer stores."""
        arrays = _flatten(batch)
        return {field.name: field.pack(arrays[field.name]) for field in self.fields}


def _is_image(space: spaces.Box) -> bool:
    if space.dtype != np.uint8 or len(space.shape) not in (2, 3):
        return False
    shorter_side = sorted(space.shape)[-2]  # the smallest of three axes is taken for the channels
    return shorter_side >= MIN_IMAGE_SIDE


def _looks_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether the last of three axes is shorter than the first, or the first two form a square without it."""
    if len(shape) != 3:
        return False
    first, middle, last = shape
    return last < first or first == middle != last


def _unsupported_action_space(description: str) -> CarlaRLError:
    return CarlaRLError(f"the action space {description} is not supported. Use a Box of floats, or Discrete.")


def _flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """The leaves of nested mappings, by field name."""
    if not isinstance(tree, Mapping):
        name = prefix.removesuffix("/")
        return {name or SOLE_FIELD: tree}
    leaves = {}
    for key in tree:
        leaves.update(_flatten(tree[key], f"{prefix}{key}/"))
    return leaves


def _describe_shapes(shapes: Mapping[str, tuple[int, ...]]) -> str:
    phrases = []
    for name, shape in shapes.items():
        label = "an array" if name == SOLE_FIELD else name
        phrases.append(f"{label} of shape {shape}")
    return " and ".join(phrases)


@kernel
def _to_fixed_point(values: np.ndarray) -> np.ndarray:
    """float32 (n, size) to int16. Padding may hold anything, so what does not fit is clipped, and NaN becomes 0."""
    packed = np.empty(values.shape, np.int16)
    limit = np.float32(MAX_SET_STEPS)
    for row in range(len(values)):
        for i in range(values.shape[1]):
            steps = np.rint(values[row, i] * np.float32(SET_STEPS))
            packed[row, i] = 0 if math.isnan(steps) else np.int16(min(max(steps, -limit), limit))
    return packed


@kernel
def _pack_bits(words: np.ndarray, bits: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """`words` is uint64 (images, channels, pixels / 8): eight pixels each, the first in the lowest byte."""
    packed = np.empty((len(words), offsets[-1]), np.uint8)
    for image in range(len(words)):
        for channel in range(len(bits)):
            source = words[image, channel]
            target = packed[image, offsets[channel] : offsets[channel + 1]]
            depth = bits[channel]
            if depth == 1:  # one multiplication gathers the top bit of every byte
                for i in range(len(source)):
                    top_bits = (source[i] >> np.uint64(7)) & np.uint64(_LOW_BIT_OF_EACH_BYTE)
                    target[i] = (top_bits * np.uint64(_GATHER_INTO_TOP_BYTE)) >> np.uint64(56)
                continue
            mask = np.uint64((1 << depth) - 1)
            for i in range(len(source)):
                gathered = np.uint64(0)
                if source[i]:
                    for pixel in range(8):
                        level = (source[i] >> np.uint64(8 * pixel + 8 - depth)) & mask
                        gathered |= level << np.uint64(pixel * depth)
                for byte in range(depth):
                    target[i * depth + byte] = (gathered >> np.uint64(8 * byte)) & np.uint64(255)
    return packed
