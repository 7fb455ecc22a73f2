"""A model of Stable-Baselines3 or SB3-Contrib, in memory or as the zip that its `save` wrote."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import io
import json
import sys
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from carla_rl.env.gym_env import DrivingEnv
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.foreign import inputs, vec_normalize
from carla_rl.evaluation.foreign.base import BatchDriver, ForeignDriver, ForeignPolicy, Space
from carla_rl.evaluation.foreign.calling import call_user_code
from carla_rl.evaluation.foreign.vec_normalize import LastStep, Normalizer, Pipeline

NEEDED = ("policy_class", "policy_kwargs", "observation_space", "action_space", "use_sde", "num_timesteps")
LAST_OBSERVATIONS = ("_last_obs", "_last_original_obs")
"""With NEEDED, all that is unpickled of a zip. Its schedules, which often load in only one Python, are not."""


def is_sb3(policy: Any) -> bool:
    """Whether it is a model or a model's policy. Neither can exist before SB3 is imported."""
    if "stable_baselines3" not in sys.modules:
        return False
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.policies import BasePolicy

    return isinstance(policy, (BaseAlgorithm, BasePolicy))


class SB3Policy(ForeignPolicy):
    kind = "sb3"

    def __init__(self, label: str, model: Any, attributes: dict[str, Any], file: Path | None = None) -> None:
        """`model` has `predict`. `attributes` are the algorithm's."""
        super().__init__(label)
        self.model = model
        self.shapes = inputs.shapes_of(model.observation_space)
        self.action_space = model.action_space
        self.steps = attributes.get("num_timesteps")
        self.knows_normalizer = False  # or that it has none
        self._knows_stacking = False
        self._file = file
        latest, original = map(attributes.get, LAST_OBSERVATIONS)
        self._last_step = LastStep(latest, original, is_off_policy="buffer_size" in attributes)

    @staticmethod
    def in_memory(label: str, model: Any) -> SB3Policy:
        """A model that still has its training environment tells us of the wrappers, and of our task."""
        from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

        policy = SB3Policy(label, model, vars(model))
        for env in _layers(getattr(model, "env", None)):
            if isinstance(env, VecNormalize):
                policy.normalizer = Normalizer(env, "the model's VecNormalize")
                policy.knows_normalizer = True
            elif isinstance(env, VecFrameStack):
                policy._knows_stacking = True
            elif isinstance(env, DummyVecEnv) and isinstance(inner := env.envs[0].unwrapped, DrivingEnv):
                policy.notes = {"task": inner.kind.task.as_stored()}
        return policy

    @staticmethod
    def read(path: Path, trust_code: bool) -> SB3Policy:
        """Only its policy is built, so any algorithm will do, and no replay buffer or random seed is set up."""
        stored = _stored_attributes(path)
        if not trust_code:
            raise CarlaRLError(
                f"{path} is an SB3 model, whose pickles can run any code. To allow that, add --trust-code."
            )
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # it imports any old `gym`, which prints a notice
                import stable_baselines3  # noqa: F401
        except ImportError:
            raise CarlaRLError(f"{path} needs Stable-Baselines3. Run: pip install stable-baselines3") from None
        attributes, weights = _unpickle(path, stored)
        network = call_user_code(str(path), lambda: _build(attributes, weights))
        policy = SB3Policy(path.stem, network, attributes, path)
        policy.digest = hashlib.sha256(path.read_bytes()).hexdigest()
        return policy

    def prepare(self, observation_space: Space, action_space: Space, is_driving_task: bool) -> None:
        super().prepare(observation_space, action_space, is_driving_task)
        if not self.knows_normalizer:
            self.normalizer = self._find_normalizer(is_driving_task)
        fit = self.fit(observation_space)
        assert fit is not None
        if fit.frames > 1 and not self._knows_stacking:
            self.warn(inputs.stacking_warning(self.label, fit))
        own = inputs.leaves(self.model.observation_space)
        for name, given in inputs.leaves(observation_space).items():
            if not (self.normalizer and name in self.normalizer.shapes):
                self._check_range(own[name], given)

    def _find_normalizer(self, is_driving_task: bool) -> Normalizer | None:
        was_normalized = self._last_step.was_normalized(self.model.observation_space, is_driving_task)
        if was_normalized is False:
            return None
        path = vec_normalize.find_beside(self._file) if self._file else None
        if path:
            found = Normalizer.read(path, trust_code=True)  # the zip beside it was trusted
            if was_normalized or self._last_step.agrees_with(found):
                return found
        fix = "Give --vec-normalize the file that VecNormalize.save wrote, or `none` if no observation was normalised."
        if was_normalized:
            raise CarlaRLError(
                f"{self.label} seems to have been trained with VecNormalize, whose statistics a model lacks. {fix}"
            )
        self.warn(f"{self.label} does not tell whether it was trained with VecNormalize, and is run without. {fix}")
        return None

    def _check_range(self, own: Space, given: Space) -> None:
        if not (isinstance(own, spaces.Box) and isinstance(given, spaces.Box)):
            if own != given:
                raise CarlaRLError(f"{self.label} observes {own}, and the environment gives {given}. Check --env.")
            return
        if np.allclose([own.low.min(), own.high.max()], [given.low.min(), given.high.max()]):
            return
        message = (
            f"{self.label} was trained on observations from {own.low.min():g} to {own.high.max():g}, and the "
            f"environment's go from {given.low.min():g} to {given.high.max():g}. If a wrapper scaled them, give a "
            "function that does the same, or --vec-normalize if it was VecNormalize."
        )
        if inputs.is_image(given):
            raise CarlaRLError(message)
        self.warn(message)

    def make_driver(self, env: Any) -> ForeignDriver:
        return _Driver(self, env)


