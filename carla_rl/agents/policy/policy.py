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

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A user's encoder cannot be pickled by name, so it is built again from its code."""
        if "encoder" not in self._policy_spec.code:
            return super().__reduce_ex__(protocol)
        data = encode_policy(self._network, self._policy_spec, self._notes)
        state = {"_history": self._history, "_episode_start": self._episode_start}
        return decode_policy_as, (data, "the policy", self._policy_spec), state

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
        """Actions as `to_env` takes them. A subclass may choose them otherwise."""
        return self._network(inputs)


def encode_policy(network: PolicyNetwork, policy_spec: PolicySpec, notes: Mapping[str, Any]) -> bytes:
    """A policy file's bytes. Actors and the evaluator receive their weights in this form too."""
    arrays = {name: value.cpu().numpy() for name, value in network.state_dict().items()}
    return serialization.encode("policy", arrays, {**notes, **policy_spec.as_notes()})


def decode_policy(data: bytes, source: str, trust_code: bool = False, how_to_trust: str = "add --trust-code") -> Policy:
    """The policy in a policy file's bytes. `source` names the file in error messages."""
    arrays, notes = serialization.decode("policy", data, source)
    policy_spec = read_policy_spec(notes, source)
    if policy_spec.code and not trust_code:
        names = " and ".join(policy_spec.code.values())
        raise CarlaRLError(f"{source} names the code {names}. To allow it to run, {how_to_trust}.")
    return _with_weights(policy_spec, arrays, notes, source)


def decode_policy_as(data: bytes, source: str, policy_spec: PolicySpec) -> Policy:
    """The file's weights, in the network of a spec that is known to be trusted. Runs no code from the file."""
    arrays, notes = serialization.decode("policy", data, source)
    return _with_weights(policy_spec, arrays, notes, source)


def read_policy_spec(notes: Mapping[str, Any], source: str) -> PolicySpec:
    try:
        return PolicySpec.from_notes(notes)
    except (AttributeError, KeyError, TypeError, ValueError, CarlaRLError):
        raise _damaged(source) from None


def _with_weights(
    policy_spec: PolicySpec, arrays: Mapping[str, np.ndarray], notes: Mapping[str, Any], source: str
) -> Policy:
    try:
        network = make_inference_network(policy_spec)
        load_weights(network, arrays)
    except (KeyError, TypeError, ValueError, RuntimeError, CarlaRLError) as error:
        if "encoder" not in policy_spec.code:
            raise _damaged(source) from None
        if isinstance(error, CarlaRLError):
            raise
        raise CarlaRLError(
            f"the weights of {source} do not fit {policy_spec.network.encoder}. Use the encoder as it was when the "
            f"policy was trained. {error}"
        ) from None
    return Policy(network, policy_spec, notes)


def _damaged(source: str) -> CarlaRLError:
    return CarlaRLError(f"{source} is damaged: its weights do not fit its description. Copy it again.")


def make_inference_network(policy_spec: PolicySpec) -> PolicyNetwork:
    """A network for inference only, to load weights into."""
    with torch.random.fork_rng(devices=[]):  # initial weights must not use up the caller's random numbers
        return PolicyNetwork(policy_spec).requires_grad_(False).eval()


def load_weights(network: PolicyNetwork, arrays: Mapping[str, np.ndarray]) -> None:
    """Loads a state_dict of numpy arrays."""
    network.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
