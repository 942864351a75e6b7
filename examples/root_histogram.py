"""Histogram the mass of the events that a model selects, over chunks of ROOT files.

python root_histogram.py [debug | tcp://HOST:PORT]
"""

import operator
import os
import sys
from pathlib import Path

import numpy as np
import uproot

import daskrig

EVENTS, CHUNK, EDGES = 20_000, 2_500, np.linspace(60, 120, 31)

rng = np.random.default_rng(0)
files = [str(Path(f"run{number}.root").resolve()) for number in range(4)]
for path in files:
    signal = rng.random(EVENTS) < 0.2
    events = {
        "mass": np.where(signal, rng.normal(91, 2.5, EVENTS), rng.uniform(60, 120, EVENTS)),
        "pt": np.where(signal, rng.normal(45, 8, EVENTS), rng.exponential(15, EVENTS)),
    }
    with uproot.recreate(path) as file:
        file.mktree("events", {"mass": "f8", "pt": "f8"}).extend(events)
np.save("model.npy", [0.2, -6.0])
Path("proxy.pem").write_text("A stand-in for the file that voms-proxy-init writes.")


def load_model(path):
    slope, offset = np.load(path)
    return lambda pt: 1 / (1 + np.exp(-(slope * pt + offset)))


def fill(path, start):
    trees = daskrig.preloaded("trees")
    if path not in trees:
        # XRootD reads the proxy by itself for a root:// path. Without one, fail clearly.
        assert Path(os.environ["X509_USER_PROXY"]).read_text(), "The proxy is empty."
        print("opening", Path(path).name)
        trees[path] = uproot.open(path)["events"]
    events = trees[path].arrays(entry_start=start, entry_stop=start + CHUNK, library="np")
    selected = daskrig.preloaded("model")(events["pt"]) > 0.5
    return np.histogram(events["mass"][selected], EDGES)[0]


def file_of(path, start):
    return path


setup = [
    daskrig.Secret("proxy.pem", env="X509_USER_PROXY"),
    daskrig.Preload("model", load_model, Path("model.npy").resolve()),
    daskrig.Preload("trees", dict),  # each worker's open files
]
chunks = [(path, start) for path in files for start in range(0, EVENTS, CHUNK)]
paths, starts = zip(*chunks, strict=True)

with daskrig.Cluster(sys.argv[1] if len(sys.argv) > 1 else "debug", setup=setup) as cluster:
    counts = cluster.reduce(fill, paths, starts, combine=operator.add, affinity=file_of)

np.save("histogram.npy", counts)
print(f"Selected {counts.sum()} events, with a peak at {EDGES[counts.argmax()] + 1:.0f} GeV.")
