"""Imports copied source files from memory, as a private package.

The user's names never enter `sys.modules`, so they shadow nothing, and two versions of a file can be in use at once.
"""

from __future__ import annotations

import builtins
import hashlib
import importlib
import importlib.abc
import json
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from carla_rl.user_code import tracebacks
from carla_rl.user_code.source_files import NEVER_COPIED, SourceFiles

PREFIX = "carla_rl_user_"


def import_files(source: SourceFiles) -> ModuleType:
    """The module of the file that was named. The same text is run only once in a process."""
    digest = hashlib.sha256(json.dumps([source.root, source.files], sort_keys=True).encode()).hexdigest()
    package = PREFIX + digest[:12]
    if package not in sys.modules:
        sys.meta_path.insert(0, _Importer(package, source))
    return importlib.import_module(_module_name(package, source.entry))


def _module_name(package: str, file: str) -> str:
    parts = [part.replace(".", "_") for part in file.removesuffix(".py").split("/")]
    return ".".join([package, *parts]).removesuffix(".__init__")


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, package: str, source: SourceFiles) -> None:
        self._package = package
        self._source = source
        self._files = {_module_name(package, file): file for file in source.files}
        folders = {folder for file in source.files for folder in Path(file).parents}
        self._folders = {".".join([package, *folder.parts]): folder for folder in folders}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._files and name not in self._folders:
            return None
        spec = ModuleSpec(name, self)
        if name in self._folders:
            spec.submodule_search_locations = [str(self._source.root / self._folders[name])]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        file = self._files.get(module.__name__)
        if file is None:  # a folder without __init__.py
            return
        source = self._source
        module.__file__ = str(Path(source.root, file))
        if len(source.files) > 1:
            vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._import}
        filename = module.__file__ if source.is_on_disk(file) else f"{module.__file__} (stored copy)"
        tracebacks.remember(filename, source.files[file])
        exec(compile(source.files[file], filename, "exec", dont_inherit=True), vars(module))

    def _import(
        self, name: str, scope: Any = None, local_scope: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        """The import statement of the copied files, which finds the other copies first."""
        first = name.partition(".")[0]
        top = f"{self._package}.{first}"
        if level or first in NEVER_COPIED or (top not in self._files and top not in self._folders):
            return builtins.__import__(name, scope, local_scope, fromlist, level)
        module = builtins.__import__(f"{self._package}.{name}", scope, local_scope, fromlist)
        return module if fromlist else sys.modules[top]
