"""Train a driving policy, with evaluations and videos along the way.

examples:
  carla-rl train --task Straight
  carla-rl train --task Curve --town Ring,Grid --minutes 10 --set agent.batch_size=256
  carla-rl train --routes routes.xml --route-ids 0-20
  carla-rl train --resume runs/Straight-20260101-120000
"""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Sequence

from carla_rl import cli
from carla_rl.training.config.flags import add_train_flags
from carla_rl.training.runtime.forking.client import ForkServer

SIGNAL_STATUS_BASE = 128  # a shell reports a process that signal N ended as 128 + N


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl train", __doc__)
    add_train_flags(parser)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    with contextlib.closing(ForkServer()) as fork_server:
        if not (flags.serial or flags.print_config):
            fork_server.start()  # it imports while this process does
        return _train(flags, fork_server)


def _train(flags: argparse.Namespace, fork_server: ForkServer) -> int:
    from carla_rl.training.job import TrainingJob  # only now, so that --help is quick
    from carla_rl.training.runtime import resources
    from carla_rl.training.runtime.interrupts import Interrupts

    job = TrainingJob(vars(flags), flags.set)
    if flags.print_config:
        job.print_config()
        return 0
    if job.config.serial:
        resources.keep_freed_memory()
    interrupts = Interrupts()
    result = job.run(interrupts, fork_server=fork_server)
    return 0 if result.finished else SIGNAL_STATUS_BASE + interrupts.signal


if __name__ == "__main__":
    cli.run(main)
