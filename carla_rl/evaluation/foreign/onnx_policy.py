"""An ONNX model, run by ONNX Runtime: one that `export` wrote, or anybody's from an observation to an action."""

from __future__ import annotations

import hashlib
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from carla_rl.agents.policy.history import History
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.foreign import inputs
from carla_rl.evaluation.foreign.base import BatchDriver, ForeignDriver, ForeignPolicy, Space
from carla_rl.evaluation.foreign.vec_normalize import Pipeline
from carla_rl.files import check_format

FORMAT = 1  # of the metadata that `export` writes
ACTION_NAMES = ("action", "actions")
SHAPING_OPERATORS = ("Identity", "Reshape", "Squeeze", "Flatten", "Cast")
ONLY_FATAL_MESSAGES = 4


class OnnxPolicy(ForeignPolicy):
    kind = "onnx"

    def __init__(self, path: Path) -> None:
        super().__init__(path.stem)
        self._path = path
        self._session = _open(path)
        self._inputs = {each.name: each for each in self._session.get_inputs()}
        outputs = self._session.get_outputs()
        self._output = next((each for each in outputs if each.name.lower() in ACTION_NAMES), outputs[0])
        self.notes = self._read_notes()
        self.steps = self.notes.get("steps")
        self.steps_back: list[int] = self.notes.get("steps_back", [0])
        self._is_squashed = False

        weights = path.with_name(f"{path.name}.data")  # where torch puts them by default
        files = [file for file in (path, weights) if file.is_file()]
        self.digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()

        shapes = {name: _shape(each) for name, each in self._inputs.items()}
        if not shapes:
            raise CarlaRLError(f"{path} has no input. Give a model from an observation to an action.")
        self._has_batch_axis = all(map(_has_batch_axis, shapes.values()))
        self._batch_size = next(iter(shapes.values()))[0] if self._has_batch_axis else 1  # None for any
        leading_axes = int(self._has_batch_axis) + int(len(self.steps_back) > 1)
        self.shapes = {name: shape[leading_axes:] for name, shape in shapes.items()}

    def _read_notes(self) -> dict[str, Any]:
        text = self._session.get_modelmeta().custom_metadata_map.get("carla_rl")
        if text is None:
            return {}
        try:
            notes = dict(json.loads(text))
            version = notes["format"]
        except (ValueError, KeyError, TypeError):
            raise CarlaRLError(f"{self._path} has damaged metadata. Export it again.") from None
        check_format(version, FORMAT, str(self._path))
        return notes

    def input_names(self, observation_space: Space) -> dict[str, str] | None:
        """The input for each key of the observation: that of its name, or else the only one that can take it."""
        keys = list(inputs.leaves(observation_space))
        if set(keys) == self._inputs.keys():
            return {key: key for key in keys}
        if len(keys) != len(self._inputs):
            return None
        orders = [dict(zip(keys, names, strict=True)) for names in itertools.permutations(self._inputs)]
        fitting = [order for order in orders if self._fit_as(order, observation_space)]
        if len(fitting) > 1:
            raise CarlaRLError(
                f"the shapes of {self._path} do not tell which input takes what. Export it with the input names "
                f"{', '.join(keys)}."
            )
        return fitting[0] if fitting else None

    def _fit_as(self, names: dict[str, str], observation_space: Space) -> inputs.Fit | None:
        assert self.shapes is not None
        return inputs.fit({key: self.shapes[name] for key, name in names.items()}, observation_space)

    def fit(self, observation_space: Space) -> inputs.Fit | None:
        names = self.input_names(observation_space)
        fit = self._fit_as(names, observation_space) if names else None
        return None if self.notes and fit != inputs.Fit() else fit  # ours take observations as they are

    @property
    def _gives_integers(self) -> bool:
        return "int" in self._output.type

    @property
    def is_discrete(self) -> bool:
        """For a driving task: whether it gives an index, or more numbers than a pedal and a steer."""
        width = (_shape(self._output) or (None,))[-1]
        return self._gives_integers or (width or 0) > 2

    def prepare(self, observation_space: Space, action_space: Space, is_driving_task: bool) -> None:
        fit = self.fit(observation_space)
        assert fit is not None
        if fit.frames > 1:
            self.warn(inputs.stacking_warning(self.label, fit))
        if self.notes or not (isinstance(action_space, spaces.Box) and action_space.is_bounded()):
            return
        is_unit = (action_space.low == -1).all() and (action_space.high == 1).all()
        self._is_squashed = not is_unit and self._ends_in_tanh()
        if self._is_squashed:
            self.warn(
                f"{self.label} ends in tanh, as SB3's export of SAC and TD3 does, so its actions are scaled from -1 "
                f"and 1 to the bounds of {action_space}."
            )

    def _ends_in_tanh(self) -> bool:
        import onnx

        graph = onnx.load(self._path, load_external_data=False).graph
        producers = {name: node for node in graph.node for name in node.output}
        node = producers.get(self._output.name)
        while node is not None and node.op_type in SHAPING_OPERATORS:
            node = producers.get(node.input[0])
        return node is not None and node.op_type == "Tanh"

    def make_driver(self, env: Any) -> ForeignDriver:
        return _Driver(self, env)

    def run(self, batch: inputs.Arrays) -> np.ndarray:
        """The output for a batch of any size, by the inputs' names."""
        rows = len(next(iter(batch.values())))
        size = self._batch_size or rows
        batch = {name: array.astype(_dtype(self._inputs[name])) for name, array in batch.items()}
        outputs = []
        for first in range(0, rows, size):
            taken = np.minimum(np.arange(first, first + size), rows - 1)  # the last row fills a fixed batch
            feed = {name: array[taken if self._has_batch_axis else first] for name, array in batch.items()}
            try:
                output = np.asarray(self._session.run([self._output.name], feed)[0])
            except Exception as error:
                raise CarlaRLError(f"ONNX Runtime cannot run {self._path}: {error}") from None
            has_rows = self._has_batch_axis and output.shape[:1] == (size,)
            outputs.append(output if has_rows else np.repeat(output[None], size, axis=0))
        return np.concatenate(outputs)[:rows]

    def as_actions(self, output: np.ndarray, space: Space) -> np.ndarray:
        """What is wrong or not finite is left so, for the driver's check."""
        shape = output.shape[1:]
        if isinstance(space, spaces.Discrete):
            if shape == (1,) and self._gives_integers:
                return output[:, 0]
            if shape == (space.n,) and not self._gives_integers:  # logits or Q values
                return np.where(np.isnan(output).any(1), np.nan, output.argmax(1) + space.start)
        if not (isinstance(space, spaces.Box) and shape == space.shape):
            return output
        if self._is_squashed:
            output = space.low + (output + 1) / 2 * (space.high - space.low)
        return np.where(np.isfinite(output), output.clip(space.low, space.high), output)


