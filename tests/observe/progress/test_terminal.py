"""Progress of real clusters, on the screen of an emulated terminal."""

import os
import sys
import time
from contextlib import contextmanager, suppress

import pexpect
import pyte
import pytest
from waiting import until

pytestmark = pytest.mark.slow
PRELUDE = """
import logging, os, subprocess, sys, threading, time, daskrig
logging.basicConfig(format="%(message)s")
def after(name):
    while not os.path.exists(name):
        time.sleep(0.02)
    return name
"""


class Terminal:
    def __init__(self, child):
        self.child = child
        self.screen = pyte.Screen(80, 24)
        self._stream = pyte.ByteStream(self.screen)

    def lines(self):
        with suppress(pexpect.TIMEOUT, pexpect.EOF):
            while True:
                self._stream.feed(self.child.read_nonblocking(2**16, 0.02))
        return [line.rstrip() for line in self.screen.display if line.strip()]

    def wait_for(self, *texts):
        try:
            until(lambda: all(text in "\n".join(self.lines()) for text in texts), what=texts)
        except AssertionError as error:
            error.add_note("\n".join(self.lines()))
            raise

    def at_the_end(self):
        until(lambda: self.lines() is not None and self.child.eof())
        lines = self.lines()
        assert self.child.wait() == 0, lines
        return lines


@contextmanager
def running(folder, script):
    (folder / "script.py").write_text(PRELUDE + script)
    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    environment.pop("PYTHONBREAKPOINT", None)
    child = pexpect.spawn(sys.executable, ["script.py"], cwd=folder, env=environment)
    with child:
        yield Terminal(child)


def test_bars_of_two_clusters_leave_prints_logs_and_prompts_whole(tmp_path):
    script = """
import daskrig._observe.record.status
daskrig._observe.record.status._LONG_SECONDS = 0.5
with daskrig.Cluster(workers=1) as one, daskrig.Cluster(workers=1) as two:
    other = threading.Thread(target=two.map, args=(lambda name: after(name), ["end"]))
    other.start()
    for outcome in one.stream(after, ["script.py", "end"]):
        if outcome.index == 0:
            after("speak")
            print("printed")
            logging.warning("logged")
            print("in two", end=" ", flush=True)
            after("go on")
            print("halves")
            print("got", input("name? "))
    other.join()
assert "write" not in vars(sys.stdout) and "write" not in vars(sys.stderr)
"""
    with running(tmp_path, script) as terminal:
        terminal.wait_for("<lambda> ─", "after ━", "1/2 (50%)", " left, 1 worker")
        (tmp_path / "speak").touch()
        terminal.wait_for("in two", "after ━")
        (tmp_path / "go on").touch()
        terminal.wait_for("name?", "after ━", "after('end') (item 1) has run for")
        terminal.child.sendline("Ada")
        terminal.wait_for("got Ada")
        (tmp_path / "end").touch()
        *said, first, second = terminal.at_the_end()
    assert said == ["printed", "logged", "in two halves", "name? Ada", "got Ada"]
    assert {first.split()[0], second.split()[0]} == {"after", "<lambda>"}
    assert all("(100%)" in line and "took" in line for line in (first, second))


def test_nothing_is_drawn_over_a_breakpoint(tmp_path):
    script = """
def inspect(x):
    after("stop")
    breakpoint()
    return x
with daskrig.Cluster("debug") as cluster:
    cluster.map(inspect, [41])
"""
    with running(tmp_path, script) as terminal:
        terminal.wait_for("inspect ─")
        (tmp_path / "stop").touch()
        terminal.wait_for("(Pdb)")
        # A statement that takes a while gives the bar its chances to come back.
        terminal.child.sendline("p time.sleep(0.6) or x + 1")
        seen, deadline = [], time.monotonic() + 60
        while "42" not in seen and time.monotonic() < deadline:
            seen += terminal.lines()
        assert "42" in seen
        assert not any("0/1" in line for line in seen)
        terminal.child.sendline("c")
        assert "1/1 (100%)" in terminal.at_the_end()[-1]
