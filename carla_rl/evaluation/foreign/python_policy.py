"""A policy in Python: a function, or an object or class that is called or has SB3's `predict`.

It may remember anything in any way, so it drives one world, an episode after another.
"""

from __future__ import annotations

import copy
import inspect
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.foreign import inputs
from carla_rl.evaluation.foreign.base import ForeignDriver, ForeignPolicy, Space
from carla_rl.evaluation.foreign.calling import call_user_code


class PythonPolicy(ForeignPolicy):
    kind = "python"
    is_batched = False

    def __init__(self, label: str, policy: Any, make: Callable[[], Any] | None) -> None:
        """`make` is the class of `policy`, if that was what the user gave."""
        super().__init__(label)
        if not (callable(policy) or callable(getattr(policy, "predict", None))):
            raise CarlaRLError(
                f"cannot evaluate {label}, which is of type {type(policy).__name__}. Give a policy of ours, a path, "
                "an object with `predict`, or a function from one observation to one action."
            )
        self._policy = policy
        self._make = make
        self._shared: _Agent | None = None  # if several cars of a world share it
        if isinstance(space := getattr(policy, "observation_space", None), spaces.Space):
            self.shapes = inputs.shapes_of(space)
        if isinstance(space := getattr(policy, "action_space", None), spaces.Space):
            self.action_space = space

    def fit(self, observation_space: Space) -> inputs.Fit | None:
        """It gets observations as they are."""
        return inputs.Fit() if self.shapes in (None, inputs.shapes_of(observation_space)) else None

    def make_driver(self, env: Any) -> ForeignDriver:
        return _Driver(self, env)

    def agents(self, driver: ForeignDriver, hint: str) -> list[_Agent]:
        """One for each car of the driver's world."""
        policies = [self._policy, *(self._for_another_car() for _ in driver.episode_start[1:])]
        agents = [_Agent(self.label, policy, self._make, driver, hint) for policy in policies]
        if len(policies) > 1 and policies[1] is self._policy:
            self._shared = agents[0]
        return agents

    def _for_another_car(self) -> Any:
        if self._make:
            return call_user_code(self.label, self._make)
        if not _has_reset(self._policy):
            return self._policy
        try:
            other = copy.deepcopy(self._policy)
        except Exception:
            other = self._policy
        if other is self._policy:
            raise CarlaRLError(
                f"{self.label} has `reset`, so each of this task's cars needs its own, but it cannot be copied. "
                "Give a class, which is made once for each car."
            )
        return other

    def finish(self) -> None:
        if self._shared and not self._shared.repeats_first_action():
            self.warn(
                f"{self.label} drove all cars of a world in turn, and gave two actions for one observation. If it has "
                "a memory, the cars shared it and these scores are wrong: give a class, which is made for each car."
            )


def _has_reset(policy: Any) -> bool:
    return callable(getattr(policy, "reset", None))


def _keywords_of(function: Any) -> set[str]:
    """Those of SB3's `predict` that it takes."""
    keywords = {"state", "episode_start", "deterministic"}
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return keywords
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return keywords if takes_any else keywords & parameters.keys()


class _Agent:
    """The policy of one car."""

    def __init__(
        self, label: str, policy: Any, make: Callable[[], Any] | None, driver: ForeignDriver, hint: str
    ) -> None:
        self._label = label
        self._policy = policy
        self._make = make
        self._driver = driver
        self._hint = hint
        self._has_predict = callable(getattr(policy, "predict", None))
        self._keywords = _keywords_of(policy.predict) if self._has_predict else set()
        self._needs_batch = False
        self._state: Any = None
        self._first: tuple[Any, Any] | None = None  # an observation and its action

    def act(self, observation: Any, episode_start: bool) -> Any:
        if episode_start:
            self._begin_episode()
        if self._first is not None:
            return self._call(observation, episode_start)
        kept = copy.deepcopy(observation)
        action = self._first_call(observation)
        self._first = kept, copy.deepcopy(action)
        return action

    def repeats_first_action(self) -> bool:
        if self._first is None:
            return True
        observation, action = self._first
        return np.allclose(self._call(observation, episode_start=True), action)

    def _begin_episode(self) -> None:
        if _has_reset(self._policy):
            call_user_code(self._label, self._policy.reset)
        elif self._make:
            self._policy = call_user_code(self._label, self._make)

    def _first_call(self, observation: Any) -> Any:
        """SB3's `predict` takes one observation or a batch. Others with its signature may take only a batch."""
        try:
            return self._call(observation, episode_start=True)
        except CarlaRLError as error:
            if not self._has_predict:
                raise
            with_one = error
        self._needs_batch = True
        try:
            return self._call(observation, episode_start=True)
        except CarlaRLError:
            raise with_one from None

    def _call(self, observation: Any, episode_start: bool) -> Any:
        if not self._has_predict:
            return self._driver.checked(call_user_code(self._label, lambda: self._policy(observation), self._hint))
        offered = {
            "state": None if episode_start else self._state,
            "episode_start": np.array([episode_start]),
            "deterministic": True,
        }
        keywords = {name: offered[name] for name in self._keywords}
        given = _as_batch(observation) if self._needs_batch else observation
        action = call_user_code(self._label, lambda: self._policy.predict(given, **keywords), self._hint)
        if self._is_pair(action):
            action, self._state = action
        if self._needs_batch and _has_one_row(action):
            action = action[0]
        return self._driver.checked(action)

    def _is_pair(self, result: Any) -> bool:
        """Whether it is an action and a state, rather than an action of two numbers."""
        if not (isinstance(result, tuple) and len(result) == 2):
            return False
        return self._driver.action_space.shape != (2,) or not all(isinstance(part, numbers.Real) for part in result)


def _has_one_row(actions: Any) -> bool:
    return len(actions) == 1 if isinstance(actions, list) else tuple(getattr(actions, "shape", ()))[:1] == (1,)


def _as_batch(observation: Any) -> Any:
    if isinstance(observation, dict):
        return {key: _as_batch(value) for key, value in observation.items()}
    return np.asarray(observation)[None]


class _Driver(ForeignDriver):
    def __init__(self, policy: PythonPolicy, env: Any) -> None:
        super().__init__(policy.label, env)
        hint = ""
        if self._is_driving_task:
            given = inputs.describe(inputs.shapes_of(self.observation_space))
            hint = f"It was given {given}, as --obs is {env.kind.task.obs_text}."
        self._agents = policy.agents(self, hint)

    def _act_in(self, observation: Any, rows: list[int]) -> list[Any]:
        return [self._act(row, _row_of(observation, row)) for row in rows]

    def __call__(self, observation: Any) -> Any:
        return self._act(0, observation)

    def _act(self, row: int, observation: Any) -> Any:
        action = self._agents[row].act(observation, bool(self.episode_start[row]))
        self.episode_start[row] = False
        return copy.copy(action)  # the policy may write its next action into the same array


def _row_of(batch: Any, row: int) -> Any:
    return {key: value[row] for key, value in batch.items()} if isinstance(batch, dict) else batch[row]
