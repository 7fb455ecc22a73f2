"""What a kind of task decides. No other file asks which kind it has."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from carla_rl.env import rewards, termination
from carla_rl.env.action_sets import ACTION_SETS
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.obs.features import Feature
from carla_rl.env.route_set import RouteSet
from carla_rl.env.state import EnvState, Infraction
from carla_rl.env.tasks import pace
from carla_rl.errors import CarlaRLError
from carla_rl.roads.town import Town
from carla_rl.sim.scene import ActorCounts

if TYPE_CHECKING:
    from carla_rl.env.tasks.drive.player import ScenarioPlayer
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
        self.action_set = ACTION_SETS[task.actions]

    @classmethod
    def with_files(cls, folder: Path, values: Mapping[str, Any]) -> dict[str, Any]:
        """Values that have its table, with that table's paths counted from `folder` and what follows from the files."""
        return dict(values)

    def check(self) -> None:  # noqa: B027
        """Raises a ValueError for any other settings that do not fit this kind."""

    def fixed_settings(self) -> dict[str, Any]:
        """Its own settings that stored transitions depend on, which cannot change when a run is resumed."""
        return {}

    def seconds_held_up(self, state: EnvState) -> np.ndarray:
        """For `obs="objects"`, where waiting can change what the ego should do: for how long it has been slow."""
        return np.zeros(len(state.frenet))

    # Starts

    def actor_counts(self) -> ActorCounts:
        return self.task.traffic.actor_counts

    def town_for(self, route: int | None, generator: np.random.Generator) -> str | None:
        """Where a single environment is to drive that route, or a random one. None leaves it where it is."""
        return None

    @abc.abstractmethod
    def make_routes(self, town: Town) -> RouteSet:
        """Raises a CarlaRLError if the town has no place for the task."""

    def make_scenarios(self, state: EnvState) -> ScenarioPlayer | None:
        """What moves the other road users in place of the traffic model, if anything does."""
        return None

    @abc.abstractmethod
    def draw_starts(
        self, state: EnvState, worlds: np.ndarray, generators: Sequence[np.random.Generator], evaluating: bool
    ) -> np.ndarray:
        """Sets `state.frenet` for these worlds, and returns each ego's START. `generators` has one for each of them."""

    def start_routes(self, state: EnvState, worlds: np.ndarray, numbers: Sequence[int]) -> np.ndarray:
        """As `draw_starts`, at rest at the start of the routes of these numbers."""
        raise CarlaRLError(f"{self.task.name} has no numbered routes. Leave out the reset option 'route'.")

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

    def may_wait(self, state: EnvState) -> np.ndarray:
        """Whether a car has a reason to be slower than its target."""
        return state.is_yielding

    @abc.abstractmethod
    def update_endings(self, state: EnvState) -> None:
        """Sets `state.ending` after a step."""

    def reward_fn(self) -> rewards.RewardFn:
        preset = self.task.reward.preset
        reward = rewards.PRESETS[preset] if preset != "progress" else self._progress_reward
        return rewards.with_extra_terms(reward, self.task)

    def _progress_reward(self, state: EnvState) -> rewards.Terms:
        at_fault = (state.ending > 0) & (state.ending != termination.HALTED)
        if at_fault.any():
            at_fault &= ~self.succeeded(state)
        return rewards.progress(state, at_fault)

    def cost(self, state: EnvState) -> np.ndarray:
        """1.0 after a step with a collision, a run signal or the car off its corridor; else 0.0, as after a reset."""
        is_unsafe = np.logical_or(state.scene.collided, state.signal_violation) | self.is_off_corridor(state)
        return np.logical_and(is_unsafe, state.steps).astype(float)

    def is_off_corridor(self, state: EnvState) -> np.ndarray:
        """Whether the car is outside the area in which the task lets it drive."""
        return np.abs(state.frenet["lateral"]) > self.task.endings.max_offset

    # Endings

    def terminated(self, state: EnvState) -> np.ndarray:
        """Every other ending truncates."""
        return termination.failed(state)

    def finished(self, state: EnvState) -> np.ndarray:
        """Whether the episode has ended in a way that is a success at the right speed."""
        return state.ending == termination.GOAL

    @abc.abstractmethod
    def succeeded(self, state: EnvState) -> np.ndarray: ...

    def failure_reasons(self, state: EnvState) -> np.ndarray:
        """Why each episode was no success, as objects: its ending, `stop_sign`, `too_slow` or `too_fast`; else None."""
        reasons = np.array(termination.NAMES, object)[state.ending]
        ran_sign = (state.ending == termination.RED_LIGHT) & (state.signal_violation == Infraction.STOP_SIGN)
        reasons[ran_sign] = "stop_sign"
        finished = self.finished(state)
        reasons[finished] = "too_slow"
        reasons[finished & pace.too_fast(state)] = "too_fast"
        reasons[self.succeeded(state) | (state.ending == 0)] = None
        return reasons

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
