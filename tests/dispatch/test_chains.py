import gc
import operator
import os
import random
import sys
import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import pytest
import scripts
from waiting import until

import daskrig
from daskrig import ConfigError, DaskrigError

LONG = 2 * sys.getrecursionlimit()


@pytest.fixture(scope="module", params=["local", "debug"])
def either(request, cluster):
    if request.param == "local":
        yield cluster
    else:
        with daskrig.Cluster("debug", progress=False) as debug:
            yield debug


def chain(cluster, head, length):
    links = [head]
    for _ in range(length):
        links.append(cluster.submit(operator.add, links[-1], 1))
    return links


def mix(plain, nested, *, named):
    return (plain * 31 + nested[0] * 7 + nested[1]["k"][0] * 3 + named) % 1009


def test_any_graph_of_futures_gives_what_the_serial_calls_do(either):
    rng = random.Random(1)
    submitters = [either.submit, either.executor(retries=1).submit]
    gate = Future()
    with ThreadPoolExecutor(1) as threads:
        pairs = [(gate, 5), (threads.submit(abs, -3), 3), (7, 7), (either.submit(abs, 2), 2)]
        for number in range(60):
            (a, b, c, d), (w, x, y, z) = zip(*rng.choices(pairs, k=4), strict=True)
            future = rng.choice(submitters)(mix, a, [b, {"k": (c,)}], named=d)
            pairs.append((future, mix(w, [x, {"k": (y,)}], named=z)))
            if number == 30:
                gate.set_result(5)
    assert [future.result(60) for future, _ in pairs[4:]] == [value for _, value in pairs[4:]]


def test_a_link_sees_its_function_and_other_arguments_as_they_were_submitted(either):
    gate = Future()
    carried = np.zeros(20_000)
    passed = [0]
    futures = []
    for n in range(3):
        carried[0] = passed[0] = n
        futures.append(either.submit(lambda x, ys: x + carried[0] + ys[0], gate, passed))
    carried[0] = passed[0] = 50
    gate.set_result(100)
    assert [future.result(60) for future in futures] == [100, 102, 104]


@pytest.mark.slow
def test_a_values_methods_see_the_variables_of_the_links_submit(tmp_path):
    script = """
        from concurrent.futures import Future
        import daskrig

        class Length:
            def scaled(self):
                return SCALE

        with daskrig.Cluster(workers=1, progress=False) as cluster:
            gate = Future()
            SCALE = 1
            made = cluster.submit(lambda _: Length(), gate)
            passed_on = cluster.submit(lambda x: x, made)
            futures = []
            for SCALE in (2, 3):
                futures.append(cluster.submit(lambda x: x.scaled(), passed_on))
            SCALE = 4
            gate.set_result(None)
            assert [future.result() for future in futures] == [2, 3]
            assert type(passed_on.result()) is Length
    """
    scripts.run(tmp_path, script)


def test_changing_a_result_does_not_reach_those_who_waited_for_it(either):
    gate = Future()
    first = either.submit(list, gate)
    first.add_done_callback(lambda done: done.result().append("callback"))
    other = Future()
    second = either.submit(lambda values, _: values, first, other)
    gate.set_result([1])
    first.result(60).append("caller")
    other.set_result(None)
    assert second.result(60) == [1]


def test_one_future_twice_is_one_object_twice(either):
    gate = Future()
    same = either.submit(lambda a, b: a is b[0], gate, [gate])
    gate.set_result([])
    assert same.result(60)


def test_a_generator_that_links_share_is_refused(cluster):
    gate = Future()
    draws = [cluster.submit(lambda rng: rng.random(), gate) for _ in range(3)]
    gate.set_result(np.random.default_rng(0))
    assert draws[0].result(60) == np.random.default_rng(0).random()
    assert all(isinstance(draw.exception(60), ConfigError) for draw in draws[1:])


def test_a_failure_passes_down_as_the_same_exception(either):
    gate = Future()
    links = chain(either, either.submit(int, gate), 5)
    gate.set_result("x")
    error = links[0].exception(60)
    assert isinstance(error, ValueError)
    assert all(link.exception(60) is error for link in links)
    assert either.submit(max, [Future(), links[-1]]).exception(0) is error


def test_a_value_that_cannot_be_pickled_fails_its_link(either):
    gate = Future()
    link = either.submit(id, gate)
    gate.set_result(threading.Lock())
    assert "a future's value, of type lock" in str(link.exception(60))
    assert "argument 2, of type lock" in str(
        either.submit(max, Future(), gate.result()).exception()
    )


def test_cancelling_passes_down_and_not_up(either):
    gate = Future()
    links = chain(either, gate, 4)
    assert links[2].cancel()
    assert wait(links[2:], timeout=60).not_done == set()
    assert [link.cancelled() for link in links] == [False, False, True, True, True]
    assert either.submit(abs, links[-1]).cancelled()
    gate.set_result(0)
    assert links[1].result(60) == 1


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["value", "error", "cancel"])
def test_a_chain_may_be_longer_than_the_stack(cluster, ending):
    gate = Future()
    length = 400 if ending == "value" else LONG  # A link that recursed would take several frames.
    last = chain(cluster, gate, length)[-1]
    if ending == "value":
        gate.set_result(0)
        assert last.result(300) == length
    elif ending == "error":
        gate.set_exception(error := KeyError())
        assert last.exception(60) is error
    else:
        gate.cancel()
        assert last.cancelled()


def test_a_finished_chain_holds_only_its_last_value(cluster):
    gate = Future()
    links = chain(cluster, gate, 5)
    gate.set_result(np.zeros(3))
    last = links.pop()
    values = [weakref.ref(link.result(60)) for link in links]
    assert last.result(60).tolist() == [5, 5, 5]
    del links, gate
    until(lambda: gc.collect() is None or not any(value() is not None for value in values))


@pytest.mark.slow
def test_a_death_repeats_only_the_link_that_was_running(cluster, tmp_path):
    def step(n):
        with open(tmp_path / "ran", "a") as file:
            file.write(f"{n} ")
        if n == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return n + 1

    last = 0
    for _ in range(6):
        last = cluster.executor(retries=1).submit(step, last)
    assert last.result(60) == 6
    assert (tmp_path / "ran").read_text() == "0 1 2 3 3 4 5 "


def test_shutting_down_waits_for_links_or_cancels_them(cluster):
    with cluster.executor() as executor:
        link = executor.submit(str, cluster.submit(time.sleep, 0.05))
    assert link.result(0) == "None"
    executor = cluster.executor()
    links = chain(executor, Future(), 3)[1:]
    executor.shutdown(cancel_futures=True)
    assert all(link.cancelled() for link in links)


def test_closing_fails_waiting_links_also_in_another_cluster(cluster):
    gate = Future()
    with daskrig.Cluster("debug", progress=False) as other:
        links = chain(other, gate, 3)[1:]
        beyond = cluster.submit(abs, links[-1])
    assert all(isinstance(link.exception(60), DaskrigError) for link in (*links, beyond))
    gate.set_result(0)
