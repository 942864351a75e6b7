"""Paths as people type them, taken apart into a format, a file and a name within the file."""

import importlib
import os
import re
from dataclasses import dataclass
from types import ModuleType
from typing import Literal
from urllib.parse import unquote

from daskrig._errors import ConfigError

Format = Literal["npy", "zarr", "geotiff", "hdf5"]

_FORMATS: dict[str, Format] = {
    "npy": "npy",
    "zarr": "zarr",
    "tif": "geotiff",
    "tiff": "geotiff",
    "h5": "hdf5",
    "hdf5": "hdf5",
    "nc": "hdf5",
}
_NAMED = re.compile(r"(?P<path>.*\.(?P<suffix>h5|hdf5|nc|zarr)):(?P<member>.*)", re.I | re.S)
_PLAIN = re.compile(rf"(?P<path>.*\.(?P<suffix>{'|'.join(_FORMATS)}))/*", re.I | re.S)
_IN_GROUP = re.compile(r"(?P<path>.*\.(?P<suffix>zarr))/(?P<member>.*)", re.I | re.S)
_EXTRAS = {"zarr": "zarr", "fsspec": "zarr", "h5py": "hdf5", "rasterio": "geotiff"}


@dataclass(frozen=True, slots=True)
class Location:
    format: Format
    path: str  # absolute and without links, or a URL
    member: str  # with no slash at either end; empty for none
    suffix: str
    text: str  # for messages

    @property
    def is_url(self) -> bool:
        return is_url(self.path)


def locate(given: str | os.PathLike[str]) -> Location:
    typed = os.fspath(given)
    text = public(typed)
    match = _NAMED.fullmatch(typed) or _PLAIN.fullmatch(typed) or _IN_GROUP.fullmatch(typed)
    if match is None:
        raise ConfigError(
            f"The suffix of {text!r} names no format. Use .npy, .zarr, .tif or .tiff, or .h5, "
            ".hdf5 or .nc as in 'file.h5:/group/dataset'. Or open it yourself, and pass the array."
        )
    path, suffix = match["path"], match["suffix"].lower()
    parts = [part for part in match.groupdict().get("member", "").split("/") if part]
    if {".", ".."} & set(parts):
        raise ConfigError(f"{text!r} has '.' or '..' in the name of its dataset. Spell it out.")
    if path.startswith(("file://", "local://")):
        path = path.partition("://")[2]
        path = path if os.path.exists(os.path.dirname(path)) else unquote(path)
    if not is_url(path):
        path = os.path.realpath(os.path.expanduser(path))
    elif suffix != "zarr":
        raise ConfigError(f"{text!r} is a URL, and only Zarr can be. Download the file first.")
    return Location(_FORMATS[suffix], path, "/".join(parts), suffix, text)


def is_url(path: str) -> bool:
    return re.match(r"(\w+::)*[a-zA-Z][\w+.-]*://", path) is not None


def public(text: str) -> str:
    """Leave out the passwords of URLs, and their queries, which hold the tokens of signed ones."""
    text = re.sub(r"(://[^/:@\s]*):[^/\s]*@", r"\1:***@", text)
    return re.sub(r"(://[^?\s]*\?)[^\s'\"]+", r"\1***", text)


def library(name: str, needed_for: str) -> ModuleType:
    """Import a format's library, or name the extra that brings it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ConfigError(
            f"{needed_for} needs {name}, which can't be imported ({error}). "
            f"Run: pip install 'daskrig[{_EXTRAS[name]}]'"
        ) from error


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
