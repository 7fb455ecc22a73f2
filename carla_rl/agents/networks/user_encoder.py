"""The user's own encoder, `agent.network.encoder`, called as Stable-Baselines3 calls a features extractor."""

from __future__ import annotations

import copy
import numbers
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from carla_rl.agents.networks.inputs import Image, unpack_on_cpu
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.agents.spaces import SOLE_FIELD, Field
from carla_rl.errors import CarlaRLError
from carla_rl.user_code import reference_to, reported

TRIAL_BATCH_SIZE = 3


class UserEncoder(nn.Module):
    def __init__(self, policy_spec: PolicySpec) -> None:
        super().__init__()
        config = policy_spec.network
        history = policy_spec.observation.history
        self._name = f"the encoder {config.encoder}"
        self._fields = policy_spec.space_spec.fields
        self._shapes = {field.name: _stacked_shape(field, history) for field in self._fields}
        self._masked_channels = config.masked_channels
        self._history = history

        factory = reference_to(config.encoder).load()
        if not callable(factory) or (isinstance(factory, type) and not issubclass(factory, nn.Module)):
            raise CarlaRLError(f"{self._name} is no subclass of torch.nn.Module. Make it one.")
        with reported(f"making {self._name}"):
            self.module = factory(self._observation_space(), **copy.deepcopy(config.encoder_kwargs))
        if not isinstance(self.module, nn.Module):
            raise CarlaRLError(f"{self._name} returned a {type(self.module).__name__}. Return a torch.nn.Module.")
        self.features_dim = self._read_features_dim()
        self._try_out()

    def forward(self, images: tuple[Image, ...], vectors: Tensor) -> Tensor:
        """`vectors` has the vector fields side by side. Returns (batch, features_dim)."""
        observation = {}
        remaining_images = iter(images)
        start = 0
        for field in self._fields:
            shape = self._shapes[field.name]
            if field.is_image:
                observation[field.name] = self._pixels(next(remaining_images))
            else:
                end = start + self._history * field.packed_size
                observation[field.name] = vectors[:, start:end].reshape(-1, *shape).contiguous()
                start = end
        return self._encode(observation)

    def _encode(self, observation: dict[str, Tensor]) -> Tensor:
        with reported(self._name):
            return self.module(self._unless_sole(observation))

    def _unless_sole(self, by_field: Any) -> Any:
        """An observation that is no dictionary is given as itself."""
        return by_field[SOLE_FIELD] if list(by_field) == [SOLE_FIELD] else by_field

    def _pixels(self, image: Image) -> Tensor:
        """Contiguous, because encoders often flatten with `view`."""
        pixels = image if isinstance(image, Tensor) else unpack_on_cpu(image.field, image.data)
        if self._masked_channels:
            channels = range(pixels.shape[1] // self._history)
            mask = [float(channel not in self._masked_channels) for channel in channels]
            pixels = pixels * torch.tensor(mask * self._history, device=pixels.device)[:, None, None]
        return pixels.contiguous()

    def _observation_space(self) -> spaces.Space[Any]:
        """As in SB3, an image's space is uint8 although its tensor is float."""
        boxes: list[tuple[str, spaces.Space[Any]]] = []
        for field in self._fields:
            shape = self._shapes[field.name]
            if field.is_image:
                boxes.append((field.name, spaces.Box(0, 255, shape, np.uint8)))
            else:
                boxes.append((field.name, spaces.Box(-np.inf, np.inf, shape, np.float32)))
        space = self._unless_sole(spaces.Dict(boxes))
        space.seed(0)  # extractors pass a sample through their layers, and batch norm remembers it
        return space

    def _read_features_dim(self) -> int:
        features_dim = getattr(self.module, "features_dim", None)
        if not isinstance(features_dim, numbers.Integral) or isinstance(features_dim, bool) or features_dim < 1:
            found = "has no features_dim" if features_dim is None else f"has features_dim = {features_dim!r}"
            raise CarlaRLError(
                f"{self._name} {found}. In __init__, set self.features_dim to the number of features that forward "
                "returns for each observation."
            )
        return int(features_dim)

    @torch.no_grad()
    def _try_out(self) -> None:
        """Checks the output, and gives lazy layers their shapes."""
        generator = torch.Generator().manual_seed(0)
        observation = {
            name: torch.rand((TRIAL_BATCH_SIZE, *shape), generator=generator) for name, shape in self._shapes.items()
        }
        modes = [(module, module.training) for module in self.module.modules()]
        self.module.eval()
        features = self._encode(observation)
        for module, training in modes:
            module.training = training

        if not isinstance(features, Tensor) or features.dtype != torch.float32:
            found = features.dtype if isinstance(features, Tensor) else f"a {type(features).__name__}"
            raise CarlaRLError(f"{self._name} returned {found}. Return one float32 tensor, (batch, features_dim).")
        if features.shape != (TRIAL_BATCH_SIZE, self.features_dim):
            raise CarlaRLError(
                f"{self._name} has features_dim = {self.features_dim}, but returned the shape {tuple(features.shape)} "
                f"for a batch of {TRIAL_BATCH_SIZE}. Return (batch, features_dim), or correct features_dim."
            )


def _stacked_shape(field: Field, history: int) -> tuple[int, ...]:
    """The observations of the history follow one another along the first axis, newest first."""
    shape = field.chw_shape if field.is_image else field.shape or (1,)
    return (history * shape[0], *shape[1:])
