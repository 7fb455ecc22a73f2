import os
import pickle
import signal
import subprocess
import sys
import threading

import counting
import numpy as np
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st
from small_agents import FLAT

from carla_rl import SimulatorError
from carla_rl.agents.replay.buffer import ReplayBuffer, Transitions
from carla_rl.agents.shared_memory import VersionedBuffer
from carla_rl.runs.replay_archive import ReplayBufferStore
from carla_rl.training.shared_state import SharedState

links = st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=1, max_size=60)


def filled_replay(rows, capacity):
    """Cell (row, world) observes 10 * row + world, and has that reward."""
    replay = ReplayBuffer(FLAT, capacity, actors=1, worlds=3)
    for row, linked in enumerate([[False] * 3, *rows]):
        numbers = 10.0 * row + np.arange(3)
        replay.shards[0].append({"observation": numbers[:, None]}, reward=numbers, linked=linked)
    return replay


def sampled_rewards(replay):
    """Every transition that can be drawn."""
    if not replay.size:
        return set()
    drawn = replay.sample(5000, np.random.default_rng(0))
    assert np.array_equal(drawn.observation["observation"][:, 0] + 10, drawn.reward)
    assert np.array_equal(drawn.next_observation["observation"][:, 0], drawn.reward)
    return set(drawn.reward.tolist())


@given(links, st.integers(24, 120))
def test_replay_holds_exactly_the_newest_linked_transitions(rows, capacity):
    replay = filled_replay(rows, capacity)
    every = [10 * row + world for row, linked in enumerate(rows, 1) for world in range(3) if linked[world]]
    expected = {number for number in every if number // 10 > len(rows) - (replay.shards[0].rows - 2)}
    assert sampled_rewards(replay) == expected
    assert (replay.steps, replay.size) == (len(every), len(expected))


@given(links, st.integers(24, 120), st.integers(1, 3), st.integers(1, 4))
def test_replay_comes_back_from_disk_in_any_shape(tmp_path_factory, rows, capacity, actors, worlds):
    replay = filled_replay(rows, capacity)
    archive = ReplayBufferStore(tmp_path_factory.mktemp("replay"))
    index = archive.save(replay, 1, with_rows=True)
    same = ReplayBuffer(FLAT, capacity, 1, 3)
    other = ReplayBuffer(FLAT, 1000, actors, worlds)
    assert archive.load(same, index, pytest.fail)
    archive.load(other, index, pytest.fail)
    assert sampled_rewards(same) == sampled_rewards(replay) >= sampled_rewards(other)
    assert other.size > replay.size - worlds
    assert same.steps == other.steps == replay.steps


def test_shards_are_sampled_in_proportion_to_their_size():
    replay = ReplayBuffer(FLAT, 1000, actors=2, worlds=1)
    for shard, count in zip(replay.shards, (100, 300), strict=True):
        for row in range(count + 1):
            shard.append({"observation": np.zeros((1, 1))}, reward=count, linked=row > 0)
    assert (replay.sample(20_000, np.random.default_rng(0)).reward == 300).mean() == pytest.approx(0.75, abs=0.01)


def test_a_reader_never_sees_half_of_a_version():
    buffer = VersionedBuffer()
    versions = set()

    def publish():
        for version in range(1, 400):
            buffer.publish(bytes([version % 256]) * (1_000_000 + version))

    writer = threading.Thread(target=publish)
    writer.start()
    while writer.is_alive() or not versions:
        version, data = buffer.read()
        assert data == bytes([version % 256]) * (1_000_000 + version if version else 0)
        versions.add(version)
    assert buffer.read()[0] == 399


def counting_run(actors):
    return SharedState(counting.LAYOUT, replay_size=1000, num_actors=actors, envs_per_actor=4)


def all_transitions(shard):
    _, rows = shard.read(shard.oldest, shard.head)
    linked = rows["linked"][1:]
    before, after = (
        {"observation": part[linked]} for part in (rows["obs.observation"][:-1], rows["obs.observation"][1:])
    )
    return Transitions(before, *(rows[name][1:][linked] for name in ("action", "reward", "terminated")), after, None)


def test_a_step_that_the_simulator_did_not_finish_is_dropped():
    shared = counting_run(actors=1)
    for incarnation in range(1, 12):
        actor = counting.actor_on(counting.CountingEnv(incarnation, 4, fails_after=incarnation), shared, 0)
        for _ in range(incarnation):
            actor.step()
        with pytest.raises(SimulatorError):
            actor.step()
    identities = counting.check(all_transitions(shared.replay.shards[0]))
    assert len(set(identities)) == len(identities) == shared.replay.steps > 150


@pytest.mark.slow
def test_no_bad_transition_reaches_replay_under_random_kills():
    shared = counting_run(actors=2)
    rng = np.random.default_rng(0)
    torn_writes = 0
    launchers = [
        subprocess.Popen(
            [sys.executable, counting.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=shared.descriptors,
        )
        for _ in range(2)
    ]
    pids = [0, 0]

    def start(index, incarnation):
        launchers[index].stdin.write(b"%d\n" % incarnation)
        launchers[index].stdin.flush()
        pids[index] = int(launchers[index].stdout.readline())

    def kill(index):
        os.kill(pids[index], signal.SIGKILL)
        pids[index] = 0
        assert int(launchers[index].stdout.readline()) == signal.SIGKILL

    try:
        for index, launcher in enumerate(launchers):
            pickle.dump((shared, index), launcher.stdin)
            start(index, incarnation=index)
        support.wait_for(lambda: all(shard.size for shard in shared.replay.shards))
        for incarnation in range(2, 152):
            index = rng.integers(2)
            shard = shared.replay.shards[index]
            until = shard.head + rng.integers(1, 60)
            while shard.head < until:
                counting.check(shared.replay.sample(16, rng))  # while both actors write
            kill(index)
            identities = counting.check(all_transitions(shard))
            assert len(set(identities)) == len(identities) == shard.size
            unfinished, last = (shard.data["obs.observation"][row % shard.rows] for row in (shard.head, shard.head - 1))
            torn_writes += bool(
                unfinished[0, counting.LIFE] == last[0, counting.LIFE]
                and unfinished[0, counting.EPISODE] >= last[0, counting.EPISODE]
            )
            start(index, incarnation)
    finally:
        for index, launcher in enumerate(launchers):
            if pids[index]:
                kill(index)
            launcher.communicate()
    assert torn_writes, "no kill fell in the middle of a write"
    assert min(shard.head for shard in shared.replay.shards) > 5 * shard.rows
