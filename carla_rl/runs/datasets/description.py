"""A data set's summary in words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from carla_rl.cli import counted
from carla_rl.sim.labels import SIMULATOR_LABELS


def describe(summary: Mapping[str, Any]) -> str:
    """Takes what `Dataset.summary` returns."""
    state = "" if summary["complete"] else ", unfinished"
    counts = f"{counted(summary['steps'], 'step')} in {counted(summary['episodes'], 'episode')}"
    place = SIMULATOR_LABELS.get(summary.get("simulator", ""))
    shapes = [f"{name} {tuple(shape)}" for name, shape in summary["observation"].items()]
    size = f"{summary['bytes'] / 1e6:,.2f} MB, {summary['bytes'] / max(summary['steps'], 1):,.0f} bytes a step"
    rows = {
        "Task": f"{summary['task']}, {place}" if place else summary["task"],
        "Towns": ", ".join(summary["towns"]),
        "Observation": ", ".join(shapes),
        "Driver": _driver(summary),
        "Imported from": summary.get("minari", {}).get("id"),
        "Success rate": _number(summary["success_rate"], ".1%"),
        "Mean return": _number(summary["return_mean"], ",.2f"),
        "Mean cost": _number(summary["cost"], ",.2f"),
        "Endings": ", ".join(f"{ending} {count:,}" for ending, count in summary["endings"].items()),
        "On disk": size,
    }
    lines = [f"  {name:15}{text}" for name, text in rows.items() if text]
    return "\n".join([f"{summary['path']}: {counts}{state}", *lines])


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _driver(summary: Mapping[str, Any]) -> str:
    if "driver" not in summary:
        return ""
    parts = [summary["driver"].get("source", "")]
    parts += [f"{name} {summary[name]:g}" for name in ("noise", "epsilon") if summary.get(name)]
    return ", ".join([*parts, f"seed {summary.get('seed')}"])
