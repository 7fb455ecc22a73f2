"""The teacher that labels an actor's steps. On a driving task it has observations of its own, of the same scene."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import iterate

from carla_rl.agents.policy.policy import decode_policy
from carla_rl.env.config.task import TaskConfig, policy_io_settings
from carla_rl.env.gym_env import DrivingVectorEnv
from carla_rl.env.simulation.task_view import TaskView
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.drivers import DriverChoice, EnvRequest, choose_driver
from carla_rl.evaluation.foreign import choice, loading
from carla_rl.evaluation.foreign.base import ForeignPolicy
from carla_rl.evaluation.routes.driving import act
from carla_rl.runs.datasets.episodes import from_env
from carla_rl.runs.env_spec import EnvSpec, TaskEnvSpec, Vector
from carla_rl.runs.policy_files import read_policy
from carla_rl.training.config.workers import TeacherConfig


class Teacher(Protocol):
    is_memoryless: bool  # if so, it need not be asked at every step

    def label(self, observation: Any, episode_start: np.ndarray) -> np.ndarray:
        """Its action in each world now, as the student would output it. `observation` is the student's."""


def check_teacher(config: TeacherConfig, env_spec: EnvSpec, warn: Callable[[str], None]) -> TeacherConfig:
    """Raises unless it can teach there. A policy of ours is read now, so that it stays the same throughout the run."""
    chosen = _choose(config, env_spec)
    for warning in chosen.warnings:
        warn(f"WARNING: the teacher: {warning}")
    if chosen.about["kind"] == "scripted" and not isinstance(env_spec, TaskEnvSpec):
        raise CarlaRLError(f"--teacher {config.source} drives only our tasks. For {env_spec.name}, give a policy.")
    if isinstance(env_spec, TaskEnvSpec) and _task_of(chosen).raw_steer != env_spec.task.raw_steer:
        own = str(_task_of(chosen).raw_steer).lower()
        raise CarlaRLError(
            f"the teacher {config.source} has task.raw_steer={own}, so its steering means something else than the "
            f"student's. Add --set task.raw_steer={own}."
        )
    if chosen.about["kind"] != "carla_rl":
        return config
    _, policy_file = read_policy(config.source)
    return dataclasses.replace(config, policy_file=policy_file)


def make_teacher(config: TeacherConfig, env_spec: EnvSpec, env: Vector) -> Teacher:
    if isinstance(env, DrivingVectorEnv):
        return _DrivingTeacher(_choose(config, env_spec), env_spec, env)
    assert isinstance(env, SyncVectorEnv)
    return _ExternalTeacher(config, env_spec, env)


def _choose(config: TeacherConfig, env_spec: EnvSpec) -> DriverChoice:
    """Its `env_spec` is the student's, with the teacher's own observation and actions."""
    named = env_spec.as_config()
    if "task" in named and not named["task"]["extra_observations"]:
        del named["task"]["extra_observations"]  # so that the teacher's bring their plugins
    request = EnvRequest(named, {}, trust_code=config.trust_code)
    try:
        if config.policy_file is None:
            policy = loading.load(config.source, config.trust_code)
        else:
            policy = decode_policy(config.policy_file, config.source, config.trust_code)
        if isinstance(policy, ForeignPolicy):
            return choice.choose(policy, request, None)
        return choose_driver(policy, request, seed=0)
    except CarlaRLError as error:
        raise type(error)(f"--teacher {config.source}: {error}") from None


def _task_of(chosen: DriverChoice) -> TaskConfig:
    assert isinstance(chosen.env_spec, TaskEnvSpec)
    return chosen.env_spec.task


class _DrivingTeacher:
    def __init__(self, chosen: DriverChoice, env_spec: EnvSpec, env: DrivingVectorEnv) -> None:
        task = _task_of(chosen)
        self._env = env
        self._space_spec = env_spec.space_spec()
        self.is_memoryless = chosen.about["kind"] == "scripted"
        is_same = policy_io_settings(task.as_dict()) == policy_io_settings(env.kind.task.as_dict())
        self._view = None if is_same else TaskView(env.core, task)
        self._driver = chosen.make_driver(self._view or env)

    def label(self, observation: Any, episode_start: np.ndarray) -> np.ndarray:
        env = self._env
        if self._view is not None:
            observation = self._view.observe()
        if hasattr(self._driver, "reset"):
            self._driver.reset(episode_start)
        pedal_and_steer = act(self._view or env, self._driver, observation, env.core.state.ending == 0)
        return from_env(self._space_spec, env.kind.action_set.encode(pedal_and_steer))


class _ExternalTeacher:
    """A driver for each environment, since one may remember its episode."""

    is_memoryless = False

    def __init__(self, config: TeacherConfig, env_spec: EnvSpec, env: SyncVectorEnv) -> None:
        self._observation_space = env.observation_space
        self._space_spec = env_spec.space_spec()
        self._drivers = [_choose(config, env_spec).make_driver(single) for single in env.envs]

    def label(self, observation: Any, episode_start: np.ndarray) -> np.ndarray:
        actions = []
        observations = iterate(self._observation_space, observation)
        for driver, own_observation, starts in zip(self._drivers, observations, episode_start, strict=True):
            if starts and hasattr(driver, "reset"):
                driver.reset()
            actions.append(driver(own_observation))
        return from_env(self._space_spec, actions)
