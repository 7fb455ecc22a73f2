"""Turns each combination of --vary into the arguments of `train` and their config."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from carla_rl import cli
from carla_rl.agents.algorithms import ALGORITHMS, algorithm_class
from carla_rl.errors import CarlaRLError
from carla_rl.experiments.differences import experimental, flatten
from carla_rl.sweep import axes
from carla_rl.sweep.axes import Changes
from carla_rl.training.config import overrides
from carla_rl.training.config.flags import add_train_flags
from carla_rl.training.config.schema import Config, unused_keys
from carla_rl.user_code import Reference, is_reference, reference_to

_OTHER_ENV_FLAG = {"task": "env", "env": "task"}


@dataclasses.dataclass(frozen=True)
class Variant:
    changes: Changes  # less those that its algorithm has no use for
    arguments: list[str]  # of `train`
    config: Config

    @property
    def label(self) -> str:
        return axes.describe(self.changes)

    @property
    def trusts_code(self) -> bool:
        return "--trust-code" in self.arguments

    @property
    def code(self) -> dict[str, Reference]:
        """The user's algorithm and encoder, as a run's folder names them."""
        values = {"algo": self.config.algo, "encoder": self.config.agent.network.encoder}
        return {role: value for role, value in values.items() if isinstance(value, Reference)}

    def settings(self, varied: Sequence[str] = ()) -> dict[str, Any]:
        return experimental(flatten(self.config.as_dict()), varied)

    def explain(self, error: CarlaRLError) -> CarlaRLError:
        return _in_variant(self.changes, error)


class VariantMaker:
    """Lays changes over the flags that all variants share."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        self._parser = cli.Parser("carla-rl sweep")
        add_train_flags(self._parser)
        actions = [action for action in self._parser._actions if action.dest not in ("help", "out", "print_config")]
        self._actions = {action.dest: action for action in actions}
        self._flags = {name: flags[name] for name in self._actions}

    def make_all(self, combinations: Sequence[Changes], say: Callable[[str], None]) -> list[Variant]:
        """A setting that only some of the varied algorithms have is given to those alone."""
        keys = [*self._shared_keys(), *combinations[0]]
        lacked = {changes.get("algo"): self._lacked_keys(changes, keys) for changes in combinations}
        lacked_by_all = set.intersection(*lacked.values())  # these stay, to be refused
        for algo, own in lacked.items():
            own -= lacked_by_all
            if own:
                say(f"algo={algo} runs without {', '.join(sorted(own))}, which it does not have.")

        variants: list[Variant] = []
        for changes in combinations:
            left_out = lacked[changes.get("algo")]
            changes = {key: value for key, value in changes.items() if key not in left_out}
            if all(changes != variant.changes for variant in variants):
                variants.append(self.make(changes, left_out))
        _check_distinct(variants, list(combinations[0]))
        return variants

    def make(self, changes: Changes, left_out: set[str] | None = None) -> Variant:
        """Without `left_out`, every shared setting that its algorithm lacks is left out."""
        if left_out is None:
            left_out = self._lacked_keys(changes, self._shared_keys())
        flags = dict(self._flags)
        flags.update(dict.fromkeys(left_out & flags.keys()))
        flags["set"] = [text for text in flags["set"] if _key_of(text) not in {*changes, *left_out}]
        for key, value in changes.items():
            action = self._actions.get(key)
            if action is not None:
                flags[key] = None
            if not value:
                continue
            if action is None or action.nargs == 0:
                flags["set"].append(axes.as_assignment(key, value))
            else:
                flags[key] = axes.as_flag_value(value)
            if key in _OTHER_ENV_FLAG and _OTHER_ENV_FLAG[key] not in changes:
                flags[_OTHER_ENV_FLAG[key]] = None
        arguments = list(self._as_arguments(flags))
        try:
            parsed = self._parser.parse_args(arguments)
            return Variant(changes, arguments, overrides.new_config(vars(parsed), parsed.set))
        except CarlaRLError as error:
            raise _in_variant(changes, error) from None

    def _shared_keys(self) -> list[str]:
        """The settings that all variants are given, by --set or by a flag of the same name."""
        flags = [name for name in overrides.TOP_LEVEL_FLAGS if self._flags[name] is not None]
        return [*map(_key_of, self._flags["set"]), *flags]

    def _as_arguments(self, flags: Mapping[str, Any]) -> Iterator[str]:
        for name, value in flags.items():
            flag = self._actions[name].option_strings[0]
            if value is True:
                yield flag
            elif isinstance(value, list):
                yield from (f"{flag}={item}" for item in value)
            elif value is not None and value is not False:
                yield f"{flag}={value}"

    def _lacked_keys(self, changes: Changes, keys: Sequence[str]) -> set[str]:
        name = axes.as_flag_value(changes.get("algo", ""))
        if not is_reference(name) and name.lower() not in ALGORITHMS:
            return set()
        try:
            algorithm = algorithm_class(reference_to(name) if is_reference(name) else name.lower())
        except CarlaRLError as error:
            raise _in_variant({"algo": name}, error) from None
        lacked = set(unused_keys(algorithm))
        if not algorithm.SEPARATE_ACTORS:
            lacked.add("agent.network.separate")
        own = algorithm.CONFIG.model_fields
        return {key for key in keys if key in lacked or (key.startswith("agent.") and key.split(".")[1] not in own)}


def _key_of(assignment: str) -> str:
    return axes.current_key(assignment.partition("=")[0])


def _in_variant(changes: Changes, error: CarlaRLError) -> CarlaRLError:
    return type(error)(f"with {axes.describe(changes)}: {error}") if changes else error


def _check_distinct(variants: Sequence[Variant], varied: Sequence[str]) -> None:
    seen: dict[str, Variant] = {}
    for variant in variants:
        code = [reference.with_folder for reference in variant.code.values()]
        first = seen.setdefault(repr([variant.settings(varied), code]), variant)
        if first is not variant:
            raise CarlaRLError(
                f"the variants '{first.label}' and '{variant.label}' have the same settings. Leave out one of them, or "
                "the --set that overrides them."
            )
