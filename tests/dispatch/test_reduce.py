import functools
import operator
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import scripts
from waiting import is_running, until

import daskrig
from daskrig import ConfigError, DaskrigError, TaskError
from daskrig._dispatch import kept_parts
from daskrig._dispatch.associativity import AssociativityCheck

LARGE = 4096  # numbers, which makes a result that workers combine


@pytest.fixture(scope="module")
def debug():
    with daskrig.Cluster("debug", progress=False) as cluster:
        yield cluster


def noise(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=LARGE) * 10.0 ** rng.integers(-8, 8)


def traced(n):
    """Large or small by turns, and its text shows where it went in the tree."""
    return f"{n}", bytes(20_000 if n % 23 else 0)


def bracket(left, right):
    return f"({left[0]} {right[0]})", max(left[1], right[1])


def tree(texts):
    """The shape that stored checkpoints rely on: whole powers of two, then left to right."""
    if len(texts) == 1:
        return texts[0]
    lowest = len(texts) & -len(texts)
    cut = len(texts) - lowest or lowest // 2
    return f"({tree(texts[:cut])} {tree(texts[cut:])})"


@pytest.mark.parametrize("count", [1, 2, 7, 64, 301])
def test_the_tree_depends_on_positions_alone(cluster, debug, count):
    expected = tree([str(n) for n in range(count)])
    assert cluster.reduce(traced, range(count), combine=bracket)[0] == expected
    assert debug.reduce(traced, iter(range(count)), combine=bracket)[0] == expected
    by_label = cluster.reduce(traced, range(count), combine=bracket, affinity=lambda n: n // 5 % 3)
    assert by_label[0] == expected


def test_it_gives_what_functools_does(cluster):
    words = cluster.reduce(operator.mul, "abc" * 50, range(150), combine=operator.add, initial=">")
    assert words == functools.reduce(operator.add, map(operator.mul, "abc" * 50, range(150)), ">")
    assert cluster.reduce(abs, [], combine=max, initial=None) is None
    assert cluster.reduce(lambda _: None, range(5), combine=lambda a, b: a or b) is None
    with pytest.raises(ValueError, match="initial="):
        cluster.reduce(abs, iter([]), combine=max)


def test_combining_in_place_harms_nothing_that_the_function_holds(cluster):
    class Counts:
        def __init__(self):
            self.bins = np.ones(LARGE)

        def merge(self, other):
            self.bins += other.bins
            other.bins[:] = -1
            return self

    shared = Counts()
    total = cluster.reduce(lambda _: shared, range(200), combine=Counts.merge)
    assert type(total) is Counts
    assert set(total.bins) == {200}
    total = cluster.reduce(lambda _: [shared], range(9), combine=lambda a, b: [a[0].merge(b[0])])
    assert (set(total[0].bins), set(shared.bins)) == ({9}, {1})


@pytest.mark.slow
def test_deaths_and_slow_items_change_no_bit(cluster, debug, tmp_path):
    def unsteady(seed):
        if seed % 97 == 50 and not (tmp_path / str(seed)).exists():
            (tmp_path / str(seed)).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1 if seed % 150 == 70 else 0)  # so that its batch is recalled
        return noise(seed)

    steady = debug.reduce(noise, range(400), combine=operator.add)
    assert cluster.reduce(unsteady, range(400), combine=operator.iadd).tobytes() == steady.tobytes()


@pytest.mark.slow
def test_a_failing_item_is_named_blamed_and_timed_as_in_map(cluster):
    def item(n, trouble):
        if n == 77:
            trouble()
        return noise(n)

    def reduce(trouble, **options):
        return cluster.reduce(item, range(99), [trouble] * 99, combine=operator.add, **options)

    with pytest.raises(ZeroDivisionError, match=r"Item 77, item\(77, "):
        reduce(lambda: 1 / 0)
    for trouble, kind in (os.abort, "crash"), (signal.pause, "timeout"):
        with pytest.raises(TaskError) as caught:
            reduce(trouble, timeout=1, retries=1)
        error = caught.value
        assert (error.index, error.item[0], error.kind, error.attempts) == (77, 77, kind, 2)


@pytest.mark.slow
def test_a_crash_in_combine_is_blamed_on_it(cluster):
    driver = os.getpid()

    def crashes(left, right):
        return left + right if os.getpid() == driver else os.abort()

    with pytest.raises(TaskError, match=r"^`combine`, for results up to .* crashed its worker"):
        cluster.reduce(lambda _: np.ones(LARGE), range(200), combine=crashes)


@pytest.mark.slow
def test_the_time_that_combining_takes_is_no_items(cluster):
    driver = os.getpid()
    slept = []

    def slowly(left, right):
        if os.getpid() != driver and not slept:
            slept.append(time.sleep(1))
        return left + right

    total = cluster.reduce(lambda _: np.ones(LARGE), range(64), combine=slowly, timeout=0.5)
    assert total[0] == 64


