"""A call returns what the loop would, or says why not. Each case is a script with a cluster `c`."""

import random

import numpy as np
import pytest
from projects import run_project

import daskrig
from daskrig._snapshot.snapshot import Snapshot

ANYWHERE = {
    "an item sets environment variables": """
        import os, subprocess
        os.environ["RULE_GONE"] = "here"
        def dirty(_):
            os.environ["RULE_MODE"] = "fast"
            del os.environ["RULE_GONE"]
            os.putenv("RULE_RAW", "raw")
            import sets_one
        def look(_):
            raw = subprocess.getoutput("echo $RULE_RAW")
            return os.getenv("RULE_MODE"), os.getenv("RULE_GONE"), raw
        def imported(_):
            import sets_one
            return os.getenv("RULE_IMPORT")
        for _ in range(3):
            c.map(dirty, [0])
            assert c.map(look, range(8)) == [look(0)] * 8 == [(None, "here", "")] * 8
            assert c.map(imported, range(4)) == ["set"] * 4
        del os.environ["RULE_GONE"]
        os.environ.pop("RULE_IMPORT", None)
        # sets_one.py
        import os
        os.environ["RULE_IMPORT"] = "set"
    """,
    "submits change what their function carries": """
        import os, numpy, tally
        PARAMS, BIG = {"x": 1}, numpy.ones(50_000)
        class Walker:
            x, made = 1, 1
            def step(self): self.x *= 2; return self.x
            @classmethod
            def make(cls): cls.made *= 2; return cls.made
        def double(values, key): values[key] *= 2; return values[key]
        def direct(): PARAMS["x"] *= 2; return PARAMS["x"]
        def default(seen=[0]): seen.append(0); return len(seen)
        def variable():
            os.environ["RULE_X"] = os.getenv("RULE_X", "x") * 2
            return len(os.environ["RULE_X"])
        indirect = [lambda: double(PARAMS, "x"), lambda: double(BIG, 0), Walker().step, Walker.make]
        for fn in direct, default, variable, tally.count, *indirect:
            first = c.submit(int)
            futures = [c.submit(fn) for _ in range(8)]
            futures += [c.submit(lambda _: fn(), first) for _ in range(3)]
            assert [future.result() for future in futures] == [2] * 11, fn
        # tally.py
        N = 1
        def count():
            global N
            N *= 2
            return N
    """,
    "an object that equals only itself stays one object": """
        import collections, dataclasses, operator, string
        class Sample:
            def __init__(self, name): self.name, self.me = name, {self}
        class Slotted: __slots__ = ("x",)
        for SIG, BKG in [
            (Sample("s"), Sample("b")), (Slotted(), Slotted()), (object(), object()),
            (string.Template("s"), string.Template("b")),
        ]:
            WEIGHT = {SIG: 2.5}
            def weigh(s): return WEIGHT.get(s, 1.0), s is SIG
            serial = [weigh(SIG), weigh(BKG)]
            assert c.map(weigh, [SIG, BKG]) == serial
            assert [c.submit(weigh, s).result() for s in (SIG, BKG) * 3] == serial * 3
            for first in c.submit(lambda s: s, SIG), c.submit(lambda: SIG):
                assert c.submit(weigh, first).result() == serial[0]
            def count(s): return collections.Counter({s: 1, SIG: 1, "x" * 20_000: 1})
            total = c.reduce(count, [BKG] * 20, combine=operator.add)
            assert total == {SIG: 20, BKG: 20, "x" * 20_000: 20}
        @dataclasses.dataclass
        class Cut: x: int
        CUT = Cut(1)
        assert c.map(lambda cut: cut is CUT, [CUT, Cut(1)]) == [True, False]
    """,
    "a list, a dict or an array that the function carries stays one object": """
        import collections, lib
        for make in (
            lambda: [1], lambda: {"a": 1}, lambda: {1}, lambda: np.ones(2), lambda: np.ones(50_000),
            lambda: collections.deque([1]),
        ):
            L, other = make(), make()
            def is_it(x): return x is L
            assert c.map(is_it, [L, other, L]) == [True, False, True]
            assert [c.submit(is_it, x).result() for x in [other] * 3 + [L] * 3] == [0, 0, 0, 1, 1, 1]
            assert c.submit(lambda x: x["in"][0] is L, x={"in": [L]}).result()
        assert c.map(lib.is_it, [lib.L, []]) == [True, False]
        PARAMS = {"k": 1}
        def fit(params): params["k"] = 5; return PARAMS["k"]
        assert [c.map(fit, [x])[0] for x in [dict(PARAMS)] * 3 + [PARAMS]] == [1, 1, 1, 5]
        class Brings:
            def __init__(self): self.held = L
            def check(self): return self.held is L
        assert c.map(lambda each: each.check(), [Brings(), Brings()]) == [True, True]
        for L in [0], {0: 0}, np.zeros(1):
            def changing():
                for L[0] in (1, 2): yield L
            assert c.map(lambda x: x is L and L[0], changing()) == [1, 2]
        # lib.py
        L = []
        def is_it(x): return x is L
    """,
    "an item holds one of the function's objects beside a mapped array": """
        class Sample: pass
        SAMPLE, out = Sample(), np.memmap("out", mode="w+", shape=2)
        def store(item):
            item["out"][item["at"]] = 1 + (item["in"][0] is SAMPLE)
        held = [[SAMPLE], np.array([SAMPLE])]
        c.map(store, [{"out": out, "at": at, "in": held[at], "module": os} for at in (0, 1)])
        assert list(out) == [2, 2]
    """,
    "a number, a text or a tuple that is tested with `is` is refused": """
        import datetime, enum, math, numpy as np, lib
        def refusal(call, *args):
            try: call(*args)
            except daskrig.DaskrigError as error: return str(error)
            return "it ran"
        def submitted(fn, x): return c.submit(fn, x).result()
        for make in (
            lambda: float("nan"), lambda: "no " + str(id), lambda: tuple([1, 2]),
            lambda: datetime.date(1970, 1, 1),
        ):
            GAP = make()
            def closing(GAP): return lambda x: x is GAP
            for fn in lambda x: x is GAP, lambda x: GAP is [x][0], closing(GAP):
                assert c.map(fn, [make(), None]) == [False, False]
                for item in GAP, {"a": GAP}, np.array([None, GAP], object):
                    assert "`GAP`" in refusal(c.map, fn, [item] * 3)
                    assert "`GAP`" in refusal(submitted, fn, item)
        assert "`NO`" in refusal(c.map, lib.is_no, [lib.NO])
        class Kind(enum.Enum): A = 1
        ALL, ONE, NAN = "all of them", 1, float("nan")
        def same(x, which=ALL): return which is ALL, x is Kind.A, x is ONE, x is NAN, x == ALL
        items = [Kind.A, 1, math.nan, same]
        assert c.map(same, items) == list(map(same, items))
        assert c.map(lambda x: ALL.upper() is x, [ALL]) == [False]
        # lib.py
        NO = ("no", "value")
        def is_no(x): return x is NO
    """,
    "NumPy's and Python's NaN arrive as themselves": """
        import dataclasses, math, tempfile, numpy as np
        @dataclasses.dataclass
        class Row: x: float
        def which(x): return x is np.nan, x is math.nan, x in (None, np.nan), repr(x)
        values = [np.nan, math.nan, float("nan"), 1.5] * 50
        serial = list(map(which, values))
        for put, get in [
            (lambda x: x, lambda x: x), (lambda x: (x, 1), lambda x: x[0]),
            (lambda x: {"a": x}, lambda x: x["a"]), (Row, lambda x: x.x),
            (lambda x: [[x], bytes(140_000)], lambda x: x[0][0]),
            (lambda x: np.array([x], object), lambda x: x[0]),
            (lambda x: lambda: x, lambda x: x()),
        ]:
            items = list(map(put, values))
            assert c.map(lambda item: which(get(item)), items) == serial
            made = c.map(lambda n: put(values[n]), range(len(values)))
            assert [which(get(each)) for each in made] == serial
            for x in values[:4]:
                assert c.submit(lambda item: which(get(item)), put(x)).result() == which(x)
                first = c.submit(put, x)
                assert c.submit(lambda item: which(get(item)), first).result() == which(x)
        def default(_, x=np.nan): return which(x)
        assert c.map(default, [0]) == serial[:1]
        import lib
        class Sample: pass
        lib.FILL, BIG, SIGNAL = [np.nan], np.arange(50_000.0), Sample()
        def beside(x): return which(lib.FILL[0]), which(values[1]), BIG.sum(), x is SIGNAL
        assert c.map(beside, [SIGNAL, 0]) == [beside(SIGNAL), beside(0)]
        with tempfile.TemporaryDirectory() as folder:
            for _ in "fresh", "resumed":
                kept = c.map(lambda n: [np.nan, [math.nan]][n], [0, 1], checkpoint=folder + "/a")
                assert kept[0] is np.nan and kept[1][0] is math.nan
        # lib.py
        FILL = [0.0]
    """,
    "NumPy's own dtypes arrive as themselves": """
        import numpy as np
        WIDE = np.dtype(float)
        def look(a): return a.dtype is WIDE, a.dtype is np.dtype(float), a.dtype
        kinds = [*np.typecodes["All"].strip("Mm"), ">f8", "U3", "M8[s]", "f8,i4"]
        arrays = [np.zeros(4, kind)[::step] for kind in kinds for step in (1, 2)]
        arrays = [a for a in arrays if a.dtype.isnative]  # NumPy's pickle may swap bytes.
        assert c.map(look, arrays) == list(map(look, arrays))
        assert c.map(lambda kind: kind, map(np.dtype, kinds)) == list(map(np.dtype, kinds))
        assert all(a.dtype is WIDE for a in c.map(np.ones, [1, 2, 3, 10**5]))
        np.save("ones.npy", np.ones((256, 256)))
        for source in "ones.npy", np.ones((256, 256)):
            assert c.tiles(lambda b: b * (b.dtype is WIDE), source, size=128).all()
    """,
    "a function of the script is the same one as an item": """
        def fast(x): return x
        def slow(x): return -x
        NAMES = {fast: "fast"}
        def named(method): return NAMES.get(method, "other"), method(2)
        def tested(row): return row["method"] is fast
        methods = [fast, slow, abs] * 3
        for fn, items in (named, methods), (tested, [{"method": each} for each in methods]):
            serial = list(map(fn, items))
            assert c.map(fn, items) == serial
            assert [c.submit(fn, item).result() for item in items] == serial
    """,
    "a function that is an item shares the script's globals": """
        import functools, numpy as np
        GAIN, PARAMS, BUFFER, OTHER, rng = 1, {"k": 1}, np.zeros(2), 100, np.random.default_rng(0)
        def helper(): return GAIN, PARAMS["k"], BUFFER.sum(), OTHER, rng.random()
        def model(): return helper()
        def run(method, k):
            global GAIN, rng
            GAIN = PARAMS["k"] = BUFFER[:] = k
            rng = np.random.default_rng(k)
            return method()
        def setting(k):
            def configure():
                global GAIN
                GAIN = k
            return configure
        def configured(configure, _):
            configure()
            return GAIN
        methods = [model, lambda: model(), functools.partial(model)] * 2
        for fn, items in (run, methods), (configured, list(map(setting, range(6)))):
            found = c.map(fn, items, range(6))
            futures = [c.submit(fn, item, k) for k, item in enumerate(items)]
            assert found == [each.result() for each in futures] == list(map(fn, items, range(6)))
    """,
    "a function that is yielded again and again comes as it is then": """
        def model(x, gain=-1): return gain * x + model.offset
        def models():
            for model.offset in range(4):
                model.__defaults__ = (model.offset,)
                yield model
        model.offset = -1
        assert c.map(lambda fn: fn is model and fn(10), models()) == [0, 11, 22, 33]
    """,
    "an item enters a folder and stays there": """
        import os
        os.mkdir("case")
        home = os.getcwd()
        def enter():
            before = os.getcwd()
            os.chdir("case")
            return before
        assert [each.result() for each in [c.submit(enter) for _ in range(40)]] == [home] * 40
        assert os.getcwd() == c.submit(os.getcwd).result() == home
    """,
    "a NaN can't hide its neighbours from max": """
        import functools, numpy as np
        values = [1.0, 0.0, 1.0, 0.0, 0.0, 1.0, np.nan, 5.0]
        for fn in lambda x: x, lambda x: (np.float32(x), bytes(50_000)):
            try: c.reduce(fn, values, combine=max)
            except daskrig.ConfigError as error: assert "np.fmax" in str(error)
            else: assert False
        for gap, combine in [
            (np.datetime64("NaT", "s"), max), (np.ma.masked, min),
            (("a", np.nan), functools.partial(max, key=lambda row: row[1])),
        ]:
            try: c.reduce(lambda x: x, [gap], combine=combine)
            except daskrig.ConfigError as error: assert "depending on the order" in str(error)
            else: assert False
        assert c.reduce(float, values, combine=np.fmax) == 5
        try: c.tiles(np.min, np.tile(values, (8, 1)), size=4, combine=min)
        except daskrig.ConfigError as error: assert "np.minimum" in str(error)
        else: assert False
    """,
    "an object that has changed comes as it is then": """
        class Model: k = 0
        MODEL = Model()
        def fit(model): model.k = 5; return model, MODEL.k
        [(fitted, k)] = c.map(fit, [MODEL])
        assert (fitted.k, k, MODEL.k) == (5, 5, 0)
        def models():
            for MODEL.k in (1, 2): yield MODEL
        assert c.map(lambda model: model is MODEL and model.k, models()) == [1, 2]
        error = c.submit(lambda: {fit(MODEL)[0]: 1}).exception()
        assert "as a key a Model" in str(error), error
    """,
    "a class attribute changes between submits": """
        class CFG: lr = 0
        def train(): return time.sleep(0.005) or CFG.lr
        futures = [c.submit(train) for CFG.lr in (10, 20) for _ in range(20)]
        assert [f.result() for f in futures] == [10] * 20 + [20] * 20
    """,
    "a method reads a global that goes back to an earlier value": """
        class Model:
            def run(self): return SCALE
        def fn(): return Model().run()
        found = []
        for SCALE in (1, 2, 1):
            found.append(c.submit(fn).result())
        assert found == [1, 2, 1]
    """,
    "the class of an argument changes between submits": """
        class Model:
            k = 0
            def run(self): return self.k, SCALE
        found = []
        for SCALE in (1, 2, 1):
            Model.k = -SCALE
            found.append(c.submit(lambda model: model.run(), Model()))
        assert [f.result() for f in found] == [(-1, 1), (-2, 2), (-1, 1)]
    """,
    "a helper is defined again": """
        def fn(): return helper()
        def helper(): return 1
        first = c.submit(fn)
        def helper(): return 2
        assert (first.result(), c.submit(fn).result()) == (1, 2)
    """,
    "a module is edited and reloaded": """
        import model
        old = model.f
        first = c.submit(model.f)
        rewrite("model.py", "K = 20\\ndef f(): return K + 2")
        importlib.reload(model)
        assert [first.result(), c.submit(model.f).result(), c.submit(old).result()] == [11, 22, 21]
        # model.py
        K = 10
        def f(): return K + 1
    """,
    "a module is edited and not reloaded": """
        import model
        rewrite("model.py", '''
        K = 20
        def f(x, by=2): return -K * by + Model().run()
        class Model:
            def run(self): return 200
        ''')
        assert c.map(model.f, [0]) == [model.f(0)] == [111]
        assert c.map(model.g, [0]) == [7]
        rewrite("model.py", "this is half (edited")
        assert c.map(model.f, [0]) == [111]
        # model.py
        K = 10
        def f(x, by=1): return K + by + Model().run()
        def g(x): return 7
        class Model:
            def run(self): return 100
    """,
    "the script sets a module's variables": """
        import knobs
        from pack import deep
        assert c.map(knobs.f, [1]) == [knobs.f(1)]
        knobs.GAIN = 5
        knobs.TABLE[1] = 7
        knobs.CONFIG["dt"] = 3
        knobs.Model.k = 4
        knobs.set_mode("fast")
        knobs.helper = lambda: "patched"
        knobs.Model.run = lambda self: -self.k
        deep.K = 9
        assert c.map(knobs.f, [1]) == [knobs.f(1)] == [(5, 7, 3, -4, "fast", "patched", 9)]
        def imports_it(x):
            import knobs
            return knobs.GAIN
        assert c.map(imports_it, [1]) == c.map(lambda x: getattr(knobs, x), ["GAIN"]) == [5]
        assert c.map(lambda f: f(1), [knobs.f]) == [knobs.f(1)]
        assert c.map(lambda m: m.run(), [knobs.Model()]) == [-4]
        del knobs.OPTIONAL
        assert c.map(lambda _: hasattr(knobs, "OPTIONAL"), [1]) == [False]
        # knobs.py
        import numpy as np
        import pack.deep
        GAIN = 1
        TABLE = np.zeros(3)
        CONFIG = {"dt": 1}
        _mode = "slow"
        OPTIONAL = 1
        def set_mode(mode):
            global _mode
            _mode = mode
        def helper(): return "own"
        class Model:
            k = 1
            def run(self): return self.k
        def f(x): return GAIN, TABLE[x], CONFIG["dt"], Model().run(), _mode, helper(), pack.deep.K
        # pack/__init__.py
        # pack/deep.py
        K = 1
    """,
    "the script undoes what one module's import did to another": """
        import knobs, tuned
        for knobs.GAIN in (1, 5, 1):
            assert c.map(tuned.f, range(4)) == [knobs.GAIN] * 4
        # knobs.py
        GAIN = 1
        # tuned.py
        import knobs
        knobs.GAIN = 5
        def f(x): return knobs.GAIN
    """,
    "a module's variable changes between submits": """
        import knobs
        futures = [c.submit(knobs.f) for knobs.GAIN in (1, 2, 3, 1) for _ in range(5)]
        assert [f.result() for f in futures] == [gain for gain in (1, 2, 3, 1) for _ in range(5)]
        # knobs.py
        import time
        GAIN = 0
        def f(): return time.sleep(0.005) or GAIN
    """,
    "decorators, defaults and closures of a module": """
        import lib
        lib.K = 2
        lib.by_default.__defaults__ = (5,)
        lib.with_options.__defaults__[0]["dt"] = 6
        lib.configure(7)
        lib.dispatch.register(int, lambda x: 8)
        fns = [lib.cached, lib.wrapped, lib.by_default, lib.with_options, lib.made, lib.dispatch]
        assert [c.submit(fn, 1).result() for fn in fns] == [2, 4, 5, 6, 7, 8]
        assert c.map(lambda x: lib.vectorised(x), [1]) == [2]
        lib.K = 3
        assert c.map(lib.cached, [1] * 8) == [3] * 8 or c.spec.backend == "debug"
        # lib.py
        import functools, numpy
        K = 1
        @functools.cache
        def cached(x): return K
        def twice(f):
            @functools.wraps(f)
            def wrapper(x): return 2 * f(x)
            return wrapper
        @twice
        def wrapped(x): return K
        def by_default(x, k=1): return k
        def with_options(x, options={}): return options["dt"]
        def make():
            k = 1
            def configure(new):
                nonlocal k
                k = new
            return configure, lambda x: k
        configure, made = make()
        @functools.singledispatch
        def dispatch(x): return 0
        vectorised = numpy.frompyfunc(lambda x: K, 1, 1)
    """,
    "the script and a module share one object": """
        import lib
        from lib import CONFIG, NOTHING
        def fn(x, marker):
            CONFIG["seed"] = x
            return lib.seed(), marker is NOTHING, lib.is_nothing(marker), lib.is_nothing()
        assert c.map(fn, [1, 2], [NOTHING, 0]) == [(1, True, True, True), (2, False, False, True)]
        OWN = object()
        assert c.map(lambda x: x is OWN, [OWN, object()]) == [True, False]
        assert CONFIG == {"seed": 0}
        # lib.py
        CONFIG = {"seed": 0}
        NOTHING = object()
        def seed(): return CONFIG["seed"]
        def is_nothing(x=NOTHING): return x is NOTHING
    """,
    "what items change is gone by the next call": """
        import lib
        c.map(lib.spoil, range(20))
        assert c.map(lib.look, range(20)) == [(1, [], 1)] * 20 and lib.look(0) == (1, [], 1)
        LOG = []
        def log(): return LOG.append(1) or len(LOG)
        assert [c.submit(log).result() for _ in range(5)] == [1] * 5
        # lib.py
        import time
        K, LOG = 1, []
        class Model: k = 1
        def spoil(x):
            global K
            K = Model.k = 5
            LOG.append(time.sleep(0.005))
        def look(x): return K, LOG, Model.k
    """,
    "settings sit beside what can't be pickled": """
        import lib
        lib.SETTINGS.gain = 5
        lib.PARTS["inner"]["dt"] = 6
        lib.LEVEL.set(7)
        lib.LOCAL.k = 8
        assert c.map(lib.f, [0]) == [(5, 6, 7, 8)]
        # lib.py
        import contextvars, threading
        class Settings:
            def __init__(self): self.gain, self.lock = 1, threading.Lock()
        SETTINGS = Settings()
        PARTS = {"inner": {"dt": 1, "lock": threading.Lock()}}
        LEVEL = contextvars.ContextVar("level", default=1)
        LOCAL = threading.local()
        def f(x):
            with SETTINGS.lock: return SETTINGS.gain, PARTS["inner"]["dt"], LEVEL.get(), LOCAL.k
    """,
    "variables are set and removed after the cluster started": """
        def fn(): return os.environ.get("MODE")
        futures = [c.submit(fn)]
        for os.environ["MODE"] in "xy":
            futures.append(c.submit(fn))
        assert c.map(os.system, ['test "$MODE" = y']) == [0]
        del os.environ["MODE"]
        assert [f.result() for f in (*futures, c.submit(fn))] == [None, "x", "y", None]
    """,
    "the folder changes between submits": """
        found = []
        for name in "ab":
            os.makedirs(name)
            os.chdir(name)
            found.append(c.submit(os.getcwd).result())
            os.chdir("..")
        assert [path[-1] for path in found] == ["a", "b"]
    """,
    "items write to a mapped array": """
        out = np.memmap("out.bin", float, "w+", shape=(4, 6))
        def fill(i): out[i, 0] = i + 1
        c.map(fill, range(4))
        view = np.asarray(out)[::-1, 2:]
        c.map(lambda i: view.__setitem__((i, 0), 10 + i), range(4))
        c.map(lambda row: row.fill(7) or row.flush(), [out[i, 4:] for i in range(4)])
        assert out.tolist() == [[i + 1, 0, 13 - i, 0, 7, 7] for i in range(4)]
        import tempfile
        with tempfile.TemporaryFile() as file:
            nameless = np.memmap(file, float, "w+", shape=2)
            assert c.map(lambda i: nameless[i], [0]) == [0]
            with pytest.raises(ValueError, match="(?s)read-only.*Return the values"):
                c.map(lambda i: nameless.fill(1), [0])
    """,
    "items write to shared memory": """
        from multiprocessing.shared_memory import SharedMemory
        memory = SharedMemory(create=True, size=16)
        out = np.ndarray(2, buffer=memory.buf)
        try:
            with pytest.raises(ValueError, match="(?s)read-only.*Return the values"):
                c.map(lambda i: out.fill(1), [0])
        finally:
            memory.unlink()
    """,
    "the function reads the command line": """
        assert c.map(lambda _: sys.argv, [0]) == [sys.argv]
    """,
    "warnings and floating-point errors are made to raise": """
        class Drift(UserWarning): pass
        def warn(kind): return warnings.warn("drifting", kind) or 1
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            warnings.simplefilter("ignore", Drift)
            assert c.map(warn, [Drift]) == [1]
            with pytest.raises(UserWarning):
                c.map(warn, [UserWarning])
        with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
            c.submit(np.divide, 1.0, 0).result()
        with warnings.catch_warnings(action="ignore"):
            assert c.map(warn, [UserWarning] * 4) == [1] * 4
            assert c.submit(np.divide, 1.0, 0).result() == np.inf
    """,
    "libraries have settings": """
        import decimal, pandas as pd
        def third(_): return str(decimal.Decimal(1) / 3), str(np.ones(1) / 3), str(pd.Series([1 / 3]))
        with decimal.localcontext(prec=5), np.printoptions(precision=2):
            with pd.option_context("display.precision", 3):
                assert c.map(third, [0]) == [third(0)]
        assert c.map(third, range(4)) == [third(0)] * 4
    """,
    "the script patches a library": """
        import colorsys
        third = colorsys.ONE_THIRD
        colorsys.ONE_THIRD = 0.5
        try:
            assert c.map(lambda h: colorsys.hls_to_rgb(h, 0.5, 1), [0.1]) == [colorsys.hls_to_rgb(0.1, 0.5, 1)]
        finally:
            colorsys.ONE_THIRD = third
    """,
    "the script adds an accessor": """
        import pandas as pd
        @pd.api.extensions.register_series_accessor("survey")
        class Survey:
            def __init__(self, series): self.total = int(series.sum())
        try:
            assert c.map(lambda x: pd.Series([x, 1]).survey.total, [2]) == [3]
        finally:
            del pd.Series.survey
    """,
    "an enum's members have attributes": """
        class Planet(enum.Enum):
            EARTH = (6, 2)
            TERRA = (6, 2)
            def __init__(self, mass, radius): self.density = mass / radius
        class Code(enum.Enum):
            A = (1, "first")
            def __new__(cls, value, label):
                member = object.__new__(cls)
                member._value_, member.label = value, label
                return member
        assert c.map(lambda p: (p, p.density, Code(1).label), [Planet.TERRA]) == [(Planet.EARTH, 3, "first")]
    """,
    "code is reached by its name": """
        K = 3
        class Method: pass
        class Fast(Method): pass
        def double(x): return 2 * x
        def fn(name): return globals()[name](1), eval("K"), [m.__name__ for m in Method.__subclasses__()]
        assert c.map(fn, ["double"]) == [(2, 3, ["Fast"])]
    """,
    "an item unpickles an object of a module that it doesn't name": """
        import pickle, lib
        pathlib.Path("model.pkl").write_bytes(pickle.dumps(lib.Model()))
        lib.K = 2
        assert c.map(lambda name: pickle.loads(pathlib.Path(name).read_bytes()).run(), ["model.pkl"]) == [2]
        # lib.py
        K = 1
        class Model:
            def run(self): return K
    """,
    "a module's own functions have changed what its import built": """
        import lib
        lib.configure(dt=5)
        def prepare(): [lib.train() for _ in range(2)]
        prepare()
        assert c.map(lib.f, [1]) == [lib.f(1)] == [(5, 4)]
        # lib.py
        import os, numpy
        CONFIG = {"cores": os.cpu_count(), "dt": 1}
        WEIGHTS = {"a": numpy.ones(10**6)}
        def merge(base, new): base.update(new)
        def configure(**values): merge(CONFIG, values)
        def train():
            for layer in WEIGHTS.values(): layer *= 2
        def f(x): return CONFIG["dt"], WEIGHTS["a"][x]
    """,
    "only a text names a global": """
        import pandas as pd, cuts
        CUT, cuts.CUT = 7, 5
        def fn(x): return len(pd.DataFrame({"a": range(10)}).query("a > @CUT")), cuts.f(x)
        assert c.map(fn, [0]) == [(2, 4)]
        # cuts.py
        import pandas as pd
        CUT = 1
        def f(x): return len(pd.DataFrame({"a": range(10)}).query("a > @CUT"))
    """,
    "slots, members, deleted attributes and libraries are changed through a module": """
        import lib
        lib.SETTINGS.k = 4
        lib.Kind.A.mass = 5
        del lib.Child.k
        lib.patch(0.5)
        try:
            assert c.map(lib.f, [0]) == [(4, 5, 1, 0.5)]
        finally:
            lib.patch(1 / 3)
        # lib.py
        import colorsys, dataclasses, enum, threading
        @dataclasses.dataclass(slots=True)
        class Settings:
            k: int
            lock: object
        SETTINGS = Settings(1, threading.Lock())
        class Kind(enum.Enum):
            A = 1
            def __init__(self, mass): self.mass = mass
        class Base: k = 1
        class Child(Base): k = 2
        def patch(value): colorsys.ONE_THIRD = value
        def f(x): return SETTINGS.k, Kind.A.mass, Child.k, colorsys.ONE_THIRD
    """,
    "a stream goes on while the script changes things": """
        import lib
        class CFG: k = 1
        with c.stream(lambda x: (CFG.k, lib.K), range(300)) as outcomes:
            for outcome in outcomes:
                assert outcome.value == (1, 1)
                CFG.k = lib.K = 2
        # lib.py
        K = 1
    """,
    "the function draws from a generator that it carries": """
        import lib, random
        rng = np.random.default_rng(0)
        class Model:
            def __init__(self): self.noise = random.Random(1)
            def run(self, x): return self.noise.random()
        drawing = {
            "rng": lambda x: rng.random(),
            "self.noise": Model().run,
            "RNG": lib.draw,
            "state": functools.partial(lambda x, state: state.rand(), state=np.random.RandomState(1)),
            "seeds": lambda x, seeds=np.random.SeedSequence(1): seeds.spawn(1),
        }
        for name, fn in drawing.items():
            with pytest.raises(daskrig.ConfigError, match=rf"(?s)`{name}`.*SeedSequence\\(0\\).spawn"):
                c.map(fn, range(4))
        assert isinstance(c.submit(drawing["rng"], 0).exception(), daskrig.ConfigError)
        with pytest.raises(daskrig.ConfigError, match="`rng`"):
            c.tiles(lambda block: block + rng.random(), np.zeros((8, 8)), size=4)
        # lib.py
        import numpy
        RNG = numpy.random.default_rng(0)
        def draw(x): return RNG.random()
    """,
    "several items share a generator": """
        rng = np.random.default_rng(0)
        with pytest.raises(daskrig.ConfigError, match="`argument 1`, which several items share"):
            c.map(lambda rng: rng.random(), [rng] * 4)
        seeds = [np.random.SeedSequence(0)] * 4
        assert len(set(c.map(lambda seed: np.random.default_rng(seed).random(), seeds))) == 1
        with pytest.raises(daskrig.ConfigError, match="which several items share"):
            c.map(lambda seed: seed.spawn(1), seeds)
        futures = [c.submit(lambda rng: rng.random(), rng) for _ in range(2)]
        assert isinstance(futures[1].exception(), daskrig.ConfigError)
    """,
    "generators that repeat nothing are fine": """
        import random
        rng = np.random.default_rng(0)
        assert c.map(lambda x, other: rng.random() if x < 0 else x, range(4), [rng] * 4) == [0, 1, 2, 3]
        own = rng.spawn(4)
        assert c.map(lambda rng: rng.random(), own) == [each.random() for each in own]
        again = random.Random()
        def reseeds(x): return again.seed(x) or again.random()
        assert c.map(reseeds, range(4)) == list(map(reseeds, range(4)))
        np.random.seed(0)
        def seeds_numpy(x): return np.random.seed(x) or np.random.rand()
        assert c.map(seeds_numpy, range(4)) == list(map(seeds_numpy, range(4)))
    """,
    "unseeded shared generators give each item other numbers": """
        from random import random
        from numpy.random import rand
        found = c.map(lambda x: time.sleep(0.005) or (random(), rand()), range(20))
        assert len({number for pair in found for number in pair}) == 40
    """,
    "what can't be sent is named": """
        class Sink: file = open(os.devnull, "w")
        logger = Sink()
        def helper(): return logger
        with pytest.raises(daskrig.TaskError, match="`Sink.file` can't be sent"):
            c.map(lambda x: helper(), [1])
        Sink.file.close()
    """,
}

