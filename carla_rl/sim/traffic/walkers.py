"""Walkers stroll along the pavements, and now and then cross the road when the cars on it could stop."""

from __future__ import annotations

import math

import numpy as np

from carla_rl.jit import inner, kernel

WALKER = np.dtype(
    [(name, "f8") for name in ("pace", "side", "stalled")] + [(name, "i8") for name in ("came", "node", "mode", "luck")]
)
"""It goes from node `came` to `node`, keeping `side` of the pavement's room to its right. `stalled` is the seconds
for which it has got nowhere."""

STROLLING, AT_KERB, CROSSING = range(3)
ARRIVED = 0.5
PATIENCE = 6.0  # seconds, after which a walker who gets nowhere gives up and turns round
REACTION, BRAKING = 1.0, 3.0  # what a walker expects of a car
ELBOW = 0.5  # the least room that a walker leaves to a car


@kernel
def walk(
    bodies: np.ndarray,
    walkers: np.ndarray,
    first: int,
    nodes: np.ndarray,
    chance: float,
    seconds: float,
    controls: np.ndarray,
    crossing: np.ndarray,
    vehicle_kind: int,
) -> None:
    """Writes the controls of the walkers, who start at slot `first`, and marks those who cross. `chance` is that of
    wanting to cross at a node."""
    cars = np.empty(bodies.shape[1], np.int64)
    for world in range(len(bodies)):
        count = 0
        for slot in range(bodies.shape[1]):
            if bodies[world, slot].kind == vehicle_kind:
                cars[count] = slot
                count = count + 1
        for n in range(walkers.shape[1]):
            walker = walkers[world, n]
            body = bodies[world, first + n]
            if body.kind == 0:
                crossing[world, first + n] = False
                continue
            dx, dy = _to_node(nodes, walker.came, walker.node, walker.side, body.x, body.y)
            walker.stalled = walker.stalled + seconds if math.hypot(body.vx, body.vy) < 0.2 else 0.0
            if walker.stalled > PATIENCE:
                walker.stalled = 0.0
                if walker.mode != AT_KERB:
                    walker.came, walker.node = walker.node, walker.came
                else:
                    walker.mode, walker.node = STROLLING, walker.came
            elif math.hypot(dx, dy) < ARRIVED:
                node = nodes[walker.node]
                walker.luck = walker.luck * 48271 % 2147483647
                if walker.mode == STROLLING and node.across >= 0 and walker.luck < chance * 2147483647:
                    walker.mode = AT_KERB
                    onward = node.across
                else:
                    to_a = walker.came == node.b or (walker.came != node.a and walker.luck % 2 == 0)
                    walker.mode = STROLLING
                    onward = node.a if (to_a and node.a >= 0) or node.b < 0 else node.b
                walker.came, walker.node = walker.node, onward if onward >= 0 else walker.node
            dx, dy = _to_node(nodes, walker.came, walker.node, walker.side, body.x, body.y)
            distance = math.hypot(dx, dy) + 1e-9
            speed = walker.pace
            if walker.mode == AT_KERB and _safe(bodies[world], cars[:count], body.x, body.y, body.z, dx, dy):
                walker.mode = CROSSING
                walker.stalled = 0.0
            x = body.x + ELBOW * dx / distance
            y = body.y + ELBOW * dy / distance
            if walker.mode == AT_KERB or (walker.mode == CROSSING and _hit(bodies[world], cars[:count], x, y, body.z)):
                speed = 0.0
            control = controls[world, first + n]
            control[0] = min(speed, distance / seconds)
            control[1] = math.atan2(dy, dx)
            crossing[world, first + n] = walker.mode == CROSSING


@inner
def _to_node(nodes: np.ndarray, came: int, to: int, side: float, x: float, y: float) -> tuple[float, float]:
    node = nodes[to]
    dx = node.x - nodes[came].x
    dy = node.y - nodes[came].y
    shift = side * node.room / (math.hypot(dx, dy) + 1e-9)
    return node.x - shift * dy - x, node.y + shift * dx - y


@inner
def _safe(bodies: np.ndarray, cars: np.ndarray, x: float, y: float, z: float, dx: float, dy: float) -> bool:
    """Whether every car could stop before the way from (x, y) to (x + dx, y + dy), and none stands on it."""
    length = math.hypot(dx, dy) + 1e-9
    for slot in cars:
        car = bodies[slot]
        along = ((car.x - x) * dx + (car.y - y) * dy) / length
        across = ((car.y - y) * dx - (car.x - x) * dy) / length
        closing = max(-(car.vy * dx - car.vx * dy) / length * math.copysign(1.0, across), 0.0)
        needed = car.half_length + 1.5 + closing * REACTION + closing * closing / (2 * BRAKING)
        bend = 0.3 * abs(across)  # the road may curve
        if abs(across) < needed and -bend < along < length + bend and abs(car.z - z) < 3:
            return False
    return True


@inner
def _hit(bodies: np.ndarray, cars: np.ndarray, x: float, y: float, z: float) -> bool:
    """Whether a car is at (x, y), or will be in a moment."""
    for slot in cars:
        car = bodies[slot]
        dx = x - car.x
        dy = y - car.y
        if abs(dx) < 15 and abs(dy) < 15 and abs(car.z - z) < 3:
            cos = math.cos(car.yaw)
            sin = math.sin(car.yaw)
            speed = math.hypot(car.vx, car.vy)
            along = dx * cos + dy * sin
            across = abs(dy * cos - dx * sin)
            beside = -car.half_length - ELBOW < along < car.half_length + ELBOW + 0.6 * speed
            if beside and across < car.half_width + ELBOW:
                return True
    return False