def _open(path: Path) -> Any:
    try:
        import onnx  # noqa: F401
        import onnxruntime
    except ImportError:
        raise CarlaRLError(f"{path} needs the `onnx` extra. Run: pip install onnx onnxruntime") from None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # more would spin on the cores that servers and other workers need
    options.log_severity_level = ONLY_FATAL_MESSAGES  # errors are raised too
    try:
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise CarlaRLError(f"cannot load the ONNX model {path}: {error}") from None


def _shape(value: Any) -> inputs.Shape:
    return tuple(length if isinstance(length, int) else None for length in value.shape)


def _has_batch_axis(shape: inputs.Shape) -> bool:
    """A vector and an image have odd numbers of axes, and without a batch the first has a fixed length above 1."""
    return bool(shape) and (len(shape) not in (1, 3) or shape[0] in (None, 1))


def _dtype(value: Any) -> np.dtype[Any]:
    name = value.type.removeprefix("tensor(").removesuffix(")")
    try:
        return np.dtype({"float": "float32"}.get(name, name))
    except TypeError:
        raise CarlaRLError(f"the ONNX input '{value.name}' is a {value.type}. Export it with float32.") from None


class _Driver(BatchDriver):
    def __init__(self, policy: OnnxPolicy, env: Any) -> None:
        super().__init__(policy.label, env)
        fit = policy.fit(self.observation_space)
        names = policy.input_names(self.observation_space)
        assert fit is not None
        assert names is not None
        self._policy = policy
        self._names = names
        self._pipeline = Pipeline(fit, policy.normalizer)
        self._history: History | None = None

    def _predict(self, batch: inputs.Arrays) -> np.ndarray:
        batch = self._pipeline(batch, self.episode_start)
        if len(self._policy.steps_back) > 1:
            batch = self._with_history(batch)
        output = self._policy.run({self._names[key]: array for key, array in batch.items()})
        return self._policy.as_actions(output, self.action_space)

    def _with_history(self, batch: inputs.Arrays) -> inputs.Arrays:
        """As our exports take it: an axis after the batch's, newest first."""
        steps_back = self._policy.steps_back
        if self._history is None:
            self._history = History(steps_back, batch)
        else:
            self._history.push(batch, self.episode_start)
        return {key: frames[:, steps_back] for key, frames in self._history.frames.items()}
