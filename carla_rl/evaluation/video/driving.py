"""Videos of a driving task's episodes."""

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
        outcome = "success" if episode.success else f"failure-{episode.cause}"
        path = stem.with_name(f"{stem.name}-episode-{episode.number:03d}-{outcome}.mp4")
        encode(path, frames(episode, caption), heartbeat)
        paths.append(path)
    return paths
