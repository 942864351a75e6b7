"""The file of results, byte by byte."""

import errno
import io
import os
import zlib

import pytest

from daskrig._checkpoint.store import records

MARKER = b"<marker>"
KEYS = [b"a" * 16, b"b" * 16, b"c" * 16]
HEAD = 36


def record(key, payload):
    """As the format's description has it."""
    checked = key + len(payload).to_bytes(8, "little") + payload
    return MARKER + zlib.crc32(checked).to_bytes(4, "little") + checked


@pytest.fixture
def file(tmp_path):
    with (tmp_path / "results").open("a+b", buffering=0) as file:
        yield file


def stored(file):
    file.seek(0)
    return file.read()


def test_results_are_stored_in_the_documented_layout_however_short_the_writes(file, monkeypatch):
    payloads = [b"first", b"", bytes(range(256)) * 40]
    monkeypatch.setattr(records, "_MOST_AT_ONCE", 1000)
    records.append(file.fileno(), MARKER, KEYS, payloads)
    assert stored(file) == b"".join(map(record, KEYS, payloads))
    reader = records.Reader(file.fileno())
    spans = list(records.scan(file, MARKER))
    assert [reader.payload(*span) for span in spans] == payloads
    assert [reader.payload(*span) for span in reversed(spans)] == payloads[::-1]


def test_a_key_of_another_size_or_one_without_a_result_writes_nothing(file):
    with pytest.raises(ValueError, match="16 bytes, not 5"):
        records.append(file.fileno(), MARKER, [KEYS[0], b"short"], [b"1", b"2"])
    with pytest.raises(ValueError, match="shorter"):
        records.append(file.fileno(), MARKER, KEYS, [b"1", b"2"])
    assert stored(file) == b""


def test_a_disk_that_fills_at_any_byte_leaves_every_whole_record_and_no_part(file, monkeypatch):
    payloads = [b"first", b"2", b"third"]
    whole = list(map(record, KEYS, payloads))
    write = os.write

    def until_full(fd, data):
        if not (left := room - os.fstat(fd).st_size):
            raise OSError(errno.ENOSPC, "full")
        return write(fd, data[:left])

    for room in range(sum(map(len, whole))):
        file.truncate(0)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
            patch.setattr(os, "write", until_full)
            records.append(file.fileno(), MARKER, KEYS, payloads)
        beginnings = (b"".join(whole[:count]) for count in range(3))
        assert stored(file) == max((one for one in beginnings if len(one) <= room), key=len)


@pytest.mark.parametrize("payload", [b"small", b"large" * 4000], ids=len)
def test_a_record_that_is_cut_short_or_has_another_key_is_not_returned(file, payload):
    file.write(record(KEYS[0], payload))
    end = HEAD + len(payload)
    assert records.Reader(file.fileno()).payload(0, end, KEYS[1]) is None
    for size in (end - 1, 10):
        file.truncate(size)
        assert records.Reader(file.fileno()).payload(0, end, KEYS[0]) is None


def test_the_record_after_damage_of_any_length_is_found():
    block = io.DEFAULT_BUFFER_SIZE
    for length in [1, 2, HEAD, *range(block - 9, block + 3), 3 * block]:
        file = io.BytesIO(record(KEYS[0], b"1") + b"?" * length + record(KEYS[1], b"2"))
        resumed = HEAD + 1 + length
        assert list(records.scan(file, MARKER)) == [
            (0, HEAD + 1, KEYS[0]),
            (HEAD + 1, resumed, None),
            (resumed, resumed + HEAD + 1, KEYS[1]),
        ]


@pytest.mark.parametrize(
    ("tail", "torn"),
    [
        (record(KEYS[1], b"second")[:-1], True),
        (MARKER, True),
        (bytes(100), True),
        (record(KEYS[1], b"second")[:-1] + b"?", False),
        (b"?" * HEAD, False),
        (bytes(100) + b"?", False),
    ],
    ids=["cut", "cut early", "zeros", "changed", "noise", "zeros and noise"],
)
def test_only_what_an_interrupted_write_leaves_is_dropped_without_a_word(tail, torn):
    file = io.BytesIO(record(KEYS[0], b"first") + tail)
    *_, last = records.scan(file, MARKER)
    assert records.is_torn(file, MARKER, last) == torn
