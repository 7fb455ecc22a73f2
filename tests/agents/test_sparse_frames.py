"""Bird's-eye views in the replay buffer: nothing is lost, and zeros take no memory."""

import os

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from carla_rl.agents.replay.buffer import Shard, expected_bytes
from carla_rl.agents.replay.sparse_frames import SparseFrames, reserved_bytes
from carla_rl.env.config.files import load_task
from carla_rl.runs.env_spec import TaskEnvSpec

ROWS = 5
WORLDS = 3


@given(st.integers(1, 400), st.lists(st.sampled_from([0, 0.02, 0.5, 1]), min_size=1, max_size=12))
def test_it_reads_as_an_array_does_whatever_it_held_before(words, densities):
    rng = np.random.default_rng(words)
    size = 4 * words
    frames = SparseFrames(np.zeros(ROWS * WORLDS * reserved_bytes(size), np.uint8), ROWS, WORLDS, size)
    array = np.zeros((ROWS, WORLDS, size), np.uint8)
    for density in densities:
        index = [int(rng.integers(ROWS)), slice(1, 3)][rng.integers(2)]
        values = rng.integers(1, 256, array[index].shape, np.uint8) * (rng.random(array[index].shape) < density)
        frames[index] = values
        array[index] = values
    cells = (rng.integers(ROWS, size=(7, 2)), rng.integers(WORLDS, size=(7, 1)))
    for index in (slice(None), 2, np.array([4, 0]), cells):
        assert np.array_equal(frames[index], array[index])


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
@pytest.mark.parametrize(("task", "worlds"), [("Straight", 32), ("Junction", 32), ("Town", 1)])
def test_a_transition_takes_under_3000_bytes_after_the_ring_has_wrapped(task, worlds):
    space_spec = TaskEnvSpec(load_task(task)).space_spec()
    shard = Shard(space_spec, 640 // worlds, worlds)
    if os.fstat(shard.block.file.descriptor).st_blocks:
        pytest.skip("this kernel does not report which pages are in use")
    envs = gym.make_vec(f"CarlaRL/{task}-v1", worlds)
    envs.reset(seed=0)
    for _ in range(3 * shard.rows):
        packed = space_spec.pack(envs.step(np.tile([0.6, 0.0], (worlds, 1)))[0])
        shard.append(packed, linked=True)
    assert np.array_equal(shard.read(shard.head - 1, shard.head)[1]["obs.bev"][0], packed["bev"])
    resident = 512 * os.fstat(shard.block.file.descriptor).st_blocks / 640
    assert 300 < resident < min(3000, expected_bytes(space_spec))
