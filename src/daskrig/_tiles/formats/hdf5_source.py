"""Reading HDF5 and NetCDF-4 datasets, through h5py."""

import contextlib
import errno
import os
import posixpath
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.formats.decoding import decoded
from daskrig._tiles.formats.source import Address, Source, file_version, reading
from daskrig._tiles.grid import Array, Reader, Shape, Window, lengths, whole
from daskrig._tiles.metadata import cf
from daskrig._tiles.metadata.description import Description, Storage, Variable
from daskrig._tiles.paths import Location, library, only_member

_ONLY_A_DIMENSION = "This is a netCDF dimension but not a netCDF variable."


def open_file(path: str, locking: bool | None = None) -> Any:
    """Open a file to read. By default it is locked as h5py does it, which finds other writers."""
    h5py = library("h5py", path)
    try:
        return h5py.File(path, "r", locking=locking)
    except OSError as error:
        if error.errno == errno.EAGAIN or "already open for write" in str(error):
            raise ConfigError(
                f"{path} is open for writing elsewhere, so its data may not be on the disk "
                "yet. Close it there. If its writer was killed, run `h5clear -s` on it."
            ) from error
        with open(path, "rb") as raw:
            if raw.read(3) == b"CDF":
                raise ConfigError(
                    f"{path} is NetCDF-3, not NetCDF-4. Open it with xarray and pass the "
                    "DataArray, or convert it with `nccopy -k nc4`."
                ) from None
    # Either the file system has no locks, or this process has the file open already, and HDF5
    # insists on the same locking.
    return h5py.File(path, "r", locking=False if locking is None else None)


@contextlib.contextmanager
def opened(path: str, locking: bool | None = None) -> Iterator[Any]:
    with reading(path), open_file(path, locking) as file:
        yield file


def is_dataset(node: Any) -> bool:
    return hasattr(node, "is_scale")


def is_at(file: Any, path: str) -> bool:
    """Whether an open file is still the one at `path`."""
    if file.driver != "sec2" or not os.path.exists(path):
        return False
    return os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(path))


def address_of(dataset: Any) -> Address | None:
    """Where others can find an open dataset, unless its file has been moved or replaced."""
    path = os.path.realpath(dataset.file.filename)
    found = dataset.name and is_at(dataset.file, path)
    return (path, dataset.name.strip("/")) if found else None


def attributes(node: Any) -> dict[str, Any]:
    """As xarray shows them: NetCDF stores text as bytes, and a number as a list of one."""
    found = {}
    for name in node.attrs:
        with contextlib.suppress(OSError, TypeError):  # a type that NumPy lacks
            value = node.attrs[name]
            if isinstance(value, np.ndarray) and value.shape == (1,):
                value = value[0]
            found[name] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return found


def datasets(file: Any) -> list[str]:
    """The names of a file's arrays, leaving out coordinates and single values if it has others."""
    found: dict[str, bool] = {}
    coordinates = {f"/{name}" for name in cf.described_by(file.attrs)}

    def visit(name: str, node: Any) -> None:
        if is_dataset(node):
            found[name] = bool(node.shape) and not node.is_scale
            others = {
                posixpath.join(node.parent.name, each) for each in cf.described_by(node.attrs)
            }
            coordinates.update(others - {node.name})

    file.visititems(visit)
    return [name for name in found if found[name] and f"/{name}" not in coordinates] or list(found)


def in_scope(group: Any, name: str) -> Any:
    """NetCDF looks for a name in a group, and then in the groups above it."""
    while name not in group and group.name != "/":
        group = group.parent
    return group.get(name)


def dimension_length(scale: Any) -> int:
    """An unlimited dimension is as long as the longest variable that has it."""
    length: int = scale.shape[0]
    if scale.maxshape[0] is None:
        for reference, axis in scale.attrs.get("REFERENCE_LIST", ()):
            with contextlib.suppress(KeyError, ValueError):  # it has been deleted
                length = max(length, scale.file[reference].shape[axis])
    return length


def _dimensions(dataset: Any) -> tuple[tuple[str | None, ...], Shape]:
    """The names and lengths of a dataset's axes, as NetCDF sees them."""
    names = []
    shape = []
    for axis, length in enumerate(dataset.shape or ()):
        scale = dataset if dataset.is_scale and dataset.ndim == 1 else None
        if "DIMENSION_LIST" in dataset.attrs and len(dataset.dims[axis]):
            scale = dataset.dims[axis][0]
        names.append(None if scale is None else posixpath.basename(scale.name))
        is_unlimited = scale is not None and scale.maxshape[:1] == (None,)
        shape.append(max(length, dimension_length(scale)) if is_unlimited else length)
    return tuple(names), tuple(shape)


