"""Score a policy on test episodes, which training never sees, and record videos of it.

examples:
  carla-rl evaluate runs/Straight-20260101-120000 --videos 3
  carla-rl evaluate expert --task Curve --town Roundabout --json
  carla-rl evaluate expert --task Town --set task.traffic.density=dense --csv episodes.csv
"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carla_rl import cli
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.summary import describe_in_full

if TYPE_CHECKING:
    from carla_rl.evaluation.suites import DriverFactory
    from carla_rl.runs.env_spec import EnvSpec

SCRIPTED = {"expert": "Scripted expert", "heedless": "Heedless of traffic", "random": "Random actions"}
LATEST_LEADERBOARD = "2.1"
LEADERBOARDS = ("1.0", "2.0", LATEST_LEADERBOARD, "off")


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl evaluate", __doc__)
    add = parser.add_argument
    one_of = parser.add_mutually_exclusive_group().add_argument
    add(
        "driver",
        metavar="RUN|POLICY|expert|heedless|random",
        help="a run (its best policy), a policy file, a shipped policy such as Straight, or a script",
    )
    one_of("--task", metavar="NAME|FILE", help="default: the policy's own, or Straight")
    one_of("--env", metavar="GYM_ID", help="another Gymnasium environment, instead of a task")
    add("--town", metavar="NAME|FILE,...", help="towns to share the episodes among, instead of the task's")
    cli.add_simulator_flags(parser)
    add("--episodes", metavar="N", type=cli.whole_number(1, 1_000_000), default=100, help="default: 100")
    add("--seed", metavar="S", type=cli.whole_number(0, 2**53), default=0, help="picks the test episodes (default: 0)")
    add("--videos", metavar="N", type=cli.whole_number(0), default=0, help="film this many episodes, failures first")
    add("--out", metavar="DIR", type=Path, help="for scores, episodes and videos (default: the run's folder)")
    add("--csv", metavar="FILE", type=Path, help="write a row for each episode")
    add("--leaderboard", choices=LEADERBOARDS, help="rules of the driving score (default: 2.1 if the task must arrive)")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="change a task.*, env.* or timeouts.* setting")
    add("--json", action="store_true", help="print the scores as one JSON object")
    cli.add_trust_flag(parser)
    return parser


def _scripted(name: str, seed: int) -> tuple[DriverFactory, str]:
    from carla_rl.env.expert import Expert, Heedless

    def at_random(env: Any) -> Any:
        env.action_space.seed(seed)
        return lambda observation: env.action_space.sample()

    drivers: dict[str, DriverFactory] = {"expert": Expert, "heedless": Heedless, "random": at_random}
    return drivers[name], SCRIPTED[name]


def _driver(flags: argparse.Namespace, changes: Mapping[str, Any]) -> tuple[EnvSpec, DriverFactory, str]:
    """What to drive, a function that makes the driver for an environment, and a caption."""
    from carla_rl.env.config.files import read_task
    from carla_rl.env.config.task import policy_io_settings
    from carla_rl.runs.env_spec import env_spec_from, named_env
    from carla_rl.runs.trust import check_trust
    from carla_rl.settings import merge

    def changed(values: Mapping[str, Any]) -> EnvSpec:
        if stray := changes.keys() - values.keys():
            raise CarlaRLError(f"{min(stray)}.* settings, and flags that stand for them, do not apply here.")
        return env_spec_from(merge(values, changes))

    named = named_env(vars(flags))
    if flags.driver.lower() in SCRIPTED:
        return changed(named or {"task": read_task("Straight")}), *_scripted(flags.driver.lower(), flags.seed)

    import torch

    from carla_rl.runs.policies import load_policy

    torch.set_num_threads(1)  # more would spin on the cores that the servers need
    policy = load_policy(flags.driver)
    learnt = env_spec_from(policy._notes, flags.driver).as_config()
    senses = policy_io_settings(learnt.get("task", {}))
    if not named:
        check_trust(learnt, flags.driver, flags.trust_code)
    elif "task" in named and senses.get("extra_observations") and "extra_observations" not in named["task"]:
        check_trust(learnt, flags.driver, flags.trust_code)
        named["task"]["plugins"] = [*learnt["task"]["plugins"], *named["task"].get("plugins", ())]
    same_env = flags.env and flags.env == learnt.get("env", {}).get("id")
    env_spec = changed(
        learnt if same_env or not named else merge(named, {"task": senses}) if "task" in named else named
    )
    shown = policy_io_settings(env_spec.as_config().get("task", {}))
    if env_spec.space_spec() != policy._policy_spec.space_spec or shown != senses:
        raise CarlaRLError(
            f"the policy does not fit the task's observation or actions. It takes {policy._policy_spec.space_spec}"
            f"{f', with {senses}' * bool(senses)}; {env_spec.name} gives {env_spec.space_spec()}. Use the settings it learnt."
        )
    return env_spec, lambda env: policy, f"Policy, {policy.steps:,} steps"


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    from carla_rl.env.config.files import with_own_towns
    from carla_rl.evaluation.outputs import Outputs
    from carla_rl.evaluation.suites import make_suite
    from carla_rl.fleet.selection import check_servers, choose_servers, first_free
    from carla_rl.runs.seeds import SeedSet
    from carla_rl.settings import merge, parse_assignment
    from carla_rl.training.config.schema import Config

    assignments = [Config.with_current_names(parse_assignment(text)) for text in flags.set]
    changes = merge({} if flags.town is None else {"task": {"towns": flags.town}}, *assignments)
    for key, value in changes.items():
        if key not in ("task", "env", "timeouts") or not isinstance(value, dict):
            raise CarlaRLError(f"--set takes only task.*, env.* and timeouts.* settings here; got '{key}'.")
    placement = {"timeouts": changes.pop("timeouts", {}), "sim": flags.sim or "auto", "servers": flags.servers or ()}
    env_spec, make_driver, caption = _driver(flags, {key: with_own_towns(value) for key, value in changes.items()})
    config = Config.parse({**placement, **env_spec.as_config()})
    run = Path(flags.driver).expanduser()
    home = flags.out or (run if (run / "run.json").is_file() else None)
    outputs = Outputs(home, flags.out or (home or Path()) / "videos", flags)
    scored = config.task and config.task.endings.must_arrive and config.task.has_driving_score
    version = flags.leaderboard or (LATEST_LEADERBOARD if scored else "off")

    def say(message: str) -> None:
        print(message, file=sys.stderr if flags.json else sys.stdout)

    with contextlib.ExitStack() as stack:
        server = None
        if config.task and (servers := choose_servers(config.sim, config.servers, config.timeouts)):
            server = first_free(servers, stack)
            check_servers([server], say)
        suite = make_suite(env_spec, server, flags.episodes, lambda **_: None)
        stack.callback(suite.close)
        first_seed = env_spec.seed(SeedSet.TEST, flags.seed)
        evaluation = suite.evaluate(make_driver, first_seed, None if version == "off" else version)

    print(json.dumps(evaluation.scores) if flags.json else describe_in_full(evaluation.scores))
    who = flags.driver.lower() if flags.driver.lower() in SCRIPTED else "test"
    outputs.write(evaluation, who, {"caption": caption, "first_seed": str(first_seed), **env_spec.notes()}, say)
    return 0


if __name__ == "__main__":
    cli.run(main)
