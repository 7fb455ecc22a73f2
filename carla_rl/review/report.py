"""The review page as HTML: for the server, and with its data inside as a run's report.html."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

from carla_rl.errors import CarlaRLError
from carla_rl.files import write_bytes
from carla_rl.review.reading import RunReader
from carla_rl.runs.folder import RunPaths

PAGE = Path(__file__).with_name("page")
SCRIPTS = ("dom", "data", "plots", "drawing", "overview", "episodes", "map", "playhead", "player", "app")
MOST_ROWS, MOST_TRACE_BYTES = 20_000, 4_000_000  # in a report
WORST, WITH_EXPERT = 12, 4  # of the best and the newest evaluation


def chart_library() -> Path:
    """plotly.js, as the Python package ships it."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise CarlaRLError("the review page needs plotly. Run: pip install plotly")
    return Path(spec.origin).with_name("package_data") / "plotly.min.js"


def script() -> str:
    return "\n".join((PAGE / f"{name}.js").read_text("utf-8") for name in SCRIPTS)


def page(scripts: str) -> str:
    before, after = (PAGE / "index.html").read_text("utf-8").split("<!-- scripts -->")
    return before.replace("/* style */", (PAGE / "style.css").read_text("utf-8")) + scripts + after


def write_report(paths: RunPaths, heartbeat: Callable[[], None] = lambda: None) -> None:
    from carla_rl.review.views import as_json

    data = as_json(_collect(RunReader(paths.path), heartbeat))
    library = chart_library().read_text("utf-8").replace("</script", "<\\/script")
    scripts = f'<script id="data" type="application/json">{data}</script><script>{library}</script>'
    write_bytes(paths.report, page(f"{scripts}<script>{script()}</script>").encode())


def refresh_report(paths: RunPaths, heartbeat: Callable[[], None] = lambda: None) -> list[str]:
    """Returns a warning instead of failing: a run is worth more than its report."""
    try:
        write_report(paths, heartbeat)
    except Exception as error:
        return [f"WARNING: report.html was not written ({error}). `carla-rl review --report` tries again."]
    return []


def _collect(reader: RunReader, heartbeat: Callable[[], None]) -> dict[str, Any]:
    """What the server would answer, by path, as far as a file of reasonable size can hold it."""
    from carla_rl.review import views

    overview = reader.overview()
    archives = reader.archives()
    best = (overview["record"].get("best") or {}).get("step")
    order = sorted(archives.values(), key=lambda each: (each.about.get("step") != best, -each.about.get("step", 0)))
    data: dict[str, Any] = {"runs": [overview]}
    rows = 0
    room = MOST_TRACE_BYTES
    for rank, archive in enumerate(order):
        with contextlib.suppress(CarlaRLError):
            if rank and rows + archive.about["scores"]["episodes"] > MOST_ROWS:
                continue
            data[f"gallery/0/{archive.name}"] = views.gallery(reader, archive)
            rows = rows + len(archive.rows)
            for key in archive.about["towns"]:
                data[f"town/0/{key}"] = data.get(f"town/0/{key}") or views.town_view(archive.town(key))
            if not archive.about["towns"] or room < 0:
                continue
            worst = archive.worst_first()[: WORST if rank < 2 else 1]
            numbers = dict.fromkeys([*(n for n in reader.videos(archive.name) if n in archive.rows), *worst])
            for kind in ("episode", "expert") if rank == 0 else ("episode",):
                own = kind == "episode"
                for episode in (
                    archive.episodes(list(numbers))
                    if own
                    else views.expert_episodes(archive, worst[:WITH_EXPERT], heartbeat)
                ):
                    heartbeat()
                    if room > 0:
                        data[f"{kind}/0/{archive.name}/{episode.number}"] = found = views.trace(episode)
                        room -= len(views.as_json(found))
    return data
