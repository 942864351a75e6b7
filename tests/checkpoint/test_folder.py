"""The checkpoint's files: damage, privacy, changes and full disks."""

import contextlib
import errno
import json
import os
import random
import resource
import shutil
import tempfile
import threading
import zlib
from pathlib import Path
from unittest import mock

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from waiting import until

from daskrig import ConfigError, DaskrigError
from daskrig._checkpoint import Store, stored_identity
from daskrig._checkpoint.store.files import MANIFESTS, RESULTS

HEAD = 36


def key(n):
    return n.to_bytes(16, "big")


def opened(folder, notices=None, if_changed="error", **identity):
    notify = pytest.fail if notices is None else notices.append
    return Store(folder, identity, if_changed, notify)


def fill(folder, payloads, **identity):
    with opened(folder, **identity) as kept:
        kept.add([key(n) for n in range(len(payloads))], payloads)


def contents(folder, count, notices=None, **options):
    with opened(folder, notices, **options) as kept:
        return [kept.get(key(n)) for n in range(count)]


def spoil(folder, payload):
    results = folder / RESULTS
    results.write_bytes(results.read_bytes().replace(payload, payload.upper()))


def failing(code):
    return mock.Mock(side_effect=OSError(code, os.strerror(code)))


@contextlib.contextmanager
def filled(payloads, **identity):
    """A checkpoint for one example. Its marker is fixed, so that the example can be repeated."""
    with tempfile.TemporaryDirectory() as name:
        with mock.patch("secrets.token_bytes", random.Random(0).randbytes):
            fill(Path(name), payloads, **identity)
        yield Path(name)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "deep" / "run.ckpt"


def test_results_of_any_size_come_back(folder):
    payloads = [b"", b"a", os.urandom(3_000_000), b"z"]
    fill(folder, payloads)
    assert contents(folder, 5) == [*payloads, None]
    assert all(path.stat().st_mode & 0o077 == 0 for path in [folder, *folder.iterdir()])


def test_files_stay_few_after_many_resumes(folder):
    for n in range(10):
        with opened(folder) as kept:
            assert kept.kept == n
            kept.add([key(n)], [b"%d" % n])
    assert contents(folder, 10) == [b"%d" % n for n in range(10)]
    assert sorted(os.listdir(folder)) == sorted([RESULTS, *MANIFESTS])


def test_the_newest_result_for_a_key_wins(folder):
    fill(folder, [b"old", b"other"])
    fill(folder, [b"new"])
    with opened(folder) as kept:
        assert (kept.get(key(0)), kept.kept) == (b"new", 2)


def test_clearing_forgets_results_and_keeps_the_identity(folder):
    fill(folder, [b"a", b"b"], grid="4")
    with opened(folder, grid="4") as kept:
        kept.clear()
        assert (kept.kept, kept.get(key(0))) == (0, None)
        kept.add([key(1)], [b"c"])
    assert contents(folder, 2, grid="4") == [None, b"c"]
    assert stored_identity(folder) == {"grid": "4"}
    assert stored_identity(folder / "nothing") is None
    assert stored_identity(folder / RESULTS) is None


def test_a_tail_torn_at_any_byte_is_dropped_quietly(folder):
    fill(folder, [b"first", b"second"])
    whole = (folder / RESULTS).read_bytes()
    for size in range(len(whole)):
        (folder / RESULTS).write_bytes(whole[:size])
        with opened(folder) as kept:
            kept.add([key(2)], [b"third"])
        assert contents(folder, 3) == [b"first" if size >= HEAD + 5 else None, None, b"third"]


def test_zeros_left_by_a_power_cut_are_dropped_quietly(folder):
    fill(folder, [b"first"])
    os.truncate(folder / RESULTS, 8192)
    assert contents(folder, 1) == [b"first"]


