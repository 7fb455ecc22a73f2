"""Works out from a Minari data set's metadata which environment it is of. It imports no module that the data names."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import pydantic
from gymnasium import spaces

from carla_rl.agents.spaces import SpaceSpec
from carla_rl.dataset.minari_export import METADATA_KEY
from carla_rl.env.config.external_env import ExternalEnvConfig
from carla_rl.env.config.files import load_task
from carla_rl.errors import CarlaRLError
from carla_rl.files import check_format
from carla_rl.provenance import provenance
from carla_rl.runs.datasets.index import FORMAT, Header, Index
from carla_rl.runs.env_spec import TaskEnvSpec
from carla_rl.runs.trust_code import check_trust

CREDITS = ("algorithm_name", "author", "code_permalink", "description", "minari_version", "requirements")
NO_SETTINGS = ("task", "town", "server", "mode", "warn", "render_mode")  # among the keywords of our environments

Warn = Callable[[str], None]


def header_of(source: Any, metadata: Mapping[str, Any], trust_code: bool, warn: Warn) -> Header:
    """`source` is a MinariDataset, and `metadata` its metadata.json."""
    about = {"id": source.spec.dataset_id, **{key: metadata[key] for key in CREDITS if key in metadata}}
    name = f"the Minari data set {about['id']}"
    actions = source.action_space
    if isinstance(actions, spaces.Box) and not actions.is_bounded():
        raise CarlaRLError(f"{name} has unbounded actions, and ours are stored from -1 to 1. Give its space bounds.")
    space_spec = SpaceSpec.of(source.observation_space, actions, {})
    if METADATA_KEY in metadata:
        header = _exported_header(metadata[METADATA_KEY], name)
        header = header.model_copy(update={"source": {**header.source, "minari": about}})
    else:
        env_spec = source.spec.env_spec
        environment = {}
        if env_spec is not None and env_spec.id.startswith("CarlaRL/"):
            task = _task(env_spec)
            check_trust(task.as_config(), name, trust_code)
            environment = task.notes()
            if _shapes(task.space_spec()) == _shapes(space_spec):  # otherwise a wrapper has changed them
                space_spec = task.space_spec()
        elif env_spec is not None:
            environment = {"env": _external_env(env_spec, warn).as_stored()}
        if env_spec is not None and env_spec.additional_wrappers:
            wrappers = ", ".join(wrapper.name for wrapper in env_spec.additional_wrappers)
            warn(f"{name} was recorded through {wrappers}, which `train` and `evaluate` will not apply.")
        header = Header(
            layout=space_spec.as_dict(),
            environment=environment,
            source={"minari": about},
            provenance=provenance(),
            has_costs=False,  # until an episode has had some
        )
    if _shapes(header.space_spec) != _shapes(space_spec):
        raise CarlaRLError(f"{name} observes {space_spec}, and was exported with {header.space_spec}. Export it again.")
    return header


def _shapes(space_spec: SpaceSpec) -> tuple[Any, ...]:
    return {field.name: field.shape for field in space_spec.fields}, space_spec.action_shape, space_spec.agents


def _exported_header(text: str, name: str) -> Header:
    try:
        stored = dict(json.loads(text))
        check_format(stored.get("format"), FORMAT, name)
        return Index.model_validate({**stored, "complete": False, "chunks": ()})
    except (TypeError, ValueError, pydantic.ValidationError):
        raise CarlaRLError(f"the entry '{METADATA_KEY}' in the metadata of {name} is damaged. Copy it again.") from None


def _task(env_spec: Any) -> TaskEnvSpec:
    """That of one of our own Gymnasium ids, with its keywords."""
    keywords = env_spec.kwargs
    changes = {key: value for key, value in keywords.items() if key not in NO_SETTINGS}
    if keywords.get("town"):
        changes["towns"] = [keywords["town"]]
    return TaskEnvSpec(load_task(keywords.get("task", env_spec.id), changes))


def _external_env(env_spec: Any, warn: Warn) -> ExternalEnvConfig:
    """With only what differs from the registered environment. One that is not registered is named with its package."""
    registered = gymnasium.registry.get(env_spec.id)
    env_id = env_spec.id
    package = str(env_spec.entry_point).partition(":")[0].partition(".")[0]
    if registered is None and package != "gymnasium":
        env_id = f"{package}:{env_id}"
    defaults = {"render_mode": env_spec.kwargs.get("render_mode"), **(registered.kwargs if registered else {})}
    options = {key: value for key, value in env_spec.kwargs.items() if (key, value) not in defaults.items()}
    for key in [key for key, value in options.items() if value is None]:
        warn(f"the option {key}=None of {env_spec.id} is left out, since a run's config cannot hold it.")
        del options[key]
    has_own_limit = registered is None or registered.max_episode_steps != env_spec.max_episode_steps
    max_steps = env_spec.max_episode_steps if has_own_limit else None
    return ExternalEnvConfig.parse({"id": env_id, "options": options, "max_steps": max_steps})
