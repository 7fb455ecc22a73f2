"""Runs that learn from data sets and from teachers."""

import json
import re
import shutil
import signal

import gymnasium as gym
import numpy as np
import pytest
from in_process import InProcessRun, output_of, scores
from safetensors.numpy import load_file
from support import settings

import carla_rl
from carla_rl import CarlaRLError, export, train
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.collect import __main__ as collect
from carla_rl.env.config.files import load_task
from carla_rl.env.obs import OBSERVATIONS
from carla_rl.runs.datasets.reader import Dataset
from carla_rl.runs.env_spec import TaskEnvSpec
from carla_rl.runs.metrics import read_rows
from carla_rl.settings import merge, tomllib
from carla_rl.sweep.variants import VariantMaker
from carla_rl.training.config.schema import Config
from carla_rl.training.data import datasets
from carla_rl.training.data.last_action import last_action_inputs
from carla_rl.training.runtime import resources

STRAIGHT = ["--task", "Straight", "--obs", "vector"]
QUIET = settings(eval__episodes=2, eval__videos=0, eval__final_videos=0)
SMALL = ["--device", "cpu", "--sim", "builtin", *QUIET, *settings(agent__batch_size=32, agent__network__width=32)]
MINE = """
from torch import nn

from carla_rl.algorithms import BC


class Doubled(BC):
    def imitation_loss(self, features, action):
        self.log("rows", len(action))
        return 2 * super().imitation_loss(features, action)


class Encoder(nn.Linear):
    def __init__(self, observation_space):
        super().__init__(observation_space.shape[0], 16)
        self.features_dim = 16


class Counter:
    def reset(self):
        self.steps = 0

    def __call__(self, observation):
        self.steps += 1
        return [self.steps / 100, 0.0]


def swing(observation):
    return [observation[0]]
"""


def collected(out, *arguments):
    output_of(collect, *arguments, "--jobs", 1, "--out", out)
    return out


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    out = tmp_path_factory.mktemp("data") / "noisy"
    return collected(out, "expert", *STRAIGHT, "--steps", 2000, "--noise", 0.2)


@pytest.fixture(scope="module")
def cloned(data, tmp_path_factory):
    """A run, and what it printed. Its task is the data set's."""
    out = tmp_path_factory.mktemp("runs") / "bc"
    flags = ["--algo", "bc", "--dataset", data, "--serial", "--steps", 600, *settings(eval__every=300)]
    return out, output_of(train, *SMALL, *flags, *settings(agent__learning_rate=0.01), "--out", out)


