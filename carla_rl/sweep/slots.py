"""Checks that each variant can run here, and shares the cores, GPUs and servers among the runs that go at once."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Sequence

from carla_rl.cli import counted
from carla_rl.errors import CarlaRLError
from carla_rl.fleet.selection import check_servers, choose_servers
from carla_rl.sim.carla.address import ServerAddress, ServerInUseError
from carla_rl.sweep.variants import Variant
from carla_rl.training.config.resolve import ResolvedConfig, resolve
from carla_rl.training.config.schema import Config
from carla_rl.training.runtime import devices, gpu_probe, resources

PROCESS_BYTES = 400 * 10**6  # about what torch and numba take in each process of a run

Say = Callable[[str], None]


@dataclasses.dataclass(frozen=True)
class Slot:
    """The share of one run at a time."""

    cores: int
    gpus: tuple[int, ...] = ()
    servers: tuple[ServerAddress, ...] = ()

    def servers_for(self, config: Config) -> list[str]:
        return [] if config.env or config.sim == "builtin" else [str(server) for server in self.servers]

    def train_arguments(self, config: Config) -> list[str]:
        """They come last, and so override the sweep's own --servers and --gpus, and those of a resumed run."""
        values: dict[str, object] = {"device": config.device}
        values["gpus"] = self.gpus if _chooses_gpu(config) else ()
        servers = self.servers_for(config)
        if config.ray:
            values |= {"ray": config.ray, "sim": config.sim, "servers": config.servers}
        elif not config.env:
            values |= {"sim": "carla" if servers else "builtin", "servers": servers}
        if config.actors:
            values["actors"] = config.actors
        return [f"--set={key}={json.dumps(value)}" for key, value in values.items()]

    def evaluate_arguments(self, config: Config) -> list[str]:
        if config.env:
            return []
        servers = list(config.servers[-1:]) if config.ray else self.servers_for(config)
        timeouts = [f"--set=timeouts.{key}={value}" for key, value in config.timeouts.as_dict().items()]
        if servers:
            return [f"--servers={','.join(servers)}", *timeouts]
        return [f"--sim={config.sim}", *timeouts] if config.ray else ["--sim=builtin"]

    def describe(self) -> str:
        parts = []
        if self.gpus:
            parts.append(f"GPU {','.join(map(str, self.gpus))}")
        return ", ".join([*parts, *map(str, self.servers)])


def find_servers(variants: Sequence[Variant], say: Say) -> list[ServerAddress]:
    """Those that the sweep may use: the ones named or started, less any that another program is using."""
    configs = [variant.config for variant in variants if not variant.config.env and not variant.config.ray]
    if not configs:
        return []
    config = next((config for config in configs if config.sim != "builtin"), configs[0])
    servers = choose_servers(config.sim, config.servers, config.timeouts)
    free = []
    for server in servers:
        try:
            with server.claim():
                free.append(server)
        except ServerInUseError:
            if not free and server is servers[-1]:
                raise
            say(f"The server {server} is in use, so the sweep goes without it.")
    if free:
        check_servers(free, say)
    return free


def check_variants(variants: Sequence[Variant], servers: Sequence[ServerAddress]) -> list[ResolvedConfig]:
    """Makes the checks that `train` would. It also compiles towns and kernels, once rather than in every run."""
    whole_machine = Slot(resources.cores(), servers=tuple(servers))
    all_resolved = []
    tried = []
    for variant in variants:
        config = variant.config
        placement: dict[str, object] = {"device": "cpu", "gpus": ()}
        if not config.env and not config.ray:
            own = tuple(whole_machine.servers_for(config))
            placement |= {"sim": "carla" if own else "builtin", "servers": own}
        try:
            resolved = resolve(config.model_copy(update=placement), lambda message: None, variant.trusts_code)
            if not resolved.servers and resolved.env_spec not in tried:
                _try_env(resolved)
                tried.append(resolved.env_spec)
        except CarlaRLError as error:
            raise variant.explain(error) from None
        all_resolved.append(resolved)
    return all_resolved


