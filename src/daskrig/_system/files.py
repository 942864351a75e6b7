"""Private files and folders, and logs."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

_TERMINAL_CODES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write_private(path: Path, data: bytes) -> None:
    """Write a file that nobody else can read, not even for a moment."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)


def path_of_open_file(fd: int) -> str:
    """Where this user's other processes can open it, even once it has no name. Needs `/proc`."""
    return f"{os.path.realpath('/proc/self/fd')}/{fd}"


def is_private(folder: Path) -> bool:
    """Whether only this user can enter it. Anybody may have taken a temporary name first."""
    found = folder.lstat()
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o77


def append_to_log(path: Path, data: bytes) -> None:
    """A log that can't be written never stops a run."""
    with suppress(OSError), path.open("ab") as file:
        file.write(data)


def log_tail(path: Path | str) -> str:
    """The last lines of a log, fit to quote, or nothing."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 4000))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return ""
    return quotable("\n".join(lines[-15:]))


def quotable(text: str) -> str:
    """Drop the colours, and whatever else a terminal would obey, from another program's words."""
    return _TERMINAL_CODES.sub("", text).rstrip()
