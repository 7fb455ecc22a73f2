"""The first convolution on a CPU, straight from bit-packed frames.

Its 4 x 4 patches do not overlap, so each nibble (half-byte) of a frame lies in one patch and adds one of 16 possible
vectors to that patch's filters. Those are looked up in a table, and the zeros that make up most of a frame are skipped.
The result is that of the convolution, at about a tenth of the cost.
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

from carla_rl.agents.networks.operators import cpu_operator
from carla_rl.agents.spaces import Field
from carla_rl.jit import inner, kernel

LANES = 16  # filters that are added at once, as one SIMD vector
PATCH_SIZE = 4  # the convolution's kernel size and stride; the kernels below work for no other
NIBBLE_VALUES = 16


def supports(field: Field, filters: int) -> bool:
    """Whether `convolve` can take this image: at most 4 bits a pixel, in whole patches and whole 32-bit words."""
    _, height, width = field.chw_shape
    return filters % LANES == 0 and max(field.bits) <= 4 and height % PATCH_SIZE == 0 and width % 32 == 0


def convolve(field: Field, packed: np.ndarray, weight: Tensor, bias: Tensor) -> Tensor:
    """The convolution and its ReLU: (n, filters, height / 4, width / 4), with the filters last in memory."""
    return _SparseConv.apply(field, torch.from_numpy(np.require(packed, requirements=["C", "W"])), weight, bias)


class _SparseConv(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, field: Field, packed: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        _, height, width = field.chw_shape
        output = torch.empty(len(packed), height // PATCH_SIZE, width // PATCH_SIZE, len(bias))
        _sparse_conv(packed, field.bits, weight.detach().contiguous(), bias.detach(), output)
        output = output.permute(0, 3, 1, 2)
        context.bits = field.bits
        context.weight_shape = weight.shape
        context.save_for_backward(packed, output)
        return output

    @staticmethod
    def backward(context: Any, output_grad: Tensor) -> tuple[None, None, Tensor, Tensor]:
        packed, output = context.saved_tensors
        weight_grad = torch.zeros(context.weight_shape)
        bias_grad = torch.zeros(len(weight_grad))
        output = _channels_last(output)
        _sparse_conv_backward(packed, context.bits, output, _channels_last(output_grad), weight_grad, bias_grad)
        return None, None, weight_grad, bias_grad


@cpu_operator("(Tensor packed, int[] bits, Tensor weight, Tensor bias, Tensor(a!) output) -> ()")
def _sparse_conv(packed: Tensor, bits: list[int], weight: Tensor, bias: Tensor, output: Tensor) -> None:
    depths = np.array(bits)
    table = _zero_table(bits, len(weight))
    _weights_to_table(table, weight.numpy(), depths, False)
    _forward(packed.numpy(), depths, table, bias.numpy(), output.numpy(), _aligned_scratch(math.prod(output.shape[1:])))


@cpu_operator(
    "(Tensor packed, int[] bits, Tensor output, Tensor output_grad, Tensor(a!) weight_grad, Tensor(b!) bias_grad) -> ()"
)
def _sparse_conv_backward(
    packed: Tensor, bits: list[int], output: Tensor, output_grad: Tensor, weight_grad: Tensor, bias_grad: Tensor
) -> None:
    """Adds to the last two."""
    depths = np.array(bits)
    table_grad = _zero_table(bits, len(weight_grad))
    scratch = _aligned_scratch(math.prod(output.shape[1:]))
    _backward(packed.numpy(), depths, table_grad, bias_grad.numpy(), output.numpy(), output_grad.numpy(), scratch)
    _weights_to_table(table_grad, weight_grad.numpy(), depths, True)


def _channels_last(feature_maps: Tensor) -> Tensor:
    return feature_maps.detach().permute(0, 2, 3, 1).contiguous()


def _zero_table(bits: list[int], filters: int) -> np.ndarray:
    """The lookup table, (slot, row of the patch, the nibble's value, filter).

    A row of a patch has as many nibbles in a channel as the channel has bits a pixel. Each of them is one slot.
    """
    return torch.zeros(sum(bits), PATCH_SIZE, NIBBLE_VALUES, filters).numpy()


def _aligned_scratch(size: int) -> np.ndarray:
    """A buffer for one image's sums, which then stay in the cache. Torch, unlike numpy, aligns it to cache lines."""
    return torch.empty(size).numpy()


@intrinsic
def _add_lanes(typing_context: Any, target: Any, target_start: Any, source: Any, source_start: Any) -> Any:
    """Adds LANES floats of `source` to those of `target`, as one vector. Numba leaves so short a loop scalar."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector_type = ir.VectorType(ir.FloatType(), LANES)

        def vector_pointer(position: int) -> Any:
            """Points into the array at this position of the arguments, at the index that follows it."""
            array = context.make_array(signature.args[position])(context, builder, arguments[position])
            element = builder.gep(array.data, [arguments[position + 1]])
            return builder.bitcast(element, vector_type.as_pointer())

        target_pointer = vector_pointer(0)
        source_pointer = vector_pointer(2)
        total = builder.fadd(builder.load(target_pointer, align=4), builder.load(source_pointer, align=4))
        builder.store(total, target_pointer, align=4)

    return types.void(target, types.intp, source, types.intp), generate


@kernel
def _weights_to_table(table: np.ndarray, weight: np.ndarray, bits: np.ndarray, backward: bool) -> None:
    """Fills the table from the weights. With `backward`, both are gradients, and the table's is added to theirs."""
    first_slot = 0
    for channel, depth in enumerate(bits):
        max_level = (1 << depth) - 1
        for column in range(PATCH_SIZE):
            slot = first_slot + column * depth // 4
            shift = column * depth % 4
            for row in range(PATCH_SIZE):
                for value in range(NIBBLE_VALUES):
                    level = np.float32(((value >> shift) & max_level) / max_level)
                    if not level:
                        continue
                    for out_channel in range(len(weight)):
                        if backward:
                            weight[out_channel, channel, row, column] += level * table[slot, row, value, out_channel]
                        else:
                            table[slot, row, value, out_channel] += level * weight[out_channel, channel, row, column]
        first_slot += depth


@kernel
def _forward(
    packed: np.ndarray, bits: np.ndarray, table: np.ndarray, bias: np.ndarray, output: np.ndarray, sums: np.ndarray
) -> None:
    """Fills `output`, (images, rows, columns, filters), from the table and the bias. `sums` is scratch space."""
    images, rows, columns, filters = output.shape
    size = len(sums)
    words = packed.view(np.uint32)
    for image in range(images):
        for i in range(size):
            sums[i] = 0
        for first_filter in range(0, filters, LANES):
            for start in range(first_filter, size, filters):
                _add_lanes(sums, start, bias, first_filter)
            _accumulate_frame(words[image], bits, table, sums, rows, columns, first_filter, True)
        activations = output[image].reshape(-1)
        for i in range(size):
            activations[i] = max(sums[i], np.float32(0))


@kernel
def _backward(
    packed: np.ndarray,
    bits: np.ndarray,
    table_grad: np.ndarray,
    bias_grad: np.ndarray,
    output: np.ndarray,
    output_grad: np.ndarray,
    sums_grad: np.ndarray,
) -> None:
    """Adds the output's gradient, through the ReLU, to the table's and the bias's. `sums_grad` is scratch space."""
    images, rows, columns, filters = output.shape
    size = len(sums_grad)
    words = packed.view(np.uint32)
    for image in range(images):
        activations = output[image].reshape(-1)
        activations_grad = output_grad[image].reshape(-1)
        for i in range(size):
            sums_grad[i] = activations_grad[i] if activations[i] > 0 else 0
        for first_filter in range(0, filters, LANES):
            for start in range(first_filter, size, filters):
                _add_lanes(bias_grad, first_filter, sums_grad, start)
            _accumulate_frame(words[image], bits, table_grad, sums_grad, rows, columns, first_filter, False)


@inner
def _accumulate_frame(
    words: np.ndarray,
    bits: np.ndarray,
    table: np.ndarray,
    sums: np.ndarray,
    rows: int,
    columns: int,
    first_filter: int,
    forward: bool,
) -> None:
    """Adds the table entry of each nonzero nibble of a frame to its patch's sums; or if not `forward`, the reverse.

    It covers LANES filters, and one row of patches (four rows of pixels) at a time.
    """
    filters = table.shape[3]
    first_slot = 0
    first_word = 0
    for depth in bits:
        words_per_row = columns * depth // 8
        log2_depth = depth // 2  # true of 1, 2 and 4
        for row in range(rows):
            for word in range(words_per_row):
                i = np.uint64(first_word + word)  # an unsigned index needs no check for wraparound
                patch_rows = (
                    words[i],
                    words[i + np.uint64(words_per_row)],
                    words[i + np.uint64(2 * words_per_row)],
                    words[i + np.uint64(3 * words_per_row)],
                )
                remaining = np.int64(patch_rows[0] | patch_rows[1] | patch_rows[2] | patch_rows[3])
                while remaining:
                    bit = trailing_zeros(remaining) & ~3  # where the first nonzero nibble begins
                    remaining = remaining & ~(15 << bit)
                    nibble = 8 * word + (bit >> 2)
                    column = nibble >> log2_depth
                    slot = first_slot + (nibble & (depth - 1))
                    sums_start = (row * columns + column) * filters + first_filter
                    for patch_row in range(PATCH_SIZE):
                        value = (np.int64(patch_rows[patch_row]) >> bit) & 15
                        entry = (slot * PATCH_SIZE + patch_row) * NIBBLE_VALUES + value
                        table_start = entry * filters + first_filter
                        if forward:
                            _add_lanes(sums, sums_start, table, table_start)
                        else:
                            _add_lanes(table, table_start, sums, sums_start)
            first_word += PATCH_SIZE * words_per_row
        first_slot += depth
