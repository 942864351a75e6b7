"""Make, check and unpack zips and wheels."""

import io
import os
import re
import stat
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from daskrig._errors import ConfigError
from daskrig._units import size_text

MOST_BYTES = 2**30  # unpacked
MOST_FILES = 100_000
ZIPS = (".zip", ".whl", ".egg")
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


def pack(label: str, path: Path) -> bytes:
    """Make a zip of a file or a folder, for the setup step with this label."""
    path.stat()  # raises if it is missing
    files = []
    size = 0
    for file in _files_in(path, frozenset()):
        files.append(file)
        size += file.stat().st_size
        check_size(str(path), size, len(files))
    if not files:
        raise ConfigError(
            f"The setup step {label} finds no file to send there. Hidden ones are left "
            "out, so name such a file itself."
        )
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", strict_timestamps=False) as archive:
        for file in files:
            archive.write(file, file.relative_to(path.parent))
    return packed.getvalue()


def _files_in(path: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Links are followed. Hidden files stay at home, because `.env` and `.git` hold secrets."""
    if path.is_file():
        yield path
    elif path.is_dir() and (real := path.resolve()) not in above:
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith(".") and entry.name != "__pycache__":
                yield from _files_in(entry, above | {real})


def read(path: Path) -> bytes:
    check_size(str(path), path.stat().st_size)
    if path.suffix.lower() in ZIPS:
        check_file(str(path), path)
    return path.read_bytes()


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
