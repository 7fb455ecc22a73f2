"""Finds the environment that a foreign policy fits: its own if it knows one, and else by its spaces."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gymnasium.vector import VectorEnv

from carla_rl.env.config.files import read_task
from carla_rl.env.obs import OBSERVATIONS
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation import drivers
from carla_rl.evaluation.drivers import DriverChoice, EnvRequest
from carla_rl.evaluation.foreign import inputs
from carla_rl.evaluation.foreign.base import ForeignDriver, ForeignPolicy, Space
from carla_rl.runs.env_spec import EnvSpec, TaskEnvSpec
from carla_rl.settings import merge

GOAL_TASK = "Park"  # the default for a policy that takes goals


def choose(policy: ForeignPolicy, request: EnvRequest, reload: Callable[[], Any] | None) -> DriverChoice:
    """`reload` gives the policy in another process, if that is possible."""
    if policy.notes:
        if policy.kind == "sb3":  # its task is running in this process already
            request = request._replace(trust_code=True)
        env_spec, warnings = drivers.stored_env(policy.notes, policy.label, request)
        policy.warnings += warnings
    else:
        env_spec = _infer_env(policy, request)
    observation_space, action_space = _spaces(env_spec)
    if policy.fit(observation_space) is None:
        raise _misfit(policy, env_spec)
    is_driving_task = isinstance(env_spec, TaskEnvSpec)
    policy.prepare(observation_space, action_space, is_driving_task)
    digest = policy.digest
    if digest and policy.normalizer:
        digest = f"{digest} {policy.normalizer.digest}" if policy.normalizer.digest else None
    return DriverChoice(
        env_spec,
        _DriverFactory(policy, reload),
        caption=policy.label,
        label="test",
        digest=digest,
        other_split_towns=drivers.other_split_towns(policy.notes, env_spec) if policy.notes else frozenset(),
        about={"kind": policy.kind, "label": policy.label, "algo": policy.notes.get("algo"), "steps": policy.steps},
        is_batched=policy.is_batched,
        can_be_pickled=reload is not None,
        may_read_files=policy.may_read_files,
    )


def _spaces(env_spec: EnvSpec) -> tuple[Space, Space]:
    if isinstance(env_spec, TaskEnvSpec):
        task = env_spec.task
        return task.observation_builder(task).space(), task.kind.action_set.space()
    with contextlib.closing(env_spec.env.make()) as env:
        return env.observation_space, env.action_space


def _infer_env(policy: ForeignPolicy, request: EnvRequest) -> EnvSpec:
    """What the user set is kept. Of the rest, `actions` and `obs` follow the policy."""
    if "env" in request.named:
        return request.env_spec()
    if not request.named and not request.routes and "desired_goal" in (policy.shapes or {}):
        request = request._replace(named={"task": read_task(GOAL_TASK)})
    if policy.is_discrete:
        request = _with_default(request, actions="discrete")
    candidates = [request.env_spec(), *_with_other_observations(request, _lists_for(policy))]
    fits = [(policy.fit(_spaces(env_spec)[0]), env_spec) for env_spec in candidates]
    frames = [(fit.frames, place) for place, (fit, _) in enumerate(fits) if fit]
    return candidates[min(frames)[1] if frames else 0]


def _with_default(request: EnvRequest, **settings: Any) -> EnvRequest:
    return request._replace(changes=merge({"task": settings}, request.changes))


def _lists_for(policy: ForeignPolicy) -> list[str]:
    """The lists of observations that have the keys which the policy takes."""
    names = [name for name in OBSERVATIONS if name in (policy.shapes or {})]
    return [",".join(names), ",".join([*names, "vector"])] if names else []


def _with_other_observations(request: EnvRequest, lists: Sequence[str] = ()) -> Iterator[EnvSpec]:
    for name in (*OBSERVATIONS, *lists):
        with contextlib.suppress(CarlaRLError):  # the task does not offer it
            yield _with_default(request, obs=name).env_spec()


def _misfit(policy: ForeignPolicy, env_spec: EnvSpec) -> CarlaRLError:
    takes = f"{policy.label} takes {inputs.describe(policy.shapes or {})}"
    if not isinstance(env_spec, TaskEnvSpec):
        given = inputs.describe(inputs.shapes_of(_spaces(env_spec)[0]))
        return CarlaRLError(
            f"{takes}, and {env_spec.name} gives {given}. Give the --env that it was trained on, or a function that "
            "changes the observation as its wrappers did."
        )
    offers = _offers({"task": env_spec.task.as_dict()})
    lines = [f"  --obs {name}: {inputs.describe(inputs.shapes_of(space))}" for name, space in offers.items()]
    return CarlaRLError(
        "\n".join(
            [
                f"{takes}, which {env_spec.name} does not give with --obs {env_spec.task.obs_text}. It has:",
                *lines,
                "Give the --task and --obs that it was trained with, and any changes such as --set task.view.size=N; "
                "or --env for another environment. If a wrapper changed the observation, give a function that does.",
            ]
        )
    )


def _offers(named: Mapping[str, Any]) -> dict[str, Space]:
    """The space of each observation of a task."""
    env_specs = _with_other_observations(EnvRequest(named, {}))
    return {each.task.obs_text: _spaces(each)[0] for each in env_specs if isinstance(each, TaskEnvSpec)}


class _DriverFactory:
    """It is pickled without the policy, which a worker loads for itself."""

    def __init__(self, policy: ForeignPolicy, reload: Callable[[], Any] | None) -> None:
        self._policy: ForeignPolicy | None = policy
        self._reload = reload

    def __getstate__(self) -> dict[str, Any]:
        return {"_policy": None, "_reload": self._reload}

    def __call__(self, env: Any) -> ForeignDriver:
        if self._policy is None:
            assert self._reload is not None
            policy: ForeignPolicy = self._reload()
            if isinstance(env, VectorEnv):
                policy.prepare(env.single_observation_space, env.single_action_space, is_driving_task=True)
            else:
                policy.prepare(env.observation_space, env.action_space, is_driving_task=False)
            self._policy = policy
        return self._policy.make_driver(env)
