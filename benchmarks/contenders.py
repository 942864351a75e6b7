"""What is measured. Each contender is a generator that gets ready, then yields the work to time.

It runs in a process of its own, in a folder that holds the row's data.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import importlib
import operator
import subprocess
import sys
import time
from pathlib import Path

WORKERS = 2
SIDE, SIGMA, HALO = 8000, 2, 8


def nothing(x):
    return x


def spin(seconds):
    """Use this much CPU time, however busy the machine is."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return seconds


@dataclasses.dataclass
class Point:
    x: float
    y: float
    name: str


def small_arrays(count):
    import numpy as np

    return [np.arange(8.0) + number for number in range(count)]


def pick(array, index):
    return float(array[index::4096].sum())


def ten_megabytes(x):
    import numpy as np

    return np.full(1_250_000, x, float)


def blur(block):
    from scipy import ndimage

    return ndimage.gaussian_filter(block, SIGMA)


def carrying_100_megabytes():
    import numpy as np

    return functools.partial(pick, np.arange(12_500_000.0))


MAPS = {
    "empty": lambda: (nothing, range(20_000)),
    "million": lambda: (nothing, range(1_000_000)),
    "strings": lambda: (nothing, [f"data/run{n:05}.root" for n in range(30_000)]),
    "tuples": lambda: (nothing, [(n, n / 3, "low") for n in range(30_000)]),
    "dicts": lambda: (nothing, [{"seed": n, "rate": n / 3, "kind": "low"} for n in range(30_000)]),
    "dataclasses": lambda: (nothing, [Point(n, n / 3, "low") for n in range(30_000)]),
    "arrays": lambda: (nothing, small_arrays(30_000)),
    "1ms": lambda: (spin, [0.001] * 5000),
    "20ms": lambda: (spin, [0.02] * 400),
    "skewed": lambda: (spin, [0.0002] * 3000 + [0.25] * 16 + [0.0002] * 2000),
    "carried": lambda: (carrying_100_megabytes(), range(16)),
    "results": lambda: (ten_megabytes, range(60)),
}


@contextlib.contextmanager
def warm_daskrig(warm_up=nothing):
    import daskrig

    with daskrig.Cluster("local", workers=WORKERS) as cluster:
        cluster.client.run(warm_up, [0.0])
        cluster.map(nothing, range(10))
        yield cluster


@contextlib.contextmanager
def warm_dask(warm_up=nothing):
    from distributed import Client, LocalCluster

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=WORKERS, **options) as cluster, Client(cluster) as client:
        client.run(warm_up, [0.0])
        client.gather(client.map(nothing, range(10)))
        yield client


def map_daskrig(work, **options):
    fn, items = MAPS[work]()
    with warm_daskrig() as cluster:
        yield lambda: cluster.map(fn, items, **options)


def map_dask(work):
    fn, items = MAPS[work]()
    with warm_dask() as client:
        yield lambda: client.gather(client.map(fn, items, pure=False))


def map_dask_scattered(work):
    fn, items = MAPS[work]()
    with warm_dask() as client:

        def run():
            array = client.scatter(fn.args[0], broadcast=True, hash=False)
            return client.gather(client.map(fn.func, [array] * len(items), items, pure=False))

        yield run


def map_joblib(work):
    from joblib import Parallel, delayed

    fn, items = MAPS[work]()
    with Parallel(WORKERS) as parallel:
        parallel(delayed(spin)(0.05) for _ in range(10))
        yield lambda: parallel(delayed(fn)(item) for item in items)


def one_megabyte(x):
    import numpy as np

    return np.full(125_000, x, float)


def reduce_daskrig(**options):
    with warm_daskrig(load_numpy) as cluster:
        yield lambda: cluster.reduce(one_megabyte, range(1000), combine=operator.add, **options)


def reduce_dask():
    with warm_dask(load_numpy) as client:

        def run():
            level = [client.submit(one_megabyte, x) for x in range(1000)]
            while len(level) > 1:
                pairs = zip(level[::2], level[1::2], strict=False)
                odd = level[-1:] if len(level) % 2 else []
                level = [client.submit(operator.add, *pair) for pair in pairs] + odd
            return level[0].result()

        yield run


def load_numpy(_):
    importlib.import_module("numpy")


@contextlib.contextmanager
def warm_loky():
    from joblib.externals.loky import ProcessPoolExecutor

    with ProcessPoolExecutor(WORKERS) as executor:
        list(executor.map(spin, [0.05] * 10))
        yield executor


def round_trips(start):
    with start() as executor:
        yield lambda: [executor.submit(nothing, number).result() for number in range(200)]


