"""Weights & Biases. The project, entity, mode and folder come from the user's own settings of wandb."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from carla_rl.training.loggers.tracker import Identity, Point

STEP = "global_step"  # wandb's own step may never go back, and an evaluation arrives after later training points
EXIT_CODES = {"finished": 0, "interrupted": 255, "failed": 1}  # wandb shows 255 as killed


class WandbTracker:
    def open(self, name: str, stored: Identity) -> Identity:
        self._run = wandb.init(
            id=stored.get("id"),
            project=stored.get("project"),
            entity=stored.get("entity"),
            name=os.environ.get("WANDB_NAME") or name,
            resume="allow" if stored else None,
            settings=wandb.Settings(console="off"),  # this process prints nothing of interest
        )
        self._run.define_metric(STEP)
        self._run.define_metric("*", step_metric=STEP)
        return {"id": self._run.id, "project": self._run.project or None, "entity": self._run.entity or None}

    def location(self) -> str:
        if self._run.offline or self._run.disabled:
            return str(Path(self._run.dir).parent)
        return str(self._run.url)

    def log_config(self, config: Mapping[str, Any]) -> None:
        self._run.config.update(dict(config), allow_val_change=True)

    def log_points(self, points: Sequence[Point], index: int) -> None:
        for offset, point in enumerate(points):
            self._log({STEP: point.step, **point.values}, index + offset)

    def log_video(self, path: Path, step: int, index: int) -> None:
        key = "videos/best" if path.name.startswith("best-") else "videos/evaluation"
        self._log({STEP: step, key: wandb.Video(str(path), caption=path.stem, format="mp4")}, index)

    def finish(self, status: str, best: Mapping[str, float]) -> None:
        self._run.summary.update(dict(best))
        self._run.finish(exit_code=EXIT_CODES[status])
        wandb.teardown()

    def _log(self, values: dict[str, Any], index: int) -> None:
        """Offline, wandb would number a resumed run's rows from 0 again, and they would clash when synced."""
        self._run.log(values, step=max(index, self._run.step), commit=True)
