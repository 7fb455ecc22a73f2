"""Training from Python."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import os
import signal
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carla_rl.cli import explain_os_error
from carla_rl.errors import CarlaRLError, trust_as_keyword
from carla_rl.runs.folder import RunPaths
from carla_rl.runs.metrics import read_rows
from carla_rl.training.runtime.global_state import SeparateState, import_without_drawing
from carla_rl.training.runtime.interrupts import Interrupts

if TYPE_CHECKING:
    from carla_rl.agents.policy.policy import Policy
    from carla_rl.agents.policy.spec import PolicySpec
    from carla_rl.training.callbacks import Callback


@dataclasses.dataclass(frozen=True)
class Run:
    """What `Trainer.train` returns. It can stand wherever the path of a run is wanted."""

    path: Path
    """The run's folder."""

    finished: bool
    """False if a signal stopped it, and the program's own handler for that signal returned."""

    evaluations: list[dict[str, Any]] = dataclasses.field(repr=False)
    """The rows of evals.jsonl, the oldest first, including those from before a resume."""

    _policy_spec: PolicySpec = dataclasses.field(repr=False, compare=False)

    @functools.cached_property
    def policy(self) -> Policy:
        """The policy with the best validation scores. It is read on first use."""
        from carla_rl.agents.policy.policy import decode_policy_as
        from carla_rl.runs.policy_files import read_policy

        path, data = read_policy(self.path)
        return decode_policy_as(data, str(path), self._policy_spec)  # a resumed folder's file may name other code

    def __fspath__(self) -> str:
        return os.fspath(self.path)


class Trainer:
    """Trains a policy as `carla-rl train` does.

        run = Trainer(task="Straight", steps=20_000, settings={"agent.batch_size": 256}).train()

    Making one checks its settings, and starts nothing. Bad input and a run that fails raise CarlaRLError.
    """

    def __init__(self, *, settings: Mapping[str, Any] | None = None, verbose: bool = True, **flags: Any) -> None:
        """Each flag of `train` is a keyword, such as `task`, `algo`, `steps`, `seed`, `out`, `name` and `resume`.

        `settings` changes any setting, by dotted or nested keys. Unless `verbose`, only warnings are printed.
        """
        import_without_drawing("rich.style")
        self._state = SeparateState()
        with self._state.of_the_run(), _os_errors_explained(), trust_as_keyword():
            from carla_rl.training.config.keywords import as_flags  # only now, as importing OpenCV sets variables
            from carla_rl.training.job import TrainingJob

            flags, assignments = as_flags(flags, settings)
            self._job = TrainingJob(flags, assignments, bool(verbose))
        if flags["print_config"]:
            self._job.print_config()

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of every setting, nested as in config.toml, with the defaults for this machine filled in."""
        return self._job.config.as_dict()

    def train(self, callbacks: Iterable[Callback] | Callback | None = None) -> Run:
        """Trains until the budget is used or a callback returns True. Another call continues the same run.

        Each callback is given every evaluation's dict, in this thread. After an exception in one, and after Ctrl-C,
        the run is saved and its processes are ended before the exception goes on.
        """
        from carla_rl.training.callbacks import Callbacks, checked

        interrupts = Interrupts(leave_ignored=True)
        watchers = Callbacks(checked(callbacks), interrupts, self._state.of_the_caller)
        try:
            with self._state.of_the_run(with_torch=self._job.config.serial), _os_errors_explained():
                result = self._job.run(interrupts, watchers)
        except CarlaRLError as error:
            _release_our_frames(error)
            raise
        finally:
            _release_our_frames(watchers.error)
            gc.collect()  # the replay buffer goes with the last reference to it
            if interrupts.signal:
                signal.raise_signal(interrupts.signal)  # to the program's own handler, now that it is back
        if watchers.error is not None:
            raise watchers.error
        return Run(result.path, result.finished, read_rows(RunPaths(result.path).evals), self._job.policy_spec)


@contextlib.contextmanager
def _os_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise explain_os_error(error) from None


def _release_our_frames(error: BaseException | None) -> None:
    """A notebook keeps the last exception, and the variables of our frames would keep the run's memory with it."""
    package = str(Path(__file__).parent.parent) + os.sep
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if frames:
            frames += [frame for frame, _ in traceback.walk_stack(frames[0])]
        for frame in frames:
            if frame.f_code.co_filename.startswith(package):
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
        error = error.__context__
