"""Writes a data set so that a kill at any moment leaves a shorter one that can be read."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from carla_rl.errors import CarlaRLError
from carla_rl.files import lock, make_output_folder, write_bytes
from carla_rl.runs.datasets.chunks import Chunk
from carla_rl.runs.datasets.index import CHUNKS_NAME, INDEX_NAME, Header, Index, chunk_path, read_index, write_index

LOCK_NAME = ".lock"
_PARTIALS = ".*.partial"


class DatasetWriter:
    """The only writer of a folder, until it is closed. Any steps that are there already are kept, with their header."""

    def __init__(self, folder: Path, header: Header) -> None:
        self.folder = folder
        make_output_folder(folder)
        check_holds_nothing_else(folder)
        held = lock(folder / LOCK_NAME)
        if held is None:
            raise CarlaRLError(f"another process is writing {folder}. Wait for it, or choose another --out.")
        self._lock = held
        try:
            stored = read_index(folder) if (folder / INDEX_NAME).exists() else None
            self.index = stored if stored and stored.chunks else Index(**dict(header))
            for partial in [*folder.glob(_PARTIALS), *folder.glob(f"{CHUNKS_NAME}/{_PARTIALS}")]:
                partial.unlink()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> DatasetWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._lock.close()

    def add(self, chunk: Chunk, **changes: Any) -> None:
        """`changes` to the index, such as `complete=True`, take effect together with the chunk."""
        if not self.index.chunks:
            write_index(self.folder, self.index)  # first, so that the folder is known as ours
        write_bytes(chunk_path(self.folder, len(self.index.chunks)), chunk.data)
        self.update(chunks=(*self.index.chunks, chunk.entry), **changes)

    def update(self, **changes: Any) -> None:
        """Changes entries of the index."""
        index = self.index.model_copy(update=changes)
        write_index(self.folder, index)
        self.index = index


def check_holds_nothing_else(folder: Path) -> None:
    """Raises unless the folder is missing, empty or a data set."""
    if not folder.is_dir() or (folder / INDEX_NAME).exists():
        return
    others = sorted(path.name for path in folder.iterdir() if path.name != LOCK_NAME and not path.match(_PARTIALS))
    if others:
        raise CarlaRLError(f"{folder} is not a data set, and holds '{others[0]}'. Choose a new or empty folder.")
