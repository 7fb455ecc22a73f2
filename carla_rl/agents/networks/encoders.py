"""Encoders: from an observation to the features that the actor and critics read."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carla_rl.agents.config import NetworkConfig
from carla_rl.agents.distributed import DistributedContext
from carla_rl.agents.networks import sparse_conv
from carla_rl.agents.networks.inputs import Image, Inputs, unpack_on_cpu
from carla_rl.agents.networks.precision import lower_precision
from carla_rl.agents.networks.set_encoder import SetEncoder
from carla_rl.agents.networks.sparse_conv import PATCH_SIZE
from carla_rl.agents.networks.user_encoder import UserEncoder
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.agents.spaces import ACHIEVED, DESIRED

POSE_DIM = 4  # x, y, cos, sin
GOAL_FEATURES_DIM = 12
GOAL_ZOOM = 10.0  # magnifies small offsets from the goal
VARIANCE_EPSILON = 1e-8
NORMALIZED_CLIP = 10  # standard deviations


class ImageEncoder(nn.Module):
    """A small CNN, from (batch, channels, height, width) to (batch, config.features)."""

    channel_mask: Tensor  # 0 for the channels that the network ignores

    def __init__(self, shape: tuple[int, ...], config: NetworkConfig, history: int = 1) -> None:
        """`shape` has the channels of all `history` stacked frames."""
        super().__init__()
        channels, height, width = shape
        frame_mask = [float(channel not in config.masked_channels) for channel in range(channels // history)]
        self.register_buffer("channel_mask", torch.tensor(frame_mask * history)[:, None, None], persistent=False)
        filters = config.filters
        self.bf16 = False
        # The first convolution. `patches` is a state_dict key of stored policies.
        self.patches = nn.Conv2d(channels, filters, PATCH_SIZE, stride=PATCH_SIZE)
        self.convolutions = nn.Sequential(
            nn.Conv2d(filters, 2 * filters, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(2 * filters, 2 * filters, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
        )
        # Each of those two convolutions halves the sides, rounding up.
        output_height = math.ceil(height // PATCH_SIZE / 4)
        output_width = math.ceil(width // PATCH_SIZE / 4)
        self.features = nn.Sequential(
            nn.Linear(2 * filters * output_height * output_width, config.features),
            nn.LayerNorm(config.features),
            nn.Tanh(),
        )
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    def forward(self, image: Image) -> Tensor:
        weight = self.patches.weight * self.channel_mask
        bias = self.patches.bias
        assert bias is not None
        with lower_precision(weight.device, self.bf16):
            feature_maps = _first_convolution(image, weight, bias)
            feature_maps = self.convolutions(feature_maps)
        flat = feature_maps.permute(0, 2, 3, 1).flatten(1)
        return self.features(flat.float())


def _first_convolution(image: Image, weight: Tensor, bias: Tensor) -> Tensor:
    """The convolution and its ReLU, without unpacking the image where that is possible."""
    if isinstance(image, Tensor):
        pixels = image
    elif sparse_conv.supports(image.field, len(bias)):
        return sparse_conv.convolve(image.field, image.data, weight, bias)
    else:
        pixels = unpack_on_cpu(image.field, image.data)
    return F.conv2d(pixels, weight, bias, stride=PATCH_SIZE).relu_()


class RunningNormalizer(nn.Module):
    """Standardizes vectors by the mean and standard deviation of all training batches so far."""

    # Both names are state_dict keys of stored policies.
    moments: Tensor  # (2, size): the mean, and the mean square
    batches: Tensor  # how many were averaged

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("moments", torch.stack([torch.zeros(size), torch.ones(size)]).double())
        self.register_buffer("batches", torch.zeros((), dtype=torch.float64))

    def update(self, vectors: Tensor, distributed: DistributedContext) -> None:
        vectors = vectors.double()
        batch_moments = torch.stack([vectors.mean(dim=0), vectors.square().mean(dim=0)])
        distributed.average([batch_moments])
        self.batches += 1
        self.moments += (batch_moments - self.moments) / self.batches

    def forward(self, vectors: Tensor) -> Tensor:
        mean, mean_square = self.moments.unbind()
        variance = (mean_square - mean.square()).clamp_min(0)
        normalized = (vectors - mean) / (variance + VARIANCE_EPSILON).sqrt()
        return normalized.clamp(-NORMALIZED_CLIP, NORMALIZED_CLIP).float()


def _in_frame(vector: Tensor, heading: Tensor) -> list[Tensor]:
    """The components of `vector` along and across `heading`, a cosine and sine. Both are (batch, 2)."""
    x, y = vector.unbind(1)
    cos, sin = heading.unbind(1)
    return [x * cos + y * sin, y * cos - x * sin]


def _goal_features(achieved: Tensor, desired: Tensor) -> Tensor:
    """The offset to the goal in the frame of each pose, and the rotation to it; then the same, magnified near zero."""
    offset = desired[:, :2] - achieved[:, :2]
    heading = achieved[:, 2:]
    goal_heading = desired[:, 2:]
    components = _in_frame(offset, heading)
    components += _in_frame(offset, goal_heading)
    components += _in_frame(goal_heading, heading)
    relative = torch.stack(components, dim=1)
    return torch.cat([relative, (GOAL_ZOOM * relative).tanh()], dim=1)


class Encoder(nn.Module):
    """The feature extractor: each image's features, those of any set, any goal features, and the other vector fields.

    With an encoder of the user's: its features, then any goal features, then any one-hot index of the agent.
    """

    def __init__(self, policy_spec: PolicySpec) -> None:
        super().__init__()
        input_spec = policy_spec.inputs
        config = policy_spec.network
        observation = policy_spec.observation
        self.custom = UserEncoder(policy_spec) if config.encoder else None
        image_fields = () if config.encoder else input_spec.image_fields
        self.images = nn.ModuleList(
            ImageEncoder(field.chw_shape, config, observation.history) for field in image_fields
        )
        self._vector_fields = input_spec.vector_fields
        set_shapes = [field.shape for field in policy_spec.space_spec.fields if field.role == "set"]
        self._has_set = bool(set_shapes)
        self.set_encoder: SetEncoder | None = None
        if set_shapes and not config.encoder:
            self.set_encoder = SetEncoder(set_shapes[0], config, observation.history)
        vector_dim = sum(field.packed_size for field in input_spec.vector_fields if not field.role)
        # `normaliser`, in this spelling, is a state_dict key of stored policies.
        self.normaliser = RunningNormalizer(vector_dim) if observation.normalise else None
        self.features_dim = (len(self.images) + len(set_shapes)) * config.features + vector_dim
        self._index_dim = input_spec.agents if input_spec.agents > 1 else 0
        if self.custom is not None:
            self.features_dim = self.custom.features_dim + self._index_dim
        self._goal_offsets: tuple[int, int] | None = None
        if observation.goal_frame:
            self._goal_offsets = (input_spec.vector_offset(ACHIEVED), input_spec.vector_offset(DESIRED))
            self.features_dim += GOAL_FEATURES_DIM

    def update_normalizer(self, inputs: Inputs, distributed: DistributedContext) -> None:
        """Updates the normalizer's statistics with a training batch."""
        if self.normaliser is not None:
            vectors, _ = self._split_off_set(inputs.numbers)
            self.normaliser.update(vectors, distributed)

    def _split_off_set(self, numbers: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The plain vector fields, and by role the set and its mask. Their statistics would depend on the padding."""
        if not self._has_set:
            return numbers, {}
        sizes = [field.packed_size for field in self._vector_fields]
        pieces = list(zip(self._vector_fields, numbers.split(sizes, dim=1), strict=True))
        plain = [piece for field, piece in pieces if not field.role]
        return torch.cat(plain, dim=1), {field.role: piece for field, piece in pieces if field.role}

    def _with_set(self, vectors: Tensor, by_role: dict[str, Tensor]) -> Tensor:
        """The inverse of `_split_off_set`."""
        if not self._has_set:
            return vectors
        plain = iter(vectors.split([field.packed_size for field in self._vector_fields if not field.role], dim=1))
        return torch.cat([by_role[field.role] if field.role else next(plain) for field in self._vector_fields], dim=1)

    def forward(self, inputs: Inputs) -> Tensor:
        parts = [encoder(inputs.images[i]) for i, encoder in enumerate(self.images)]
        vectors, by_role = self._split_off_set(inputs.numbers)
        if self.set_encoder is not None:
            parts.append(self.set_encoder(by_role["set"], by_role["mask"]))
        if self._goal_offsets is not None:
            achieved_start, desired_start = self._goal_offsets
            achieved = inputs.numbers[:, achieved_start : achieved_start + POSE_DIM]
            desired = inputs.numbers[:, desired_start : desired_start + POSE_DIM]
            parts.append(_goal_features(achieved, desired))
        if self.normaliser is not None:
            vectors = self.normaliser(vectors)
        if self.custom is None:
            parts.append(vectors)
        else:
            parts.insert(0, self.custom(inputs.images, self._with_set(vectors, by_role)))
            if self._index_dim:
                parts.append(vectors[:, -self._index_dim :])
        return torch.cat(parts, dim=1)
