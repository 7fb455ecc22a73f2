"""A rotating lidar, with the geometry, drop-off and noise of CARLA's RayCastSemanticLidar.cpp and RayCastLidar.cpp.

The lasers that fire at one azimuth form a column, which lies in one plane. That plane cuts a quad in a segment, and
every channel between the segment's ends hits it. So no ray is ever tested against a quad that it misses.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from carla_rl.jit import Fields, inner, kernel
from carla_rl.sim.sensors.quads import FAR
from carla_rl.sim.sensors.view import View

MAX_ELEVATION = 89.999  # degrees; a ray must lie on one side of the sensor's axis
NEAREST = 1e-6  # to that axis, m

_NO_HIT = np.float32(np.inf)
_UNIFORM_BITS = 24
_DROP_BITS = 16  # of a random number, for each ray's general drop-off
_RAYS_PER_NUMBER = 64 // _DROP_BITS


class Beams(NamedTuple):
    """The rays of one measurement: each channel at each azimuth. A ray's number is `column * channels + channel`."""

    elevations: np.ndarray  # radians, from the top channel down
    azimuths: np.ndarray  # radians from -π to π, in the order fired; above 0 is to the right
    range: float  # m

    @property
    def size(self) -> int:
        return len(self.elevations) * len(self.azimuths)


class Losses(NamedTuple):
    """The defaults are those of CARLA's attributes."""

    general_rate: float = 0.45  # the share of all rays that is dropped
    attenuation: float = 0.004  # a return's intensity is exp(-attenuation * distance)
    intensity_limit: float = 0.8  # only returns of at most this intensity are dropped for being faint
    zero_intensity: float = 0.4  # the share of them that is dropped at intensity 0
    noise: float = 0.0  # the standard deviation of the distance, m


NO_LOSSES = Losses(general_rate=0.0, attenuation=0.0)


class Hits(NamedTuple):
    """Both are (sensors, columns, channels)."""

    distances: np.ndarray  # float32; infinite where a ray hit nothing
    quads: np.ndarray  # int32: counted through all the view's layers


class Clouds(NamedTuple):
    """The points of a batch of sensors, one sensor's after another, each in the order of its rays."""

    points: np.ndarray  # float32 (points, 3) in the sensor's frame: ahead, right and up
    rays: np.ndarray  # int32: the number of each one's ray
    bounds: np.ndarray  # where each sensor's begin, and where the last one's end


def elevations(channels: int, upper_fov: float, lower_fov: float) -> np.ndarray:
    """From limits in degrees. A single channel lies at the upper one."""
    return np.radians(np.linspace(upper_fov, lower_fov, channels).clip(-MAX_ELEVATION, MAX_ELEVATION))


def num_columns(points: float, channels: int) -> int:
    """For that many rays in a tick. As in Unreal, a half is rounded up."""
    return math.floor(points / channels + 0.5)


def azimuths(columns: int, start: float = 0.0, sweep: float = 360.0, horizontal_fov: float = 360.0) -> np.ndarray:
    """Of a tick that turns the lasers by `sweep` degrees. `start` is counted from the field of view's left edge."""
    return np.radians(np.fmod(start + sweep / columns * np.arange(columns), horizontal_fov) - horizontal_fov / 2)


class Scanner:
    """Casts one set of beams, from any poses."""

    def __init__(self, beams: Beams) -> None:
        self.beams = beams
        order = np.argsort(beams.azimuths, kind="stable")
        self._range = min(float(beams.range), FAR)
        self._channels = np.stack([np.cos(beams.elevations), np.sin(beams.elevations), np.tan(beams.elevations)])
        self._columns = np.stack([np.cos(beams.azimuths), np.sin(beams.azimuths)])
        self._rays = self._channels, self._columns, beams.azimuths[order], order

    def cast(self, view: View) -> Hits:
        shape = len(view.poses), len(self.beams.azimuths), len(self.beams.elevations)
        hits = Hits(np.full(shape, _NO_HIT), np.empty(shape, np.int32))
        first_quad = 0
        for layer in view.layers:
            _cast(tuple(hits), view.poses, self._rays, tuple(layer), first_quad, self._range, np.empty((4, 3)))
            first_quad += len(layer.corners)
        return hits

    def clouds(self, hits: Hits, losses: Losses, seeds: np.ndarray) -> Clouds:
        """`seeds` is uint64 (sensors,), and decides which rays are dropped, and the noise."""
        rates = tuple(map(float, losses))
        return Clouds(*_clouds(hits.distances, self._channels, self._columns, self._range, rates, seeds))


