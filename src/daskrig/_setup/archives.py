"""Check and unpack zips and wheels."""

import os
import re
import stat
import zipfile
from pathlib import Path, PurePosixPath

from daskrig._errors import ConfigError
from daskrig._units import size_text

MOST_BYTES = 2**30  # unpacked
MOST_FILES = 100_000
_WHEELS_MODULES = re.compile(r"^[^/]*\.data/(purelib|platlib)/")  # these belong at the top


def check_size(name: str, size: int, files: int = 1) -> None:
    if size > MOST_BYTES or files > MOST_FILES:
        raise ConfigError(
            f"{name} is too large: the limit is {size_text(MOST_BYTES)} unpacked, in "
            f"{MOST_FILES:,} files. Put it where the workers can read it themselves."
        )


def check_file(name: str, path: Path) -> None:
    """Refuse a zip that is too large, or that is not safe to unpack."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except zipfile.BadZipFile as error:
        raise ConfigError(f"{name} can't be read as a zip: {error}. Fetch it again.") from None
    # `zipfile` never yields more than a member's stated size, so those can be trusted.
    check_size(name, sum(member.file_size for member in members), len(members))
    for member in members:
        entry = PurePosixPath(member.filename.replace("\\", "/"))
        if entry.is_absolute() or ".." in entry.parts:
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


def unpack(path: Path, folder: Path) -> None:
    check_file(path.name, path)
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.replace("\\", "/")  # some Windows tools write these
            member.filename = _WHEELS_MODULES.sub("", name)
            if not member.filename:
                continue
            target = archive.extract(member, folder)
            if member.external_attr >> 16 & stat.S_IXUSR:
                os.chmod(target, 0o700)
