"""The files that hold a reduction's combined results."""

import hashlib
import os
import pickle
import random
import zlib
from unittest import mock

import pytest

from daskrig import DaskrigError
from daskrig._checkpoint.store.parts import Entry, PartFiles, loading_entries, term


def on_disk(folder):
    """Each file's first item, and its number of items."""
    return dict(sorted(tuple(map(int, name.split("-")[2:4])) for name in os.listdir(folder)))


@pytest.mark.parametrize("seed", range(3))
def test_each_item_is_only_in_the_part_that_was_written_last(tmp_path, seed):
    draw = random.Random(seed)
    parts = PartFiles(tmp_path)
    expected = {}
    for total in range(60):
        items = draw.choice([1, 1, 2, 4, 8])
        start = items * draw.randrange(16 // items)
        parts.write(start, items, total, b"%d" % total, sync=False)
        expected = {at: n for at, n in expected.items() if at + n <= start or at >= start + items}
        expected[start] = items
        assert on_disk(tmp_path) == expected
        if draw.random() < 0.3:
            parts = PartFiles(tmp_path)
        assert list(map(parts.items_from, range(16))) == [expected.get(at, 0) for at in range(16)]
        assert parts.read(start, items, total) == b"%d" % total
        assert parts.read(start, items, total + 1) is None
    next(tmp_path.iterdir()).unlink()
    parts.clear()
    assert not os.listdir(tmp_path)


def test_a_part_is_stored_in_the_documented_layout_and_a_damaged_one_is_not_used(tmp_path):
    parts = PartFiles(tmp_path)
    parts.write(4, 2, 255, b"x", sync=False)
    path = tmp_path / "daskrig-part-4-2-ff.bin"
    whole = path.read_bytes()
    assert whole == zlib.crc32(b"x").to_bytes(4, "little") + b"x"
    for damaged in (whole[:-1] + b"y", whole[:3], bytes(4), b""):
        path.write_bytes(damaged)
        assert parts.read(4, 2, 255) is None
    digest = hashlib.blake2b(b"7:token", digest_size=16)
    assert term(7, b"token") == int(digest.hexdigest(), 16)


def test_files_that_a_kill_left_under_their_replacement_are_removed(tmp_path):
    for name in ("0-1-a", "0-4-b", "3-1-c", "4-1-d"):
        (tmp_path / f"daskrig-part-{name}.bin").touch()
    PartFiles(tmp_path)
    assert on_disk(tmp_path) == {0: 4, 4: 1}


def test_good_parts_stay_until_their_replacement_is_safely_on_disk(tmp_path, monkeypatch):
    parts = PartFiles(tmp_path)
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError("full")))
    for start in (0, 1):
        parts.write(start, 1, 0, b"small", sync=False)
    with pytest.raises(OSError, match="full"):
        parts.write(0, 2, 0, b"both", sync=True)
    assert on_disk(tmp_path) == {0: 1, 1: 1}


def test_only_a_reduction_reads_an_items_record_as_an_entry():
    alone = Entry(b"token", pickle.dumps("result"))
    combined = Entry(b"token", None)
    with loading_entries():
        assert pickle.loads(pickle.dumps([alone, combined])) == [alone, combined]
    assert pickle.loads(pickle.dumps(alone)) == "result"
    with pytest.raises(DaskrigError, match=r"^`reduce` has kept .* only combined with others\.$"):
        pickle.loads(pickle.dumps(combined))