def _try_env(resolved: ResolvedConfig) -> None:
    for town in range(resolved.env_spec.num_towns):
        with contextlib.closing(resolved.env_spec.open(town, None, 2 * resolved.space_spec.agents)) as env:
            env.reset(seed=0)
            env.step(env.action_space.sample())


def make_slots(
    configs: Sequence[Config],
    all_resolved: Sequence[ResolvedConfig],
    servers: Sequence[ServerAddress],
    jobs: int | None,
    num_runs: int,
    say: Say,
) -> list[Slot]:
    """By default each run has a GPU to itself, and a core for each learner and actor. `jobs` lets runs share those."""
    cores = resources.cores()
    limits = {counted(cores, "core"): cores}
    memory = resources.memory()
    limits[f"{memory / 1e9:.1f} GB of memory"] = memory // max(map(_bytes_needed, configs, all_resolved))
    if any(config.ray for config in configs):
        limits["one Ray cluster, all of which a run uses"] = 1
    if servers:
        needed = max(_actors(config, resolved) for config, resolved in zip(configs, all_resolved, strict=True))
        limits[f"{counted(len(servers), 'server')}, of which a run needs {needed}"] = len(servers) // needed
    tightest = min(limits, key=limits.__getitem__)
    limit = max(limits[tightest], 1)
    if jobs is not None and min(jobs, num_runs) > limit:
        say(f"--jobs {jobs} is lowered to {limit}, as the sweep has {tightest}.")

    count = min(jobs or max(cores // max(map(_cores_needed, configs, all_resolved)), 1), limit, num_runs)
    gpu_sets = _gpu_sets(configs, count, say)
    if gpu_sets and jobs is None and len(gpu_sets) < count:
        say(f"Each run has a GPU to itself. With --jobs {count}, runs would share them.")
        count = len(gpu_sets)
    servers_each = len(servers) // count
    return [
        Slot(
            cores=cores // count,
            gpus=gpu_sets[index % len(gpu_sets)] if gpu_sets else (),
            servers=tuple(servers[index * servers_each : (index + 1) * servers_each]),
        )
        for index in range(count)
    ]


def _actors(config: Config, resolved: ResolvedConfig) -> int:
    """The fewest that it can run with."""
    return config.actors or resolved.env_spec.num_towns


def _cores_needed(config: Config, resolved: ResolvedConfig) -> int:
    return 1 if config.serial else config.learners + _actors(config, resolved)


def _bytes_needed(config: Config, resolved: ResolvedConfig) -> int:
    processes = 1 if config.serial else config.learners + _actors(config, resolved) + 2
    return processes * PROCESS_BYTES + resolved.replay_bytes + resolved.dataset_bytes


def _chooses_gpu(config: Config) -> bool:
    return config.device.lower() in ("auto", "cuda")


def _gpu_sets(configs: Sequence[Config], wanted: int, say: Say) -> list[tuple[int, ...]]:
    """Up to `wanted` sets that share no GPU, each enough for a run. The least loaded GPUs are tried first."""
    requests = {(config.device.lower(), config.gpus, config.learners): config for config in configs}
    chosen = {request: devices.choose_devices(*request, warn=say) for request in requests}
    on_gpu = [request for request in requests if chosen[request][0] != "cpu"]
    if not on_gpu:
        return []
    request = max(on_gpu, key=lambda request: (_chooses_gpu(requests[request]), requests[request].learners))
    config = requests[request]
    usable = [int(device.removeprefix("cuda:")) for device in chosen[request]]
    size = len(usable)
    if _chooses_gpu(config) and wanted > 1:
        machine = devices.survey(always_ask_torch=True)
        others = sorted(set(config.gpus or range(machine.count)) - set(usable), key=machine.load)
        while others and len(usable) < wanted * size:
            probes = gpu_probe.try_gpus(others[: wanted * size - len(usable)])
            others = others[len(probes) :]
            usable += [gpu for gpu, probe in probes.items() if not probe.error]
            failures = {gpu: probe for gpu, probe in probes.items() if probe.error}
            if failures:
                say(f"WARNING: the sweep has fewer GPUs, because {machine.explain(failures)}")
    return [tuple(usable[start : start + size]) for start in range(0, len(usable) - size + 1, size)]
