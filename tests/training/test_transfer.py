"""Vehicle files, `calibrate`, a randomised car, and starting from a policy."""

import gymnasium as gym
import numpy as np
import pytest
import support
from in_process import output_of
from safetensors.numpy import load_file

from carla_rl import CarlaRLError, load_policy, train
from carla_rl.env.config.files import load_task
from carla_rl.sim import vehicle
from carla_rl.sim.config import VehicleConfig

OTHER = {
    "throttle": 0.75,
    "brake": 1.25,
    "drag": 1.25,
    "steering": 0.75,
    "steering_lag": 0.25,
    "shift_gap": 0.3,
    "gearing": 1.15,
}


def speeds(pedal, steps=40, **car):
    env = gym.make("CarlaRL/Lane-v0", obs="vector", vehicle=car, target_speed=5, endings={"max_offset": 20})
    return np.array([env.reset(seed=1)[1]["speed"], *(env.step([pedal, 0])[4]["speed"] for _ in range(steps))])


def test_an_upshift_cuts_the_drive_for_its_gap_at_its_speed():
    for gearing in (1.0, 1.2):
        rising = speeds(1, shift_gap=0.4, gearing=gearing)
        level = rising[:-1][np.abs(np.diff(rising)) < 0.01]
        first = level[level < 10.5]
        assert len(first) in (3, 4)
        assert first[0] == pytest.approx(7.6 * gearing, abs=0.4)
    assert np.diff(speeds(1)).min() > 0.1


def test_a_randomised_car_spans_its_bounds_by_the_seed_and_only_in_training():
    def parameters(mode, seed):
        spread = {"gains": 0.3, "lag": 0.5, "drag": 0.2, "shift_gap": 0.4}
        envs = gym.make_vec(
            "CarlaRL/Curve-v0", 300, obs="vector", mode=mode, vehicle={"throttle": 0.5}, randomise=spread
        )
        envs.reset(seed=seed)
        motions = envs.core.simulator.motions[:, 0]
        return np.stack([motions[f"more_{name}"] for name in VehicleConfig.model_fields], 1) + vehicle.parameter_vector(
            VehicleConfig()
        )

    drawn = parameters("train", 0)
    assert drawn.min(0) == pytest.approx([0.35, 0.7, 0.8, 0.7, 0.075, 0, 0.7], abs=0.02)
    assert drawn.max(0) == pytest.approx([0.65, 1.3, 1.2, 1.3, 0.225, 0.4, 1.3], abs=0.02)
    assert np.array_equal(drawn, parameters("train", 0))
    assert np.allclose(parameters("eval", 0), vehicle.parameter_vector(VehicleConfig(throttle=0.5)))


def test_a_task_takes_the_values_of_a_vehicle_file_beside_it_and_names_a_bad_one(tmp_path):
    (tmp_path / "mine.toml").write_text('vehicle = "van.toml"')
    for text, message in ((None, "cannot read the vehicle file"), ("", "sets nothing"), ("trottle = 1", "'throttle'")):
        if text is not None:
            (tmp_path / "van.toml").write_text(text)
        with pytest.raises(CarlaRLError, match=message):
            load_task(tmp_path / "mine.toml")
    (tmp_path / "van.toml").write_text("throttle = 0.5")
    assert load_task(tmp_path / "mine.toml", {"vehicle": {"brake": 2}}).vehicle == VehicleConfig(throttle=0.5, brake=2)
    assert load_task("Curve", {"vehicle": tmp_path / "van.toml"}).vehicle == VehicleConfig(throttle=0.5)


@pytest.mark.slow
def test_calibrate_recovers_another_car_and_the_built_in_simulator_then_drives_like_it(lite, tmp_path):
    (tmp_path / "true.toml").write_text(VehicleConfig(**OTHER).as_toml())
    server = lite("--vehicle", tmp_path / "true.toml")
    out = tmp_path / "new" / "fitted.toml"
    report = support.command("calibrate", "--server", server.address, "--out", out).stdout
    assert VehicleConfig.read(out).as_dict() == pytest.approx(OTHER, abs=0.05)
    for line in [line for line in report.splitlines() if line.startswith("held-out")]:
        before, after = map(float, line.split()[-2:])
        assert after < before / 5
    assert report.count("held-out") == 2

    def end(**options):
        with gym.make("CarlaRL/Lane-v0", obs="vector", **options) as env:
            env.reset(seed=3)
            return [env.step([0.9, 0])[4]["speed"] for _ in range(20)][-1]

    on_server = end(server=server.address)
    assert abs(end(vehicle=out) - on_server) < 0.3 < abs(end() - on_server) / 4
    (tmp_path / "notes.toml").write_text("precious = true")
    refusal = support.command("calibrate", "--server", server.address, "--out", tmp_path / "notes.toml", status=2)
    assert ("is not a vehicle file" in refusal.stderr, (tmp_path / "notes.toml").read_text()) == (
        True,
        "precious = true",
    )


@pytest.mark.slow
def test_a_run_starts_from_a_policy_keeps_it_while_the_critics_learn_and_resumes_without_it(run_copy, tmp_path):
    out = tmp_path / "next"
    small = support.settings(eval__episodes=2, eval__final_videos=0, eval__videos=0)
    small += support.settings(collect__steps_per_update=8, agent__batch_size=32, agent__critic_warmup_updates=150)
    support.command("train", "--init-from", run_copy, "--task", "Lane", "--steps", 1200, *small, "--out", out)
    start = load_file(run_copy / "policies/best.safetensors")
    frozen = load_file(out / "policies/last.safetensors")
    assert all(np.array_equal(start[name], frozen[name]) for name in start)
    assert [load_policy(out).task[key] for key in ("name", "obs")] == ["Lane", "vector"]

    for change, message in ((["--obs", "bev"], "observation"), (["--set", "agent.network.width=9"], "agent.network")):
        with pytest.raises(CarlaRLError, match=message):
            output_of(train, "--init-from", run_copy, *change)
    assert 'name = "Straight"' in output_of(train, "--init-from", run_copy, "--print-config")
    run_copy.rename(tmp_path / "gone")
    assert "no such file" in support.command("train", "--init-from", run_copy, status=2).stderr
    output_of(train, "--resume", out, "--serial", "--steps", 2400)
    moved = load_file(out / "policies/last.safetensors")
    assert not any(np.array_equal(start[name], moved[name]) for name in start)