@settings(max_examples=50)
@given(st.lists(st.binary(max_size=40), min_size=2, max_size=6), st.data())
def test_damage_costs_only_the_items_it_touches_and_is_reported_once(payloads, data):
    payloads = [*payloads, b"last"]
    ends = [sum(HEAD + len(p) for p in payloads[: n + 1]) for n in range(len(payloads))]
    start = data.draw(st.integers(0, ends[-2] - 1))
    stop = data.draw(st.integers(start, min(start + 60, ends[-2])))
    instead = data.draw(st.binary(max_size=60))
    with filled(payloads) as folder:
        whole = (folder / RESULTS).read_bytes()
        damaged = whole[:start] + instead + whole[stop:]
        (folder / RESULTS).write_bytes(damaged)
        notices = []
        found = contents(folder, len(payloads), notices)
        records = [whole[a:b] for a, b in zip([0, *ends], ends, strict=False)]
        assert found == [
            p if r in damaged else None for p, r in zip(payloads, records, strict=True)
        ]
        # Cutting out whole records leaves nothing to see.
        assert len(notices) == (damaged != b"".join(r for r in records if r in damaged))
        fill(folder, payloads)
        assert contents(folder, len(payloads)) == payloads


def test_damage_to_the_last_result_is_reported(folder):
    fill(folder, [b"first", b"second"])
    spoil(folder, b"second")
    notices = []
    assert contents(folder, 2, notices) == [b"first", None]
    assert "damaged in 1 place" in notices[0]


def test_damage_after_opening_is_not_returned(folder):
    fill(folder, [b"first"])
    notices = []
    with opened(folder, notices) as kept:
        spoil(folder, b"first")
        assert kept.get(key(0)) is None
    assert "damaged at byte 0 while in use. The item there will be run again." in notices[0]


def test_a_result_that_holds_another_checkpoint_is_not_mistaken_for_records(folder, tmp_path):
    fill(tmp_path / "other", [b"foreign 0", b"foreign 1"])
    fill(folder, [(tmp_path / "other" / RESULTS).read_bytes()])
    with (folder / RESULTS).open("r+b") as file:
        file.write(bytes(8))
    assert contents(folder, 2, []) == [None, None]


@pytest.mark.parametrize("name", MANIFESTS)
@pytest.mark.parametrize("text", [b"", b"\xff\x00", b"[1]", b'{"format": "1"}', "edited", None])
def test_a_damaged_manifest_costs_nothing(folder, name, text):
    fill(folder, [b"a"], scale="2")
    if text == "edited":
        text = (folder / name).read_bytes().replace(b'"2"', b'"3"')
    (folder / name).unlink() if text is None else (folder / name).write_bytes(text)
    notices = []
    assert contents(folder, 1, notices, scale="2") == [b"a"]
    assert name in notices[0]
    assert contents(folder, 1, scale="2") == [b"a"]


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("scale"), inner),
    max_leaves=3,
)


@st.composite
def spoiled(draw, data):
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=8)) + data[start + draw(st.integers(0, 8)) :]


@st.composite
def rewritten(draw, text):
    """A manifest with one field replaced, and a checksum that agrees."""
    fields = json.loads(text)
    fields["marker"] = draw(st.just(fields["marker"]) | st.binary(max_size=9).map(bytes.hex))
    marker = bytes.fromhex(fields["marker"])
    fields[draw(st.sampled_from(["identity", "format", "marker"]))] = draw(json_values)
    summed = marker + json.dumps(fields["identity"], sort_keys=True).encode()
    return json.dumps(fields | {"checksum": zlib.crc32(summed)}).encode()


@settings(max_examples=50)
@given(st.sampled_from(["error", "keep", "restart"]), st.data())
def test_any_files_give_a_clear_error_or_only_true_results(if_changed, data):
    payloads = [b"first", b"second"]
    with filled(payloads, scale="2") as folder:
        for path in (folder / file for file in (*MANIFESTS, RESULTS)):
            whole = path.read_bytes()
            more = st.just(whole) if path.name == RESULTS else rewritten(whole)
            path.write_bytes(data.draw(more | spoiled(whole) | st.binary(max_size=40)))
        try:
            found = contents(folder, 2, [], if_changed=if_changed, scale="2")
        except ConfigError as error:
            assert "newer daskrig" in str(error) or if_changed == "error"
            return
        assert all(one in (None, true) for one, true in zip(found, payloads, strict=True))
        fill(folder, payloads, scale="2")
        assert contents(folder, 2, scale="2") == payloads


