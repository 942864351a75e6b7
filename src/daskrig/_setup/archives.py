"""Check and unpack zips and wheels."""

import shutil
import stat
import zipfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from daskrig._errors import ConfigError
from daskrig._units import size_text

MOST_BYTES = 2**30  # unpacked
MOST_FILES = 100_000


def check_size(name: str, size: int, files: int = 1) -> None:
    if size > MOST_BYTES or files > MOST_FILES:
        raise ConfigError(
            f"{name} is too large: the limit is {size_text(MOST_BYTES)} unpacked, in "
            f"{MOST_FILES:,} files. Put it where the workers can read it themselves."
        )


def check(name: str, members: Sequence[zipfile.ZipInfo]) -> None:
    """`zipfile` never yields more than a member's stated size, so those can be trusted."""
    check_size(name, sum(member.file_size for member in members), len(members))
    for member in members:
        path = PurePosixPath(member.filename.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts:
            problem = "would be written outside its folder"
        elif stat.S_ISLNK(member.external_attr >> 16):
            problem = "is a symbolic link"
        elif member.flag_bits & 1:
            problem = "is encrypted"
        else:
            continue
        raise ConfigError(
            f"{name} is refused: its entry {member.filename[:200]!r} {problem}. "
            "Make the archive again, of plain files, from inside their folder."
        )


def check_file(name: str, path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            check(name, archive.infolist())
    except zipfile.BadZipFile as error:
        raise ConfigError(f"{name} can't be read as a zip: {error}. Fetch it again.") from None


def unpack(path: Path, folder: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        check(path.name, archive.infolist())
        for member in archive.infolist():
            parts = PurePosixPath(member.filename.replace("\\", "/")).parts
            if parts[1:2] in (("purelib",), ("platlib",)) and parts[0].endswith(".data"):
                parts = parts[2:]  # a wheel's modules
            target = folder.joinpath(*parts)
            if member.filename.endswith(("/", "\\")):
                target.mkdir(parents=True, exist_ok=True)
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(member) as source, open(target, "wb") as copy:
                shutil.copyfileobj(source, copy)
            if member.external_attr >> 16 & stat.S_IXUSR:
                target.chmod(0o700)
