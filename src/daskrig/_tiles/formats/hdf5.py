"""HDF5 and NetCDF-4 datasets, through h5py."""

import contextlib
import dataclasses
import fcntl
import os
import posixpath
import shutil
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from daskrig._errors import ConfigError
from daskrig._tiles import staging
from daskrig._tiles.formats import netcdf
from daskrig._tiles.formats.arrays import GivenArray, read_only
from daskrig._tiles.formats.npy import NpyOutput
from daskrig._tiles.grid import SLAB_BYTES, Window, slabs
from daskrig._tiles.locations import Location, library, only_member
from daskrig._tiles.output import Model, Output
from daskrig._tiles.results import Array, Layout
from daskrig._tiles.source import (
    Auxiliary,
    Coordinate,
    Labels,
    Place,
    Source,
    file_version,
    reading,
)

DEFAULT_NAME = "data"
LARGEST_COPY = 1 << 30
_PUBLISHING = threading.Lock()


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    """Open a file to read. No lock is taken: many cluster file systems have none."""
    h5py = library("h5py", path)
    with reading(path):
        try:
            file = h5py.File(path, "r", locking=False)
        except OSError:
            with open(path, "rb") as raw:
                if raw.read(3) == b"CDF":
                    raise ConfigError(
                        f"{path} is NetCDF-3, not NetCDF-4. Open it with xarray and pass the "
                        "DataArray, or convert it with `nccopy -k nc4`."
                    ) from None
            # If this process has it open already, HDF5 insists on the same locking.
            file = h5py.File(path, "r")
        with file:
            yield file


@dataclass(frozen=True, slots=True)
class _Reader:
    path: str
    member: str
    packing: netcdf.Packing | None

    def __call__(self, window: Window) -> Array:
        with _opened(self.path) as file:
            return _read(file[self.member], window, self.packing)

    def coordinates(self) -> dict[str, Coordinate]:
        with _opened(self.path) as file:
            return netcdf.read_coordinates(file[self.member])

    def auxiliaries(self) -> dict[str, Auxiliary]:
        with _opened(self.path) as file:
            return netcdf.read_auxiliaries(
                file[self.member], lambda member: _Reader(self.path, member, None)
            )


def _read(dataset: Any, window: Window, packing: netcdf.Packing | None) -> Array:
    block: Array = dataset[window]
    return block if packing is None else packing.decode(block)


def _datasets(file: Any) -> list[str]:
    """The names of a file's arrays, leaving out coordinates and single values if it has others."""
    found: dict[str, bool] = {}
    labels = {f"/{name}" for name in netcdf.described_by(file.attrs)}

    def visit(name: str, node: Any) -> None:
        if _is_dataset(node):
            found[name] = bool(node.shape) and not node.is_scale
            others = netcdf.described_by(node.attrs)
            labels.update({posixpath.join(node.parent.name, each) for each in others} - {node.name})

    file.visititems(visit)
    return [name for name in found if found[name] and f"/{name}" not in labels] or list(found)


def _is_dataset(node: Any) -> bool:
    return hasattr(node, "is_scale")


def open_path(location: Location) -> Source:
    with _opened(location.path) as file:
        member = location.member
        if not member or not _is_dataset(file.get(member)):
            member = only_member(location, _datasets(file), "dataset")
        source = _describe(file[member], location.text, (location.path, member))
        packing = netcdf.read_packing(file[member].dtype, file[member].attrs)
    return dataclasses.replace(source, read=_Reader(location.path, member, packing))


def open_dataset(dataset: Any, name: str) -> Source:
    if not dataset:
        raise ConfigError(f"The HDF5 file of {name} is closed. Call `tiles` while it is open.")
    if dataset.file.mode != "r":
        dataset.file.flush()
    source = _describe(dataset, f"{dataset.file.filename}:{dataset.name}", _place(dataset))
    return dataclasses.replace(source, holder=dataset)


def _place(dataset: Any) -> Place | None:
    """Where others can find an open dataset, unless its file has been moved or replaced."""
    path = os.path.realpath(dataset.file.filename)
    found = dataset.name and _is_at(dataset.file, path)
    return (path, dataset.name.strip("/")) if found else None


def _is_at(file: Any, path: str) -> bool:
    if file.driver != "sec2" or not os.path.exists(path):
        return False
    return os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(path))


def _describe(dataset: Any, name: str, place: Place | None) -> Source:
    packing = netcdf.read_packing(dataset.dtype, dataset.attrs)

    def read(window: Window) -> Array:
        with reading(name):
            return _read(dataset, window, packing)

    dtype = packing.dtype if packing else dataset.dtype
    source = Source(
        name,
        dataset.shape or (),
        dtype,
        read,
        chunks=dataset.chunks,
        rows_along=None if dataset.chunks else dataset.ndim - 1,
        notices=(f"{name} is read as {dtype}, as its attributes ask: {packing}.",) * bool(packing),
    )
    if place is None:
        return source
    reader = _Reader(*place, packing)
    mapping = " ".join(netcdf.words(dataset.attrs.get("grid_mapping")))
    labels = Labels(
        netcdf.read_dimensions(dataset), reader.coordinates, reader.auxiliaries, mapping
    )
    source = dataclasses.replace(source, place=place, labels=labels)
    if dataset.is_virtual:
        # Where one of its files is out of sight, HDF5 gives fill values and no error.
        return source
    holder = os.path.realpath(dataset.file.filename)  # another file, behind an external link
    return dataclasses.replace(
        source, remote=reader, witness=holder, version=lambda: (file_version(holder), place[1])
    )


