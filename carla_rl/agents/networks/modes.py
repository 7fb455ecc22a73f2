"""What a user's networks may need and ours do not: training and evaluation modes, and torch's own random numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn


class TrainingMode:
    """Keeps an algorithm in evaluation mode, except within `active`, as batch norm and dropout need.

    Target networks stay in evaluation mode throughout, as does whatever was put in it when it was built.
    """

    def __init__(self, algorithm: nn.Module, encoder: nn.Module) -> None:
        wanted = {module for module in algorithm.modules() if module.training}
        algorithm.train()  # a module's own `train` may keep its parts out of it
        for name, child in algorithm.named_children():
            parameters = list(child.parameters())
            is_frozen = bool(parameters) and not any(parameter.requires_grad for parameter in parameters)
            if name.startswith("target") or is_frozen:
                wanted -= set(child.modules())
        self._modules = [module for module in algorithm.modules() if module.training and module in wanted]
        encoder_modules = set(encoder.modules())
        self._outside_encoder = [module for module in self._modules if module not in encoder_modules]
        algorithm.eval()

    @contextlib.contextmanager
    def active(self, with_encoder: bool) -> Iterator[None]:
        modules = self._modules if with_encoder else self._outside_encoder
        for module in modules:
            module.training = True
        try:
            yield
        finally:
            for module in modules:
                module.training = False


@contextlib.contextmanager
def seeded(device: torch.device, entropy: Sequence[int]) -> Iterator[None]:
    """Seeds torch's global generators, which dropout draws from, and then gives them back their state."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    gpus = [device.index or 0] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield
