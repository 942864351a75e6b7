"""A checkpoint keeps a result only as long as the serial loop would still give it.

Each case is a project that is run, edited at each «before|after», and run again. Its script sets
`fn` and `items`. The second run must give the loop's answer, and repeat just the items listed.
"""

import functools
import importlib.util
import os
import re
import shutil
import textwrap

import numpy as np
import pytest
from projects import inside, rewrite, run_project, side_of, write_project
from scripts import run

import daskrig

CHANGED = "the function has changed"
ALL = "all"
RUN = """
ran, values = call(fn, items, **globals().get("options", {}))
"""

CASES = {
    "a file that an item only looks for, or at": (
        [1, 2],
        """
        def fn(n):
            path = pathlib.Path(f"{n}.flag")
            assert os.stat in os.supports_follow_symlinks
            return path.exists() and os.path.getsize(path)
        if not os.path.exists("1.flag"):
            «rewrite("2.flag", "old")|rewrite("1.flag", "new"); rewrite("2.flag", "longer")»
        """,
    ),
    "a file that an item looks for in other ways": (
        [0, 1, 2],
        """
        LOOKS = [lambda path: os.access(path, os.R_OK), lambda path: os.path.lexists(path)]
        LOOKS.append(lambda path: os.lstat(path).st_size)
        def fn(n): return LOOKS[n](f"{n}.flag")
        if not os.path.exists("1.flag"):
            «rewrite("2.flag", "old")|[rewrite(f"{n}.flag", "longer") for n in range(3)]»
        """,
    ),
    "which instance without attributes a variable holds": (
        CHANGED,
        """
        class Mode: pass
        FAST, EXACT = Mode(), Mode()
        MODE = «FAST|EXACT»
        def fn(x): return MODE is FAST
        """,
    ),
    "which marker a variable holds": (
        CHANGED,
        """
        import lib
        MODE = lib.«FAST|EXACT»
        def fn(x): return lib.is_fast(MODE)
        # lib.py
        FAST, EXACT = object(), object()
        def is_fast(mode): return mode is FAST
        """,
    ),
    "the order of items without attributes": (
        [0, 1],
        """
        class Mode: pass
        FAST, EXACT = Mode(), Mode()
        items = «[FAST, EXACT]|[EXACT, FAST]»
        def fn(x): return 1
        """,
    ),
    "the name of the only instance of a class": (
        [],
        """
        class Model:
            def run(self, x): return x
        «model|other» = Model()
        fn = «model|other».run
        """,
    ),
    "a weak dictionary": (
        CHANGED,
        """
        import weakref
        class Unit: factor = 1
        unit = Unit()
        unit.factor = «2|3»
        UNITS = weakref.WeakValueDictionary(m=unit)
        def fn(x): return UNITS["m"].factor
        """,
    ),
    "a setting beside a default": (
        CHANGED,
        """
        CONFIG = {"dt": «1|2»}
        def simulate(dt, steps): return dt * steps
        def fn(x):
            CONFIG.setdefault("steps", 3)
            return simulate(**CONFIG)
        """,
    ),
    "a module's function with the name of a set's method": (
        CHANGED,
        """
        import ops
        def fn(x): return ops.add(x)
        # ops.py
        def add(x): return x + «1|2»
        """,
    ),
    "an instance that its class holds": (
        CHANGED,
        """
        class Config: pass
        Config.current = Config()
        Config.current.dt = «1|2»
        def fn(x): return Config.current.dt
        """,
    ),
    "a global that a method could assign too": (
        CHANGED,
        """
        GAIN = None
        class Model:
            def set_gain(self, gain):
                global GAIN
                GAIN = gain
            def run(self, x): return GAIN
        Model().set_gain(«1|2»)
        fn = Model().run
        """,
    ),
    "a table that only looks like a cache": (
        CHANGED,
        """
        TABLE = {}
        TABLE[0] = «1|2»
        def fn(x):
            if x not in TABLE: TABLE[x] = -x
            return TABLE[x]
        """,
    ),
    "a method of a DataFrame's subclass": (
        CHANGED,
        """
        import pandas as pd
        class Table(pd.DataFrame):
            def score(self): return «1|2»
        TABLE = Table({"a": [1]})
        def fn(x): return TABLE.score()
        """,
    ),
    "a value assigned over a cached property": (
        CHANGED,
        """
        class Model:
            @functools.cached_property
            def gain(self): return 0
            def run(self, x): return self.gain
        model = Model()
        model.gain = «1|2»
        fn = model.run
        """,
    ),
    "the order of a dict that the function goes through": (
        CHANGED,
        """
        WEIGHTS = dict.fromkeys("«ab|ba»")
        def fn(x): return list(WEIGHTS)[0]
        """,
    ),
    "a variable that the script sets in a module that the function imports": (
        CHANGED,
        """
        import knobs
        knobs.GAIN = «1|2»
        def fn(x):
            import knobs
            return knobs.GAIN
        # knobs.py
        GAIN = 0
        """,
    ),
    "a number that a module reads on import": (
        CHANGED,
        """
        from lib import fn
        # gain.txt
        «1|2»
        # lib.py
        from pathlib import Path
        HERE = Path(__file__).parent
        GAIN = int((HERE / "gain.txt").read_text())
        def fn(x): return GAIN
        """,
    ),
    "a function that is reached by its name, or through NumPy": (
        CHANGED,
        """
        import lib
        def fn(x): return globals()["through"](x)
        def through(x): return lib.vectorised(x)
        # lib.py
        import numpy
        def inner(x): return «1|2»
        vectorised = numpy.frompyfunc(inner, 1, 1)
        """,
    ),
    "a variable that the function reads": (
        CHANGED,
        """
        os.environ["GAIN"] = "«1|2»"
        def fn(x): return os.environ["GAIN"]
        """,
    ),
    "a variable that was not set, and whose name is put together": (
        CHANGED,
        """
        «|os.environ["SIM_GAIN"] = "2"»
        def setting(name): return os.getenv(f"SIM_{name}")
        def fn(x): return setting("GAIN")
        """,
    ),
    "a variable that a text names": (
        CHANGED,
        """
        os.environ["DATA"] = "«a|b»"
        def fn(x): return os.path.expandvars("$DATA/x")
        """,
    ),
    "the script's own output, among the settings that the function is given": (
        [],
        """
        import argparse
        def simulate(args, x): return args.dt * x
        fn = functools.partial(simulate, argparse.Namespace(dt=2, out=pathlib.Path("res.csv")))
        # res.csv
        «1|2»
        """,
    ),
    "the precision of decimals": (
        CHANGED,
        """
        import decimal
        def fn(x): return decimal.Decimal(1) / 3
        real = call
        def call(*args):
            with decimal.localcontext(prec=«5|6»): return real(*args)
        """,
    ),
    "other variables, and the scheduler's": (
        [],
        """
        os.environ.update(OTHER="«1|2»", SLURM_JOB_ID="«1|2»")
        def fn(x): return os.environ.get("SLURM_JOB_ID") and x or x
        """,
    ),
    "a module's own process id, lock and generator": (
        [],
        """
        from lib import fn
        # lib.py
        import os, threading, uuid, numpy
        RUN, LOCK, RNG = uuid.uuid4().hex, threading.Lock(), None
        NOISE = numpy.random.default_rng()
        def fn(x): return RUN and LOCK and NOISE and x
        """,
    ),
    "the unit of time of an item": (
        [0, 1],
        """
        import pandas as pd
        times = pd.Series(pd.to_datetime(["2020-01-01"])).dt.as_unit("«s|ms»")
        items = [times, times[0], pd.Timestamp("2021-01-01")]
        def fn(x): return str(getattr(x, "dtype", None) or x.unit)
        """,
    ),
    "the order of an item's keys": (
        [0],
        """
        items = [dict.fromkeys("«ab|ba»"), {"c": 1, "d": 2}]
        def fn(x): return list(x)
        """,
    ),
    "the order of an item's keys, where it can't matter": (
        [],
        """
        items = [dict.fromkeys("«ab|ba»", 1)]
        def fn(x): return x["a"], sorted(x.items())
        """,
    ),
    "code that only an item brings": (
        [1],
        """
        class Plain:
            def run(self): return 0
        class Scaled:
            def run(self): return SCALE
        SCALE = «1|2»
        items = [Plain(), Scaled()]
        def fn(x): return x.run()
        """,
    ),
    "a variable that an item names": (
        [1],
        """
        os.environ.update(ONE="1", TWO="«1|2»")
        items = ["ONE", "TWO"]
        def fn(x): return os.environ[x]
        """,
    ),
    "a file that an item names, which a subprocess reads": (
        [0, 2, 3],
        """
        import subprocess
        @dataclasses.dataclass
        class Job: path: str
        items = ["a.csv", "b.csv", pathlib.Path("a.csv"), {"job": Job("a.csv")}]
        def fn(x):
            name = x["job"].path if isinstance(x, dict) else x
            return subprocess.check_output(f"cat ./'{name}'*", shell=True)
        # a.csv
        «1|2»
        # b.csv
        1
        """,
    ),
    "a file that an item names, with a key": (
        [1],
        """
        items = ["a.csv", "b.csv"]
        options = {"key": lambda name: name[0]}
        fn = os.path.getsize
        # a.csv
        # b.csv
        «1|22»
        """,
    ),
    "a file that the function opens": (
        ALL,
        """
        def fn(x): return open("gain.txt").read()
        # gain.txt
        «1|2»
        """,
    ),
    "a file whose name an item works out": (
        [1],
        """
        def fn(x): return float(np.loadtxt(f"data/{x}.txt"))
        # data/0.txt
        1
        # data/1.txt
        «1|2»
        # data/2.txt
        1
        """,
    ),
    "a file that a cache reads for later items": (
        ALL,
        """
        NAME = "gain"
        @functools.cache
        def gain(): return open(NAME + ".txt").read()
        def fn(x): return gain()
        items = range(50)
        # gain.txt
        «1|2»
        """,
    ),
    "a file that an object keeps for later items": (
        ALL,
        """
        class Model:
            def __init__(self): self.name, self.gain = "gain", None
            def run(self, x):
                if self.gain is None: self.gain = open(self.name + ".txt").read()
                return self.gain
        fn, items = Model().run, range(50)
        # gain.txt
        «1|2»
        """,
    ),
    "a file that an item opens after it has filled a cache": (
        [1],
        """
        MODEL = None
        SETTINGS = {}
        def fn(x):
            global MODEL
            SETTINGS["x"] = x
            if MODEL is None: MODEL = 1
            return open(f"{x}.txt").read()
        items = [0, 1]
        # 0.txt
        # 1.txt
        «1|2»
        """,
    ),
    "a cache of the files that items name": (
        [1],
        """
        @functools.cache
        def load(name): return open(name).read()
        def fn(name): return load(name)
        items = ["a.csv", "b.csv"]
        # a.csv
        # b.csv
        «1|2»
        """,
    ),
    "a module whose name an item works out": (
        ALL,
        """
        def fn(x): return importlib.import_module("plug" + "in"[:x + 2]).K
        # plugin.py
        K = «1|2»
        """,
    ),
    "a file that was missing": (
        [1, 2],
        """
        «|pathlib.Path("b.csv").write_text("1"); pathlib.Path("2.txt").write_text("1")»
        items = ["a.csv", "b.csv", 2]
        def fn(x):
            if isinstance(x, str): return os.path.exists(x)
            try: return open(f"{x}.txt").read()
            except FileNotFoundError: return None
        """,
    ),
    "a folder that an item lists": (
        [1],
        """
        import glob
        «|pathlib.Path("run1/b.txt").touch()»
        items = [0, 1]
        def fn(x): return sorted(glob.glob(f"run{x}/*"))
        # run0/a.txt
        # run1/a.txt
        """,
    ),
    "a file in a folder that an item names": (
        [1],
        """
        items = ["one", "two"]
        def fn(folder): return os.path.getsize(folder + "/deep/chunk.bin")
        # one/deep/chunk.bin
        # two/deep/chunk.bin
        «1|22»
        """,
    ),
    "a new file in a folder of inputs": (
        [1],
        """
        DATA = pathlib.Path("data")
        «|(DATA / "1.txt").write_text("1")»
        items = range(«1|2»)
        def fn(x): return (DATA / f"{x}.txt").read_text()
        # data/0.txt
        """,
    ),
    "a mapped file that the function reads": (
        ALL,
        """
        table = np.memmap("table.bin", "u1", "r")
        def fn(x): return int(table[0])
        # table.bin
        «1|2»
        """,
    ),
    "a mapped file that the script has just erased": (
        ALL,
        """
        out = np.memmap("out.bin", float, "w+", shape=3)
        def fn(x): out[x] = 1
        """,
    ),
    "files that items, a subprocess or the script write": (
        [],
        """
        import subprocess
        SETTINGS = {"log": "log.txt", "out": "out", "own": "own.log", "summary": "summary.txt"}
        own = open("own.log", "a")
        print("started", file=own, flush=True)
        mapped = np.memmap("mapped.bin", "u1", "r+")
        items = [(x, f"out{x}.bin") for x in range(3)]
        def fn(item):
            x, out = item
            with open(SETTINGS["log"], "a") as log: print(x, file=log)
            open(SETTINGS["log"]).read()
            pathlib.Path(SETTINGS["out"], f"{x}.txt").write_text("done")
            subprocess.run(["touch", out, "flag.txt"])
            mapped[0] = x
            return x
        real = call
        def call(*args):
            try: return real(*args)
            finally:
                own.close()
                for name in "summary.txt", "out/summary.txt": pathlib.Path(name).write_text("all")
        # log.txt
        # flag.txt
        # mapped.bin
        1
        # out/0.txt
        """,
    ),
    "words that happen to name a folder, and the script's own text": (
        [],
        """
        import traceback
        «|# A remark.»
        ROW = {"data": 1}
        def fn(x): return traceback.format_stack() and ROW["data"] + len("a.b/c".split("."))
        # data/other.txt
        «1|2»
        """,
    ),
}