@pytest.fixture
def mine(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def printed(*arguments):
    return tomllib.loads(output_of(train, "--device", "cpu", *arguments, "--print-config"))


def run_of(task="Straight", task_changes=None, **values):
    small = {
        "device": "cpu",
        "sim": "builtin",
        "task": load_task(task, {"obs": "vector", **(task_changes or {})}).as_dict(),
    }
    return InProcessRun(merge(small, values))


def taught(teacher, task="Straight", task_changes=None, **values):
    small = {"algo": "dagger", "teacher": teacher, "actors": 1, "steps": 1000, "collect": {"num_envs": 2, "warmup": 20}}
    run = run_of(task, task_changes, **merge(small, values))
    run.make_learner()
    return run, run.open_actor()


def last_row(run, column="action"):
    shard = run.shared.replay.shards[0]
    return shard.data[column][(shard.head - 1) % shard.rows]


def weights(run):
    return {name: value.tobytes() for name, value in load_file(run / "policies/last.safetensors").items()}


def test_cloning_learns_to_drive_and_counts_updates(cloned, data):
    run, output = cloned
    assert scores(run, "--episodes", 20)["success_rate"] >= 0.9
    assert "Training bc on Straight-v1 from vector for 600 updates" in output
    assert "Evaluation at update 300:" in output
    assert "Finished 600 updates in" in output
    evaluations = read_rows(run / "evals.jsonl")
    assert [row["step"] for row in evaluations] == [300, 600]
    assert "q_bias" not in evaluations[0]
    assert "steps_per_second" not in read_rows(run / "metrics.jsonl")[-1]
    record = json.loads((run / "run.json").read_text())
    assert (record["steps"], record["simulator"]) == (600, "builtin")
    assert record["datasets"] == [{"path": str(data), "steps": 2000, "digest": Dataset(data).digest}]


def test_an_offline_run_that_is_interrupted_and_resumed_ends_as_one_that_is_not(data, tmp_path, capsys):
    def interrupt(evaluation):
        raise KeyError

    changes = {"agent.priority.enabled": True, "agent.batch_size": 16, "agent.network.width": 16}
    changes["eval"] = {"every": 50, "episodes": 1, "videos": 0, "final_videos": 0, "bias_episodes": 1}
    flags = {"algo": "iql", "dataset": data, "steps": 100, "serial": True, "device": "cpu", "settings": changes}
    whole = carla_rl.Trainer(**flags, out=tmp_path / "whole").train()
    assert "q_bias" in whole.evaluations[0]
    with pytest.raises(KeyError):
        carla_rl.Trainer(**flags, out=tmp_path / "cut").train(interrupt)
    moved = shutil.copytree(data, tmp_path / "moved")
    carla_rl.Trainer(resume=tmp_path / "cut", dataset=[moved]).train()
    assert weights(tmp_path / "cut") == weights(whole.path)
    output = capsys.readouterr().out
    assert "Resuming at update 50, with 2,000 transitions" in output
    assert "WARNING" not in output

    assert "data sets are not those" in output_of(
        train, "--resume", whole.path, "--steps", 110, "--dataset", f"{data},{moved}"
    )


def test_cloning_takes_the_drivers_own_actions_and_rl_those_that_were_taken(data, tmp_path):
    second = shutil.copytree(data, tmp_path / "second")
    rows = next(Dataset(data).chunks())
    assert not np.array_equal(rows["label"], rows["action"])
    for algo, column in (("bc", "label"), ("iql", "action"), ("td3", "action")):
        shared = run_of(algo=algo, dataset=[data, second]).shared
        assert (shared.steps, shared.replay.size) == (0, 4000)
        assert np.array_equal(shared.replay.dataset.data["action"][: len(rows[column])], rows[column])


def test_a_data_set_seeds_a_replay_buffer_that_is_smaller_than_itself(data):
    run = run_of(algo="sac", dataset=[data], actors=1, collect={"replay_size": 1000, "num_envs": 50})
    actor = run.open_actor()
    for _ in range(30):
        actor.step()
    replay = run.shared.replay
    assert replay.steps > 1000 > replay.shards[0].size
    assert replay.size == 2000 + replay.shards[0].size


def test_a_data_set_that_is_too_large_for_the_memory_goes_on_the_disk_or_is_refused(data, monkeypatch):
    run = run_of(algo="bc", dataset=[data])
    monkeypatch.setattr(resources, "memory", lambda: 100_000)
    messages = []
    on_disk = run.resolved.make_shared_state(messages.append).replay.dataset
    assert "too much for the memory" in messages[0]
    assert np.array_equal(on_disk.block.bytes, run.shared.replay.dataset.block.bytes)
    monkeypatch.setattr(datasets.shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 1000))
    with pytest.raises(CarlaRLError, match="fits neither in"):
        run.resolved.make_shared_state()


def test_a_damaged_data_set_leaves_no_run_folder(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "copy")
    chunk = next((copy / "chunks").iterdir())
    chunk.write_bytes(chunk.read_bytes()[::-1])
    with pytest.raises(CarlaRLError, match="is damaged"):
        output_of(train, *SMALL, "--algo", "bc", "--dataset", copy, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--algo bc", "bc learns from a data set. Give --dataset"),
        ("--algo dagger", "dagger needs a teacher"),
        ("--teacher expert", "dsac has no use for --teacher. Give --algo ppo or --algo dagger"),
        ("--algo ppo --dataset DATA", "ppo learns only from its own rollouts"),
        ("--algo bc --dataset DATA --actors 2", "--actors has no effect on bc"),
        ("--algo iql --dataset DATA --set collect.num_envs=2", "collect.num_envs has no effect on iql"),
        ("--algo bc --dataset DATA --set agent.gamma=0.5", "agent.gamma has no effect on bc"),
        ("--algo iql --dataset DATA --set agent.policy_delay=3", "agent.policy_delay has no effect on iql"),
        ("--algo bc --dataset DATA --dataset DATA", "names a data set twice"),
        ("--algo bc --dataset nowhere", "there is no data set"),
        ("--algo bc --dataset DATA --obs bev", "it has task.obs=vector, and the run has task.obs=bev"),
        (
            "--algo bc --dataset DATA --actions discrete",
            "task.actions=continuous, and the run has task.actions=discrete",
        ),
        ("--dataset DATA --set task.reward.lane=3", "it has task.reward.lane=0.5, and the run has task.reward.lane=3"),
        ("--algo iql --dataset DATA --actions discrete", "iql needs continuous actions"),
        ("--algo dagger --teacher nobody", "--teacher nobody: cannot read the policy"),
        ("--algo dagger --teacher Park", "--teacher Park: "),
        ("--algo dagger --teacher Curve --set task.raw_steer=true", "has task.raw_steer=false"),
    ],
)
def test_what_does_not_go_together_is_refused(arguments, message, data):
    with pytest.raises(CarlaRLError, match=re.escape(message)):
        printed(*STRAIGHT, *arguments.replace("DATA", str(data)).split())


