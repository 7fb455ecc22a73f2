"""Has the statistics manager of the Leaderboard on the path score the infractions in another version's records.

2.0 and 2.1 differ in nothing else. It reads a JSON list of records, and prints a list of their scores.
"""

from __future__ import annotations

import json
import re
import sys
from types import SimpleNamespace

from leaderboard.utils.statistics_manager import PENALTY_NAME_DICT, StatisticsManager
from srunner.scenariomanager.traffic_events import TrafficEvent, TrafficEventType


def score(record: dict) -> float:
    completion = TrafficEvent(TrafficEventType.ROUTE_COMPLETION, 0)
    completion.set_dict({"route_completed": record["scores"]["score_route"]})
    events = [completion]
    for kind, key in PENALTY_NAME_DICT.items():
        for message in record["infractions"][key]:
            event = TrafficEvent(kind, 0)
            percentage = re.search(r"([\d.]+)%", message)
            event.set_dict({"percentage": float(percentage[1])} if percentage else {})
            events.append(event)
    criteria = [SimpleNamespace(events=events)]
    scenario = SimpleNamespace(route=[], get_criteria=lambda: criteria, timeout_node=SimpleNamespace(timeout=False))
    manager = StatisticsManager("", "")
    manager.create_route_data(record["route_id"], 0)
    manager.set_scenario(scenario)
    manager.compute_route_statistics(0)
    return manager._results.checkpoint.records[0].scores["score_composed"]


if __name__ == "__main__":
    print(json.dumps([score(record) for record in json.load(sys.stdin)]))
