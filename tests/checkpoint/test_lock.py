"""One call at a time uses a checkpoint."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from waiting import is_running, until

from daskrig import ConfigError, DaskrigError
from daskrig._checkpoint import Store
from daskrig._checkpoint.store import lock

HOLD_AND_FORK = """
import os, sys
from daskrig._checkpoint import Store
kept = Store(sys.argv[1], {}, "error", print)
if not os.fork():
    kept.close()  # as when a forked child leaves the `with` block
    print(os.getpid(), flush=True)
sys.stdin.read()
"""


def opened(folder, notify=pytest.fail):
    return Store(folder, {}, "error", notify)


@pytest.fixture
def quick_beats(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.02)


class Clock:
    """Stands for the module `time`. It moves only when somebody sleeps."""

    now = 0.0

    def time(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(lock, "time", Clock())
    return lock.time


def elsewhere(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lock, "_machine", lambda: "another")
        return opened(folder)


def test_a_live_driver_blocks_and_a_dead_one_does_not_whatever_its_fork_does(tmp_path):
    command = [sys.executable, "-c", HOLD_AND_FORK, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        child = int(driver.stdout.readline())
        with pytest.raises(ConfigError, match=f"in use by process {driver.pid} on "):
            opened(tmp_path)
        os.kill(driver.pid, signal.SIGKILL)
        until(lambda: not is_running(driver.pid))  # A zombie: nobody has waited for it yet.
        opened(tmp_path).close()
        assert is_running(child)
    assert not list(tmp_path.glob("lock.*"))


def test_a_second_call_in_one_process_is_refused_until_the_first_ends(tmp_path, clock):
    with opened(tmp_path / "a"):
        (tmp_path / "link").symlink_to(tmp_path / "a")
        with pytest.raises(ConfigError, match="another call in this process"):
            opened(tmp_path / "link")
        shutil.copytree(tmp_path / "a", tmp_path / "copy")
        opened(tmp_path / "copy").close()
    opened(tmp_path / "a").close()


def test_a_process_that_took_a_dead_drivers_id_does_not_block(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lock, "_birth", lambda pid: 1)
        dead = opened(tmp_path)
    with dead:
        opened(tmp_path).close()


def test_of_calls_that_start_together_never_two_get_in(tmp_path):
    barrier = threading.Barrier(4)

    def attempt(_):
        barrier.wait(60)
        try:
            return opened(tmp_path)
        except ConfigError:
            return None

    with ThreadPoolExecutor(4) as pool:
        winners = [kept for kept in pool.map(attempt, range(4)) if kept is not None]
    assert len(winners) == 1
    winners[0].close()


def test_a_live_driver_on_another_machine_blocks(tmp_path, monkeypatch, quick_beats):
    with elsewhere(tmp_path, monkeypatch), pytest.raises(ConfigError, match="in use by process"):
        opened(tmp_path, print)


def test_a_silent_driver_on_another_machine_is_replaced_and_stops_writing(
    tmp_path, monkeypatch, quick_beats
):
    monkeypatch.setattr(lock.Lock, "_beat", lambda self: None)
    with elsewhere(tmp_path, monkeypatch) as suspended:
        monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.3)
        with opened(tmp_path, print):
            until(lambda: time.time() - suspended._lock._confirmed > 0.1)
            with pytest.raises(DaskrigError, match="no longer holds"):
                suspended.add([bytes(16)], [b"late"])


def test_a_driver_that_died_long_ago_on_another_machine_causes_no_wait(tmp_path):
    lock = tmp_path / "lock.node7.4242.1.another.1.abcd"
    lock.touch()
    os.utime(lock, (time.time() - 60,) * 2)
    opened(tmp_path).close()
    assert not lock.exists()


def test_a_recent_driver_on_another_machine_is_waited_for_with_a_reason(tmp_path, monkeypatch):
    other = tmp_path / "lock.node7.4242.1.another.1.abcd"
    other.touch()
    os.utime(other, (time.time() - 5,) * 2)
    notices = []

    def finish(notice):
        notices.append(notice)
        other.unlink()

    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.02)
    opened(tmp_path, finish).close()
    (notice,) = notices
    assert notice.startswith(f"A driver on node7 used the checkpoint {tmp_path} a moment ago.")
    assert 0 < int(re.search(r"Waiting up to (\d+) s", notice)[1]) <= 10


def test_a_refusal_names_the_holders_host_whatever_that_is_called(tmp_path, monkeypatch, clock):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as driver:
        with monkeypatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: "Login_1/é.cluster.example")
            patch.setattr(os, "getpid", lambda: driver.pid)
            holder = opened(tmp_path)
        with holder, pytest.raises(ConfigError, match=rf"process {driver.pid} on Login_1--\.\n"):
            opened(tmp_path)
    assert len(list(tmp_path.glob("lock.*"))) == 1


def test_a_call_that_was_suspended_goes_on_if_nobody_took_over(tmp_path, monkeypatch, clock):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 600)
    with opened(tmp_path) as kept:
        (path,) = tmp_path.glob("lock.*")
        os.utime(path, (0, 0))
        clock.sleep(3600)
        kept.add([bytes(16)], [b"late"])
        assert path.stat().st_mtime > 0
        path.unlink()
        clock.sleep(3600)
        with pytest.raises(DaskrigError, match="no longer holds"):
            kept.add([bytes(16)], [b"too late"])


def test_a_container_that_shares_the_hosts_name_is_another_machine(monkeypatch):
    if not psutil.LINUX:
        pytest.skip("only Linux has namespaces of process ids")
    host = lock._machine()
    monkeypatch.setattr(os, "readlink", lambda path: "pid:[1]")
    assert lock._machine() != host


def test_a_process_is_told_from_an_earlier_one_and_from_one_that_has_ended():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as later:
        assert lock._birth(later.pid) > lock._birth(os.getpid())
        later.kill()
        until(lambda: not is_running(later.pid))
        assert lock._birth(later.pid) is None
    assert lock._birth(later.pid) is None
