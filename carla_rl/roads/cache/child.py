"""Runs the compiler in a child process, which a faulty map may crash, and shows its progress."""

from __future__ import annotations

import importlib.util
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from carla_rl.errors import NO_CLIENT, CarlaRLError
from carla_rl.roads.cache import locks

TIMEOUT_SECONDS = 1800
COMMAND = (sys.executable, "-c", "from carla_rl.roads.compiler import main; main()")

_PROGRESS = re.compile(rb"progress (\d+) ([1-9]\d*)")


def compile_to(path: Path, text: str, source: str) -> None:
    """Writes the compiled town of an OpenDRIVE text. `source` names the text in messages."""
    if importlib.util.find_spec("carla") is None:
        raise CarlaRLError(f"cannot read the map {source}: {NO_CLIENT}. Our own towns work without it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stderr:
        stdin.write(text.encode())
        stdin.seek(0)
        with subprocess.Popen([*COMMAND, str(path)], stdin=stdin, stdout=subprocess.PIPE, stderr=stderr) as child:
            assert child.stdout is not None
            timeout = threading.Timer(TIMEOUT_SECONDS, child.kill)
            timeout.start()
            try:
                _show_progress(_fractions_done(child.stdout), source)
                child.wait()
            finally:
                timeout.cancel()
                child.kill()
        stderr.seek(0)
        last_line = stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
    if child.returncode == 0:
        return
    if time.monotonic() - start >= TIMEOUT_SECONDS:
        reason = f"CARLA's reader did not finish it in {TIMEOUT_SECONDS} s"
    elif child.returncode < 0:
        reason = f"CARLA's reader crashed on it (signal {-child.returncode})"
    else:
        reason = last_line
    raise CarlaRLError(f"cannot use the map {source}: {reason}. Fix the file or export it again.")


def _fractions_done(lines: Iterable[bytes]) -> Iterator[float]:
    """From the lines `progress DONE TOTAL`. The others are from CARLA's parser."""
    for line in lines:
        match = _PROGRESS.fullmatch(line.strip())
        if match:
            yield int(match[1]) / int(match[2])


def _show_progress(fractions: Iterable[float], source: str) -> None:
    """On standard error, once compiling has taken more than a moment: a bar on a terminal, and otherwise a line."""
    from rich.console import Console
    from rich.progress import Progress

    message = f"Compiling the map {source}. This is done once."
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    task = bar.add_task("Compiling", total=1)

    def appear() -> None:
        print(message, file=sys.stderr)
        bar.start()

    delay = threading.Timer(locks.QUIET_SECONDS, appear)
    delay.start()
    try:
        for fraction in fractions:
            bar.update(task, completed=fraction)
    finally:
        delay.cancel()
        delay.join()
        if bar.live.is_started:
            bar.stop()
