"""One run of a sweep: what is left to do for it, and the arguments that do it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from carla_rl.agents.policy.policy import read_policy_spec
from carla_rl.errors import CarlaRLError
from carla_rl.experiments.stored_run import StoredRun, code_digest
from carla_rl.runs.policy_files import policy_notes
from carla_rl.runs.trust_code import modules_named_in
from carla_rl.sweep.variants import Variant
from carla_rl.training.config.data_paths import names_code
from carla_rl.user_code import is_reference

LOGS = "logs"


@dataclasses.dataclass(eq=False)
class SweepRun:
    variant: Variant
    seed: int
    name: str  # its --name
    stored: StoredRun
    trusted: bool  # whether the code in its folder may run, whatever it is
    failure: str = ""  # in this sweep

    @property
    def label(self) -> str:
        return ", ".join(filter(None, (self.variant.label, f"seed={self.seed}")))

    @property
    def output(self) -> Path:
        """The file that takes what its commands print."""
        return self.stored.path.parent / LOGS / f"{self.stored.path.name}.txt"

    @property
    def has_begun(self) -> bool:
        return self.stored.config.is_file()

    def test_scores(self, episodes: int) -> dict[str, Any] | None:
        """Those of a run that has nothing left to do."""
        test = self.stored.read_test() if self.stored.is_finished else None
        if test is None or (test["scores"]["episodes"], test.get("test_set", {}).get("seed", 0)) != (episodes, 0):
            return None
        return test["scores"]

    @property
    def has_other_code(self) -> bool:
        """Whether its folder holds or names code other than what the command names now."""
        if not self.has_begun:
            return False
        copies = {role: code_digest(reference) for role, reference in self.variant.code.items()}
        return not self._has_same_names() or self.stored.code_digests() != copies

    @property
    def takes_new_code(self) -> bool:
        """A run that failed goes on with the user's files as they are now, since they may have been corrected."""
        return self.stored.read_record().get("status") == "failed" and self._has_same_names()

    def _has_same_names(self) -> bool:
        return _code_names(self.stored.read_config()) == _code_names(self.variant.config.as_dict())

    def check_trust(self) -> None:
        if self.has_other_code and not self.trusted and not self.takes_new_code:
            raise CarlaRLError(
                f"{self.stored.path} began with other code than this command names. To finish it with its own copy, "
                "add --trust-code. To start it again with the present code, delete that folder."
            )

    def train_arguments(self) -> list[str]:
        path = self.stored.path.absolute()
        if not self.has_begun:
            self.stored.log.unlink(missing_ok=True)  # all that a run leaves if it is killed as it starts
            name = json.dumps(self.name, ensure_ascii=False)
            return [*self.variant.arguments, f"--out={path}", f"--set=seed={self.seed}", f"--set=name={name}"]
        arguments = [f"--resume={path}"]
        if self.takes_new_code:
            keys = {"algo": "algo", "encoder": "agent.network.encoder"}
            arguments += [f"--set={keys[role]}={code.with_folder}" for role, code in self.variant.code.items()]
        return [*arguments, *self._trust_flag()]

    def evaluate_arguments(self, episodes: int) -> list[str]:
        trust_flag = self._trust_flag() if self.trusted or self._policy_runs_only_named_code() else []
        return [*self.stored.test_arguments(episodes), *trust_flag]

    def _policy_runs_only_named_code(self) -> bool:
        """A policy file has its own copy of the code, of which a test runs the encoder and the modules."""
        notes = policy_notes(self.stored.path)
        encoder = read_policy_spec(notes, str(self.stored.path)).code.get("encoder")
        named = self.variant.code.get("encoder")
        if encoder is not None and (named is None or code_digest(encoder) != code_digest(named)):
            return False
        return set(modules_named_in(notes)) <= set(modules_named_in(self.variant.config.as_dict()))

    def _trust_flag(self) -> list[str]:
        """After `check_trust`, the folder's code is what the user has named on the command line, or has trusted."""
        return ["--trust-code"] if self.trusted or _code_names(self.variant.config.as_dict()) else []


def _code_names(config: Mapping[str, Any]) -> list[str]:
    teachers = [config["teacher"]] if names_code(config.get("teacher")) else []
    values = (config.get("algo"), config.get("agent", {}).get("network", {}).get("encoder"))
    return [*modules_named_in(config), *teachers, *(str(value) for value in values if is_reference(value))]
