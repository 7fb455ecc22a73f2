"""Finds the triggers, scenario ends and infractions in what was recorded of a drive."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from carla_rl.runs.route_log import CONTACT, SCENARIO_END, TRIGGER, Event
from carla_rl.scenarios.program import Program
from carla_rl.scenarios.runtime.criteria import Offence
from carla_rl.scenarios.runtime.cues import Phase
from carla_rl.scenarios.runtime.engine import END_SLOT, Engine
from carla_rl.sim.models import MODELS

COLLISIONS = (Offence.VEHICLE, Offence.WALKER, Offence.STATIC)
SIGNALS = (Offence.RED_LIGHT, Offence.STOP_SIGN)
UNKNOWN_BODY = "unknown"  # scenery on a server, or another client's actor
SAME_CONTACT = 50  # steps within which touching again is the same event


def observe(engine: Engine, worlds: np.ndarray) -> dict[str, np.ndarray]:
    """What to record of these worlds at each step, beside their criteria."""
    slots = engine.hit_slots[worlds]
    return {"phases": engine.phases[worlds], "hit_slot": slots, "hit_model": engine.models[worlds, slots]}


def events_of(program: Program, recorded: Mapping[str, np.ndarray]) -> tuple[Event, ...]:
    """`recorded` has the `criteria` and what `observe` gives, with a row for each step."""
    triggers = _phase_changes(program, recorded["phases"], Phase.RUNNING, TRIGGER)
    ends = _phase_changes(program, recorded["phases"], Phase.ENDED, SCENARIO_END)
    events = [*triggers, *_offences(program, recorded), *_contacts(recorded), *ends]
    return tuple(sorted(events, key=lambda event: event.step))


def _phase_changes(program: Program, phases: np.ndarray, phase: Phase, kind: str) -> Iterator[Event]:
    for scenario in range(len(program.placed)):
        has_reached = phases[:, scenario] >= phase
        if has_reached.any():
            yield Event(int(has_reached.argmax()), kind, scenario)


def _offences(program: Program, recorded: Mapping[str, np.ndarray]) -> Iterator[Event]:
    criteria = recorded["criteria"]
    new = np.diff(criteria["counts"], axis=0, prepend=0)
    for step, offence in np.argwhere(new).tolist():
        event = Event(step, Offence(offence).name.lower())
        if offence in COLLISIONS:
            event = _touch(recorded, step, event.kind)
        elif offence in SIGNALS:
            signal = program.tables.signals[criteria["next_signal"][step - 1]]
            event = event._replace(other_id=int(signal["line"]))
        yield from [event] * new[step, offence]


def _contacts(recorded: Mapping[str, np.ndarray]) -> Iterator[Event]:
    criteria = recorded["criteria"]
    steps = np.flatnonzero(np.diff(criteria["contacts"], prepend=0))
    collisions = np.diff(criteria["counts"][:, COLLISIONS].sum(1), prepend=0)
    for step in steps[np.diff(steps, prepend=-np.inf) > SAME_CONTACT].tolist():
        if not collisions[step]:
            yield _touch(recorded, step, CONTACT)


def _touch(recorded: Mapping[str, np.ndarray], step: int, kind: str) -> Event:
    slot = int(recorded["hit_slot"][step])
    blueprint = MODELS[recorded["hit_model"][step]].blueprint if 0 < slot < END_SLOT else UNKNOWN_BODY
    return Event(step, kind, other=blueprint, other_id=slot)
