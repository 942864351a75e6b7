"""What a checkpoint's results came from. It is stored twice, so damage to one costs no item."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

from daskrig._checkpoint.store import files, records
from daskrig._errors import ConfigError
from daskrig._system import disk

FORMAT = 2


@dataclass(frozen=True)
class Manifest:
    marker: bytes
    identity: dict[str, str]
    format: int = FORMAT


def read(folder: Path) -> list[Manifest | None]:
    """Each copy, or `None` where it is missing or damaged."""
    return [_read_copy(folder / name) for name in files.MANIFESTS]


def stored(folder: Path) -> Manifest | None:
    """The first copy that is sound."""
    return next(filter(None, read(folder)), None)


def _read_copy(path: Path) -> Manifest | None:
    try:
        text = files.read(path)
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
    text = json.dumps(fields, indent=2) + "\n"
    for name in files.MANIFESTS:
        files.replace(folder / name, [text.encode()], sync=True)
    disk.sync_folder(str(folder))


def _checksum(manifest: Manifest) -> int:
    return zlib.crc32(manifest.marker + json.dumps(manifest.identity, sort_keys=True).encode())
