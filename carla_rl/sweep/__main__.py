"""Train several seeds of several variants, and score each run on the same test episodes.

It takes the flags of `train`. The same command again goes on where it stopped, with any seeds or values added.

examples:
  carla-rl sweep --task Curve --seeds 0-4 --vary algo=dsac,sac,mine.py:Cautious --out sweeps/algorithms
  carla-rl sweep --task Town --seeds 0,1,2 --vary obs=bev,vector --vary agent.gamma=0.95,0.99 --out sweeps/grid
  carla-rl sweep --task Curve --seeds 0,1,2 --vary 'town=Ring,[Ring,Grid]' --jobs 2 --out sweeps/towns
"""

from __future__ import annotations

import argparse
import contextlib
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from carla_rl import cli
from carla_rl.errors import CarlaRLError
from carla_rl.sweep import axes
from carla_rl.training.config.flags import add_train_flags

if TYPE_CHECKING:
    from carla_rl.sweep.runs import SweepRun

SIGNAL_STATUS_BASE = 128


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl sweep", __doc__, conflict_handler="resolve")
    add_train_flags(parser)
    add = parser.add_argument
    add("--seed", help=argparse.SUPPRESS)
    add("--resume", help=argparse.SUPPRESS)
    add("--print-config", action="store_true", help="print each variant's settings as TOML, and exit")
    add("--seeds", metavar="0,1,2", type=axes.parse_seeds, required=True, help="each variant's seeds; 0-4 is a range")
    add(
        "--vary",
        metavar="KEY=A,B",
        action="append",
        default=[],
        help="the values of a setting or flag: an empty one is the default, and [A,B] is a list; several --vary give "
        "every combination",
    )
    add("--jobs", metavar="N", type=cli.bounded_int(1), help="runs at a time (default: to suit the machine)")
    add("--test-episodes", metavar="N", type=cli.bounded_int(1, 1_000_000), help="for each run (default: 100)")
    add("--out", metavar="DIR", type=cli.path, required=True, help="the sweep's folder, which gets one for each run")
    return parser


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have closed
        print(message, file=sys.stderr if message.startswith("WARNING") else sys.stdout, flush=True)


def _check_flags(flags: argparse.Namespace) -> None:
    if flags.resume is not None:
        raise CarlaRLError("a sweep takes no --resume. Give the same command again, and it goes on where it stopped.")
    if flags.seed is not None or any(text.partition("=")[0].strip() == "seed" for text in flags.set):
        raise CarlaRLError("a sweep takes its seeds from --seeds alone. Leave out --seed.")


def _check_code(runs: Sequence[SweepRun], unfinished: Sequence[SweepRun]) -> None:
    for run in unfinished:
        run.check_trust()
    changed = [run.label for run in runs if run.has_other_code and not run.takes_new_code]
    if changed:
        _say(f"WARNING: your code has changed since these runs began, and they keep their copy: {'; '.join(changed)}.")


def _summarise(runs: Sequence[SweepRun], test_episodes: int, out: Path) -> bool:
    """Returns whether all are done."""
    from carla_rl.evaluation.summary import describe_scores

    all_scores = [run.test_scores(test_episodes) for run in runs]
    done = sum(scores is not None for scores in all_scores)
    failed = sum(bool(run.failure) for run in runs)
    failures = f", and {failed} failed" if failed else ""
    episodes = cli.counted(test_episodes, "test episode")
    lines = [f"\n{done} of {len(runs)} runs are done{failures}. Scores are from {episodes}."]
    width = max(len(run.label) for run in runs)
    for run, scores in zip(runs, all_scores, strict=True):
        if scores is not None:
            state = describe_scores(scores)
        elif run.failure:
            state = f"FAILED; see {run.output}"
        elif run.stored.is_finished:
            state = "trained, and not tested yet"
        elif run.has_begun:
            state = f"stopped at step {run.stored.read_record().get('steps', 0):,}"
        else:
            state = "not started"
        lines.append(f"  {run.label:{width}}  {state}")
    if done < len(runs):
        lines.append("To go on with the others, give the same command again.")
    if done:
        lines.append(f"Compare them with: carla-rl compare {shlex.quote(str(out))}")
    _say("\n".join(lines))
    return done == len(runs)


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    _check_flags(flags)
    combinations = axes.combinations(flags.vary, len(flags.seeds))
    from carla_rl.sweep import folder, slots  # only now, so that --help is quick
    from carla_rl.sweep.scheduler import Scheduler
    from carla_rl.sweep.variants import VariantMaker

    if not flags.print_config:
        folder.check_usable(flags.out)
    maker = VariantMaker(vars(flags))
    variants = maker.make_all(combinations, say=lambda message: print(message, file=sys.stderr))
    servers = slots.find_servers(variants, _say)
    all_resolved = slots.check_variants(variants, servers)
    if flags.print_config:
        for variant in variants:
            print(f"# The variant {variant.label or 'default'}\n{variant.config.as_toml()}")
        return 0
    configs = [variant.config for variant in variants]
    shares = slots.make_slots(configs, all_resolved, servers, flags.jobs, len(variants) * len(flags.seeds), _say)

    with contextlib.closing(folder.SweepFolder(flags.out)) as held:
        plan = folder.Plan(held.path, maker, bool(servers), flags.test_episodes)
        runs = plan.add(variants, flags.seeds, flags.trust_code)
        test_episodes = plan.record.test_episodes
        unfinished = [run for run in runs if run.test_scores(test_episodes) is None]
        _check_code(runs, unfinished)
        plan.record.write(held.path)
        if unfinished:
            cores = cli.counted(shares[0].cores, "core")
            at_once = min(len(shares), len(unfinished))
            _say(f"{len(unfinished)} of {len(runs)} runs to do in {held.path}, {at_once} at a time with {cores} each.")
        signal = Scheduler(runs, shares, test_episodes, held.lock_file.fileno()).run()
        by_variant = sorted(runs, key=lambda run: variants.index(run.variant))
        if _summarise(by_variant, test_episodes, held.path):
            return 0
    return SIGNAL_STATUS_BASE + signal if signal else cli.FAILED


if __name__ == "__main__":
    cli.run(main)
