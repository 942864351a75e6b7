"""Putting a staged Zarr array at its path, such that a kill at any moment leaves a whole array.

Neither an object store nor NFS can swap two folders, but each can replace one file at once. Zarr
has two ways to name chunks, `c/0/0` and `c.0.0`, and the metadata says which holds. So the new
chunks go beside the old ones under the other names, the metadata is replaced, and then the old
chunks are removed.

No name is ever handed to fsspec's `rm` or `copy`, which would take it for a pattern.
"""

import contextlib
import json
import os
import posixpath
import re
import shutil
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from daskrig._plain_data import PlainData
from daskrig._system import disk
from daskrig._tiles.formats import staging
from daskrig._tiles.formats.zarr_stores import METADATA, forget_listings, node_at, read_json
from daskrig._tiles.paths import file_system, is_url, library

# Marks chunks that have no metadata yet as ours, so that the next run may remove them.
INCOMPLETE = ".daskrig-incomplete"
_CHUNK = re.compile(r"c|(c[./])?\d+([./]\d+)*")
_THREADS = 16


class ChunkNames(PlainData):
    prefix: str  # "c" in format 3, else empty
    separator: str
    ndim: int

    @classmethod
    def of(cls, metadata: Any) -> "ChunkNames":
        ndim = len(metadata["shape"])
        if metadata["zarr_format"] == 2:
            return cls("", metadata.get("dimension_separator") or ".", ndim)
        encoding = metadata["chunk_key_encoding"]
        prefix, usual = ("c", "/") if encoding["name"] == "default" else ("", ".")
        return cls(prefix, encoding.get("configuration", {}).get("separator", usual), ndim)

    def name(self, position: Sequence[object]) -> str:
        return self.separator.join(map(str, [*self.prefix, *position])) or "0"

    def position(self, name: str) -> list[str] | None:
        """None if that is not the name of a chunk."""
        position = re.findall(r"\d+", name)[: self.ndim]
        return position if len(position) == self.ndim and self.name(position) == name else None

    def beside(self, other: "ChunkNames | None") -> "ChunkNames | None":
        """Names for these chunks that can share a folder with the other's."""
        for separator in (self.separator, "./".replace(self.separator, "")):
            ours = ChunkNames(self.prefix, separator, self.ndim)
            if other is None or ours._first_entry() != other._first_entry():
                return ours
        return None

    def _first_entry(self) -> str:
        return self.name([0] * self.ndim).partition("/")[0]


def metadata_at(path: str) -> Any:
    node = node_at(path)
    return node and read_json(f"{path}/{METADATA[node[1]]}")


def names_in(path: str) -> list[str]:
    """Every file below a folder or prefix."""
    files, folder = file_system(path)
    return [name.removeprefix(folder).lstrip("/") for name in files.find(folder)]


def is_consolidated(group: str) -> bool:
    in_format_3 = (read_json(f"{group}/zarr.json") or {}).get("consolidated_metadata")
    return bool(in_format_3 or read_json(f"{group}/.zmetadata"))


def consolidate(groups: Sequence[str]) -> None:
    """A group's copy of its arrays' metadata would hide a new array, or describe an old one."""
    for group in reversed(groups):
        forget_listings(group)
        if not is_consolidated(group):
            continue
        lock = contextlib.nullcontext() if is_url(group) else staging.exclusive(groups[0])
        with lock, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library("zarr", group).consolidate_metadata(group)


def put(staged: str, target: str, groups: Sequence[str], durable: bool) -> None:
    """`groups` are those above the target, the outermost first."""
    if not is_url(target) and not (os.path.exists(target) and os.listdir(target)):
        for name in names_in(staged):
            if name.endswith(".partial"):  # from a worker that was killed while it wrote
                os.unlink(f"{staged}/{name}")
        os.rename(staged, target)
        return
    # Else it is copied. The stage stays whole, so this can be done again after a kill.
    usual = ChunkNames.of(metadata_at(staged))
    # On a disk the copies are links, so a second turn costs little, and gives the usual names.
    if _switch(staged, target, groups, durable) != usual and not is_url(target):
        _switch(staged, target, groups, durable)


