"""A trained policy, and its conversion to and from the bytes of a policy file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from carla_rl.agents import serialization
from carla_rl.agents.networks.actors import PolicyNetwork
from carla_rl.agents.networks.inputs import CPU, Inputs, to_inputs
from carla_rl.agents.policy.history import History
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.agents.spaces import Packed
from carla_rl.errors import CarlaRLError


class Policy:
    """Maps an observation, or a batch of them, to deterministic actions. `carla_rl.load_policy` makes one."""

    def __init__(self, network: PolicyNetwork, policy_spec: PolicySpec, notes: Mapping[str, Any]) -> None:
        self._network = network
        self._policy_spec = policy_spec
        self._notes = notes
        self._history: History | None = None
        self._episode_start = np.zeros(0, bool)

    @property
    def task(self) -> dict[str, Any]:
        """The settings of the task it was trained on: `gym.make("CarlaRL/Straight-v0", **policy.task)` makes that task.

        The keys have their stored names, which are those of 0.1.0. Empty for a policy that was trained with `--env`.
        It leaves out `plugins`, so that it runs no stored code.
        """
        return {key: value for key, value in self._notes.get("task", {}).items() if key != "plugins"}

    @property
    def steps(self) -> int:
        """How many environment steps had been taken when it was saved."""
        return int(self._notes["steps"])

    def reset(self, mask: Any = None) -> None:
        """Says that the next observation begins an episode: everywhere, or in the worlds of a boolean mask.

        Only a policy with an observation history needs to be told.
        """
        if self._history is not None:
            self._episode_start |= True if mask is None else np.asarray(mask, bool)

    def __call__(self, observation: Any) -> np.ndarray:
        space_spec = self._policy_spec.space_spec
        batch, single = space_spec.batch(observation)
        packed = space_spec.pack(batch)
        if self._policy_spec.observation.history > 1:
            packed = self._stack_history(packed)
        actions = self._act_on_packed(packed)
        return actions[0] if single else actions

    def _stack_history(self, packed: Packed) -> Packed:
        """Adds the observations to the history and returns the stack. A new batch size starts a new history."""
        batch_size = len(next(iter(packed.values())))
        if self._history is None or batch_size != len(self._episode_start):
            self._history = History(self._policy_spec.observation.steps_back, packed)
        else:
            self._history.push(packed, self._episode_start)
        self._episode_start = np.zeros(batch_size, bool)
        return self._history.stacked()

    @torch.inference_mode()
    def _act_on_packed(self, packed: Packed) -> np.ndarray:
        """Actions in the environment's bounds, for observations whose history is already stacked."""
        inputs = to_inputs(self._policy_spec.inputs, packed, CPU)
        return self._policy_spec.space_spec.to_env(self._act(inputs).numpy())

    def _act(self, inputs: Inputs) -> torch.Tensor:
        """Actions from -1 to 1. A subclass may choose them otherwise."""
        return self._network(inputs)


def encode_policy(network: PolicyNetwork, policy_spec: PolicySpec, notes: Mapping[str, Any]) -> bytes:
    """A policy file's bytes. Actors and the evaluator receive their weights in this form too."""
    arrays = {name: value.cpu().numpy() for name, value in network.state_dict().items()}
    return serialization.encode("policy", arrays, {**notes, **policy_spec.as_notes()})


def decode_policy(data: bytes, source: str) -> Policy:
    """The policy in a policy file's bytes. `source` names the file in error messages."""
    arrays, notes = serialization.decode("policy", data, source)
    try:
        policy_spec = PolicySpec.from_notes(notes)
        network = make_inference_network(policy_spec)
        load_weights(network, arrays)
    except (KeyError, TypeError, ValueError, RuntimeError, CarlaRLError):
        raise CarlaRLError(f"{source} is damaged: its weights do not fit its description. Copy it again.") from None
    return Policy(network, policy_spec, notes)


def make_inference_network(policy_spec: PolicySpec) -> PolicyNetwork:
    """A network for inference only, to load weights into."""
    with torch.random.fork_rng(devices=[]):  # initial weights must not use up the caller's random numbers
        return PolicyNetwork(policy_spec).requires_grad_(False)


def load_weights(network: PolicyNetwork, arrays: Mapping[str, np.ndarray]) -> None:
    """Loads a state_dict of numpy arrays."""
    network.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
