"""Fit the built-in car to a server's, and write a vehicle file that tasks can use.

It replaces the server's town with a wide test road, and drives about a minute of pedal and steering steps there.

example:
  carla-rl calibrate --server localhost:2000 --out mkz.toml
"""

from __future__ import annotations

import contextlib
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

from carla_rl import cli
from carla_rl.errors import CarlaRLError

POOR_FIT = 1.0  # m/s


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl calibrate", __doc__)
    add = parser.add_argument
    add("--server", metavar="HOST:PORT", required=True, help="a CARLA or lite server")
    add("--out", metavar="FILE", type=Path, required=True, help="the vehicle file to write")
    add("--blueprint", metavar="FILTER", default="vehicle.lincoln*", help="the car (default: vehicle.lincoln*)")
    return parser


def _check_out(path: Path) -> None:
    from carla_rl.sim.settings import VehicleConfig

    if path.exists():
        try:
            VehicleConfig.read(path)
        except CarlaRLError:
            raise CarlaRLError(f"{path} exists, and is not a vehicle file. Give --out another name.") from None
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    from carla_rl.files import write_bytes
    from carla_rl.fleet.selection import check_servers
    from carla_rl.sim import calibration
    from carla_rl.sim.carla.address import Server
    from carla_rl.sim.carla.simulator import CarlaSimulator
    from carla_rl.sim.labels import SIMULATORS
    from carla_rl.sim.scene import ActorCounts
    from carla_rl.sim.settings import VehicleConfig

    server = Server.parse(flags.server)
    out = flags.out.expanduser()
    _check_out(out)
    check_servers([server], print)
    with tempfile.TemporaryDirectory() as folder:
        (pad := Path(folder, "Pad.xodr")).write_text(calibration.PAD)
        with contextlib.closing(CarlaSimulator(server, str(pad), "", flags.blueprint, ActorCounts())) as simulator:
            source = f"{flags.blueprint} on the {SIMULATORS[simulator.name]} at {server}"
            print(f"Driving {source}.", flush=True)
            programme, check = (
                calibration.Record(simulator.town, trials, [calibration.drive(simulator, each) for each in trials])
                for trials in (calibration.PROGRAMME, calibration.CHECK)
            )
    car = programme.fit()
    lines = [f"{'Error (root mean square)':34}{'before':>8}{'after':>8}"]
    for name, record in (("fitted steps", programme), ("held-out drives", check)):
        for unit, before, after in zip(
            ("speed, m/s", "yaw rate, rad/s"), *map(record.errors, (VehicleConfig(), car)), strict=True
        ):
            lines.append(f"{f'{name}: {unit}':34}{before:8.3f}{after:8.3f}")
    write_bytes(out, ("".join(f"# {line}\n" for line in (f"Fitted to {source}.", *lines)) + car.as_toml()).encode())
    print("\n".join(lines))
    print(", ".join(f"{name} {value:g}" for name, value in car.as_dict().items()))
    if check.errors(car).speed > POOR_FIT:
        print("The fit is poor: the built-in model cannot take this car's shape. Set task.randomise when you train.")
    print(
        f"Wrote {out}. Train with it: python -m carla_rl.train --task Curve --set {shlex.quote(f'task.vehicle={out}')}"
    )
    return 0


if __name__ == "__main__":
    cli.run(main)