@inner
def _cast(
    hits: Fields, poses: np.ndarray, rays: Fields, layer: Fields, first_quad: int, far: float, corners: np.ndarray
) -> None:
    """Shortens the rays that hit one of a layer's quads. `corners` is room for one quad in the sensor's frame."""
    quads, _, items, slices, is_backdrop = layer
    channels, columns, sorted_azimuths, order = rays
    cosines = channels[0]
    sines = channels[1]
    slopes = channels[2]
    for sensor in range(len(poses)):
        pose = poses[sensor]
        distances = hits[0][sensor]
        hit_quads = hits[1][sensor]
        for quad in items[slices[sensor, 0] : slices[sensor, 1]]:
            if _is_beyond(quads, quad, pose, far):
                continue
            for corner in range(4):
                x = quads[quad, corner, 0] - pose[0, 3]
                y = quads[quad, corner, 1] - pose[1, 3]
                z = quads[quad, corner, 2] - pose[2, 3]
                for axis in range(3):
                    corners[corner, axis] = x * pose[0, axis] + y * pose[1, axis] + z * pose[2, axis]
            if _is_under(corners, slopes[-1]):
                continue
            first, count = _columns_over(corners, sorted_azimuths)
            top = bottom = 0
            for place in range(first, first + count):
                column = order[place - len(order) if place >= len(order) else place]
                far_out, far_up, near_out, near_up = _cut(corners, columns[0, column], columns[1, column])
                if far_out <= NEAREST:
                    continue
                length_out = far_out - near_out
                length_up = far_up - near_up
                if near_out < NEAREST:  # the segment goes on behind the sensor
                    near_up += (NEAREST - near_out) / length_out * length_up
                    near_out = NEAREST
                top = _count_above(slopes, max(far_up / far_out, near_up / near_out), top)
                bottom = _count_above(slopes, min(far_up / far_out, near_up / near_out), bottom)

                moment = far_out * length_up - far_up * length_out
                for channel in range(np.uint64(top), np.uint64(bottom)):  # unsigned, so that the loop is vectorised
                    across = cosines[channel] * length_up - sines[channel] * length_out
                    distance = np.float32(moment) / np.float32(across)
                    so_far = distances[column, channel]
                    is_hit = (distance > 0) & (distance < so_far) & ((so_far == _NO_HIT) | (not is_backdrop))
                    distances[column, channel] = distance if is_hit else so_far
                    hit_quads[column, channel] = np.int32(first_quad + quad) if is_hit else hit_quads[column, channel]


@inner
def _is_beyond(quads: np.ndarray, quad: int, pose: np.ndarray, far: float) -> bool:
    """Whether the quad's bounding rectangle is out of range."""
    squared_distance = 0.0
    for axis in range(2):
        values = quads[quad, 0, axis], quads[quad, 1, axis], quads[quad, 2, axis], quads[quad, 3, axis]
        squared_distance += max(min(values) - pose[axis, 3], pose[axis, 3] - max(values), 0.0) ** 2
    return squared_distance > far * far


@inner
def _is_under(corners: np.ndarray, lowest_slope: float) -> bool:
    """Whether a quad lies in the blind cone under the lowest channel, as most of the sensor's own car does."""
    for corner in range(4):
        if corners[corner, 2] >= min(lowest_slope, 0.0) * math.hypot(corners[corner, 0], corners[corner, 1]):
            return False
    return True


@inner
def _columns_over(corners: np.ndarray, sorted_azimuths: np.ndarray) -> tuple[int, int]:
    """The first of the sorted columns that pass over a quad, and their number. They may wrap around."""
    reference = math.atan2(corners[0, 1], corners[0, 0])
    left = 0.0
    right = 0.0
    for corner in range(1, 4):
        cross = corners[0, 0] * corners[corner, 1] - corners[0, 1] * corners[corner, 0]
        dot = corners[0, 0] * corners[corner, 0] + corners[0, 1] * corners[corner, 1]
        angle = math.atan2(cross, dot)
        left = min(left, angle)
        right = max(right, angle)
    if right - left > 3.0 or math.hypot(corners[0, 0], corners[0, 1]) < NEAREST:  # it may surround the sensor's axis
        return 0, len(sorted_azimuths)
    start = (reference + left + math.pi) % math.tau - math.pi
    end = start + right - left
    first = _count_below(sorted_azimuths, start)
    if end > math.pi:
        return first, len(sorted_azimuths) - first + _count_below(sorted_azimuths, end - math.tau)
    return first, _count_below(sorted_azimuths, end) - first