def four_in_flight(start):
    def run():
        flying = {executor.submit(spin, 0.001) for _ in range(4)}
        results = []
        while flying:
            done, flying = concurrent.futures.wait(flying, return_when="FIRST_COMPLETED")
            results += [future.result() for future in done]
            while len(flying) < 4 and len(results) + len(flying) < 1000:
                flying.add(executor.submit(spin, 0.001))
        return results

    with start() as executor:
        yield run


def short_maps(library):
    items = [0.001] * 24
    if library == "daskrig":
        with warm_daskrig() as cluster:
            yield lambda: [cluster.map(spin, items) for _ in range(50)]
        return
    from joblib import Parallel, delayed

    with Parallel(WORKERS) as parallel:
        parallel(delayed(spin)(0.05) for _ in range(10))
        yield lambda: [parallel(delayed(spin)(item) for item in items) for _ in range(50)]


def make_images():
    import numpy as np
    import zarr

    image = np.random.default_rng(0).random((SIDE, SIDE), np.float32)
    np.save("image.npy", image)
    for chunk in (1000, 250):
        zarr.create_array(f"image{chunk}.zarr", data=image, chunks=(chunk, chunk))


def loading(source, *modules):
    """Return a function that loads what a contender needs for this source. It has run here."""

    def load(block):
        for module in (*modules, "zarr") if source.endswith(".zarr") else modules:
            importlib.import_module(module)
        blur(block)

    load([0.0])
    return load


def filter_daskrig(source):
    import numpy as np

    load = loading(source)
    image, out = (np.load("image.npy"), None) if source == "memory" else (source, f"out-{source}")
    with warm_daskrig(load) as cluster:
        cluster.tiles(np.negative, np.ones((64, 64)))  # This loads what `dask.array` is to Dask.
        yield lambda: cluster.tiles(blur, image, out, halo=HALO)


