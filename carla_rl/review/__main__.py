"""Watch runs and their episodes in a browser, also while they train.

examples:
  carla-rl review runs/Straight-20260101-120000
  carla-rl review runs                      # every run in that folder, grouped over seeds
  carla-rl review runs/NAME --report        # only write its report.html again
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Callable, Sequence
from pathlib import Path

from carla_rl import cli
from carla_rl.errors import CarlaRLError
from carla_rl.runs.folder import RunPaths

DEFAULT_PORTS = range(8350, 8400)
ANY_FREE_PORT = 0


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl review", __doc__)
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", type=cli.path, help="a run, a folder of runs, or the --out of evaluate")
    port_help = f"default: the first free one from {DEFAULT_PORTS[0]}"
    add("--port", metavar="P", type=cli.bounded_int(0, 65_535), help=port_help)
    add("--no-browser", action="store_true", help="only print the address")
    add("--report", action="store_true", help="write each run's report.html, and exit")
    return parser


def _is_run(path: Path) -> bool:
    paths = RunPaths(path)
    parts = paths.record, paths.config, paths.metrics, paths.evals, paths.episodes, path / "scores.json"
    return any(part.exists() for part in parts)


def _runs_in(path: Path) -> list[Path]:
    """The folder itself if it is a run, and else the runs in it. An empty folder is a run that has yet to start."""
    if not path.is_dir():
        raise CarlaRLError(f"{path} is not a folder. Give the folder that train made, such as runs/NAME.")
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    if _is_run(path) or not entries:
        return [path]
    runs = [entry for entry in entries if _is_run(entry)]
    if not runs:
        raise CarlaRLError(f"{path} is no run, and holds none. Give the folder that train made, such as runs/NAME.")
    return runs


def _find_runs(folders: Sequence[Path]) -> list[Path]:
    """The runs in these folders, in order and without duplicates."""
    runs = []
    for folder in folders:
        runs += [run.resolve() for run in _runs_in(folder)]
    return list(dict.fromkeys(runs))


def _listen(port: int | None) -> socket.socket:
    candidates = [*DEFAULT_PORTS, ANY_FREE_PORT] if port is None else [port]
    for candidate in candidates:
        try:
            return socket.create_server(("127.0.0.1", candidate))
        except OSError as error:
            cause = os.strerror(error.errno or 0)
    raise CarlaRLError(f"cannot listen on port {port}: {cause}. Choose another --port, or leave it out.")


def _has_display() -> bool:
    return sys.platform == "darwin" or "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ


def _announce(port: int, num_runs: int, open_browser: bool) -> None:
    url = f"http://127.0.0.1:{port}/"
    print(f"Reviewing {cli.counted(num_runs, 'run')} at {url}  (Ctrl-C stops)")
    if not _has_display():
        print(f"From another machine, first run: ssh -L {port}:127.0.0.1:{port} THIS_MACHINE")
    elif open_browser:
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
    sys.stdout.flush()


def _write_reports(runs: Sequence[Path]) -> None:
    from carla_rl.review.report import write_report

    for run in runs:
        paths = RunPaths(run)
        write_report(paths)
        print(f"Wrote {paths.report}")


def _serve(find_runs: Callable[[], list[Path]], num_runs: int, port: int | None, open_browser: bool) -> None:
    import uvicorn

    from carla_rl.review.server import ReviewServer

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the temporary videos are removed
    with _listen(port) as listener, tempfile.TemporaryDirectory(prefix="carla_rl-review-") as video_folder:
        app = ReviewServer(find_runs, Path(video_folder)).app()
        _announce(listener.getsockname()[1], num_runs, open_browser)
        with contextlib.suppress(KeyboardInterrupt):
            config = uvicorn.Config(app, log_level="critical", lifespan="off", timeout_graceful_shutdown=1)
            uvicorn.Server(config).run([listener])


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    runs = _find_runs(flags.runs)
    if flags.report:
        _write_reports(runs)
    else:
        _serve(lambda: _find_runs(flags.runs), len(runs), flags.port, open_browser=not flags.no_browser)
    return 0


if __name__ == "__main__":
    cli.run(main)
