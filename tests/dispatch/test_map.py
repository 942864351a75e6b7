import collections
import dataclasses
import enum
import functools
import importlib.util
import itertools
import os
import sys
import threading
import time
import traceback

import numpy as np
import psutil
import pytest

import daskrig
from daskrig import ConfigError, TaskError


@pytest.fixture(scope="module", params=["local", "debug"])
def cluster(request):
    with daskrig.Cluster(request.param, workers=2, progress=False) as cluster:
        yield cluster


def test_results_come_in_the_order_of_the_input(cluster):
    assert cluster.map(lambda x: x * x, range(30_000)) == [x * x for x in range(30_000)]


def test_any_iterables_give_the_arguments(cluster):
    assert cluster.map(pow, (x for x in (2, 3)), np.array([3, 2])) == [8, 9]
    assert cluster.map(str.upper, {"a": 1}) == ["A"]
    assert cluster.map(abs, []) == cluster.map(abs, iter([])) == []


def test_plain_numbers_keep_their_places_around_failures_and_retries(cluster):
    xs, ys = range(30_000, 0, -3), [y % 997 or None for y in range(10_000)]
    found = cluster.map(lambda x, y: x - y, xs, ys, errors="return", retries=1)
    assert [value.item if isinstance(value, TaskError) else value for value in found] == [
        x - y if y else (x, None) for x, y in zip(xs, ys, strict=True)
    ]


def test_bytes_and_other_plain_values_come_back_unchanged(cluster):
    values = [b"", b"\x80\x05K\x01.", "__main__", None, True, 1.5, 2**80, (), {"a": [1]}]
    assert cluster.map(lambda x: x, values) == values


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize("second", [[1], [1, 2, 3]])
def test_inputs_of_unequal_length_are_an_error(cluster, kind, second):
    with pytest.raises(ValueError, match="different lengths"):
        cluster.map(max, [1, 2], kind(second))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"retry": 1}, "Did you mean `retries`"),
        ({"sigma": 1}, r"functools.partial\(fn, sigma="),
        ({"retries": -1}, "0 or more"),
        ({"retries": 1.5}, "whole number"),
        ({"timeout": "soon"}, "timeout"),
        ({"timeout": 0}, "timeout"),
        ({"errors": "skip"}, "'raise', 'return'"),
        ({"affinity": "file"}, "function"),
        ({"affinity": lambda x: [x]}, "hashable"),
        ({"checkpoint": True}, "folder"),
    ],
)
def test_a_wrong_option_is_named_with_its_fix(cluster, options, words):
    with pytest.raises(ConfigError, match=words):
        cluster.map(abs, [1], **options)


@pytest.mark.parametrize("slots", [False, True])
def test_classes_that_workers_cannot_import_come_back_as_themselves(cluster, slots):
    @dataclasses.dataclass(frozen=True, slots=slots)
    class Point:
        x: int

    Colour = enum.Enum("Colour", "RED GREEN")
    Pair = collections.namedtuple("Pair", "point colour")
    items = [(Point(x), Colour.RED) for x in range(500)]
    method = Point.__eq__
    found = cluster.map(
        lambda item: Pair(dataclasses.replace(item[0], x=-item[0].x), item[1]), items
    )
    assert found == [Pair(Point(-x), Colour.RED) for x in range(500)]
    assert type(found[0]) is Pair
    assert Point.__eq__ is method


