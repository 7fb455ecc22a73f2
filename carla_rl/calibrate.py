"""Fit the built-in car to a server's, and write a vehicle file that tasks can use.

It replaces the server's town with a wide test road, and drives about a minute of pedal and steering steps there.

example:
  carla-rl calibrate --server localhost:2000 --out mkz.toml
"""

from __future__ import annotations

import contextlib
import functools
import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from carla_rl import cli
from carla_rl.errors import CarlaRLError
from carla_rl.files import check_output, holds_data, make_output_folder, message_stream, write_output

if TYPE_CHECKING:  # the rest is imported where it is used, so that --help is quick
    from carla_rl.sim.calibration import Measurements
    from carla_rl.sim.carla.address import ServerAddress
    from carla_rl.sim.config import VehicleConfig

POOR_FIT = 1.0  # the root mean square of the speed error, m/s


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl calibrate", __doc__)
    add = parser.add_argument
    add("--server", metavar="HOST:PORT", required=True, help="a CARLA or lite server")
    add("--out", metavar="FILE", type=cli.path, required=True, help="the vehicle file to write")
    add("--blueprint", metavar="FILTER", default="vehicle.lincoln*", help="the car (default: vehicle.lincoln*)")
    return parser


def _check_output_path(path: Path) -> None:
    """Fails before any driving if the file cannot be written, or would overwrite something else."""
    from carla_rl.sim.config import VehicleConfig

    make_output_folder(path.parent)
    check_output(path)
    if holds_data(path):
        try:
            VehicleConfig.read(path)
        except CarlaRLError:
            raise CarlaRLError(f"{path} exists, and is not a vehicle file. Give --out another name.") from None


def _measure(
    server: ServerAddress, blueprint: str, say: Callable[[str], None]
) -> tuple[str, Measurements, Measurements]:
    """Drives the server's car. Returns a description of it, the measurements to fit, and the held-out ones."""
    from carla_rl.sim import calibration
    from carla_rl.sim.carla.simulator import CarlaSimulator
    from carla_rl.sim.labels import SIMULATOR_LABELS
    from carla_rl.sim.scene import ActorCounts

    with tempfile.TemporaryDirectory() as folder:
        road_file = Path(folder, "Pad.xodr")
        road_file.write_text(calibration.TEST_ROAD)
        simulator = CarlaSimulator(
            server, town=str(road_file), preferred_town="", blueprint=blueprint, actor_counts=ActorCounts()
        )
        with contextlib.closing(simulator):
            description = f"{blueprint} on the {SIMULATOR_LABELS[simulator.name]} at {server}"
            say(f"Driving {description}.")
            fit_data = calibration.measure(simulator, calibration.FIT_MANOEUVRES)
            held_out_data = calibration.measure(simulator, calibration.HELD_OUT_MANOEUVRES)
    return description, fit_data, held_out_data


def _error_table(fitted: VehicleConfig, fit_data: Measurements, held_out_data: Measurements) -> list[str]:
    """The lines of a table of the built-in car's errors, before and after the fit."""
    from carla_rl.sim.config import VehicleConfig

    lines = [f"{'Error (root mean square)':34}{'before':>8}{'after':>8}"]
    for name, data in (("fitted steps", fit_data), ("held-out drives", held_out_data)):
        errors_before = data.rms_errors(VehicleConfig())
        errors_after = data.rms_errors(fitted)
        for quantity, before, after in zip(("speed, m/s", "yaw rate, rad/s"), errors_before, errors_after, strict=True):
            label = f"{name}: {quantity}"
            lines.append(f"{label:34}{before:8.3f}{after:8.3f}")
    return lines


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    from carla_rl.fleet.selection import check_servers
    from carla_rl.sim.carla.address import ServerAddress

    server = ServerAddress.parse(flags.server)
    out = flags.out
    _check_output_path(out)
    say = functools.partial(print, file=message_stream(out), flush=True)
    check_servers([server], say)
    description, fit_data, held_out_data = _measure(server, flags.blueprint, say)
    fitted = fit_data.fit()
    table = _error_table(fitted, fit_data, held_out_data)

    header = "".join(f"# {line}\n" for line in [f"Fitted to {description}.", *table])
    write_output(out, (header + fitted.as_toml()).encode())

    say("\n".join(table))
    say(", ".join(f"{name} {value:g}" for name, value in fitted.as_dict().items()))
    if held_out_data.rms_errors(fitted).speed > POOR_FIT:
        say("The fit is poor: the built-in model cannot match this car. Set task.randomise when you train.")
    override = shlex.quote(f"task.vehicle={out}")
    say(f"Wrote {out}. Train with it: python -m carla_rl.train --task Curve --set {override}")
    return 0


if __name__ == "__main__":
    cli.run(main)
