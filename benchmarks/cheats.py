"""Drives 100 test episodes of every task, in its own town, with the expert, a proportional controller and each cheat.

A cell is the success rate in per cent, and after a slash the mean return. The exit status is 1 if a cheat reaches the
expert in either, or if `heedless` succeeds in 40% of a task whose point is its traffic.
"""

from __future__ import annotations

import argparse
import sys

from common import scores, table_header, table_row

WITHOUT_HAZARDS = ("Straight", "Curve", "Long", "Lane", "Park")  # where `heedless` drives as the expert does
TASKS = (
    "Straight",
    "Curve",
    "Long",
    "Lane",
    "Follow",
    "Junction",
    "Roundabout",
    "Navigate",
    "Town",
    "Drive",
    "Crossing",
    "Park",
)
CHEATS = ("heedless", "blind", "standing", "crawling", "speeding", "surging", "full-throttle", "quitting")
NEED_A_ROUTE = ("proportional", "crawling", "speeding", "surging")
DRIVERS = ("expert", "proportional", *CHEATS)
MAX_HEEDLESS_SUCCESS = 0.4


def applies(driver: str, task: str) -> bool:
    if driver == "heedless":
        return task not in WITHOUT_HAZARDS
    return task != "Park" or driver not in NEED_A_ROUTE


def success_and_return(driver: str, task: str) -> tuple[float, float]:
    observation = () if task == "Park" else ("--set", "task.obs=vector")
    result = scores(driver, "--task", task, "--sim", "builtin", "--leaderboard", "off", *observation)
    return result["success_rate"], result["return_mean"]


def check(task: str) -> bool:
    """Prints the task's row, and returns whether it passes."""
    results = {driver: success_and_return(driver, task) for driver in DRIVERS if applies(driver, task)}
    expert_success, expert_return = results["expert"]
    cheats = [results[cheat] for cheat in CHEATS if cheat in results]
    passed = all(success < expert_success and earned < expert_return for success, earned in cheats)
    if "heedless" in results:
        passed &= results["heedless"][0] < MAX_HEEDLESS_SUCCESS
    cells = {driver: f"{100 * success:.0f} / {earned:.3g}" for driver, (success, earned) in results.items()}
    print(table_row([task, *(cells.get(driver, "-") for driver in DRIVERS), "pass" if passed else "FAIL"]), flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=TASKS, choices=TASKS)
    tasks = parser.parse_args().tasks
    print(table_header("Task", *(f"`{driver}`" for driver in DRIVERS), "Verdict"))
    verdicts = [check(task) for task in tasks]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
