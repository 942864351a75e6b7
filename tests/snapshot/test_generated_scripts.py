"""Generated scripts, whose every call must give what the serial loop gives at that moment.

A script is a series of steps in any order: definitions, changes, edits, reloads, calls, deaths of
workers, and new starts that resume from the checkpoints of the last.
"""

import contextlib
import os
import signal
import sys
import types

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from projects import PREAMBLE, inside, rewrite

import daskrig

MODULE = """
import functools, os, threading
K = {n}
TABLE = {{"dt": {n}}}
LOCK = threading.Lock()
class Model:
    k = {n}
    def run(self, x): return self.k, K, {n}
def helper(x, by={n}): return by, TABLE["dt"]
def set_k(value):
    global K
    K = value
def f(x):
    with LOCK: return helper(x), Model().run(x), {n}
"""
START = """
import lib
from lib import TABLE
SCALE, CONFIG, CACHE = 0, {"dt": 0}, {}
class CFG: lr = 0
class Own:
    def run(self, x): return SCALE, CFG.lr
def helper(x): return 0
def read(x): return open(f"{x}.txt").read()
"""
CHANGES = [
    "SCALE = {n}",
    "CONFIG['dt'] = {n}",
    "CFG.lr = {n}",
    "class CFG: lr = -{n}",
    "def helper(x): return SCALE + {n}",
    "class Own:\n def run(self, x): return {n}, SCALE",
    "Own.run = lambda self, x: (CFG.lr, {n})",
    "lib.K = {n}",
    "lib.set_k({n})",
    "TABLE['dt'] = {n}",
    "lib.TABLE = dict(dt={n})",
    "lib.Model.k = {n}",
    "lib.Model.run = lambda self, x: (SCALE, {n})",
    "lib.helper = lambda x: helper(x) + {n}",
    "os.environ['MODE'] = '{n}'",
    "os.environ.pop('MODE', None)",
    "rewrite('{n}.txt', read({n}) + '!')",
    "rewrite('lib.py', MODULE.format(n={n}))",
    "importlib.reload(lib)",
    "rewrite('lib.py', MODULE.format(n={n})); importlib.reload(lib)",
    "from lib import Model, f as held",
]
# A function, and its items.
CALLS = [
    "lambda x: (x, helper(x), Own().run(x), CONFIG.setdefault('steps', 3), dict(CONFIG)), range(3)",
    "lib.f, range(3)",
    "lambda x: (lib.f(x), TABLE['dt'], os.environ.get('MODE'), read(x)), range(3)",
    "lambda model: model.run(0), [Own(), lib.Model(), Model()]",
    "lambda fn: fn(0), [helper, held, lib.helper]",
    "functools.partial(Own.run, Own()), range(3)",
    "lambda x: __import__('lib').f(x), range(3)",
]
changes = st.tuples(st.just("change"), st.sampled_from(CHANGES), st.integers(0, 2))
calls = st.tuples(
    st.sampled_from(["submit", "map", "checkpoint"]), st.sampled_from(range(len(CALLS)))
)
events = st.sampled_from([("kill",), ("start",), ("start",)])
scripts = st.lists(st.one_of(changes, changes, calls, calls, events), min_size=8, max_size=30)


def play(cluster, folder, steps):
    pending = []  # futures, with what the loop gave when each was submitted
    with contextlib.ExitStack() as process:
        for kind, *details in [("start",), *steps]:
            if kind == "start":
                check(pending)
                process.close()
                names = start(folder, process)
            elif kind == "change":
                exec(details[0].format(n=details[1]), names)
            elif kind == "kill":
                kill_a_worker(cluster)
            else:
                fn, items = eval(CALLS[details[0]], names)
                if kind == "submit":
                    # Killing is at random, so it may hit one item more often than is forgiven.
                    executor = cluster.executor(retries=30)
                    futures = [executor.submit(fn, x) for x in items]
                    pending.append((futures, [fn(x) for x in items]))
                else:
                    keeps = {"checkpoint": f"{details[0]}.ckpt", "if_changed": "restart"}
                    found = cluster.map(fn, items, **keeps if kind == "checkpoint" else {})
                    assert found == [fn(x) for x in items]
                if "read" in CALLS[details[0]]:  # A file is read when its item runs.
                    check(pending)
        check(pending)


def start(folder, process):
    """Begin as a new process would, on the files that the last one left."""
    process.enter_context(inside(folder))
    main = types.ModuleType("__main__")
    process.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
    sys.modules["__main__"] = main
    vars(main).update(rewrite=rewrite, MODULE=MODULE)
    exec(PREAMBLE + START + CHANGES[-1], vars(main))
    return vars(main)


def kill_a_worker(cluster):
    for worker in cluster._registry.ready()[:1]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker.pid, signal.SIGKILL)


def check(pending):
    while pending:
        futures, expected = pending.pop()
        assert [future.result(120) for future in futures] == expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Do not use the `random` module")  # Dask's threads do.
@pytest.mark.parametrize(("target", "examples"), [("debug", 15), ("local", 40)])
def test_every_call_returns_what_the_serial_loop_does(tmp_path_factory, target, examples):
    examples *= int(os.environ.get("EXAMPLES_TIMES", 1))

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(scripts)
    def holds(steps):
        folder = tmp_path_factory.mktemp("project")
        rewrite(folder / "lib.py", MODULE.format(n=0))
        for n in range(3):
            rewrite(folder / f"{n}.txt", str(n))
        play(cluster, folder, [s for s in steps if s != ("kill",) or target == "local"])

    with daskrig.Cluster(target, workers=2, progress=False) as cluster:
        holds()
