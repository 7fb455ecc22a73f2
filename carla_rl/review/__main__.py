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
from collections.abc import Sequence
from pathlib import Path

from carla_rl import cli
from carla_rl.errors import CarlaRLError
from carla_rl.runs.folder import RunPaths

PORTS = range(8350, 8400)


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl review", __doc__)
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", type=Path, help="a run, a folder of runs, or the --out of evaluate")
    add("--port", metavar="P", type=cli.whole_number(0, 65_535), help=f"default: the first free one from {PORTS[0]}")
    add("--no-browser", action="store_true", help="only print the address")
    add("--report", action="store_true", help="write each run's report.html, and exit")
    return parser


def _is_run(path: Path) -> bool:
    paths = RunPaths(path)
    return any(part.exists() for part in (paths.record, paths.config, paths.metrics, paths.evals, paths.episodes))


def _runs_in(path: Path) -> list[Path]:
    """An empty folder is a run that has yet to start."""
    if not path.is_dir():
        raise CarlaRLError(f"{path} is not a folder. Give the folder that train made, such as runs/NAME.")
    visible = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    if runs := [path] if _is_run(path) or not visible else list(filter(_is_run, visible)):
        return runs
    raise CarlaRLError(f"{path} is no run, and holds none. Give the folder that train made, such as runs/NAME.")


def _listen(port: int | None) -> socket.socket:
    for each in [*PORTS, 0] if port is None else [port]:
        try:
            return socket.create_server(("127.0.0.1", each))
        except OSError as error:
            cause = os.strerror(error.errno or 0)
    raise CarlaRLError(f"cannot listen on port {port}: {cause}. Choose another --port, or leave it out.")


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)

    def find_runs() -> list[Path]:
        return list(dict.fromkeys(run.resolve() for path in flags.runs for run in _runs_in(path.expanduser())))

    runs = find_runs()
    if flags.report:
        from carla_rl.review.report import write_report

        for paths in map(RunPaths, runs):
            write_report(paths)
            print(f"Wrote {paths.report}")
        return 0

    import uvicorn

    from carla_rl.review.server import Review

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the temporary videos are removed
    with _listen(flags.port) as listener, tempfile.TemporaryDirectory(prefix="carla_rl-review-") as scratch:
        app = Review(find_runs, Path(scratch)).app()
        port = listener.getsockname()[1]
        print(f"Reviewing {len(runs)} run{'s' * (len(runs) > 1)} at http://127.0.0.1:{port}/  (Ctrl-C stops)")
        has_display = sys.platform == "darwin" or bool({"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys())
        if not has_display:
            print(f"From another machine, first run: ssh -L {port}:127.0.0.1:{port} THIS_MACHINE")
        elif not flags.no_browser:
            threading.Thread(target=webbrowser.open, args=(f"http://127.0.0.1:{port}/",), daemon=True).start()
        sys.stdout.flush()
        with contextlib.suppress(KeyboardInterrupt):
            config = uvicorn.Config(app, log_level="critical", lifespan="off", timeout_graceful_shutdown=1)
            uvicorn.Server(config).run([listener])
    return 0


if __name__ == "__main__":
    cli.run(main)
