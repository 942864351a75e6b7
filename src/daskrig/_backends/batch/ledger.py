"""What a run has submitted, on disk, so that its jobs can be cancelled when its driver is dead.

Each line is one JSON object: `{"version", "settings", "host"}` first, then `{"name"}` before a
submit command runs, and `{"name", "ids"}` when its outcome is known. The file is removed once the
queue has none of the jobs.
"""

import contextlib
import dataclasses
import json
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from daskrig._backends.batch.dialect import Settings

FILE = "ledger.jsonl"


@dataclass(frozen=True)
class Entries:
    settings: Settings
    host: str
    submitted: dict[str, list[str] | None]  # ids by name; None: not known


class Ledger:
    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / FILE

    def begin(self, settings: Settings) -> None:
        self._write(version=1, settings=dataclasses.asdict(settings), host=socket.gethostname())

    def intend(self, name: str) -> None:
        self._write(name=name)

    def settle(self, name: str, ids: list[str]) -> None:
        self._write(name=name, ids=ids)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()

    def read(self) -> Entries | None:
        """Return what may still be in the queue, if anything."""
        try:
            lines = self.path.read_bytes().splitlines()
        except (FileNotFoundError, NotADirectoryError):
            return None
        known = {field.name for field in dataclasses.fields(Settings)}
        settings, host = None, ""
        submitted: dict[str, list[str] | None] = {}
        for line in lines:
            try:
                entry = json.loads(line)
                if "settings" in entry:
                    given = {key: value for key, value in entry["settings"].items() if key in known}
                    settings, host = Settings(**given), entry["host"]
                elif "name" in entry:
                    submitted[entry["name"]] = entry.get("ids")
            except (ValueError, TypeError, KeyError, AttributeError):
                continue  # cut short by the driver's death
        submitted = {name: ids for name, ids in submitted.items() if ids != []}
        return Entries(settings, host, submitted) if settings and submitted else None

    def _write(self, **entry: Any) -> None:
        with self.path.open("a+b") as file:
            torn = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write((b"\n" if torn else b"") + json.dumps(entry).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
