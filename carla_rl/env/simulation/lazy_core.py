"""An environment takes its server at its first reset, so one that is made only for its spaces holds none."""

from __future__ import annotations

import contextlib

from carla_rl.env.simulation.simulated_core import SimulatedEnvCore, TownChoice, make_core
from carla_rl.env.tasks.base import TaskKind
from carla_rl.env.tasks.missing_features import warn_of_missing_features
from carla_rl.errors import SimulatorError
from carla_rl.sim.carla.address import ServerAddress, ServerInUseError


class LazyCore:
    """Makes the core at once on the built-in simulator or on a server that is claimed already, and else on demand."""

    def __init__(
        self,
        kind: TaskKind,
        rows: int,
        town: TownChoice,
        server: ServerAddress | str | None,
        mode: str,
        warn: bool = False,
    ) -> None:
        """With `warn`, it says once what the town lacks for the task."""
        if server is not None and not isinstance(server, ServerAddress):
            server = ServerAddress.parse(str(server))
        self.kind = kind
        self._rows = rows
        self._town = town
        self._town_is_chosen = town is not None
        self._server = server
        self._mode = mode
        self._warn = warn
        self._core: SimulatedEnvCore | None = None
        self._closed = False
        if server is None or server.claimed:
            self._core = self._make(server)
        else:
            self._try_out(server)

    def get(self) -> SimulatedEnvCore:
        if self._core is None:
            assert self._server is not None
            if self._closed:
                raise SimulatorError(f"the environment on {self._server} is closed. Make a new one.")
            with self._server.connecting():
                self._core = self._make(self._server)
        return self._core

    def move_to(self, town: str | None) -> None:
        """Drives in that town from now on, unless it is None or the user has chosen one."""
        if town is None or self._town_is_chosen or town == (self._town or self.kind.task.towns[0]):
            return
        if self._server is None:
            self._core = make_core(self.kind, self._rows, town, None, self._mode)
        elif self._core is not None:  # a server takes one client, so `get` connects again
            core = self._core
            self._core = None
            core.simulator.close()
        self._town = town

    def close(self) -> None:
        self._closed = True
        if self._core is not None:
            self._core.simulator.close()

    def _make(self, server: ServerAddress | None) -> SimulatedEnvCore:
        core = make_core(self.kind, self._rows, self._town, server, self._mode)
        if self._warn:
            self._warn = False
            warn_of_missing_features(core.task, core.town)
        return core

    def _try_out(self, server: ServerAddress) -> None:
        """Connects and lets go again, so that a wrong address, town or blueprint is an error now."""
        # One that is in use now may be free by the first reset.
        with server.connecting(), contextlib.suppress(ServerInUseError):
            self._make(server).simulator.close()
