"""Warns of whatever makes a comparison unfair."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from carla_rl.compare.groups import Group, by_budget
from carla_rl.compare.results import TEST, VALIDATION, Measurement
from carla_rl.experiments.differences import differing_keys, format_value, value_of

MAX_LISTED = 6
EPISODE_CONDITIONS = ("towns", "maps", "episodes", "seed", "routes", "Leaderboard rules")

Measured = Sequence[tuple[str, Measurement]]
"""Each with its group's name."""


def warnings_for(groups: Sequence[Group]) -> Iterator[str]:
    yield from _untested(groups)
    measured = [(group.name, measurement) for group in groups for measurement in group.measurements]
    for condition in ("task", "task version", "simulator"):
        yield from _differences(f"the runs differ in {condition}", _conditions(measured, condition))
    for split in (TEST, VALIDATION):
        yield from _episode_differences(split, [each for each in measured if each[1].split == split])
    yield from _rule_differences(measured)
    budgets = [(name, f"about {steps:,}") for steps, names in by_budget(groups).items() for name in names]
    yield from _differences("the groups differ in their training steps", budgets)
    releases = [(group.name, result.release) for group in groups for result in group.results]
    yield from _differences("the runs were made by different releases of carla_rl", releases)
    for group in groups:
        yield from _repeats(group)
        yield from _mixed_settings(group)
        copies = [(str(result.path), result.code) for result in group.results]
        yield from _differences(f"the runs of {group.name} were trained with different versions of your code", copies)


def listed(items: Iterable[Any]) -> str:
    texts = [str(item) for item in items]
    more = f"; and {len(texts) - MAX_LISTED} more" if len(texts) > MAX_LISTED else ""
    return "; ".join(texts[:MAX_LISTED]) + more


def _untested(groups: Sequence[Group]) -> Iterator[str]:
    remedy = "Add --test to score them on the test episodes."
    counted = [result for group in groups for result in group.results]
    untested = [result.path for result in counted if result.status == "finished" and not result.test]
    on_validation = [group.name for group in groups if group.split == VALIDATION]
    if untested and any(result.test for result in counted):
        yield f"these runs have no test scores, or only those of an earlier policy: {listed(untested)}. {remedy}"
    if 0 < len(on_validation) < len(groups):
        yield f"the table mixes test episodes with the validation episodes of {listed(on_validation)}."
    for group in groups:
        for result in group.left_out:
            if result.status == "finished" and result.validation:
                yield f"{result.path} is left out of {group.name}, whose others have only test scores. {remedy}"


def _conditions(measured: Measured, condition: str) -> list[tuple[str, Any]]:
    return [(name, measurement.conditions[condition]) for name, measurement in measured]


def _episode_differences(split: str, measured: Measured) -> Iterator[str]:
    has_same_towns = len({value for _, value in _conditions(measured, "towns")}) == 1
    for condition in EPISODE_CONDITIONS:
        if condition != "maps" or has_same_towns:
            yield from _differences(f"the {split} sets differ in their {condition}", _conditions(measured, condition))
    unknown = dict.fromkeys(name for name, each in measured if split == TEST and each.conditions["seed"] is None)
    if unknown and len(measured) > 1:
        yield f"the test set of {listed(unknown)} is not recorded, so it may differ. Run `evaluate` again to record it."


def _differences(what: str, values: Sequence[tuple[str, Any]]) -> Iterator[str]:
    """`values` has a group's name with each. None stands for one that is not known."""
    names: dict[Any, dict[str, None]] = collections.defaultdict(dict)
    for name, value in values:
        if value is not None:
            names[value][name] = None
    if len(names) > 1:
        yield f"{what}: {', '.join(f'{value} ({listed(own)})' for value, own in names.items())}."


def _rule_differences(measured: Measured) -> Iterator[str]:
    """Different tasks differ in their rules as a matter of course."""
    by_task = collections.defaultdict(list)
    for _, measurement in measured:
        if measurement.rules is not None:
            by_task[measurement.conditions["task"], measurement.conditions["task version"]].append(measurement.rules)
    for (task, _), all_rules in by_task.items():
        keys = differing_keys(all_rules)
        if keys:
            yield (
                f"the test sets or rewards differ, as {task} was scored under different settings: "
                f"{listed(_with_values(key, all_rules) for key in keys)}."
            )


def _with_values(key: str, all_settings: Sequence[Any]) -> str:
    values = dict.fromkeys(format_value(value_of(settings, key)) for settings in all_settings)
    return f"{key} ({', '.join(values)})"


def _repeats(group: Group) -> Iterator[str]:
    paths = collections.defaultdict(list)
    for result in group.results:
        if result.seed is not None:
            paths[f"seed {result.seed}"].append(result.path)
        elif result.digest:
            paths[f"the policy {result.label} ({result.digest[:8]})"].append(result.path)
    for what, own in paths.items():
        if len(own) > 1:
            yield (
                f"{group.name} repeats {what}: {listed(own)}. Each counts as a run, so its intervals are too narrow. "
                "Give one of them, or tell them apart with --name."
            )


def _mixed_settings(group: Group) -> Iterator[str]:
    all_settings = [result.settings for result in group.results if result.settings is not None]
    keys = differing_keys(all_settings)
    if keys:
        differences = listed(_with_values(key, all_settings) for key in keys)
        yield f"the runs named {group.name} are averaged, but differ in {differences}."
