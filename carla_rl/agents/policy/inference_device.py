"""Chooses where an actor runs its policy, by timing it there. Small batches are quicker on a CPU than sent to a GPU."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

import torch

from carla_rl.agents.distributed import set_device
from carla_rl.agents.networks.actors import PolicyNetwork
from carla_rl.agents.networks.inputs import to_inputs
from carla_rl.agents.spaces import Packed, SpaceSpec

WARMUP_CALLS = 3
TIMED_CALLS = 10


def move_to_fastest(
    network: PolicyNetwork, space_spec: SpaceSpec, observations: Packed, names: Sequence[str]
) -> torch.device:
    """Leaves the network on that device. Of several, one that fails is passed over, as a GPU that is full does."""
    devices = [torch.device(name) for name in names]
    seconds = dict.fromkeys(devices, math.inf)
    for device in devices if len(devices) > 1 else ():
        try:
            seconds[device] = _seconds_per_call(network, space_spec, observations, device)
            print(f"The policy takes {1000 * seconds[device]:.2f} ms on {device}.", flush=True)
        except RuntimeError as error:
            print(f"The policy cannot run on {device}: {error}", flush=True)
    fastest = min(devices, key=seconds.__getitem__)
    set_device(fastest)
    network.to(fastest)
    return fastest


def _seconds_per_call(
    network: PolicyNetwork, space_spec: SpaceSpec, observations: Packed, device: torch.device
) -> float:
    """With the copies there and back."""
    set_device(device)
    network.to(device)
    times = []
    with torch.inference_mode():
        for _ in range(WARMUP_CALLS + TIMED_CALLS):
            started_at = time.perf_counter()
            network(to_inputs(space_spec, observations, device)).cpu()
            times.append(time.perf_counter() - started_at)
    return sum(times[WARMUP_CALLS:]) / TIMED_CALLS
