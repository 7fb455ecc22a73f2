"""What a CUDA graph is to a GPU, for a CPU: a function's operators in a flat list, on tensors that never move.

With a small batch, most of an update's time goes to modules, autograd, views and allocation. Repeating a trace skips
those, and calls the same kernels on the same numbers, so its results are the same to the bit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

Result = TypeVar("Result")
Call = Callable[[], object]

aten = torch.ops.aten
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
DEPENDS_ON_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Trace(Generic[Result]):
    """Making one calls `function`. `replay` does the same again to the same tensors, those in `result` among them."""

    def __init__(self, function: Callable[[], Result]) -> None:
        with _Recorder() as recorder:
            self.result = function()
        self._calls = recorder.calls

    def replay(self) -> None:
        with torch.inference_mode():
            for call in self._calls:
                call()


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._unwritten: dict[int, Tensor] = {}  # allocated, by address, and not yet written by an operator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing here is compiled, and shielding it would import the compiler."""
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if DEPENDS_ON_DATA.intersection(operator.tags):
            raise RuntimeError(f"{operator} cannot be captured, since what follows it depends on the data")
        if operator.namespace == "profiler" or torch.Tag.inplace_view in operator.tags:
            return operator(*arguments, **keywords)
        inputs = _aliases((arguments, keywords))
        result = operator(*arguments, **keywords)
        if operator.overloadpacket in ALLOCATIONS:
            self._unwritten |= dict.fromkeys(_addresses(result), result.detach())
        elif operator._schema.is_mutable:
            self._check_inputs(operator, arguments, keywords)
            self.calls.append(functools.partial(_quickest_binding(operator), *inputs[0], **inputs[1]))
        elif not _is_view(result, arguments):
            self._check_inputs(operator, arguments, keywords)
            self.calls.append(_call_into(_aliases(result), operator, *inputs))
        return result

    def _check_inputs(self, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        """Memory that was filled through numpy would keep its first values in every replay."""
        parameters = operator._schema.arguments
        given = {each.name: value for each, value in zip(parameters, arguments, strict=False)} | keywords
        for address in _addresses([given.get(each.name) for each in parameters if each.is_write]):
            self._unwritten.pop(address, None)
        if not self._unwritten.keys().isdisjoint(_addresses(given)):
            raise RuntimeError(f"{operator} cannot be captured, since no operator has written its input")


def _addresses(tree: Any) -> set[int]:
    """Of the memory of the tensors in it that have any."""
    return {each.untyped_storage().data_ptr() for each in tree_leaves(tree) if isinstance(each, Tensor)} - {0}


def _aliases(tree: Any) -> Any:
    """With new tensors on the same memory. Autograd copies a gradient that anything else refers to."""
    return tree_map_only(Tensor, Tensor.detach, tree)


def _is_view(result: Any, arguments: Sequence[Any]) -> bool:
    """A view needs no repeating: it follows the memory that it looks at."""
    return _addresses(result) <= _addresses(arguments)


def _call_into(result: Any, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Call:
    """A call that overwrites `result` with the operator's."""
    if operator in (aten.clone.default, aten._to_copy.default):
        return functools.partial(result.copy_, arguments[0])
    out_variant = _out_variant(operator) if isinstance(result, Tensor) else None
    if out_variant is not None:
        accepted = {argument.name for argument in out_variant._schema.arguments}
        keywords = {name: value for name, value in keywords.items() if name in accepted}
        keywords[out_variant._schema.arguments[-1].name] = result
        return functools.partial(_quickest_binding(out_variant), *arguments, **keywords)

    targets = (result,) if isinstance(result, Tensor) else tuple(result)

    def call_and_copy() -> None:
        values = operator(*arguments, **keywords)
        for target, value in zip(targets, (values,) if isinstance(values, Tensor) else values, strict=True):
            if target is not None:
                target.copy_(value)

    return call_and_copy


@functools.cache
def _out_variant(operator: Any) -> Any:
    """The overload that takes the same arguments, and then a tensor to write to; or None."""
    wanted = _signature(operator)
    for name in operator.overloadpacket.overloads():
        overload = getattr(operator.overloadpacket, name)
        if any(argument.is_out for argument in overload._schema.arguments) and _signature(overload) == wanted:
            return overload
    return None


def _signature(operator: Any) -> list[tuple[str, str]]:
    """Without the arguments that say where and in what form the result goes."""
    placement = ("dtype", "layout", "device", "pin_memory")
    arguments = [each for each in operator._schema.arguments if not each.is_out and each.name not in placement]
    return [(argument.name, str(argument.type)) for argument in arguments]


def _quickest_binding(operator: Any) -> Callable[..., Any]:
    return operator._op
