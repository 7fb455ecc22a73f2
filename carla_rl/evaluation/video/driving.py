"""Videos of a driving task's episodes."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from carla_rl.evaluation.video.frames import frames
from carla_rl.rendering.video import encode
from carla_rl.runs import ranking
from carla_rl.runs.episode import Episode
from carla_rl.runs.episode_archive import EpisodeArchive


def record(
    episodes: Sequence[Episode], count: int, stem: Path, caption: str, heartbeat: Callable[[], None]
) -> list[Path]:
    """Writes videos of `count` episodes, the worst first. Calls `heartbeat` at every frame."""
    rows = [
        {"episode": index, "success": each.success, "return": each.rewards.sum(), "scenario_type": each.scenario_type}
        for index, each in enumerate(episodes)
    ]
    return [_write(episodes[index], stem, caption, heartbeat) for index in ranking.worst_first(rows)[:count]]


def record_stored(
    archive: EpisodeArchive, count: int, stem: Path, caption: str, heartbeat: Callable[[], None] = lambda: None
) -> list[Path]:
    """The same, with one episode in memory at a time."""
    numbers = archive.worst_first()[:count]
    return [_write(archive.episodes([number])[0], stem, caption, heartbeat) for number in numbers]


def _write(episode: Episode, stem: Path, caption: str, heartbeat: Callable[[], None]) -> Path:
    cause = episode.failure_reason if episode.route_log else episode.cause
    outcome = "success" if episode.success else f"failure-{cause}"
    if episode.scenario_type:
        outcome = f"{re.sub(r'[^A-Za-z0-9]+', '_', episode.scenario_type)}-{outcome}"
    path = stem.with_name(f"{stem.name}-episode-{episode.number:03d}-{outcome}.mp4")
    encode(path, frames(episode, caption), heartbeat)
    return path
