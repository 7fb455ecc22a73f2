"""Packed observations as the tensors that networks take."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from carla_rl.agents.spaces import Field, Packed, SpaceSpec
from carla_rl.jit import kernel

CPU = torch.device("cpu")


class PackedImage(NamedTuple):
    field: Field
    data: np.ndarray


Image = torch.Tensor | PackedImage
"""Float (n, channels, height, width), from 0 to 1; or on a CPU, as it lies in replay."""


class Inputs(NamedTuple):
    images: tuple[Image, ...]
    numbers: torch.Tensor  # (n, size): the fields that are not images, joined


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy to a GPU goes through pinned memory, and is not waited for."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def to_inputs(space_spec: SpaceSpec, packed: Packed, device: torch.device) -> Inputs:
    images = tuple(
        PackedImage(field, packed[field.name])
        if device.type == "cpu"
        else unpack_on_device(field, upload(packed[field.name], device))
        for field in space_spec.fields
        if field.bits
    )
    none = np.empty((len(packed[space_spec.fields[0].name]), 0), np.float32)
    numbers = np.concatenate([none, *(packed[field.name] for field in space_spec.fields if not field.bits)], 1)
    return Inputs(images, upload(numbers, device))


def unpack_on_device(field: Field, packed: torch.Tensor) -> torch.Tensor:
    """Unpacks where the bytes already are, so that only packed frames cross to a GPU."""
    channels = []
    offsets = field.offsets
    for channel, depth in enumerate(field.bits):
        shifts = torch.arange(0, 8, depth, dtype=torch.uint8, device=packed.device)
        levels = (packed[:, offsets[channel] : offsets[channel + 1], None] >> shifts) & ((1 << depth) - 1)
        channels.append(levels.reshape(-1, *field.planes[1:]) / ((1 << depth) - 1))
    return torch.stack(channels, 3).permute(0, 3, 1, 2)


def unpack_on_cpu(field: Field, packed: np.ndarray) -> torch.Tensor:
    if set(field.bits) == {8}:
        planes = torch.from_numpy(np.require(packed, requirements="W")).reshape(-1, *field.planes)
        return planes.to(torch.float32, memory_format=torch.channels_last).div_(255)
    pixels = torch.empty(len(packed), *field.planes[1:], len(field.bits))
    _unpack(packed, np.array(field.bits), field.offsets, pixels.flatten(1, 2).numpy())
    return pixels.permute(0, 3, 1, 2)


@kernel
def _unpack(packed: np.ndarray, bits: np.ndarray, offsets: np.ndarray, pixels: np.ndarray) -> None:
    for image in range(len(packed)):
        target = pixels[image]
        flat = target.reshape(-1)
        for i in range(len(flat)):
            flat[i] = 0
        for channel in range(len(bits)):
            depth = bits[channel]
            per_byte = 8 // depth
            mask = (1 << depth) - 1
            step = np.float32(1 / mask)
            source = packed[image, offsets[channel] : offsets[channel] + len(target) // per_byte]
            for i in range(len(source)):
                byte = np.int64(source[i])
                pixel = i * per_byte
                while byte:
                    target[pixel, channel] = (byte & mask) * step
                    byte = byte >> depth
                    pixel = pixel + 1