def _read(dataset: Any, window: Window) -> Array:
    block = np.asarray(dataset[window])
    if block.shape == lengths(window):
        return block
    # The variable ends before its unlimited dimension does.
    padded = np.full(lengths(window), dataset.fillvalue, dataset.dtype)
    padded[whole(block.shape)] = block
    return padded


def _read_file(path: str, member: str, window: Window, locking: bool | None = None) -> Array:
    with opened(path, locking) as file:
        return _read(file[member], window)


def _read_on_worker(address: Address, needs_plugin: bool, window: Window) -> Array:
    """Workers take no lock: the driver has looked for writers, and may be one itself."""
    if needs_plugin:
        library("hdf5plugin", address[0])
    return _read_file(*address, window, locking=False)


def find_variable(group: Any, name: str, path: str | None = None) -> Variable | None:
    """A coordinate. A large one is read later: from `path`, or else while `group` is open."""
    node = in_scope(group, name)
    if not is_dataset(node) or _ONLY_A_DIMENSION in str(node.attrs.get("NAME")):
        return None
    names, shape = _dimensions(node)
    dims = tuple(map(str, names))
    if library("h5py", name).check_string_dtype(node.dtype) and node.ndim < 2:
        return Variable.of(dims, np.array(node.asstr(errors="replace")[()], str), attributes(node))
    if node.shape is None or node.size <= cf.SLAB_VALUES:
        values = _read(node, whole(shape)) if node.shape is not None else 0
        return Variable.of(dims, values, attributes(node))
    read = partial(_read_file, path, node.name) if path else partial(_read, node)
    return Variable(dims, shape, node.dtype, attributes(node), read)


def open_path(location: Location, decode: bool | None) -> Source:
    with opened(location.link) as file:
        member = location.member
        if not member or not is_dataset(file.get(member)):
            member = only_member(location, datasets(file), "dataset")
        reader = partial(_read_file, location.link, member)
        return _describe(file[member], location.text, reader, (location.path, member), decode)


def open_dataset(dataset: Any, name: str, decode: bool | None) -> Source:
    if not dataset:
        raise ConfigError(f"The HDF5 file of {name} is closed. Call `tiles` while it is open.")
    name = f"{dataset.file.filename}:{dataset.name}"

    def read(window: Window) -> Array:
        with reading(name):
            return _read(dataset, window)

    return replace(_describe(dataset, name, read, address_of(dataset), decode), holder=dataset)


def _describe(
    dataset: Any, name: str, read: Reader, address: Address | None, decode: bool | None
) -> Source:
    if dataset.file.mode != "r":
        dataset.file.flush()  # Workers will read what this process has written.
    needs_plugin = _load_filters(dataset, name)
    dims, shape = _dimensions(dataset)
    attrs = attributes(dataset)
    if "crs" in dataset.file.attrs:
        attrs.setdefault("crs", attributes(dataset.file).get("crs"))
    holder = os.path.realpath(dataset.file.filename)  # another file, behind an external link

    def find(other: str) -> Variable | None:
        if not dataset.name:
            return None
        scales = [axis[0] for axis in dataset.dims if len(axis)] if other in dims else []
        group = next((s.parent for s in scales if s.name.endswith(f"/{other}")), dataset.parent)
        return find_variable(group, other, holder if address else None)

    description = Description(
        shape, dataset.dtype, dims=dims if any(dims) else None, storage=Storage(dataset.chunks)
    )
    source = Source(
        name,
        cf.describe(description, attrs, find),
        read,
        rows_along=None if dataset.chunks else dataset.ndim - 1,
        address=address,
    )
    # A virtual or external dataset lies in other files. Where a part is out of sight, HDF5 gives
    # fill values and no error, so the driver reads it. A checkpoint knows it by its content.
    if address is not None and not (dataset.is_virtual or dataset.external):
        source = replace(
            source,
            remote=partial(_read_on_worker, address, needs_plugin),
            witness=holder,
            version=lambda: (file_version(holder), address[1]),
        )
    if decode is not False:
        return decoded(source, attrs)
    return source.read_as("stored") if cf.packing(source.dtype, attrs) else source


def _load_filters(dataset: Any, name: str) -> bool:
    """Register the dataset's compression if HDF5 lacks it, and say whether that takes a plugin."""
    h5z = library("h5py", name).h5z
    settings = dataset.id.get_create_plist()
    codes = [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]
    plugins = [code for code in codes if code >= 256 and code != h5z.FILTER_LZF]
    if plugins or dataset.is_virtual:  # whose parts have filters of their own
        try:
            library("hdf5plugin", f"The compression of {name}")
        except ConfigError:
            if not all(map(h5z.filter_avail, plugins)):
                raise
            return False
    if missing := [code for code in plugins if not h5z.filter_avail(code)]:
        raise ConfigError(
            f"{name} is compressed with the HDF5 filter {missing[0]}, which hdf5plugin lacks. "
            "Install that filter, and name its folder in HDF5_PLUGIN_PATH."
        )
    return bool(plugins)
