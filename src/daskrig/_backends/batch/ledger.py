"""What a run has submitted, on disk, so that its jobs can be cancelled when its driver is dead.

Each line is one JSON object: `{"version", "settings", "host"}` first, then `{"name"}` before a
submit command runs, and `{"name", "ids"}` when its outcome is known. A pool's lines also have
`"pool"`. `{"cleared"}` says that the queue has none of a pool's jobs, and the file is removed once
that holds for all.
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
from daskrig._errors import DaskrigError

FILE = "ledger.jsonl"


@dataclass(frozen=True)
class Entries:
    settings: Settings
    host: str
    submitted: dict[str, list[str] | None]  # ids by name; None: not known


class Ledger:
    """One pool's lines in it."""

    def __init__(self, run_dir: Path, pool: str = "") -> None:
        self.path = run_dir / FILE
        self._pool = pool

    def of_all_pools(self) -> list["Ledger"]:
        """The cluster's own comes last, as only that one removes the file."""
        pools = {pool for line in self._lines() if isinstance(pool := line.get("pool"), str)}
        return [Ledger(self.path.parent, pool) for pool in sorted(pools | {""}, reverse=True)]

    def begin(self, settings: Settings) -> None:
        self._write(version=1, settings=dataclasses.asdict(settings), host=socket.gethostname())

    def intend(self, name: str) -> None:
        self._write(name=name)

    def settle(self, name: str, ids: list[str]) -> None:
        self._write(name=name, ids=ids)

    def remove(self) -> None:
        """Remove the file, with the lines of all pools."""
        with contextlib.suppress(OSError):
            self.path.unlink()

    def clear(self) -> None:
        """Note that the queue has none of this pool's jobs."""
        with contextlib.suppress(OSError, DaskrigError):
            if not self._pool and not any(other.read() for other in self.of_all_pools()[:-1]):
                self.remove()
            elif self.read():
                self._write(cleared=True)

    def read(self) -> Entries | None:
        """Return what may still be in the queue, if anything. Raises `DaskrigError`."""
        settings = None
        host = ""
        submitted: dict[str, list[str] | None] = {}
        for line in self._lines():
            with contextlib.suppress(TypeError):
                match line if line.get("pool", "") == self._pool else None:
                    case {"cleared": True}:
                        submitted.clear()
                    case {"settings": dict(given), "host": str(host)}:
                        settings = _settings(given)
                    case {"name": str(name), "ids": list(ids)} if _is_texts(ids):
                        submitted[name] = ids
                    case {"name": str(name)}:
                        submitted[name] = None
        submitted = {name: ids for name, ids in submitted.items() if ids != []}
        if submitted and not settings:
            raise DaskrigError(
                f"{self.path} is damaged, and doesn't say which scheduler had its jobs. Cancel "
                f"any with a name like {next(iter(submitted))!r} yourself, then delete that file."
            )
        return Entries(settings, host, submitted) if settings and submitted else None

    def _lines(self) -> list[dict[str, Any]]:
        lines = []
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for text in self.path.read_bytes().splitlines():
                # A line may have been cut short by the driver's death.
                with contextlib.suppress(ValueError, RecursionError):
                    lines.append(json.loads(text))
        return [line for line in lines if isinstance(line, dict)]

    def _write(self, **entry: Any) -> None:
        if self._pool:
            entry["pool"] = self._pool
        with self.path.open("a+b") as file:
            torn = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write((b"\n" if torn else b"") + json.dumps(entry).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())


def _settings(given: dict[str, Any]) -> Settings | None:
    """A later release may have written more of them."""
    known = {field.name for field in dataclasses.fields(Settings)}
    settings = Settings(**{name: value for name, value in given.items() if name in known})
    lists = ([settings.backend], settings.directives, settings.submit_args, settings.cancel_args)
    return settings if all(map(_is_texts, lists)) else None


def _is_texts(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(text, str) for text in value)
