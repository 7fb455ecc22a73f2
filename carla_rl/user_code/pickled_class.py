"""A class that no import can reach, such as one of a script or a notebook, pickled with all that it uses."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import io
import linecache
import marshal
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from carla_rl.errors import CarlaRLError
from carla_rl.user_code import importer, tracebacks
from carla_rl.user_code.source_files import is_installed

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

_LOADED: dict[str, type] = {}
"""By pickle. Unpickling a class in the process that defined it would replace the methods of the original."""


@dataclasses.dataclass(frozen=True)
class PickledClass:
    pickle: str  # in base 64
    python: str  # the version whose bytecode it holds
    files: dict[str, str]  # the text of its scripts or cells by file name, for tracebacks and for reading

    @staticmethod
    def of(cls: type) -> PickledClass:
        data = io.BytesIO()
        pickler = _Pickler(data)
        try:
            with _own_modules_by_value():
                pickler.dump(cls)
        except Exception as error:
            raise CarlaRLError(
                f"{cls.__name__} cannot be sent to other processes or stored, because of something that it uses "
                f"({error}). Create that inside a method, or put the class in a file and name it as "
                f"FILE.py:{cls.__name__}."
            ) from None
        pickled = PickledClass(base64.b64encode(data.getvalue()).decode(), PYTHON, pickler.files)
        _LOADED[pickled.pickle] = cls
        return pickled

    def load(self, name: str) -> type:
        if self.python != PYTHON:
            raise CarlaRLError(
                f"{name} was stored from a script or notebook under Python {self.python}, and this is {PYTHON}. "
                f"Use Python {self.python}."
            )
        for filename, text in self.files.items():
            tracebacks.remember(filename, text)
        if self.pickle not in _LOADED:
            _LOADED[self.pickle] = pickle.loads(base64.b64decode(self.pickle))
        return _LOADED[self.pickle]


class _Pickler(cloudpickle.Pickler):
    """Keeps the file names of functions, which cloudpickle drops and tracebacks need, and notes those files' text."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.files: dict[str, str] = {}

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        filename = value.co_filename
        if not is_installed(Path(filename)):
            self.files[filename] = "".join(linecache.getlines(filename))
        return marshal.loads, (marshal.dumps(value),)


@contextlib.contextmanager
def _own_modules_by_value() -> Iterator[None]:
    """Other processes may not find the modules beside a script or notebook, so what is used of them is pickled too."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    folders = {Path.cwd(), Path(script or "script").resolve().parent}
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name not in registered and _is_own(name, module, folders)
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_own(name: str, module: object, folders: set[Path]) -> bool:
    if type(module) is not ModuleType or vars(module).get("__name__") != name:
        return False
    if name.startswith(importer.PREFIX):
        return True
    file = vars(module).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or not file.startswith(tuple(map(str, folders))):
        return False
    return "site-packages" not in file and not is_installed(Path(file))
