"""The frames of an episode's video: the scene on the left; what the policy sees, does and earns on the right."""

from __future__ import annotations

import math
from collections.abc import Iterator

import cv2
import numpy as np

from carla_rl.env.obs import camera_images, observer_for
from carla_rl.env.state import EnvState
from carla_rl.rendering.scene import ROAD_USERS, ROUTE, TRAIL, draw_scene
from carla_rl.rendering.town import Camera, dot, draw_town, stroke
from carla_rl.rendering.widgets import BAD, GOOD, MUTED, PANEL, RULE, TEXT, WELL, Chart, block, gauge, text
from carla_rl.roads.graph import SPACING
from carla_rl.runs.episode import Episode
from carla_rl.sim.labels import SIMULATORS
from carla_rl.sim.scene import STEP, Kind
from carla_rl.sim.settings import CHASE

WIDTH = 1280
HEIGHT = 720
SCENE = 800
LEFT = SCENE + 24
RIGHT = WIDTH - 24
VIEW = (LEFT, 112, 256, 256)
HOLD = 10  # how many times the last frame is shown, so that the ending can be read

SPEED = (96, 165, 250)
REWARD = (192, 152, 252)
CHANNELS = {  # in the order they are painted
    "road": (70, 78, 94),
    "route": ROUTE,
    "markings": TEXT,
    "red": BAD,
    "yellow": (250, 204, 21),
    "green": GOOD,
    "vehicles_past": (52, 90, 140),
    "vehicles": ROAD_USERS[Kind.VEHICLE],
    "walkers_past": (134, 66, 104),
    "walkers": ROAD_USERS[Kind.WALKER],
}
ENDINGS = {
    "goal": "reached the goal",
    "time_limit": "drove to the time limit",
    "blocked": "stood still",
    "off_route": "left the route",
    "red_light": "ran a signal",
    "collision": "collision",
}
PARKING_ENDINGS = {"goal": "parked", "off_route": "left the lot"}


def frames(episode: Episode, caption: str) -> Iterator[np.ndarray]:
    """One RGB frame for each moment; the last one is held. `caption` says who drives."""
    dashboard = _Dashboard(episode, caption)
    count = len(episode.rewards)
    for moment in range(count - 1):
        yield dashboard.draw(moment)
    last = dashboard.draw(count - 1)
    dashboard.draw_ending(last)
    yield from [last] * HOLD


def _signed(value: float) -> str:
    return f"{value:+.2f}" if abs(value) >= 0.005 else "0.00"


