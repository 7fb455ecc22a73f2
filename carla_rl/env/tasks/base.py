"""What a kind of task decides. No other file asks which kind it has."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from carla_rl.env import rewards, termination
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.obs.features import Feature
from carla_rl.env.route_set import RouteSet
from carla_rl.env.state import EnvState
from carla_rl.errors import CarlaRLError
from carla_rl.roads.town import Town
from carla_rl.sim.scene import ActorCounts

if TYPE_CHECKING:
    from carla_rl.rendering.town import Camera


class TaskKind(abc.ABC):
    """The rules of one task. It keeps nothing but the task's settings: what changes is in an `EnvState`.

    Arrays have a row for each world of the batch.
    """

    # Settings

    Config: ClassVar[type[TaskConfig]] = TaskConfig
    """A subclass adds the kind's own table of settings as a field."""

    reserved_values: ClassVar[Mapping[str, str]] = {}
    """By dotted key, the values that this kind needs and no other may have."""

    example_task: ClassVar[str] = ""
    """A task file that has those values, for messages."""

    unsupported_settings: ClassVar[tuple[str, ...]] = ()
    """Those that must stay at their defaults."""

    # Traits

    num_agents: ClassVar[int] = 1
    """How many adjacent rows of a batch are learning cars in one world."""

    has_driving_score: ClassVar[bool] = False
    has_reverse_gear: ClassVar[bool] = False

    has_goals: ClassVar[bool] = False
    """Whether it is goal-conditioned, and so implements `judge_goals`."""

    tracks_route: ClassVar[bool] = True
    """Whether there is a lane and a speed to keep. If not, results show the distance to the goal instead."""

    goal_name: ClassVar[str] = "goal"

    ending_captions: ClassVar[Mapping[str, str]] = {}
    """What videos call those endings that mean something else here than on a route."""

    # Observation

    state_features: ClassVar[tuple[Feature, ...]] = ()
    """Numbers that end every observation."""

    vector_features: ClassVar[tuple[Feature, ...]] = ()
    """Numbers that only the vector observation gets."""

    def __init__(self, task: TaskConfig) -> None:
        self.task = task

    def check(self) -> None:  # noqa: B027
        """Raises a ValueError for any other settings that do not fit this kind."""

    def fixed_settings(self) -> dict[str, Any]:
        """Its own settings that stored transitions depend on, which cannot change when a run is resumed."""
        return {}

    # Starts

    def actor_counts(self) -> ActorCounts:
        return self.task.traffic.actor_counts

    @abc.abstractmethod
    def make_routes(self, town: Town) -> RouteSet:
        """Raises a CarlaRLError if the town has no place for the task."""

    @abc.abstractmethod
    def draw_starts(
        self, state: EnvState, worlds: np.ndarray, generators: Sequence[np.random.Generator], evaluating: bool
    ) -> np.ndarray:
        """Sets `state.frenet` for these worlds, and returns each ego's START. `generators` has one for each of them."""

    def after_reset(self, state: EnvState, worlds: np.ndarray) -> None:  # noqa: B027
        """Called last when these worlds begin an episode."""

    # A step, in the order of the calls

    def override_actions(self, state: EnvState, actions: np.ndarray) -> np.ndarray:
        """The actions to apply in place of the policy's."""
        return actions

    def adapt_controls(self, state: EnvState, controls: np.ndarray) -> None:  # noqa: B027
        """May change the egos' throttle, steer and brake, (worlds, 3), in place."""

    def update_safe_speed(self, state: EnvState) -> None:  # noqa: B027
        """May change `state.safe_speed` once the cars are located, after a step or a reset."""

    @abc.abstractmethod
    def update_endings(self, state: EnvState) -> None:
        """Sets `state.ending` after a step."""

    def reward_fn(self) -> rewards.RewardFn:
        return rewards.with_extra_terms(rewards.PRESETS[self.task.reward.preset], self.task)

    # Endings

    def terminated(self, state: EnvState) -> np.ndarray:
        """Every other ending truncates."""
        return termination.failed(state)

    @abc.abstractmethod
    def succeeded(self, state: EnvState) -> np.ndarray: ...

    def worlds_to_reset(self, state: EnvState) -> np.ndarray:
        return np.flatnonzero(state.ending)

    def judge_goals(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For hindsight relabelling: the reward of each pair of goals, and whether it terminates the episode."""
        raise CarlaRLError(f"{self.task.name} has no goals. Use a task with a [lot], such as Park.")

    # The expert, and drawing

    @abc.abstractmethod
    def expert_actions(self, state: EnvState, yields: bool) -> np.ndarray:
        """(worlds, 2). Unless it `yields`, the expert ignores other road users and signals."""

    @abc.abstractmethod
    def draw_background(
        self, town: Town, state: EnvState, row: int, size: tuple[int, int]
    ) -> tuple[np.ndarray, Camera]:
        """The town and the goal from above, as uint8 (height, width, 3), and the camera that it was drawn with.

        Import the drawing code in here: OpenCV is slow to load, and actors never draw.
        """
