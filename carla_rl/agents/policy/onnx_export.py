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
from carla_rl.agents.spaces import MAX_SET_STEPS, SET_STEPS, Field
from carla_rl.errors import CarlaRLError, RunError

FORMAT = 1
OUTPUT = "action"
TOLERANCE = 1e-4  # of the largest action bound, or absolute if that is below 1
TRACE_BATCH_SIZE = 3
CHECK_BATCH_SIZE = 16


class _ExportedPolicy(nn.Module):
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

    def _preprocess_image(self, field: Field, raw: Tensor) -> Tensor:
        """The environment's uint8 images as float (batch, history * channels, height, width), from 0 to 1."""
        channels, height, width = field.chw_shape
        pixels = raw.float().reshape(-1, *field.shape)
        if field.channels_last:
            pixels = pixels.movedim(3, 1)
        pixels = pixels.reshape(-1, channels, height, width)
        levels = 2.0 ** torch.tensor(field.bits)[:, None, None]  # only the top bits count, as in training
        pixels = (pixels * levels / 256).floor() / (levels - 1)
        return pixels.reshape(-1, self._history * channels, height, width)

    def forward(self, observation: list[Tensor]) -> Tensor:
        images = []
        vectors = []
        for field, raw in zip(self._space_spec.fields, observation, strict=True):
            if field.is_image:
                images.append(self._preprocess_image(field, raw))
                continue
            if field.role:  # rounded, as in training
                raw = (raw * SET_STEPS).round().clamp(-MAX_SET_STEPS, MAX_SET_STEPS) / SET_STEPS
            vectors.append(raw.reshape(-1, self._history * field.packed_size))
        encoder = self.network.encoder
        if vectors:
            features = encoder(Inputs(tuple(images), torch.cat(vectors, dim=1)))
        elif encoder.custom is not None:
            features = encoder.custom(tuple(images), torch.zeros(0))
        else:
            image_features = [cnn(image) for cnn, image in zip(encoder.images, images, strict=True)]
            features = torch.cat(image_features, dim=1)
        if self._space_spec.discrete:
            return self.network.actor(features)[:, 0].long() + self._space_spec.start
        scaled = (self.high + self.low) / 2 + (self.high - self.low) / 2 * self.network.actor(features)
        return scaled.clamp(self.low, self.high).reshape(-1, *self._space_spec.action_shape)


def to_onnx(policy: Policy) -> bytes:
    """The serialized model. It has been run by ONNX Runtime and compared with the policy before it is returned."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise CarlaRLError("export needs the `onnx` extra. Run: pip install onnx onnxruntime onnxscript") from None

    try:
        model = _trace(policy)
    except Exception as error:
        encoder = policy._policy_spec.network.encoder
        if not encoder:
            raise
        cause = str(error.__cause__ or error).strip().partition("\n\n")[0]
        raise CarlaRLError(
            f"torch cannot export the encoder {encoder}. Its `forward` must not branch on a tensor's values, leave "
            f"torch or fix the batch size.\n{cause}"
        ) from None
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    model.metadata_props.add(key="carla_rl", value=json.dumps(_metadata(policy)))
    data = model.SerializeToString()
    _check_actions(policy, onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"]))
    return data


def _random_observations(policy: Policy, batch_size: int) -> dict[str, np.ndarray]:
    history = policy._policy_spec.observation.history
    batch_shape = (batch_size, history) if history > 1 else (batch_size,)
    rng = np.random.default_rng(0)
    observations: dict[str, np.ndarray] = {}
    for field in policy._policy_spec.space_spec.fields:
        shape = batch_shape + field.shape
        if field.is_image:
            observations[field.name] = rng.integers(0, 256, shape, np.uint8)
        else:
            observations[field.name] = rng.normal(0, 0.5, shape).astype(np.float32)
    return observations


def _trace(policy: Policy) -> Any:
    """The policy as an `onnx.ModelProto` that takes any batch size."""
    examples = _random_observations(policy, TRACE_BATCH_SIZE)
    batch = torch.export.Dim("batch")
    with (
        warnings.catch_warnings(),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        warnings.simplefilter("ignore")
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        program: Any = torch.onnx.export(
            _ExportedPolicy(policy).eval(),
            ([torch.from_numpy(example) for example in examples.values()],),
            input_names=list(examples),
            output_names=[OUTPUT],
            dynamic_shapes=([{0: batch} for _ in examples],),
            dynamo=True,
        )
    return program.model_proto


def _metadata(policy: Policy) -> dict[str, Any]:
    metadata = {"format": FORMAT, "steps_back": policy._policy_spec.observation.steps_back}
    for key in ("algo", "steps", "task", "env"):
        if key in policy._notes:
            metadata[key] = policy._notes[key]
    return metadata


def _check_actions(policy: Policy, session: Any) -> None:
    """Raises unless the ONNX Runtime session gives the policy's actions on random observations."""
    space_spec = policy._policy_spec.space_spec
    observations = _random_observations(policy, CHECK_BATCH_SIZE)
    onnx_actions = session.run(None, observations)[0]
    packed = {}
    for field in space_spec.fields:
        frames = observations[field.name].reshape(-1, *field.shape)
        packed[field.name] = field.pack(frames).reshape(CHECK_BATCH_SIZE, -1)
    largest_bound = 1 if space_spec.discrete else np.abs([space_spec.low, space_spec.high]).max()
    error = np.abs(onnx_actions - policy._act_on_packed(packed)).max() / max(largest_bound, 1)
    if not error < TOLERANCE:  # true of NaN too
        raise RunError(
            f"the ONNX model's actions differ from the policy's by {error:.1g}. Upgrade torch and onnxscript."
        )
