"""What an episode with scenarios keeps beside its steps: which route it was, and what happened on it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from carla_rl.scenarios.program import Placed, Skipped

TRIGGER = "trigger"
SCENARIO_END = "scenario_end"
CONTACT = "contact"
"""A touch that the Leaderboard counts as no collision, such as one while the ego stands."""


class Event(NamedTuple):
    step: int
    kind: str  # TRIGGER, SCENARIO_END, CONTACT, or the name of an Offence in lower case
    scenario: int = -1  # of the first two: its place in the log's `scenarios`
    other: str = ""  # the blueprint of what was touched
    other_id: int = -1  # its slot in the scene, or the stop line of a signal that was run

    @property
    def is_infraction(self) -> bool:
        return self.kind not in (TRIGGER, SCENARIO_END)


class Outcome(NamedTuple):
    type: str
    success: bool


@dataclasses.dataclass(frozen=True)
class RouteLog:
    number: int  # as the reset option `route` takes it
    id: str
    source: str  # the route's file; empty for a generated one
    seed: int
    repetition: int
    first_junction: float | None  # where the route enters it, m
    scenarios: tuple[Placed, ...]
    skipped: tuple[Skipped, ...]
    events: tuple[Event, ...]  # in the order of their steps

    def outcomes(self, success: bool, has_arrived: bool) -> list[Outcome]:
        """A route's only scenario shares its `success`. Of several, those count that were started.

        One of those succeeds if it ended, or the ego arrived, with no infraction while it ran.
        """
        if len(self.scenarios) == 1:
            return [Outcome(self.scenarios[0].type, success)]
        ends = {event.scenario: event.step for event in self.events if event.kind == SCENARIO_END}
        faults = [event.step for event in self.events if event.is_infraction]
        outcomes = []
        for trigger in (event for event in self.events if event.kind == TRIGGER):
            end = ends.get(trigger.scenario, float("inf"))
            is_over = has_arrived or trigger.scenario in ends
            is_clean = not any(trigger.step <= step <= end for step in faults)
            outcomes.append(Outcome(self.scenarios[trigger.scenario].type, is_over and is_clean))
        return outcomes

    def running_at(self, step: int) -> list[str]:
        """The types of the scenarios that have been triggered by then, and have not ended."""
        so_far = [event for event in self.events if event.step <= step]
        ended = {event.scenario for event in so_far if event.kind == SCENARIO_END}
        started = [event.scenario for event in so_far if event.kind == TRIGGER]
        return [self.scenarios[scenario].type for scenario in started if scenario not in ended]

    def as_stored(self) -> dict[str, Any]:
        rows = {name: [row._asdict() for row in getattr(self, name)] for name in ("scenarios", "skipped", "events")}
        return {**vars(self), **rows, "seed": str(self.seed)}  # JavaScript would round the number

    @staticmethod
    def from_stored(stored: Mapping[str, Any]) -> RouteLog:
        return RouteLog(
            number=stored["number"],
            id=stored["id"],
            source=stored["source"],
            seed=int(stored["seed"]),
            repetition=stored["repetition"],
            first_junction=stored["first_junction"],
            scenarios=tuple(Placed(**row) for row in stored["scenarios"]),
            skipped=tuple(Skipped(**row) for row in stored["skipped"]),
            events=tuple(Event(**row) for row in stored["events"]),
        )