SLOW = {
    "files that HDF5, NetCDF, GDAL and SQLite open by themselves": (
        [0, 1, 2, 3],
        """
        import h5py, netCDF4, rasterio, sqlite3, contextlib
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        N = «1|2»
        with h5py.File("0.h5", "w") as file: file["n"] = N
        with netCDF4.Dataset("1.nc", "w") as file: file.n = N
        with rasterio.open("2.tif", "w", driver="GTiff", width=N, height=1, count=1, dtype="uint8"): pass
        with contextlib.closing(sqlite3.connect("3.db")) as base: base.execute(f"pragma user_version = {N}")
        items = range(5)
        def fn(x):
            if x == 0: return int(h5py.File(f"{x}.h5")["n"][()])
            if x == 1:
                with netCDF4.Dataset(f"{x}.nc") as file: return int(file.n)
            if x == 2: return rasterio.open(f"{x}.tif").width
            if x == 3: return sqlite3.connect(f"{x}.db").execute("pragma user_version").fetchone()
        """,
    ),
    "a Zarr store, which is read on other threads": (
        [1, 2],
        """
        import zarr
        for n in range(3):
            if not os.path.exists(f"{n}.zarr"): zarr.create_array(f"{n}.zarr", data=np.ones(4), chunks=(2,))
        «|zarr.open_array("1.zarr")[0] = 5; zarr.open_array("2.zarr")[:2] = 0»
        items = [0, 1, "2.zarr"]
        def fn(x): return zarr.open_array(x if isinstance(x, str) else f"{x}.zarr", mode="r")[:].sum()
        """,
    ),
}


def calling(cluster, **defaults):
    """A call with a checkpoint, which returns the items that ran, and all the values."""

    def call(fn, items, **options):
        outcomes = cluster.stream(fn, items, checkpoint="run.ckpt", **defaults, **options)
        outcomes = sorted(outcomes, key=lambda outcome: outcome.index)
        assert [outcome.error for outcome in outcomes] == [None] * len(items)
        values = [outcome.value for outcome in outcomes]
        return [outcome.index for outcome in outcomes if outcome.attempts], values

    return functools.partial(call)  # which is none of the script's functions


def run_side(folder, text, side, call, serial=False):
    text = textwrap.dedent(side_of(text, side))
    files = re.search(r"^# [\w/]+\.\w+$|\Z", text, re.MULTILINE).start()
    check = "assert values == [fn(x) for x in items]\n" if serial else ""
    whole = "items = range(3)" + text[:files] + RUN + check + text[files:]
    return run_project(folder, whole, call=call)


@pytest.mark.parametrize("case", [*CASES, *(pytest.param(c, marks=pytest.mark.slow) for c in SLOW)])
def test_what_is_run_again_after_a_change_in(cluster, tmp_path, case):
    expected, text = (CASES | SLOW)[case]
    call = calling(cluster)
    run_side(tmp_path, text, 0, call)
    if expected is CHANGED:
        with pytest.raises(daskrig.ConfigError, match="may not be what this call computes"):
            run_side(tmp_path, text, 1, call)
        assert run_side(tmp_path, text, 1, calling(cluster, if_changed="keep"))["ran"] == []
        assert run_side(tmp_path, text, 1, call)["ran"] == []
    else:
        found = run_side(tmp_path, text, 1, call, serial=True)
        assert found["ran"] == (list(found["items"]) if expected is ALL else expected)


def read(name):
    with open(name) as file:
        return file.read()


def test_one_notice_counts_the_items_and_names_a_file(cluster, tmp_path, capfd):
    names = [f"{n}.csv" for n in range(300)]
    write_project(tmp_path, "".join(f"# {name}\n1\n" for name in names))
    with inside(tmp_path):
        cluster.map(read, names, checkpoint="run.ckpt")
        for name in names[7::100]:
            rewrite(name, "2")
        assert cluster.map(read, names, checkpoint="run.ckpt") == list(map(read, names))
        assert calling(cluster)(read, names)[0] == []
    (notice,) = capfd.readouterr().err.splitlines()
    assert "3 items in the checkpoint" in notice
    assert "because 7.csv has changed" in notice


def test_an_input_that_is_gone_changes_nothing(cluster, tmp_path):
    write_project(tmp_path, "# a.csv\n1\n# run/b.csv\n2\n")

    def fn(name):
        return read(name) if "." in name else [read(f"{name}/{each}") for each in os.listdir(name)]

    with inside(tmp_path):
        _, values = calling(cluster)(fn, ["a.csv", "run"])
        os.unlink("a.csv")
        os.unlink("run/b.csv")
        assert calling(cluster)(fn, ["a.csv", "run"]) == ([], values)


def test_an_input_that_is_edited_while_its_item_runs_counts_as_changed(cluster, tmp_path):
    write_project(tmp_path, "# a.csv\n1\n")

    def fn(name):
        text = read(name)
        os.utime(name, (1, 1))  # as an editor would, unseen
        return text

    with inside(tmp_path):
        assert [calling(cluster)(fn, ["a.csv"])[0] for _ in range(3)] == [[0], [0], []]


def test_keep_accepts_a_copied_project_whose_own_files_count_from_then_on(cluster, tmp_path):
    write_project(tmp_path / "old", "# a.csv\n1\n# b.csv\n1\n# store/c.bin\n1\n")
    items = ["a.csv", "b.csv", "store"]
    with inside(tmp_path / "old"):
        calling(cluster)(os.path.getsize, items)
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    with inside(tmp_path / "new"):
        for name in "a.csv", "store/c.bin":
            rewrite(name, "1\n")
        assert calling(cluster, if_changed="keep")(os.path.getsize, items)[0] == []
        assert calling(cluster)(os.path.getsize, items)[0] == []
        rewrite("a.csv", "22\n")
        assert calling(cluster)(os.path.getsize, items)[0] == [0]


STEPS = """
def load(gain, name): return gain * int(open(name).read())
def fn(x):
    import helpers
    return daskrig.preloaded("model"), os.environ["UNITS"], helpers.K
def prepare(): return CODE
CODE = {code}
steps = [
    daskrig.Env(UNITS="{units}", UNUSED="{unused}"),
    daskrig.Upload("sent/helpers.py"),
    daskrig.Preload("model", load, {gain}, "weights.txt"),
    daskrig.Preload("other", str, {unused}),
    prepare,
]
with daskrig.Cluster("debug", setup=steps, progress=False) as cluster:
    ran, values = calling(cluster)(fn, [0])
# sent/helpers.py
K = {helper}
# weights.txt
{weights}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("gain", r"Preload\('model'\), the bound argument gain changed from 1 to 2"),
        ("units", "the environment variable UNITS changed"),
        ("helper", "helpers.* changed"),
        ("code", "the setup step prepare, the global CODE changed"),
        ("weights", [0]),
        ("unused", []),
    ],
)
def test_a_setup_step_counts_if_the_function_uses_it(tmp_path, change, words):
    values = dict.fromkeys(["gain", "units", "helper", "code", "weights", "unused"], 1)
    run_project(tmp_path, STEPS.format(**values), calling=calling)
    edited = STEPS.format(**values | {change: 2})
    if isinstance(words, list):
        assert run_project(tmp_path, edited, calling=calling)["ran"] == words
    else:
        with pytest.raises(daskrig.ConfigError, match=words):
            run_project(tmp_path, edited, calling=calling)


LIBRARIES = """
import functools, os, sys
sys.path.append("site-packages")
import attrs, numpy as np, pandas as pd, surveylib, daskrig
from scipy import interpolate, spatial, stats
from sklearn import ensemble, linear_model, model_selection, neighbors, pipeline, preprocessing