def test_cloning_needs_no_rewards_and_warns_of_another_task(data, capsys):
    config = printed(
        "--task", "Curve", "--obs", "vector", "--algo", "bc", "--dataset", data, "--set=task.reward.lane=3"
    )
    assert "was recorded in Straight-v1" in capsys.readouterr().err
    assert not {"gamma", "n_step"} & config["agent"].keys()


def test_dagger_warns_if_it_cannot_keep_every_label(capsys):
    flags = [*STRAIGHT, "--algo", "dagger", "--teacher", "expert", "--steps", 400_000]
    printed(*flags)
    assert not capsys.readouterr().err
    printed(*flags, "--set=collect.replay_size=5000")
    assert "holds 5,000 of the 400,000 steps" in capsys.readouterr().err


def test_a_config_carries_over_between_offline_and_online_algorithms(cloned, data, mine):
    run, _ = cloned
    online = printed("--config", run / "config.toml", "--algo", "sac")
    assert (online["steps"], online["dataset"]) == (120_000, [str(data)])
    (mine / "dagger.toml").write_text(
        output_of(train, *STRAIGHT, "--algo", "dagger", "--teacher", "expert", "--print-config")
    )
    offline = printed("--config", "dagger.toml", "--algo", "iql", "--dataset", data)
    assert (offline["teacher"], "actors" in offline) == ("", False)
    assert printed("--init-from", run)["algo"] == "dsac"
    assert printed("--init-from", run, "--dataset", data)["algo"] == "bc"


def test_paths_count_from_their_config_file_and_a_teachers_code_needs_trust(data, mine):
    (mine / "sub").mkdir()
    shutil.copytree(data, mine / "sub" / "a,b")
    (mine / "sub" / "run.toml").write_text('algo = "dagger"\ndataset = "a,b"\nteacher = "../mine.py:Counter"')
    with pytest.raises(CarlaRLError, match="would run the code"):
        printed("--config", "sub/run.toml")
    config = printed("--config", "sub/run.toml", "--trust-code")
    assert (config["dataset"], config["teacher"]) == ([str(mine / "sub" / "a,b")], f"{mine}/mine.py:Counter")
    assert printed("--config", "sub/run.toml", "--teacher", "Expert")["teacher"] == "expert"


def test_a_sweep_gives_a_teacher_and_data_sets_only_to_the_algorithms_that_take_them(data):
    flags = train._parser().parse_args([*STRAIGHT, "--dataset", str(data), "--teacher", "expert", "--actors", "1"])
    variants = VariantMaker(vars(flags)).make_all([{"algo": algo} for algo in ("bc", "dagger", "ppo")], print)
    given = [(bool(each.config.dataset), each.config.teacher, each.config.actors) for each in variants]
    assert given == [(True, "", None), (True, "expert", 1), (False, "expert", 1)]


