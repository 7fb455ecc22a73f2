"""Encoders: from an observation to the features that the actor and critics read."""

from __future__ import annotations

import contextlib
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carla_rl.agents.config import NetworkConfig
from carla_rl.agents.distributed import DistributedContext
from carla_rl.agents.networks import sparse_conv
from carla_rl.agents.networks.inputs import Image, Inputs, unpack_on_cpu
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.agents.spaces import ACHIEVED, DESIRED

GOAL_FEATURES = 12
GOAL_ZOOM = 10.0


class ImageEncoder(nn.Module):
    heeded: Tensor

    def __init__(self, shape: tuple[int, ...], sizes: NetworkConfig, history: int = 1) -> None:
        super().__init__()
        heeded = [float(channel not in sizes.masked_channels) for channel in range(shape[0] // history)] * history
        self.register_buffer("heeded", torch.tensor(heeded)[:, None, None], persistent=False)
        filters = sizes.filters
        self.bf16 = False
        self.patches = nn.Conv2d(shape[0], filters, 4, stride=4)
        self.convolutions = nn.Sequential(
            nn.Conv2d(filters, 2 * filters, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(2 * filters, 2 * filters, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
        )
        cells = math.prod(math.ceil(side // 4 / 4) for side in shape[1:])
        self.features = nn.Sequential(
            nn.Linear(2 * filters * cells, sizes.features), nn.LayerNorm(sizes.features), nn.Tanh()
        )
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    def forward(self, image: Image) -> Tensor:
        weight = self.patches.weight * self.heeded
        bias = self.patches.bias
        assert bias is not None
        with torch.autocast(weight.device.type, torch.bfloat16) if self.bf16 else contextlib.nullcontext():
            if isinstance(image, Tensor):
                maps = F.conv2d(image, weight, bias, stride=4).relu_()
            elif sparse_conv.suits(image.field, len(bias)):
                maps = sparse_conv.convolve(*image, weight, bias)
            else:
                maps = F.conv2d(unpack_on_cpu(*image), weight, bias, stride=4).relu_()
            maps = self.convolutions(maps)
        return self.features(maps.permute(0, 2, 3, 1).flatten(1).float())


class RunningNormalizer(nn.Module):
    """Standardises numbers by the moments of all the batches learnt from."""

    moments: Tensor  # the mean, and the mean square
    batches: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("moments", torch.stack([torch.zeros(size), torch.ones(size)]).double())
        self.register_buffer("batches", torch.zeros((), dtype=torch.float64))

    def observe(self, numbers: Tensor, distributed: DistributedContext) -> None:
        moments = torch.stack([numbers.double().mean(0), numbers.double().square().mean(0)])
        distributed.average([moments])
        self.batches += 1
        self.moments += (moments - self.moments) / self.batches

    def forward(self, numbers: Tensor) -> Tensor:
        mean, mean_square = self.moments.unbind()
        return ((numbers - mean) / ((mean_square - mean.square()).clamp_min(0) + 1e-8).sqrt()).clamp(-10, 10).float()


def _relative(achieved: Tensor, desired: Tensor) -> Tensor:
    """The way to the goal in the axes of each pose, and the turn to it; then the same with what is near magnified."""

    def seen(vector: Tensor, heading: Tensor) -> list[Tensor]:
        (x, y) = vector.unbind(1)
        (cos, sin) = heading.unbind(1)
        return [x * cos + y * sin, y * cos - x * sin]

    way = desired[:, :2] - achieved[:, :2]
    now = achieved[:, 2:]
    wanted = desired[:, 2:]
    found = torch.stack([*seen(way, now), *seen(way, wanted), *seen(wanted, now)], 1)
    return torch.cat([found, (GOAL_ZOOM * found).tanh()], 1)


class Encoder(nn.Module):
    """Reduces each image to features, and appends the observation's plain numbers."""

    def __init__(self, policy_spec: PolicySpec) -> None:
        super().__init__()
        fields = policy_spec.inputs.fields
        sizes = policy_spec.network
        self.images = nn.ModuleList(
            ImageEncoder(field.planes, sizes, policy_spec.observation.history) for field in fields if field.bits
        )
        numbers = sum(field.packed_size for field in fields if not field.bits)
        self.normaliser = RunningNormalizer(numbers) if policy_spec.observation.normalise else None
        self._goals = [
            policy_spec.inputs.place_of(name) for name in (ACHIEVED, DESIRED) if policy_spec.observation.goal_frame
        ]
        self.size = len(self.images) * sizes.features + GOAL_FEATURES * bool(self._goals) + numbers

    def observe(self, inputs: Inputs, distributed: DistributedContext) -> None:
        if self.normaliser is not None:
            self.normaliser.observe(inputs.numbers, distributed)

    def forward(self, inputs: Inputs) -> Tensor:
        encoded = [encoder(image) for encoder, image in zip(self.images, inputs.images, strict=True)]
        if self._goals:
            encoded.append(_relative(*(inputs.numbers[:, first : first + 4] for first in self._goals)))
        return torch.cat([*encoded, inputs.numbers if self.normaliser is None else self.normaliser(inputs.numbers)], 1)
