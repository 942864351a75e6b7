"""What a run has submitted, on disk, so that its jobs can be cancelled when its driver is dead.

Each line is one JSON object: `{"version", "settings", "host"}` first, then `{"name"}` before a
submit command runs, and `{"name", "ids"}` when its outcome is known. A pool's lines also have
`"pool"`. `{"cleared"}` says that the queue has none of a pool's jobs, and the file is removed once
that holds for all.
"""

import json
import os
import socket
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from daskrig._backends.batch.dialect import Settings
from daskrig._runs import LEDGER


@dataclass
class Entries:
    """One pool's."""

    settings: Settings | None = None  # None: that line is damaged
    host: str = ""
    submitted: dict[str, list[str] | None] = field(default_factory=dict)  # ids; None: not known


class Ledger:
    def __init__(self, run_dir: Path, pool: str = "") -> None:
        """It writes the lines of this pool, and reads those of all."""
        self.path = run_dir / LEDGER
        self._pool = pool

    def begin(self, settings: Settings) -> None:
        self._write(version=1, settings=asdict(settings), host=socket.gethostname())

    def intend(self, name: str) -> None:
        self._write(name=name)

    def settle(self, name: str, ids: list[str]) -> None:
        with suppress(OSError):  # Its name is there, and is enough.
            self._write(name=name, ids=ids)

    def clear(self) -> None:
        """Note that the queue has none of this pool's jobs."""
        with suppress(OSError):
            left = self.read()
            # The cluster's own pool closes last. Until then, the file has settings that it needs.
            if not self._pool and left.keys() <= {""}:
                self.path.unlink()
            elif self._pool in left:
                self._write(cleared=True)

    def read(self) -> dict[str, Entries]:
        """Return what may still be in the queue, by pool."""
        pools = defaultdict[str, Entries](Entries)
        with suppress(FileNotFoundError, NotADirectoryError):
            for text in self.path.read_bytes().splitlines():
                # A line may have been cut short by the driver's death.
                with suppress(ValueError, RecursionError, msgspec.ValidationError):
                    line = msgspec.convert(json.loads(text), dict[str, Any])
                    _take_in(line, pools[str(line.get("pool", ""))])
        return {pool: entries for pool, entries in pools.items() if entries.submitted}

    def _write(self, **entry: Any) -> None:
        if self._pool:
            entry["pool"] = self._pool
        with self.path.open("a+b") as file:
            torn = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write((b"\n" if torn else b"") + json.dumps(entry).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())


def _take_in(line: dict[str, Any], entries: Entries) -> None:
    match line:
        case {"cleared": True}:
            entries.submitted.clear()
        case {"settings": settings, "host": str(host)}:
            entries.settings = msgspec.convert(settings, Settings)
            entries.host = host
        case {"name": str(name), "ids": []}:
            entries.submitted.pop(name, None)
        case {"name": str(name)}:
            entries.submitted[name] = None  # which stays, should its ids be damaged
            entries.submitted[name] = msgspec.convert(line.get("ids"), list[str] | None)
