"""Finds runs and evaluations, and reads each as a Result."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from carla_rl.compare.scores import numeric_scores
from carla_rl.env.config.task import versioned_name
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.record import SCORES, read_evaluation, rules_of
from carla_rl.experiments.differences import experimental, flatten
from carla_rl.experiments.stored_run import StoredRun
from carla_rl.experiments.sweep_record import SweepRecord
from carla_rl.runs.metrics import read_rows

TEST = "test"
VALIDATION = "validation"

Warn = Callable[[str], None]


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One policy's scores, and the episodes that they are from."""

    split: str  # TEST or VALIDATION
    scores: dict[str, float]
    conditions: dict[str, Any]  # under which scores can be compared, by their names in a warning; None if unknown
    rules: Mapping[str, Any] | None  # the task's settings, if they are known


@dataclasses.dataclass(frozen=True)
class Result:
    """A run, or the folder of an evaluation."""

    path: Path
    name: str  # its --name
    status: str = "finished"
    settings: dict[str, Any] | None = None  # of the training, if that is known
    label: str = ""  # for a policy with neither a name nor settings
    seed: int | None = None
    digest: str | None = None  # of an evaluation's policy
    code: str | None = None  # a hash of a run's copies of the user's code
    steps: int | None = None
    budget: int | None = None  # the steps of its whole training
    is_best: bool = False  # its test is of the run's best policy on validation
    release: str | None = None  # of carla_rl
    curve: Sequence[tuple[int, dict[str, float]]] = ()  # the step and the scores of each validation
    test: Measurement | None = None
    validation: Measurement | None = None  # the last one
    is_run: bool = False


