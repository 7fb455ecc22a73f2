"""Puts the repeats of an experiment in one group, and decides which episodes its scores are from."""

from __future__ import annotations

import collections
import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

from carla_rl.compare.naming import names_for
from carla_rl.compare.results import TEST, VALIDATION, Measurement, Result, Warn
from carla_rl.compare.statistics import Estimate
from carla_rl.experiments.differences import differing_keys, value_of

BUDGET_TOLERANCE = 1.1  # a ratio; training overshoots its budget by up to a rollout


@dataclasses.dataclass
class Group:
    name: str
    results: list[Result]  # those that count
    split: str = TEST
    left_out: list[Result] = dataclasses.field(default_factory=list)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # its own, of those that differ among groups
    estimates: dict[str, Estimate] = dataclasses.field(default_factory=dict)
    former_name: str = ""  # before --rename
    formulas: set[str] = dataclasses.field(default_factory=set)  # each $...$ that --rename put in its name

    @property
    def measurements(self) -> list[Measurement]:
        """One for each result."""
        chosen = [result.test if self.split == TEST else result.validation for result in self.results]
        return [measurement for measurement in chosen if measurement is not None]

    @property
    def is_finished(self) -> bool:
        return all(result.status == "finished" for result in self.results)

    def values(self, score: str) -> list[float]:
        values = [measurement.scores.get(score, math.nan) for measurement in self.measurements]
        return [value for value in values if math.isfinite(value)]

    def condition(self, key: str) -> list[Any]:
        """The different values that its measurements have."""
        values = [measurement.conditions[key] for measurement in self.measurements]
        return [value for value in dict.fromkeys(values) if value is not None]


def by_budget(groups: Sequence[Group]) -> dict[int, list[str]]:
    """The groups' names by their mean training steps, to three digits, where known. The commonest comes first."""
    names: dict[int, list[str]] = {}
    for group in groups:
        budgets = [result.budget for result in group.results if result.budget]
        if budgets:
            steps = round(float(f"{statistics.fmean(budgets):.3g}"))
            alike = (other for other in names if max(other, steps) <= BUDGET_TOLERANCE * min(other, steps))
            names.setdefault(next(alike, steps), []).append(group.name)
    return dict(sorted(names.items(), key=lambda item: -len(item[1])))


def make_groups(results: Sequence[Result], warn: Warn) -> list[Group]:
    groups = _gather(results)
    for group in groups:
        _leave_out_unfinished(group, warn)
    groups = [group for group in groups if group.results]
    _choose_splits(groups)
    return groups


def _repeats(results: Sequence[Result]) -> list[list[Result]]:
    keys = differing_keys([result.settings for result in results if result.settings is not None])
    members = collections.defaultdict(list)
    for result in results:
        if result.name:
            identity = result.name
        elif result.settings is not None:
            identity = repr([value_of(result.settings, key) for key in keys])
        else:
            identity = str(result.path)
        members[identity, _other_test(result)].append(result)
    return [part for own in members.values() for part in _split_by_code(own)]


def _split_by_code(results: list[Result]) -> list[list[Result]]:
    """Unnamed runs with the same seed and other code are two experiments, whose files only have the same name."""
    seeds = {result.seed for result in results}
    if results[0].name or len({(result.seed, result.code) for result in results}) == len(seeds):
        return [results]
    parts = collections.defaultdict(list)
    for result in results:
        parts[result.code].append(
            dataclasses.replace(result, settings={**(result.settings or {}), "code": result.code})
        )
    return list(parts.values())


def _gather(results: Sequence[Result]) -> list[Group]:
    groups = [Group(own[0].name, own) for own in _repeats(results)]
    trained = [(group, group.results[0].settings) for group in groups if group.results[0].settings is not None]
    all_settings = [settings or {} for _, settings in trained]
    between_groups = differing_keys(all_settings)
    for (group, _), settings, name in zip(trained, all_settings, names_for(all_settings), strict=True):
        group.name = group.name or name
        group.settings = {key: settings[key] for key in between_groups if key in settings}
    for group in groups:
        group.name = group.name or group.results[0].label
    counts = collections.Counter(group.name for group in groups)
    for group in groups:
        if counts[group.name] > 1 and not group.results[0].is_run:
            group.name += f" ({group.results[0].path})"
    return groups


def _other_test(result: Result) -> str:
    """Keeps the further tests of a run apart from its own, and from one another: they are not repeats."""
    if result.is_run or result.settings is None or result.test is None:
        return ""
    return repr(result.test.conditions)


def _leave_out_unfinished(group: Group, warn: Warn) -> None:
    """Unfinished runs count only in a group that has no finished one."""
    scored = [result for result in group.results if result.test or result.validation]
    finished = [result for result in scored if result.status == "finished"]
    counted = finished or [result for result in scored if result.validation]
    for result in group.results:
        if result not in counted:
            group.left_out.append(result)
        state = _describe_state(result)
        if result not in scored:
            warn(f"{result.path} {state}, and has no evaluation. It is left out of {group.name}.")
        elif result not in counted:
            warn(f"{result.path} {state}. It is left out of {group.name}.")
        elif not finished:
            warn(f"{result.path} {state}. {group.name} has no finished run, so this one's latest scores count.")
    group.results = counted


def _describe_state(result: Result) -> str:
    step = "" if result.steps is None else f" at step {result.steps:,}"
    if result.status == "finished":
        return "is finished"
    if result.status == "failed":
        return f"failed{step}"
    return f"is unfinished ({result.status}{step})"


def _choose_splits(groups: Sequence[Group]) -> None:
    """No group mixes test and validation episodes. The table does only where nothing else is possible."""
    untested = [group for group in groups if not all(result.test for result in group.results)]
    all_have_validation = all(result.validation for group in groups for result in group.results)
    if all_have_validation and any(group.is_finished for group in untested):
        untested = list(groups)
    for group in untested:
        if all(result.validation for result in group.results):
            group.split = VALIDATION
        else:  # it has evaluations from outside a run too
            group.left_out += [result for result in group.results if not result.test]
            group.results = [result for result in group.results if result.test]


def estimate(groups: Sequence[Group], scores: Sequence[str], warn: Warn) -> None:
    """Fills in each group's `estimates`."""
    for group in groups:
        partial = []
        for score in scores:
            values = group.values(score)
            if values:
                group.estimates[score] = Estimate.of(values)
            is_reported = any(score in measurement.scores for measurement in group.measurements)
            if is_reported and len(values) < len(group.results):
                partial.append(f"{score} ({len(values)})")
        if partial:
            warn(f"only some of the {len(group.results)} runs of {group.name} have a value for {', '.join(partial)}.")
