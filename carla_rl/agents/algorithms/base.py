"""What every learning algorithm has: networks, optimisers, a schedule, and a state that can be stored."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from carla_rl.agents.config import AgentConfig
from carla_rl.agents.distributed import DistributedContext
from carla_rl.agents.networks.actors import PolicyNetwork
from carla_rl.agents.networks.critics import Critics
from carla_rl.agents.networks.encoders import ImageEncoder
from carla_rl.agents.networks.inputs import CPU, Inputs
from carla_rl.agents.policy.spec import PolicySpec

SINGLE_LEARNER = DistributedContext()


class Others(NamedTuple):
    """The other agents of each transition's world, one after another."""

    observation: Inputs
    action: Tensor
    next_observation: Inputs


class Batch(NamedTuple):
    observation: Inputs
    action: Tensor
    reward: Tensor  # scaled, and summed over n steps
    discount: Tensor  # 0 only where the episode truly ended; a truncated one bootstraps
    next_observation: Inputs
    weight: Tensor  # corrects for prioritized replay
    others: Others | None = None

    def tensors(self) -> list[Tensor]:
        def within(part: object) -> list[Tensor]:
            if isinstance(part, Tensor):
                return [part]
            return [found for each in part for found in within(each)] if isinstance(part, tuple) else []

        return within(self)


BatchType = TypeVar("BatchType")
"""The kind of batch that an algorithm learns from."""


class UpdateInfo(NamedTuple):
    """What an update reports. It stays on the device, so that nothing waits for it."""

    scalars: dict[str, Tensor]
    errors: Tensor  # each transition's absolute TD error


class Algorithm(nn.Module, abc.ABC, Generic[BatchType]):
    policy: PolicyNetwork

    def __init__(
        self,
        policy_spec: PolicySpec,
        settings: AgentConfig,
        seed: int,
        device: torch.device = CPU,
        distributed: DistributedContext = SINGLE_LEARNER,
    ) -> None:
        super().__init__()
        self.policy_spec = policy_spec
        self.settings = settings
        self.device = device
        self.distributed = distributed
        self.generator = torch.Generator(device).manual_seed(seed + 1)
        self.updates = 0
        self._optimizers: list[tuple[torch.optim.Optimizer, float]] = []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.build()
        self.to(device)
        self.make_optimizers()

    @abc.abstractmethod
    def build(self) -> None:
        """Makes the networks, on the CPU."""

    @abc.abstractmethod
    def make_optimizers(self) -> None:
        """Makes the optimisers, with `adam`."""

    @abc.abstractmethod
    def update(self, batch: BatchType) -> UpdateInfo: ...

    @abc.abstractmethod
    def estimate(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor | None]:
        """The Q that the actor follows, and its σ if the critics predict one. Rows are a batch of worlds."""

    @property
    def alpha(self) -> Tensor:
        """The weight of entropy in the return that Q stands for."""
        return torch.zeros((), device=self.device)

    def start_from(self, policy: PolicyNetwork) -> None:
        self.policy.load_state_dict(policy.state_dict())

    def accelerate(self) -> None:
        """Applies the `precision` and `compile` settings. Only convolutions take bf16: a Q of 20 would move in steps
        of 0.125."""
        native = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device)[0] >= 8
        parts: list[nn.Module] = []
        for module in self.modules():
            if isinstance(module, ImageEncoder):
                module.bf16 = self.settings.precision == "bf16" or (self.settings.precision == "auto" and native)
                parts += [module.convolutions, module.features]  # the first layer may be a kernel of ours
            elif isinstance(module, Critics):
                parts.append(module)
        for part in parts if self.settings.compile else ():
            part.compile()

    def learn(self, batch: BatchType, progress: float) -> UpdateInfo:
        """One update, with the rates annealed for a run that is `progress` (0 to 1) of the way through."""
        final = self.settings.final_lr_fraction
        share = final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2
        for optimizer, rate in self._optimizers:
            optimizer.param_groups[0]["lr"] = rate * share
        learnt = self.update(batch)
        self.updates += 1
        return learnt

    def randn(self, count: int, *shape: int) -> Tensor:
        """Noise for `count` transitions. Each learner draws it for the whole batch and takes its share, so that any
        number of learners make the same update."""
        noise = torch.randn((self.distributed.size * count, *shape), generator=self.generator, device=self.device)
        return noise[self.distributed.rank * count : (self.distributed.rank + 1) * count]

    def optimizer_step(self, optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float | None = None) -> None:
        """One step on `loss`, averaged over the learners. Only the optimiser's own gradients are computed."""
        parameters = optimizer.param_groups[0]["params"]
        optimizer.zero_grad()
        loss.backward(inputs=parameters)
        self.distributed.average([parameter.grad for parameter in parameters if parameter.grad is not None])
        if max_norm is not None:
            nn.utils.clip_grad_norm_(parameters, max_norm)
        optimizer.step()

    def adam(self, parameters: Iterable[Tensor], rate: float) -> torch.optim.Optimizer:
        """An optimiser that is annealed and stored with the algorithm."""
        optimizer = torch.optim.Adam(parameters, rate, fused=True)
        self._optimizers.append((optimizer, rate))
        return optimizer

    def snapshot(self) -> dict[str, Tensor]:
        """Everything needed to go on exactly from here, on the CPU."""
        state = {f"networks.{name}": value for name, value in self.state_dict().items()}
        for i, (optimizer, _) in enumerate(self._optimizers):
            for parameter, moments in optimizer.state_dict()["state"].items():
                state.update({f"optimisers.{i}.{parameter}.{name}": value for name, value in moments.items()})
        state[f"generator.{self.device.type}"] = self.generator.get_state()
        state["updates"] = torch.tensor(self.updates)
        return {name: value.detach().cpu().contiguous() for name, value in state.items()}

    def restore(self, arrays: Mapping[str, Tensor | np.ndarray]) -> None:
        """Takes a snapshot made on any device."""
        state = {name: torch.tensor(np.asarray(array)) for name, array in arrays.items()}

        def under(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}

        self.load_state_dict(under("networks."))
        for i, (optimizer, _) in enumerate(self._optimizers):
            moments: dict[int, dict[str, Tensor]] = {}
            for key, value in under(f"optimisers.{i}.").items():
                parameter, name = key.split(".")
                moments.setdefault(int(parameter), {})[name] = value
            optimizer.load_state_dict({"state": moments, "param_groups": optimizer.state_dict()["param_groups"]})
        if (generator := state.get(f"generator.{self.device.type}")) is not None:
            self.generator.set_state(generator)
        self.updates = int(state["updates"])


@torch.no_grad()
def polyak_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """θ′ ← (1 − τ)θ′ + τθ."""
    for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
        slow.lerp_(fast, tau)
