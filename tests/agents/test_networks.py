import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small_agents import DEVICES, FLAT, agent, batch_for, learn, needs_gpu, random_transitions, space_spec_of

from carla_rl.agents.algorithms import ALGORITHMS
from carla_rl.agents.config import ExplorationConfig
from carla_rl.agents.networks import sparse_conv
from carla_rl.agents.networks.inputs import CPU, Inputs, to_inputs, unpack_on_cpu, unpack_on_device
from carla_rl.agents.policy.exploration import Explorer
from carla_rl.agents.policy.policy import decode_policy, encode_policy
from carla_rl.agents.spaces import Field
from carla_rl.runs.env_spec import TaskEnvSpec

IMAGE_SPEC = space_spec_of(Field("image", (2, 16, 16), (1, 4)), Field("state", (3,)))


def image_transitions(count=16):
    return random_transitions(IMAGE_SPEC, np.random.default_rng(0), count)


@given(st.lists(st.sampled_from([1, 2, 4, 8]), min_size=1, max_size=5), st.integers(0, 1000))
def test_packing_loses_nothing_on_either_path(bits, seed):
    rng = np.random.default_rng(seed)
    field = Field("image", (len(bits), 8, 16), tuple(bits))
    max_level = 2 ** np.array(bits)[:, None, None] - 1
    images = (rng.integers(0, max_level + 1, (3, *field.shape)) * (255 // max_level)).astype(np.uint8)
    images[:, rng.random(len(bits)) < 0.3] = 0
    packed = field.pack(images)
    assert packed.shape == (3, 16 * sum(bits))
    assert np.allclose(unpack_on_device(field, torch.from_numpy(packed)), images / 255)
    assert np.allclose(unpack_on_cpu(field, packed), images / 255)


@given(st.lists(st.sampled_from([1, 2, 4]), min_size=1, max_size=5), st.sampled_from([16, 48]), st.integers(0, 1000))
def test_the_convolution_of_packed_frames_is_torchs_and_so_are_its_gradients(bits, filters, seed):
    rng = np.random.default_rng(seed)
    field = Field("image", (len(bits), 16, 32), tuple(bits))
    packed = rng.integers(0, 256, (3, field.packed_size), np.uint8) * (rng.random((3, field.packed_size)) < 0.3)
    torch.manual_seed(seed)
    layer = torch.nn.Conv2d(len(bits), filters, 4, 4)
    upstream = torch.randn(3, filters, 4, 8)
    assert sparse_conv.supports(field, filters)
    ours, theirs = (
        (maps, *torch.autograd.grad(maps, [layer.weight, layer.bias], upstream))
        for maps in (
            sparse_conv.convolve(field, packed, layer.weight, layer.bias),
            layer(unpack_on_cpu(field, packed)).relu(),
        )
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_the_encoder_gives_the_same_on_either_path():
    envs = gym.make_vec("CarlaRL/Town-v0", 16)
    space_spec = TaskEnvSpec(envs.core.task).space_spec()
    packed = space_spec.pack(envs.reset(seed=0)[0])
    encoder = agent(space_spec=space_spec).policy.encoder
    packed_inputs = to_inputs(space_spec, packed, CPU)
    unpacked_inputs = Inputs(
        (unpack_on_device(space_spec.fields[0], torch.from_numpy(packed["bev"])),), packed_inputs.numbers
    )
    assert torch.allclose(encoder(packed_inputs), encoder(unpacked_inputs), atol=1e-5)


def test_normalization_learns_the_statistics_and_is_stored_with_the_policy():
    algorithm = agent(observation={"normalise": True})
    rng = np.random.default_rng(0)
    for _ in range(20):
        transitions = random_transitions(FLAT, rng, 500)
        transitions.observation["observation"][:] = 1000 + 0.1 * transitions.observation["observation"]
        learn(algorithm, transitions)
    raw = torch.tensor([[1000.0], [1000.2], [0.0]])
    assert algorithm.target_policy.encoder(Inputs((), raw))[:, 0].tolist() == pytest.approx([0, 2, -10], abs=0.06)
    stored = decode_policy(encode_policy(algorithm.policy, algorithm.policy_spec, {}), "")
    assert np.allclose(stored(raw.numpy()), algorithm.policy(Inputs((), raw)).detach())


@pytest.mark.parametrize(("kind", "correlation"), [("gaussian", 0.0), ("ou", 0.8)])
def test_exploration_noise_has_its_std_and_correlation_and_decays(kind, correlation):
    algorithm = agent("ddpg")
    explorer = Explorer(
        algorithm.policy_spec, ExplorationConfig(kind=kind, std=0.1, final_fraction=0.2, theta=0.2), 5000, seed=0
    )
    observations = {"observation": np.zeros((5000, 1), "f4")}
    plain = algorithm.policy(Inputs((), torch.zeros(1, 1))).item()
    *_, before, after = (explorer.act(algorithm.policy, observations, progress=0.0)[:, 0] - plain for _ in range(30))
    assert after.std() == pytest.approx(0.1 / np.sqrt(1 - correlation**2), rel=0.05)
    assert np.corrcoef(before, after)[0, 1] == pytest.approx(correlation, abs=0.05)
    explorer.reset(np.ones(5000, bool))
    assert explorer.act(algorithm.policy, observations, progress=0.5).std() == pytest.approx(0.06, rel=0.05)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_snapshot_moves_between_the_cpu_and_the_device_and_training_continues(algo, device):
    original, copy, back = (
        agent(algo, IMAGE_SPEC, each, observation={"normalise": True}) for each in (device, "cpu", device)
    )
    for _ in range(3):
        learn(original, image_transitions())
    copy.restore(original.snapshot())
    back.restore(copy.snapshot())
    metric = "q" if original.USES_REWARDS else "imitation_loss"
    assert len({round(learn(each, image_transitions())[metric].item(), 1) for each in (original, copy, back)}) == 1
    if device == "cpu":
        assert all(value.equal(original.snapshot()[name]) for name, value in back.snapshot().items())


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_an_update_keeps_to_its_device_and_reads_nothing_back(algo, monkeypatch):
    """The meta device has no data, so a stray CPU tensor or `.item()` raises, as it would fail or stall on a GPU."""

    generator = torch.Generator

    monkeypatch.setattr(torch, "Generator", lambda device: generator())
    algorithm = agent(algo, IMAGE_SPEC, "meta", observation={"normalise": True})
    monkeypatch.undo()

    algorithm.generator = None
    scalars = learn(algorithm, image_transitions())
    assert {value.device.type for value in scalars.values()} == {"meta"}
    assert ("actor_loss" if algorithm.USES_REWARDS else "imitation_loss") in scalars


@needs_gpu
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_an_update_never_waits_for_the_gpu(algo):
    algorithm = agent(algo, IMAGE_SPEC, "cuda", observation={"normalise": True})
    learn(algorithm, image_transitions())
    torch.cuda.set_sync_debug_mode("error")
    try:
        scalars = [algorithm.learn(batch_for(algorithm, image_transitions()), 0.5).scalars for _ in range(2)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(value.isfinite() for value in scalars[1].values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "change", [{"precision": "bf16"}, pytest.param({"compile": True}, marks=pytest.mark.slow)], ids=str
)
def test_bf16_and_compiling_give_nearly_the_same_updates(change, device):
    plain = agent("dsac", IMAGE_SPEC, device, precision="fp32")
    other = agent("dsac", IMAGE_SPEC, device, **{"precision": "fp32", **change})
    for _ in range(3):
        expected = learn(plain, image_transitions())
        found = learn(other, image_transitions())
        assert found["q"].dtype == torch.float32
        assert found["q"].item() == pytest.approx(expected["q"].item(), abs=0.02)
    assert other.snapshot().keys() == plain.snapshot().keys()
    assert not other.critics.weights[0].equal(plain.critics.weights[0])
