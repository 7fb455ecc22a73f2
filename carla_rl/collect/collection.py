"""One collection, from what was asked for to a finished folder."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from carla_rl.collect import plan
from carla_rl.collect.batches import Batches
from carla_rl.collect.choice import Choice, task_for_server
from carla_rl.collect.noise import Noise
from carla_rl.collect.progress import CollectionProgress
from carla_rl.collect.workers import Workers, record_in_process
from carla_rl.errors import CarlaRLError, RunError, SimulatorError
from carla_rl.fleet.config import SimulatorChoice
from carla_rl.fleet.selection import check_servers, choose_servers, claim_all_free
from carla_rl.provenance import provenance
from carla_rl.runs.datasets.fit import describe_differences, differences
from carla_rl.runs.datasets.index import Header
from carla_rl.runs.datasets.reader import Dataset
from carla_rl.runs.datasets.writer import DatasetWriter, check_holds_nothing_else
from carla_rl.runs.env_spec import TaskEnvSpec, env_spec_from
from carla_rl.runs.seeds import SeedSet
from carla_rl.sim.carla.address import ServerAddress, simulator_name
from carla_rl.training.runtime import resources

WORKER_BYTES = 10**9
SEED_STREAM = 2**16 - 1  # of the training seeds; no actor has this index


@dataclasses.dataclass(frozen=True)
class Collection:
    """Most of its attributes are the flags of the same names."""

    choice: Choice
    source: str  # the driver, as it was given
    out: Path
    steps: int
    seed: int
    noise: Noise
    jobs: int | None
    simulator: SimulatorChoice

    def run(self, display: CollectionProgress) -> None:
        """Goes on with whatever `out` has of the same data set."""
        self._check()
        with contextlib.ExitStack() as stack:
            servers = self._claim_servers(stack, display)
            job = self._job(servers)
            writer = stack.enter_context(DatasetWriter(self.out, job.header))
            if writer.index.chunks:
                self._resume(writer, job.header, display)
            if writer.index.steps >= self.steps:
                return
            try:
                with display.live(writer.index.steps):
                    self._record(job, servers, writer, display)
            except (KeyboardInterrupt, RunError, SimulatorError, OSError):
                if writer.index.chunks:
                    display.say(f"{self.out} has {writer.index.steps:,} steps. Run the same command to go on.")
                raise

    def _check(self) -> None:
        check_holds_nothing_else(self.out)
        recorded = self.choice.recorded
        if self.noise.std and recorded.space_spec().discrete:
            raise CarlaRLError("--noise is for continuous actions, and these are discrete. Use --epsilon.")
        if not isinstance(recorded, TaskEnvSpec) and (self.simulator.servers or self.simulator.sim == "carla"):
            raise CarlaRLError("--env goes with no task, town, --obs or server. Leave those out.")

    def _claim_servers(self, stack: contextlib.ExitStack, display: CollectionProgress) -> list[ServerAddress]:
        if not isinstance(self.choice.recorded, TaskEnvSpec):
            return []
        servers = choose_servers(self.simulator.sim, self.simulator.servers, self.simulator.timeouts)
        servers = claim_all_free(servers, stack, most=self.jobs)
        if servers:
            check_servers(servers, display.say)
        return servers

    def _job(self, servers: Sequence[ServerAddress]) -> plan.Job:
        driver = self.choice.driver
        recorded = self.choice.recorded
        simulated = None
        if isinstance(recorded, TaskEnvSpec):
            assert isinstance(driver.env_spec, TaskEnvSpec)
            simulated = task_for_server(driver.env_spec, recorded) if servers else recorded.task
        header = self._header(servers)
        batch_steps = plan.batch_steps(recorded, header, self.steps, on_servers=bool(servers))
        return plan.Job(
            recorded=recorded,
            seen=driver.env_spec,
            simulated=simulated,
            make_driver=driver.make_driver,
            noise=self.noise,
            header=header,
            first_seed=recorded.seed(SeedSet.TRAINING, self.seed, SEED_STREAM),
            batch_steps=batch_steps,
            worlds=plan.worlds_for(recorded, batch_steps) if driver.is_batched and not servers else 1,
        )

    def _header(self, servers: Sequence[ServerAddress]) -> Header:
        driver = self.choice.driver
        recorded = self.choice.recorded
        is_task = isinstance(recorded, TaskEnvSpec)
        simulators = {simulator_name(server.wait()) for server in servers} or {"builtin" if is_task else "gymnasium"}
        if len(simulators) > 1:
            raise CarlaRLError("a data set is of one simulator, and these are lite and CARLA servers. Give one kind.")
        about = {**driver.about, "source": self.source, "digest": driver.digest}
        if isinstance(driver.env_spec, TaskEnvSpec) and driver.about["kind"] != "scripted":
            about["obs"] = driver.env_spec.task.obs_text
        source = {
            "simulator": simulators.pop(),
            "driver": about,
            "noise": self.noise.std,
            "epsilon": self.noise.epsilon,
            "seed": self.seed,
        }
        return Header(
            layout=recorded.space_spec().as_dict(),
            environment=recorded.notes(),
            source=source,
            provenance=provenance(),
            has_labels=self.noise.is_on,
            has_costs=False,  # until a batch has had some
        )

    def _resume(self, writer: DatasetWriter, header: Header, display: CollectionProgress) -> None:
        stored = Dataset(self.out).index
        found = differences(_identity(stored), _identity(header))
        if found or stored.space_spec != header.space_spec:
            how = describe_differences(found, "this command") if found else f"it observes {stored.space_spec}"
            raise CarlaRLError(
                f"{self.out} holds another data set: {how}. Choose another --out; `train` takes several data sets."
            )
        # The cars of a world step together, so the last step may have gone past the number asked for.
        if stored.steps >= self.steps + stored.space_spec.agents:
            raise CarlaRLError(f"{self.out} has {stored.steps:,} steps already. Ask for more, or choose another --out.")
        if stored.steps >= self.steps:
            display.say(f"{self.out} has its {stored.steps:,} steps already.")
            if not stored.complete:
                writer.update(complete=True)
            return
        display.say(f"Going on from the {stored.steps:,} steps in {self.out}.")
        if self.choice.driver.may_read_files:
            display.warn("if anything that the policy loads has changed, such as its weights, the data is mixed.")
        history = dict(stored.provenance)
        later = history.pop("resumed_with", [])
        if header.provenance not in [history, *later]:
            writer.update(provenance={**history, "resumed_with": [*later, header.provenance]})
        writer.update(complete=False)

    def _record(
        self, job: plan.Job, servers: Sequence[ServerAddress], writer: DatasetWriter, display: CollectionProgress
    ) -> None:
        """The `carla` client can abort its process, so this one never holds it."""
        batches = Batches(writer, self.steps, job.batch_steps, display)
        missing = self.steps - writer.index.steps
        worthwhile = min(resources.cores(), resources.memory() // WORKER_BYTES, math.ceil(missing / plan.BATCH_STEPS))
        jobs = min(self.jobs or worthwhile, math.ceil(missing / job.batch_steps))
        if servers:
            Workers(job, servers, batches, display).run()
        elif jobs > 1:
            Workers(job, [None for _ in range(jobs)], batches, display).run()
        else:
            record_in_process(job, batches)


def _identity(header: Header) -> dict[str, Any]:
    """What must stay the same for a collection to go on. A policy's file may have moved."""
    source = dict(header.source)
    driver = source.pop("driver", {})
    environment = env_spec_from(header.environment).as_config() if header.environment else {}
    return {"driver": driver.get("digest"), "policy-obs": driver.get("obs"), **source, **environment}
