"""A policy as an ONNX model that takes raw observations and gives the environment's own actions."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from carla_rl.agents.networks.inputs import Inputs
from carla_rl.agents.policy.policy import Policy
from carla_rl.agents.spaces import Field
from carla_rl.errors import CarlaRLError, RunError

FORMAT = 1
OUTPUT = "action"
TOLERANCE = 1e-4


class _Whole(nn.Module):
    """All that a Policy does. With a history, each input has an axis for it after the batch's, newest first."""

    low: Tensor
    high: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.network = policy._network
        self._space_spec = policy._policy_spec.space_spec
        self._history = policy._policy_spec.observation.history
        self.register_buffer("low", torch.tensor(self._space_spec.low))
        self.register_buffer("high", torch.tensor(self._space_spec.high))

    def _image(self, field: Field, raw: Tensor) -> Tensor:
        pixels = raw.float().reshape(-1, *field.shape)
        pixels = (pixels.movedim(3, 1) if field.channels_last else pixels).reshape(-1, *field.planes)
        levels = 2.0 ** torch.tensor(field.bits)[:, None, None]  # only the top bits count, as in training
        pixels = (pixels * levels / 256).floor() / (levels - 1)
        return pixels.reshape(-1, self._history * len(field.bits), *field.planes[1:])

    def forward(self, observation: list[Tensor]) -> Tensor:
        pairs = list(zip(self._space_spec.fields, observation, strict=True))
        images = tuple(self._image(field, raw) for field, raw in pairs if field.bits)
        numbers = [raw.reshape(-1, self._history * field.packed_size) for field, raw in pairs if not field.bits]
        if numbers:
            features = self.network.encoder(Inputs(images, torch.cat(numbers, 1)))
        else:
            features = torch.cat(
                [each(image) for each, image in zip(self.network.encoder.images, images, strict=True)], 1
            )
        scaled = (self.high + self.low) / 2 + (self.high - self.low) / 2 * self.network.actor(features)
        return scaled.clamp(self.low, self.high).reshape(-1, *self._space_spec.action_shape)


def _samples(policy: Policy, count: int) -> dict[str, np.ndarray]:
    policy_spec = policy._policy_spec
    rng = np.random.default_rng(0)
    lead = (count, policy_spec.observation.history) if policy_spec.observation.history > 1 else (count,)
    return {
        field.name: rng.integers(0, 256, lead + field.shape, np.uint8)
        if field.bits
        else rng.normal(0, 0.5, lead + field.shape).astype(np.float32)
        for field in policy_spec.space_spec.fields
    }


def to_onnx(policy: Policy) -> bytes:
    """It has been run by ONNX Runtime and compared with the policy before it is returned."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise CarlaRLError("export needs the `onnx` extra. Run: pip install onnx onnxruntime onnxscript") from None

    examples = _samples(policy, 3)
    batch = torch.export.Dim("batch")
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        program: Any = torch.onnx.export(
            _Whole(policy).eval(),
            ([torch.from_numpy(each) for each in examples.values()],),
            input_names=list(examples),
            output_names=[OUTPUT],
            dynamic_shapes=([{0: batch} for _ in examples],),
            dynamo=True,
        )
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    notes = {key: policy._notes[key] for key in ("algo", "steps", "task", "env") if key in policy._notes}
    steps_back = policy._policy_spec.observation.steps_back
    model.metadata_props.add(key="carla_rl", value=json.dumps({"format": FORMAT, "steps_back": steps_back, **notes}))
    data = model.SerializeToString()

    trial = _samples(policy, 16)
    space_spec = policy._policy_spec.space_spec
    (theirs,) = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"]).run(None, trial)
    packed = {f.name: f.pack(trial[f.name].reshape(-1, *f.shape)).reshape(16, -1) for f in space_spec.fields}
    error = np.abs(theirs - policy._act_on(packed)).max() / max(np.abs([*space_spec.low, *space_spec.high]).max(), 1)
    if not error < TOLERANCE:
        raise RunError(
            f"the ONNX model's actions differ from the policy's by {error:.1g}. Upgrade torch and onnxscript."
        )
    return data