def test_results_can_be_kept_when_both_manifests_are_lost(folder):
    fill(folder, [b"a"])
    for name in MANIFESTS:
        (folder / name).unlink()
    with pytest.raises(ConfigError, match="damaged or missing"):
        opened(folder)
    assert contents(folder, 1, [], if_changed="keep") == [b"a"]


def test_a_change_is_refused_and_named_and_nothing_is_touched(folder):
    fill(folder, [b"a"], scale="2", code="#aa", gone="1", same="5")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ConfigError) as caught:
        opened(folder, scale="3", code="#bb", extra="1", same="5")
    assert [line.strip() for line in str(caught.value).splitlines()[1:-1]] == [
        "scale changed from 2 to 3",
        "code changed",
        "extra is new",
        "gone is no longer used",
    ]
    assert 'if_changed="keep" to use them anyway, or if_changed="restart"' in str(caught.value)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_keep_adopts_the_results_for_the_new_code(folder):
    fill(folder, [b"a"], scale="2")
    assert contents(folder, 1, [], if_changed="keep", scale="3") == [b"a"]
    assert contents(folder, 1, scale="3") == [b"a"]


def test_restart_discards_only_stale_results(folder):
    fill(folder, [b"a"], scale="2")
    (folder / "notes.txt").write_text("mine")
    assert contents(folder, 1, if_changed="restart", scale="2") == [b"a"]
    assert contents(folder, 1, [], if_changed="restart", scale="3") == [None]
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_power_cut_during_a_restart_cannot_leave_old_results_under_the_new_function(
    folder, monkeypatch
):
    fill(folder, [b"a"], scale="2")
    results, fsync, synced = (folder / RESULTS).stat().st_ino, os.fsync, []

    def note(fd):
        fsync(fd)
        if (status := os.fstat(fd)).st_ino == results:
            synced.append((status.st_size, stored_identity(folder)))

    monkeypatch.setattr(os, "fsync", note)
    opened(folder, [], "restart", scale="3").close()
    assert synced[:1] == [(0, {"scale": "2"})]


def test_a_checkpoint_with_no_results_takes_any_function(folder):
    fill(folder, [], scale="2")
    fill(folder, [b"a"], scale="3")
    assert stored_identity(folder) == {"scale": "3"}


def test_a_newer_format_is_refused_even_with_restart(folder):
    fill(folder, [b"a"])
    (folder / MANIFESTS[0]).write_text(json.dumps({"format": 3}))
    with pytest.raises(ConfigError, match="newer daskrig"):
        opened(folder, if_changed="restart")
    assert (folder / RESULTS).stat().st_size == HEAD + 1


def test_a_folder_of_other_files_or_a_file_is_refused(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(ConfigError, match=r"not a checkpoint.*thesis\.tex"):
        opened(tmp_path, if_changed="restart")
    with pytest.raises(ConfigError, match="is a file"):
        opened(tmp_path / "thesis.tex")
    with pytest.raises(ConfigError, match=r"(?s)Can't open.*a folder that you can write to"):
        opened(tmp_path / "thesis.tex" / "below")
    assert os.listdir(tmp_path) == ["thesis.tex"]


@pytest.mark.parametrize("name", ["", RESULTS, MANIFESTS[0]])
@pytest.mark.parametrize("bit", [0o020, 0o002])
def test_a_checkpoint_that_others_can_write_to_is_refused(folder, name, bit):
    fill(folder, [b"a"])
    (folder / name).chmod(0o700 | bit)
    with pytest.raises(ConfigError, match=r"(?s)Other users can write.*pickle") as caught:
        opened(folder)
    assert f"the checkpoint {folder}: {folder / name} is writable by them" in str(caught.value)
    assert str(caught.value).endswith(f"run: chmod -R go-w {folder}")
    (folder / name).chmod(0o755)
    assert contents(folder, 1) == [b"a"]


def test_a_checkpoint_of_another_user_is_refused(folder, monkeypatch):
    fill(folder, [b"a"])
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.raises(ConfigError, match=r"(?s)belongs to another user.*, copy it to a folder"):
        opened(folder)


def test_a_file_that_is_linked_into_a_checkpoint_is_left_alone(folder, tmp_path):
    fill(folder, [])
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "notes").chmod(0o600)
    (folder / RESULTS).unlink()
    (folder / RESULTS).symlink_to(tmp_path / "notes")
    with pytest.raises(ConfigError, match=r"(?s)is a symbolic link.*whole folder"):
        opened(folder, [], "restart")
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_checkpoint_may_be_moved_or_linked_to(folder, tmp_path):
    fill(folder, [b"a"])
    shutil.move(folder, tmp_path / "moved")
    folder.symlink_to(tmp_path / "moved")
    assert contents(folder, 1) == [b"a"]


