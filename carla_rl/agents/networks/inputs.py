"""Packed observations as the tensors that networks take."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from carla_rl.agents.networks.operators import cpu_operator
from carla_rl.agents.spaces import SET_STEPS, Field, Packed, SpaceSpec
from carla_rl.jit import kernel

CPU = torch.device("cpu")


class PackedImage(NamedTuple):
    """A batch of images as the replay buffer stores them."""

    field: Field
    data: np.ndarray  # uint8 (n, field.packed_size)


Image = torch.Tensor | PackedImage
"""Float (n, channels, height, width), from 0 to 1; or on a CPU, still packed."""


class Inputs(NamedTuple):
    """A batch of observations on a device."""

    images: tuple[Image, ...]
    numbers: torch.Tensor  # (n, size): the vector fields, concatenated; a set and its mask are among them


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """The array as a tensor on `device`. A copy to a GPU goes through pinned memory, and is not waited for."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def to_inputs(space_spec: SpaceSpec, packed: Packed, device: torch.device) -> Inputs:
    """Moves a packed batch to `device`. On a CPU, images stay packed for the sparse convolution."""
    images: list[Image] = []
    for field in space_spec.image_fields:
        if device.type == "cpu":
            images.append(PackedImage(field, packed[field.name]))
        else:
            images.append(unpack_on_device(field, to_device(packed[field.name], device)))
    batch_size = len(packed[space_spec.fields[0].name])
    numbers = np.empty((batch_size, sum(field.packed_size for field in space_spec.vector_fields)), np.float32)
    first = 0
    for field in space_spec.vector_fields:
        if field.role:
            _scale_into(numbers, first, packed[field.name], np.float32(1 / SET_STEPS))
        else:
            numbers[:, first : first + field.packed_size] = packed[field.name]
        first += field.packed_size
    return Inputs(tuple(images), to_device(numbers, device))


@kernel
def _scale_into(numbers: np.ndarray, first: int, values: np.ndarray, scale: np.float32) -> None:
    """Fills the columns from `first` on. numpy would convert a set, scale it and copy it in three passes."""
    for row in range(len(numbers)):
        source = values[row]
        target = numbers[row, first:]
        for column in range(len(source)):
            target[column] = np.float32(source[column]) * scale


def unpack_on_device(field: Field, packed: torch.Tensor) -> torch.Tensor:
    """Unpacks where the bytes already are, so that only packed frames are copied to a GPU."""
    channels = []
    offsets = field.offsets
    _, height, width = field.chw_shape
    for channel, depth in enumerate(field.bits):
        max_level = (1 << depth) - 1
        shifts = torch.arange(0, 8, depth, dtype=torch.uint8, device=packed.device)
        channel_bytes = packed[:, offsets[channel] : offsets[channel + 1], None]
        levels = (channel_bytes >> shifts) & max_level
        channels.append(levels.reshape(-1, height, width) / max_level)
    return torch.stack(channels, dim=3).permute(0, 3, 1, 2)


def unpack_on_cpu(field: Field, packed: np.ndarray) -> torch.Tensor:
    """Float (n, channels, height, width), from 0 to 1, with the channels last in memory."""
    channels, height, width = field.chw_shape
    frames = torch.from_numpy(np.require(packed, requirements="W"))
    if set(field.bits) == {8}:
        images = frames.reshape(-1, channels, height, width)
        return images.to(torch.float32, memory_format=torch.channels_last).div_(255)
    pixels = torch.empty(len(packed), height, width, channels)
    _unpack_frames(frames, field.bits, field.offsets.tolist(), pixels.flatten(1, 2))
    return pixels.permute(0, 3, 1, 2)


@cpu_operator("(Tensor frames, int[] bits, int[] offsets, Tensor(a!) pixels) -> ()")
def _unpack_frames(frames: torch.Tensor, bits: list[int], offsets: list[int], pixels: torch.Tensor) -> None:
    _unpack_bits(frames.numpy(), np.array(bits), np.array(offsets), pixels.numpy())


@kernel
def _unpack_bits(packed: np.ndarray, bits: np.ndarray, offsets: np.ndarray, pixels: np.ndarray) -> None:
    """Fills `pixels`, float32 (images, height * width, channels)."""
    for image in range(len(packed)):
        target = pixels[image]
        flat = target.reshape(-1)
        for i in range(len(flat)):
            flat[i] = 0
        for channel in range(len(bits)):
            depth = bits[channel]
            pixels_per_byte = 8 // depth
            mask = (1 << depth) - 1
            scale = np.float32(1 / mask)
            source = packed[image, offsets[channel] : offsets[channel] + len(target) // pixels_per_byte]
            for i in range(len(source)):
                byte = np.int64(source[i])
                pixel = i * pixels_per_byte
                while byte:
                    target[pixel, channel] = (byte & mask) * scale
                    byte >>= depth
                    pixel += 1
