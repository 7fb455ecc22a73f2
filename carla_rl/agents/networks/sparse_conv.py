"""The first convolution on a CPU, straight from bit-packed frames.

Its 4 x 4 patches do not overlap, so each half-byte of a frame lies in one patch and adds one of 16 possible vectors to
that patch's filters. Those are looked up, and the zeros that make up most of a view are skipped. The result is that
of the convolution, at about a tenth of the cost.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from torch import Tensor

from carla_rl.agents.spaces import Field
from carla_rl.jit import inner, kernel

LANES = 16  # filters that are added at once


def suits(field: Field, filters: int) -> bool:
    _, height, width = field.planes
    return filters % LANES == 0 and max(field.bits) <= 4 and height % 4 == 0 and width % 32 == 0


def convolve(field: Field, packed: np.ndarray, weight: Tensor, bias: Tensor) -> Tensor:
    """The convolution and its ReLU: (n, filters, height / 4, width / 4), with the filters last in memory."""
    return _Convolve.apply(field, np.ascontiguousarray(packed), weight, bias)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, field: Field, packed: np.ndarray, weight: Tensor, bias: Tensor) -> Tensor:
        context.given = (field, packed, weight.shape)
        bits = np.array(field.bits)
        maps = torch.empty(len(packed), field.planes[1] // 4, field.planes[2] // 4, len(bias))
        table = torch.zeros(sum(field.bits), 4, 16, len(bias)).numpy()
        _relate(table, weight.detach().contiguous().numpy(), bits, False)
        _spread(packed, bits, table, maps.numpy(), bias.detach().numpy(), _room(math.prod(maps.shape[1:])), None)
        context.save_for_backward(maps := maps.permute(0, 3, 1, 2))
        return maps

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, Tensor, Tensor]:
        (field, packed, shape) = context.given
        given = (*context.saved_tensors, gradient)
        maps, upstream = (each.detach().permute(0, 2, 3, 1).contiguous().numpy() for each in given)
        bits = np.array(field.bits)
        weight = torch.zeros(shape)
        bias = torch.zeros(shape[0])
        table = torch.zeros(sum(field.bits), 4, 16, len(bias)).numpy()
        _spread(packed, bits, table, maps, bias.numpy(), _room(maps[0].size), upstream)
        _relate(table, weight.numpy(), bits, True)
        return None, None, weight, bias


def _room(size: int) -> np.ndarray:
    """For one image's sums, which then stay in the cache. Torch, unlike numpy, aligns it to the cache's lines."""
    return torch.empty(size).numpy()


@intrinsic
def _add(typing: Any, target: Any, at: Any, source: Any, start: Any) -> Any:
    """target[at : at + LANES] += source[start : start + LANES], as one vector. Numba leaves so short a loop scalar."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), LANES)
        arrays = (context.make_array(signature.args[i])(context, builder, arguments[i]) for i in (0, 2))
        to, of = (
            builder.bitcast(builder.gep(array.data, [index]), vector.as_pointer())
            for array, index in zip(arrays, arguments[1::2], strict=True)
        )
        builder.store(builder.fadd(builder.load(to, align=4), builder.load(of, align=4)), to, align=4)

    return types.void(target, types.intp, source, types.intp), generate


@kernel
def _relate(table: np.ndarray, weight: np.ndarray, bits: np.ndarray, backward: bool) -> None:
    """Fills the table from the weights, or adds the table's gradient to theirs. Its axes are the channel and the
    half-byte's place in a row of the patch, that row, the half-byte's value, and the filter."""
    first = 0
    for channel, depth in enumerate(bits):
        most = (1 << depth) - 1
        for column in range(4):
            place = first + column * depth // 4
            shift = column * depth % 4
            for row in range(4):
                for value in range(16):
                    level = np.float32(((value >> shift) & most) / most)
                    for each in range(len(weight) if level else 0):
                        if backward:
                            weight[each, channel, row, column] += level * table[place, row, value, each]
                        else:
                            table[place, row, value, each] += level * weight[each, channel, row, column]
        first += depth


@kernel
def _spread(
    packed: np.ndarray,
    bits: np.ndarray,
    table: np.ndarray,
    maps: np.ndarray,
    bias: np.ndarray,
    sums: np.ndarray,
    upstream: np.ndarray | None,
) -> None:
    """Fills the maps from the table and the bias. Or, given the maps' gradient, adds it to the table and the bias."""
    size = len(sums)
    words = packed.view(np.uint32)
    for image in range(len(maps)):
        own = maps[image].reshape(-1)
        if upstream is None:
            for i in range(size):
                sums[i] = 0
        else:
            gradient = upstream[image].reshape(-1)
            for i in range(size):
                sums[i] = gradient[i] if own[i] > 0 else 0
        for lane in range(0, len(bias), LANES):
            for at in range(lane, size, len(bias)):
                if upstream is None:
                    _add(sums, at, bias, lane)
                else:
                    _add(bias, lane, sums, at)
            _walk(words[image], bits, table, sums, maps.shape[1], maps.shape[2], lane, upstream is None)
        if upstream is None:
            for i in range(size):
                own[i] = max(sums[i], np.float32(0))


@inner
def _walk(
    words: np.ndarray,
    bits: np.ndarray,
    table: np.ndarray,
    sums: np.ndarray,
    rows: int,
    columns: int,
    lane: int,
    forward: bool,
) -> None:
    """Goes through one frame, four rows of pixels at a time."""
    filters = table.shape[3]
    first = 0
    start = 0
    for depth in bits:
        across, shift = columns * depth // 8, depth // 2  # words in a row of pixels; log2 of the depth
        for row in range(rows):
            for word in range(across):
                i = np.uint64(start + word)
                four = (
                    words[i],
                    words[i + np.uint64(across)],
                    words[i + np.uint64(2 * across)],
                    words[i + np.uint64(3 * across)],
                )
                left = np.int64(four[0] | four[1] | four[2] | four[3])
                while left:
                    bit = trailing_zeros(left) & ~3
                    half = 8 * word + (bit >> 2)
                    left = left & ~(15 << bit)
                    at = (row * columns + (half >> shift)) * filters + lane
                    place = first + (half & (depth - 1))
                    for line in range(4):
                        entry = ((place * 4 + line) * 16 + ((np.int64(four[line]) >> bit) & 15)) * filters + lane
                        if forward:
                            _add(sums, at, table, entry)
                        else:
                            _add(table, entry, sums, at)
            start += 4 * across
        first += depth
