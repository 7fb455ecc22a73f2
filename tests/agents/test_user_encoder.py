"""A user's encoder: what it is given, its modes and buffers, and what is refused."""

import pickle
import textwrap

import numpy as np
import pytest
import torch
from small_agents import FLAT, agent, learn, random_transitions, space_spec_of

from carla_rl import CarlaRLError
from carla_rl.agents.networks.inputs import CPU, to_inputs
from carla_rl.agents.policy.policy import decode_policy, encode_policy
from carla_rl.agents.spaces import Field
from carla_rl.user_code import UserCodeError, reference_to

IMAGE = Field("observation", (40, 40, 3), (8, 8, 8), channels_last=True)
MIXED = space_spec_of(Field("bev", (2, 40, 40), (1, 2)), Field("objects", (5, 3)), Field("state", (2,)))

ENCODERS = """
import torch
from torch import nn

class Spy(nn.Module):
    features_dim = 1

    def __init__(self, space):
        super().__init__()
        self.space = space

    def forward(self, observation):
        self.seen = observation
        return observation["state"][:, :1]

class Noisy(nn.Module):
    def __init__(self, space, width=4):
        super().__init__()
        self.frozen = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1)).requires_grad_(False).eval()
        self.layers = nn.Sequential(nn.LazyLinear(width), nn.BatchNorm1d(width), nn.Dropout(0.5))
        self.features_dim = width

    def forward(self, observation):
        return self.layers(self.frozen(observation))
"""


def encoder_in(tmp_path, name, text=ENCODERS, **kwargs):
    (tmp_path / "mine.py").write_text(textwrap.dedent(text))
    return {"width": 32, "encoder": reference_to(f"{tmp_path}/mine.py:{name}"), "encoder_kwargs": kwargs}


def train(algorithm, updates):
    for _ in range(updates):
        rng = np.random.default_rng(algorithm.updates)
        learn(algorithm, random_transitions(algorithm.policy_spec.inputs, rng, 16))


def stored(algorithm):
    return decode_policy(encode_policy(algorithm.policy, algorithm.policy_spec, {}), "it", trust_code=True)


def test_it_gets_the_stacked_space_and_floats_from_0_to_1(tmp_path):
    network = encoder_in(tmp_path, "Spy") | {"masked_channels": [0]}
    algorithm = agent(space_spec=MIXED, network=network, observation={"history": 2})
    spy = algorithm.policy.encoder.custom.module
    assert {name: (box.shape, box.dtype) for name, box in spy.space.items()} == {
        "bev": ((4, 40, 40), np.uint8),
        "objects": ((10, 3), np.float32),
        "state": ((4,), np.float32),
    }
    objects = np.arange(30, dtype="f4").reshape(2, 5, 3)
    frames = {"bev": np.full((2, 2, 40, 40), 255, "u1"), "objects": objects, "state": np.array([[1, 2], [3, 4]], "f4")}
    packed = {name: values.reshape(1, -1) for name, values in MIXED.pack(frames).items()}
    algorithm.policy.encoder(to_inputs(algorithm.policy_spec.inputs, packed, CPU))
    assert spy.seen["bev"].view(4, -1).mean(1).tolist() == [0, 1, 0, 1]
    assert spy.seen["objects"].tolist() == [objects.reshape(10, 3).tolist()]
    assert spy.seen["state"].tolist() == [[1, 2, 3, 4]]
    train(algorithm, 2)  # it has no parameters


@pytest.mark.parametrize(
    ("name", "space_spec", "kwargs", "features_dim"),
    [
        ("FlattenExtractor", FLAT, {}, 1),
        ("NatureCNN", space_spec_of(IMAGE), {"features_dim": 8}, 8),
        ("CombinedExtractor", MIXED, {"cnn_output_dim": 8}, 8 + 15 + 2),
    ],
)
def test_sb3_extractors_work_unchanged(name, space_spec, kwargs, features_dim):
    reference = reference_to(f"stable_baselines3.common.torch_layers:{name}")
    assert reference.code is None  # an installed package is not copied
    algorithm = agent(space_spec=space_spec, network={"width": 8, "encoder": reference, "encoder_kwargs": kwargs})
    assert algorithm.policy.encoder.features_dim == features_dim
    before = [parameter.clone() for parameter in algorithm.policy.encoder.parameters()]
    train(algorithm, 1)
    assert not any(map(torch.equal, before, algorithm.policy.encoder.parameters()))


@pytest.mark.parametrize("algo", ["dsac", "ppo"])
def test_batch_norm_and_dropout_act_only_in_updates(algo, tmp_path):
    algorithm = agent(algo, network=encoder_in(tmp_path, "Noisy", width=6), critic_warmup_updates=2)
    module = algorithm.policy.encoder.custom.module
    train(algorithm, 5)
    assert module.layers[1].num_batches_tracked == 3
    assert module.frozen[1].num_batches_tracked == 0
    assert not any(each.training for each in algorithm.modules())
    if algo == "dsac":
        target = algorithm.target_policy.encoder.custom.module
        assert torch.equal(target.layers[1].running_mean, module.layers[1].running_mean)

    observations = np.array([[0.3], [-2.0]], "f4")
    actions = stored(algorithm)(observations)
    assert stored(algorithm)(observations[0]) == pytest.approx(actions[0], abs=1e-6)
    assert np.array_equal(pickle.loads(pickle.dumps(stored(algorithm)))(observations), actions)


def test_dropout_resumes_exactly_and_leaves_the_global_generator_alone(tmp_path):
    straight, resumed = (agent(network=encoder_in(tmp_path, "Noisy")) for _ in range(2))
    train(straight, 2)
    resumed.restore(straight.snapshot())
    train(straight, 3)
    state = torch.manual_seed(5).get_state()
    train(resumed, 3)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(resumed.snapshot(), straight.snapshot(), rtol=0, atol=0)


def test_each_agent_keeps_its_own_actor(tmp_path):
    network = encoder_in(tmp_path, "Spy") | {"separate": True}
    algorithm = agent("maddpg", space_spec_of(Field("state", (3,))), network=network)
    packed = {"state": np.array([[7, 1, 0], [8, 0, 1]], "f4")}
    features = algorithm.policy.encoder(to_inputs(algorithm.policy_spec.inputs, packed, CPU))
    assert features.tolist() == packed["state"].tolist()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pass", r"has no features_dim\. In __init__, set self\.features_dim"),
        ("self.features_dim = 2.0", r"has features_dim = 2\.0"),
        ("self.features_dim = 5", r"features_dim = 5, but returned the shape \(3, 1\)"),
    ],
)
def test_a_wrong_features_dim_is_refused(body, message, tmp_path):
    text = f"""
        import torch
        class Bad(torch.nn.Flatten):
            def __init__(self, space):
                super().__init__()
                {body}
    """
    with pytest.raises(CarlaRLError, match=message):
        agent(network=encoder_in(tmp_path, "Bad", text))


def test_other_mistakes_are_named(tmp_path):
    with pytest.raises(CarlaRLError, match=r"no subclass of torch\.nn\.Module"):
        agent(network=encoder_in(tmp_path, "Bad", "class Bad: ..."))
    with pytest.raises(CarlaRLError, match="Did you mean 'Noisy'"):
        agent(network=encoder_in(tmp_path, "Nosy"))
    with pytest.raises(UserCodeError, match="unexpected keyword argument 'depth'"):
        agent(network=encoder_in(tmp_path, "Noisy", depth=2))
