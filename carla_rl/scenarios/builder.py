"""What a scenario type describes its scenario to: cues, and the six parts."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple, NoReturn, get_args

import numpy as np

from carla_rl.errors import CarlaRLError, unknown
from carla_rl.roads.graph import SPACING
from carla_rl.roads.leaderboard.smooth import speed_limit
from carla_rl.roads.routes import Route
from carla_rl.scenarios.junctions import Arm, Junction
from carla_rl.scenarios.runtime import actors, cues
from carla_rl.scenarios.runtime.actors import Pace
from carla_rl.scenarios.runtime.background import START_UP
from carla_rl.scenarios.runtime.criteria import FIRST_LIMIT
from carla_rl.scenarios.runtime.cues import Condition, Effect
from carla_rl.scenarios.waypoints import CannotPlace, Path, Pose, Waypoint
from carla_rl.sim.models import MODEL_NUMBERS, MODELS
from carla_rl.sim.scene import BodyKind, Light
from carla_rl.sim.traffic.network import network_of

Colour = Literal["red", "yellow", "green"]

TRIGGER_RADIUS = 2.0  # m
MAX_START_DISTANCE = 15.0  # along the route, of a scenario that moves the ego's start, m
CLOSE_BEHIND = 40.0  # from one junction to the next, m
CONFLICT_DISTANCE = 1.5  # between two ways that meet, m
CAR_ACCELERATION = 4.0  # m/s²
PULLING_AWAY = 3.0  # that of a car which CARLA's BasicAgent drives
_ANY = {"car": actors.ANY_CAR, "bicycle": actors.ANY_BICYCLE}
_DRAWN = {"walker": BodyKind.WALKER, "emergency": BodyKind.EMERGENCY}


class Cue(NamedTuple):
    """A moment in a scenario. It comes once, and lasts."""

    number: int


class Actor(NamedTuple):
    """Something that a scenario has placed or sent."""

    source: int


@dataclasses.dataclass(frozen=True)
class Pacing:
    """A mover's speed for its first `metres`: `factor` times the ego's, plus `extra` m/s.

    Unless it `adapts`, that is the speed that the ego has at first. With `meet`, the mover first paces itself to be
    `meet[0]` metres along its path as the ego is `meet[1]` metres along its route.
    """

    metres: float = math.inf
    factor: float = 1.0
    extra: float = 0.0
    adapts: bool = False
    meet: tuple[float, float] | None = None


BUILT = Cue(cues.BUILT)
STARTED = Cue(cues.STARTED)
NEVER = Cue(cues.NEVER)


class Scenario:
    """One scenario on one route. Distances are in metres, speeds in m/s, angles in radians, and offsets to the right.

    `trigger` is the Waypoint at which it starts, and `rng` its own random numbers. The cue `started` fires when the ego
    is at the trigger, and `built` well before. Whatever it adds vanishes when it ends.
    """

    built = BUILT
    started = STARTED

    def __init__(
        self,
        route: Route,
        junctions: Sequence[Junction],
        trigger: Waypoint,
        s: float,
        rng: np.random.Generator,
        signs: np.ndarray | None = None,
    ) -> None:
        """`s` is the trigger's distance along the route. `signs` are its SPEED_SIGNs, if the traffic goes by those."""
        self.trigger = trigger
        self.rng = rng
        self._route = route
        self._junctions = junctions
        self._s = s
        self._signs = signs
        self._cues: list[tuple[Any, ...]] = []
        self._sources: list[dict[str, float]] = []
        self._paths: list[np.ndarray] = []
        self._effects: list[tuple[Any, ...]] = []
        self._ending: tuple[int, bool, int] | None = None
        self._ego_start: Pose | None = None
        self._notes: list[str] = []
        self._cue(Condition.NOTHING, BUILT)
        self._cue(Condition.PROGRESS, BUILT, value=s - TRIGGER_RADIUS)

    # The site

    @property
    def speed_limit(self) -> float:
        """At the trigger."""
        return speed_limit(self.trigger.town, self.trigger.lane, self.trigger.s)

    def traffic_speed(self, metres: float = 0.0) -> float:
        """What other cars aim at when the ego is that far past the trigger."""
        if self._signs is None:
            return self.speed_limit
        passed = self._signs["limit"][self._signs["s"] <= self._s + metres]
        return float(passed[-1]) if len(passed) else FIRST_LIMIT

    def next_junction(self, among: Container[int] | None = None, signalized: bool = False) -> Junction:
        """The first that the route leaves after the trigger, of all or `among` these ids.

        One close behind it is taken instead if the route starts in the first, or that lacks the lights that are wanted.
        """
        ahead = [each for each in self._junctions if each.leave > self._s + TRIGGER_RADIUS]
        ahead = [each for each in ahead if among is None or each.id in among]
        if not ahead:
            raise CannotPlace("the route has no junction after its trigger")
        for junction in ahead:
            is_close = junction.enter < ahead[0].leave + CLOSE_BEHIND
            if is_close and junction.enter > 0 and (junction.light >= 0 or not signalized):
                return junction
        return ahead[0]

    def conflicting_way(self, junction: Junction, arm: Arm, turn: float = 0.0) -> tuple[list[Waypoint], float]:
        """That arm's entries and that turn. Without that arm: another way, on which traffic meets the ego."""
        if junction.has_arm(arm):
            return junction.entries(arm), turn
        inside = self._route.points[int(junction.enter / SPACING) : int(junction.leave / SPACING) + 1]
        for other_turn, entry in itertools.product((0.0, -math.pi / 2, math.pi / 2), junction.entries()):
            way = junction.way(entry, 1, 1, other_turn).points[:, None]
            if np.hypot(way["x"] - inside["x"], way["y"] - inside["y"]).min() < CONFLICT_DISTANCE:
                self.adapt(f"the junction has no {arm} arm, so the traffic comes from the {junction.arm_of(entry)} one")
                return [entry], other_turn
        raise CannotPlace(f"no lane enters the junction from the {arm} side, and none from another meets the route")

    def adapt(self, note: str) -> None:
        """Records that the road lacks something for which the Leaderboard would skip it, and what stands in."""
        self._notes.append(note)

    def skip(self, reason: str) -> NoReturn:
        """Gives up this place. The generator tries another, and a file's route is driven without the scenario."""
        raise CannotPlace(reason)

    def straight_path(self, start: Waypoint | Pose, metres: float) -> Path:
        """Along its heading, whatever the lanes do."""
        return Path.straight(_pose_of(start), _finite(metres))

    def along_route(self, place: Waypoint | Pose) -> float:
        """How far along the route the nearest point to this place is, from the trigger on."""
        pose = _pose_of(place)
        first = int(self._s / SPACING)
        points = self._route.points[first : first + int(1000 / SPACING)]
        squared = (points["x"] - pose.x) ** 2 + (points["y"] - pose.y) ** 2
        return (first + int(squared.argmin())) * SPACING

    # Cues. Each waits for the cue `after` first.

    def near(self, what: Waypoint | Pose | Actor, metres: float, seconds: float = 0.0, after: Cue = STARTED) -> Cue:
        """The ego is within `metres` of it in a straight line, or within `seconds` at its present speed."""
        if isinstance(what, Actor):
            return self._cue(Condition.NEAR_ACTOR, after, what.source, value=metres, seconds=seconds)
        return self._cue(Condition.NEAR_POINT, after, value=metres, seconds=seconds, pose=_pose_of(what))

    def passed(self, what: Waypoint | Pose | Actor | Junction, after: Cue = STARTED) -> Cue:
        """The ego has got past it."""
        if isinstance(what, Actor):
            return self._cue(Condition.EGO_AHEAD, after, what.source)
        s = what.leave if isinstance(what, Junction) else self.along_route(what)
        return self._cue(Condition.PROGRESS, after, value=s)

    def overtaken(self, actor: Actor, after: Cue = STARTED) -> Cue:
        """The actor is ahead of the ego."""
        return self._cue(Condition.ACTOR_AHEAD, after, _source_of(actor))

    def driven(self, metres: float, actor: Actor | None = None, after: Cue = STARTED) -> Cue:
        """The ego has gone that far since `after`; or the actor has, or is at the end of its path."""
        if actor is None:
            return self._cue(Condition.EGO_DROVE, after, value=metres)
        return self._cue(Condition.ACTOR_DROVE, after, _source_of(actor), value=metres)

    def wait(self, seconds: float, after: Cue = STARTED) -> Cue:
        return self._cue(Condition.NOTHING, after, delay=seconds)

    def either(self, *options: Cue) -> Cue:
        """The first of these."""
        cue = options[0]
        for option in options[1:]:
            cue = self._cue(Condition.EITHER, cue, _number_of(option))
        return cue

    def _cue(
        self,
        condition: Condition,
        after: Cue,
        other: int = -1,
        *,
        delay: float = 0.0,
        value: float = 0.0,
        seconds: float = 0.0,
        pose: Pose | None = None,
    ) -> Cue:
        if len(self._cues) == cues.MAX_CUES:
            raise CarlaRLError(f"a scenario may have {cues.MAX_CUES} cues. Use fewer, or split it in two.")
        x, y = pose[:2] if pose else (0.0, 0.0)
        self._cues.append((condition, _number_of(after), other, *map(_finite, (delay, value, seconds, x, y))))
        return Cue(len(self._cues) - 1)

    # The six parts

    def place(
        self,
        model: str,
        where: Waypoint | Pose,
        right: float = 0.0,
        turn: float = 0.0,
        start: Cue = STARTED,
        stop: Cue = NEVER,
    ) -> Actor:
        """Something that stands still. `model` is a blueprint, or "car", "bicycle", "walker", "emergency" or "door"."""
        pose = _pose_of(where).moved(right=right, turn=turn)
        path = Path(np.array([pose], actors.PATH_POINT))
        return self._source(model, path, appear=_number_of(start), stop=_number_of(stop))

    def mover(
        self,
        model: str,
        path: Path,
        speed: float,
        go: Cue = STARTED,
        *,
        start: Cue = STARTED,
        acceleration: float = math.inf,
        brakes: bool = False,
        stays: bool = False,
        pacing: Pacing | None = None,
    ) -> Actor:
        """One actor that appears at `start`, and follows a path from the cue `go`.

        It ignores everybody unless it `brakes` for what is on its path, and vanishes at the end unless it `stays`.
        """
        if not speed > 0:
            raise CannotPlace(f"the speed of a mover must be above 0, not {speed:g}")
        fields: dict[str, float] = {"appear": _number_of(start), "go": _number_of(go)}
        fields |= {"brakes": brakes, "vanishes": not stays}
        if pacing:
            pace = Pace.MATCH if pacing.adapts else Pace.KEEP
            fields["pace"] = Pace.ARRIVE if pacing.meet else pace
            fields["meet_s"], fields["meet_ego_s"] = pacing.meet or (0.0, 0.0)
            fields |= {"paced_until": pacing.metres, "pace_factor": pacing.factor, "pace_extra": pacing.extra}
        return self._source(model, path, speed=speed, acceleration=min(acceleration, 1e6), **fields)

    def flow(
        self,
        path: Path,
        speed: float,
        gaps: tuple[float, float],
        *,
        model: str = "car",
        start: Cue = STARTED,
        filled: bool = False,
        from_rest: bool = False,
        brakes: bool = False,
        brakes_within: float = math.inf,
    ) -> None:
        """Actors at a steady speed, whose centres are uniformly from `gaps[0]` to `gaps[1]` apart.

        A `filled` flow starts with actors along all its path. An actor that starts `from_rest` stands for 2 s first,
        which widens the gap ahead of it. Unless it `brakes`, a flow ignores everybody until one of its actors has
        collided, and the background keeps off its lanes. It brakes only for what has its centre no more than
        `brakes_within` metres beside its path.
        """
        if not (speed > 0 and max(gaps) > 0):
            raise CannotPlace(f"a flow needs a speed and gaps above 0, not {speed:g} and {gaps}")
        appear = _number_of(start)
        fields = {"appear": appear, "go": appear, "is_filled": filled, "brakes": brakes, "vanishes": True}
        motion = {"speed": speed, "start_speed": speed, "acceleration": CAR_ACCELERATION}
        motion["brakes_within"] = brakes_within
        if from_rest:
            motion |= {"start_speed": 0.0, "start_up": START_UP, "acceleration": PULLING_AWAY}
        self._source(model, path, min_gap=min(gaps), max_gap=max(gaps), **motion, **fields)
        if not brakes:
            self.background(start, empty=[path])

    def hold_lights(
        self, junction: Junction, colours: Mapping[Arm, Colour], start: Cue = STARTED, stop: Cue = NEVER
    ) -> None:
        """Holds the lights of the named arms at these colours, and the junction's others at red."""
        for arm, colour in colours.items():
            for kind, name, valid in (("arm", arm, get_args(Arm)), ("colour", colour, get_args(Colour))):
                if name not in valid:
                    raise CarlaRLError(unknown(kind, str(name), valid))
        for line, arm in junction.stop_lines().items():
            self._effect(Effect.HOLD_LIGHT, start, stop, line, Light[colours.get(arm, "red").upper()])

    def background(
        self,
        start: Cue = STARTED,
        stop: Cue = NEVER,
        *,
        clear_ahead: float | None = None,
        clear_to: float | None = None,
        empty: Iterable[Path] = (),
        approach: Junction | None = None,
        junction: Junction | None = None,
        stop_entries: bool = False,
        hold_back: bool = False,
        stop_front: bool = False,
        stop_back: bool = False,
        speed_cap: float | None = None,
        spacing: float | None = None,
        oncoming_spacing: float | None = None,
        extra_space: float | None = None,
        allow_oncoming: bool = False,
    ) -> None:
        """Edits the background traffic from `start` until `stop`. docs/scenarios.md explains each edit."""
        link_of_lane = network_of(self.trigger.town).link_of_lane
        for link in sorted({int(link_of_lane[lane]) for path in empty for lane in path.lanes} - {-1}):
            self._effect(Effect.CLOSE_LINK, start, stop, link)
        if clear_ahead is not None:
            self._effect(Effect.CLEAR_AHEAD, start, stop, 0, self._s + clear_ahead)
        if clear_to is not None:
            self._effect(Effect.CLEAR_AHEAD, start, stop, 1, clear_to)
        if approach is not None:
            self._effect(Effect.CLEAR_AHEAD, start, stop, 1, approach.leave)
        if junction is not None:
            self._effect(Effect.EMPTY_JUNCTION, start, stop, junction.id)
        switches = {
            Effect.STOP_ENTRIES: stop_entries,
            Effect.HOLD_BACK: hold_back or approach is not None,
            Effect.STOP_FRONT: stop_front,
            Effect.STOP_BACK: stop_back,
            Effect.ALLOW_ONCOMING: allow_oncoming,
        }
        values = {
            Effect.CAP_SPEED: speed_cap,
            Effect.SPACE_ROAD: spacing,
            Effect.SPACE_ONCOMING: oncoming_spacing,
            Effect.EXTRA_SPACE: extra_space,
        }
        for effect, is_on in switches.items():
            if is_on:
                self._effect(effect, start, stop)
        for effect, value in values.items():
            if value is not None:
                self._effect(effect, start, stop, value=value)

    def noise(self, throttle: float, steer: float, start: Cue = STARTED, stop: Cue = NEVER) -> None:
        """Adds normal noise with these means to the ego's controls."""
        self._effect(Effect.NOISE, start, stop, value=throttle, other=steer)

    # Its start and its end

    def start_ego(self, pose: Waypoint | Pose) -> None:
        """The ego starts there instead of at its route's first point."""
        if self._s > MAX_START_DISTANCE:
            raise CannotPlace("it moves the ego's start, so its trigger must be at the start of the route")
        self._ego_start = _pose_of(pose)

    def end(self, cue: Cue, times_out: bool = False, yield_to: Actor | None = None) -> None:
        """It ends at this cue. It is an infraction if it `times_out` after 240 s, or if `yield_to` is still behind."""
        self._ending = _number_of(cue), bool(times_out), -1 if yield_to is None else _source_of(yield_to)

    def _effect(
        self, kind: Effect, start: Cue, stop: Cue, index: int = 0, value: float = 0.0, other: float = 0.0
    ) -> None:
        self._effects.append((kind, _number_of(start), _number_of(stop), index, float(value), _finite(other)))

    def _source(self, model: str, path: Path, **fields: float) -> Actor:
        if len(self._sources) == actors.MAX_SOURCES:
            raise CannotPlace(f"it would need more than {actors.MAX_SOURCES} props, movers and flows")
        _check(path, Path, "a path, such as `scenario.trigger.path(50)`")
        defaults = {"go": cues.NEVER, "stop": cues.NEVER, "spacing": path.spacing, "model": self._model_number(model)}
        defaults["brakes_within"] = math.inf
        self._sources.append({name: float(value) for name, value in (defaults | fields).items()})
        self._paths.append(path.points)
        return Actor(len(self._sources) - 1)

    def _model_number(self, model: str) -> int:
        if model in _DRAWN:
            numbers = [number for number, each in enumerate(MODELS) if each.kind == _DRAWN[model]]
            return numbers[self.rng.integers(len(numbers))]
        numbers_by_name = MODEL_NUMBERS | _ANY
        if model not in numbers_by_name:
            raise CarlaRLError(unknown("model", str(model), [*numbers_by_name, *_DRAWN]))
        return numbers_by_name[model]


