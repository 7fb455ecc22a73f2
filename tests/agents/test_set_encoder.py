"""A padded set: its packing, and an encoder that ignores order and padding."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from small_agents import DEVICES, agent, learn

from carla_rl.agents.networks.inputs import CPU, to_inputs
from carla_rl.agents.policy.policy import Policy, decode_policy, encode_policy
from carla_rl.agents.replay.buffer import Transitions
from carla_rl.agents.spaces import SpaceSpec
from carla_rl.user_code import reference_to

ROWS = 6
SHAPES = {"first": (2,), "mask": (ROWS,), "objects": (ROWS, 3), "state": (2,)}
SPACE = spaces.Dict({name: spaces.Box(-10, 10, shape) for name, shape in SHAPES.items()})
SPEC = SpaceSpec.of(SPACE, spaces.Box(-1, 1, (1,)), {}, {"objects": "set", "mask": "mask"})


def observations(rng, count=32):
    """The first has an empty set."""
    batch = {name: rng.uniform(-1, 1, (count, *shape)).astype("f4") for name, shape in SHAPES.items()}
    batch["mask"] = (batch["mask"] > 0).astype("f4")
    batch["mask"][0] = 0
    batch["objects"] *= batch["mask"][..., None]
    return batch


def scrambled(batch, rng):
    """The same sets in another order, with rubbish as padding."""
    order = rng.random(batch["mask"].shape).argsort(1)
    mask = np.take_along_axis(batch["mask"], order, 1)
    rows = np.take_along_axis(batch["objects"], order[..., None], 1)
    rubbish = rng.choice([np.nan, np.inf, -1e30, 3], rows.shape)
    return batch | {"mask": mask, "objects": np.where(mask[..., None] > 0, rows, rubbish).astype("f4")}


def transitions(batch, action, reward, history=1):
    packed = {name: np.tile(values, history) for name, values in SPEC.pack(batch).items()}
    ones = np.ones(len(action), int)
    return Transitions(packed, action, reward, ones > 0, packed, ones)


def policy_of(algorithm):
    return Policy(algorithm.policy.eval(), algorithm.policy_spec, {"algo": "dsac", "steps": 0})


def test_a_set_is_packed_in_two_bytes_a_number_and_its_roles_are_stored():
    rows = 10 * observations(np.random.default_rng(0))["objects"]
    field = SPEC.fields[2]
    assert field.pack(rows).nbytes == 2 * rows.size
    np.testing.assert_allclose(field.unpack_vector(field.pack(rows)).reshape(rows.shape), rows, 0, 2**-12)
    stored = json.loads(json.dumps(SPEC.as_dict()))
    assert SpaceSpec.from_dict(stored) == SPEC
    assert "role" not in stored["fields"][0]


@pytest.mark.parametrize("algo", ["dsac", "td3", "ppo"])
@pytest.mark.parametrize("preprocessing", [{}, {"history": 3, "normalise": True}])
def test_order_and_padding_change_neither_what_is_learnt_nor_any_action(algo, preprocessing):
    history = preprocessing.get("history", 1)
    actions = []
    for change in (lambda batch, _: batch, scrambled):
        rng = np.random.default_rng(0)
        scrambling = np.random.default_rng(1)
        algorithm = agent(algo, SPEC, observation=preprocessing)
        for _ in range(3):
            batch = change(observations(rng), scrambling)
            learn(algorithm, transitions(batch, rng.uniform(-1, 1, (32, 1)), rng.normal(size=32), history))
        policy = policy_of(algorithm)
        actions.append([policy(change(observations(rng), scrambling)) for _ in range(3)])
    np.testing.assert_allclose(*actions, atol=1e-4)


def test_every_row_that_is_present_counts():
    policy = policy_of(agent("dsac", SPEC))
    batch = observations(np.random.default_rng(0), 1)
    batch["mask"][:] = 1
    for row in range(ROWS):
        moved = batch | {"objects": batch["objects"] + 2 * (np.arange(ROWS) == row)[:, None].astype("f4")}
        assert abs(policy(moved) - policy(batch)) > 1e-4


@pytest.mark.parametrize("device", DEVICES)
def test_skipping_the_padding_gives_the_same_features_and_gradients(device):
    encoder = agent("dsac", SPEC).policy.encoder.set_encoder
    batch = observations(np.random.default_rng(0))
    results = []
    for pool, place in ((encoder._pool_present, "cpu"), (encoder._pool_all, device)):
        encoder.to(place)
        pooled = pool(torch.tensor(batch["objects"], device=place), torch.tensor(batch["mask"] > 0, device=place))
        gradients = torch.autograd.grad(pooled.square().sum(), list(encoder.rows.parameters()))
        results.append([tensor.cpu() for tensor in (pooled, *gradients)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_batch_of_empty_sets_still_gives_every_weight_a_gradient():
    """Several learners average their gradients, so all must have the same ones."""
    encoder = agent("dsac", SPEC).policy.encoder
    batch = {name: values[:1] for name, values in observations(np.random.default_rng(0)).items()}
    encoder(to_inputs(SPEC, SPEC.pack(batch), CPU)).sum().backward()
    assert all(parameter.grad is not None for parameter in encoder.parameters())


def test_it_learns_to_point_at_the_marked_row():
    rng = np.random.default_rng(0)

    def problems(count):
        batch = observations(rng, count)
        marked = rng.integers(ROWS, size=count)
        batch["objects"][:, :, 0] = np.arange(ROWS) == marked[:, None]
        batch["mask"][np.arange(count), marked] = 1
        return batch, batch["objects"][np.arange(count), marked, 1:2]

    algorithm = agent("ddpg", SPEC, learning_rate=3e-3, policy_delay=1, network={"width": 32, "features": 16})
    for update in range(300):
        batch, wanted = problems(64)
        action = rng.uniform(-1, 1, (64, 1))
        learn(algorithm, transitions(batch, action, -np.square(action - wanted)[:, 0]), update / 300)
    batch, wanted = problems(200)
    stored = encode_policy(algorithm.policy, algorithm.policy_spec, {})
    assert np.abs(decode_policy(stored, "")(batch) - wanted).mean() < 0.2  # a constant is off by 0.5


def test_a_users_encoder_gets_the_set_as_it_is_and_the_rest_normalised(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(
        "import torch\n"
        "class Mine(torch.nn.Module):\n"
        "    features_dim = 2\n"
        "    def __init__(self, observation_space):\n"
        "        super().__init__()\n"
        "    def forward(self, observation):\n"
        "        self.seen = observation\n"
        "        return observation['state']\n"
    )
    network = {"encoder": reference_to(f"{path}:Mine")}
    algorithm = agent("dsac", SPEC, network=network, observation={"normalise": True})
    batch = observations(np.random.default_rng(0))
    learn(algorithm, transitions(batch, np.zeros((32, 1)), np.zeros(32)))
    seen = algorithm.policy.encoder.custom.module.seen
    np.testing.assert_array_equal(seen["mask"], batch["mask"])
    np.testing.assert_allclose(seen["objects"], batch["objects"], 0, 2**-12)
    for name in ("first", "state"):
        np.testing.assert_allclose(seen[name], (batch[name] - batch[name].mean(0)) / batch[name].std(0), atol=1e-4)


@pytest.mark.slow
def test_the_onnx_model_ignores_order_and_padding_too():
    onnxruntime = pytest.importorskip("onnxruntime")
    from carla_rl.agents.policy.onnx_export import to_onnx

    rng = np.random.default_rng(0)
    policy = policy_of(agent("dsac", SPEC, observation={"history": 2, "normalise": True}))
    session = onnxruntime.InferenceSession(to_onnx(policy))
    older = observations(rng)
    newer = observations(rng)
    policy(older)
    frames = scrambled(newer, rng), scrambled(older, rng)
    stacked = {name: np.stack([frame[name] for frame in frames], 1) for name in SHAPES}
    np.testing.assert_allclose(session.run(None, stacked)[0], policy(newer), atol=1e-5)