def test_a_file_that_was_loaded_by_its_path_works_like_the_script(cluster, tmp_path, monkeypatch):
    source = "class Box:\n    size = 1\ndef grow(box):\n    box.size += 1\n    return box"
    (tmp_path / "plugin.py").write_text(source)
    spec = importlib.util.spec_from_file_location(
        f"plugin_{cluster.spec.backend}", tmp_path / "plugin.py"
    )
    monkeypatch.setitem(sys.modules, spec.name, plugin := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(plugin)
    (box,) = cluster.map(plugin.grow, [plugin.Box()])
    assert (type(box), box.size) == (plugin.Box, 2)


def test_items_never_see_each_others_changes(cluster):
    buffer = np.zeros(1)

    def refilled():
        for x in range(300):
            buffer[0] = x
            yield buffer

    def reuse(array, shared):
        shared.append(1)
        buffer[0] = array[0] * len(shared)
        return buffer

    found = cluster.map(reuse, refilled(), itertools.repeat([], 300))
    assert [array[0] for array in found] == list(range(300))


def test_what_a_function_carries_is_loaded_once_per_worker(cluster, tmp_path):
    def load(data):
        with open(tmp_path / "loads", "a") as file:
            print(os.getpid(), file=file)
        return data

    class Heavy:
        def __reduce__(self):
            return load, (np.arange(1e6),)

    assert cluster.map(functools.partial(lambda data, i: data[i], Heavy()), range(2000))[-1] == 1999
    loads = (tmp_path / "loads").read_text().split()
    assert len(loads) == len(set(loads)) <= 2


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("cluster", ["local"], indirect=True)
def test_local_workers_share_one_copy_of_what_a_function_carries(cluster, tmp_path):
    carried = np.arange(1e6)

    def where(x):
        (tmp_path / str(x)).touch()
        while len(os.listdir(tmp_path)) < 2:
            time.sleep(0.01)
        assert carried.sum() == 499_999_500_000
        for area in psutil.Process().memory_maps(grouped=False):
            start, stop = (int(end, 16) for end in area.addr.split("-"))
            if start <= carried.ctypes.data < stop:
                return os.getpid(), area.path, area.anonymous
        return None

    (first, file, copied), (second, *other) = cluster.map(where, range(2), timeout=120)
    assert first != second
    assert (copied, other) == (0, [file, 0])
    assert file.startswith(str(cluster._backend.shared_folder))


def test_large_arguments_and_results_arrive_whole_and_writable(cluster):
    arrays = [np.full(1_000_000, x, float) for x in range(5)]
    found = cluster.map(lambda array: np.add(array, 1, out=array), arrays)
    assert all(np.array_equal(new, old + 1) for new, old in zip(found, arrays, strict=True))
    found[0][0] = 5


def test_an_exception_is_raised_as_itself_with_the_workers_traceback(cluster):
    def deep_inside(x):
        try:
            return {0: 0, 1: 1}[x]
        except KeyError as error:
            raise LookupError(f"no {x}") from error

    with pytest.raises(LookupError, match="no 2") as caught:
        cluster.map(lambda x: deep_inside(x), range(3))
    text = "".join(traceback.format_exception(caught.value))
    assert type(caught.value) is LookupError
    assert isinstance(caught.value.__cause__, KeyError)
    assert 'raise LookupError(f"no {x}") from error\nLookupError' in text  # with no underline
    assert "Item 2, <lambda>(2)," in caught.value.__notes__[-1]
    assert cluster.map(abs, [-1]) == [1]


def test_an_exception_with_its_own_constructor_is_raised_as_itself(cluster):
    class Diverged(ArithmeticError):
        def __init__(self, step, *, residual):
            super().__init__(f"step {step}: {residual}")
            self.step = step

    class Missing(FileNotFoundError):
        def __init__(self, name):
            super().__init__(2, "gone", name)

    class Prefixed(Exception):
        def __init__(self, name):
            super().__init__(f"bad {name}")

    def fail(x):
        raise [Diverged(7, residual=0.5), Missing("a.tif"), Prefixed("x")][x]

    causes = [error.__cause__ for error in cluster.map(fail, range(3), errors="return")]
    assert [type(cause) for cause in causes] == [Diverged, Missing, Prefixed]
    assert [str(cause) for cause in causes] == ["step 7: 0.5", "[Errno 2] gone: 'a.tif'", "bad x"]
    assert causes[0].step == 7


@pytest.mark.parametrize("leave", [sys.exit, lambda _: next(iter(()))])
def test_what_would_end_the_driver_or_its_loop_is_a_task_error(cluster, leave):
    pids = set(cluster.client.run(os.getpid).values())
    with pytest.raises(TaskError) as caught:
        cluster.map(leave, [3])
    assert caught.value.kind == "exception"
    assert isinstance(caught.value.__cause__, SystemExit | StopIteration)
    assert set(cluster.client.run(os.getpid).values()) == pids


def test_whatever_cannot_be_pickled_fails_only_its_own_item(cluster):
    class Fragile:
        def __reduce__(self):
            return int, ("not a number",)

    def work(x, _):
        if x == 3:
            raise ValueError(threading.Lock())
        return {2: threading.Lock(), 4: Fragile()}.get(x, x)

    others = [0, threading.Lock(), 0, 0, 0, Fragile(), 0]
    found = cluster.map(work, range(7), others, errors="return", retries=1)
    assert (found[0], found[6]) == (0, 6)
    assert [(error.index, error.kind) for error in found[1:6]] == [
        (x, "pickle") for x in range(1, 6)
    ]
    assert "argument 2, of type lock" in str(found[1])
    assert "result of type lock" in str(found[2])
    assert "raised ValueError" in str(found[3])
    assert "unpickled in the driver" in str(found[4])
    assert "unpickled on the worker" in str(found[5])
    assert found[2].item == (2, 0)


def test_a_function_that_cannot_be_pickled_is_named(cluster):
    def needs_cluster(x):
        return cluster

    with pytest.raises(TaskError, match=r"needs_cluster can't be pickled.*stays in the driver"):
        cluster.map(needs_cluster, [1])


def test_retries_give_an_item_more_attempts(cluster, tmp_path):
    def fail_at_first(failures):
        with open(tmp_path / str(failures), "a") as file:
            file.write("x")
            if file.tell() <= failures:
                raise OSError("not yet")
        return failures

    *found, error = cluster.map(fail_at_first, range(4), retries=2, errors="return")
    assert found == [0, 1, 2]
    assert (error.kind, error.attempts, error.failures) == ("exception", 3, [error])
    assert (tmp_path / "3").read_text() == "xxx"


def test_threads_share_a_cluster(cluster):
    found = {}

    def work(n):
        found[n] = cluster.map(lambda x: x + n, range(2000))

    threads = [threading.Thread(target=work, args=[n]) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {n: list(range(n, n + 2000)) for n in range(4)}


def test_an_item_finds_its_dask_worker_and_the_client_works(cluster):
    from distributed import get_worker

    names = {info["name"] for info in cluster.client.scheduler_info(-1)["workers"].values()}
    assert set(cluster.map(lambda _: get_worker().name, range(4))) <= names
    assert cluster.client.submit(sum, [1, 2]).result() == 3