class Script(NamedTuple):
    """What a type has made of one Scenario."""

    trigger: float  # metres along the route
    cues: list[tuple[Any, ...]]  # CUEs
    sources: list[dict[str, float]]  # fields of SOURCEs
    paths: list[np.ndarray]  # one for each
    effects: list[tuple[Any, ...]]  # EFFECTs
    end: int
    times_out: bool
    must_pass: int
    ego_start: Pose | None
    notes: list[str]


def script_of(scenario: Scenario) -> Script:
    if scenario._ending is None:
        raise CarlaRLError("it never says when it ends. Call `scenario.end` with a cue")
    end, times_out, must_pass = scenario._ending
    parts = scenario._cues, scenario._sources, scenario._paths, scenario._effects
    return Script(scenario._s, *parts, end, times_out, must_pass, scenario._ego_start, scenario._notes)


def _pose_of(place: Waypoint | Pose) -> Pose:
    _check(place, (Waypoint, Pose), "a waypoint or a pose, such as `scenario.trigger.ahead(30)`")
    return place.pose if isinstance(place, Waypoint) else place


def _number_of(cue: Cue) -> int:
    _check(cue, Cue, "a cue, such as `scenario.wait(5)`")
    return cue.number


def _source_of(actor: Actor) -> int:
    _check(actor, Actor, "an actor, as `scenario.place` and `scenario.mover` return")
    return actor.source


def _finite(value: float) -> float:
    _check(value, Real, "a number")
    if not math.isfinite(value):
        raise CarlaRLError(f"it gives {value} where a finite number is needed.")
    return value


def _check(value: object, kind: type | tuple[type, ...], wanted: str) -> None:
    """A user's mistake is refused in the call that has it, so that the message can name its line."""
    if not isinstance(value, kind):
        given = repr(value) if isinstance(value, (Real, str)) else f"a value of the type {type(value).__name__}"
        raise CarlaRLError(f"it gives {given} in place of {wanted}.")
