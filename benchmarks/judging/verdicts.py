"""What each judge made of one drive."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

from carla_rl.evaluation.routes import scoring
from carla_rl.evaluation.routes.results_file import EVENTS, OUTSIDE, TOO_SLOW
from carla_rl.scenarios.runtime.criteria import Offence
from judging.replay import UNFINISHED, Replayed

VERSIONS = ("2.1", "2.0")
KINDS = (*(key for key, _ in EVENTS.values()), OUTSIDE, TOO_SLOW)
"""Of infraction, by their keys in a results file."""


class Verdict(NamedTuple):
    infractions: collections.Counter[str]  # by kind
    scores: dict[str, float]  # by version


def our_verdict(replayed: Replayed) -> Verdict:
    criteria = replayed.criteria[-1]
    infractions: collections.Counter[str] = collections.Counter()
    for offence, count in scoring.penalised_counts(VERSIONS[0], criteria).items():
        infractions[EVENTS[Offence(offence).name.lower()][0]] = count
    infractions[OUTSIDE] = int(criteria["outside"] > 0)
    infractions[TOO_SLOW] = len(scoring.slow_parts(VERSIONS[0], criteria, replayed.length))
    if replayed.ending in EVENTS:
        infractions[EVENTS[replayed.ending][0]] = 1
    infractions[UNFINISHED] = int(replayed.ending == UNFINISHED)
    results = [scoring.leaderboard_result(version, criteria, replayed.length, replayed.ending) for version in VERSIONS]
    return Verdict(+infractions, {result.version: result.score for result in results})


def their_verdict(record: dict[str, Any], other_scores: dict[str, float]) -> Verdict:
    infractions = collections.Counter({kind: len(messages) for kind, messages in record["infractions"].items()})
    return Verdict(+infractions, other_scores | {record["version"]: record["scores"]["score_composed"]})