def _layers(env: Any) -> Iterator[Any]:
    """A VecEnv and those that it wraps."""
    while env is not None:
        yield env
        env = vars(env).get("venv")


def _stored_attributes(path: Path) -> dict[str, Any]:
    """As JSON, in which each pickle is still text."""
    try:
        with zipfile.ZipFile(path) as archive:
            stored = dict(json.loads(archive.read("data")))
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError):
        stored = {}
    if "policy_class" not in stored:
        raise CarlaRLError(
            f"{path} is no SB3 model, or is damaged. Give the zip that `model.save` wrote, or a run or policy of ours."
        )
    return stored


def _unpickle(path: Path, stored: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The algorithm's attributes, and the weights of its policy."""
    from stable_baselines3.common.save_util import load_from_zip_file
    from stable_baselines3.common.vec_env.patch_gym import _convert_space

    skipped = dict.fromkeys(stored.keys() - {*NEEDED, *LAST_OBSERVATIONS})
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            attributes, weights, _ = load_from_zip_file(path, custom_objects=skipped, device="cpu")
        assert attributes is not None
        if stored.keys() - attributes.keys():  # SB3 only warns, and a policy without its settings may still load
            raise ValueError(" ".join(str(each.message) for each in caught))
        for key in ("observation_space", "action_space"):
            attributes[key] = _convert_space(attributes[key])
        return attributes, weights["policy"]  # type: ignore[return-value]
    except ModuleNotFoundError as error:
        raise CarlaRLError(
            f"{path} needs the module '{error.name}'. Install it, or add its folder to PYTHONPATH."
        ) from None
    except Exception as error:
        raise CarlaRLError(
            f"cannot load {path}: {type(error).__name__}: {error}\nUse the versions of Python and SB3 that saved it."
        ) from None


def _build(attributes: dict[str, Any], weights: dict[str, Any]) -> Any:
    import torch

    policy_class = attributes["policy_class"]
    arguments = [attributes["observation_space"], attributes["action_space"]]
    parameters = inspect.signature(policy_class).parameters
    if "lr_schedule" in parameters or any(each.kind == each.VAR_POSITIONAL for each in parameters.values()):
        arguments.append(lambda _: 0.0)
    keywords = dict(attributes.get("policy_kwargs") or {})
    if attributes.get("use_sde"):
        keywords["use_sde"] = True
    with torch.random.fork_rng(devices=[]):  # initial weights must not use up the caller's random numbers
        network = policy_class(*arguments, **keywords)
    network.load_state_dict(weights)
    return network


class _Driver(BatchDriver):
    def __init__(self, policy: SB3Policy, env: Any) -> None:
        super().__init__(policy.label, env)
        fit = policy.fit(self.observation_space)
        assert fit is not None
        self._model = policy.model
        self._pipeline = Pipeline(fit, policy.normalizer)
        self._state: Any = None

    def _predict(self, batch: inputs.Arrays) -> np.ndarray:
        starts = self.episode_start
        observation = inputs.as_observation(self._pipeline(batch, starts), self._model.observation_space)
        state = None if starts.all() else self._state

        def predict() -> Any:
            return self._model.predict(observation, state=state, episode_start=starts, deterministic=True)

        actions, self._state = call_user_code(self._label, predict)
        return actions
