"""Who drives: a scripted driver or a policy, with the task whose observations and actions it knows."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from carla_rl.env.config.files import read_task
from carla_rl.env.config.task import TaskConfig, kind_type
from carla_rl.env.core import EnvCore
from carla_rl.env.tasks import TASK_KINDS
from carla_rl.env.tasks.route.task import RouteTask
from carla_rl.errors import CarlaRLError
from carla_rl.runs.env_spec import GENERATED_ONLY, ROUTES_TASK
from carla_rl.runs.trust_code import modules_named_in
from carla_rl.sim.config import SensorConfig

if TYPE_CHECKING:
    from carla_rl.agents.policy.policy import Policy

YIELDS = {"expert": True, "heedless": False}


class Driver:
    def __init__(self, source: str | os.PathLike[str] | Policy, trust_code: bool, how_to_trust: str) -> None:
        """`how_to_trust` tells the user how to set `trust_code`."""
        self._policy: Policy | None = None
        self._yields = True
        if isinstance(source, str) and source.lower() in YIELDS:
            self._yields = YIELDS[source.lower()]
            self.task = TaskConfig.parse(read_task(ROUTES_TASK))
            return

        self._policy = _as_policy(source, trust_code, how_to_trust)
        name = source if isinstance(source, (str, os.PathLike)) else "the policy"
        self.task = _task_of(self._policy._notes, str(name), trust_code, how_to_trust)

    @property
    def sensors(self) -> dict[str, SensorConfig]:
        """Those that it needs on the vehicle, by name."""
        return self.task.sensors()

    def reset(self) -> None:
        if self._policy is not None:
            self._policy.reset()

    def act(self, core: EnvCore) -> np.ndarray:
        """(1, 2), rounded to float32 as an environment's actions are."""
        if self._policy is None:
            return core.kind.expert_actions(core.state, self._yields).astype(np.float32).astype(float)
        return core.kind.action_set.decode(self._policy(core.observe()), (1,))


def _as_policy(source: Any, trust_code: bool, how_to_trust: str) -> Policy:
    from carla_rl.agents.policy.policy import Policy, decode_policy
    from carla_rl.runs.policy_files import read_policy

    if isinstance(source, (str, os.PathLike)):
        path, data = read_policy(source)
        return decode_policy(data, str(path), trust_code, how_to_trust)
    if not isinstance(source, Policy):
        raise CarlaRLError(
            f"cannot drive with a {type(source).__name__}. Give 'expert', a shipped policy's name, a run folder, a "
            "policy file, or what carla_rl.load_policy returns."
        )
    return Policy(source._network, source._policy_spec, source._notes)  # each vehicle has a history of its own


def _task_of(notes: Any, name: str, trust_code: bool, how_to_trust: str) -> TaskConfig:
    if "task" not in notes:
        raise CarlaRLError(f"{name} was trained on {notes['env']['id']}. Give a policy of a driving task.")
    values = dict(notes["task"])
    if not values.get("extra_observations"):  # its rewards and scenarios play no part here
        values.update(plugins=(), reward=read_task(ROUTES_TASK)["reward"] if "drive" in values else {})
    modules = modules_named_in({"task": values})
    if modules and not trust_code:
        raise CarlaRLError(f"{name} would import the module '{modules[0]}'. To allow that, {how_to_trust}.")
    if "drive" in values:
        values["drive"] = {**values["drive"], "routes_file": "", "route_ids": "", **GENERATED_ONLY}
    _check_follows_routes(notes["task"], name)
    return TaskConfig.parse(values)


def _check_follows_routes(values: Any, name: str) -> None:
    tables = [table for table in TASK_KINDS if values.get(table) is not None]
    kind = kind_type(tables[0] if tables else None)
    if not issubclass(kind, RouteTask) or kind.num_agents > 1:
        raise CarlaRLError(
            f"{name} was trained on {values['name']}, and cannot follow a route alone. Give a policy of a task with "
            "routes, such as Drive or Town."
        )
