"""The review page as HTML: for the server, and with its data embedded as a run's report.html."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from carla_rl.errors import CarlaRLError
from carla_rl.files import write_bytes
from carla_rl.review.run_reader import RunReader
from carla_rl.runs.episode import Episode
from carla_rl.runs.episode_archive import EpisodeArchive
from carla_rl.runs.folder import RunPaths

PAGE_FOLDER = Path(__file__).with_name("page")
SCRIPTS = ("dom", "data", "plots", "drawing", "overview", "episodes", "map", "playhead", "traces", "player", "app")
"""The page's scripts. They are joined in this order, and share one scope."""

# What a report embeds at most.
MAX_GALLERY_ROWS = 20_000
MAX_TRACE_BYTES = 4_000_000
NUM_DETAILED_EVALUATIONS = 2  # the best and the newest
NUM_WORST_EPISODES = 12  # of a detailed evaluation; the others have one each
NUM_EXPERT_EPISODES = 4  # of the best evaluation


def plotly_js_path() -> Path:
    """plotly.js, as the Python package ships it."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise CarlaRLError("the review page needs plotly. Run: pip install plotly")
    return Path(spec.origin).with_name("package_data") / "plotly.min.js"


def page_script() -> str:
    return "\n".join((PAGE_FOLDER / f"{name}.js").read_text("utf-8") for name in SCRIPTS)


def page_html(script_tags: str) -> str:
    before, after = (PAGE_FOLDER / "index.html").read_text("utf-8").split("<!-- scripts -->")
    style = (PAGE_FOLDER / "style.css").read_text("utf-8")
    return before.replace("/* style */", style) + script_tags + after


def write_report(paths: RunPaths, heartbeat: Callable[[], None] = lambda: None) -> None:
    from carla_rl.review.views import as_json

    data = as_json(_ReportData(RunReader(paths.path), heartbeat).collect())
    plotly = plotly_js_path().read_text("utf-8").replace("</script", "<\\/script")
    script_tags = [
        f'<script id="data" type="application/json">{data}</script>',
        f"<script>{plotly}</script>",
        f"<script>{page_script()}</script>",
    ]
    write_bytes(paths.report, page_html("".join(script_tags)).encode())


def refresh_report(paths: RunPaths, heartbeat: Callable[[], None] = lambda: None) -> list[str]:
    """Returns a warning instead of failing: a run is worth more than its report."""
    try:
        write_report(paths, heartbeat)
    except Exception as error:
        return [f"WARNING: report.html was not written ({error}). `carla-rl review --report` tries again."]
    return []


class _ReportData:
    """The responses that the server would give for one run, by API path, as many as fit a file of reasonable size."""

    def __init__(self, reader: RunReader, heartbeat: Callable[[], None]) -> None:
        self._reader = reader
        self._heartbeat = heartbeat
        self._responses: dict[str, Any] = {}
        self._num_rows = 0
        self._trace_bytes_left = MAX_TRACE_BYTES

    def collect(self) -> dict[str, Any]:
        overview = self._reader.overview()
        self._responses["runs"] = [overview]
        best = overview["record"].get("best") or {}

        def best_then_newest(archive: EpisodeArchive) -> tuple[bool, int]:
            return archive.about.get("step") != best.get("step"), -archive.about.get("step", 0)

        for rank, archive in enumerate(sorted(self._reader.archives().values(), key=best_then_newest)):
            with contextlib.suppress(CarlaRLError):
                self._add_evaluation(archive, rank)
        return self._responses

    def _add_evaluation(self, archive: EpisodeArchive, rank: int) -> None:
        from carla_rl.review import views

        if rank > 0 and self._num_rows + archive.about["scores"]["episodes"] > MAX_GALLERY_ROWS:
            return
        self._responses[f"gallery/0/{archive.name}"] = views.gallery(self._reader, archive)
        self._num_rows += len(archive.rows)
        for key in archive.about["towns"]:
            if f"town/0/{key}" not in self._responses:
                self._responses[f"town/0/{key}"] = views.town_view(archive.town(key))
        if not archive.about["towns"] or self._trace_bytes_left < 0:
            return

        num_worst = NUM_WORST_EPISODES if rank < NUM_DETAILED_EVALUATIONS else 1
        worst = archive.worst_first()[:num_worst]
        with_video = [number for number in self._reader.videos(archive.name) if number in archive.rows]
        numbers = list(dict.fromkeys(with_video + worst))
        self._add_traces(f"episode/0/{archive.name}", archive.episodes(numbers))
        if rank == 0:
            expert_episodes = views.expert_episodes(archive, worst[:NUM_EXPERT_EPISODES], self._heartbeat)
            self._add_traces(f"expert/0/{archive.name}", expert_episodes)

    def _add_traces(self, path_prefix: str, episodes: Iterable[Episode]) -> None:
        from carla_rl.review import views

        for episode in episodes:
            self._heartbeat()
            if self._trace_bytes_left > 0:
                trace = views.trace(episode)
                self._responses[f"{path_prefix}/{episode.number}"] = trace
                self._trace_bytes_left -= len(views.as_json(trace))