ON_WORKERS = {
    "an item uses signals": """
        import signal
        def limited(x):
            def give_up(*_): raise TimeoutError
            before = signal.signal(signal.SIGALRM, give_up)
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            try: time.sleep(600)
            except TimeoutError: return x
            finally: signal.signal(signal.SIGALRM, before)
        assert c.map(limited, range(4)) == [0, 1, 2, 3]
        def on_dasks_loop(): signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        c.client.run(on_dasks_loop)
        assert c.map(signal.getsignal, [signal.SIGUSR2] * 4) == [signal.SIG_IGN] * 4
        def leaves_the_pool(x):
            import distributed
            distributed.secede()
        c.map(leaves_the_pool, range(2))
        from waiting import until
        until(lambda: all(c.map(lambda _: time.sleep(0.01) or threading.current_thread().name == "MainThread", range(8))))
    """,
    "what a module's import builds is the worker's": """
        import argparse, lib
        settings = vars(argparse.Namespace())
        for pids in c.map(lib.f, range(4)):
            assert len(set(pids)) == 1 and pids[0] != os.getpid(), pids
        assert len(set(c.map(lib.draw, range(20)))) == 20
        # lib.py
        import os, sqlite3, threading, numpy
        from hardware import DEVICE
        PID = os.getpid()
        INFO = {"pid": os.getpid()}
        LOCK = threading.Lock()
        DATABASE = sqlite3.connect(":memory:", check_same_thread=False)
        RNG = numpy.random.default_rng()
        class Model: home = PID
        def f(x, default=PID):
            with LOCK: DATABASE.execute("select 1")
            return os.getpid(), PID, INFO["pid"], DEVICE, Model.home, default
        def draw(x): return RNG.random()
        # hardware.py
        import os
        def choose(): return os.getpid()
        DEVICE = choose()
    """,
    "unless the script has changed it": """
        import lib
        lib.DEVICE = "cpu"
        lib.configure(dt=2)
        assert c.map(lib.f, [0]) == [("cpu", 2)]
        lib.connect()
        with pytest.raises(daskrig.TaskError, match="Connection in lib.DATABASE.*setup step"):
            c.map(lib.query, [0])
        # lib.py
        import os, sqlite3
        DEVICE = os.getpid()
        CONFIG = {"pid": os.getpid(), "dt": 1}
        DATABASE = None
        def configure(**values): CONFIG.update(values)
        def f(x): return DEVICE, CONFIG["dt"]
        def connect():
            global DATABASE
            DATABASE = sqlite3.connect(":memory:")
        def query(x): return DATABASE is None
    """,
    "the script has opened another file in a module's object": """
        import lib
        assert c.map(lib.f, [0]) == ["1"]
        lib.READER.open("b.txt")
        with pytest.raises(daskrig.TaskError, match="opened b.txt where its module's import opens a.txt"):
            c.map(lib.f, [0])
        lib.READER.file.close()
        # a.txt
        1
        # b.txt
        2
        # lib.py
        import os
        class Reader:
            file = None
            def open(self, name):
                self.file and self.file.close()
                self.file = open(name, "rb")
        READER = Reader()
        READER.open("a.txt")
        def f(x): return os.pread(READER.file.fileno(), 1, 0).decode()
    """,
    "a large table that only the import has set is not sent": """
        import lib
        def holds_its_own(x): return lib.f(x), lib.owns()
        assert c.map(holds_its_own, [3]) == [(3, True)]
        # lib.py
        import numpy
        TABLE = numpy.arange(1e6)
        def f(x): return TABLE[x]
        def owns(): return TABLE.flags.owndata
    """,
    "a module's caches last until what they read changes": """
        import lib
        def loads(): return len(open("loads").read())
        def everywhere(): return set(c.map(lib.f, range(20)))
        assert everywhere() == everywhere() == everywhere() == {(1, 1, 1)} and loads() <= 6
        lib.K = 2
        assert everywhere() == {(2, 2, 2)}
        rewrite("gain.txt", "5")
        assert everywhere() == {(10, 10, 10)}
        # gain.txt
        1
        # lib.py
        import functools, time
        K = 1
        TABLE = {}
        MODEL = None
        def load():
            with open("loads", "a") as file: file.write("x")
            return K * int(open("gain.txt").read())
        @functools.cache
        def cached(): return load()
        def table(key):
            if key not in TABLE: TABLE[key] = load()
            return TABLE[key]
        def model():
            global MODEL
            if MODEL is None: MODEL = load()
            return MODEL
        def f(x): return time.sleep(0.005) or (cached(), table(0), model())
    """,
    "a module that only items import sees the call's variables": """
        import registry
        def fn(x):
            import plugin
            return time.sleep(0.005) or registry.KNOWN["plugin"]
        for registry.K in (1, 1, 2):
            assert set(c.map(fn, range(10))) == {registry.K}
        rewrite("plugin.py", "import registry\\nregistry.KNOWN['plugin'] = 'edited'")
        assert set(c.map(fn, range(10))) == {"edited"}
        # registry.py
        K, KNOWN = 0, {}
        # plugin.py
        import registry
        registry.KNOWN["plugin"] = registry.K
    """,
    "the same call is made again and again, and its items import a module": """
        import knobs
        knobs.K = 2
        def fn(x):
            import plugin
            return plugin.f()
        assert [c.map(fn, [[[]]]) for _ in range(5)] == [[2]] * 5
        # knobs.py
        K = 1
        # plugin.py
        import knobs
        def f(): return knobs.K
    """,
    "an edit that can't be undone is named": """
        import shapes, broken
        rewrite("shapes.py", "import enum\\nclass Kind(enum.Enum): A = 2")
        rewrite("broken.py", "def f(x:")
        with pytest.raises(daskrig.TaskError, match="Kind was edited.*importlib.reload"):
            c.map(lambda _: shapes.Kind.A.value, [0])
        with pytest.raises(daskrig.TaskError, match="broken.py was edited.*importlib.reload"):
            c.map(broken.f, [0])
        # shapes.py
        import enum
        class Kind(enum.Enum): A = 1
        # broken.py
        def f(x): return x
    """,
    "the script has seeded a shared generator": """
        import random
        np.random.seed(0)
        random.seed(0)
        assert c.map(abs, [-1]) == [1]
        for name, fn in ("np.random", lambda x: np.random.rand()), ("random", lambda x: random.random()):
            with pytest.raises(daskrig.ConfigError, match=f"(?s)`{name}`, which the script has seeded.*spawn"):
                c.map(fn, range(4))
    """,
}

