"""The file of results in a checkpoint: append-only records, each checked on its own.

docs/stored-formats.md describes the layout. Change it only with its version.
"""

import bisect
import contextlib
import io
import os
import struct
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

MARKER_SIZE = 8
KEY_SIZE = 16
NOTE = b"daskrig:"  # starts the key of a record that holds no result
_HEAD = struct.Struct(f"<{MARKER_SIZE}sI{KEY_SIZE}sQ")  # marker, checksum, key, payload size
_CHECKED_FROM = MARKER_SIZE + 4
_CHUNK = 1 << 20
_AHEAD = 1 << 13
_MOST_AT_ONCE = 1 << 30  # Linux cuts a read or write at 2 GiB, and macOS refuses it.


class Span(NamedTuple):
    """A stretch of the file: one sound record, or, with no key, bytes that hold none."""

    start: int
    end: int
    key: bytes | None


def _head(marker: bytes, key: bytes, payload: bytes) -> bytes:
    """The bytes that go before a payload."""
    if len(key) != KEY_SIZE:
        raise ValueError(f"A key has {KEY_SIZE} bytes, not {len(key)}.")
    checked = key + len(payload).to_bytes(8, "little")
    return marker + zlib.crc32(payload, zlib.crc32(checked)).to_bytes(4, "little") + checked


def scan(file: BinaryIO, marker: bytes, start: int = 0) -> Iterator[Span]:
    """Go through the file. After damage, pick up again at the next marker."""
    size = file.seek(0, os.SEEK_END)
    file.seek(start)
    while start < size:
        first = file.read(_HEAD.size)
        if len(first) == _HEAD.size:
            found, checksum, key, length = _HEAD.unpack(first)
            end = start + _HEAD.size + length
            if found == marker and end <= size:
                actual = zlib.crc32(first[_CHECKED_FROM:])
                while length > _CHUNK:
                    actual = zlib.crc32(file.read(_CHUNK), actual)
                    length -= _CHUNK
                if zlib.crc32(file.read(length), actual) == checksum:
                    yield Span(start, end, key)
                    start = end
                    continue
        end = _find(file, marker, start + 1, size)
        yield Span(start, end, None)
        start = file.seek(end)


def _find(file: BinaryIO, marker: bytes, start: int, size: int) -> int:
    for offset in range(start, size, io.DEFAULT_BUFFER_SIZE):
        file.seek(offset)
        at = file.read(io.DEFAULT_BUFFER_SIZE + len(marker) - 1).find(marker)
        if at >= 0:
            return offset + at
    return size


def is_torn(file: BinaryIO, marker: bytes, tail: Span) -> bool:
    """Whether the file's unsound end is what an interrupted write leaves."""
    file.seek(tail.start)
    first = file.read(_HEAD.size)
    if len(first) < _HEAD.size:
        return True
    found, _, _, length = _HEAD.unpack(first)
    if found == marker:
        return bool(tail.start + _HEAD.size + length > tail.end)
    # After a power cut, a file may have its new length but not its new data.
    return not any(first) and not any(any(c) for c in iter(lambda: file.read(_CHUNK), b""))


class Reader:
    """Reads a little ahead, since items tend to be wanted in the order they were written."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._start = 0
        self._block = b""

    def payload(self, start: int, end: int, key: bytes) -> bytes | None:
        """The payload of the record here, if it is sound and has this key."""
        if end - start > _AHEAD:
            data = self._read(start, end - start)
        else:
            if start < self._start or end > self._start + len(self._block):
                self._start = start
                self._block = os.pread(self._fd, _AHEAD, start)
            data = self._block[start - self._start : end - self._start]
        if len(data) < end - start:
            return None
        _, checksum, found, _ = _HEAD.unpack_from(data)
        payload = data[_HEAD.size :]
        actual = zlib.crc32(payload, zlib.crc32(data[_CHECKED_FROM : _HEAD.size]))
        return payload if found == key and actual == checksum else None

    def _read(self, start: int, size: int) -> bytes:
        data = b""
        while left := min(size - len(data), _MOST_AT_ONCE):
            if not (more := os.pread(self._fd, left, start + len(data))):
                break
            data += more
        return data


def append(fd: int, marker: bytes, keys: Sequence[bytes], payloads: Sequence[bytes]) -> None:
    """Write records. If that fails part-way, the file ends with the last whole one."""
    parts: list[bytes] = []
    for key, payload in zip(keys, payloads, strict=True):
        parts += (_head(marker, key, payload), payload)
    data = memoryview(b"".join(parts))
    written = 0
    try:
        while written < len(data):
            written += os.write(fd, data[written : written + _MOST_AT_ONCE])
    except OSError:
        for payload in payloads:
            if written < _HEAD.size + len(payload):
                break
            written -= _HEAD.size + len(payload)
        with contextlib.suppress(OSError):
            os.ftruncate(fd, os.fstat(fd).st_size - written)
        raise


class Index:
    """Where each key's record is, in 24 bytes an item; a dict would take eight times that."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        hashes = array("q")
        starts = array("q")
        ends = array("q")
        for start, end, key in spans:
            hashes.append(hash(key))
            starts.append(start)
            ends.append(end)
        self._hashes: Sequence[int] = hashes
        self._starts: Sequence[int] = starts
        self._ends: Sequence[int] = ends
        self.count = 0
        if hashes:
            import numpy as np

            order = np.argsort(hashes, kind="stable")
            for column in (hashes, starts, ends):
                view = np.frombuffer(column, np.int64)
                view[:] = view[order]
            self.count = 1 + int(np.count_nonzero(np.diff(hashes)))

    def places(self, key: bytes) -> Iterator[tuple[int, int]]:
        """The start and end of each record that may have this key, newest first."""
        wanted = hash(key)
        at = bisect.bisect_right(self._hashes, wanted) - 1
        while at >= 0 and self._hashes[at] == wanted:
            yield self._starts[at], self._ends[at]
            at -= 1
