"""The review page as HTML: for the server, and with its data embedded as a run's report.html."""

from __future__ import annotations

import collections
import contextlib
import importlib.util
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from carla_rl.errors import CarlaRLError
from carla_rl.files import write_bytes
from carla_rl.review.run_reader import RunReader
from carla_rl.runs.episode import Episode
from carla_rl.runs.episode_archive import EpisodeArchive
from carla_rl.runs.folder import RunPaths

PAGE_FOLDER = Path(__file__).with_name("page")
SCRIPTS = (
    *("dom", "data", "route", "names", "plots", "drawing"),
    *("overview", "episodes", "scenarios", "map", "timeline", "playhead", "traces", "video", "player", "app"),
)
"""The page's scripts. They are joined in this order, and share one scope."""

# What a report embeds at most.
MAX_GALLERY_ROWS = 20_000
MAX_TRACE_BYTES = 4_000_000
NUM_DETAILED_EVALUATIONS = 2  # the best and the newest
NUM_WORST_EPISODES = 12  # of a detailed evaluation, and one of any other: taken first, and even if they succeeded
NUM_EXPERT_EPISODES = 4  # of the best evaluation

EPISODES_READ_AT_ONCE = 16


def plotly_js_path() -> Path:
    """plotly.js, as the Python package ships it."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise CarlaRLError("the review page needs plotly. Run: pip install plotly")
    return Path(spec.origin).with_name("package_data") / "plotly.min.js"


def page_script() -> str:
    """The first script stays first, since it turns on strict mode."""
    from carla_rl.review import town_views, views

    first, *others = [(PAGE_FOLDER / f"{name}.js").read_text("utf-8") for name in SCRIPTS]
    return "\n".join([first, f"const LOOKS = {views.as_json(town_views.looks())};", *others])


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
        self._followed: list[_Followed] = []

    def collect(self) -> dict[str, Any]:
        overview = self._reader.overview()
        self._responses["runs"] = [overview]
        best = overview["record"].get("best") or {}
        result = overview["result"] or {}

        def best_then_newest(archive: EpisodeArchive) -> tuple[bool, float]:
            """A test counts as newer than any evaluation during training."""
            step = archive.about.get("step", math.inf)
            return step != best.get("step") and archive.name != result.get("name"), -step

        archives = []
        for archive in sorted(self._reader.archives().values(), key=best_then_newest):
            with contextlib.suppress(CarlaRLError):
                if self._add_gallery(archive) and archive.about["towns"]:
                    archives.append(archive)
        if archives:
            self._add_towns(archives)
            self._add_failures(archives)
            self._add_successes(archives)
            self._add_other_views()
        return self._responses

    def _add_gallery(self, archive: EpisodeArchive) -> bool:
        """Returns whether there was room."""
        from carla_rl.review import views

        if self._num_rows and self._num_rows + archive.about["scores"]["episodes"] > MAX_GALLERY_ROWS:
            return False
        self._responses[f"gallery/0/{archive.name}"] = views.gallery(self._reader, archive)
        self._num_rows += len(archive.rows)
        for key in archive.about["towns"]:
            archive.town(key)  # raises if it is damaged
        return True

    def _add_towns(self, archives: Sequence[EpisodeArchive]) -> None:
        from carla_rl.review.town_views import town_view

        for key in {key for archive in archives for key in archive.about["towns"]}:
            in_town = [archive for archive in archives if key in archive.about["towns"]]
            self._responses[f"town/0/{key}"] = town_view(in_town, key)

    def _add_failures(self, archives: Sequence[EpisodeArchive]) -> None:
        """Each evaluation's worst come first, so that no evaluation takes all the room."""
        for rank, archive in enumerate(archives):
            self._add_episodes(archive, _failures(archive)[: _num_worst(rank)])
            if rank == 0:
                self._add_expert(archive)
        for archive in archives:
            self._add_episodes(archive, _failures(archive))

    def _add_successes(self, archives: Sequence[EpisodeArchive]) -> None:
        for rank, archive in enumerate(archives):
            with_video = [number for number in self._reader.videos(archive.name) if number in archive.rows]
            self._add_episodes(archive, with_video + archive.worst_first()[: _num_worst(rank)])
            if rank == 0:
                self._add_expert(archive)

    def _add_episodes(self, archive: EpisodeArchive, numbers: Sequence[int]) -> None:
        missing = [number for number in dict.fromkeys(numbers) if not self._has("episode", archive, number)]
        for first in range(0, len(missing), EPISODES_READ_AT_ONCE):
            if self._trace_bytes_left <= 0:
                return
            with contextlib.suppress(CarlaRLError):
                for episode in archive.episodes(missing[first : first + EPISODES_READ_AT_ONCE]):
                    is_added = self._add_trace(f"episode/0/{archive.name}/{episode.number}", episode)
                    if is_added and episode.car:
                        self._followed.append(_Followed(archive, episode.number, episode.car))

    def _add_expert(self, archive: EpisodeArchive) -> None:
        """For those of the worst episodes that the report holds."""
        from carla_rl.review import views

        held = [
            number for number in archive.worst_first()[:NUM_EXPERT_EPISODES] if self._has("episode", archive, number)
        ]
        missing = [number for number in held if not self._has("expert", archive, number)]
        if self._trace_bytes_left > 0:
            with contextlib.suppress(CarlaRLError):
                for episode in views.expert_episodes(archive, missing, self._heartbeat):
                    self._add_trace(f"expert/0/{archive.name}/{episode.number}", episode)

    def _add_other_views(self) -> None:
        """With several learning cars: those that let two evaluations of an episode follow the same car."""
        cars = collections.defaultdict(set)
        for _, number, car in self._followed:
            cars[number].add(car)
        for archive, number, own_car in self._followed:
            for car in sorted(cars[number] - {own_car}):
                with contextlib.suppress(CarlaRLError):
                    view = archive.other_view(number, car) if self._trace_bytes_left > 0 else None
                    if view:
                        self._add_trace(f"episode/0/{archive.name}/{number}/{car}", view)

    def _has(self, kind: str, archive: EpisodeArchive, number: int) -> bool:
        return f"{kind}/0/{archive.name}/{number}" in self._responses

    def _add_trace(self, path: str, episode: Episode) -> bool:
        """Returns whether it was added. The first that does not fit fills the report, unless it could never fit."""
        from carla_rl.review import views

        self._heartbeat()
        trace = views.trace(episode)
        size = len(views.as_json(trace))
        if size > MAX_TRACE_BYTES:
            return False
        self._trace_bytes_left -= size
        if self._trace_bytes_left < 0:
            return False
        self._responses[path] = trace
        return True


class _Followed(NamedTuple):
    """Which of several learning cars an embedded episode follows."""

    archive: EpisodeArchive
    number: int
    car: int


def _failures(archive: EpisodeArchive) -> list[int]:
    """The worst first."""
    return [number for number in archive.worst_first() if not archive.rows[number]["success"]]


def _num_worst(rank: int) -> int:
    return NUM_WORST_EPISODES if rank < NUM_DETAILED_EVALUATIONS else 1
