"""Fixtures of the review page's tests."""

import json
import re
import shutil

import pytest
import support
import xodr
from playwright.sync_api import expect, sync_playwright
from release_facts import STORED

from carla_rl.former_names import with_current_names
from carla_rl.settings import read_toml

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    """It fails the test on a script error, or a request that leaves this machine."""
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    errors = []

    def on_dialog(dialog):
        errors.append(dialog.message)
        dialog.dismiss()

    def on_external_request(route):
        errors.append(route.request.url)
        route.abort()

    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", on_dialog)
    page.route(re.compile(r"https?://(?!127\.0\.0\.1:)"), on_external_request)
    yield page
    page.close()
    assert errors == []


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


@pytest.fixture(scope="session")
def crossing(tmp_path_factory):
    """The --out of two evaluations of the same eight episodes of Crossing. Read it only."""
    out = tmp_path_factory.mktemp("crossing") / "x"
    for driver in ("expert", "heedless"):
        support.scores(driver, "--task", "Crossing", "--episodes", 8, "--out", out)
    return out


@pytest.fixture(scope="session")
def ran_stop_sign(tmp_path_factory):
    """The --out of one episode that ends at a stop sign, with its video. Read it only."""
    pytest.importorskip("carla")
    folder = tmp_path_factory.mktemp("sign")
    town = xodr.write(folder, xodr.road(length=200, signals=xodr.stop_sign(70)))
    route = 'task.listed_routes=[{town="map", start=[50,1.75,0], goal=[180,1.75,0]}]'
    task = "--task", "Navigate", "--town", town, "--set", route
    support.scores("heedless", *task, "--episodes", 1, "--videos", 1, "--out", folder / "out")
    return folder / "out"
