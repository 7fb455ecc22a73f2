"""Videos of other Gymnasium environments: their own images, over a line with the step and the return."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import gymnasium
import numpy as np

from carla_rl.env.config.external_env import ExternalEnvConfig
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.external_rollouts import ExternalEpisode, rollout
from carla_rl.rendering.video import encode
from carla_rl.rendering.widgets import MUTED, PANEL, draw_text

MIN_WIDTH = 480
FOOTER_HEIGHT = 56
DEFAULT_FPS = 30


def record(
    config: ExternalEnvConfig,
    driver: Any,
    episodes: Sequence[ExternalEpisode],
    count: int,
    stem: Path,
    caption: str,
    heartbeat: Callable[[], None],
) -> list[Path]:
    """Runs the `count` worst episodes again under their seeds, this time with images."""
    paths = []
    for episode in sorted(episodes, key=lambda episode: (bool(episode.success), episode.episode_return))[:count]:
        path = stem.with_name(f"{stem.name}-episode-{episode.number:03d}.mp4")
        with contextlib.closing(config.make(render=True)) as env:
            images = _frames(env, driver, episode, f"{config.id}  |  {caption}")
            encode(path, images, heartbeat, rate=round(env.metadata.get("render_fps") or DEFAULT_FPS))
        paths.append(path)
    return paths


def _frames(env: gymnasium.Env[Any, Any], driver: Any, episode: ExternalEpisode, caption: str) -> Iterator[np.ndarray]:
    for so_far in rollout(env, driver, episode.number, episode.seed):
        rendered = env.render()
        if not isinstance(rendered, np.ndarray) or rendered.ndim != 3:
            raise CarlaRLError("the environment draws no rgb_array")
        zoom = math.ceil(MIN_WIDTH / rendered.shape[1])
        rgb = np.ascontiguousarray(rendered[:, :, :3])
        scaled = cv2.resize(rgb, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST)
        height, width = scaled.shape[:2]
        shape = height + height % 2 + FOOTER_HEIGHT, width + width % 2, 3  # H.264 needs even sides
        image = np.full(shape, PANEL, np.uint8)
        image[:height, :width] = scaled
        draw_text(
            image, 12, height + 6, f"step {so_far.steps}    return {so_far.episode_return:.1f}    {so_far.ending}", 18
        )
        draw_text(image, 12, height + 32, caption, 14, MUTED)
        yield image
