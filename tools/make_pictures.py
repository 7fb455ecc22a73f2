"""Makes the README's screenshot and animation from a run: python tools/make_pictures.py RUN. It needs chromium."""

from __future__ import annotations

import io
import shutil
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from carla_rl.evaluation.video.frames import frames
from carla_rl.review.report import write_report
from carla_rl.review.run_reader import RunReader

FOLDER = Path(__file__).resolve().parent.parent / "docs" / "pictures"
MIN_EPISODE_SECONDS = 10  # of the episode to animate
MAX_EPISODE_SECONDS = 16
ANIMATION_SIZE = (560, 315)


def make_animation(reader: RunReader) -> None:
    """Animates the best policy's successful episode with the most traffic: every other frame, so at double speed."""
    best_step = reader.overview()["record"]["best"]["step"]
    archive = reader.archives()[f"step-{best_step:09d}"]
    candidates = [
        number
        for number, row in archive.rows.items()
        if row["success"] and MIN_EPISODE_SECONDS <= row["seconds"] <= MAX_EPISODE_SECONDS
    ]
    episode = max(archive.episodes(candidates), key=lambda candidate: len(candidate.others))
    caption = archive.about["caption"]
    images = [Image.fromarray(frame).resize(ANIMATION_SIZE, Image.LANCZOS) for frame in frames(episode, caption)]
    images[0].save(FOLDER / "drive.webp", save_all=True, append_images=images[2::2], duration=100, quality=30, method=6)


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
    make_animation(reader)
    make_screenshot(reader)


if __name__ == "__main__":
    main()
