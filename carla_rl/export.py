"""Write a policy as an ONNX model, which runs on raw observations without torch or carla_rl.

example:
  carla-rl export runs/Straight-20260101-120000 --onnx straight.onnx
"""

from __future__ import annotations

from collections.abc import Sequence

from carla_rl import cli
from carla_rl.errors import CarlaRLError
from carla_rl.files import check_output, holds_data, make_output_folder, message_stream, write_output


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl export", __doc__)
    parser.add_argument("policy", metavar="RUN|POLICY", help="a run (its best policy) or a policy file")
    parser.add_argument("--onnx", metavar="FILE", type=cli.path, required=True, help="the file to write")
    cli.add_trust_flag(parser)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    path = flags.onnx
    if path.is_dir() or (holds_data(path) and ".onnx" not in (path.suffix.lower(), path.resolve().suffix.lower())):
        raise CarlaRLError(f"{path} exists and is no .onnx file. Give --onnx a name such as policy.onnx.")
    make_output_folder(path.parent)
    check_output(path)

    # Imported late, so that --help and a bad flag do not wait for torch.
    from carla_rl.agents.policy.onnx_export import to_onnx
    from carla_rl.agents.policy.policy import decode_policy
    from carla_rl.runs.policy_files import read_policy

    source, data = read_policy(flags.policy)
    policy = decode_policy(data, str(source), flags.trust_code)
    write_output(path, to_onnx(policy))
    print(f"Wrote {path}", file=message_stream(path))
    return 0


if __name__ == "__main__":
    cli.run(main)