@attrs.frozen
class Site:
    name: str

points = np.random.default_rng(0).random((30, 2))
values = points.sum(axis=1)
TREE = spatial.KDTree(points)
SURFACES = [
    interpolate.LinearNDInterpolator(points, values),
    interpolate.NearestNDInterpolator(points, values),
    interpolate.RBFInterpolator(points, values),
    interpolate.RegularGridInterpolator([[0, 1], [0, 1]], np.eye(2)),
    interpolate.CubicSpline([0, 1, 2], [0, 1, 0]),
    interpolate.interp1d([0, 1], [0, 1]),
    stats.norm(0, 1).pdf,
]
MODELS = [
    model.fit(points, values)
    for model in (
        ensemble.RandomForestRegressor(3, random_state=0),
        ensemble.GradientBoostingRegressor(n_estimators=2, random_state=0),
        neighbors.KNeighborsRegressor(),
        pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge()),
        model_selection.GridSearchCV(linear_model.Ridge(), {"alpha": [1, 2]}, cv=2),
    )
]
TABLE = pd.DataFrame({"name": list("abc"), "when": pd.date_range("2020", periods=3)})
LENGTHS = {word: len(word) for word in {"north", "south", "east", "up", "down"}}
SITE = Site("a")
CACHE = {}

@functools.cache
def cached(x):
    return x

