"""Finds and reads the logs of a run's workers and jobs."""

import codecs
import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from daskrig._runs import RECORD, Run, all_runs

_CHUNK = 2**16


@dataclass(frozen=True)
class Log:
    kind: str  # "worker" or "job"
    name: str
    id: str  # the scheduler's, for a job
    path: Path

    @property
    def label(self) -> str:
        return f"{self.name} ({self.id})" if self.id else self.name

    @property
    def size(self) -> int:
        return self.path.stat().st_size


def all_logs(run: Run, with_ids: bool = False) -> list[Log]:
    jobs = _lines_of(run, "job") if with_ids else ()
    ids = {str(job.get("job")): str(job.get("id")) for job in jobs}
    return [
        Log(kind, path.stem, ids.get(path.stem, "") if kind == "job" else "", path)
        for kind in ("job", "worker")
        for path in sorted((run.path / f"{kind}s").glob("*.log"), key=lambda p: (len(p.name), p))
        if path.is_file()
    ]


def _lines_of(run: Run, kind: str) -> Iterator[dict[str, Any]]:
    """Pick one kind of line from the record, which is much quicker than reading it."""
    start = f'{{"type":"{kind}"'.encode()
    with suppress(OSError), open(run.path / RECORD, "rb") as file:
        for line in file:
            if line.startswith(start):
                with suppress(ValueError, RecursionError):
                    yield json.loads(line)


def owner_of_workers(run: Run) -> Run:
    """Under `daskrig run` or `up`, the logs are in the earlier run that started the scheduler."""

    def address(of: Run) -> object:
        return next(_lines_of(of, "dask"), {}).get("address")

    if all_logs(run) or not (own := address(run)):
        return run
    earlier = (other for other in all_runs(run.path.parent) if other.name < run.name)
    return next((other for other in earlier if all_logs(other) and address(other) == own), run)


def matching(logs: list[Log], kind: str, wanted: str) -> list[Log]:
    """Pick by name or job id, or failing that by the start of a name."""
    logs = [log for log in logs if log.kind == kind]
    exact = [log for log in logs if wanted in (log.name, log.id)]
    return exact or [log for log in logs if log.name.startswith(wanted)]


def start_of_last(path: Path, lines: int) -> int:
    """Find where a file's last lines begin, without reading the rest."""
    with open(path, "rb") as file:
        end = file.seek(0, 2)
        position = end - 1  # a line end there closes the last line, and opens none
        while lines and position > 0:
            start = file.seek(max(position - _CHUNK, 0))
            data = file.read(position - start)
            at = len(data)
            while (at := data.rfind(b"\n", 0, at)) >= 0:
                lines -= 1
                if not lines:
                    return start + at + 1
            position = start
        return 0 if lines else end


def read_logs(
    find: Callable[[], list[Log]], last: int | None, go_on: Callable[[], bool]
) -> Iterator[tuple[Log, str]]:
    """Yield the logs' text, and then what is added to them for as long as `go_on()`."""
    places: dict[Path, int] = {}
    decoders: dict[Path, codecs.IncrementalDecoder] = {}  # a read may end inside a character
    while True:
        again = go_on()  # asked first, so that the last words are read
        for log in find():
            if log.path not in places:
                places[log.path] = 0 if last is None else start_of_last(log.path, last)
                decoders[log.path] = codecs.getincrementaldecoder("utf-8")("backslashreplace")
            if log.size <= places[log.path]:
                continue
            with open(log.path, "rb") as file:
                file.seek(places[log.path])
                while data := file.read(_CHUNK):
                    places[log.path] += len(data)
                    yield log, decoders[log.path].decode(data)
        if not again:
            return
        last = None  # a log that appears from now on is new, so show all of it
        time.sleep(0.5)