@pytest.mark.parametrize("size", [1, LARGE])
def test_a_failure_of_combine_is_raised_as_itself_with_the_items(cluster, size):
    def odd_one(n):
        return np.ones((2, size + 1) if n != 41 else (3, size + 1))

    with pytest.raises(ValueError, match=r"(?s)broadcast.*`combine`, for items 40 to 41,"):
        cluster.reduce(odd_one, range(99), combine=operator.add)


def test_bad_arguments_are_explained(cluster):
    with pytest.raises(TypeError, match="`combine` must be a function"):
        cluster.reduce(abs, [1], combine="+")
    with pytest.raises(TypeError, match="first argument"):
        cluster.reduce([1], abs, combine=max)
    with pytest.raises(ValueError, match="inputs of `reduce` have different lengths"):
        cluster.reduce(max, [1], [1, 2], combine=max)
    with pytest.raises(ConfigError, match="`reduce` has no option `retry`"):
        cluster.reduce(abs, [1], combine=max, retry=1)
    with pytest.raises(TaskError, match=r"Item 0, .* can't be pickled"):
        cluster.reduce(lambda _: threading.Lock(), [1], combine=max)


def read_number(path):
    with open(os.environ["RAN"], "a") as log:
        print(Path(path).name, file=log)
    text = Path(path).read_text()
    return f"{int(text)}", bytes(20_000 if int(text) % 11 else 0)


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """Returns the names of the files that items have read since it was last called."""
    monkeypatch.setenv("RAN", str(log := tmp_path / "ran"))
    log.touch()

    def take():
        names = log.read_text().split()
        log.write_text("")
        return names

    return take


def numbered(folder, count):
    paths = [folder / f"{n}.txt" for n in range(count)]
    for n, path in enumerate(paths):
        path.write_text(str(n))
    return paths


def test_while_results_fit_a_checkpoint_repeats_only_what_a_map_would(debug, tmp_path, ran):
    paths = numbered(tmp_path, 20)
    options = {"combine": bracket, "checkpoint": tmp_path / "kept"}
    paths[3].write_text("three")
    paths[5].write_text("five")
    with pytest.raises(TaskError, match="2 of the items failed") as caught:
        debug.reduce(read_number, paths, errors="return", **options)
    assert [failure.index for failure in caught.value.failures] == [3, 5]
    ran()
    for n in (3, 5, 9):
        paths[n].write_text(str(100 + n))
    paths.reverse()
    expected = tree([path.read_text() for path in paths])
    assert debug.reduce(read_number, paths, **options)[0] == expected
    assert ran() == ["9.txt", "5.txt", "3.txt"]
    assert daskrig.Checkpoint(tmp_path / "kept").get(paths[0])[0] == "19"
    with pytest.raises(ConfigError, match="combine"):
        debug.reduce(read_number, paths, **options | {"combine": max})


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_after_any_changes_a_checkpoint_of_parts_gives_the_serial_answer(
    debug, tmp_path, ran, monkeypatch, seed
):
    monkeypatch.setattr(kept_parts, "BUDGET_BYTES", 200_000)
    rng = random.Random(seed)
    everything = numbered(tmp_path, 70)
    paths = everything[:60]
    folder = tmp_path / "kept"

    def check(shape=list):
        found = debug.reduce(read_number, shape(paths), combine=bracket, checkpoint=folder)
        assert found[0] == tree([path.read_text() for path in paths])
        assert sum(path.stat().st_size for path in folder.glob("daskrig-part*")) < 500_000
        return ran()

    assert len(check()) == 60
    paths[30].write_text("1000")
    assert 1 <= len(check()) <= 8
    with pytest.raises(DaskrigError, match="only combined"):
        daskrig.Checkpoint(folder).get(paths[1])
    for step in range(4 if seed == 0 else 25):
        at, other = rng.sample(range(len(paths)), 2)
        match rng.choice(["edit", "swap", "resize", "damage", "lose"]):
            case "edit":
                paths[at].write_text(str(10 ** (step + 4)))
            case "swap":
                paths[at], paths[other] = paths[other], paths[at]
            case "resize":
                paths[:] = everything[rng.randrange(2) : rng.randrange(30, 70)]
            case "damage":
                part = rng.choice(sorted(folder.glob("daskrig-part*")))
                part.write_bytes(part.read_bytes().replace(b"\0\0\0\0\0\0\0\0\0", b"\1" * 9))
            case "lose":
                rng.choice(sorted(folder.glob("daskrig-part*"))).unlink()
        check(rng.choice([list, iter]))
        assert check() == []


