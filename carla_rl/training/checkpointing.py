"""Saves a run's shared memory to checkpoints, and restores it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from carla_rl.agents import serialization
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.errors import CarlaRLError
from carla_rl.files import write_bytes
from carla_rl.runs import code_copy
from carla_rl.runs.checkpoints import Checkpoint, Checkpoints
from carla_rl.runs.env_spec import EnvSpec, env_spec_from
from carla_rl.runs.folder import RunFolder
from carla_rl.training.config.schema import CheckpointConfig
from carla_rl.training.shared_state import SharedState
from carla_rl.user_code import Reference

LEARNER_FILE = "learner.safetensors"
POLICY_FILE = "policy.safetensors"
ACTOR_FILE = "actor-{}.safetensors"


class Checkpointer:
    def __init__(
        self,
        config: CheckpointConfig,
        folder: RunFolder,
        shared: SharedState,
        config_toml: str,
        say: Callable[[str], None],
    ) -> None:
        """`config_toml` is the text that the folder's config.toml gets."""
        self._config = config
        self._folder = folder
        self._shared = shared
        self._config_toml = config_toml
        self._say = say
        self._checkpoints = Checkpoints(folder.checkpoints, config.keep, say)
        self._saved_at = time.monotonic()
        self._numbered_policy_step = 0
        self._code: dict[str, Reference] = {}  # the user's, known from `restore` on
        self.actor_states: list[bytes] = []  # the episodes under way in a serial run

    @property
    def has_checkpoint(self) -> bool:
        return any(self._folder.checkpoints.glob("*.zip"))

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._saved_at + self._config.seconds

    def restore(self, policy_spec: PolicySpec, env_spec: EnvSpec, with_actor_states: bool) -> dict[str, Any]:
        """Fills the shared memory from the newest checkpoint, and returns its `state`. That is empty for a new run."""
        self._code = policy_spec.code
        for note in code_copy.describe_changes(self._folder.config.parent, self._code):
            self._say(note)
        checkpoint = self._checkpoints.newest()
        if checkpoint is None:
            self._start_from_scratch()
            return {}
        shared = self._shared
        files = checkpoint.parts
        _, policy_notes = serialization.decode("policy", files[POLICY_FILE], "the checkpoint")
        self._check_compatible(policy_notes, policy_spec, env_spec)
        replay_is_exact = self._checkpoints.fill(shared.replay, checkpoint)
        shared.snapshot.publish(files[LEARNER_FILE])
        shared.policy.publish(files[POLICY_FILE])
        _, learner_notes = serialization.decode("learner", files[LEARNER_FILE], "the checkpoint")
        shared.updates = learner_notes["updates"]
        if with_actor_states and replay_is_exact and ACTOR_FILE.format(0) in files:
            self.actor_states = [files[ACTOR_FILE.format(i)] for i in range(len(shared.replay.shards))]
        at_step = "" if shared.is_offline else f"step {shared.steps:,} and "
        self._say(f"Resuming at {at_step}update {shared.updates:,}, with {shared.replay.size:,} transitions in replay.")
        self._saved_at = time.monotonic()
        self._numbered_policy_step = shared.steps
        return checkpoint.state

    def save(self, state: dict[str, Any]) -> bool:
        """Writes a checkpoint and the last policy, from shared memory alone. False if there is nothing to save yet."""
        shared = self._shared
        if not shared.snapshot.version:
            return False
        _, snapshot = shared.snapshot.read()
        _, policy = shared.policy.read()
        files = {LEARNER_FILE: snapshot, POLICY_FILE: policy}
        for i, actor_state in enumerate(self.actor_states):
            files[ACTOR_FILE.format(i)] = actor_state
        self._checkpoints.save(Checkpoint(state, files), shared.replay, self._config.replay)
        write_bytes(self._folder.last, policy)
        self.write_config()  # only now, so that changes which a resumed run could not work with are not kept
        self._saved_at = time.monotonic()
        return True

    def save_numbered_policy_if_due(self) -> None:
        """Applies checkpoint.snapshot_every."""
        every = self._config.snapshot_every
        if not every or not self._shared.policy.version:
            return
        steps = self._shared.steps
        if steps // every > self._numbered_policy_step // every:
            self._numbered_policy_step = steps
            _, policy = self._shared.policy.read()
            write_bytes(self._folder.last.with_stem(f"step-{steps // every * every:09d}"), policy)

    def _start_from_scratch(self) -> None:
        folder = self._folder
        if folder.last.exists():
            raise CarlaRLError(
                f"{folder.path} has no checkpoint to go on from, and starting over would lose its results. Put its "
                f"checkpoints/ folder back, or start a new run with --config {folder.config}."
            )
        if folder.config.exists():
            self._say("The run was stopped before its first checkpoint, so it starts again from step 0.")
        self.write_config()

    def _check_compatible(self, policy_notes: Mapping[str, Any], policy_spec: PolicySpec, env_spec: EnvSpec) -> None:
        """Compares with the checkpoint rather than with config.toml, which may have been edited."""
        stored_env_spec = env_spec_from(policy_notes)
        before = _fixed_settings(PolicySpec.from_notes(policy_notes), stored_env_spec)
        now = _fixed_settings(policy_spec, env_spec)
        for key, value in before.items():
            if value != now.get(key):
                raise CarlaRLError(
                    f"{key} cannot change when a run is resumed; it was {value}. Undo that, or start a new run."
                )
        stored_task = stored_env_spec.as_config().get("task", {})
        task = env_spec.as_config().get("task", {})
        if any(stored_task.get(key) != task.get(key) for key in ("reward", "endings")):
            self._say("Note: the reward or endings have changed, and replay keeps what the old ones paid.")

    def write_config(self) -> None:
        code_copy.write_copies(self._folder.config.parent, self._code)
        write_bytes(self._folder.config, self._config_toml.encode())


def _fixed_settings(policy_spec: PolicySpec, env_spec: EnvSpec) -> dict[str, Any]:
    """What the stored networks and transitions depend on."""
    policy_spec = policy_spec.by_class_names()
    return {
        "algo": policy_spec.algo,
        "agent.network": policy_spec.network,
        "agent.observation": policy_spec.observation,
        **env_spec.fixed_settings(),
        "the environment's observation or action": policy_spec.space_spec,
    }