@pytest.mark.parametrize("obs", [*OBSERVATIONS, ["bev", "objects"]], ids=str)
def test_the_hidden_inputs_are_the_last_actions_in_every_observation(obs):
    task = load_task("Park" if obs == "goal" else "Straight", {"obs": obs})
    env_spec = TaskEnvSpec(task)
    agent = Config.parse({"agent": {"observation": {"history": 2}}}, partial=True).agent
    policy_spec = PolicySpec.of("bc", env_spec.space_spec(), agent)
    fields = policy_spec.space_spec.vector_fields
    owner = np.concatenate([np.tile([(field.name, i) for i in range(field.packed_size)], (2, 1)) for field in fields])
    name = "observation" if obs in ("vector", "goal") else "state"
    assert owner[list(last_action_inputs(env_spec, policy_spec))].tolist() == [[name, column] for column in "56234"] * 2
    if obs in ("vector", "objects"):
        env = gym.make("CarlaRL/Straight-v1", obs=obs)
        env.reset(seed=0)
        observation = env.step([0.5, -0.25])[0]
        assert (observation if obs == "vector" else observation[name])[5:7].tolist() == [0.5, -0.25]


@pytest.mark.parametrize(("beta", "actions"), [(0, "continuous"), (1, "continuous"), (0, "discrete")])
def test_dagger_stores_the_teachers_action_whoever_drives(beta, actions):
    changes = {"agent": {"beta": {"initial": beta}}, "collect": {"steps_per_update": 1}}
    run, actor = taught("expert", task_changes={"actions": actions}, **changes)
    env = actor._env
    followed = []
    for _ in range(15):
        expected = carla_rl.Expert(env)()
        actor.step()
        assert np.array_equal(last_row(run).ravel(), expected.ravel())
        followed.append(np.allclose(env.core.state.action, env.kind.action_set.decode(expected, (2,))))
    assert followed == [True] * 10 + [beta == 1] * 5


def test_a_teacher_has_its_own_observation_and_its_actions_are_put_on_the_students_grid():
    run, actor = taught("Straight", task_changes={"actions": "discrete"})
    assert [field.name for field in run.resolved.space_spec.fields] == ["observation"]
    teacher = carla_rl.load_policy("Straight")
    core = actor._env.core
    task = load_task("Straight")
    observe = task.observation_builder(task).observer(core.town)
    labels = set()
    for _ in range(15):
        expected = core.kind.action_set.encode(teacher(observe(core.state)))
        actor.step()
        assert last_row(run)[:, 0].tolist() == expected.tolist()
        labels.update(expected.tolist())
    assert len(labels) > 2


def test_a_teacher_in_python_has_a_memory_for_each_world_and_forgets_it_with_the_episode(mine):
    run, actor = taught("mine.py:Counter", task_changes={"max_steps": 3})
    pedals = []
    for _ in range(7):
        actor.step()
        pedals += last_row(run)[last_row(run, "linked"), 0].tolist()
    assert pedals == pytest.approx([0.01, 0.01, 0.02, 0.02, 0.03, 0.03] * 2)


def test_dagger_learns_another_environment_in_its_own_action_range(mine):
    with pytest.raises(CarlaRLError, match="drives only our tasks"):
        printed("--env", "Pendulum-v1", "--algo", "dagger", "--teacher", "expert")
    values = {"env": {"id": "Pendulum-v1"}, "algo": "dagger", "teacher": "mine.py:swing", "device": "cpu", "actors": 1}
    run = InProcessRun(values | {"collect": {"num_envs": 2}})
    actor = run.open_actor()
    cosine = last_row(run, "obs.observation")[:, 0].copy()
    actor.step()
    assert last_row(run)[:, 0] == pytest.approx(cosine / 2)


@pytest.mark.slow
def test_dagger_learns_to_drive_and_resumes_exactly(tmp_path):
    def interrupt(evaluation):
        raise KeyError

    changes = {"agent": {"batch_size": 32, "learning_rate": 0.01, "network.width": 32}}
    changes["eval"] = {"every": 1600, "episodes": 10, "videos": 0, "final_videos": 0}
    changes["collect"] = {"steps_per_update": 4, "warmup": 320}
    flags = {"task": "Straight", "obs": "vector", "algo": "dagger", "teacher": "expert", "settings": changes}
    flags |= {"steps": 3000, "serial": True, "device": "cpu", "sim": "builtin", "verbose": False}
    whole = carla_rl.Trainer(**flags, out=tmp_path / "whole").train()
    assert whole.evaluations[-1]["success_rate"] >= 0.9
    with pytest.raises(KeyError):
        carla_rl.Trainer(**flags, out=tmp_path / "cut").train(interrupt)
    carla_rl.Trainer(resume=tmp_path / "cut", verbose=False).train()
    assert weights(tmp_path / "cut") == weights(whole.path)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["dsac", "sac", "td3", "ppo"])
