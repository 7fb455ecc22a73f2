"""Programs written against a release keep working, and get the same numbers. Never change a release's files.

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

CONFIGS = sorted(pins.FOLDER.glob("*/*.toml"))
each_config = pytest.mark.parametrize("path", CONFIGS, ids=lambda path: f"{path.parent.name}-{path.stem}")


def interfaces(part):
    return [pins.expected(release, "interface")[part] for release in pins.RELEASES]


def each_case(name):
    cases = [(release, case) for release in pins.RELEASES for case in pins.pinned(release, name)]
    return pytest.mark.parametrize(("release", "case"), cases)


def assert_close(found, expected, name):
    """Nested values are equal, floats to within the tolerance of that file."""
    assert list(pins.differences(found, expected, pins.TOLERANCES[name])) == []


def assert_still_there(found, *releases):
    """Names may be added, but none may go."""
    for expected in releases:
        for group, names in expected.items():
            assert set(names) - set(found[group]) == set(), group


def test_public_names_and_environment_ids():
    assert_still_there(facts.names(), *interfaces("names"))


@pytest.mark.parametrize("release", pins.RELEASES)
def test_signatures(release):
    """Optional keywords may be added, as they break no call."""
    found = facts.signatures()
    for name, parameters in pins.expected(release, "interface")["signatures"].items():
        assert found[name][: len(parameters)] == parameters, name
        for _, kind, default in found[name][len(parameters) :]:
            assert kind == "KEYWORD_ONLY", name
            assert default is not None, name


@pytest.mark.parametrize("command", sorted({command for flags in interfaces("flags") for command in flags}))
def test_flags(command):
    pinned = {flag for flags in interfaces("flags") for flag in flags.get(command, ())}
    assert pinned <= set(facts.flags(command))


def test_json_keys():
    assert_still_there(facts.json_keys(), *interfaces("json_keys"))


@each_config
def test_a_printed_config_means_the_same_as_todays_defaults(path):
    assert facts.printed_by(train.main, "--config", path, "--print-config") == facts.config_text(path.stem)


def leaves(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


@each_config
def test_every_setting_key_is_taken_by_set_and_checked(path):
    name = path.stem
    settings = dict(leaves(tomllib.loads(path.read_text())))
    del settings["format"]
    arguments = [*facts.CONFIGS[name].split(), *facts.PLACEMENT, "--print-config"]
    plain = {key: value for key, value in settings.items() if key not in ("task.listed", "task.listed_routes")}
    assignments = [part for key, value in plain.items() for part in ("--set", f"{key}={json.dumps(value)}")]
    assert facts.printed_by(train.main, *arguments, *assignments) == facts.config_text(name)

    for key in (key for key, value in settings.items() if type(value) in (int, float)):
        with pytest.raises(CarlaRLError) as refusal:
            train.main([*arguments, "--set", f"{key}=plenty"])
        assert "unknown setting" not in str(refusal.value), key


@each_case("rollouts")
def test_rollouts(release, case):
    found = facts.rollout(case)
    expected = pins.expected(release, "rollouts")[case]
    assert set(expected.pop("info")) <= set(found.pop("info"))
    assert_close(found, expected, "rollouts")


@each_case("legacy_rollouts")
def test_legacy_rollouts(release, case):
    assert_close(facts.legacy_rollout(case), pins.expected(release, "legacy_rollouts")[case], "legacy_rollouts")


@each_case("updates")
def test_updates(release, case, tmp_path):
    found = facts.updates(case, tmp_path / "run")
    expected = pins.expected(release, "updates")[case]
    assert_still_there(found.pop("keys"), expected.pop("keys"))
    assert_close(found, expected, "updates")


@each_case("stored_runs")
def test_a_stored_run_scores_and_resumes(release, case, tmp_path):
    assert_close(facts.stored_run(release, case, tmp_path), pins.expected(release, "stored_runs")[case], "stored_runs")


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
