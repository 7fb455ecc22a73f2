"""The user's functions that are given each evaluation of a run."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from carla_rl.errors import CarlaRLError
from carla_rl.training.runtime.interrupts import Interrupts

Callback = Callable[[dict[str, Any]], object]


class Callbacks:
    """An exception in one stops the run as Ctrl-C does, at a point where it can be saved, and is kept in `error`."""

    def __init__(
        self,
        functions: Sequence[Callback],
        interrupts: Interrupts,
        callers_state: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self._functions = functions
        self._interrupts = interrupts
        self._callers_state = callers_state
        self.stop_requested = False
        self.error: BaseException | None = None

    def call(self, evaluation: Mapping[str, Any]) -> None:
        """Each gets its own copy, as evals.jsonl holds it."""
        if not self._functions or self.error is not None:
            return
        text = json.dumps(evaluation)
        try:
            with self._callers_state(), self._interrupts.ctrl_c_as_before():
                for function in self._functions:
                    self.stop_requested |= _is_true(function(json.loads(text)))
        except BaseException as error:
            self.error = error
            self._interrupts.request_stop()


def checked(callbacks: Callback | Iterable[Callback] | None) -> list[Callback]:
    if callbacks is None:
        return []
    functions: list[Any] = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for function in functions:
        if not callable(function):
            raise CarlaRLError(
                f"a callback is a function that takes an evaluation's dict; got {function!r}. Write it as in "
                'callbacks=[lambda evaluation: evaluation["success_rate"] > 0.9].'
            )
    return functions


def _is_true(result: Any) -> bool:
    """Also numpy's and torch's True, but no other value: a lambda returns whatever `file.write` does."""
    if getattr(result, "ndim", None) == 0:
        result = result.item()
    return result is True
