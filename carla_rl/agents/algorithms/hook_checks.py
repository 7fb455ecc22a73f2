"""Checks what a user's overrides return. Torch would broadcast a wrong shape, and train on it in silence."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from carla_rl.user_code import UserCodeError

_OUR_MODULES = f"{__package__}."


class WrongReturn(Exception):
    def __init__(self, value: Any, expected: str, part: str = "") -> None:
        as_part = f" as {part}" if part else ""
        super().__init__(f"returned {_describe(value)}{as_part}. It must be {expected}.")


class HookChecks:
    """Stands between an algorithm and the user's overrides, and notes which of them first gives NaN."""

    def __init__(self, algorithm: nn.Module) -> None:
        self._calls = 0
        self._first_nan_call: dict[str, Tensor] = {}  # infinite while there is none; on the device, so nothing waits
        for name, check in _CHECKS.items():
            owners = [cls for cls in type(algorithm).__mro__ if name in vars(cls)]
            are_ours = [cls.__module__.startswith(_OUR_MODULES) for cls in owners]
            if any(are_ours) and not are_ours[0]:
                label = f"{owners[0].__name__}.{name}"
                setattr(algorithm, name, functools.partial(self._call, label, getattr(algorithm, name), check))

    def watch_encoder(self, encoder: nn.Module) -> None:
        encoder.register_forward_hook(lambda _module, _inputs, features: self._watch("the encoder", features))

    def first_nan(self) -> str | None:
        """What first returned NaN or infinity, if anything that is watched has."""
        calls = {label: call.item() for label, call in self._first_nan_call.items()}
        return min((label for label in calls if math.isfinite(calls[label])), key=calls.__getitem__, default=None)

    def _call(self, label: str, method: Callable[..., Any], check: Callable[..., Any], *args: Any, **named: Any) -> Any:
        returned = method(*args, **named)
        if not args:  # a call of the user's own
            return returned
        try:
            returned = check(returned, args[0], method)
        except WrongReturn as error:
            raise UserCodeError(f"{label} {error}") from None
        for part in returned if isinstance(returned, (tuple, list)) else [returned]:
            if isinstance(part, Tensor):
                self._watch(label, part)
        return returned

    def _watch(self, label: str, value: Tensor) -> None:
        self._calls += 1
        call = torch.full((), self._calls, dtype=torch.float64, device=value.device)
        call.masked_fill_(value.detach().sum().isfinite(), math.inf)
        self._first_nan_call[label] = torch.minimum(self._first_nan_call.get(label, call), call)


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _require_shape(value: Any, shape: tuple[int, ...], part: str) -> None:
    if not isinstance(value, Tensor) or value.shape != shape:
        raise WrongReturn(value, f"a tensor of shape {tuple(shape)}", part)


def _require_pair(returned: Any, names: str) -> None:
    if not isinstance(returned, (tuple, list)) or len(returned) != 2:
        raise WrongReturn(returned, f"the pair ({names})")


def _actor_loss(returned: Any, features: Tensor, method: Any) -> Any:
    shape = tuple(features.shape[:-1])
    if not isinstance(returned, Tensor) or returned.shape not in (shape, ()):
        raise WrongReturn(returned, f"a tensor of shape {shape}, or its mean")
    return returned


def _one_for_each_row(returned: Any, rows: Tensor, method: Any) -> Any:
    _require_shape(returned, rows.shape[:1], "")
    return returned


def _estimate(returned: Any, features: Tensor, method: Any) -> Any:
    _require_pair(returned, "q, sigma or None")
    q, sigma = returned
    _require_shape(q, features.shape[:-1], "q")
    if sigma is not None:
        _require_shape(sigma, features.shape[:-1], "sigma")
    return returned


def _targets(returned: Any, batch: Any, method: Any) -> Any:
    _require_pair(returned, "the target of Q, the sampled target")
    for value, part in zip(returned, ("the target of Q", "the sampled target"), strict=True):
        _require_shape(value, batch.reward.shape, part)
    return returned


def _critic_loss(returned: Any, batch: Any, method: Any) -> Any:
    if getattr(returned, "_fields", ()) != ("losses", "q", "target", "sigma"):
        raise WrongReturn(returned, "a CriticLoss")
    size = len(batch.reward)
    critics = getattr(method.__self__, "NUM_CRITICS", 1)
    for part in ("losses", "q", "target"):
        value = getattr(returned, part)
        fits = isinstance(value, Tensor) and value.ndim in (1, 2) and value.shape[-1] == size
        # An ensemble of the user's own may have any number of rows, but one for each transition is a broadcast.
        if not fits or (value.shape == (size, size) and size not in (1, critics)):
            raise WrongReturn(value, f"a tensor of shape {(critics, size)} or {(size,)}", part)
    if not (returned.sigma is None or isinstance(returned.sigma, Tensor)):
        raise WrongReturn(returned.sigma, f"a tensor of shape {(critics, size)}, or None", "sigma")
    return returned._replace(losses=torch.atleast_2d(returned.losses), q=torch.atleast_2d(returned.q))


def _update_actor(returned: Any, features: Tensor, method: Any) -> Any:
    if not isinstance(returned, Mapping):
        raise WrongReturn(returned, "a dict of values to log")
    return returned


def _ppo_loss(returned: Any, batch: Any, method: Any) -> Any:
    _require_pair(returned, "loss, UpdateInfo")
    loss, info = returned
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise WrongReturn(loss, "a tensor of shape (), such as a mean", "the loss")
    if not (isinstance(info, Mapping) or hasattr(info, "scalars")):
        raise WrongReturn(info, "an UpdateInfo", "its second value")
    return returned


_CHECKS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "actor_loss": _actor_loss,
    "imitation_loss": _one_for_each_row,
    "value_loss": _one_for_each_row,
    "advantage_weights": _one_for_each_row,
    "estimate": _estimate,
    "targets": _targets,
    "critic_loss": _critic_loss,
    "update_actor": _update_actor,
    "loss": _ppo_loss,
}
"""Each takes what the method returned, its first argument and the method, and gives the value to go on with."""
