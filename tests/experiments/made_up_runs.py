"""Run folders and evaluation folders with chosen scores, made from a stored run of 0.1.0."""

import hashlib
import json

import support
import tomli_w

from carla_rl.evaluation.record import rules_of
from carla_rl.former_names import with_current_names
from carla_rl.settings import merge, read_toml

STORED = support.ROOT / "tests" / "stored" / "0.1.0"
CONFIG = with_current_names(read_toml(STORED / "dsac" / "config.toml", "config file"))
RECORD = json.loads((STORED / "dsac" / "run.json").read_text())
SCORES = RECORD["best"]


def make_run(folder, seed, curve=((200, 1.0),), test=None, status="finished", scores=None, **changes):
    """`curve` has the step and the return of each validation, and `test` is the test return."""
    folder.mkdir(parents=True)
    config = merge(CONFIG, {"seed": seed}, changes)
    (folder / "config.toml").write_text(tomli_w.dumps(config))
    scores = scores or {}
    (folder / "run.json").write_text(
        json.dumps(RECORD | {"status": status, "simulator": scores.get("simulator", "builtin")})
    )
    rows = [SCORES | scores | {"step": step, "return_mean": value} for step, value in curve]
    (folder / "evals.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "policies").mkdir()
    (folder / "policies" / "best.safetensors").write_text(str(folder))
    if test is not None:
        policy = {"label": folder.name, "digest": hashlib.sha256(str(folder).encode()).hexdigest(), "run": str(folder)}
        make_evaluation(folder / "test", test, scores, policy=policy, rules=rules_of(config))
    return folder


def make_evaluation(folder, value, scores=None, **changes):
    folder.mkdir(parents=True)
    scores = {key: each for key, each in SCORES.items() if key != "step" and not key.startswith("q_")} | (scores or {})
    (folder / "scores.json").write_text(json.dumps(scores | {"format": 1, "return_mean": value}))
    record = {
        "format": 1,
        "name": "",
        "policy": {"label": folder.name, "digest": folder.name},
        "towns": RECORD["towns"],
        "test_set": {"seed": 0, "episodes": scores["episodes"], "routes": None},
        "rules": rules_of(CONFIG),
    }
    (folder / "evaluation.json").write_text(json.dumps(merge(record, changes)))
    return folder
