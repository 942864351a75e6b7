"""Writing HDF5 and NetCDF-4 datasets. h5netcdf writes the dimensions and coordinates.

A kill can ruin an HDF5 file that is open for writing. So tiles are staged as `.npy`, and the file
at the path is never the one that is being written: a copy is, which is then renamed.
"""

import contextlib
import math
import os
import posixpath
import shutil
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._system import disk
from daskrig._tiles.choices import compression_of
from daskrig._tiles.formats import hdf5_source, staging
from daskrig._tiles.formats.arrays import GivenArray, refuse_packed, refuse_read_only
from daskrig._tiles.formats.hdf5_source import in_scope, is_dataset, open_file, opened
from daskrig._tiles.formats.npy import NpyOutput
from daskrig._tiles.formats.output import Destination
from daskrig._tiles.formats.source import file_version
from daskrig._tiles.grid import SLAB_BYTES, slabs
from daskrig._tiles.metadata import cf
from daskrig._tiles.metadata.coordinates import Additions, additions_for
from daskrig._tiles.metadata.description import Description, Variable
from daskrig._tiles.metadata.place import with_coordinates
from daskrig._tiles.paths import Location, library, only_member
from daskrig._tiles.results import Layout, native

DEFAULT_NAME = "data"
LARGEST_ATTRIBUTE = 60_000
# The narrowest type of NetCDF that holds every value.
_STORED_AS = {"bool": "int8", "float16": "float32"}
_IN_CLASSIC_MODEL = {"uint8": "int16", "uint16": "int32", "uint32": "float64"}


def given_output(dataset: Any, name: str) -> Destination:
    refuse_read_only(name, not dataset or dataset.file.mode == "r")
    attrs = hdf5_source.attributes(dataset)
    refuse_packed(name, cf.is_scaled(cf.packing(dataset.dtype, attrs)))
    return GivenArray(dataset, name, hdf5_source.address_of(dataset), cf.nodata_of(attrs))


