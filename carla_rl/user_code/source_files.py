"""A copy of a user's Python file, and of the files beside it that it imports."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from carla_rl.errors import CarlaRLError

NEVER_COPIED = sys.stdlib_module_names | {"carla_rl"}
_INSTALLED_FOLDERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parent.parent)


@dataclasses.dataclass(frozen=True)
class SourceFiles:
    root: str  # the folder that they were read from
    entry: str  # the file that was named, relative to that
    files: dict[str, str]  # the text of each, by its relative path

    @staticmethod
    def read(path: Path, root: Path | None = None) -> SourceFiles:
        """`root` is where absolute imports begin: by default the file's folder, or that of its package."""
        root = root or _import_root(path)
        files: dict[str, str] = {}
        pending = [path, *_files_of(root, path.relative_to(root).parent.parts)]
        while pending:
            file = pending.pop()
            name = file.relative_to(root)
            if name.as_posix() not in files:
                text = files[name.as_posix()] = _read(file)
                for module in _imported_modules(text, name.parent.parts):
                    pending += _files_of(root, module)
        return SourceFiles(str(root), path.relative_to(root).as_posix(), dict(sorted(files.items())))

    @property
    def path(self) -> Path:
        """Where the named file was."""
        return Path(self.root, self.entry)

    def is_on_disk(self, name: str) -> bool:
        """Whether that file is still where it was, unchanged."""
        with contextlib.suppress(CarlaRLError):
            return _read(Path(self.root, name)) == self.files[name]
        return False


def is_installed(path: Path) -> bool:
    """Whether a module's file belongs to Python, to an installed package or to us."""
    path = path.resolve()
    in_package_folder = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_package_folder or any(path.is_relative_to(folder) for folder in _INSTALLED_FOLDERS)


def find_module(module: str) -> SourceFiles | None:
    """The files of a module in the current folder or on Python's path, or None if it is not one of the user's own."""
    parts = tuple(module.split("."))
    for folder in ("", *sys.path):
        root = Path(folder).resolve()
        file = _module_file(root, parts)
        if file is not None:
            return None if is_installed(file) else SourceFiles.read(file, root)
    return None


def _read(path: Path) -> str:
    try:
        return importlib.util.decode_source(path.read_bytes())
    except OSError as error:
        raise CarlaRLError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except (SyntaxError, ValueError):
        raise CarlaRLError(f"{path} is not Python source. Save it as UTF-8 text.") from None


def _import_root(path: Path) -> Path:
    """Above the file's package if the file imports from that, and otherwise its own folder, as for a script."""
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    package = path.parent.relative_to(root).parts
    if package and any(module[:1] == package[:1] for module in _imported_modules(_read(path), package)):
        return root
    return path.parent


def _imported_modules(text: str, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """The dotted name, in parts, of all that the import statements may mean. `package` is the file's own."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # it is reported when the file runs
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            if node.module:
                base += tuple(node.module.split("."))
            yield from ((*base, alias.name) for alias in node.names)


def _module_file(root: Path, module: tuple[str, ...]) -> Path | None:
    stem = root.joinpath(*module)
    return next((file for file in (stem / "__init__.py", Path(f"{stem}.py")) if file.is_file()), None)


def _files_of(root: Path, module: tuple[str, ...]) -> list[Path]:
    """The files under `root` that importing this module runs: its packages' and its own."""
    if not module or module[0] in NEVER_COPIED:
        return []
    files = (_module_file(root, module[:length]) for length in range(1, len(module) + 1))
    return [file for file in files if file is not None]
