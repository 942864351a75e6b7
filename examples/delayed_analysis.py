"""Find the periods of variable stars with `dask.delayed`, in two passes on one cluster."""

import logging
import subprocess
import sys

import dask
import numpy as np

import daskrig

PERIODS = [0.57, 1.31, 2.9, 5.37]


class Logbook(logging.Handler):
    """Keep each worker's messages apart."""

    def __init__(self):
        super().__init__()
        self.pages = {}

    def emit(self, record):
        self.pages.setdefault(getattr(record, "worker", "driver"), []).append(record.getMessage())


logbook = Logbook()
logging.getLogger("stars").addHandler(logbook)
logging.getLogger("stars").setLevel(logging.INFO)


@dask.delayed
def observe(star):
    rng = np.random.default_rng(star)
    days = rng.uniform(0, 60, 300)
    return days, np.sin(2 * np.pi * days / PERIODS[star]) + rng.normal(0, 0.3, days.size)


@dask.delayed
def search(star, curve, low, high):
    days, flux = curve
    frequencies = np.linspace(low, high, 1000)
    best = frequencies[abs(np.exp(2j * np.pi * np.outer(frequencies, days)) @ flux).argmax()]
    logging.getLogger("stars").info("star %d peaks at %.4f a day", star, best)
    return best


stars = range(len(PERIODS))
with daskrig.Cluster(workers=2) as cluster:  # Dask computes on it until the block ends
    curves = dask.persist(*map(observe, stars))  # these stay on the workers for both passes
    rough = dask.compute(*(search(s, curves[s], 0.1, 2) for s in stars))
    fine = dask.compute(*(search(s, curves[s], rough[s] - 0.01, rough[s] + 0.01) for s in stars))

print("Periods in days:", *(f"{1 / frequency:.3f}" for frequency in fine))
for worker, messages in logbook.pages.items():
    print(f"{worker} logged {len(messages)} messages, ending with: {messages[-1]}", flush=True)

report = ["report", cluster.run_dir, "-o", "timings.csv"]
subprocess.run([sys.executable, "-m", "daskrig", *report], check=True)
