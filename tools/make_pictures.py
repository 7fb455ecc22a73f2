"""Makes the README's screenshot and animation from a run: python tools/make_pictures.py RUN. It needs chromium."""

from __future__ import annotations

import io
import shutil
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from carla_rl.evaluation.frames import frames
from carla_rl.review.reading import RunReader
from carla_rl.review.report import write_report

FOLDER = Path(__file__).resolve().parent.parent / "docs" / "pictures"
SECONDS = (10, 16)  # of the episode to animate

if __name__ == "__main__":
    reader = RunReader(Path(sys.argv[1]))
    archive = reader.archives()[f"step-{reader.overview()['record']['best']['step']:09d}"]
    FOLDER.mkdir(exist_ok=True)

    fitting = [n for n, row in archive.rows.items() if row["success"] and SECONDS[0] <= row["seconds"] <= SECONDS[1]]
    episode = max(archive.episodes(fitting), key=lambda each: len(each.others))
    images = [
        Image.fromarray(frame).resize((560, 315), Image.LANCZOS) for frame in frames(episode, archive.about["caption"])
    ]
    images[0].save(FOLDER / "drive.webp", save_all=True, append_images=images[2::2], duration=100, quality=30, method=6)

    write_report(reader.paths)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 1536, "height": 864})
        page.goto(f"{reader.paths.report.as_uri()}#player")
        page.wait_for_selector("video:visible")
        for key in ("End", "Shift+ArrowLeft"):
            page.keyboard.press(key)
        page.wait_for_timeout(1000)
        Image.open(io.BytesIO(page.screenshot())).save(FOLDER / "review.webp", quality=75, method=6)
