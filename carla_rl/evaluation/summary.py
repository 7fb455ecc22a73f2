"""Scores as text for the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from carla_rl.cli import counted
from carla_rl.env.config.task import versioned_name
from carla_rl.evaluation.routes.tables import describe_scenarios
from carla_rl.sim.labels import SIMULATOR_LABELS

_MEANS = (  # the key, its label and its format
    ("success_rate", "success", ".1%"),
    ("return_mean", "return", ".1f"),
    ("cost", "cost", ".2f"),
    ("route_completion", "route completion", ".1%"),
    ("driving_score", "driving score", ".1f"),
)


def describe_scores(scores: Mapping[str, Any]) -> str:
    parts = []
    if scores["success_rate"] is not None:
        parts.append(f"{scores['success_rate']:.0%} success")
    parts.append(f"return {scores['return_mean']:.1f}")
    if scores.get("cost_limit") is not None:
        parts.append(f"cost {scores['cost'] or 0:.2f} (limit {scores['cost_limit']:g})")
    if scores["speed_error"] is not None:
        parts.append(f"speed error {scores['speed_error']:.2f} m/s")
        parts.append(f"lateral error {scores['lateral_error']:.2f} m")
    return ", ".join(parts)


def describe_endings(scores: Mapping[str, Any]) -> str:
    return ", ".join(f"{count} {name}" for name, count in scores["endings"].items())


def describe_failures(scores: Mapping[str, Any]) -> str:
    return ", ".join(f"{count} {name}" for name, count in scores["failure_reasons"].items())


def describe_place(scores: Mapping[str, Any]) -> str:
    return f" in {scores['town']} on the {SIMULATOR_LABELS[scores['simulator']]}" if scores["town"] else ""


def describe_in_full(scores: Mapping[str, Any]) -> str:
    lines = [describe_scores(scores), f"endings: {describe_endings(scores)}"]
    if scores.get("failure_reasons"):
        lines.append(f"no success: {describe_failures(scores)}")
    lines += _details(scores)
    if len(scores["by_town"]) > 1:
        lines += [f"{town}: {describe_scores(own)}" for town, own in scores["by_town"].items()]
    splits = {town: own["route_split"] for town, own in scores["by_town"].items()}
    lines += [_describe_routes(town, split) for town, split in splits.items() if split]
    if "by_scenario" in scores:
        lines += describe_scenarios(scores)
    name = versioned_name(scores["task"], scores.get("task_version"))
    count = scores.get("routes")
    routes = "" if count is None else f" on {counted(count, 'route')}"
    title = f"{name}{describe_place(scores)}, {counted(scores['episodes'], 'episode')}{routes}:"
    return "\n  ".join([title, *lines])


def describe_side_by_side(names: Sequence[str], results: Sequence[Mapping[str, Any]]) -> str:
    """A row for each policy, with the means that any of them has."""
    means = [mean for mean in _MEANS if any(scores.get(mean[0]) is not None for scores in results)]
    rows = [["", "task", *(label for _, label, _ in means)]]
    for name, scores in zip(names, results, strict=True):
        cells = ["-" if scores.get(key) is None else f"{scores[key]:{form}}" for key, _, form in means]
        rows.append([name, versioned_name(scores["task"], scores["task_version"]), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            [row[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True))]
        )
        for row in rows
    ]
    if len({row[1] for row in rows[1:]}) > 1:
        lines.append("Their tasks differ. To compare them on the same episodes, give --task.")
    return "\n".join(lines)


def _describe_routes(town: str, split: Mapping[str, Any]) -> str:
    count = split["test"]
    if split["apart"] and split["generated"]:
        text = "generated from other seeds than those for training, on the same roads"
    elif split["apart"]:
        text = (
            f"{count} for testing, apart from the {split['train']} for training; "
            f"they share {split['shared_road']:.0%} of their road with those"
        )
    elif split["other_split"]:
        text = f"{count} for testing, but not apart from the policy's training, whose task did not hold them out"
    elif split["too_few"]:
        text = f"{count} for testing, but not apart from training: the town has too few different ones"
    else:
        text = f"{count} for testing, but not apart from training: the task holds none out"
    return f"routes in {town}: {text}"


def _details(scores: Mapping[str, Any]) -> Iterator[str]:
    yield "means, with 95% intervals:"
    for key, label, form in _MEANS:
        if scores.get(key) is None:
            continue
        line = f"  {label:17}{scores[key]:{form}}"
        interval = scores["intervals"].get(key)
        if interval:
            line += f" ({interval[0]:{form}} to {interval[1]:{form}})"
        if key == "driving_score":
            line += f", by the rules of Leaderboard {scores['leaderboard']}"
        yield line
    if scores.get("kilometres"):
        kinds = ", ".join(f"{count} {name}" for name, count in scores["infractions"].items() if count) or "none"
        yield f"infractions: {scores['infractions_per_km']:.2f} per km over {scores['kilometres']:.1f} km ({kinds})"
    if scores.get("jerk") is not None:
        lateral = scores["lateral_acceleration"]
        yield f"comfort: jerk {scores['jerk']:.2f} m/s^3, lateral acceleration {lateral:.2f} m/s^2"