SLOW = {
    "items on threads enter folders and set variables": """
        import os, time
        home, said = os.getcwd(), []
        for n in range(8): os.mkdir(str(n))
        def in_folder(n):
            os.chdir(f"{home}/{n}")
            time.sleep(0.03)
            found = os.path.basename(os.getcwd())
            os.chdir(home)
            return found
        def with_variable(n):
            os.environ["CASE"] = str(n)
            time.sleep(0.03)
            return os.environ["CASE"]
        def with_alias(n):
            env = os.environ
            env["CASE"] = str(n)
            time.sleep(0.03)
            return env["CASE"]
        def imported(n):
            from os import chdir
            chdir(f"{home}/{n}")
            time.sleep(0.03)
            return os.path.basename(os.getcwd())
        def branches(n):
            if n % 2: os.environ["CASE"] = "odd"
            else: os.environ["CASE"] = "even"
            time.sleep(0.03)
            return os.environ["CASE"]
        def chooses(n):
            os.environ["CASE"] = "odd" if n % 2 else "even"
            time.sleep(0.03)
            return os.environ["CASE"]
        def sets():
            os.environ["FLAG"] = "on"
            time.sleep(0.1)
        def reads():
            time.sleep(0.05)
            return os.getenv("FLAG")
        def meets(n):
            os.environ.setdefault("ONE", "1")
            os.environ["TWO"] = "2"
            open(f"here{n}", "w").close()
            while not os.path.exists(f"here{1 - n}"): time.sleep(0.01)
        with daskrig.Cluster(workers=1, threads=2, progress=False) as threaded:
            threaded._bus.subscribe(lambda event: said.append(getattr(event, "text", "")))
            for fn in branches, chooses:
                assert threaded.map(fn, range(8)) == ["even", "odd"] * 4
            for fn in in_folder, with_variable, with_alias, imported:
                assert threaded.map(fn, range(8)) == list("01234567")
                futures = [threaded.submit(fn, n) for n in range(8)]
                assert [each.result() for each in futures] == list("01234567")
            futures = [threaded.submit(fn) for fn in [reads, sets] * 3]
            assert [each.result() for each in futures] == [None] * 6
            threaded.map(meets, [0, 1], timeout=60)  # Constants let a map use both threads.
        assert sum("one of its items at a time" in text for text in said) == 1
    """,
    "a table that the function carries is also its item": """
        import pandas
        TABLE = pandas.DataFrame({"a": [1]})
        def tables():
            for TABLE["b"] in (2, 3): yield TABLE
            yield TABLE.copy()
        assert c.map(lambda table: table is TABLE and TABLE["b"][0], tables()) == [2, 3, False]
    """,
    "anything changes in a long series of submits": """
        import colorsys, decimal, lib
        def closing(k): return lambda: k
        class Base: k = 0
        class Model(Base):
            def run(self, by=0): return self.k, by, own()
        class Kind(enum.Enum): A = 1
        def helper(): return helper.k
        own, model, K, TABLE, CONFIG = closing(0), Model(), 0, np.zeros(3), {"a": [0]}
        helper.k = Kind.A.mass = 0
        class Scaled:
            def __init__(self, fn): functools.update_wrapper(self, fn).k = 0
            def __call__(self): return self.k
        scaled, loose = Scaled(colorsys.rgb_to_hls), type(sys)("loose")
        loose.k = 0
        def fn(x):
            mine = model.run(), helper(), K, TABLE.tolist(), repr(CONFIG), Kind.A.mass, x.k
            around = os.environ.get("MODE"), str(decimal.Decimal(1) / 3), colorsys.ONE_SIXTH
            return mine, around, lib.f(), scaled(), loose.k
        sixth = colorsys.ONE_SIXTH
        def patch(n): colorsys.ONE_SIXTH = n
        changes = '''
            K = n; TABLE[1] = n; CONFIG["a"][0] = n; Base.k = n; model.k = -n; helper.k = n
            Model.run.__defaults__ = (n,); own = closing(n); own.__closure__[0].cell_contents = -n
            Kind.A.mass = n; os.environ["MODE"] = str(n); decimal.getcontext().prec = n; patch(n)
            lib.K = n; lib.PARTS[0] = n; lib.SETTINGS.k = n; lib.Unit.k = n; lib.len = lambda _: 7
            unit = lib.UNITS["m"] = lib.Unit(); unit.k = -n; lib.g.__kwdefaults__["k"] = n
            rewrite("lib.py", open("lib.py").read().replace("old", "new")); importlib.reload(lib)
            item.k = n; item = lib.Unit(); lib.Unit.k = n; K = float(K); scaled.k = n; loose.k = n
        '''
        item = Base()
        with decimal.localcontext(), warnings.catch_warnings(action="ignore"):
            for n, change in enumerate(changes.replace(os.linesep, ";").split(";")):
                exec(change.strip())
                futures = [c.submit(fn, item) for _ in range(4)]
                assert {repr(f.result()) for f in futures} == {repr(fn(item))}, change
        patch(sixth)
        # lib.py
        import threading, types, weakref
        K, PARTS, UNITS = 0, [0], weakref.WeakValueDictionary()
        SETTINGS = types.SimpleNamespace(k=0, lock=threading.Lock())
        class Unit: k = 0
        def g(*, k=0): return k
        def f():
            units = [each.k for each in UNITS.values()]
            return K, PARTS[0], SETTINGS.k, Unit.k, len(""), units, g(), "old"
    """,
    "the script has seeded PyTorch": """
        torch = pytest.importorskip("torch")
        torch.manual_seed(0)
        try:
            assert c.map(lambda x: int(torch.ones(x).sum()), [2]) == [2]
            with pytest.raises(daskrig.ConfigError, match="(?s)`torch`, which the script.*manual_seed"):
                c.map(lambda x: torch.rand(1), range(4))
            def seeds_it(x): return torch.manual_seed(x % 2) and torch.rand(1).item()
            assert c.map(seeds_it, range(6)) == list(map(seeds_it, range(6)))
        finally:
            torch.seed()
    """,
    "the script imports rioxarray": """
        import rioxarray, xarray
        def fn(x): return xarray.DataArray([[x]], dims=("y", "x")).rio.shape
        assert c.map(fn, [1]) == [(1, 1)]
    """,
    "the script imports a library for its effects": """
        import pyte
        assert c.map(lambda _: "pyte" in sys.modules, [0]) == [True]
    """,
    "the script has set a style for plots, and a locale": """
        import locale, matplotlib
        def fn(_): return matplotlib.rcParams["font.size"], locale.setlocale(locale.LC_TIME)
        locale.setlocale(locale.LC_TIME, "C.UTF-8")
        try:
            with matplotlib.rc_context({"font.size": 21}):
                assert c.map(fn, [0]) == [(21, "C.UTF-8")]
        finally:
            locale.setlocale(locale.LC_TIME, "C")
        assert c.map(fn, range(4)) == [fn(0)] * 4
    """,
    "the cluster was started with other variables": """
        def fn(_): return os.environ["MODE"], os.environ["UNITS"], os.environ["SCRATCH"]
        os.environ.update(MODE="old", UNITS="old", SCRATCH="the node's")
        with daskrig.Cluster(workers=1, setup=[daskrig.Env(UNITS="set up")], progress=False) as first:
            os.environ.update(MODE="new", UNITS="new", SCRATCH="the driver's")
            with daskrig.Cluster(first.client, progress=False) as attached:
                assert attached.map(fn, [0]) == [("new", "set up", "the node's")]
    """,
    "a logger with a file is named": """
        from loguru import logger
        sink = logger.add("run.log")
        try:
            with pytest.raises(daskrig.TaskError, match="`logger[^`]*` can't be sent"):
                c.map(lambda x: logger.info("x"), [1])
        finally:
            logger.remove(sink)
    """,
    "scikit-learn is configured, and SciPy's distributions draw": """
        import scipy.stats, sklearn
        from sklearn.preprocessing import StandardScaler
        with sklearn.config_context(transform_output="pandas"):
            assert c.map(lambda x: type(StandardScaler().fit_transform([[x]])).__name__, [1]) == ["DataFrame"]
        normal = scipy.stats.norm(0, 1)
        assert len(set(c.map(lambda x: time.sleep(0.005) or normal.rvs(), range(20)))) == 20
    """,
    "a compiler has frozen a module's variable": """
        import lib
        for lib.K in (1, 2, 2, 1):
            assert set(c.map(lib.f, range(10))) == {lib.K}
        # lib.py
        import functools, time
        K = 0
        class Compiled:  # as by Numba
            _can_compile = True
            def __init__(self, fn): functools.update_wrapper(self, fn)
            def recompile(self): self.value = self.__wrapped__()
            def __call__(self): return vars(self).setdefault("value", self.__wrapped__())
        @Compiled
        def frozen(): return K
        def f(x): return time.sleep(0.005) or frozen()
    """,
    "a module is edited during a sweep, and workers are replaced": """
        import sim
        with c.stream(sim.f, range(40), retries=1) as outcomes:
            first = next(outcomes)
            rewrite("sim.py", "def f(x): return 'edited'")
            pathlib.Path("go").touch()
            assert {outcome.value for outcome in outcomes} == {first.value} == {"original"}
        # sim.py
        import os, time
        def f(x):
            while x and not os.path.exists("go"): time.sleep(0.01)
            if x % 10 == 5 and not os.path.exists(f"died{x}"):
                os.mkdir(f"died{x}")
                os._exit(1)
            return "original"
    """,
    "what setup builds is the worker's": """
        import lib
        class Kind(enum.Enum): A = 1
        class Model:
            k = 1
            def run(self): return {Kind.A: self.k}
        def fn(x):
            model = daskrig.preloaded("model")
            return isinstance(model, Model), model.run()[Kind.A], lib.f(x), os.environ["UNITS"]
        def imports_it():
            import late
            late.STATE = "set up"
        os.environ["UNITS"] = "the driver's"
        steps = [lib.load, imports_it, daskrig.Preload("model", Model), daskrig.Env(UNITS="mJy")]
        with daskrig.Cluster(workers=1, setup=steps, progress=False) as own:
            for Model.k in (1, 2):
                lib.GAIN = -Model.k
                assert own.map(fn, [0]) == [(True, Model.k, ("loaded", "filled", lib.GAIN), "mJy")]
            import late
            assert own.map(late.f, [0]) == ["set up"]
            rewrite("lib.py", open("lib.py").read().replace("GAIN = 1", "GAIN = 7"))
            importlib.reload(lib)
            os.environ["UNITS"] = "Jy"
            assert own.map(fn, [0]) == [(True, 2, ("loaded", "filled", 7), "Jy")]
        # lib.py
        MODEL = None
        PARTS = {}
        GAIN = 1
        def load():
            global MODEL
            MODEL = "loaded"
            PARTS["a"] = "filled"
        def f(x): return MODEL, PARTS["a"], GAIN
        # late.py
        STATE = None
        def f(x): return STATE
    """,
    "calls share a worker's threads": """
        import lib, signal
        class CFG: k = 0
        def fn(): return CFG.k, lib.f(), os.environ["MODE"], CFG.k
        with daskrig.Cluster(workers=1, threads=3, progress=False) as own:
            futures = []
            for n in range(60):
                CFG.k, lib.K, os.environ["MODE"] = n % 2, n % 3, str(n % 5)
                futures.append(own.submit(fn))
            assert [f.result() for f in futures] == [(n % 2, n % 3, str(n % 5), n % 2) for n in range(60)]
            meetings = [own.submit(functools.partial(lib.meet, name)) for name in "abc"]
            assert [f.result(60) for f in meetings] == [lib.K] * 3
            with pytest.raises(ValueError, match="(?s)main thread.*threads=1"):
                own.submit(signal.signal, signal.SIGALRM, signal.SIG_DFL).result()
        # lib.py
        import os, time
        K = 0
        def f(): return time.sleep(0.005) or K
        def meet(name):
            os.mkdir(name)
            while not all(map(os.path.exists, "abc")): time.sleep(0.01)
            return K
    """,
    "submits on several threads change a module's variable through an alias": """
        import lib
        with daskrig.Cluster(workers=1, threads=3, progress=False) as own:
            for fn in lib.by_argument, lib.for_a_moment:
                assert [f.result() for f in [own.submit(fn) for _ in range(12)]] == [2] * 12
            assert [f.result(60) for f in [own.submit(lib.meet, name) for name in "abc"]] == [1] * 3
            # No code of the user's shows this change, so it is found only once it has been made.
            for future in [own.submit(lib.by_library) for _ in range(12)]:
                error = future.exception()
                assert "`PARAMS`, in one of your" in str(error) if error else future.result() == 2
            assert [f.result() for f in [own.submit(lib.by_library) for _ in range(6)]] == [2] * 6
        # lib.py
        import operator, os, time
        PARAMS = {"x": 1}
        def slowly(): return time.sleep(0.05) or PARAMS["x"]
        def double(values): values["x"] *= 2
        def by_argument(): return double(PARAMS) or slowly()
        def for_a_moment():
            values = PARAMS
            values["x"] *= 2
            try: return slowly()
            finally: values["x"] //= 2
        def by_library(): return operator.ior(PARAMS, {"x": 2 * PARAMS["x"]}) and slowly()
        def meet(name):
            os.mkdir(name)
            while not all(map(os.path.exists, "abc")): time.sleep(0.01)
            return dict(PARAMS)["x"]
    """,
    "the workers are threads of the script": """
        import distributed, lib
        options = {"processes": False, "dashboard_address": None, "threads_per_worker": 1}
        with distributed.LocalCluster(n_workers=1, **options) as foreign, daskrig.Cluster(foreign) as own:
            future = own.submit(lib.f)
            lib.K = 2
            os.mkdir("go")
            assert "changed `K` after this call" in str(future.exception())
            assert own.submit(lib.f).result() == lib.K == 2
        # lib.py
        import os, time
        K = 1
        def f():
            while not os.path.exists("go"): time.sleep(0.01)
            return K
    """,
}


