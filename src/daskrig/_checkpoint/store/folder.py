"""A folder that keeps finished items from one call to the next."""

import contextlib
import errno
import os
import secrets
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Self

from daskrig._checkpoint.fingerprint.identity import changes
from daskrig._checkpoint.store import files, manifest, records
from daskrig._checkpoint.store.growth import GrowthLog
from daskrig._checkpoint.store.lock import Lock
from daskrig._checkpoint.store.manifest import Manifest
from daskrig._errors import ConfigError, DaskrigError
from daskrig._units import count_text, size_text

SYNC_SECONDS = 1.0
_SLOW_TO_READ = 1 << 30
# The key of a record that lists the offsets of damage that has been reported.
_REPORTED = b"daskrig:reported"
_SPAN = struct.Struct("<QQ")


def stored_identity(folder: Path) -> dict[str, str] | None:
    """What the checkpoint in `folder` came from, or `None` if there is none that can say."""
    try:
        stored = manifest.stored(Path(folder).expanduser())
    except OSError:
        return None
    return stored.identity if stored else None


class Store:
    """An open, locked checkpoint. `get` and `kept` know only what was there at opening.

    One thread may `get` while another `add`s.
    """

    def __init__(
        self,
        folder: Path,
        identity: Mapping[str, str],
        if_changed: str,
        notify: Callable[[str], None],
    ) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._notify = notify
        self._index = records.Index()
        self._unsynced = False
        self._sync_error: OSError | None = None
        self._reading = threading.Lock()
        self._writing = threading.Lock()
        self._closed = threading.Event()
        self._syncer = threading.Thread(
            target=self._sync_often, name="daskrig-checkpoint-sync", daemon=True
        )
        try:
            with contextlib.ExitStack() as undo:
                with contextlib.suppress(FileExistsError):
                    self.folder.mkdir(0o700, parents=True)
                files.check_folder(self.folder)
                self._lock = Lock(self.folder, notify)
                undo.callback(self._lock.release)
                copies = manifest.read(self.folder)
                flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
                self._fd = files.open_private(self.folder / files.RESULTS, flags)
                undo.callback(os.close, self._fd)
                self._reader = records.Reader(self._fd)
                self._resume(copies, dict(identity), if_changed)
                self._growth = GrowthLog(self.folder)
                self._syncer.start()
                self._undo = undo.pop_all()
        except OSError as error:
            raise self.failure("open", error) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.suppress(DaskrigError) if kind else contextlib.nullcontext():
            self.close()

    @property
    def kept(self) -> int:
        return self._index.count

    def get(self, key: bytes) -> bytes | None:
        """The newest record with this key."""
        found = self.get_all(key, most=1)
        return found[0] if found else None

    def get_all(self, key: bytes, most: int | None = None) -> list[bytes]:
        found: list[bytes] = []
        with self._reading:
            for start, end in self._index.places(key) if self._index.count else ():
                try:
                    payload = self._reader.payload(start, end, key)
                except OSError as error:
                    raise self.failure("read", error) from error
                if payload is None:
                    self._notify(
                        f"The checkpoint {self.folder} was damaged at byte {start:,} while in "
                        "use. The item there will be run again."
                    )
                    continue
                found.append(payload)
                if len(found) == most:
                    break
            self._growth.looked_up(key, bool(found))
        return found

    def add(self, keys: Sequence[bytes], payloads: Sequence[bytes]) -> None:
        """Keep results. Once this returns, they survive the death of this process."""
        with self._changing():
            try:
                records.append(self._fd, self._marker, keys, payloads)
            finally:
                self._unsynced = True
            self._growth.add(keys)

    def clear(self) -> None:
        """Forget every result."""
        with self._changing(), self._reading:
            self._empty()

    def close(self) -> None:
        with self._writing, self._reading:
            if self._closed.is_set():
                return
            self._closed.set()
            self._growth.close()
            self._index = records.Index()
        try:
            with self._undo:
                self._syncer.join()
                self._sync()
                if self._sync_error:
                    raise self._sync_error
        except OSError as error:
            raise self.failure("write to", error) from error

    def _resume(
        self, copies: list[Manifest | None], identity: dict[str, str], if_changed: str
    ) -> None:
        stored = next(filter(None, copies), None)
        size = os.fstat(self._fd).st_size
        if size:
            if stored:
                self._marker = stored.marker
                differences = changes(stored.identity, identity, stored.format)
            else:
                self._marker = os.pread(self._fd, records.MARKER_SIZE, 0)
                differences = [f"{files.MANIFESTS[0]} and its copy are damaged or missing"]
            if differences:
                self._handle_changes(differences, if_changed)
            elif None in copies:
                name = files.MANIFESTS[copies.index(None)]
                self._notify(f"{self.folder / name} was damaged or missing. Its copy was used.")
            self._load()
        if not os.fstat(self._fd).st_size:
            # After a restart it is new, so that a reader can tell that the old records are gone.
            old = stored.marker if stored and stored.identity == identity else None
            self._marker = old or secrets.token_bytes(records.MARKER_SIZE)
        current = Manifest(self._marker, identity)
        if any(copy != current for copy in copies):
            manifest.write(self.folder, current)

    def _handle_changes(self, differences: list[str], if_changed: str) -> None:
        if if_changed == "error":
            raise ConfigError(
                f"The results in the checkpoint {self.folder} may not be what this call computes:\n"
                + "".join(f"    {line}\n" for line in differences)
                + '  Pass if_changed="keep" to use them anyway, or if_changed="restart" to discard '
                "them, or use another folder."
            )
        if if_changed == "restart":
            self._empty()
        action = "Discarded" if if_changed == "restart" else "Keeping"
        self._notify(f"{action} the results in {self.folder}: {'; '.join(differences)}.")

    def _load(self) -> None:
        size = os.fstat(self._fd).st_size
        if size > _SLOW_TO_READ:
            self._notify(f"Checking {size_text(size)} of results in {self.folder}.")
        damage: list[records.Span] = []
        with open(self._fd, "rb", buffering=1 << 16, closefd=False) as file:
            self._index = records.Index(self._results(file, damage))
            if (
                damage
                and damage[-1].end == size
                and records.is_torn(file, self._marker, damage[-1])
            ):
                os.ftruncate(self._fd, damage.pop().start)
        if damage:
            self._notify(
                f"The checkpoint {self.folder} is damaged in {count_text(len(damage), 'place')}, "
                f"from byte {damage[0].start:,} of {files.RESULTS} "
                f"({size_text(sum(span.end - span.start for span in damage))} in all). "
                f"The items there will be run again; {self._index.count:,} others are intact."
            )
            reported = b"".join(_SPAN.pack(span.start, span.end) for span in damage)
            with contextlib.suppress(OSError):
                records.append(self._fd, self._marker, [_REPORTED], [reported])

    def _results(self, file: BinaryIO, damage: list[records.Span]) -> Iterator[records.Span]:
        """The records that hold results. Damage that is news is put in `damage`."""
        for span in records.scan(file, self._marker):
            if span.key is None:
                damage.append(span)
            elif span.key != _REPORTED:
                yield span
            elif payload := records.Reader(self._fd).payload(span.start, span.end, _REPORTED):
                known = set(_SPAN.iter_unpack(payload))
                damage[:] = [place for place in damage if place[:2] not in known]

    def _empty(self) -> None:
        os.ftruncate(self._fd, 0)
        # Else a power cut could leave old results under a new manifest.
        os.fsync(self._fd)
        self._index = records.Index()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._writing:
            if self._closed.is_set():
                raise DaskrigError(f"The checkpoint {self.folder} is closed.")
            try:
                self._lock.confirm()
                if self._sync_error:
                    error = self._sync_error
                    self._sync_error = None
                    raise error
                yield
            except OSError as error:
                raise self.failure("write to", error) from error

    def _sync_often(self) -> None:
        while not self._closed.wait(SYNC_SECONDS):
            self._sync()

    def _sync(self) -> None:
        if self._unsynced:
            self._unsynced = False
            try:
                os.fsync(self._fd)
            except OSError as error:  # NFS tells of a full disk only now.
                self._sync_error = error

    def failure(self, verb: str, error: OSError) -> DaskrigError:
        what = f"Can't {verb} the checkpoint {self.folder}: {error.strerror or error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return DaskrigError(
                f"{what}\n  The disk is full, or a quota or file size limit is reached. What was "
                "saved so far is safe: make room or move the folder, then run again to resume."
            )
        if error.errno == errno.ELOOP and error.filename:
            return ConfigError(
                f"Can't {verb} the checkpoint {self.folder}: {error.filename} is a symbolic link.\n"
                "  Put the file itself there. To keep results elsewhere, link the whole folder."
            )
        if verb == "open":
            return ConfigError(f"{what}\n  Give `checkpoint=` a folder that you can write to.")
        return DaskrigError(f"{what}\n  Check the file system, then run again to resume.")