def fn(x):
    if x not in CACHE:
        CACHE[x] = cached(x)
    at = [[0.5, 0.5]]
    found = [TREE.query(at)[0], *(f(at) for f in SURFACES), *(m.predict(at) for m in MODELS)]
    return sum(map(np.sum, found)), TABLE.name[CACHE[x]], LENGTHS["up"], SITE.name, surveylib.K

with daskrig.Cluster("debug", progress=False) as cluster:
    for _ in range(2):
        try:
            outcomes = list(cluster.stream(fn, range(3), checkpoint="run.ckpt"))
        except daskrig.ConfigError as error:
            sys.exit(print(error))
        print(sum(outcome.attempts for outcome in outcomes))
        assert all(outcome.value == fn(outcome.index) for outcome in outcomes)
"""


@pytest.mark.slow
def test_an_unchanged_script_resumes_until_a_library_is_upgraded(tmp_path):
    def output(version, seed):
        record = f"Name: surveylib\nVersion: {version}\n"
        (tmp_path / "site-packages/surveylib-1.dist-info/METADATA").write_text(record)
        return run(tmp_path, LIBRARIES, env=os.environ | {"PYTHONHASHSEED": str(seed)})[0]

    (tmp_path / "site-packages/surveylib-1.dist-info").mkdir(parents=True)
    (tmp_path / "site-packages/surveylib.py").write_text("K = 1")
    assert output("1.0", seed=1).split() == ["3", "0"]
    assert output("1.0", seed=2).split() == ["0", "0"]
    assert "the version of surveylib changed from 1.0 to 1.1" in output("1.1", seed=1)


TORCH = """
import sys, torch, daskrig
torch.manual_seed(int(sys.argv[1]))
MODEL = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).eval()
SHIFT = torch.ones(1, 2, dtype=torch.bfloat16)
def fn(x): return MODEL(SHIFT.float() * x).sum().item()
with daskrig.Cluster(workers=1, progress=False) as cluster:
    outcomes = list(cluster.stream(fn, range(3), checkpoint="run.ckpt", if_changed="restart"))
assert all(outcome.value == fn(outcome.index) for outcome in outcomes)
print(sum(outcome.attempts for outcome in outcomes))
"""


@pytest.mark.slow
def test_a_pytorch_model_is_known_by_its_weights(tmp_path):
    if not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is too large to be among the test dependencies")
    assert [int(run(tmp_path, TORCH, seed)[0]) for seed in (0, 0, 1)] == [3, 0, 3]


@pytest.mark.slow
def test_tiles_are_run_again_when_a_file_that_their_function_reads_changes(cluster, tmp_path):
    def fn(block):
        with open("calls.txt", "a") as log:
            log.write("x")
        return block * int(read("gain" + os.extsep + "txt"))

    def total_and_calls(**options):
        rewrite("calls.txt", "")
        found = cluster.tiles(fn, "in.npy", size=4, checkpoint="run.ckpt", **options)
        return found.sum(), bool(read("calls.txt"))

    write_project(tmp_path, "# gain.txt\n1\n")
    with inside(tmp_path):
        np.save("in.npy", np.ones((8, 8)))
        assert total_and_calls() == (64, True)
        os.utime("in.npy", (1, 1))  # A small source is known by its content.
        assert total_and_calls() == (64, False)
        rewrite("gain.txt", "2")
        assert total_and_calls() == (128, True)
        rewrite("gain.txt", "3")
        assert total_and_calls(if_changed="keep") == total_and_calls() == (128, False)


def test_texts_that_may_be_secret_are_not_stored_as_missing_files(cluster, tmp_path):
    password = "correct/horse"

    def fn(url):
        return os.path.exists(url) and len(password)

    cluster.map(fn, ["https://example.org/a.tif?sig=staple.tif"], checkpoint=tmp_path)
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"horse" not in stored
    assert b"staple" not in stored