@inner
def _count_below(sorted_values: np.ndarray, value: float) -> int:
    low = 0
    high = len(sorted_values)
    while low < high:
        middle = (low + high) // 2
        if sorted_values[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


@inner
def _cut(corners: np.ndarray, cos: float, sin: float) -> tuple[float, float, float, float]:
    """Where a column's plane cuts a quad: the distance from the axis and the height of the far end, and the near end.

    Both distances are below 0 if it does not.
    """
    far_out = near_out = -1.0
    far_up = near_up = 0.0
    num_ends = 0
    a = 3
    a_aside = corners[a, 1] * cos - corners[a, 0] * sin
    for b in range(4):
        b_aside = corners[b, 1] * cos - corners[b, 0] * sin
        if (a_aside > 0) != (b_aside > 0):
            fraction = a_aside / (a_aside - b_aside)
            x = corners[a, 0] + fraction * (corners[b, 0] - corners[a, 0])
            y = corners[a, 1] + fraction * (corners[b, 1] - corners[a, 1])
            near_out = x * cos + y * sin
            near_up = corners[a, 2] + fraction * (corners[b, 2] - corners[a, 2])
            if num_ends == 0:
                far_out = near_out
                far_up = near_up
            num_ends += 1
        a = b
        a_aside = b_aside
    if near_out > far_out:
        return near_out, near_up, far_out, far_up
    return far_out, far_up, near_out, near_up


@inner
def _count_above(slopes: np.ndarray, slope: float, guess: int) -> int:
    """How many channels point above a slope. The guess is the last column's count."""
    while guess > 0 and slopes[np.uint64(guess - 1)] <= slope:
        guess -= 1
    while guess < len(slopes) and slopes[np.uint64(guess)] > slope:
        guess += 1
    return guess


@inner
def _random_bits(seed: np.uint64, counter: int) -> np.uint64:
    """From the SplitMix64 generator, which can jump to any of its outputs."""
    bits = seed + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inner
def _uniform(seed: np.uint64, counter: int) -> float:
    """From 0 to below 1."""
    return int(np.int64(_random_bits(seed, counter) >> np.uint64(64 - _UNIFORM_BITS))) / (1 << _UNIFORM_BITS)


@inner
def _keep_rays(kept: np.ndarray, distances: np.ndarray, draws: np.ndarray, far: float, drop_below: int) -> int:
    """Lists the rays that hit something in range and were not dropped, and returns their number."""
    count = np.uint64(0)
    for ray in range(len(distances)):  # without a branch, which would be mispredicted half of the time
        kept[count] = ray
        count += np.uint64((distances[ray] <= far) & (draws[ray] >= drop_below))
    return int(np.int64(count))


@kernel
def _clouds(
    distances: np.ndarray, channels: np.ndarray, columns: np.ndarray, far: float, rates: Fields, seeds: np.ndarray
) -> Fields:
    losses = Losses(*rates)
    num_sensors, width, num_channels = distances.shape
    num_rays = width * num_channels
    points = np.empty((distances.size, 3), np.float32)
    rays = np.empty(distances.size, np.int32)
    bounds = np.zeros(num_sensors + 1, np.int64)
    kept = np.empty(num_channels + 1, np.uint32)
    numbers = np.empty(num_rays // _RAYS_PER_NUMBER + 1, np.uint64)
    draws = numbers.view(np.uint16)
    drop_below = round(min(losses.general_rate, 1.0) * (1 << _DROP_BITS))
    faint_from = math.inf if losses.intensity_limit < 1 else 0.0
    if losses.attenuation > 0 and losses.intensity_limit > 0:
        faint_from = -math.log(losses.intensity_limit) / losses.attenuation

    count = np.uint64(0)
    for sensor, seed in enumerate(seeds):
        for index in range(len(numbers)):
            numbers[index] = _random_bits(seed, index)
        for column in range(width):
            first_ray = column * num_channels
            cos = columns[0, column]
            sin = columns[1, column]
            for index in range(_keep_rays(kept, distances[sensor, column], draws[first_ray:], far, drop_below)):
                channel = kept[index]
                ray = first_ray + channel
                distance = float(distances[sensor, column, channel])
                if distance >= faint_from:
                    intensity = math.exp(-losses.attenuation * distance)
                    drop_rate = losses.zero_intensity * (1 - intensity / losses.intensity_limit)
                    if _uniform(seed, num_rays + ray) < drop_rate:
                        continue
                if losses.noise > 0:  # Box-Muller
                    radius = math.sqrt(-2 * math.log(1 - _uniform(seed, 2 * num_rays + ray)))
                    distance += losses.noise * radius * math.cos(math.tau * _uniform(seed, 3 * num_rays + ray))
                out = distance * channels[0, channel]
                points[count, 0] = out * cos
                points[count, 1] = out * sin
                points[count, 2] = distance * channels[1, channel]
                rays[count] = ray
                count += np.uint64(1)
        bounds[sensor + 1] = count
    return points[: bounds[-1]], rays[: bounds[-1]], bounds