@pytest.fixture(scope="module")
def debug():
    with daskrig.Cluster("debug", progress=False) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _unseeded():
    yield
    np.random.set_bit_generator(np.random.MT19937())
    random.seed()


@pytest.mark.parametrize(
    "case", [*ANYWHERE, *ON_WORKERS, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)]
)
def test_workers_give_the_serial_answer_when(cluster, tmp_path, case):
    run_project(tmp_path, (ANYWHERE | ON_WORKERS | SLOW)[case], c=cluster)


@pytest.mark.parametrize("case", ANYWHERE)
def test_debug_gives_the_serial_answer_when(debug, tmp_path, case):
    run_project(tmp_path, ANYWHERE[case], c=debug)


@pytest.mark.slow
@pytest.mark.parametrize("case", [*ANYWHERE, *ON_WORKERS])
def test_a_call_that_has_just_been_made_gives_it_too(cluster, tmp_path, monkeypatch, case):
    take = Snapshot.__init__

    def take_once_more(snapshot, fn, context, **options):
        for _ in range(3):
            take(Snapshot.__new__(Snapshot), fn, context)
        take(snapshot, fn, context, **options)

    monkeypatch.setattr(Snapshot, "__init__", take_once_more)
    run_project(tmp_path, (ANYWHERE | ON_WORKERS)[case], c=cluster)
