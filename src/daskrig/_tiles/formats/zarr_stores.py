"""Finding and opening Zarr arrays: formats 2 and 3, through version 2 or 3 of the library."""

import json
import os
import pickle
import threading
from collections.abc import Callable
from typing import Any

from daskrig._tiles import staging
from daskrig._tiles.grid import Shape
from daskrig._tiles.locations import is_url, library, public
from daskrig._tiles.source import Appearance, Place, appearance, check_appearance, file_version

METADATA = ("zarr.json", ".zarray")
_CONFIGURING = threading.Lock()


def is_modern(zarr: Any) -> bool:
    return hasattr(zarr, "create_array")


def open_at(path: str, mode: str = "r", every_chunk: bool = False) -> Any:
    zarr = library("zarr", public(path))
    if not every_chunk or not is_modern(zarr):
        return zarr.open_array(store=path, mode=mode)
    # Looking for empty chunks takes time, and some versions take -0.0 for empty.
    with _CONFIGURING, zarr.config.set({"array.write_empty_chunks": True}):
        return zarr.open_array(store=path, mode=mode)


def join(path: str, member: str) -> str:
    return f"{path}/{member}" if member else path


def read_text(path: str) -> bytes | None:
    try:
        if is_url(path):
            files, name = staging.file_system(path)
            return bytes(files.cat_file(name))
        with open(path, "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None


def node_at(path: str) -> tuple[str, int] | None:
    """Whether a path is an "array" or a "group", and in which format."""
    if (text := read_text(f"{path}/zarr.json")) is not None:
        return json.loads(text)["node_type"], 3
    for name, kind in ((".zarray", "array"), (".zgroup", "group")):
        if read_text(f"{path}/{name}") is not None:
            return kind, 2
    return None


def write_unit(array: Any) -> Shape:
    """What can only be written whole."""
    return tuple(getattr(array, "shards", None) or array.chunks)


def _store(array: Any) -> Any:
    # In version 2, `store` holds only the metadata if that is consolidated.
    return getattr(array, "chunk_store", array.store)


def address_of(array: Any) -> str | None:
    """An array's folder or URL. None if its store lives only in this process."""
    store = _store(array)
    kind, files = type(store).__name__, getattr(store, "fs", None)
    if kind in ("LocalStore", "DirectoryStore", "NestedDirectoryStore"):
        return os.path.realpath(join(str(getattr(store, "root", None) or store.path), array.path))
    if kind not in ("FsspecStore", "FSStore") or files is None:
        return None
    files = getattr(files, "sync_fs", files)
    url: str = files.unstrip_protocol(join(store.path.rstrip("/"), array.path))
    return os.path.realpath(url.removeprefix("file://")) if url.startswith("file://") else url


def place_of(array: Any) -> Place | None:
    address = address_of(array)
    return None if address is None else (address, "")


def is_shared(address: str | None) -> bool:
    return address is not None and not address.startswith("memory://")


def metadata_file(folder: str) -> str | None:
    return next(filter(os.path.isfile, (f"{folder}/{name}" for name in METADATA)), None)


def version_of(array: Any) -> object:
    """The sizes and times of all its files."""
    address = address_of(array)
    if address is None or not is_shared(address):
        return None
    return _listing(array) if is_url(address) else _folder_version(address)


def _folder_version(folder: str) -> object:
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    return sorted((path.removeprefix(folder), *file_version(path)) for path in paths)


def _listing(array: Any) -> object:
    files = _store(array).fs
    files = type(files)(*files.storage_args, **files.storage_options | {"asynchronous": False})
    files.invalidate_cache()
    found = files.find(join(_store(array).path.rstrip("/"), array.path), detail=True)
    marks = ("size", "ETag", "etag", "mtime", "LastModified", "last_modified")
    return sorted((name, *(str(info.get(mark)) for mark in marks)) for name, info in found.items())


def reduce_for_worker(array: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Pickle an array such that only a worker that sees it can load it.

    Zarr reads a chunk that it can't find as fill values, without any error.
    """
    address = address_of(array)
    if address is None or not is_shared(address):
        raise pickle.PicklingError("only this process is known to have the store")
    if is_url(address):
        return _open_in_store, (_store(array), array.path, array.shape)
    witness = metadata_file(address) or address
    return _open_in_folder, (address, witness, appearance(witness))


def _open_in_store(store: Any, path: str, shape: Shape) -> Any:
    array = library("zarr", "Zarr").open_array(store=store, path=path, mode="r")
    if array.shape != shape:
        raise FileNotFoundError("it has a different array at that address")
    return array


def _open_in_folder(folder: str, witness: str, expected: Appearance) -> Any:
    check_appearance(witness, expected)
    return open_at(folder)
