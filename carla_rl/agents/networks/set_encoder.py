"""The default encoder of a padded set. Neither the order of the rows nor the padding changes its features."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from carla_rl.agents.config import NetworkConfig
from carla_rl.agents.networks.sparse_set import pool_present


class SetEncoder(nn.Module):
    """One MLP for every row, and then each feature's maximum over the rows, as in PointNet."""

    def __init__(self, shape: tuple[int, ...], config: NetworkConfig, history: int = 1) -> None:
        """`shape` is that of one observation's set: (rows, columns). Each of the `history` sets is pooled by itself."""
        super().__init__()
        self._shape = shape
        self._history = history
        self._width = config.features
        self.bf16 = False
        self.rows = nn.Sequential(
            nn.Linear(shape[1], config.features),
            nn.ReLU(inplace=True),
            nn.Linear(config.features, config.features),
        )
        self.features = nn.Sequential(
            nn.Linear(history * config.features, config.features),
            nn.LayerNorm(config.features),
            nn.Tanh(),
        )

    def forward(self, rows: Tensor, mask: Tensor) -> Tensor:
        """From (batch, history * rows * columns) and (batch, history * rows) to (batch, config.features)."""
        rows = rows.reshape(-1, *self._shape)
        is_present = mask.reshape(-1, self._shape[0]) > 0
        can_skip_padding = rows.device.type == "cpu" and not (rows.requires_grad or torch.compiler.is_compiling())
        pooled = self._pool_present(rows, is_present) if can_skip_padding else self._pool_all(rows, is_present)
        return self.features(pooled.reshape(-1, self._history * self._width))

    def _pool_all(self, rows: Tensor, is_present: Tensor) -> Tensor:
        """With shapes that do not depend on the mask, for a GPU and for export. No feature is below 0."""
        is_present = is_present[:, :, None]
        encoded = self.rows(torch.where(is_present, rows, 0.0))
        return torch.where(is_present, encoded, 0.0).amax(1).relu()

    def _pool_present(self, rows: Tensor, is_present: Tensor) -> Tensor:
        """The same, with no work for the padding. The rows get no gradient."""
        return pool_present(rows, is_present, list(self.rows.parameters()), self.bf16)