class _Dashboard:
    def __init__(self, episode: Episode, caption: str) -> None:
        self.episode = episode
        self.states = episode.states
        self.task = episode.states.route_set.task
        self.observe = observer_for(self.task, episode.town)
        self.redrawn = episode.simulator != "builtin" and not episode.images
        frenet = self.states.frenet
        bound = self.task.endings.max_offset
        top_speed = 5 * math.ceil(max(frenet["speed"].max(), self.task.target_speed + 1) / 5)
        zero = np.zeros(2)
        best = math.ceil(max(episode.rewards.max(), 0.1) * 5) / 5
        charts = [
            ("Speed against target, m/s", frenet["speed"], frenet["target"], (0, top_speed), SPEED),
            ("Lane offset, m (up is right)", frenet["lateral"], zero, (-bound, bound), TRAIL),
            ("Reward", episode.rewards, zero, (-best, best), REWARD),
        ]
        if self.task.lot:
            top_speed = math.ceil(np.abs(frenet["speed"]).max() + 0.1)
            left = frenet["goal"] - frenet["s"]
            charts[0] = "Speed, m/s (below 0 is reverse)", frenet["speed"], zero, (-top_speed, top_speed), SPEED
            charts[1] = "Distance to the bay, m", left, zero, (0, math.ceil(left.max())), TRAIL
        self.charts = [Chart((LEFT, 412 + 104 * row, RIGHT - LEFT, 72), *chart) for row, chart in enumerate(charts)]
        self.background = np.empty((HEIGHT, WIDTH, 3), np.uint8)
        self._draw_background(caption)
        self.map_camera = Camera.over(episode.town, 168, margin=8)
        self.map = draw_town(episode.town, self.map_camera)
        first, start, goal = (frenet[field][0] for field in ("first", "start", "goal"))
        route = self.states.route_set.points[first + max(int(start / SPACING), 0) : first + round(goal / SPACING) + 1]
        stroke(self.map, self.map_camera.pixels(np.stack([route["x"], route["y"]], 1))[None], ROUTE, 2)

    def _draw_background(self, caption: str) -> None:
        image = self.background
        episode = self.episode
        block(image, (0, 0, WIDTH, HEIGHT), PANEL)
        text(image, LEFT, 16, f"{self.task.name} in {episode.town.name}", 28)
        text(image, LEFT, 54, f"{caption}  |  {SIMULATORS[episode.simulator]}  |  episode {episode.number}", 14, MUTED)
        title = "The policy's view, redrawn" if self.redrawn and self.task.obs == "camera" else "What the policy sees"
        text(image, LEFT, VIEW[1] - 21, title, 14, MUTED)
        x = LEFT + VIEW[2] + 20
        for y, title, low, high in (
            (VIEW[1], "Pedal", *(("back", "forward") if self.task.lot else ("brake", "throttle"))),
            (VIEW[1] + 76, "Steering", "left", "right"),
        ):
            text(image, x, y - 21, title, 14, MUTED)
            text(image, x, y + 22, low, 12, MUTED)
            text(image, RIGHT, y + 22, high, 12, MUTED, align=1)
        actor_counts = self.task.traffic.actor_counts
        names = [
            "route",
            "trail",
            "markings",
            "road",
            *["vehicles"] * (actor_counts.cars > 1 or self.task.num_agents > 1),
            *["walkers"] * (actor_counts.walkers > 0),
        ]
        for row, name in enumerate(names, 6 - len(names)):
            block(image, (x, 240 + 22 * row, 12, 12), CHANNELS.get(name, TRAIL))
            text(image, x + 20, 237 + 22 * row, name, 14, MUTED)
        for chart in self.charts:
            chart.draw_frame(image)

    def draw(self, moment: int) -> np.ndarray:
        image = self.background.copy()
        states = self.states
        state = self.episode.at(moment)
        place = states.frenet[moment]
        trail = states.scene.ego[: moment + 1]
        top = CHASE.height * self.task.chase
        image[top:, :SCENE] = draw_scene(self.episode.town, state, 0, (SCENE, HEIGHT - top), trail[-150:])
        if top:
            image[:top, :SCENE] = camera_images(self.episode.town, state.scene, "chase", CHASE)[0]
            if self.redrawn:
                text(image, SCENE - 12, top - 26, "redrawn", 14, TEXT, align=1)

        block(image, (20, 20, 196, 96), PANEL, 0.82)
        text(image, text(image, 34, 26, f"{abs(place['speed']):.1f}", 48) + 6, 53, "m/s", 18, MUTED)
        gear = "reverse" if place["speed"] < -0.05 else "forward"
        text(image, 34, 86, gear if self.task.lot else f"target {place['target']:.1f}", 16, MUTED)
        text(image, 204, 86, f"{moment * STEP:.1f} s", 16, MUTED, align=1)
        height, width = self.map.shape[:2]
        block(image, (19, HEIGHT - 21 - height, width + 2, height + 2), RULE)
        inset = self.map.copy()
        dot(inset, self.map_camera.pixels(np.array([trail["x"][-1], trail["y"][-1]])), 4, TRAIL)
        image[HEIGHT - 20 - height : HEIGHT - 20, 20 : 20 + width] = inset

        self._draw_observation(image, state)
        x = LEFT + VIEW[2] + 20
        pedal, steer = states.action[moment]
        for y, value, colour in ((VIEW[1], pedal, GOOD if pedal > 0 else BAD), (VIEW[1] + 76, steer, SPEED)):
            gauge(image, (x, y, RIGHT - x, 18), value, colour)
            text(image, RIGHT, y - 21, _signed(value), 14, align=1)
        earned = self.episode.rewards[: moment + 1]
        readings = (
            _signed(place["speed"] - place["target"]),
            _signed(self.charts[1].values[moment]),
            f"{_signed(earned[-1])}    return {earned.sum():.1f}",
        )
        for chart, reading in zip(self.charts, readings, strict=True):
            chart.draw(image, moment, reading)
        return image

    def _draw_observation(self, image: np.ndarray, state: EnvState) -> None:
        observation = self.observe(state)
        (x, y, side, _) = VIEW
        if self.task.obs == "goal":
            observation = np.concatenate(list(observation.values()), 1)
        if not isinstance(observation, dict):
            block(image, VIEW, WELL)
            pitch = max(side // observation.shape[1], 2)
            for i, value in enumerate(observation[0, : side // pitch]):
                length = round(min(abs(value) / 2, 1) * (side // 2 - 8))
                left = x + side // 2 - (length if value < 0 else 0)
                block(image, (left, y + (side % pitch) // 2 + i * pitch, max(length, 1), pitch - 1), ROUTE)
            return
        if "camera" in observation:
            block(image, VIEW, WELL)
            picture = observation["camera"][0].transpose(1, 2, 0)
            height, width = (max(side * each // max(picture.shape[:2]), 1) for each in picture.shape[:2])
            x = x + (side - width) // 2
            y = y + (side - height) // 2
            image[y : y + height, x : x + width] = cv2.resize(picture, (width, height), interpolation=cv2.INTER_NEAREST)
            return
        planes = dict(zip(self.task.view.channels, observation["bev"][0], strict=True))
        view = np.full((self.task.view.size, self.task.view.size, 3), WELL, np.float32)
        for name, colour in CHANNELS.items():
            if name in planes:
                view += planes[name][:, :, None] / np.float32(255) * (np.array(colour, np.float32) - view)
        image[y : y + side, x : x + side] = cv2.resize(
            view.astype(np.uint8), (side, side), interpolation=cv2.INTER_NEAREST
        )
        row = y + side * (1 - self.task.view.behind / self.task.view.range)
        dot(image, np.array([x + side / 2, row]), 3, TRAIL)

    def draw_ending(self, image: np.ndarray) -> None:
        episode = self.episode
        frenet = self.states.frenet
        reason = (ENDINGS | (PARKING_ENDINGS if self.task.lot else {}))[episode.ending]
        if not episode.success and episode.ending in ("goal", "time_limit"):
            reason = "too slow"
        colour = GOOD if episode.success else BAD
        block(image, (240, 20, 540, 96), PANEL, 0.88)
        block(image, (240, 20, 6, 96), colour)
        text(image, 266, 32, f"{'Success' if episode.success else 'Failure'}: {reason}", 30, colour)
        distance = np.hypot(*self.states.velocity[1:].T).sum() * STEP
        seconds = (len(frenet) - 1) * STEP
        text(image, 266, 78, f"{distance:.0f} m in {seconds:.1f} s, return {episode.rewards.sum():.1f}", 18)
