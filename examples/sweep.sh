#!/bin/bash
# Three seeds of DSAC and of the variant in custom_loss.py, beside the expert: a table and a figure in this folder.
# docs/sweeps.md shows the table. Arguments are passed to `sweep`, as in: examples/sweep.sh --seeds 0-9
set -e
examples=$(dirname "$0")

carla-rl sweep --task Straight --obs vector --serial --steps 24000 --set collect.steps_per_update=8 \
    --set eval.every=3000 --set eval.videos=0 --set eval.final_videos=0 \
    --seeds 0,1,2 --vary "algo=dsac,$examples/custom_loss.py:Cautious" --out sweeps/caution "$@"

carla-rl evaluate expert --task Straight --name Expert --out baselines/expert

carla-rl compare sweeps/caution baselines/expert --scores success_rate,return_mean \
    --rename dsac=DSAC --rename custom_loss.py:Cautious=Cautious --latex table.tex --plot figure.pdf
