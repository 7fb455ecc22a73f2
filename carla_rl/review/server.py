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
from carla_rl.evaluation.video.frames import frames
from carla_rl.rendering.video import encode
from carla_rl.review import report, views
from carla_rl.review.run_reader import RunReader, short_paths
from carla_rl.review.town_views import town_view
from carla_rl.runs.episode import Episode
from carla_rl.runs.episode_archive import EpisodeArchive

ALLOWED_HOSTS = ["127.0.0.1", "localhost"]  # with any port, so that a tunnel works
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; frame-ancestors 'none'"
)
NOT_FOUND = "There is no such run, evaluation or episode."
MAX_VIDEO_PATH_LENGTH = 255
DISCONNECT_POLL_SECONDS = 0.1


class _CancelledError(Exception):
    """The client no longer waits for the video."""


def _json_response(value: Any) -> Response:
    return Response(views.as_json(value), media_type="application/json", headers={"Cache-Control": "no-store"})


class ReviewServer:
    """The page's routes.

    In a path, `run` is a run's `id` in the response of /api/runs, or its index there, which may change with a restart.
    `name` is an archive's. `car` picks which of several learning cars an episode follows.
    """

    def __init__(self, find_runs: Callable[[], Sequence[Path]], video_folder: Path) -> None:
        self._find_runs = find_runs
        self._readers = [RunReader(run) for run in find_runs()]
        self._video_folder = video_folder
        self._render_lock = threading.Lock()  # one video at a time, to leave the cores to a trainer

    def app(self) -> Starlette:
        episode_path = "{kind}/{run}/{name}/{number:int}"  # kind is "episode" or "expert"
        html = report.page_html('<script src="plotly.js"></script><script src="page.js"></script>')
        routes = [
            Route("/", lambda _: HTMLResponse(html, headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY})),
            Route("/plotly.js", lambda _: FileResponse(report.plotly_js_path(), media_type="text/javascript")),
            Route("/page.js", lambda _: Response(report.page_script(), media_type="text/javascript")),
            Route("/api/runs", self._get_runs),
            Route("/api/gallery/{run}/{name}", self._get_gallery),
            Route("/api/town/{run}/{key}", self._get_town),
            Route(f"/api/film/{episode_path}", self._post_render, methods=["POST"]),
            Route(f"/api/film/{episode_path}/{{car:int}}", self._post_render, methods=["POST"]),
            Route(f"/api/{episode_path}", self._get_trace),
            Route(f"/api/{episode_path}/{{car:int}}", self._get_trace),
            Route("/videos/{run}/{path:path}", self._get_stored_video),
            Route("/films/{name}", self._get_rendered_video),
        ]
        host_check = Middleware(TrustedHostMiddleware, allowed_hosts=ALLOWED_HOSTS, www_redirect=False)
        exception_handlers: dict[Any, Any] = {
            CarlaRLError: lambda _, error: PlainTextResponse(str(error), 422),
            Exception: lambda _, error: PlainTextResponse(f"This cannot be shown: {error!r}", 500),
        }
        return Starlette(routes=routes, middleware=[host_check], exception_handlers=exception_handlers)

    def _get_runs(self, request: Request) -> Response:
        with contextlib.suppress(CarlaRLError, OSError):
            self._add_new_runs()
        readers = self._readers
        paths = short_paths([reader.paths.path for reader in readers])
        overviews = [{**reader.overview(), "short_path": path} for reader, path in zip(readers, paths, strict=True)]
        return _json_response(overviews)

    def _get_gallery(self, request: Request) -> Response:
        return _json_response(views.gallery(self._reader(request), self._archive(request)))

    def _get_town(self, request: Request) -> Response:
        key = request.path_params["key"]
        archives = [archive for archive in self._reader(request).archives().values() if key in archive.about["towns"]]
        if not archives:
            raise HTTPException(404, NOT_FOUND)
        return _json_response(town_view(archives, key))

    def _get_trace(self, request: Request) -> Response:
        return _json_response(views.trace(self._episode(request)))

    def _get_stored_video(self, request: Request) -> Response:
        reader = self._reader(request)
        name = request.path_params["path"]
        is_valid_name = "\0" not in name and len(name) <= MAX_VIDEO_PATH_LENGTH and name.endswith(".mp4")
        if not is_valid_name or not reader.contains(reader.paths.path / name):
            raise HTTPException(404, NOT_FOUND)
        return FileResponse(reader.paths.path / name, media_type="video/mp4", headers={"Cache-Control": "no-cache"})

    def _get_rendered_video(self, request: Request) -> Response:
        name = request.path_params["name"]
        if name not in {path.name for path in self._video_folder.glob("*.mp4")}:
            raise HTTPException(404, NOT_FOUND)
        return FileResponse(self._video_folder / name, media_type="video/mp4")

    async def _post_render(self, request: Request) -> Response:
        """Responds with the video's URL once it is rendered. Rendering is cancelled if the client disconnects."""
        if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
            raise HTTPException(403, "Only the review page may ask for a video.")
        cancelled = threading.Event()

        def raise_if_cancelled() -> None:
            if cancelled.is_set():
                raise _CancelledError

        rendering = asyncio.ensure_future(run_in_threadpool(self._render_video, request, raise_if_cancelled))
        try:
            while not rendering.done():
                await asyncio.wait([rendering], timeout=DISCONNECT_POLL_SECONDS)
                if await request.is_disconnected():
                    cancelled.set()
            return _json_response(f"films/{rendering.result()}")
        except _CancelledError:
            return Response(status_code=204)
        finally:
            cancelled.set()

    def _render_video(self, request: Request, raise_if_cancelled: Callable[[], None]) -> str:
        """Renders the episode unless that has been done, and returns the file's name."""
        archive = self._archive(request)
        cache_key = f"{self._reader(request).id} {request.path_params!a} {archive.path.stat().st_mtime_ns}"
        digest = hashlib.sha256(cache_key.encode()).hexdigest()[:16]
        path = self._video_folder / f"{digest}.mp4"
        caption = archive.about["caption"] if request.path_params["kind"] == "episode" else views.EXPERT
        with self._render_lock:
            if not path.exists():
                raise_if_cancelled()
                encode(path, frames(self._episode(request), caption), raise_if_cancelled)
        return path.name

    def _add_new_runs(self) -> None:
        """New runs come last, so that indices stay valid. A folder that was empty is replaced by the runs in it."""
        runs = self._find_runs()
        parents = {run.parent for run in runs}
        kept = [reader for reader in self._readers if reader.paths.path in runs or reader.paths.path not in parents]
        known = {reader.paths.path for reader in kept}
        self._readers = kept + [RunReader(run) for run in runs if run not in known]

    def _reader(self, request: Request) -> RunReader:
        for index, reader in enumerate(self._readers):
            if request.path_params["run"] in (reader.id, str(index)):
                return reader
        raise HTTPException(404, NOT_FOUND)

    def _archive(self, request: Request) -> EpisodeArchive:
        archive = self._reader(request).archive(request.path_params["name"])
        if archive is None:
            raise HTTPException(404, NOT_FOUND)
        return archive

    def _episode(self, request: Request) -> Episode:
        archive = self._archive(request)
        kind = request.path_params["kind"]
        number = request.path_params["number"]
        is_driving_episode = "place" in archive.rows.get(number, {})  # "place" is the key of its town
        if kind not in ("episode", "expert") or not is_driving_episode:
            raise HTTPException(404, NOT_FOUND)
        (episode,) = views.expert_episodes(archive, [number]) if kind == "expert" else archive.episodes([number])
        car = request.path_params.get("car")
        if car is None or car == episode.car:
            return episode
        view = archive.other_view(number, car) if kind == "episode" else None
        if view is None:
            raise HTTPException(404, f"That evaluation did not store the view of car {car}. Evaluate its policy again.")
        return view
