"""A comparison as text, JSON and CSV."""

from __future__ import annotations

import csv
import dataclasses
import io
import json
import textwrap
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from carla_rl.compare.checks import listed
from carla_rl.compare.groups import Group
from carla_rl.compare.results import TEST, VALIDATION
from carla_rl.compare.scores import formatter, style_of
from carla_rl.compare.statistics import CONFIDENCE, RESAMPLES, Interval
from carla_rl.sim.labels import SIMULATOR_LABELS

FORMAT = 1  # of the JSON and CSV output
FEW_RUNS = 5  # below this, even the runs' range holds the true median less than 90% of the time
TEXT_WIDTH = 110
UNWRAPPED_WIDTH = 10_000


class NumberFormat:
    """Shows one score of all groups with the same scale and decimals."""

    def __init__(self, groups: Sequence[Group], score: str) -> None:
        self._scale = style_of(score).scale
        self._format = formatter(score, [value * self._scale for group in groups for value in group.values(score)])

    def number(self, value: float) -> str:
        text = format(value * self._scale, self._format)
        return text if float(text) else text.removeprefix("-")

    def interval(self, interval: Interval | None) -> str:
        return f"[{self.number(interval[0])}, {self.number(interval[1])}]" if interval else ""


def describe_episodes(groups: Sequence[Group]) -> list[str]:
    """A sentence for each set of episodes that scores are from."""
    names: dict[str, list[str]] = {}
    for group in groups:
        names.setdefault(_episodes_of(group), []).append(group.name)
    if len(names) == 1:
        return [f"Scores are from {next(iter(names))}."]
    return [f"Scores of {'; '.join(own)} are from {episodes}." for episodes, own in names.items()]


def _episodes_of(group: Group) -> str:
    def either(condition: str) -> str:
        return " or ".join(map(str, group.condition(condition)))

    task = "-".join(filter(None, (either("task"), either("task version"))))
    text = f"{either('episodes')} {group.split} episodes of {task}"
    if group.condition("towns"):
        simulators = " or ".join(SIMULATOR_LABELS.get(name, name) for name in group.condition("simulator"))
        text += f" in {either('towns')} on the {simulators}"
    if group.split == VALIDATION:
        text += ", at each run's last evaluation"
    return text


def describe_intervals(groups: Sequence[Group]) -> list[str]:
    counts = [len(group.results) for group in groups]
    sentences = []
    if max(counts) > 1:
        sentences.append(f"Brackets hold {CONFIDENCE:.0%} bootstrap intervals over runs ({RESAMPLES:,} resamples).")
    if 1 in counts:
        sentences.append("A single run has no interval.")
    return sentences


def advice(groups: Sequence[Group]) -> list[str]:
    has_few = any(1 < len(group.results) < FEW_RUNS for group in groups)
    return [f"With fewer than {FEW_RUNS} runs, the intervals are too narrow."] if has_few else []


def as_text(groups: Sequence[Group], scores: Sequence[str], other_scores: Sequence[str]) -> str:
    """A section for each of the `scores`."""
    table = Table("", box=box.ASCII2, show_edge=False, pad_edge=False)
    for heading in ("Runs", "Mean", "Interval", "IQM", "Interval"):
        table.add_column(heading, justify="right")
    is_mixed = len({group.split for group in groups}) > 1
    for score in scores:
        form = NumberFormat(groups, score)
        table.add_row(Text(style_of(score).label))
        for group in groups:
            cells = [f"  {marked_name(group, is_mixed)}"]
            estimate = group.estimates.get(score)
            if estimate is None:
                cells += ["0", "-", "", "-", ""]
            else:
                cells += [str(estimate.runs), form.number(estimate.mean), form.interval(estimate.interval)]
                cells += [form.number(estimate.iqm), form.interval(estimate.iqm_interval)]
            table.add_row(*map(Text, cells))
        table.add_section()
    output = io.StringIO()
    Console(file=output, width=UNWRAPPED_WIDTH, color_system=None).print(table)
    lines = [line.rstrip() for line in output.getvalue().splitlines()]

    statistics = ["IQM is the interquartile mean.", *describe_intervals(groups), *advice(groups)]
    notes = [*describe_episodes(groups), " ".join(statistics)]
    if any(group.split == VALIDATION for group in groups):
        notes.append("For a paper, add --test: it scores the best policy of each finished run on test episodes.")
    if other_scores:
        notes.append(f"--scores also offers {', '.join(other_scores)}.")
    unnamed = _unnamed_settings(groups)
    if unnamed:
        notes.append(f"Settings that differ and are not in the names: {listed(unnamed)}. --json has their values.")
    return "\n".join([*lines, "", *(textwrap.fill(note, TEXT_WIDTH, break_on_hyphens=False) for note in notes)])


def marked_name(group: Group, is_mixed: bool) -> str:
    marks = []
    if is_mixed and group.split != TEST:
        marks.append(group.split)
    if not group.is_finished:
        marks.append("unfinished")
    return f"{group.name} ({', '.join(marks)})" if marks else group.name


def _unnamed_settings(groups: Sequence[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    unnamed = [key for key in keys if not any(f"{key}=" in (group.former_name or group.name) for group in groups)]
    return [key for key in unnamed if not _is_own_setting(key, groups)]


def _is_own_setting(key: str, groups: Sequence[Group]) -> bool:
    """Whether a user's algorithm adds it, and it has one value wherever it exists."""
    from carla_rl.training.config.schema import Config  # it loads torch

    values = {repr(group.settings[key]) for group in groups if key in group.settings}
    return key.startswith("agent.") and len(values) == 1 and key not in dict(Config.describe())


def _about(group: Group) -> dict[str, Any]:
    def single(condition: str) -> Any:
        values = group.condition(condition)
        return ",".join(map(str, values)) if len(values) > 1 else next(iter(values), None)

    return {
        "name": group.name,
        "runs": len(group.results),
        "split": group.split,
        "episodes": single("episodes"),
        "task": "-".join(filter(None, (single("task"), single("task version")))),
        "simulator": single("simulator"),
        "finished": group.is_finished,
    }


def as_json(groups: Sequence[Group]) -> str:
    objects = []
    for group in groups:
        runs = {
            "paths": [str(result.path) for result in group.results],
            "seeds": [result.seed for result in group.results],
            "steps": [result.steps for result in group.results],
            "left_out": [str(result.path) for result in group.left_out],
            "settings": group.settings,
        }
        scores = {
            score: {**dataclasses.asdict(estimate), "values": group.values(score)}
            for score, estimate in group.estimates.items()
        }
        objects.append({**_about(group), **scores, **runs, "format": FORMAT})
    return json.dumps(objects, indent=2)


def as_csv(groups: Sequence[Group], scores: Sequence[str]) -> str:
    """A row for each group."""
    parts = ("mean", "low", "high", "iqm", "iqm_low", "iqm_high")
    columns = [*_about(groups[0]), *(f"{score}_{part}" for score in scores for part in parts), "format"]
    text = io.StringIO(newline="")
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    for group in groups:
        row = {**_about(group), "format": FORMAT}
        for score, estimate in group.estimates.items():
            values = [
                estimate.mean,
                *(estimate.interval or ("", "")),
                estimate.iqm,
                *(estimate.iqm_interval or ("", "")),
            ]
            row |= {f"{score}_{part}": value for part, value in zip(parts, values, strict=True)}
        writer.writerow(row)
    return text.getvalue()
