"""Moves a run's shared memory into checkpoints, and back."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from carla_rl.agents import serialization
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.env.config.task import TaskConfig, policy_io_settings
from carla_rl.errors import CarlaRLError
from carla_rl.files import write_bytes
from carla_rl.runs.checkpoints import Checkpoint, Checkpoints
from carla_rl.runs.folder import RunFolder
from carla_rl.training.shared_state import SharedState

LEARNER = "learner.safetensors"
POLICY = "policy.safetensors"
ACTOR = "actor-{}.safetensors"


class Checkpointer:
    def __init__(self, folder: RunFolder, shared: SharedState, say: Callable[[str], None]) -> None:
        """Fills `shared` from the folder's newest checkpoint, if it has one."""
        self._folder = folder
        self._shared = shared
        self._say = say
        self._config = shared.plan.config
        self.actor_states: list[bytes] = []  # the episodes under way in a serial run
        self.resumed: dict[str, Any] = {}  # that checkpoint's state
        self._checkpoints = Checkpoints(folder.checkpoints, self._config.checkpoint.keep, say)
        if checkpoint := self._checkpoints.newest():
            self._resume(checkpoint)
        elif folder.last.exists():
            raise CarlaRLError(
                f"{folder.path} has no checkpoint to go on from, and starting over would lose its results. Put its "
                f"checkpoints/ folder back, or start a new run with --config {folder.config}."
            )
        else:
            if folder.config.exists():
                say("The run was stopped before its first checkpoint, so it starts again from step 0.")
            self._write_config()
        self._saved_at = time.monotonic()
        self._numbered_at = shared.replay.steps

    def _resume(self, checkpoint: Checkpoint) -> None:
        shared = self._shared
        state = checkpoint.state
        parts = checkpoint.parts
        self._check_fit(serialization.decode("policy", parts[POLICY], "the checkpoint")[1])
        exact = self._checkpoints.fill(shared.replay, checkpoint)
        shared.snapshot.publish(parts[LEARNER])
        shared.policy.publish(parts[POLICY])
        shared.updates = serialization.decode("learner", parts[LEARNER], "the checkpoint")[1]["updates"]
        shared.began -= state["seconds"]
        if state["steps_per_update"] == self._config.collect.steps_per_update:
            shared.origin = tuple(state["origin"])
        else:  # a new ratio holds from here on, and owes nothing for the past
            shared.origin = (max(shared.replay.steps, shared.origin[0]), shared.updates)
        if exact and self._config.serial and ACTOR.format(0) in parts:
            self.actor_states = [parts[ACTOR.format(i)] for i in range(shared.plan.actors)]
        self.resumed = state
        self._say(
            f"Resuming at step {shared.replay.steps:,} and update {shared.updates:,}, "
            f"with {shared.replay.size:,} transitions in replay."
        )

    def _check_fit(self, learnt: dict[str, Any]) -> None:
        """Compares with the checkpoint rather than with config.toml, which may have been edited."""
        old = PolicySpec.from_notes(learnt)
        new = self._shared.plan.policy_spec
        task = TaskConfig.parse(learnt.get("task", {}))
        wanted = self._config.task or TaskConfig()
        senses = policy_io_settings(wanted.as_dict())
        for key, before, now in (
            ("algo", old.algo, new.algo),
            ("agent.network", old.network, new.network),
            ("agent.observation", old.observation, new.observation),
            *((f"task.{key}", value, senses.get(key)) for key, value in policy_io_settings(task.as_dict()).items()),
            ("task.lot", task.lot, wanted.lot),  # replay's goals and their rewards are in its terms
            ("the environment's observation or action", old.space_spec, new.space_spec),
        ):
            if before != now:
                raise CarlaRLError(
                    f"{key} cannot change when a run is resumed; it was {before}. Undo that, or start anew."
                )
        if (task.reward, task.endings) != (wanted.reward, wanted.endings):
            self._say("Note: the reward or endings have changed, and replay keeps what the old ones paid.")

    def _write_config(self) -> None:
        write_bytes(self._folder.config, self._config.as_toml().encode())

    @property
    def has_checkpoint(self) -> bool:
        return any(self._folder.checkpoints.glob("*.zip"))

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._saved_at + self._config.checkpoint.seconds

    def save(self, books: Mapping[str, Any]) -> bool:
        """Writes a checkpoint and the last policy, from shared memory alone. False if there is nothing to save yet."""
        shared = self._shared
        if not shared.snapshot.version:
            return False
        parts = {LEARNER: shared.snapshot.read()[1], POLICY: shared.policy.read()[1]}
        parts.update({ACTOR.format(i): state for i, state in enumerate(self.actor_states)})
        pace = {"origin": shared.origin, "steps_per_update": self._config.collect.steps_per_update}
        state = {"seconds": shared.seconds, **pace, **books}
        self._checkpoints.save(Checkpoint(state, parts), shared.replay, self._config.checkpoint.replay)
        write_bytes(self._folder.last, parts[POLICY])
        self._write_config()  # only now, so that changes which a resumed run could not work with are not kept
        self._saved_at = time.monotonic()
        return True

    def keep_numbered_policy(self) -> None:
        every = self._config.checkpoint.snapshot_every
        steps = self._shared.replay.steps
        policy = self._shared.policy
        if every and steps // every > self._numbered_at // every and policy.version:
            self._numbered_at = steps
            write_bytes(self._folder.last.with_stem(f"step-{steps // every * every:09d}"), policy.read()[1])
