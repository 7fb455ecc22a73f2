"""Videos that play in a browser at real speed, made without a display."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from carla_rl.evaluation.video.frames import frames
from carla_rl.rendering.video import encode
from carla_rl.runs.episode import Episode


def record(
    episodes: Sequence[Episode], count: int, stem: Path, caption: str, heartbeat: Callable[[], None]
) -> list[Path]:
    """Writes videos of `count` episodes, the worst first. Calls `heartbeat` at every frame."""
    paths = []
    for episode in sorted(episodes, key=lambda episode: episode.rank)[:count]:
        outcome = "success" if episode.success else f"failure-{episode.ending}"
        paths.append(stem.with_name(f"{stem.name}-episode-{episode.number:03d}-{outcome}.mp4"))
        encode(paths[-1], frames(episode, caption), heartbeat)
    return paths