def test_rl_goes_on_from_a_cloned_policy_without_losing_it(algo, cloned, tmp_path):
    """Every evaluation counts, of the frozen policy and of the first few hundred updates that move it."""
    start, _ = cloned
    changes = {"eval": {"every": 2048, "episodes": 20, "videos": 0, "final_videos": 0, "bias_episodes": 0}}
    if algo != "ppo":
        changes["collect"] = {"steps_per_update": 12, "warmup": 2000}
    flags = {"steps": 12_500, "serial": True, "device": "cpu", "sim": "builtin", "verbose": False}
    run = carla_rl.Trainer(init_from=start, algo=algo, settings=changes, out=tmp_path / "run", **flags).train()
    assert min(row["success_rate"] for row in run.evaluations) >= 0.8
    first_layer = "actor.layers.0.weight"
    assert weights(run.path)[first_layer] != weights(start)[first_layer]


@pytest.mark.slow
def test_a_subclass_and_an_encoder_clone_on_two_learners_and_resume_and_export(data, mine, trainer):
    flags = ["--algo", mine / "mine.py:Doubled", f"--set=agent.network.encoder={mine}/mine.py:Encoder"]
    run = trainer(*SMALL, *flags, "--dataset", data, "--learners", 2, "--steps", "1e7", "--set=eval.final_videos=1")
    run.makes_progress()
    assert {each["role"] for each in run.record["processes"]} == {"learner", "evaluator"}
    run.process.send_signal(signal.SIGTERM)
    run.ends_with(143)
    assert "Stopped at update" in run.output
    steps = run.record["steps"] + 100
    output_of(train, "--resume", run.out, "--trust-code", "--learners", 1, "--serial", "--steps", steps)
    assert (run.record["steps"], run.record["status"]) == (steps, "finished")
    assert {row["rows"] for row in read_rows(run.out / "metrics.jsonl") if "rows" in row} >= {16, 32}
    assert list(run.out.glob("videos/best-*.mp4"))
    pytest.importorskip("onnxruntime")
    output_of(export, run.out, "--trust-code", "--onnx", mine / "policy.onnx")
    teacher, actor = taught(str(mine / "policy.onnx"), task_changes={"obs": "bev"})
    actor.step()
    assert np.abs(last_row(teacher)).min() > 0


@pytest.mark.slow
def test_two_actors_on_servers_are_taught_by_a_policy_with_other_observations(lite, tmp_path):
    servers = ",".join(lite().address for _ in range(2))
    flags = [*STRAIGHT, "--algo", "dagger", "--teacher", "Straight", "--servers", servers, "--device", "cpu"]
    output_of(train, *flags, *QUIET, "--set=eval.episodes=1", "--steps", 400, "--out", tmp_path / "run")
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    assert (record["status"], record["simulator"]) == ("finished", "lite")
    assert record["parts"].keys() == {"actor 0", "actor 1", "learner"}
    assert record["updates"] > 0


@pytest.mark.slow
def test_drives_expert_labels_the_states_that_the_student_reaches():
    run, actor = taught("expert", "Drive", agent={"beta": {"initial": 0}})
    for _ in range(40):
        expected = carla_rl.Expert(actor._env)()
        actor.step()
        assert np.array_equal(last_row(run), expected)
    assert not np.allclose(actor._env.core.state.action, expected, atol=0.05)


@pytest.mark.slow
def test_maddpg_draws_whole_worlds_from_a_data_set(tmp_path):
    data = collected(tmp_path / "data", "expert", "--task", "Crossing", "--obs", "vector", "--steps", 600)
    run = run_of("Crossing", algo="maddpg", dataset=[data], actors=1)
    batch = run.make_learner()._loader.next(0.0)
    agents = run.resolved.space_spec.agents
    own = batch.observation.numbers[:, -agents:]
    others = batch.others.observation.numbers[:, -agents:].reshape(len(own), agents - 1, agents)
    assert (own + others.sum(1)).max() == 1
    assert others.sum() > len(own) / 2
