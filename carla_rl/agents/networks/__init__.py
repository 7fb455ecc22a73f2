"""The encoder, actor and critics. They use LayerNorm, which unlike BatchNorm is the same at any batch size."""

from __future__ import annotations

import contextlib
import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carla_rl.agents.config import Network
from carla_rl.agents.distributed import Team
from carla_rl.agents.networks import sparse_conv as patches
from carla_rl.agents.networks.inputs import Image, Inputs, unpack_on_cpu
from carla_rl.agents.policy.spec import Design
from carla_rl.agents.spaces import ACHIEVED, DESIRED

LOG_STD_RANGE = (-5.0, 1.0)
NEAR_BOUND = 1 - 1e-6  # an action beyond this no longer tells what was squashed
GOAL_FEATURES, GOAL_ZOOM = 12, 10.0


class ImageEncoder(nn.Module):
    heeded: Tensor

    def __init__(self, shape: tuple[int, ...], sizes: Network, history: int = 1) -> None:
        super().__init__()
        heeded = [float(channel not in sizes.blind_to) for channel in range(shape[0] // history)] * history
        self.register_buffer("heeded", torch.tensor(heeded)[:, None, None], persistent=False)
        filters, self.bf16 = sizes.filters, False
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
        weight, bias = self.patches.weight * self.heeded, self.patches.bias
        assert bias is not None
        with torch.autocast(weight.device.type, torch.bfloat16) if self.bf16 else contextlib.nullcontext():
            if isinstance(image, Tensor):
                maps = F.conv2d(image, weight, bias, stride=4).relu_()
            elif patches.suits(image.field, len(bias)):
                maps = patches.convolve(*image, weight, bias)
            else:
                maps = F.conv2d(unpack_on_cpu(*image), weight, bias, stride=4).relu_()
            maps = self.convolutions(maps)
        return self.features(maps.permute(0, 2, 3, 1).flatten(1).float())


class Normaliser(nn.Module):
    """Standardises numbers by the moments of all the batches learnt from."""

    moments: Tensor  # the mean, and the mean square
    batches: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("moments", torch.stack([torch.zeros(size), torch.ones(size)]).double())
        self.register_buffer("batches", torch.zeros((), dtype=torch.float64))

    def observe(self, numbers: Tensor, team: Team) -> None:
        moments = torch.stack([numbers.double().mean(0), numbers.double().square().mean(0)])
        team.average([moments])
        self.batches += 1
        self.moments += (moments - self.moments) / self.batches

    def forward(self, numbers: Tensor) -> Tensor:
        mean, mean_square = self.moments.unbind()
        return ((numbers - mean) / ((mean_square - mean.square()).clamp_min(0) + 1e-8).sqrt()).clamp(-10, 10).float()


def _relative(achieved: Tensor, desired: Tensor) -> Tensor:
    """The way to the goal in the axes of each pose, and the turn to it; then the same with what is near magnified."""

    def seen(vector: Tensor, heading: Tensor) -> list[Tensor]:
        (x, y), (cos, sin) = vector.unbind(1), heading.unbind(1)
        return [x * cos + y * sin, y * cos - x * sin]

    way, now, wanted = desired[:, :2] - achieved[:, :2], achieved[:, 2:], desired[:, 2:]
    found = torch.stack([*seen(way, now), *seen(way, wanted), *seen(wanted, now)], 1)
    return torch.cat([found, (GOAL_ZOOM * found).tanh()], 1)


class Encoder(nn.Module):
    """Reduces each image to features, and appends the observation's plain numbers."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        fields, sizes = design.inputs.fields, design.network
        self.images = nn.ModuleList(
            ImageEncoder(field.planes, sizes, design.senses.history) for field in fields if field.bits
        )
        numbers = sum(field.packed_size for field in fields if not field.bits)
        self.normaliser = Normaliser(numbers) if design.senses.normalise else None
        self._goals = [design.inputs.place_of(name) for name in (ACHIEVED, DESIRED) if design.senses.goal_frame]
        self.size = len(self.images) * sizes.features + GOAL_FEATURES * bool(self._goals) + numbers

    def observe(self, inputs: Inputs, team: Team) -> None:
        if self.normaliser is not None:
            self.normaliser.observe(inputs.numbers, team)

    def forward(self, inputs: Inputs) -> Tensor:
        encoded = [encoder(image) for encoder, image in zip(self.images, inputs.images, strict=True)]
        if self._goals:
            encoded.append(_relative(*(inputs.numbers[:, first : first + 4] for first in self._goals)))
        return torch.cat([*encoded, inputs.numbers if self.normaliser is None else self.normaliser(inputs.numbers)], 1)


def _perceptron(inputs: int, outputs: int, sizes: Network) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size in [inputs] + [sizes.width] * (sizes.depth - 1):
        layers += [nn.Linear(size, sizes.width), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Linear(sizes.width, outputs))


class DeterministicActor(nn.Module):
    def __init__(self, features: int, actions: int, sizes: Network) -> None:
        super().__init__()
        self.layers = _perceptron(features, actions, sizes)

    def unsquashed(self, features: Tensor) -> Tensor:
        return self.layers(features)

    def forward(self, features: Tensor) -> Tensor:
        return self.unsquashed(features).tanh()


class SeparateActors(nn.Module):
    """A deterministic actor for each agent. The last features say whose turn it is."""

    def __init__(self, agents: int, features: int, actions: int, sizes: Network) -> None:
        super().__init__()
        self.each = nn.ModuleList(_perceptron(features, actions, sizes) for _ in range(agents))

    def unsquashed(self, features: Tensor) -> Tensor:
        acting = features[:, -len(self.each) :, None] > 0
        return (torch.stack([layers(features) for layers in self.each], 1) * acting).sum(1)

    def forward(self, features: Tensor) -> Tensor:
        return self.unsquashed(features).tanh()


class GaussianActor(nn.Module):
    """A Gaussian squashed by tanh into actions from -1 to 1."""

    def __init__(self, features: int, actions: int, sizes: Network) -> None:
        super().__init__()
        self.layers = _perceptron(features, 2 * actions, sizes)

    def forward(self, features: Tensor) -> Tensor:
        """The deterministic action."""
        return self.layers(features).chunk(2, 1)[0].tanh()

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The action for this standard normal noise, and its log density."""
        mean, log_std = self._gaussian(features)
        unsquashed = mean + noise * log_std.exp()
        return unsquashed.tanh(), _log_density(unsquashed, noise, log_std)

    def log_density(self, features: Tensor, action: Tensor) -> Tensor:
        (mean, log_std), unsquashed = self._gaussian(features), action.clamp(-NEAR_BOUND, NEAR_BOUND).atanh()
        return _log_density(unsquashed, (unsquashed - mean) / log_std.exp(), log_std)

    def _gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        (mean, raw), (low, high) = self.layers(features).chunk(2, 1), LOG_STD_RANGE
        return mean, low + (high - low) * torch.sigmoid(raw + 1)  # a new actor's deviation is about 0.5


def _log_density(unsquashed: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
    log_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))  # log(1 − tanh²), without cancellation
    return (-0.5 * noise.square() - 0.5 * math.log(2 * math.pi) - log_std - log_slope).sum(1)


class PolicyNetwork(nn.Module):
    """What it takes to act: the part of an algorithm that actors receive and policy files hold."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.encoder = Encoder(design)
        shape = self.encoder.size, design.layout.actions, design.network
        kind = DeterministicActor if design.deterministic else GaussianActor
        self.actor: nn.Module = (
            SeparateActors(design.layout.agents, *shape) if design.network.separate else kind(*shape)
        )

    def forward(self, inputs: Inputs) -> Tensor:
        return self.actor(self.encoder(inputs))


class Critics(nn.Module):
    """Independent perceptrons over features and an action, computed as one batched product."""

    def __init__(self, count: int, inputs: int, outputs: int, sizes: Network) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for fan_in, fan_out in itertools.pairwise([inputs, *[sizes.width] * sizes.depth, outputs]):
            bound = 1 / math.sqrt(fan_in)
            self.weights.append(torch.empty(count, fan_in, fan_out).uniform_(-bound, bound))
            self.biases.append(torch.empty(count, 1, fan_out).uniform_(-bound, bound))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """(critics, batch, outputs)."""
        *hidden, (last_weight, last_bias) = zip(self.weights, self.biases, strict=True)
        x = torch.cat([features, action], 1).expand(len(last_weight), -1, -1)
        for weight, bias in hidden:
            x = F.relu(F.layer_norm(torch.baddbmm(bias, x, weight), weight.shape[2:]))
        return torch.baddbmm(last_bias, x, last_weight)
