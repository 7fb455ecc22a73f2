"""A sweep's folder, held by one sweep at a time. It matches a command's variants with those that it has."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from carla_rl.errors import CarlaRLError
from carla_rl.experiments.differences import differing_keys, experimental, flatten, format_value, value_of
from carla_rl.experiments.stored_run import TEST_EPISODES, StoredRun
from carla_rl.experiments.sweep_record import RECORD, StoredVariant, SweepRecord
from carla_rl.files import expand_path, lock, make_output_folder
from carla_rl.sweep import axes
from carla_rl.sweep.runs import SweepRun
from carla_rl.sweep.variants import Variant, VariantMaker

LOCK = ".lock"
MAX_STEM_BYTES = 160


def check_usable(path: Path) -> None:
    """Raises unless `path` is a sweep's folder that is free, or can become one. It changes nothing."""
    if not path.exists():
        return
    is_empty = path.is_dir() and all(entry.name.startswith((LOCK, f".{RECORD}")) for entry in path.iterdir())
    if not is_empty and not (path / RECORD).is_file():
        raise CarlaRLError(f"{path} exists, and is neither a sweep's folder nor empty. Choose another --out.")
    if (path / LOCK).exists():
        SweepFolder(path).close()


class SweepFolder:
    def __init__(self, path: Path) -> None:
        make_output_folder(path)
        lock_file = lock(path / LOCK)
        if lock_file is None:
            raise CarlaRLError(
                f"another sweep is using {path}. Wait for it and its runs to end, or choose another --out."
            )
        self.path = path
        self.lock_file = lock_file

    def close(self) -> None:
        self.lock_file.close()


class Plan:
    """The record of a folder, with a command's variants and seeds added."""

    def __init__(self, path: Path, maker: VariantMaker, has_servers: bool, test_episodes: int | None) -> None:
        self._path = path
        self._maker = maker
        self._has_servers = has_servers
        self.record = SweepRecord.read(path) or SweepRecord(test_episodes=TEST_EPISODES)
        self.record.test_episodes = test_episodes or self.record.test_episodes
        # Runs that never began bind nothing, so a command that could start none can be corrected.
        for variant in self.record.variants:
            variant.runs = {
                seed: name for seed, name in variant.runs.items() if StoredRun(path / name).config.is_file()
            }
        self.record.variants = [variant for variant in self.record.variants if variant.runs]

    def add(self, variants: Sequence[Variant], seeds: Sequence[int], trusted: bool) -> list[SweepRun]:
        """Returns the runs seed by seed, so that a sweep that is cut short has some of each variant."""
        record = self.record
        record.varied = list(dict.fromkeys([*record.varied, *(key for each in variants for key in each.changes)]))
        earlier = list(record.variants)
        matches = [self._match(variant, earlier) for variant in variants]
        if earlier and not any(matches):
            self._check_shared_flags(earlier, variants)

        pairs = []
        for variant, stored in zip(variants, matches, strict=True):
            if stored is None:
                name = variant.config.name
                if name and variant.changes:
                    name = f"{name}, {variant.label}"
                stored = StoredVariant(changes=variant.changes, settings=self._settings(variant), name=name, runs={})
                record.variants.append(stored)
            for seed in seeds:
                if seed not in stored.runs:
                    stored.runs[seed] = _folder_name(stored, seed, record.run_folders())
            pairs.append((variant, stored))
        return [
            SweepRun(variant, seed, stored.name, StoredRun(self._path / stored.runs[seed]), trusted)
            for seed in seeds
            for variant, stored in pairs
        ]

    def _settings(self, variant: Variant) -> dict[str, Any]:
        config = variant.config
        settings = flatten(config.as_dict())
        if not config.env and not config.ray:
            settings["sim"] = "carla" if self._has_servers and config.sim != "builtin" else "builtin"
        return settings

    def _match(self, variant: Variant, earlier: Sequence[StoredVariant]) -> StoredVariant | None:
        """The one with the same values of --vary, or else with the same settings and files."""
        for stored in earlier:
            if stored.changes == variant.changes:
                self._check_same(stored, variant)
                return stored
        for stored in earlier:
            files = {key: value for key, value in variant.changes.items() if ".py:" in value and key in stored.changes}
            names_other_file = any(_located(stored.changes[key]) != _located(value) for key, value in files.items())
            if not names_other_file and not self._differences(stored, variant):
                return stored
        return None

    def _check_shared_flags(self, earlier: Sequence[StoredVariant], variants: Sequence[Variant]) -> None:
        """With no variant in common, it makes an earlier one under the present flags, unless that would run code."""
        named = {value for variant in variants for value in variant.changes.values()}
        harmless = [
            stored
            for stored in earlier
            if all(value in named or not _may_name_code(key, value) for key, value in stored.changes.items())
        ]
        if not harmless:
            raise CarlaRLError(
                f"{self._path} holds other variants, such as {axes.describe(earlier[0].changes)}. To add to them, keep "
                "one of them in --vary. Or choose another --out."
            )
        try:
            remade = self._maker.make(harmless[0].changes)
        except CarlaRLError as error:
            raise CarlaRLError(f"{self._path} holds another sweep ({error}). Choose another --out.") from None
        self._check_same(harmless[0], remade)

    def _differences(self, stored: StoredVariant, variant: Variant) -> list[str]:
        before = experimental(stored.settings, self.record.varied)
        now = experimental(self._settings(variant), self.record.varied)
        return [
            f"{key} was {format_value(value_of(before, key))}, and is now {format_value(value_of(now, key))}"
            for key in differing_keys([before, now])
        ]

    def _check_same(self, stored: StoredVariant, variant: Variant) -> None:
        differences = self._differences(stored, variant)
        if differences:
            which = f" for {axes.describe(stored.changes)}" if stored.changes else ""
            lines = "".join(f"\n  {difference}" for difference in differences)
            raise CarlaRLError(
                f"{self._path} holds runs with other settings{which}:{lines}\n"
                "Give the earlier settings to go on there, or choose another --out."
            )


def _located(reference: str) -> Path:
    return expand_path(reference).resolve()


def _may_name_code(key: str, value: str) -> bool:
    """Anything but a plain word or number may be a module, or a file that names one."""
    is_plain = re.fullmatch(r"[\w-]*|[-+.\de]+", value) is not None
    return (
        not is_plain
        or key in ("config", "init_from", "dataset", "teacher", "task.plugins")
        or expand_path(value or "/").is_file()
    )


def _folder_name(variant: StoredVariant, seed: int, taken: Collection[str]) -> str:
    """Such as algo=dsac,seed=0."""
    without_folders = {key: re.sub(r"[^,\[]*/(?=[^,\]])", "", value) for key, value in variant.changes.items()}
    stem = re.sub(r"[^\w.,=+-]+", "-", axes.describe(without_folders).replace(", ", ","))
    stem = stem.encode()[:MAX_STEM_BYTES].decode(errors="ignore")
    lowered = {folder.lower() for folder in taken}  # some file systems ignore case
    name = f"{stem},seed={seed}".lstrip(",")
    attempt = 1
    while name.lower() in lowered:
        attempt += 1
        name = f"{stem}-{attempt},seed={seed}"
    return name
