"""Programs written against 0.1.0 keep working, and get the same numbers. Never change the files in 0.1.0/.

Where a wrong fact about the world has been corrected since, corrections.json has the numbers that it changed, and why.
"""

import json
import sys
import urllib.request

import pins
import pytest
import release_facts as facts

from carla_rl import CarlaRLError, train

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

RELEASE = "0.1.0"
PINNED = pins.FOLDER / RELEASE


def pinned(name):
    return pins.expected(RELEASE, name)


def assert_close(found, expected, name):
    """Nested values are equal, floats to within the tolerance of that file."""
    assert list(pins.differences(found, expected, pins.TOLERANCES[name])) == []


def assert_still_there(found, expected):
    """Names may be added, but none may go."""
    for group, names in expected.items():
        assert set(names) - set(found[group]) == set(), group


def test_public_names_and_environment_ids():
    assert_still_there(facts.names(), pinned("interface")["names"])


def test_signatures():
    """Optional keywords may be added, as they break no call."""
    found = facts.signatures()
    for name, parameters in pinned("interface")["signatures"].items():
        assert found[name][: len(parameters)] == parameters, name
        for _, kind, default in found[name][len(parameters) :]:
            assert kind == "KEYWORD_ONLY", name
            assert default is not None, name


@pytest.mark.parametrize("command", facts.COMMANDS)
def test_flags(command):
    assert set(pinned("interface")["flags"][command]) <= set(facts.flags(command))


def test_json_keys():
    assert_still_there(facts.json_keys(), pinned("interface")["json_keys"])


@pytest.mark.parametrize("name", facts.CONFIGS)
def test_a_printed_config_means_the_same_as_todays_defaults(name):
    assert facts.printed_by(train.main, "--config", PINNED / f"{name}.toml", "--print-config") == facts.config_text(
        name
    )


def leaves(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


@pytest.mark.parametrize("name", facts.CONFIGS)
def test_every_setting_key_is_taken_by_set_and_checked(name):
    settings = dict(leaves(tomllib.loads((PINNED / f"{name}.toml").read_text())))
    del settings["format"]
    arguments = [*facts.CONFIGS[name].split(), *facts.PLACEMENT, "--print-config"]
    plain = {key: value for key, value in settings.items() if key != "task.listed"}
    assignments = [part for key, value in plain.items() for part in ("--set", f"{key}={json.dumps(value)}")]
    assert facts.printed_by(train.main, *arguments, *assignments) == facts.config_text(name)

    for key in (key for key, value in settings.items() if type(value) in (int, float)):
        with pytest.raises(CarlaRLError) as refusal:
            train.main([*arguments, "--set", f"{key}=plenty"])
        assert "unknown setting" not in str(refusal.value), key


@pytest.mark.parametrize("name", facts.ROLLOUTS)
def test_rollouts(name):
    found = facts.rollout(name)
    expected = pinned("rollouts")[name]
    assert set(expected.pop("info")) <= set(found.pop("info"))
    assert_close(found, expected, "rollouts")


@pytest.mark.parametrize("name", facts.LEGACY_ROLLOUTS)
def test_legacy_rollouts(name):
    assert_close(facts.legacy_rollout(name), pinned("legacy_rollouts")[name], "legacy_rollouts")


@pytest.mark.parametrize("name", facts.UPDATES)
def test_updates(name, tmp_path):
    found = facts.updates(name, tmp_path / "run")
    expected = pinned("updates")[name]
    assert_still_there(found.pop("keys"), expected.pop("keys"))
    assert_close(found, expected, "updates")


@pytest.mark.parametrize("name", ["dsac", "maddpg", "ppo"])
def test_a_stored_run_scores_and_resumes(name, tmp_path):
    assert_close(facts.stored_run(name, tmp_path), pinned("stored_runs")[name], "stored_runs")


def test_corrections_give_a_reason_and_replace_only_numbers_that_differ():
    for correction in pins.corrections():
        assert correction["reason"].strip()
        for name, cases in correction["changes"].items():
            released = pins.pinned(correction["release"], name)
            for case, parts in cases.items():
                for part, value in parts.items():
                    assert part not in pins.NAME_LISTS
                    assert any(pins.differences(value, released[case][part], pins.TOLERANCES[name])), (case, part)


def test_stored_runs_are_reviewed(review):
    address = review(facts.STORED).rstrip("/")

    def get(path):
        with urllib.request.urlopen(f"{address}/api/{path}") as response:
            return response.read().decode()

    assert all(name in get("runs") for name in ("dsac", "maddpg", "ppo"))
    for run in range(3):
        assert json.loads(get(f"gallery/{run}/step-000000200"))
        assert json.loads(get(f"episode/{run}/step-000000200/0"))
