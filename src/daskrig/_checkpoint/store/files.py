"""The files in a checkpoint's folder. They hold pickles, so nobody else may write to them."""

import os
import shlex
import stat
from collections.abc import Iterable
from pathlib import Path

from daskrig._checkpoint.store import lock
from daskrig._errors import ConfigError

RESULTS = "daskrig-results.bin"
MANIFESTS = ("daskrig-checkpoint.json", "daskrig-checkpoint.copy.json")
_DRAFT = "daskrig-checkpoint.tmp"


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
    if foreign and names.isdisjoint({RESULTS, *MANIFESTS}):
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


def read(path: Path) -> bytes:
    with open(open_private(path, os.O_RDONLY), "rb") as file:
        return file.read()


def replace(path: Path, pieces: Iterable[bytes | memoryview], sync: bool) -> None:
    """Write a file that appears whole or not at all. One thread at a time, in a locked folder."""
    draft = path.with_name(_DRAFT)
    try:
        with open(open_private(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
            file.writelines(pieces)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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
