"""The statistics of SB3's VecNormalize, which a model does not hold: whether it needs them, and where they are."""

from __future__ import annotations

import hashlib
import pickle
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.foreign import inputs

NONE = "none"  # as the value of --vec-normalize
USUAL_NAMES = ("vecnormalize.pkl", "vec_normalize.pkl")
ONE_STEP = 0.25  # an observation that moved by less than this fraction of its length has just moved on


class Normalizer:
    """Applies the statistics, and never updates them."""

    def __init__(self, wrapper: Any, source: str, digest: str = "") -> None:
        if not callable(getattr(wrapper, "normalize_obs", None)):
            raise CarlaRLError(f"{source} is no VecNormalize. Give --vec-normalize the file that its `save` wrote.")
        self._wrapper = wrapper
        self.source = source
        self.digest = digest
        statistics = inputs.leaves(wrapper.obs_rms) if wrapper.norm_obs else {}
        self.shapes = {name: each.mean.shape for name, each in statistics.items()}

    @staticmethod
    def read(path: Path, trust_code: bool) -> Normalizer:
        if not trust_code:
            raise CarlaRLError(f"{path} is a pickle, which can run any code. To allow that, add --trust-code.")
        try:
            data = path.read_bytes()
            wrapper = pickle.loads(data)
        except OSError as error:
            raise CarlaRLError(f"cannot read the statistics {path}: {error.strerror}. Check the path.") from None
        except Exception as error:
            raise CarlaRLError(f"cannot load the statistics {path}: {type(error).__name__}: {error}") from None
        return Normalizer(wrapper, str(path), hashlib.sha256(data).hexdigest())

    def fits(self, batch: inputs.Arrays) -> bool:
        return all(name in batch and batch[name].shape[1:] == shape for name, shape in self.shapes.items())

    def __call__(self, batch: inputs.Arrays) -> inputs.Arrays:
        if not self.shapes:
            return batch
        is_dict = isinstance(self._wrapper.obs_rms, dict)
        return inputs.arrays_of(self._wrapper.normalize_obs(batch if is_dict else next(iter(batch.values()))))


class Pipeline:
    """From an environment's batch to a policy's. VecNormalize lay inside or outside the stack, as its shapes tell."""

    def __init__(self, fit: inputs.Fit, normalizer: Normalizer | None) -> None:
        self._preprocess = inputs.Preprocessor(fit)
        self._normalizer = normalizer

    def __call__(self, batch: inputs.Arrays, episode_start: np.ndarray) -> inputs.Arrays:
        normalizer = self._normalizer
        if normalizer is None:
            return self._preprocess(batch, episode_start)
        if normalizer.fits(batch):
            return self._preprocess(normalizer(batch), episode_start)
        batch = self._preprocess(batch, episode_start)
        if not normalizer.fits(batch):
            raise CarlaRLError(
                f"the statistics of {normalizer.source} are for {inputs.describe(normalizer.shapes)}, which the policy "
                "does not take. Give --vec-normalize those that were saved with it."
            )
        return normalizer(batch)


class LastStep(NamedTuple):
    """The two observations that an SB3 model keeps of the end of its training, each a batch.

    Under VecNormalize, `latest` is normalised and `original` is not. Otherwise an on-policy model has no `original`,
    and an off-policy model has the one before `latest` there.
    """

    latest: Any
    original: Any
    is_off_policy: bool

    def was_normalized(self, space: spaces.Space[Any], is_driving_task: bool) -> bool | None:
        """None if they do not tell."""
        if self.latest is None or self.original is None:
            return False
        latest = inputs.arrays_of(self.latest)
        original = inputs.arrays_of(self.original)
        boxes = {name: leaf for name, leaf in inputs.leaves(space).items() if isinstance(leaf, spaces.Box)}
        names = [name for name in boxes if latest[name].dtype.kind == "f"]
        if any(
            latest[name].shape != original[name].shape or latest[name].dtype != original[name].dtype for name in names
        ):
            return True
        if is_driving_task:  # the ego's state has the speed limit, which normalising changes and a step seldom does
            with_ego_state = [name for name in names if name in ("state", "observation")]
            return not all(_share_a_number(latest[name], original[name]) for name in with_ego_state)
        if all(_share_a_number(latest[name], original[name]) for name in names):
            return False
        if not self.is_off_policy:
            return True
        if any(
            _is_outside(latest[name], boxes[name]) and not _is_outside(original[name], boxes[name]) for name in names
        ):
            return True
        return False if all(_is_next_step(latest[name], original[name]) for name in names) else None

    def agrees_with(self, normalizer: Normalizer) -> bool:
        """Of an off-policy model: whether these statistics make `latest` of `original`."""
        original = inputs.arrays_of(self.original)
        if not normalizer.fits(original):
            return False
        latest = inputs.arrays_of(self.latest)
        return all(np.allclose(made, latest[name], atol=0.05) for name, made in normalizer(original).items())


def _share_a_number(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(((first == second) & (first != 0)).any())


def _is_outside(batch: np.ndarray, box: spaces.Box) -> bool:
    return bool(((batch < box.low) | (batch > box.high)).any())


def _is_next_step(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.linalg.norm(first - second) <= ONE_STEP * np.linalg.norm(second))


def find_beside(model: Path) -> Path | None:
    """The statistics of a zip, if their name or place leaves no doubt."""
    folder = model.parent
    stem = model.stem
    candidates = [
        *(folder / f"{stem}_{name}" for name in USUAL_NAMES),
        folder / stem / USUAL_NAMES[0],  # RL Baselines3 Zoo
        folder / re.sub(r"_(\d+_steps)$", r"_vecnormalize_\1.pkl", stem),  # CheckpointCallback
    ]
    if len(list(folder.glob("*.zip"))) == 1:
        candidates += [folder / name for name in USUAL_NAMES]
    return next((path for path in candidates if path.suffix == ".pkl" and path.is_file()), None)
