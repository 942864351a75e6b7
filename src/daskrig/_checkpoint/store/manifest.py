"""A checkpoint's folder: which files are ours, who may write to them, and what they came from."""

import contextlib
import json
import os
import shlex
import stat
import zlib
from dataclasses import dataclass
from pathlib import Path

from daskrig._checkpoint.store import lock, records
from daskrig._errors import ConfigError

FORMAT = 2
RESULTS = "daskrig-results.bin"
# Two copies, so that damage to one costs no item.
COPIES = ("daskrig-checkpoint.json", "daskrig-checkpoint.copy.json")
_DRAFT = "daskrig-checkpoint.tmp"


@dataclass(frozen=True)
class Manifest:
    marker: bytes
    identity: dict[str, str]
    format: int = FORMAT


def check_folder(folder: Path) -> None:
    """Refuse a folder that isn't private, or that holds something else."""
    if not folder.is_dir():
        raise ConfigError(
            f"The checkpoint {folder} is a file or a broken link, not a folder.\n"
            "  Give `checkpoint=` a new or empty folder."
        )
    names = set(os.listdir(folder))
    foreign = sorted(
        name
        for name in names - {_DRAFT, "lost+found"}
        if not name.startswith(".") and not lock.NAME.fullmatch(name)
    )
    if foreign and names.isdisjoint({RESULTS, *COPIES}):
        raise ConfigError(
            f"The folder {folder} is not a checkpoint: it holds other files, "
            f"such as {foreign[0]!r}.\n  Give `checkpoint=` a new or empty folder."
        )
    _check_private(folder, folder, folder.stat())


def open_private(path: Path, flags: int) -> int:
    """Open one of our files. The check is of what was opened, so it can't be swapped."""
    fd = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    try:
        _check_private(path.parent, path, os.fstat(fd))
    except BaseException:
        os.close(fd)
        raise
    return fd


def _check_private(folder: Path, path: Path, status: os.stat_result) -> None:
    if status.st_uid != os.geteuid():
        evidence = f"{path} belongs to another user (id {status.st_uid})"
        fix = "copy it to a folder of your own"
    elif status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        evidence = f"{path} is writable by them ({stat.filemode(status.st_mode)})"
        fix = f"run: chmod -R go-w {shlex.quote(str(folder))}"
    else:
        return
    raise ConfigError(
        f"Other users can write to the checkpoint {folder}: {evidence}.\n"
        "  A checkpoint holds pickles, and loading a pickle can run any code.\n"
        f"  Use a new folder, or if you trust what is in this one, {fix}"
    )


def read(folder: Path) -> list[Manifest | None]:
    """Each copy, or `None` where it is missing or damaged."""
    return [_read_copy(folder / name) for name in COPIES]


def _read_copy(path: Path) -> Manifest | None:
    try:
        with open(path, "rb", opener=lambda _, flags: open_private(path, flags)) as file:
            text = file.read()
    except FileNotFoundError:
        return None
    try:
        fields = json.loads(text)
        if fields["format"] <= FORMAT:
            manifest = Manifest(
                bytes.fromhex(fields["marker"]), fields["identity"], fields["format"]
            )
            is_sound = (
                fields["checksum"] == _checksum(manifest)
                and len(manifest.marker) == records.MARKER_SIZE
                and all(isinstance(part, str) for part in dict.values(manifest.identity))
            )
            return manifest if is_sound else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    raise ConfigError(
        f"The checkpoint {path.parent} is from a newer daskrig: {path.name} says format "
        f"{fields['format']}, and this release reads up to {FORMAT}.\n"
        "  Upgrade daskrig, or use another folder."
    )


def write(folder: Path, manifest: Manifest) -> None:
    fields = {
        "format": FORMAT,
        "marker": manifest.marker.hex(),
        "identity": manifest.identity,
        "checksum": _checksum(manifest),
    }
    draft = folder / _DRAFT
    try:
        for name in COPIES:
            with open(open_private(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "w") as file:
                file.write(json.dumps(fields, indent=2) + "\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(folder / name)
    finally:
        draft.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Not every file system can sync a folder.
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def _checksum(manifest: Manifest) -> int:
    return zlib.crc32(manifest.marker + json.dumps(manifest.identity, sort_keys=True).encode())