KILLED = """
    import hashlib, operator, resource, sys, time
    import numpy as np
    import daskrig

    class Total:
        def __init__(self, bins):
            self.bins = bins

    def item(n):
        time.sleep(0.005)
        with open("ran", "a") as log:
            print(n, file=log)
        return Total(np.random.default_rng(n).random(131_072))

    def add(left, right):
        return Total(left.bins + right.bins)

    with daskrig.Cluster(workers=2, progress=False) as cluster:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        total = cluster.reduce(item, range(1000), combine=add, checkpoint=sys.argv[1] or None)
        growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(hashlib.sha1(total.bins).hexdigest(), growth * 1024)
"""


@pytest.mark.slow
def test_a_gigabyte_of_results_takes_little_space_and_resumes_after_a_kill(tmp_path):
    def count():
        return len((tmp_path / "ran").read_text().split())

    def space():
        return sum(path.stat().st_size for path in (tmp_path / "kept").iterdir())

    (tmp_path / "ran").touch()
    with scripts.started(tmp_path, KILLED, "kept") as driver:
        until(lambda: count() > 600, 150)
        family = driver.children(recursive=True)
        driver.kill()
        until(lambda: not any(is_running(child.pid) for child in family))  # They write to "ran".
    kept = len(daskrig.Checkpoint(tmp_path / "kept"))
    assert kept > 300
    assert space() < 70e6
    (tmp_path / "ran").write_text("")
    resumed, growth = scripts.run(tmp_path, KILLED, "kept")[0].split()
    assert count() == 1000 - kept
    assert space() < 50e6
    assert int(growth) < 70e6
    assert scripts.run(tmp_path, KILLED, "")[0].split()[0] == resumed


@pytest.mark.slow
def test_a_stored_reduction_still_resumes(tmp_path):
    frozen = Path(__file__).parents[1] / "checkpoint" / "frozen"
    shutil.copytree(frozen / "reduction-2", tmp_path / "kept")
    for path in (tmp_path / "kept", *(tmp_path / "kept").iterdir()):
        path.chmod(0o700)
    out, _ = scripts.run(tmp_path, (frozen / "reduction.py").read_text(), "kept")
    assert out == "012345\n"


def test_a_checkpoint_follows_what_the_function_and_combine_carry(debug, tmp_path):
    def item(n, path, scale):
        return int(path.read_text()) * n * scale

    def total(scale=1, modulus=1000):
        fn = functools.partial(item, path=tmp_path / "factor", scale=scale)
        add = lambda a, b: (a + b) % modulus  # noqa: E731
        return debug.reduce(fn, range(5), combine=add, checkpoint=tmp_path / "kept")

    for factor in (1, 20):
        (tmp_path / "factor").write_text(str(factor))
        assert total() == 10 * factor
    for change in ({"scale": 2}, {"modulus": 7}):
        with pytest.raises(ConfigError, match="changed"):
            total(**change)


@pytest.mark.slow
def test_a_resumed_run_finds_its_own_objects_in_kept_results(tmp_path):
    script = """if True:
        import collections, operator, sys, daskrig
        class Sample:
            def __init__(self, name): self.name = name
        SIG, BKG = Sample("s"), Sample("b")
        def count(sample, i):
            print("ran", i)
            return collections.Counter({SIG: 1, sample: 2})
        n = int(sys.argv[1])
        with daskrig.Cluster("debug", progress=False) as c:
            total = c.reduce(count, [BKG] * n, range(n), combine=operator.add, checkpoint="kept")
        assert total == {SIG: n, BKG: 2 * n}
    """
    (tmp_path / "run.py").write_text(script)
    for items, runs in ("3", 3), ("5", 2):
        command = [sys.executable, "run.py", items]
        printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120)
        assert printed.count("ran") == runs


@pytest.mark.parametrize(
    ("fn", "combine", "options"),
    [
        (lambda x: x + 1, lambda total, x: total + x * x, {"initial": 0}),
        (lambda x: 2.0**x, lambda a, b: (a + b) / 2, {}),
        (lambda x: np.full(3, x + 1), operator.isub, {}),
    ],
)
def test_a_combine_that_is_not_associative_is_refused(cluster, fn, combine, options):
    with pytest.raises(daskrig.ConfigError, match="`combine` is not associative"):
        cluster.reduce(fn, range(8), combine=combine, **options)


@pytest.mark.parametrize(
    "combine", [operator.iadd, operator.mul, np.maximum, np.hypot, np.logaddexp, np.append]
)
@pytest.mark.parametrize("dtype", ["f2", "f8", "u1"])
def test_rounding_and_overflow_are_not_taken_for_a_lack_of_associativity(combine, dtype):
    generator = np.random.default_rng(0)
    for _ in range(30):
        check = AssociativityCheck(combine)
        values = generator.normal(size=(4, 2)) * 10.0 ** generator.integers(-2, 3, (4, 2))
        for value in (np.abs(values) % 256 if dtype == "u1" else values).astype(dtype):
            check.add(value)
        assert check.is_over
