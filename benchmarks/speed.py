"""Measures carla_rl against baselines, by turns in one run. It needs the `benchmark` extra, and an idle machine.

Figures are medians, with the minimum and the maximum in brackets. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from common import isolate, table_header
from rows import learning, memory, ppo, scaling, serving, stepping

GROUPS = {
    "stepping": stepping.rows,
    "solving": learning.solving,
    "whole-run": learning.whole_run,
    "ppo": ppo.rows,
    "updating": learning.updating,
    "serving": serving.rows,
    "scaling": scaling.rows,
    "memory": memory.rows,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    flags = parser.parse_args()
    met = True
    print(table_header("Measure", "Ours", "Baseline", "Ratio", "Target", "Met"))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "speed")
        isolate(folder)
        for name in flags.only:
            for row in GROUPS[name](folder):
                print(row, flush=True)
                met &= row.met
    sys.exit(not met)
