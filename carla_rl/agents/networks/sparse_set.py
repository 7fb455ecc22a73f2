"""The set encoder's two layers and their maximum on a CPU, for only the rows that are no padding.

Each feature's gradient reaches only the row that gave its maximum, so the second layer's backward pass is sparse too.
How many rows there are stays within the two operators, so an update that uses them can be captured.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from carla_rl.agents.networks.operators import cpu_operator
from carla_rl.jit import inner, kernel

NO_ROW = -1  # the winner of a feature that no row raises above 0
ROW_MULTIPLE = 256  # oneDNN builds a bf16 kernel for each shape, so the rows are padded to few different counts


def pool_present(rows: Tensor, is_present: Tensor, parameters: Sequence[Tensor], bf16: bool) -> Tensor:
    """(sets, features), from (sets, rows, columns), a boolean (sets, rows), and each layer's weight and bias."""
    return _PoolPresent.apply(rows, is_present, bf16, *parameters)


class _PoolPresent(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, is_present: Tensor, bf16: bool, *parameters: Tensor) -> Tensor:
        sets, slots, columns = rows.shape
        width = len(parameters[0])
        capacity = sets * slots + ROW_MULTIPLE  # what is not used is never touched
        present = rows.new_empty(capacity, columns)
        hidden = rows.new_empty(capacity, width)
        winners = torch.empty(sets, width, dtype=torch.int32)
        pooled = rows.new_empty(sets, width)
        _pool_set(rows, is_present, [each.detach() for each in parameters], bf16, [present, hidden, winners, pooled])
        context.save_for_backward(is_present, present, hidden, winners, *parameters)
        return pooled

    @staticmethod
    def backward(context: Any, pooled_grad: Tensor) -> tuple[Tensor | None, ...]:
        is_present, present, hidden, winners, *parameters = context.saved_tensors
        grads = [torch.zeros_like(parameter) for parameter in parameters]
        saved = [is_present, present, hidden, winners, parameters[2].detach()]
        _pool_set_backward(saved, pooled_grad.contiguous(), grads)
        return None, None, None, *grads


@cpu_operator("(Tensor rows, Tensor is_present, Tensor[] parameters, bool bf16, Tensor(a!)[] outputs) -> ()")
def _pool_set(rows: Tensor, is_present: Tensor, parameters: list[Tensor], bf16: bool, outputs: list[Tensor]) -> None:
    first_weight, first_bias, second_weight, second_bias = parameters
    present, hidden, winners, pooled = outputs
    count = _gather_rows(rows.numpy(), is_present.numpy(), present.numpy())
    if bf16:
        padded = count + -count % ROW_MULTIPLE
        present[count:padded] = 0
        count = padded
    hidden = torch.addmm(first_bias, present[:count], first_weight.T, out=hidden[:count]).relu_()
    if bf16:
        encoded = F.linear(hidden.bfloat16(), second_weight.bfloat16(), second_bias.bfloat16()).float()
    else:
        encoded = F.linear(hidden, second_weight, second_bias)
    _find_maxima(encoded.numpy(), is_present.numpy(), winners.numpy(), pooled.numpy())


@cpu_operator("(Tensor[] saved, Tensor pooled_grad, Tensor(a!)[] grads) -> ()")
def _pool_set_backward(saved: list[Tensor], pooled_grad: Tensor, grads: list[Tensor]) -> None:
    """Adds to the gradients of the four parameters."""
    is_present, present, hidden, winners, second_weight = saved
    first_weight_grad, first_bias_grad, *second_grads = grads
    count = int(np.count_nonzero(is_present.numpy()))
    hidden_grad = hidden.new_zeros(count, hidden.shape[1])
    arrays = (each.numpy() for each in (pooled_grad, winners, hidden, second_weight, hidden_grad, *second_grads))
    _through_maxima(*arrays)
    first_weight_grad.addmm_(hidden_grad.T, present[:count])
    first_bias_grad += hidden_grad.sum(0)


@inner
def _gather_rows(rows: np.ndarray, is_present: np.ndarray, present: np.ndarray) -> int:
    """Lists each set's rows after those of the set before. Returns their number."""
    count = 0
    for own in range(len(rows)):
        for slot in range(rows.shape[1]):
            if is_present[own, slot]:
                for column in range(rows.shape[2]):
                    present[count, column] = rows[own, slot, column]
                count += 1
    return count


@inner
def _find_maxima(encoded: np.ndarray, is_present: np.ndarray, winners: np.ndarray, pooled: np.ndarray) -> None:
    """For each set and feature, the greatest of 0 and its rows' values, and the row that has it."""
    row = 0
    for own in range(len(pooled)):
        greatest = pooled[own]
        winner = winners[own]
        greatest[:] = 0
        winner[:] = NO_ROW
        for slot in range(is_present.shape[1]):
            if not is_present[own, slot]:
                continue
            values = encoded[row]
            for feature in range(len(values)):
                value = values[feature]
                is_greater = not value <= greatest[feature]  # true of NaN too, which must not go unseen
                greatest[feature] = value if is_greater else greatest[feature]
                winner[feature] = np.int32(row) if is_greater else winner[feature]
            row += 1


@kernel
def _through_maxima(
    pooled_grad: np.ndarray,
    winners: np.ndarray,
    hidden: np.ndarray,
    weight: np.ndarray,
    hidden_grad: np.ndarray,
    weight_grad: np.ndarray,
    bias_grad: np.ndarray,
) -> None:
    """Adds to the last three: the gradients before the ReLU, and of the second layer."""
    width = weight.shape[1]
    for own in range(len(winners)):
        for feature in range(len(weight)):
            if winners[own, feature] == NO_ROW:
                continue
            winner = np.uint32(winners[own, feature])
            grad = pooled_grad[own, feature]
            bias_grad[feature] += grad
            for unit in range(width):
                weight_grad[feature, unit] += grad * hidden[winner, unit]
            for unit in range(width):
                hidden_grad[winner, unit] += grad * weight[feature, unit]
    for row in range(len(hidden_grad)):
        for unit in range(width):
            hidden_grad[row, unit] = hidden_grad[row, unit] if hidden[row, unit] > 0 else 0
