"""Finding and opening Zarr arrays, in formats 2 and 3."""

import json
import os
import pickle
import threading
from collections.abc import Callable
from typing import Any

from daskrig._tiles.formats.source import Appearance, appearance, check_appearance, file_version
from daskrig._tiles.grid import Shape
from daskrig._tiles.paths import file_system, is_shared, is_url, library, public

METADATA = {3: "zarr.json", 2: ".zarray"}
_CHANGE_MARKS = ("ETag", "etag", "mtime", "LastModified", "last_modified")
_CONFIGURING = threading.Lock()


def open_at(path: str, mode: str = "r", every_chunk: bool = False) -> Any:
    zarr = library("zarr", public(path))
    # An array takes this setting as it is opened, and the setting is global.
    with _CONFIGURING, zarr.config.set({"array.write_empty_chunks": every_chunk}):
        return zarr.open_array(store=path, mode=mode)


def join(path: str, member: str) -> str:
    return f"{path}/{member}" if member else path


def read_json(path: str) -> Any:
    """None if there is no such file."""
    files, name = file_system(path)
    try:
        return json.loads(files.cat_file(name))
    except (FileNotFoundError, NotADirectoryError):
        return None


def forget_listings(path: str) -> None:
    """Zarr has its own connection to an object store, whose cache knows nothing of our writes."""
    if is_url(path):
        # fsspec keeps a connection for each thread, and has no public way to list them.
        for files in list(getattr(type(file_system(path)[0]), "_cache", {}).values()):
            files.invalidate_cache()


def node_at(path: str) -> tuple[str, int] | None:
    """Whether a path is an "array" or a "group", and in which format."""
    if (metadata := read_json(f"{path}/zarr.json")) is not None:
        return metadata["node_type"], 3
    for name, kind in ((".zarray", "array"), (".zgroup", "group")):
        if read_json(f"{path}/{name}") is not None:
            return kind, 2
    return None


def write_unit(array: Any) -> Shape:
    """What can only be written whole."""
    return tuple(array.shards or array.chunks)


def path_of(array: Any) -> str | None:
    """An array's folder or URL. None if its store lives only in this process."""
    store = array.store
    if type(store).__name__ == "LocalStore":
        return os.path.realpath(join(str(store.root), array.path))
    if type(store).__name__ != "FsspecStore":
        return None
    files = getattr(store.fs, "sync_fs", store.fs)
    url: str = files.unstrip_protocol(join(store.path.rstrip("/"), array.path))
    return os.path.realpath(url.removeprefix("file://")) if url.startswith("file://") else url


def metadata_file(folder: str) -> str | None:
    return next(filter(os.path.isfile, (f"{folder}/{name}" for name in METADATA.values())), None)


def version_of(array: Any) -> object:
    """The sizes and times of all its files. None if they can't be listed, as over HTTP."""
    path = path_of(array)
    if path is None or not is_shared(path) or path.startswith(("http://", "https://")):
        return None
    if is_url(path):
        return _listing(array)
    names = (f"{parent}/{name}" for parent, _, names in os.walk(path) for name in names)
    return sorted((name.removeprefix(path), *file_version(name)) for name in names)


def _listing(array: Any) -> object:
    files = getattr(array.store.fs, "sync_fs", array.store.fs)
    files = type(files)(*files.storage_args, **files.storage_options | {"asynchronous": False})
    files.invalidate_cache()
    found = files.find(join(array.store.path.rstrip("/"), array.path), detail=True)
    if not found or not all(info.keys() & set(_CHANGE_MARKS) for info in found.values()):
        return None
    marks = ("size", *_CHANGE_MARKS)
    return sorted((name, *(str(info.get(mark)) for mark in marks)) for name, info in found.items())


def reduce_for_worker(array: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Pickle an array such that only a worker that sees it can load it.

    Zarr reads a chunk that it can't find as fill values, without any error.
    """
    path = path_of(array)
    if path is None or not is_shared(path):
        raise pickle.PicklingError("only this process is known to have the store")
    if is_url(path):
        return _open_in_store, (array.store, array.path, array.shape)
    witness = metadata_file(path) or path
    return _open_in_folder, (path, witness, appearance(witness))


def _open_in_store(store: Any, path: str, shape: Shape) -> Any:
    array = library("zarr", "Zarr").open_array(store=store, path=path, mode="r")
    if array.shape != shape:
        raise FileNotFoundError("it has a different array at that address")
    return array


def _open_in_folder(folder: str, witness: str, expected: Appearance) -> Any:
    check_appearance(witness, expected)
    return open_at(folder)
