"""What subprocesses and C libraries write."""

import ctypes
import logging
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time

import pytest
from waiting import until

import daskrig
from daskrig import Env, TaskError


def unlabelled(text):
    return [re.fullmatch(r"\[j[\d.-]+\] (.*)", line)[1] for line in text.splitlines()]


def logs(cluster):
    return "".join(path.read_text(errors="replace") for path in cluster.run_dir.glob("*/*.log"))


def test_it_arrives_once_and_in_order_with_prints_before_the_call_returns(cluster, capsys):
    def talk(_):
        print("one")
        subprocess.run("echo two; echo a >/dev/stderr; echo b >/dev/stderr", shell=True)
        print("three")
        subprocess.run(["echo", "four"], stdout=sys.stdout)
        ctypes.CDLL(None).puts("fünf".encode())
        child = multiprocessing.get_context("fork").Process(target=print, args=["six"])
        child.start()
        child.join()
        logging.getLogger("distributed.worker").warning("Dask's own")
        ctypes.CDLL(None).printf(b"no line break")

    cluster.map(talk, [0])
    out, err = capsys.readouterr()
    assert unlabelled(out) == ["one", "two", "three", "four", "fünf", "six", "no line break"]
    assert unlabelled(err) == ["a", "b"]
    # The worker and its launcher both write to the log, so other lines may come in between.
    wanted = ["one", "two", "three", "four", "fünf", "six"]
    assert [line for line in logs(cluster).splitlines() if line in wanted] == wanted


def test_a_line_without_a_break_ends_with_its_item(cluster, capsys):
    def talk(n):
        os.write(2, b"raw")
        print("printed", end="")
        time.sleep(0.002)

    cluster.map(talk, range(30))
    out, err = capsys.readouterr()
    assert (unlabelled(out), unlabelled(err)) == (["printed"] * 30, ["raw"] * 30)


def test_it_is_shown_while_the_item_runs(cluster, capsys, tmp_path):
    script = f"echo begun; until [ -e {tmp_path}/go ]; do sleep 0.02; done"
    future = cluster.submit(os.system, script)
    until(lambda: "begun" in capsys.readouterr().out)
    (tmp_path / "go").touch()
    assert future.result(60) == 0


def test_an_item_can_still_redirect_its_descriptors(cluster, tmp_path):
    def divert():
        saved = os.dup(1)
        with open(tmp_path / "own", "w") as file:
            os.dup2(file.fileno(), 1)
            print("diverted")
        os.dup2(saved, 1)

    cluster.submit(divert).result(60)
    assert (tmp_path / "own").read_text() == "diverted\n"


def test_an_exception_shows_the_end_of_its_own_items_output(cluster):
    def item(n):
        os.write(2, b"".join(b"item %d, line %d\n" % (n, line) for line in range(3)))
        if n == 150:
            subprocess.run("seq 100; exit 3", shell=True, check=True)

    with pytest.raises(subprocess.CalledProcessError, match=r"stdout ends:\n  86\n") as caught:
        cluster.map(item, range(200))
    assert re.findall(r"item (\d+)", caught.value.__notes__[-1]) == ["150"] * 3
    assert "item 150, line 2" in str(cluster.map(item, [150], errors="return")[0])
    assert "output" not in str(cluster.map(int, "x", errors="return")[0])


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "kind"), [(os.abort, "crash"), (signal.pause, "timeout")])
def test_a_death_shows_what_c_had_printed(cluster, ending, kind):
    def item(n):
        ctypes.PyDLL(None).printf(b"\x1b[31msolving %d\n", n)
        if n == 30:
            ending()

    with pytest.raises(TaskError) as caught:
        cluster.map(item, range(40), timeout=1)
    assert caught.value.kind == kind
    assert re.findall(r" solving \d+", str(caught.value)) == [" solving 30"]


@pytest.mark.slow
def test_a_flood_under_the_gil_holds_nothing_up_and_secrets_reach_no_file(capsys):
    def flood():
        data = b"%s\n" % (b"x" * 99) * 100_000
        return ctypes.PyDLL(None).write(1, data, len(data))

    def careless(ending):
        os.write(2, b"key: hunter2")
        time.sleep(0.05)
        os.write(2, b"hunter2 is wrong\n")
        ending()

    with daskrig.Cluster(workers=1, setup=[Env(KEY="hunter2" * 2)], progress=False) as cluster:
        assert cluster.submit(flood).result(60) == 10_000_000
        until(lambda: "too much output" in capsys.readouterr().err)
        for error in cluster.map(careless, [sys.exit, os.abort], errors="return"):
            assert "key: *** is wrong" in str(error)
    assert logs(cluster).count("x" * 99) == 100_000
    assert logs(cluster).count("key: *** is wrong") == 2
    files = [path for path in cluster.run_dir.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in path.read_bytes() for path in files)
