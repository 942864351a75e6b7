"""Paths as people type them, taken apart into a format, a file and a name within the file."""

import importlib
import os
import re
from typing import Any, Literal
from urllib.parse import unquote

from daskrig._errors import ConfigError
from daskrig._plain_data import PlainData

Format = Literal["npy", "zarr", "raster", "hdf5"]

_SUFFIXES: dict[Format, tuple[str, ...]] = {
    "npy": ("npy",),
    "zarr": ("zarr",),
    "raster": ("tif", "tiff", "vrt", "jp2"),
    "hdf5": ("h5", "hdf5", "nc"),
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes}
_PATTERNS = (
    r"(?P<path>.*\.(?P<suffix>h5|hdf5|nc|zarr)):(?P<member>.*)",
    rf"(?P<path>.*\.(?P<suffix>{'|'.join(_FORMATS)}))/*",
    r"(?P<path>.*\.(?P<suffix>zarr))/(?P<member>.*)",
    r"(?P<path>.*\.(?P<suffix>tiff?)):/?(?P<member>\d+)",  # one image of several
    r"(?P<path>https?://[^?]*\.(?P<suffix>tiff?|vrt|jp2)\?.*)",  # a signed URL
)
_EXTRAS = {
    "h5netcdf": "hdf5",
    "h5py": "hdf5",
    "hdf5plugin": "hdf5",
    "imagecodecs": "stacks",
    "rasterio": "geotiff",
    "rioxarray": "geotiff",
    "tifffile": "geotiff",
    "xarray": "xarray",
    "zarr": "zarr",
}


class Location(PlainData):
    format: Format
    path: str  # absolute and without links, or a URL
    link: str  # absolute, with its links: libraries look for a file's companions beside this
    member: str  # with no slash at either end; empty for none
    suffix: str
    text: str  # for messages

    @property
    def is_url(self) -> bool:
        return is_url(self.path)


def locate(given: str | os.PathLike[str]) -> Location:
    typed = os.fspath(given)
    text = public(typed)
    matches = (re.fullmatch(pattern, typed, re.I | re.S) for pattern in _PATTERNS)
    match = next(filter(None, matches), None)
    if match is None:
        raise ConfigError(
            f"The suffix of {text!r} names no format. Use .npy, .zarr, .tif, .tiff, .vrt or .jp2, "
            "or .h5, .hdf5 or .nc as in 'file.h5:/group/dataset'. Or open it yourself, and pass "
            "the array."
        )
    path = match["path"]
    suffix = match["suffix"].lower()
    parts = [part for part in match.groupdict().get("member", "").split("/") if part]
    if {".", ".."} & set(parts):
        raise ConfigError(f"{text!r} has '.' or '..' in the name of its dataset. Spell it out.")
    if path.startswith(("file://", "local://")):
        path = path.partition("://")[2]
        path = path if os.path.exists(os.path.dirname(path)) else unquote(path)
    link = path
    if not is_url(path):
        folder, name = os.path.split(os.path.expanduser(path))
        link = os.path.join(os.path.realpath(folder), name)
        path = os.path.realpath(link)
    elif _FORMATS[suffix] not in ("zarr", "raster"):
        raise ConfigError(
            f"{text!r} is a URL, and only Zarr and rasters can be. Download the file first."
        )
    return Location(_FORMATS[suffix], path, link, "/".join(parts), suffix, text)


def is_url(path: str) -> bool:
    return re.match(r"(\w+::)*[a-zA-Z][\w+.-]*://", path) is not None


def is_shared(path: str) -> bool:
    """Whether other processes may see the same data there."""
    return not path.startswith("memory://")


def public(text: str) -> str:
    """Leave out the passwords of URLs, and their queries, which hold the tokens of signed ones."""
    text = re.sub(r"(://[^/:@\s]*):[^/\s]*@", r"\1:***@", text)
    return re.sub(r"(://[^?\s]*\?)[^\s'\"]+", r"\1***", text)


def library(name: str, needed_for: str) -> Any:
    """Import a format's library, or name the extra that brings it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        extra = _EXTRAS[name.partition(".")[0]]
        raise ConfigError(
            f"{needed_for} needs {name}, which can't be imported ({error}). "
            f"Run: pip install 'daskrig[{extra}]'"
        ) from error


def file_system(url: str) -> tuple[Any, str]:
    """fsspec's file system for a URL or a path, with nothing cached, and the name within it."""
    import fsspec

    files, name = fsspec.core.url_to_fs(url)
    files.invalidate_cache()
    return files, name


def only_member(location: Location, names: list[str], noun: str) -> str:
    """The one array in a file or group for which the caller gave no name."""
    if len(names) == 1 and not location.member:
        return names[0]
    base = location.text.rstrip("/")
    if location.member:
        base = base.removesuffix(location.member).rstrip("/:")
    if not names:
        raise ConfigError(f"{base} holds no {noun}. Check the path.")
    listed = ", ".join(f"/{name}" for name in names[:40]) + (", ..." if len(names) > 40 else "")
    problem = f"has no {noun} /{location.member}" if location.member else f"has several {noun}s"
    raise ConfigError(
        f"{base} {problem}. It holds: {listed}. Name one, as in {f'{base}:/{names[0]}'!r}."
    )
