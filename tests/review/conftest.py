"""Fixtures of the review page's tests."""

import json
import shutil

import pytest
from release_facts import STORED

from carla_rl.former_names import with_current_names
from carla_rl.settings import read_toml


def toml_value(value):
    if isinstance(value, dict):
        entries = ", ".join(f"{key} = {toml_value(entry)}" for key, entry in value.items())
        return f"{{{entries}}}"
    return json.dumps(value)


@pytest.fixture
def stored_dsac(tmp_path):
    """Copies the DSAC run of 0.1.0. In `current_form`, its config has current keys, and no other algorithm's."""

    def copy(name, current_form=False, seed=0, **agent_settings):
        run = shutil.copytree(STORED / "dsac", tmp_path / name)
        if current_form:
            config = with_current_names(read_toml(run / "config.toml", "config file"))
            for key in ("ppo", "exploration", "target_policy_noise", "target_noise_clip"):
                del config["agent"][key]
            config["agent"].update(agent_settings)
            config["seed"] = seed
            lines = [f"{key} = {toml_value(config[key])}\n" for key in sorted(config)]
            (run / "config.toml").write_text("".join(lines))
        return run

    return copy