def filter_dask(source, threaded=False):
    import dask.array as da
    import numpy as np

    load = loading(source, "dask.array")
    held = np.load("image.npy") if source == "memory" else None

    def run():
        if source.endswith(".zarr"):
            array = da.from_zarr(source)
        elif held is None:
            array = da.map_blocks(read_block, chunks=((2000,) * (SIDE // 2000),) * 2, dtype="f4")
        else:
            array = da.from_array(held, chunks=2000, name=False)
        blurred = array.map_overlap(blur, depth=HALO, boundary="none", dtype="f4")
        if source.endswith(".zarr"):
            blurred.to_zarr(f"out-{source}")
        elif held is None:
            np.lib.format.open_memmap(f"out-{source}", "w+", "f4", (SIDE, SIDE))
            blurred.map_blocks(write_block, meta=np.empty((0, 0))).sum().compute()
        return f"out-{source}" if held is None else blurred.compute()

    with contextlib.nullcontext() if threaded else warm_dask(load):
        yield run


def filter_dask_plainly(source):
    """As it is usually written: the image passes through the driver, both ways."""
    import dask.array as da
    import numpy as np

    def run():
        array = da.from_array(np.load(source, mmap_mode="r"), chunks=2000, name=False)
        blurred = array.map_overlap(blur, depth=HALO, boundary="none", dtype="f4")
        np.save(f"out-{source}", blurred.compute())
        return f"out-{source}"

    with warm_dask(loading(source, "dask.array")):
        yield run


def window(location):
    return tuple(slice(*span) for span in location["array-location"])


def read_block(block_info=None):
    import numpy as np

    return np.array(np.load("image.npy", mmap_mode="r")[window(block_info[None])])


def write_block(block, block_info=None):
    import numpy as np

    np.load("out-image.npy", mmap_mode="r+")[window(block_info[0])] = block
    return np.zeros((1, 1))


def filter_serial(source):
    import numpy as np

    loading(source)
    if source == "memory":
        image = np.load("image.npy")
        yield lambda: blur(image)
    else:
        yield lambda: np.save(f"out-{source}", blur(np.load(source))) or f"out-{source}"


def find_cells(block):
    from scipy import ndimage

    return ndimage.label(block)[0]


def cells():
    """A volume of 100,000 blobs."""
    import numpy as np
    from scipy import ndimage

    return ndimage.uniform_filter(np.random.default_rng(0).random((256, 384, 384), "f4"), 7) > 0.52


def in_order(labels):
    """Numbered by their first pixels, so that contenders can be compared."""
    import numpy as np

    values, firsts = np.unique(labels, return_index=True)
    numbers = np.zeros(values[-1] + 1, "i4")
    numbers[values[1:]] = firsts[1:].argsort().argsort() + 1
    return numbers[labels]


class Labels:
    """A result whose numbering doesn't matter. It is put in order after the clock has stopped."""

    def __init__(self, labels):
        self.labels = labels

    def __repr__(self):
        return hashlib.sha1(in_order(self.labels)).hexdigest()


def label_daskrig():
    mask = cells()
    with warm_daskrig(find_cells_once) as cluster:
        yield lambda: Labels(cluster.tiles(find_cells, mask, halo=(1, 1, 1), labels=True))


def label_dask_image(threaded=False):
    import dask.array as da
    from dask_image.ndmeasure import label

    array = da.from_array(cells(), chunks=128, name=False)
    with contextlib.nullcontext() if threaded else warm_dask(find_cells_once):
        yield lambda: Labels(label(array)[0].compute())


def label_serial():
    mask = cells()
    yield lambda: Labels(find_cells(mask))


def find_cells_once(_):
    find_cells([0])


def blur_and_trim(block):
    return blur(block)[HALO:-HALO, HALO:-HALO]


def filter_cubed(source):
    import cubed

    loading(source)
    options = {"executor_name": "threads", "executor_options": {"max_workers": WORKERS}}
    spec = cubed.Spec(work_dir="out-cubed", allowed_mem="2GB", **options)

    def run():
        array = cubed.from_zarr(source, spec=spec)
        overlap = {"dtype": array.dtype, "chunks": array.chunks, "depth": HALO, "boundary": 0}
        cubed.to_zarr(
            cubed.map_overlap(blur_and_trim, array, trim=False, **overlap), f"out-{source}"
        )
        return f"out-{source}"

    yield run


LOCAL_CLUSTER = """
from distributed import Client, LocalCluster
if __name__ == "__main__":
    with LocalCluster(n_workers=2, host="127.0.0.1", %s) as cluster, Client(cluster) as client:
        print(client.submit(abs, -1).result())
"""
SCRIPTS = {
    "daskrig": "import daskrig\nwith daskrig.Cluster('local', workers=2) as cluster:\n"
    "    print(*cluster.map(abs, [-1]))",
    "dashboard": LOCAL_CLUSTER % "dashboard_address='127.0.0.1:0'",
    "plain": LOCAL_CLUSTER % "dashboard_address=None",
    "joblib": "from joblib import Parallel, delayed\nprint(*Parallel(2)([delayed(abs)(-1)]))",
}


def whole_script(name):
    with open("script.py", "w") as file:
        file.write(SCRIPTS[name])
    yield lambda: subprocess.check_output([sys.executable, "script.py"])


def command(line):
    program, *arguments = line.split()

    def run():
        subprocess.check_output([Path(sys.executable).with_name(program), *arguments])

    yield run


def sleep_after_saying_so(path):
    open(path, "w").close()
    time.sleep(600)


def close_while_busy(start):
    import os

    with contextlib.ExitStack() as stack:
        future = stack.enter_context(start()).submit(
            sleep_after_saying_so, os.path.abspath("out-busy")
        )
        while not os.path.exists("out-busy") and not future.done():
            time.sleep(0.01)
        yield stack.close


@contextlib.contextmanager
def on_slurm(library, workers, adapt=False):
    """Yield a `map`, and the Dask client."""
    if library == "daskrig":
        import daskrig

        with daskrig.Cluster("slurm", workers=workers, memory="1GiB", interface="lo") as cluster:
            yield cluster.map, cluster.client
        return
    from dask_jobqueue import SLURMCluster
    from distributed import Client

    scheduler = {"dashboard_address": "127.0.0.1:0"}
    options = {"interface": "lo", "log_directory": "out-logs", "scheduler_options": scheduler}
    with SLURMCluster(cores=1, memory="1GiB", **options) as cluster, Client(cluster) as client:
        cluster.adapt(minimum=workers, maximum=workers) if adapt else cluster.scale(workers)
        yield (lambda fn, items: client.gather(client.map(fn, items, pure=False))), client


def slurm_first_result(library):
    import dask_jobqueue  # noqa: F401

    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(on_slurm(library, 8))[0](abs, [-1])


def slurm_cancelled_halfway(library):
    import os
    import threading

    with on_slurm(library, WORKERS, adapt=True) as (map_on_cluster, client):
        client.wait_for_workers(WORKERS, timeout=300)
        job, _ = client.run(os.getenv, "SLURM_JOB_ID").values()

        def run():
            threading.Timer(10, subprocess.run, [["scancel", job]]).start()
            return map_on_cluster(time.sleep, [0.1] * 400)

        yield run


def maps(work, *peers):
    known = {"daskrig": map_daskrig, "Client.map": map_dask, "joblib": map_joblib}
    known["Client.map, scattered"] = map_dask_scattered
    return {name: functools.partial(known[name], work) for name in ("daskrig", *peers)}


def filters(source, *peers):
    known = {
        "daskrig": filter_daskrig,
        "map_overlap": filter_dask,
        "map_overlap, from_array": filter_dask_plainly,
        "serial": filter_serial,
        "Cubed": filter_cubed,
    }
    known["threaded Dask"] = functools.partial(filter_dask, threaded=True)
    return {
        name: functools.partial(known[name], source) for name in ("daskrig", "map_overlap", *peers)
    }


def each(contender, **arguments):
    return {
        name.replace("_", "-"): functools.partial(contender, value)
        for name, value in arguments.items()
    }


# Each row's first contender is the one that the others are compared with.
ROWS = {
    "empty": ("20,000 empty items", maps("empty", "Client.map", "joblib")),
    "million": ("1,000,000 empty items", maps("million", "joblib")),
    "submit": (
        "200 times submit().result()",
        each(round_trips, daskrig=warm_daskrig, loky=warm_loky, **{"Client.submit": warm_dask}),
    ),
    "flight": (
        "1,000 futures of 1 ms, four in flight",
        each(four_in_flight, daskrig=warm_daskrig, loky=warm_loky),
    ),
    "short": (
        "50 maps in turn, of 24 items of 1 ms",
        each(short_maps, daskrig="daskrig", joblib="joblib"),
    ),
    "strings": ("30,000 strings", maps("strings", "joblib")),
    "tuples": ("30,000 tuples", maps("tuples", "joblib")),
    "dicts": ("30,000 dicts", maps("dicts", "joblib")),
    "dataclasses": ("30,000 dataclasses", maps("dataclasses", "joblib")),
    "arrays": ("30,000 small arrays", maps("arrays", "joblib")),
    "1ms": (
        "5,000 items of 1 ms",
        maps("1ms", "Client.map", "joblib")
        | {
            "daskrig, checkpoint": functools.partial(
                map_daskrig, "1ms", checkpoint="out-checkpoint"
            ),
            "daskrig, timeout": functools.partial(map_daskrig, "1ms", timeout=60),
        },
    ),
    "20ms": ("400 items of 20 ms", maps("20ms", "joblib")),
    "skewed": ("5,000 of 0.2 ms, with 16 of 250 ms together", maps("skewed", "joblib")),
    "carried": (
        "16 items, function carrying 100 MB",
        maps("carried", "Client.map", "Client.map, scattered", "joblib"),
    ),
    "results": ("60 items that return 10 MB", maps("results", "Client.map", "joblib")),
    "reduce": (
        "the sum of 1,000 results of 1 MB",
        {
            "daskrig": reduce_daskrig,
            "daskrig, checkpoint": functools.partial(reduce_daskrig, checkpoint="out-checkpoint"),
            "Client.submit, in a tree": reduce_dask,
        },
    ),
    "npy": (
        "8000² filter, .npy to .npy",
        filters("image.npy", "map_overlap, from_array", "threaded Dask", "serial"),
    ),
    "memory": ("8000² filter, in memory", filters("memory", "threaded Dask", "serial")),
    "labels": (
        "labelling 256 × 384 × 384, in memory",
        {
            "daskrig": label_daskrig,
            "dask-image": label_dask_image,
            "dask-image, threaded": functools.partial(label_dask_image, threaded=True),
            "serial": label_serial,
        },
    ),
    "zarr1000": ("8000² filter, Zarr chunks of 1000", filters("image1000.zarr", "Cubed")),
    "zarr250": ("8000² filter, Zarr chunks of 250", filters("image250.zarr", "Cubed")),
    "start": (
        "import, start, first result, exit",
        each(
            whole_script,
            daskrig="daskrig",
            LocalCluster="dashboard",
            no_dashboard="plain",
            joblib="joblib",
        ),
    ),
    "command": (
        "a command",
        {
            line: functools.partial(command, line)
            for line in ("daskrig --help", "daskrig config", "dask --help")
        },
    ),
    "close": (
        "closing with an item running",
        each(close_while_busy, daskrig=warm_daskrig, LocalCluster=warm_dask),
    ),
    "slurm-start": (
        "Slurm: first result, 8 workers",
        each(slurm_first_result, daskrig="daskrig", dask_jobqueue="dask"),
    ),
    "slurm-cancel": (
        "Slurm: 400 items of 0.1 s, a job cancelled halfway",
        each(slurm_cancelled_halfway, daskrig="daskrig", dask_jobqueue="dask"),
    ),
}
