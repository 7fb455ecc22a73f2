"""Makes the README's animation, and its screenshot from a run: python tools/make_pictures.py RUN. It needs chromium."""

from __future__ import annotations

import contextlib
import io
import itertools
import shutil
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from carla_rl import load_policy
from carla_rl.env.config.files import load_task
from carla_rl.evaluation.envs import EvalEnvs
from carla_rl.evaluation.video.frames import frames
from carla_rl.review.report import write_report
from carla_rl.review.run_reader import RunReader
from carla_rl.runs.env_spec import TaskEnvSpec
from carla_rl.runs.seeds import SeedSet
from carla_rl.sim.scene import STEP

FOLDER = Path(__file__).resolve().parent.parent / "docs" / "pictures"
SCENARIO_TYPE = "ConstructionObstacleTwoWays"
EPISODES = 12  # to choose among
SECONDS_AROUND = (7, 5)  # before and after the ego is furthest out of its lane
ANIMATION_SIZE = (560, 315)


def make_animation() -> None:
    """The policy Drive, in the successful test episode with the most traffic. It shows every other frame."""
    task = load_task("Drive", {"drive": {"types": [SCENARIO_TYPE]}})
    with contextlib.closing(EvalEnvs(task, None, EPISODES)) as envs:
        episodes = envs.drive(lambda env: load_policy("Drive"), TaskEnvSpec(task).seed(SeedSet.TEST, 0))
    episode = max((each for each in episodes if each.success), key=lambda each: len(each.others))
    passing = int(episode.states.frenet["lateral"].argmin())
    before, after = (round(seconds / STEP) for seconds in SECONDS_AROUND)
    shown = itertools.islice(frames(episode, "Drive"), max(passing - before, 0), passing + after, 2)
    first, *others = (Image.fromarray(frame).resize(ANIMATION_SIZE, Image.LANCZOS) for frame in shown)
    first.save(FOLDER / "drive.webp", save_all=True, append_images=others, duration=200, quality=30, method=6)


def make_screenshot(reader: RunReader) -> None:
    """Captures the player, ten frames before the end of the worst episode."""
    write_report(reader.paths)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        page.set_viewport_size({"width": 1536, "height": 864})
        page.goto(f"{reader.paths.report.as_uri()}#player")
        page.wait_for_selector("video:visible")
        page.keyboard.press("End")
        page.keyboard.press("Shift+ArrowLeft")
        page.wait_for_timeout(1000)
        screenshot = Image.open(io.BytesIO(page.screenshot()))
        screenshot.save(FOLDER / "review.webp", quality=75, method=6)


def main() -> None:
    reader = RunReader(Path(sys.argv[1]))
    FOLDER.mkdir(exist_ok=True)
    make_animation()
    make_screenshot(reader)


if __name__ == "__main__":
    main()