def test_a_write_that_runs_out_of_room_keeps_every_whole_result(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with opened(folder) as kept:
        with pytest.raises(DaskrigError, match="disk is full"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (2500, limits[1]))
            try:
                kept.add([key(n) for n in range(4)], [bytes(1000)] * 4)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        kept.add([key(3)], [b"later"])
    assert contents(folder, 4) == [bytes(1000), bytes(1000), None, b"later"]


def test_results_are_synced_off_the_callers_thread_and_a_failure_is_raised(folder, monkeypatch):
    threads = []

    def over_quota(fd):
        threads.append(threading.current_thread())
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr("daskrig._checkpoint.store.folder.SYNC_SECONDS", 0.01)
    kept = opened(folder)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", over_quota)
        kept.add([key(0)], [b"a"])
        assert until(lambda: threads)[0] is not threading.current_thread()
        with pytest.raises(DaskrigError, match="quota"):
            kept.close()
    assert contents(folder, 1) == [b"a"]


def test_a_sync_that_failed_is_raised_once_by_the_next_write(folder, monkeypatch):
    monkeypatch.setattr("daskrig._checkpoint.store.folder.SYNC_SECONDS", 0.01)
    with opened(folder) as kept:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing(errno.EIO))
            kept.add([key(0)], [b"a"])
            until(lambda: kept._sync_error)
        with pytest.raises(DaskrigError, match=r"(?s)Can't write to .*Check the file system"):
            kept.add([key(1)], [b"b"])
        kept.add([key(2)], [b"c"])
    assert contents(folder, 3) == [b"a", None, b"c"]


def test_closing_syncs_and_a_failure_does_not_hide_the_calls_own_error(folder, monkeypatch):
    first = opened(folder)
    second = opened(folder.with_name("second"))
    idle = opened(folder.with_name("idle"))
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(DaskrigError) as caught, first:
        first.add([key(0)], [b"a"])
    assert str(caught.value).splitlines() == [
        f"Can't write to the checkpoint {folder}: {os.strerror(errno.ENOSPC)}.",
        "  The disk is full, or a quota or file size limit is reached. What was saved so far is "
        "safe: make room or move the folder, then run again to resume.",
    ]
    with pytest.raises(KeyError), second:
        second.add([key(0)], [b"a"])
        raise KeyError
    idle.close()


def test_a_closed_checkpoint_takes_nothing_and_leaves_no_thread_or_open_file(folder):
    fill(folder, [b"a"])
    threads = set(threading.enumerate())
    files = psutil.Process().num_fds()
    with opened(folder) as kept:
        ours = set(threading.enumerate()) - threads
        assert all(thread.daemon and thread.name.startswith("daskrig-") for thread in ours)
    kept.close()
    with pytest.raises(DaskrigError, match="is closed"):
        kept.add([key(1)], [b"late"])
    assert kept.get(key(0)) is None
    with pytest.raises(ConfigError):
        opened(folder, scale="3")
    (folder / RESULTS).chmod(0o666)
    with pytest.raises(ConfigError):
        opened(folder)
    assert psutil.Process().num_fds() <= files
    until(lambda: not any(thread.is_alive() for thread in ours))


