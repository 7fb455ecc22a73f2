"""The name of an object in the user's code, together with that code."""

from __future__ import annotations

import dataclasses
import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from carla_rl.errors import CarlaRLError, unknown
from carla_rl.files import expand_path
from carla_rl.user_code import importer, tracebacks
from carla_rl.user_code.pickled_class import PickledClass
from carla_rl.user_code.source_files import SourceFiles, find_module, is_installed

Code = SourceFiles | PickledClass | None
"""None for an installed module, which is not copied."""


class Reference(str):
    """Reads as `mine.py:Name` or `module:Name`, without a folder. It can be pickled, and takes its code along."""

    code: Code

    def __new__(cls, text: str, code: Code = None) -> Reference:
        reference = super().__new__(cls, text)
        reference.code = code
        return reference

    @staticmethod
    def from_stored(text: str, stored: Mapping[str, Any] | None) -> Reference:
        """The reverse of `as_stored`."""
        if not stored:
            return Reference(text)
        return Reference(text, PickledClass(**stored) if "pickle" in stored else SourceFiles(**stored))

    def as_stored(self) -> dict[str, Any]:
        """The code, as values that JSON can hold."""
        return dataclasses.asdict(self.code) if self.code else {}

    @property
    def name(self) -> str:
        return self.rpartition(":")[2]

    @property
    def place(self) -> str:
        """The file's name, or the module's."""
        return self.rpartition(":")[0]

    @property
    def with_folder(self) -> str:
        """What names it from any folder."""
        if isinstance(self.code, SourceFiles) and self.place.endswith(".py"):
            return f"{self.code.path}:{self.name}"
        return str(self)

    def load(self) -> Any:
        """Runs the code, if this process has not yet, and returns the object."""
        with tracebacks.reported(f"importing {self.place}"):
            if isinstance(self.code, PickledClass):
                return self.code.load(self.name)
            module = importer.import_files(self.code) if self.code else self._import_installed()
        return self._find_in(module)

    def _import_installed(self) -> ModuleType:
        if self.place == "__main__" or self.place.endswith(".py"):
            raise CarlaRLError(f"the code of {self} was not stored with it. Name its file, as FILE.py:{self.name}.")
        try:
            module = importlib.import_module(self.place)
        except ModuleNotFoundError as error:
            if not f"{self.place}.".startswith(f"{error.name}."):
                raise
            raise CarlaRLError(
                f"there is no module '{self.place}' for {self}. Install it, or name a file, as FILE.py:{self.name}."
            ) from None
        if getattr(module, "__file__", None) and not self.place.startswith("carla_rl."):
            tracebacks.remember(str(module.__file__), "")
        return module

    def _find_in(self, module: ModuleType) -> Any:
        found: Any = module
        for part in self.name.split("."):
            if not hasattr(found, part):
                names = [
                    name
                    for name, value in vars(module).items()
                    if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
                ]
                if not names:
                    raise CarlaRLError(f"{self.place} has no '{self.name}'. Define it at the top level of the file.")
                raise CarlaRLError(f"{self.place}: {unknown('name', self.name, names)}")
            found = getattr(found, part)
        return found


def is_reference(value: object) -> bool:
    """Whether a value names code, or tries to."""
    return isinstance(value, str) and (":" in value or value.endswith(".py"))


def reference_to(value: str | type, folder: Path = Path()) -> Reference:
    """For a class, FILE.py:NAME or module:NAME. Runs nothing. A relative path begins in `folder`."""
    if isinstance(value, Reference):
        return value
    if isinstance(value, type):
        return _reference_to_class(value)
    place, _, name = value.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        example = value.rstrip(":") if value.rstrip(":").endswith(".py") else "mine.py"
        raise CarlaRLError(f"'{value}' is not FILE.py:NAME or module:NAME. Write it as in {example}:Name.")
    if place.endswith(".py"):
        path = folder / expand_path(place)
        return Reference(f"{path.name}:{name}", SourceFiles.read(path.parent.resolve() / path.name))
    if not all(part.isidentifier() for part in place.split(".")):
        raise CarlaRLError(f"'{place}' is neither a .py file nor a module. Write it as in mine.py:{name}.")
    if place == "__main__":
        found = getattr(sys.modules[place], name, None)
        return _reference_to_class(found) if isinstance(found, type) else Reference(value)
    return Reference(value, find_module(place))


def _reference_to_class(cls: type) -> Reference:
    """By its module if importing that gives the same class, and otherwise as a pickle."""
    module = sys.modules.get(cls.__module__)
    file = getattr(module, "__file__", None)
    # A module that is still running would start its training again if it were imported anew.
    is_running = cls.__module__ == "__main__" or getattr(getattr(module, "__spec__", None), "_initializing", False)
    if file and not is_running and getattr(module, cls.__name__, None) is cls:
        if is_installed(Path(file)):
            return Reference(f"{cls.__module__}:{cls.__name__}")
        if file.endswith(".py") and Path(file).is_file():
            return reference_to(f"{file}:{cls.__name__}")
    return Reference(f"__main__:{cls.__name__}", PickledClass.of(cls))
