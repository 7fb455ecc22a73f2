"""The flags of `train`, which are also the keywords of `Trainer`. Importing it loads no torch."""

from __future__ import annotations

from carla_rl import cli
from carla_rl.agents.algorithms import ALGORITHMS, DEFAULT_ALGORITHM
from carla_rl.env.obs import OBSERVATIONS
from carla_rl.env.registration import shipped_tasks


def add_train_flags(parser: cli.Parser) -> None:
    add = parser.add_argument
    one_of = parser.add_mutually_exclusive_group().add_argument
    one_of("--task", metavar="NAME|FILE", help=f"{', '.join(shipped_tasks())}, or a task file")
    one_of("--env", metavar="GYM_ID", help="any Gymnasium environment, such as Pendulum-v1")
    add("--town", metavar="NAME|FILE,...", help="towns to drive in instead of the task's, spread over the actors")
    add("--routes", metavar="PATH", help="train on a Leaderboard route file, or a folder of them (default task: Drive)")
    add("--route-ids", metavar="0,3-5", help="only the routes with these ids")
    observations = f"what the policy observes: {', '.join(OBSERVATIONS)} (default: the task's, mostly bev)"
    add("--obs", metavar="NAME[,NAME]", help=observations)
    add("--actions", metavar="continuous|discrete", help="what the policy gives (default: the task's, continuous)")
    add(
        "--algo",
        metavar="NAME",
        help=f"{', '.join(ALGORITHMS)} (default: {DEFAULT_ALGORITHM}), or yours as FILE.py:NAME",
    )
    add("--dataset", metavar="DIR", action="append", help="learn from this data set, or seed replay; may be repeated")
    add("--teacher", metavar="POLICY|expert", help="whom dagger imitates; it may have other observations")
    cli.add_simulator_flags(parser)
    add("--actors", metavar="N", help="actor processes (default: to suit the cores, or the servers)")
    add("--learners", metavar="N", help="learner processes, one for each GPU, sharing each batch (default: 1)")
    add("--ray", metavar="ADDRESS", help="run the actors on this Ray cluster")
    add("--device", metavar="auto|cpu|cuda[:N]", help="the learner's device (default: the least loaded GPU, else cpu)")
    add("--gpus", metavar="0,1", help="the GPUs that learners may choose from")
    add("--steps", metavar="N", help="stop after this many environment steps in all; offline, this many updates")
    add("--minutes", metavar="M", help="stop after this long in all")
    add("--seed", metavar="S", help="default: 0")
    add("--out", metavar="DIR", help="a new folder for the run (default: one under runs/)")
    add("--name", metavar="LABEL", help="the run's label in reviews, comparisons and loggers; its seeds share one")
    add("--logger", metavar="wandb|mlflow", help="also log there, beside TensorBoard; both as wandb,mlflow")
    add("--config", metavar="FILE", help="a TOML file of settings, such as a run's config.toml")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="change any setting; may be repeated")
    add("--print-config", action="store_true", help="print every setting as TOML, with its help, and exit")
    add("--serial", action="store_true", default=None, help="run in one process, repeatable bit for bit")
    add("--resume", metavar="DIR", help="continue a run; a larger --steps or --minutes extends it")
    add(
        "--init-from", metavar="POLICY", help="start from a run's policy, a policy file, or a shipped one such as Curve"
    )
    cli.add_trust_flag(parser)