def given_output(dataset: Any, name: str) -> Output:
    if not dataset or dataset.file.mode == "r":
        raise read_only(name)
    packing = netcdf.read_packing(dataset.dtype, dataset.attrs)
    if packing and (packing.scale is not None or packing.offset is not None):
        raise ConfigError(
            f"{name} is packed ({packing}), and results are written as they are. "
            "Give a path, or a dataset without a scale and offset."
        )
    return GivenArray(dataset, name, _place(dataset))


class Hdf5Output(NpyOutput):
    """A kill can ruin an HDF5 file that is open for writing, so tiles are staged as `.npy`."""

    def __init__(self, location: Location) -> None:
        self._h5py = library("h5py", location.text)
        # The stage goes by the name as it was typed, which publishing doesn't change.
        super().__init__(location)
        self._member = location.member
        if not self._member and os.path.isfile(location.path):
            with _opened(location.path) as file:
                if names := _datasets(file):
                    self._member = only_member(location, names, "dataset")
        self._member = self._member or DEFAULT_NAME
        self.place = (location.path, self._member)
        self.location = dataclasses.replace(location, member=self._member)

    def exists(self) -> bool:
        if not super().exists():
            return False
        self._check_writable()
        with _opened(self.location.path) as file:
            parent = self._member
            while parent := posixpath.dirname(parent):
                if _is_dataset(file.get(parent)):
                    raise ConfigError(
                        f"In {self.name}, /{parent} is a dataset, not a group. Choose another name."
                    )
            node = file.get(self._member)
            if node is not None and (not _is_dataset(node) or node.is_scale):
                raise ConfigError(
                    f"{self.name} is a group or a dimension, which is never overwritten. "
                    "Name a dataset."
                )
            return node is not None

    def check(self, layout: Layout) -> None:
        super().check(layout)
        try:
            self._h5py.h5t.py_create(layout.dtype, logical=True)
        except TypeError:
            raise ConfigError(
                f"{self.name} can't hold {layout.dtype}. Return numbers, or write .npy or .zarr."
            ) from None

    def publish(self, layout: Layout, model: Model, durable: bool) -> None:
        path, finished = self.location.path, f"{self.stage.path}/finished"
        is_netcdf = self.location.suffix == "nc"
        with _PUBLISHING:
            coordinates = model.labels.coordinates() if is_netcdf else {}
            if os.path.exists(path):
                self._check_writable()
                if self._in_place():
                    with self._h5py.File(path, "r+") as file:
                        self._add(file, layout, model, coordinates)
                    staging.sync(path)
                    return
            while True:
                before = _version(path)
                if before is not None:
                    shutil.copyfile(path, finished)
                options = {"mode": "w", "track_order": True} if before is None else {"mode": "r+"}
                with self._h5py.File(finished, locking=False, **options) as file:
                    self._add(file, layout, model, coordinates)
                if durable or before is not None:
                    staging.sync(finished)
                # Another run may have added its own dataset meanwhile.
                with staging.locked(os.path.dirname(path)):
                    if _version(path) == before:
                        staging.replace(finished, path, durable)
                        return

    def _add(
        self, file: Any, layout: Layout, model: Model, coordinates: Mapping[str, Coordinate]
    ) -> None:
        assert self.file is not None
        # With no name until it is full, it changes nothing that the file's readers look at.
        dataset = file.create_dataset(None, layout.shape, layout.dtype, track_order=True)
        for window in slabs(layout.shape, None, SLAB_BYTES // max(1, layout.dtype.itemsize)):
            dataset[window] = self.file(window)
        *parents, name = self._member.split("/")
        group = file
        for parent in parents:
            group = group[parent] if parent in group else group.create_group(parent, True)
        if name in group:
            if isinstance(group.get(name, getlink=True), self._h5py.HardLink):
                netcdf.detach_dimensions(group[name])
            del group[name]
        group[name] = dataset
        if self.location.suffix == "nc" and all(layout.shape):
            names = model.dimensions(layout, f"{name}_dim")
            netcdf.attach_dimensions(group[name], names, coordinates)
            labels = model.labels
            netcdf.attach_auxiliaries(group[name], names, labels.auxiliaries(), labels.grid_mapping)
        file.flush()

    def _open_here(self) -> list[str]:
        """The modes in which this process has the file open."""
        h5f, h5i = self._h5py.h5f, self._h5py.h5i
        ids = h5f.get_obj_ids(types=h5f.OBJ_FILE | h5f.OBJ_DATASET | h5f.OBJ_GROUP)
        files = [self._h5py.File(h5i.get_file_id(each)) for each in ids if each.valid]
        return [file.mode for file in files if _is_at(file, self.location.path)]

    def _in_place(self) -> bool:
        """Whether to add to the file itself. A copy is safer: no kill can harm the original."""
        if modes := self._open_here():
            # After a rename, the caller's own writes would go to a file with no name.
            return "r+" in modes
        if os.path.getsize(self.location.path) <= LARGEST_COPY or _is_locked(self.location.path):
            return False
        with _opened(self.location.path) as file:
            # Newer files are marked as open, and after a kill refuse every reader.
            return bool(file.id.get_create_plist().get_version()[0] < 3)

    def _check_writable(self) -> None:
        path = self.location.path
        if not os.access(path, os.W_OK):
            raise ConfigError(
                f"Can't write {self.name}: the file is read-only. Allow writing, or choose another."
            )
        if "r+" not in self._open_here() and _is_locked(path, fcntl.LOCK_SH):
            raise ConfigError(
                f"Can't write {self.name}: the file is open for writing elsewhere. Close it there."
            )


def _is_locked(path: str, against: int = fcntl.LOCK_EX) -> bool:
    """HDF5's readers hold a shared lock on the file, and its writers an exclusive one."""
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, against | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _version(path: str) -> tuple[int, ...] | None:
    return (os.stat(path).st_ino, *file_version(path)) if os.path.exists(path) else None
