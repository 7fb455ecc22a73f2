"""What every foreign policy has, and the driver that it makes."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.foreign import inputs
from carla_rl.evaluation.foreign.vec_normalize import Normalizer

Space = spaces.Space[Any]


class ForeignPolicy(abc.ABC):
    kind: ClassVar[str]  # in evaluation.json
    is_batched: ClassVar[bool] = True
    """Whether it can drive many worlds at once, because it has no memory but what its driver keeps for each."""

    def __init__(self, label: str) -> None:
        self.label = label  # such as its file's name without the suffix
        self.digest: str | None = None  # None for what exists only in memory
        self.may_read_files = False  # such as its weights, which `digest` then leaves out
        self.steps: int | None = None  # of its training
        self.notes: Mapping[str, Any] = {}  # its `task` or `env`, if it knows that
        self.shapes: inputs.Shapes | None = None  # of one observation, if it says so
        self.action_space: Space | None = None
        self.normalizer: Normalizer | None = None
        self.warnings: list[str] = []  # it may add some as it drives

    def fit(self, observation_space: Space) -> inputs.Fit | None:
        """How it takes these observations, or None if it cannot."""
        return inputs.Fit() if self.shapes is None else inputs.fit(self.shapes, observation_space)

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.action_space, spaces.Discrete)

    def prepare(self, observation_space: Space, action_space: Space, is_driving_task: bool) -> None:
        """Called before it drives, with observations that fit. Raises if it would be scored wrongly."""
        own = self.action_space
        if own is not None and not _same_actions(own, action_space):
            fix = "If a wrapper changed them in training, give a function that does the same."
            if is_driving_task and self.is_discrete != isinstance(action_space, spaces.Discrete):
                fix = f"Give --actions {'discrete' if self.is_discrete else 'continuous'}."
            raise CarlaRLError(f"{self.label} gives actions in {own}, and the environment takes {action_space}. {fix}")

    @abc.abstractmethod
    def make_driver(self, env: Any) -> ForeignDriver: ...

    def finish(self) -> None:  # noqa: B027 (most have nothing to do)
        """Called after the last episode."""

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)


def _same_actions(own: Space, other: Space) -> bool:
    """A Box's dtype makes no difference."""
    if isinstance(own, spaces.Box) and isinstance(other, spaces.Box) and own.shape == other.shape:
        return np.allclose(own.low, other.low) and np.allclose(own.high, other.high)
    return own == other


class ForeignDriver(abc.ABC):
    """Drives a task's vector environment with `act_in`, and another Gymnasium environment when it is called."""

    def __init__(self, label: str, env: Any) -> None:
        self._label = label
        self._is_driving_task = isinstance(env, VectorEnv)
        if self._is_driving_task:
            self.observation_space = env.single_observation_space
            self.action_space = env.single_action_space
        else:
            self.observation_space = env.observation_space
            self.action_space = env.action_space
        self.episode_start = np.ones(env.num_envs if self._is_driving_task else 1, bool)

    def reset(self, mask: Any = None) -> None:
        self.episode_start |= True if mask is None else np.asarray(mask, bool)

    def act_in(self, observation: Any, rows: np.ndarray) -> np.ndarray:
        """A batch of actions, in which only those of a mask of rows have a meaning."""
        is_discrete = isinstance(self.action_space, spaces.Discrete)
        actions = np.zeros((len(rows), *self.action_space.shape), int if is_discrete else float)
        if rows.any():
            actions[rows] = self._act_in(observation, np.flatnonzero(rows).tolist())
        return actions

    @abc.abstractmethod
    def _act_in(self, observation: Any, rows: list[int]) -> list[Any]:
        """The checked action of each of these rows."""

    @abc.abstractmethod
    def __call__(self, observation: Any) -> Any: ...

    def checked(self, action: Any) -> Any:
        """One action, in the form that the environment takes."""
        space = self.action_space
        if space.shape is None:  # a Dict or the like, which the environment has to judge
            return action
        if hasattr(action, "detach"):
            action = action.detach().cpu()
        try:
            array = np.asarray(action)
        except (TypeError, ValueError):
            array = np.asarray(None)
        if array.dtype.kind not in "biuf":
            is_pair = isinstance(action, tuple) and len(action) == 2
            hint = " If that is what `predict` returns, return its first part alone." if is_pair else ""
            raise self._bad_action(f"{action!r:.200}", hint)
        if array.shape != space.shape:
            raise self._bad_action(f"an action of shape {array.shape}", self._hint_for(array))
        if not np.isfinite(array).all():
            raise self._bad_action(f"the action {array}, which is NaN or infinite")
        if isinstance(space, spaces.Box):
            return array if self._is_driving_task else array.astype(space.dtype)
        whole = array.astype(space.dtype)
        if (whole != array).any() or not space.contains(whole):
            raise self._bad_action(f"the action {array}")
        return whole.item() if whole.ndim == 0 else whole

    def _hint_for(self, array: np.ndarray) -> str:
        if not self._is_driving_task:
            return ""
        if isinstance(self.action_space, spaces.Discrete):
            return " For a pedal and a steer, give --actions continuous." if array.shape == (2,) else ""
        return " For an index into the grid, give --actions discrete." if array.shape == () else ""

    def _bad_action(self, what: str, hint: str = "") -> CarlaRLError:
        expected = f"in {self.action_space}"
        if self._is_driving_task and isinstance(self.action_space, spaces.Box):
            expected = "of shape (2,): a pedal and a steer, each from -1 to 1"
        return CarlaRLError(f"{self._label} returned {what}. It must return one action {expected}.{hint}")


class BatchDriver(ForeignDriver):
    """For a policy that takes batches. Rows that need no action stay in the batch, so that each keeps its place."""

    @abc.abstractmethod
    def _predict(self, batch: inputs.Arrays) -> np.ndarray:
        """`episode_start` marks the rows in which this observation is the first."""

    def _act_in(self, observation: Any, rows: list[int]) -> list[Any]:
        return self._checked_rows(inputs.arrays_of(observation), rows)

    def __call__(self, observation: Any) -> Any:
        batch = {name: array[None] for name, array in inputs.arrays_of(observation).items()}
        return self._checked_rows(batch, [0])[0]

    def _checked_rows(self, batch: inputs.Arrays, rows: list[int]) -> list[Any]:
        actions = self._predict(batch)
        self.episode_start = np.zeros_like(self.episode_start)
        return [self.checked(actions[row]) for row in rows]
