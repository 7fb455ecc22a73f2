"""The review page's web server. It only reads the runs: videos made on request go to a temporary folder."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.frames import frames
from carla_rl.rendering.video import encode
from carla_rl.review import report, views
from carla_rl.review.reading import RunReader
from carla_rl.runs.episode import Episode
from carla_rl.runs.episode_archive import EpisodeArchive

HOSTS = ["127.0.0.1", "localhost"]  # with any port, so that a tunnel works
POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; frame-ancestors 'none'"
MISSING = "There is no such run, evaluation or episode."


class _Abandoned(Exception):
    """Nobody waits for the video any more."""


def _json(value: Any) -> Response:
    return Response(views.as_json(value), media_type="application/json", headers={"Cache-Control": "no-store"})


class Review:
    def __init__(self, find_runs: Callable[[], Sequence[Path]], scratch: Path) -> None:
        self._find_runs = find_runs
        self._readers = [RunReader(run) for run in find_runs()]
        self._scratch = scratch
        self._filming = threading.Lock()  # one at a time, to leave the cores to a trainer

    def app(self) -> Starlette:
        one = "{kind}/{run:int}/{name}/{number:int}"
        html = report.page('<script src="plotly.js"></script><script src="page.js"></script>')
        routes = [
            Route("/", lambda _: HTMLResponse(html, headers={"Content-Security-Policy": POLICY})),
            Route("/plotly.js", lambda _: FileResponse(report.chart_library(), media_type="text/javascript")),
            Route("/page.js", lambda _: Response(report.script(), media_type="text/javascript")),
            Route("/api/runs", self._runs),
            Route("/api/gallery/{run:int}/{name}", lambda r: _json(views.gallery(self._reader(r), self._archive(r)))),
            Route("/api/town/{run:int}/{key}", self._town),
            Route(f"/api/{one}", lambda request: _json(views.trace(self._episode(request)))),
            Route(f"/api/film/{one}", self._film, methods=["POST"]),
            Route("/videos/{run:int}/{path:path}", self._stored_video),
            Route("/films/{name}", self._fresh_video),
        ]
        hosts = Middleware(TrustedHostMiddleware, allowed_hosts=HOSTS, www_redirect=False)
        errors: dict[Any, Any] = {
            CarlaRLError: lambda _, error: PlainTextResponse(str(error), 422),
            Exception: lambda _, error: PlainTextResponse(f"This cannot be shown: {error!r}", 500),
        }
        return Starlette(routes=routes, middleware=[hosts], exception_handlers=errors)

    def _runs(self, request: Request) -> Response:
        """Runs that have begun since come last, so that links stay true. A folder that was empty makes way for them."""
        with contextlib.suppress(CarlaRLError, OSError):
            found = self._find_runs()
            kept = [
                reader
                for reader in self._readers
                if not any(run.parent == reader.paths.path for run in found) or reader.paths.path in found
            ]
            self._readers = kept + [RunReader(run) for run in found if all(run != each.paths.path for each in kept)]
        return _json([reader.overview() for reader in self._readers])

    def _reader(self, request: Request) -> RunReader:
        if request.path_params["run"] >= len(self._readers):
            raise HTTPException(404, MISSING)
        return self._readers[request.path_params["run"]]

    def _archive(self, request: Request) -> EpisodeArchive:
        if (archive := self._reader(request).archive(request.path_params["name"])) is None:
            raise HTTPException(404, MISSING)
        return archive

    def _town(self, request: Request) -> Response:
        key = request.path_params["key"]
        for archive in self._reader(request).archives().values():
            if key in archive.about["towns"]:
                return _json(views.town_view(archive.town(key)))
        raise HTTPException(404, MISSING)

    def _episode(self, request: Request) -> Episode:
        archive = self._archive(request)
        kind = request.path_params["kind"]
        number = request.path_params["number"]
        if kind not in ("episode", "expert") or "place" not in archive.rows.get(number, {}):
            raise HTTPException(404, MISSING)
        return (archive.episodes([number]) if kind == "episode" else views.expert_episodes(archive, [number]))[0]

    def _stored_video(self, request: Request) -> Response:
        reader = self._reader(request)
        name = request.path_params["path"]
        if "\0" in name or len(name) > 255 or not name.endswith(".mp4") or not reader.holds(reader.paths.path / name):
            raise HTTPException(404, MISSING)
        return FileResponse(reader.paths.path / name, media_type="video/mp4", headers={"Cache-Control": "no-cache"})

    def _fresh_video(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in {path.name for path in self._scratch.glob("*.mp4")}:
            raise HTTPException(404, MISSING)
        return FileResponse(self._scratch / name, media_type="video/mp4")

    async def _film(self, request: Request) -> Response:
        """Answers with the video's address once it is made. It is given up if the page moves on first."""
        if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
            raise HTTPException(403, "Only the review page may ask for a video.")
        left = threading.Event()

        def heartbeat() -> None:
            if left.is_set():
                raise _Abandoned

        work = asyncio.ensure_future(run_in_threadpool(self._make_video, request, heartbeat))
        try:
            while not (await asyncio.wait([work], timeout=0.1))[0]:
                if await request.is_disconnected():
                    left.set()
            return _json(f"films/{work.result()}")
        except _Abandoned:
            return Response(status_code=204)
        finally:
            left.set()

    def _make_video(self, request: Request, heartbeat: Callable[[], None]) -> str:
        archive = self._archive(request)
        name = hashlib.sha256(f"{request.url.path} {archive.path.stat().st_mtime_ns}".encode()).hexdigest()[:16]
        path = self._scratch / f"{name}.mp4"
        own = request.path_params["kind"] == "episode"
        with self._filming:
            if not path.exists():
                heartbeat()
                encode(
                    path, frames(self._episode(request), archive.about["caption"] if own else views.EXPERT), heartbeat
                )
        return path.name