class Hdf5Output(NpyOutput):
    is_described = True
    honours = ("nodata", "chunks", "attrs")
    attribute_kinds = "text, a number, or a list of numbers"

    def __init__(self, location: Location) -> None:
        self._h5py = library("h5py", location.text)
        self._is_netcdf = location.suffix == "nc"
        self.compressions = ("deflate",) if self._is_netcdf else ("deflate", "lzf")
        self._storage: dict[str, Any] = {}  # for h5py's `create_dataset`
        if self._is_netcdf:
            library("h5netcdf", location.text)
        # The stage goes by the name as it was typed, which publishing doesn't change.
        super().__init__(location)
        self._member = location.member
        if not self._member and os.path.isfile(location.path):
            with opened(location.path) as file:
                if names := hdf5_source.datasets(file):
                    self._member = only_member(location, names, "dataset")
        self._member = self._member or DEFAULT_NAME
        self.address = (location.path, self._member)
        self.location = replace(location, member=self._member)

    def holds_attribute(self, key: str, value: Any) -> bool:
        if key in ("CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST") or "/" in key:
            return False
        try:
            array = np.asarray(value)
        except ValueError:
            return False
        kinds = "iufU" if self._is_netcdf else "biufcU"
        return array.dtype.kind in kinds and array.ndim < 2 and array.nbytes < LARGEST_ATTRIBUTE

    def exists(self) -> bool:
        if not super().exists():
            return False
        if not os.access(self.location.path, os.W_OK):
            raise ConfigError(
                f"Can't write {self.name}: the file is read-only. Allow writing, or choose another."
            )
        with opened(self.location.path) as file:
            if "/" in self._member and "_nc3_strict" in file.attrs:
                raise ConfigError(f"{self.name} is in NetCDF's classic model, which has no groups.")
            parent = self._member
            while parent := posixpath.dirname(parent):
                if is_dataset(file.get(parent)):
                    raise ConfigError(
                        f"In {self.name}, /{parent} is a dataset, not a group. Choose another name."
                    )
                if isinstance(file.get(parent, getlink=True), self._h5py.ExternalLink):
                    raise ConfigError(
                        f"In {self.name}, /{parent} is a link to another file. Name that file."
                    )
            node = file.get(self._member)
            if node is not None and (not is_dataset(node) or node.is_scale):
                raise ConfigError(
                    f"{self.name} is a group or a dimension, which is never overwritten. "
                    "Name a dataset."
                )
            return node is not None

    def check(self, layout: Layout, result: Description) -> None:
        super().check(layout, result)
        self._stored_dtype(layout.dtype)
        if with_coordinates(result).coordinates:  # to name a missing library now
            library("h5netcdf", self.name)

    def _is_classic(self) -> bool:
        if not os.path.exists(self.location.path):
            return False
        with opened(self.location.path) as file:
            return "_nc3_strict" in file.attrs

    def _stored_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        if not self._is_netcdf:
            try:
                self._h5py.h5t.py_create(dtype, logical=True)
            except TypeError:
                raise ConfigError(
                    f"{self.name} can't hold {dtype}. Return numbers, or write .npy or .zarr."
                ) from None
            return dtype
        stored = np.dtype(_STORED_AS.get(dtype.name, dtype))
        if stored.kind not in "iuf" or stored.itemsize > 8:
            raise ConfigError(
                f"NetCDF has no type for {dtype}, so {self.name} can't hold the result. Return "
                "real numbers, such as the two parts of complex ones, or write .zarr or .h5."
            )
        if not self._is_classic():
            return stored
        if stored.name in ("int64", "uint64"):
            raise ConfigError(
                f"{self.name} is in NetCDF's classic model, which has no {dtype}. "
                "Return `result.astype('int32')`, or write to a new file."
            )
        return np.dtype(_IN_CLASSIC_MODEL.get(stored.name, stored))

    def bytes_to_publish(self, layout: Layout) -> int:
        copied = os.path.getsize(self.location.path) if os.path.exists(self.location.path) else 0
        return super().bytes_to_publish(layout) + copied

    def publish(self, layout: Layout, result: Description) -> str | None:
        path = self.location.path
        finished = f"{self.stage.path}/finished"
        result = with_coordinates(result)
        dtype = self._stored_dtype(layout.dtype)
        if math.prod(layout.shape):  # HDF5 has no chunks of an empty array
            chunks = self.chunks(layout, result)
            compression = {"deflate": "gzip", "lzf": "lzf"}.get(compression_of(self.choices) or "")
            self._storage = {
                "chunks": chunks and tuple(map(min, chunks, layout.shape)),
                "compression": compression,
                "shuffle": compression is not None,
            }
        if self._is_open_here_for_writing():
            with staging.exclusive(path), self._set_aside(finished):
                return self._add(finished, result, dtype, locking=self._locking(finished))
        while True:
            before = _version(path)
            if before is None:
                self._create(finished)
            else:
                with open_file(path):  # Its lock keeps writers out while the file is copied.
                    shutil.copyfile(path, finished)
            lost = self._add(finished, result, dtype, locking=False)
            if self.is_durable or before is not None:
                disk.sync(finished)
            with staging.exclusive(path), open_file(path) if before else contextlib.nullcontext():
                # Otherwise another run has added its own dataset meanwhile: start from that file.
                if _version(path) == before:
                    staging.replace_file(finished, path, self.is_durable)
                    return lost

    def _create(self, path: str) -> None:
        if self._is_netcdf:
            library("h5netcdf", self.name).File(path, "w", locking=False).close()
        else:
            self._h5py.File(path, "w", locking=False, track_order=True).close()

    def _is_open_here_for_writing(self) -> bool:
        h5f = self._h5py.h5f
        ids = h5f.get_obj_ids(types=h5f.OBJ_FILE | h5f.OBJ_DATASET | h5f.OBJ_GROUP)
        files = [self._h5py.File(self._h5py.h5i.get_file_id(each)) for each in ids if each.valid]
        ours = [file for file in files if hdf5_source.is_at(file, self.location.path)]
        writing = [file for file in ours if file.mode == "r+"]
        for file in writing:
            file.flush()
        return bool(writing)

    def _locking(self, path: str) -> bool | None:
        """The locking with which the caller opened the file. HDF5 insists on the same."""
        try:
            self._h5py.File(path, "r").close()
        except OSError:
            return False
        return None

    @contextlib.contextmanager
    def _set_aside(self, aside: str) -> Iterator[None]:
        """Give the file the name `aside` for a while, and leave a copy at its path.

        The caller has this very file open, so a renamed copy would lose their later writes.
        """
        path = self.location.path
        backup = f"{self.stage.path}/backup"
        shutil.copyfile(path, backup)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(aside)
        os.link(path, aside)
        staging.replace_file(backup, path, durable=True)
        try:
            yield
        finally:
            staging.replace_file(aside, path, durable=True)

    def _add(
        self, path: str, result: Description, dtype: np.dtype[Any], locking: bool | None
    ) -> str | None:
        folder, name = posixpath.split(self._member)
        attrs = dict(self.choices.attrs or {})
        if result.dtype.kind == "b" and self._is_netcdf:
            attrs["dtype"] = "bool"  # for xarray
        if result.nodata is not None and (self._is_netcdf or not math.isnan(result.nodata)):
            attrs["_FillValue"] = dtype.type(result.nodata)
        lost = None
        with self._h5py.File(path, "r+", locking=locking) as file:
            group = file
            for part in filter(None, folder.split("/")):
                group = group[part] if part in group else group.create_group(part, True)
            if "_nc3_strict" in file.attrs:
                result = _for_classic_model(result)
            own = self._remove(group, name)
            added = None
            if self._is_netcdf or result.coordinates:
                added = _additions(group, name, result, own)
                try:
                    self._write_coordinates(file, result, added, dtype, attrs)
                except (KeyError, AttributeError):  # h5netcdf can't open a group with a broken link
                    if self._is_netcdf:
                        raise
                    added = None
                    lost = "coordinates beside its broken links. A new file has"
            if not self._is_netcdf:
                dataset = group.create_dataset(
                    name, result.shape, dtype, track_order=True, **self._storage
                )
                dataset.attrs.update(attrs | (added.attrs if added else {}))
                for axis, dim in enumerate(added.dims if added else ()):
                    dataset.dims[axis].attach_scale(in_scope(group, dim))
            dataset = group[name]
            if dataset.shape != result.shape:  # it has an unlimited dimension
                dataset.resize(result.shape)
            for window in slabs(result.shape, dataset.chunks, SLAB_BYTES // max(1, dtype.itemsize)):
                dataset[window] = self.read(window).astype(dtype, copy=False)
            file.flush()
        return lost

    def _remove(self, group: Any, name: str) -> set[str]:
        """Remove the dataset that is overwritten, and name the coordinates that only it had."""
        link = group.get(name, getlink=True)
        own = set()
        if isinstance(link, self._h5py.HardLink):
            old = group[name]
            own = _coordinates_of(old)
            _detach(old)
        if link is not None:
            del group[name]

        def visit(_: str, node: Any) -> None:
            if is_dataset(node) and posixpath.basename(node.name) not in own:
                shared.update(_coordinates_of(node))

        shared: set[str] = set()
        if own:
            group.visititems(visit)
        return {each for each in own - shared if each in group}

    def _write_coordinates(
        self, file: Any, result: Description, added: Additions, dtype: np.dtype[Any], attrs: Any
    ) -> None:
        """Write the dimensions and coordinates, and in a NetCDF file the empty variable."""
        folder, name = posixpath.split(self._member)
        with library("h5netcdf", self.name).File(file, "r+") as root:
            group = root[folder] if folder else root
            for dim, length in zip(added.dims, result.shape, strict=True):
                if in_scope(file[folder or "/"], dim) is None:
                    group.dimensions[dim] = length
            for key, each in added.variables.items():
                is_text = each.dtype.kind == "U"
                kind = self._h5py.string_dtype() if is_text else native(each.dtype)
                variable = _create_variable(group, key, each.dims, kind, each.attrs)
                for window in cf.windows(each.shape):
                    variable[window or ...] = each.read(window).astype(kind)
            if self._is_netcdf:
                _create_variable(
                    group, name, added.dims, dtype, attrs | added.attrs, **self._storage
                )


def _create_variable(
    group: Any, name: str, dims: Any, dtype: Any, attrs: cf.Attributes, **storage: Any
) -> Any:
    fill = attrs.get("_FillValue")
    variable = group.create_variable(name, tuple(dims), dtype, fillvalue=fill, **storage)
    variable.attrs.update({key: value for key, value in attrs.items() if key != "_FillValue"})
    return variable


def _additions(group: Any, name: str, result: Description, replaceable: set[str]) -> Additions:
    def length_of(dim: str) -> int | None:
        node = in_scope(group, dim)
        if node is None or (is_dataset(node) and not node.is_scale):
            return None
        return hdf5_source.dimension_length(node) if is_dataset(node) else -1

    def plan() -> Additions:
        return additions_for(result, name, lambda n: hdf5_source.find_variable(group, n), length_of)

    # What described only the overwritten dataset makes way, if it is in the way.
    if not plan().clashes & replaceable:
        return plan()
    for each in replaceable:
        _detach(group[each])
    for each in replaceable:
        del group[each]
    return plan()


def _coordinates_of(dataset: Any) -> set[str]:
    names = set(cf.described_by(dataset.attrs))
    if "DIMENSION_LIST" in dataset.attrs:
        names |= {
            posixpath.basename(scale.name) for axis in dataset.dims for scale in axis.values()
        }
    return names


def _detach(dataset: Any) -> None:
    if "DIMENSION_LIST" in dataset.attrs:
        for axis in dataset.dims:
            for scale in axis.values():
                axis.detach_scale(scale)


def _for_classic_model(result: Description) -> Description:
    """The classic model has no strings, and only signed integers of up to 32 bits."""
    coordinates = {}
    for name, each in result.coordinates.items():
        if each.dtype.kind == "u" or each.dtype.name == "int64":
            each = Variable.of(each.dims, each.values.astype("float64"), each.attrs)
        if each.dtype.kind != "U":
            coordinates[name] = each
    return replace(result, coordinates=coordinates)


def _version(path: str) -> tuple[int, ...] | None:
    return (os.stat(path).st_ino, *file_version(path)) if os.path.exists(path) else None
