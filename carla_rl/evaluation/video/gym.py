"""Videos of other Gymnasium environments: their own pictures, over a line with the step and the return."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import gymnasium
import numpy as np

from carla_rl.env.config.gym_env import GymEnvConfig
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.gym_rollouts import Outcome, moments
from carla_rl.rendering.video import encode
from carla_rl.rendering.widgets import MUTED, PANEL, text

LEAST_WIDTH = 480
FOOTER = 56


def record(
    settings: GymEnvConfig,
    driver: Any,
    outcomes: Sequence[Outcome],
    count: int,
    stem: Path,
    caption: str,
    heartbeat: Callable[[], None],
) -> list[Path]:
    """Plays the `count` worst episodes again under their seeds, this time with pictures."""
    paths = []
    for outcome in sorted(outcomes, key=lambda outcome: (bool(outcome.success), outcome.total))[:count]:
        paths.append(stem.with_name(f"{stem.name}-episode-{outcome.number:03d}.mp4"))
        with contextlib.closing(settings.make(render=True)) as env:
            pictures = _frames(env, driver, outcome.seed, f"{settings.id}  |  {caption}")
            encode(paths[-1], pictures, heartbeat, rate=round(env.metadata.get("render_fps") or 30))
    return paths


def _frames(env: gymnasium.Env[Any, Any], driver: Any, seed: int, caption: str) -> Iterator[np.ndarray]:
    for step, (total, ending, _) in enumerate(moments(env, driver, seed)):
        picture = env.render()
        if not isinstance(picture, np.ndarray) or picture.ndim != 3:
            raise CarlaRLError("the environment draws no rgb_array")
        zoom = -(-LEAST_WIDTH // picture.shape[1])
        picture = cv2.resize(
            np.ascontiguousarray(picture[:, :, :3]), None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST
        )
        height, width = picture.shape[:2]
        image = np.full((height + height % 2 + FOOTER, width + width % 2, 3), PANEL, np.uint8)  # H.264 needs even sides
        image[:height, :width] = picture
        text(image, 12, height + 6, f"step {step}    return {total:.1f}    {ending}", 18)
        text(image, 12, height + 32, caption, 14, MUTED)
        yield image