def test_a_disk_that_cannot_be_read_is_an_error_and_not_a_missing_result(folder, monkeypatch):
    fill(folder, [b"a"])
    with opened(folder) as kept, pytest.raises(DaskrigError) as caught:
        monkeypatch.setattr(os, "pread", failing(errno.EIO))
        kept.get(key(0))
    assert str(caught.value).startswith(f"Can't read the checkpoint {folder}: Input/output error.")
    assert not isinstance(caught.value, ConfigError)


def test_every_result_for_a_key_is_given_newest_first_and_a_damaged_one_is_passed_over(folder):
    for payload in (b"one", b"two", b"three"):
        fill(folder, [payload, b"other"])
    with opened(folder) as kept:
        assert kept.get_all(key(0)) == [b"three", b"two", b"one"]
        assert kept.get_all(key(0), most=2) == [b"three", b"two"]
    notices = []
    with opened(folder, notices) as kept:
        spoil(folder, b"one")
        assert kept.get(key(0)) == b"three"
        assert not notices
    with opened(folder, []) as kept:
        spoil(folder, b"three")
        assert kept.get(key(0)) == b"two"


def test_damage_is_reported_once_with_its_place_and_size_and_what_is_left(folder):
    fill(folder, [b"first", b"second", b"third", b"fourth", b"fifth"])
    spoil(folder, b"second")
    spoil(folder, b"fourth")
    notices = []
    for _ in range(2):
        assert contents(folder, 5, notices) == [b"first", None, b"third", None, b"fifth"]
    assert notices == [
        f"The checkpoint {folder} is damaged in 2 places, from byte 41 of {RESULTS} (84 B in all). "
        "The items there will be run again; 3 others are intact."
    ]
    spoil(folder, b"first")
    spoil(folder, b"fifth")
    assert contents(folder, 5, notices) == [None, None, b"third", None, None]
    assert len(notices) == 2


def test_a_long_check_of_a_large_checkpoint_is_announced(folder, monkeypatch):
    fill(folder, [b"a"])
    monkeypatch.setattr("daskrig._checkpoint.store.folder._SLOW_TO_READ", 10)
    notices = []
    assert contents(folder, 1, notices) == [b"a"]
    assert notices == [f"Checking 37 B of results in {folder}."]


@pytest.mark.parametrize(("if_changed", "done"), [("keep", "Keeping"), ("restart", "Discarded")])
def test_the_user_is_told_what_became_of_stale_results_and_why(folder, if_changed, done):
    fill(folder, [b"a"], scale="2")
    notices = []
    opened(folder, notices, if_changed, scale="3", extra="1").close()
    assert notices == [f"{done} the results in {folder}: scale changed from 2 to 3; extra is new."]


def test_the_manifest_is_stored_twice_in_the_documented_layout(folder):
    fill(folder, [b"a"], scale="2", code="#aa")
    marker = (folder / RESULTS).read_bytes()[:8]
    for name in MANIFESTS:
        assert json.loads((folder / name).read_text()) == {
            "format": 2,
            "marker": marker.hex(),
            "identity": {"scale": "2", "code": "#aa"},
            "checksum": zlib.crc32(marker + b'{"code": "#aa", "scale": "2"}'),
        }


def test_a_disk_that_fills_while_the_manifest_is_written_leaves_the_old_one(folder, monkeypatch):
    fill(folder, [b"a"], scale="2")
    with monkeypatch.context() as patch, pytest.raises(DaskrigError, match="disk is full"):
        patch.setattr(os, "fsync", failing(errno.ENOSPC))
        opened(folder, [], "keep", scale="3")
    assert sorted(os.listdir(folder)) == sorted([RESULTS, *MANIFESTS])
    assert contents(folder, 1, scale="2") == [b"a"]


@pytest.mark.parametrize("name", ["lost+found", ".DS_Store", "daskrig-checkpoint.tmp"])
def test_what_a_file_system_or_a_killed_driver_leaves_does_not_spoil_a_new_folder(tmp_path, name):
    (tmp_path / name).touch(0o600)
    (tmp_path / name).write_text("left over " * 100)
    fill(tmp_path, [b"a"])
    assert contents(tmp_path, 1) == [b"a"]
