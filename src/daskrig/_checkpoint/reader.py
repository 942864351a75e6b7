"""The public `Checkpoint`, which reads what a call has kept, and never writes."""

import os
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from daskrig._checkpoint.fingerprint.keys import Keys
from daskrig._checkpoint.store import files, manifest, records
from daskrig._errors import ConfigError, DaskrigError

_TILES_NOTE = b"daskrig:tileplan"  # Only `tiles` writes it, and keeps no results of items.


class Checkpoint:
    """The results that a `map` or `stream` has kept so far. The call may still be running.

    ```python
    kept = daskrig.Checkpoint("sweep.ckpt")
    print(len(kept), "done; the best is", max(kept.values()))
    print(kept.get(0.5, "north"))  # the result of fn(0.5, "north"), or None
    ```

    It needs no cluster, takes no lock and changes nothing. Each use sees the latest results.

    Args:
        path: The folder that the call was given as `checkpoint=`.
        key: The call's `key=`, if it had one. Only `get` needs it.
    """

    __module__ = "daskrig"

    def __init__(self, path: str | os.PathLike[str], key: Callable[..., Any] | None = None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"Give Checkpoint the path of a folder, not {type(path).__name__}.")
        if key is not None and not callable(key):
            raise ConfigError("`key=` takes the function that the call was given as `key=`.")
        self._folder = Path(path).expanduser().absolute()
        self._key = key
        self._lock = threading.Lock()
        self._spans: dict[bytes, tuple[int, int]] = {}  # of each item's newest record
        self._marker: bytes | None = None
        self._end = 0  # of the last sound record
        len(self)  # so that a wrong path fails here

    def __len__(self) -> int:
        """The number of items that have a result."""
        with self._current():
            return len(self._spans)

    def values(self) -> Iterator[Any]:
        """Load the results one by one, in the order in which they were first kept."""
        with self._current() as file:
            spans = self._spans.copy()
            # Its own descriptor, so that `get` can be used while this is half read.
            own = os.fdopen(os.dup(file.fileno()), "rb")
        with own:
            reader = records.Reader(own.fileno())
            for key, (start, end) in spans.items():
                payload = reader.payload(start, end, key)
                if payload is None:
                    raise DaskrigError(
                        f"The checkpoint {self._folder} was restarted or damaged while it was "
                        "being read. Call `values()` again."
                    )
                yield self._load(payload)

    def get(self, *args: Any, default: Any = None) -> Any:
        """Return the result of the item with these arguments, or `default` if it has none."""
        key = Keys(self._key)(args)
        with self._current() as file:
            span = self._spans.get(key)
            payload = span and records.Reader(file.fileno()).payload(*span, key)
        return self._load(payload) if payload else default

    def __repr__(self) -> str:
        return f"daskrig.Checkpoint({str(self._folder)!r})"

    @contextmanager
    def _current(self) -> Iterator[BinaryIO]:
        """Open the results anew, which also makes NFS tell their present size."""
        try:
            fd = files.open_private(self._folder / files.RESULTS, os.O_RDONLY)
            with open(fd, "rb", buffering=1 << 16) as file, self._lock:
                self._catch_up(file)
                yield file
        except (FileNotFoundError, NotADirectoryError):
            raise ConfigError(
                f"There is no checkpoint in {self._folder}. Give the folder that the call has as "
                "`checkpoint=`. It appears when that call begins."
            ) from None
        except OSError as error:
            raise ConfigError(
                f"Can't read the checkpoint {self._folder}: {error.strerror}. "
                "Check its permissions."
            ) from None

    def _catch_up(self, file: BinaryIO) -> None:
        """Read only what has been added. A file that was emptied since has another marker."""
        first = file.read(records.MARKER_SIZE)
        if first != self._marker or os.fstat(file.fileno()).st_size < self._end:
            files.check_folder(self._folder)
            stored = manifest.stored(self._folder)
            self._marker = stored.marker if stored else first
            self._spans = {}
            self._end = 0
        # A record that is being written is unsound now, and is read again next time.
        for span in records.scan(file, self._marker, self._end):
            if span.key == _TILES_NOTE:
                raise ConfigError(
                    f"{self._folder} is a checkpoint of `tiles`. Open that call's output instead."
                )
            if span.key:
                self._end = span.end
                if not span.key.startswith(records.NOTE):
                    self._spans[span.key] = (span.start, span.end)

    def _load(self, payload: bytes) -> Any:
        try:
            return pickle.loads(payload)
        except DaskrigError:  # A reduction's result that is kept only combined with others.
            raise
        except Exception as error:
            raise DaskrigError(
                f"A result in the checkpoint {self._folder} can't be loaded: {error}.\n"
                "  Define the script's classes here too, and make its modules importable."
            ) from error