def _switch(staged: str, target: str, groups: Sequence[str], durable: bool) -> ChunkNames:
    metadata = metadata_at(staged)
    old = metadata_at(target)
    staged_names = ChunkNames.of(metadata)
    old_names = ChunkNames.of(old) if old else None
    names = staged_names.beside(old_names)
    assert names is not None
    if old:
        consolidate(groups)  # After a kill, a group may still refer to the chunks before the old.
    else:
        write_json(f"{target}/{INCOMPLETE}", {})
    _remove_chunks(target, but=old_names)

    positions = {name: staged_names.position(name) for name in names_in(staged)}
    pairs = [(name, names.name(at)) for name, at in positions.items() if at is not None]
    _copy(staged, target, pairs, durable or bool(old))

    if metadata["zarr_format"] == 2:
        write_json(f"{target}/.zattrs", read_json(f"{staged}/.zattrs") or {})
        write_json(f"{target}/.zarray", metadata | {"dimension_separator": names.separator})
        outdated = ["zarr.json"]
    else:
        encoding = {"name": "default", "configuration": {"separator": names.separator}}
        write_json(f"{target}/zarr.json", metadata | {"chunk_key_encoding": encoding})
        outdated = [".zarray", ".zattrs"]
    _remove(target, [*outdated, INCOMPLETE])
    if old:
        consolidate(groups)
        _remove_chunks(target, but=names)
    return names


def remove_array(path: str, groups: Sequence[str]) -> None:
    """Nothing may refer to its chunks when they go, or they would read as fill values."""
    write_json(f"{path}/{INCOMPLETE}", {})
    _remove(path, [*METADATA.values(), ".zattrs"])
    consolidate(groups)
    _remove_chunks(path, but=None)
    _remove(path, [INCOMPLETE])


def write_json(path: str, content: Any) -> None:
    files, name = file_system(path)
    text = json.dumps(content, indent=2).encode()
    files.makedirs(posixpath.dirname(name), exist_ok=True)
    if is_url(path):
        files.pipe_file(name, text)
    else:
        files.pipe_file(f"{name}.partial", text)
        staging.replace_file(f"{name}.partial", name, durable=True)


def _copy(staged: str, target: str, pairs: Sequence[tuple[str, str]], durable: bool) -> None:
    files, origin = file_system(staged)
    folder = file_system(target)[1]
    folders = {posixpath.dirname(f"{folder}/{name}") for _, name in pairs}
    for each in folders:
        files.makedirs(each, exist_ok=True)

    def copy(pair: tuple[str, str]) -> None:
        old = f"{origin}/{pair[0]}"
        new = f"{folder}/{pair[1]}"
        if is_url(target):
            files.cp_file(old, new)
            return
        try:
            os.link(old, new)
        except OSError:  # Not every file system has links.
            shutil.copyfile(old, new)
        if durable:
            disk.sync(new)

    _for_each(copy, pairs)
    if durable and not is_url(target):
        _for_each(disk.sync_folder, folders)


def _remove_chunks(path: str, but: ChunkNames | None) -> None:
    """Other files in the folder are the user's, and stay."""
    chunks = filter(_CHUNK.fullmatch, names_in(path))
    _remove(path, [name for name in chunks if but is None or but.position(name) is None])


def _remove(path: str, names: Iterable[str]) -> None:
    files, folder = file_system(path)

    def remove(name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            files.rm_file(f"{folder}/{name}")

    _for_each(remove, names)
    if not is_url(path):
        for parent, _, _ in os.walk(path, topdown=False):
            if parent == path or _CHUNK.fullmatch(os.path.relpath(parent, path)):
                with contextlib.suppress(OSError):  # unless it is empty
                    os.rmdir(parent)


def _for_each(action: Callable[[Any], None], items: Iterable[Any]) -> None:
    threads = ThreadPoolExecutor(_THREADS)
    try:
        list(threads.map(action, items))
    finally:
        threads.shutdown(cancel_futures=True)
