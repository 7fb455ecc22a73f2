"""The frames of an episode's video: the scene on the left; what the policy sees, does and earns on the right."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from carla_rl.env.config.task import versioned_name
from carla_rl.env.obs.camera import camera_images
from carla_rl.env.render import draw_scene
from carla_rl.env.state import EnvState
from carla_rl.evaluation.metrics import distance_driven
from carla_rl.evaluation.video.observation import CHANNEL_COLOURS, draw_observation
from carla_rl.rendering.scene import ROUTE, TRAIL
from carla_rl.rendering.town import Camera, draw_polylines, draw_town, fill_circle
from carla_rl.rendering.widgets import (
    BAD,
    DIVIDER,
    GOOD,
    MUTED,
    PANEL,
    TEXT,
    Chart,
    draw_gauge,
    draw_text,
    fill_rect,
    text_width,
)
from carla_rl.roads.graph import SPACING
from carla_rl.runs.episode import Episode
from carla_rl.sim.config import CHASE
from carla_rl.sim.labels import SIMULATOR_LABELS
from carla_rl.sim.scene import STEP

# The layout, in pixels.
WIDTH = 1280
HEIGHT = 720
SCENE = 800  # its width
LEFT = SCENE + 24  # of the right-hand panel
RIGHT = WIDTH - 24
VIEW_TOP = 112  # of the policy's view
VIEW_SIDE = 256
GAUGE_LEFT = LEFT + VIEW_SIDE + 20
PEDAL_TOP = VIEW_TOP
STEERING_TOP = VIEW_TOP + 76
LEGEND_BOTTOM = 350  # the top of its last row
LEGEND_HEIGHT = 120  # the most from its first row to its last
LEGEND_PITCH = 22
MAP_SIDE = 168
MAP_MARGIN = 8

MAX_WHOLE_MAP = 800.0  # the inset map shows all of a town that fits this many metres
ROUTE_PADDING = 120.0  # and otherwise this much more than the route

HOLD = 10  # how many times the last frame is shown, so that the ending can be read
TRAIL_STEPS = 150

SPEED = (96, 165, 250)
REWARD = (192, 152, 252)
ENDING_CAPTIONS = {
    "goal": "reached the goal",
    "time_limit": "drove to the time limit",
    "blocked": "stood still",
    "off_route": "left the route",
    "red_light": "ran a red light",
    "stop_sign": "ran a stop sign",
    "right_of_way": "did not give way",
    "speeding": "drove too fast",
    "collision": "collision",
    "halted": "another car failed",
    "not_yielding": "did not make way",
    "scenario_time_out": "a scenario timed out",
    "too_slow": "too slow",
    "too_fast": "too fast",
}
INFRACTION_CAPTIONS = {
    "vehicle": "hit a vehicle",
    "walker": "hit a walker",
    "static": "hit an object",
    "contact": "touched something",
    "outside_lanes": "left its lanes",
}
"""Those that are no ending."""
INFRACTION_STEPS = 25  # for which one is named


def frames(episode: Episode, caption: str) -> Iterator[np.ndarray]:
    """One RGB frame for the reset and each step; the last one is held. `caption` says who drives."""
    dashboard = _Dashboard(episode, caption)
    last_step = len(episode.rewards) - 1
    for step in range(last_step):
        yield dashboard.draw(step)
    last = dashboard.draw(last_step)
    dashboard.draw_ending(last)
    yield from [last] * HOLD


def _signed(value: float) -> str:
    return f"{value:+.2f}" if abs(value) >= 0.005 else "0.00"


def _charts(episode: Episode) -> list[Chart]:
    """Of the speed, the position and the reward."""
    task = episode.task
    frenet = episode.states.frenet
    boxes = [(LEFT, 412 + 104 * row, RIGHT - LEFT, 72) for row in range(3)]
    zero = np.zeros(2)
    if task.kind.tracks_route:
        top_speed = 5 * math.ceil(max(frenet["speed"].max(), task.target_speed + 1) / 5)
        bound = episode.lateral_bound
        speed = Chart(boxes[0], "Speed against target, m/s", frenet["speed"], frenet["target"], (0, top_speed), SPEED)
        position = Chart(boxes[1], "Lane offset, m (up is right)", frenet["lateral"], zero, (-bound, bound), TRAIL)
    else:
        top_speed = math.ceil(np.abs(frenet["speed"]).max() + 0.1)
        remaining = frenet["goal"] - frenet["s"]
        title = f"Distance to the {task.kind.goal_name}, m"
        speed_limits = -top_speed, top_speed
        speed = Chart(boxes[0], "Speed, m/s (below 0 is reverse)", frenet["speed"], zero, speed_limits, SPEED)
        position = Chart(boxes[1], title, remaining, zero, (0, math.ceil(remaining.max())), TRAIL)
    rewards = episode.rewards[:-1] if episode.car else episode.rewards  # the last may hold what others earn later
    top_reward = math.ceil(max(rewards.max(), 0.1) * 5) / 5
    reward = Chart(boxes[2], "Reward", episode.rewards, zero, (-top_reward, top_reward), REWARD)
    return [speed, position, reward]


class _Dashboard:
    def __init__(self, episode: Episode, caption: str) -> None:
        self._episode = episode
        self._task = episode.task
        self._kind = episode.task.kind
        self._observe = self._task.observation_builder(self._task).observer(episode.town)
        self._is_redrawn = episode.simulator != "builtin" and not episode.images  # a server's images were not kept
        self._charts = _charts(episode)
        self._background = self._draw_background(caption)
        self._map_camera, self._map = self._draw_map()

    def _draw_map(self) -> tuple[Camera, np.ndarray]:
        """The whole of a small town, and of a large one the part around the route."""
        states = self._episode.states
        frenet = states.frenet[0]
        start = frenet["first"] + max(int(frenet["start"] / SPACING), 0)
        goal = frenet["first"] + round(frenet["goal"] / SPACING)
        route = states.route_set.points[start : goal + 1]
        town = self._episode.town
        camera = Camera.fit(town, MAP_SIDE, MAP_MARGIN)
        if MAP_SIDE / camera.scale > MAX_WHOLE_MAP:
            camera = Camera.fit_points(route, MAP_SIDE, MAP_MARGIN, ROUTE_PADDING)
            camera = dataclasses.replace(camera, width=MAP_SIDE, height=MAP_SIDE)
        image = draw_town(town, camera)
        draw_polylines(image, camera.pixels(np.stack([route["x"], route["y"]], 1))[None], ROUTE, 2)
        return camera, image

    def _draw_background(self, caption: str) -> np.ndarray:
        """All that is the same in every frame."""
        episode = self._episode
        image = np.empty((HEIGHT, WIDTH, 3), np.uint8)
        fill_rect(image, (0, 0, WIDTH, HEIGHT), PANEL)
        task_name = versioned_name(self._task.name, self._task.version)
        car = f", car {episode.car}" if episode.car else ""
        draw_text(image, LEFT, 16, f"{task_name} in {episode.town.name}{car}", 28)
        draw_text(
            image,
            LEFT,
            54,
            f"{caption}  |  {SIMULATOR_LABELS[episode.simulator]}  |  episode {episode.number}",
            14,
            MUTED,
        )
        view_is_redrawn = self._is_redrawn and bool(self._task.sensors())
        title = "The policy's view, redrawn" if view_is_redrawn else "What the policy sees"
        draw_text(image, LEFT, VIEW_TOP - 21, title, 14, MUTED)

        pedal_ends = ("back", "forward") if self._kind.has_reverse_gear else ("brake", "throttle")
        gauges = [(PEDAL_TOP, "Pedal", pedal_ends), (STEERING_TOP, "Steering", ("left", "right"))]
        for y, title, (low, high) in gauges:
            draw_text(image, GAUGE_LEFT, y - 21, title, 14, MUTED)
            draw_text(image, GAUGE_LEFT, y + 22, low, 12, MUTED)
            draw_text(image, RIGHT, y + 22, high, 12, MUTED, align=1)

        self._draw_legend(image)
        for chart in self._charts:
            chart.draw_background(image)
        return image

    def _draw_legend(self, image: np.ndarray) -> None:
        counts = self._kind.actor_counts()
        names = ["route", "trail", "markings", "road"]
        if counts.cars > 1 or counts.scripted:
            names.append("vehicles")
        if counts.walkers or counts.scripted:
            names.append("walkers")
        if counts.scripted:
            names += ["emergency", "props", "debris"]
        pitch = min(LEGEND_PITCH, LEGEND_HEIGHT // (len(names) - 1))
        for row, name in enumerate(reversed(names)):
            y = LEGEND_BOTTOM - pitch * row
            fill_rect(image, (GAUGE_LEFT, y, 12, 12), CHANNEL_COLOURS.get(name, TRAIL))
            draw_text(image, GAUGE_LEFT + 20, y - 3, name, 14, MUTED)

    def draw(self, step: int) -> np.ndarray:
        image = self._background.copy()
        state = self._episode.at(step)
        self._draw_scene(image, state, step)
        self._draw_speedometer(image, state, step)
        self._draw_inset_map(image, state)
        self._draw_scenarios(image, step)
        draw_observation(image, LEFT, VIEW_TOP, VIEW_SIDE, self._observe(state), self._task)
        self._draw_gauges(image, state)
        self._draw_charts(image, state, step)
        return image

    def _draw_scene(self, image: np.ndarray, state: EnvState, step: int) -> None:
        town = self._episode.town
        top = CHASE.height if self._task.chase else 0
        trail = self._episode.states.scene.ego[: step + 1][-TRAIL_STEPS:]
        image[top:, :SCENE] = draw_scene(town, state, 0, (SCENE, HEIGHT - top), trail)
        if self._task.chase:
            image[:top, :SCENE] = camera_images(town, state.scene, "chase", CHASE)[0]
            if self._is_redrawn:
                draw_text(image, SCENE - 12, top - 26, "redrawn", 14, TEXT, align=1)

    def _draw_speedometer(self, image: np.ndarray, state: EnvState, step: int) -> None:
        frenet = state.frenet[0]
        fill_rect(image, (20, 20, 196, 96), PANEL, 0.82)
        number_end = draw_text(image, 34, 26, f"{abs(frenet['speed']):.1f}", 48)
        draw_text(image, number_end + 6, 53, "m/s", 18, MUTED)
        if self._kind.tracks_route:
            note = f"target {frenet['target']:.1f}"
        else:
            note = "reverse" if frenet["speed"] < -0.05 else "forward"
        draw_text(image, 34, 86, note, 16, MUTED)
        draw_text(image, 204, 86, f"{step * STEP:.1f} s", 16, MUTED, align=1)

    def _draw_inset_map(self, image: np.ndarray, state: EnvState) -> None:
        ego = state.scene.ego[0]
        height, width = self._map.shape[:2]
        fill_rect(image, (19, HEIGHT - 21 - height, width + 2, height + 2), DIVIDER)
        inset = self._map.copy()
        fill_circle(inset, self._map_camera.pixels(np.array([ego["x"], ego["y"]])), 4, TRAIL)
        image[HEIGHT - 20 - height : HEIGHT - 20, 20 : 20 + width] = inset

    def _draw_scenarios(self, image: np.ndarray, step: int) -> None:
        """From the bottom right corner up: those that are running, and any infraction of the last few seconds."""
        log = self._episode.route_log
        if log is None:
            return
        lines = [(name, TEXT) for name in log.running_at(step)]
        if len(log.scenarios) == 1 and not lines:
            lines.append((log.scenarios[0].type, MUTED))
        recent = [event for event in log.events if event.is_infraction and 0 <= step - event.step < INFRACTION_STEPS]
        lines += [({**ENDING_CAPTIONS, **INFRACTION_CAPTIONS}[event.kind], BAD) for event in recent]
        for row, (text, colour) in enumerate(lines):
            top = HEIGHT - 54 - 38 * row
            width = text_width(text, 20)
            fill_rect(image, (SCENE - 44 - width, top, width + 24, 34), PANEL, 0.82)
            draw_text(image, SCENE - 32, top + 4, text, 20, colour, align=1)

    def _draw_gauges(self, image: np.ndarray, state: EnvState) -> None:
        pedal, steer = state.action[0]
        pedal_colour = GOOD if pedal > 0 else BAD
        for y, value, colour in ((PEDAL_TOP, pedal, pedal_colour), (STEERING_TOP, steer, SPEED)):
            draw_gauge(image, (GAUGE_LEFT, y, RIGHT - GAUGE_LEFT, 18), value, colour)
            draw_text(image, RIGHT, y - 21, _signed(value), 14, align=1)

    def _draw_charts(self, image: np.ndarray, state: EnvState, step: int) -> None:
        frenet = state.frenet[0]
        speed, position, reward = self._charts
        earned = self._episode.rewards[: step + 1]
        speed.draw(image, step, _signed(frenet["speed"] - frenet["target"]))
        position.draw(image, step, _signed(position.values[step]))
        reward.draw(image, step, f"{_signed(earned[-1])}    return {earned.sum():.1f}")

    def draw_ending(self, image: np.ndarray) -> None:
        episode = self._episode
        reason = {**ENDING_CAPTIONS, **self._kind.ending_captions}[episode.cause]
        if episode.route_log and episode.failure_reason:  # it may have driven on after its fault
            reason = "ran out of time" if episode.ending == "time_limit" else ENDING_CAPTIONS[episode.failure_reason]
        elif not episode.success and episode.ending in ("goal", "time_limit"):
            reason = "too fast" if episode.failure_reason == "too_fast" else "too slow"
        colour = GOOD if episode.success else BAD
        fill_rect(image, (240, 20, 540, 96), PANEL, 0.88)
        fill_rect(image, (240, 20, 6, 96), colour)
        draw_text(image, 266, 32, f"{'Success' if episode.success else 'Failure'}: {reason}", 30, colour)
        seconds = (len(episode.rewards) - 1) * STEP
        totals = f"{distance_driven(episode):.0f} m in {seconds:.1f} s, return {episode.rewards.sum():.1f}"
        draw_text(image, 266, 78, totals, 18)