def find_folders(paths: Sequence[Path], warn: Warn) -> list[Path]:
    """The runs and evaluations at any depth, each once."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.is_dir():
            raise CarlaRLError(f"{path} is not a folder. Give a run, a folder of runs, or the --out of evaluate.")
        folders = list(_walk(path, set(), warn))
        if not folders:
            raise CarlaRLError(f"{path} holds no run. Give a run, a folder of runs, or the --out of evaluate.")
        for folder in folders:
            if folder.resolve() in found:
                warn(f"{folder} is given twice, and counts once.")
            found.setdefault(folder.resolve(), folder)
    return list(found.values())


def is_run(path: Path) -> bool:
    run = StoredRun(path)
    return run.record.is_file() or run.evals.is_file() or (run.config.is_file() and run.log.is_file())


def _walk(path: Path, visited: set[Path], warn: Warn) -> Iterator[Path]:
    if is_run(path):
        yield path
        return
    if path.resolve() in visited:  # a link leads back up
        return
    visited.add(path.resolve())
    if (path / SCORES).is_file():
        yield path
    elif (path / "drives").is_dir():
        warn(f"{path} is left out: its evaluation is unfinished.")
    children = sorted(child for child in path.iterdir() if child.is_dir() and not child.name.startswith("."))
    record = _sweep_record(path, warn)
    if record is not None:
        planned = [path / name for name in record.run_folders()]
        missing = [folder.name for folder in planned if not is_run(folder)]
        if missing:
            warn(f"the sweep {path} is unfinished. These runs have not started: {'; '.join(missing)}.")
        children.sort(key=lambda child: planned.index(child) if child in planned else len(planned))
    for child in children:
        yield from _walk(child, visited, warn)


def _sweep_record(folder: Path, warn: Warn) -> SweepRecord | None:
    try:
        return SweepRecord.read(folder)
    except CarlaRLError as error:
        warn(str(error))
        return None


def read_results(folders: Sequence[Path], warn: Warn) -> list[Result]:
    records = [_sweep_record(parent, warn) for parent in {folder.resolve().parent for folder in folders}]
    varied = {key for record in records if record is not None for key in record.varied}
    results = []
    for folder in folders:
        try:
            results.append(_read_run(folder, varied) if is_run(folder) else _read_evaluation(folder, varied, warn))
        except (CarlaRLError, OSError) as error:
            warn(f"{folder} is left out: {error}")
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            warn(f"{folder} is left out: its files are damaged ({type(error).__name__}: {error}).")
    return results


def _read_run(path: Path, varied: set[str]) -> Result:
    run = StoredRun(path)
    record = run.read_record()
    config = run.read_config()
    rows = read_rows(run.evals)
    test = run.read_test()
    validation = None
    if rows:
        validation = _measurement(VALIDATION, {"scores": rows[-1], "rules": rules_of(config)})
    return Result(
        path,
        name=config.get("name") or record.get("name") or "",
        status=record.get("status", "without a readable run.json"),
        settings=_training_settings(config, record, varied),
        seed=config.get("seed", 0),
        code="+".join(digest[:8] for digest in run.code_digests().values()) or None,
        steps=record.get("steps"),
        budget=record.get("steps"),
        is_best=run.best.is_file() or not run.last.is_file(),
        release=record.get("versions", {}).get("carla_rl"),
        curve=[(row["step"], numeric_scores(row)) for row in rows],
        test=_measurement(TEST, test) if test else None,
        validation=validation,
        is_run=True,
    )


def _training_settings(config: Mapping[str, Any], record: Mapping[str, Any], varied: set[str]) -> dict[str, Any]:
    """What makes two runs repeats of one experiment."""
    settings = experimental(flatten(config), varied)
    settings.pop("name", None)
    settings["sim"] = record.get("simulator") or settings.get("sim")  # which tells a lite server from Unreal
    if "task" in config:
        settings.pop("task.name", None)
        version = settings.pop("task.version", 0)
        settings["task"] = versioned_name(config["task"].get("name", ""), version)
    else:
        settings["task"] = settings.pop("env.id")
    # Its default depends on the machine's memory, and any size that holds the whole run is as good as another.
    budget = settings.get("steps") or record.get("steps") or 0
    if "collect.replay_size" not in varied and settings.get("collect.replay_size", -1) >= budget:
        del settings["collect.replay_size"]
    return settings


def _read_evaluation(path: Path, varied: set[str], warn: Warn) -> Result:
    """An evaluation of one of our runs takes on that run's name, settings and seed, if it still holds the policy."""
    evaluation = read_evaluation(path)
    assert evaluation is not None
    policy = evaluation.get("policy") or {}
    result = Result(
        path,
        name=evaluation.get("name") or "",
        label=policy.get("label") or path.resolve().name,
        digest=policy.get("digest"),
        steps=policy.get("steps"),
        budget=policy.get("steps"),
        release=(evaluation.get("versions") or {}).get("carla_rl"),
        test=_measurement(TEST, evaluation),
    )
    if not (policy.get("run") and is_run(Path(policy["run"]))):
        return result
    stored = StoredRun(Path(policy["run"]))
    try:
        held = _policy_file(stored, result.digest)
        run = _read_run(stored.path, varied)
    except (CarlaRLError, OSError):
        return result
    if held is None:
        warn(f"{stored.path} no longer holds the policy of {path}, which so gets no name, settings or seed from it.")
        return result
    return dataclasses.replace(
        result,
        name=result.name or run.name,
        settings=run.settings,
        seed=run.seed,
        code=run.code,
        budget=run.budget,
        is_best=held == stored.best,
    )


def _policy_file(run: StoredRun, digest: str | None) -> Path | None:
    files = sorted(run.best.parent.glob("*.safetensors"), key=lambda file: file != run.best)
    return next((file for file in files if hashlib.sha256(file.read_bytes()).hexdigest() == digest), None)


def _measurement(split: str, evaluation: Mapping[str, Any]) -> Measurement:
    scores = evaluation["scores"]
    version = scores.get("task_version", 0 if scores.get("town") else None)  # release 0.1.0 had only -v0
    test_set = evaluation.get("test_set") or {}
    towns = evaluation.get("towns") or {}
    routes = f"{test_set['routes']}" if test_set.get("routes") else "the task's own"
    conditions = {
        "task": scores["task"],
        "task version": None if version is None else f"v{version}",
        "simulator": scores["simulator"],
        "towns": scores.get("town"),
        "maps": ",".join(sorted(towns.values())) or None,
        "episodes": scores["episodes"],
        "seed": test_set.get("seed"),
        "routes": routes if test_set else None,
        "Leaderboard rules": (scores.get("leaderboard") or "off") if split == TEST else None,
    }
    return Measurement(split, numeric_scores(scores), conditions, evaluation.get("rules"))
