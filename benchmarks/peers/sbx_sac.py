"""SBX's SAC, given our settings as JSON. It exits with status 0 once it solves Straight.

Its SAC has no encoder for images, so ours is put in front of its actor, and another in front of both critics.
"""

from __future__ import annotations

import json
import sys
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from sbx import SAC
from sbx.common.policies import SquashedGaussianActor, VectorCritic

from carla_rl.training.runtime.resources import keep_freed_memory
from peers.envs import IMAGE_BYTES, IMAGE_SHAPE, StraightAdapter, UntilSolved
from peers.recipe import sac_keywords


class SmallEncoder(nn.Module):
    """The same shape as ours."""

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        state_bytes = obs[:, IMAGE_BYTES:].astype(jnp.uint8).reshape(len(obs), -1, 4)
        state = jax.lax.bitcast_convert_type(state_bytes, jnp.float32)
        x = obs[:, :IMAGE_BYTES].reshape(-1, *IMAGE_SHAPE).transpose(0, 2, 3, 1) / 255
        for filters, size, stride, padding in ((16, 4, 4, 0), (32, 3, 2, 1), (32, 3, 2, 1)):
            x = nn.relu(nn.Conv(filters, (size, size), stride, padding, kernel_init=nn.initializers.he_normal())(x))
        features = nn.tanh(nn.LayerNorm()(nn.Dense(64)(x.reshape(len(x), -1))))
        return jnp.concatenate([features, state], 1)


class Actor(SquashedGaussianActor):
    @nn.compact
    def __call__(self, obs: jax.Array) -> Any:
        return super().__call__(SmallEncoder()(obs))


class Critics(VectorCritic):
    @nn.compact
    def __call__(self, obs: jax.Array, action: jax.Array) -> jax.Array:
        return super().__call__(SmallEncoder()(obs), action)


if __name__ == "__main__":
    keep_freed_memory()
    ours = json.loads(sys.argv[1])
    network = {
        "actor_class": Actor,
        "vector_critic_class": Critics,
        "net_arch": [ours["agent"]["network"]["width"]] * 2,
        "layer_norm": True,
    }
    envs = StraightAdapter(ours["collect"]["num_envs"], ours["seed"])
    callback = UntilSolved(ours)
    SAC("MlpPolicy", envs, policy_kwargs=network, **sac_keywords(ours)).learn(ours["steps"], callback)
    sys.exit(not callback.solved)
