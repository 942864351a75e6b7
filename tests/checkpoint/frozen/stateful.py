"""Resumes a checkpoint whose function has a module, a cache and files, and says what ran.

Run it in an empty folder, with the checkpoint's folder as its argument. `stateful-1/` was written
in format 1 and `stateful-2/` in format 2. None of the three may be edited or made again.
"""

import dataclasses
import json
import os
import sys
from pathlib import Path

import daskrig

FILES = {
    "a.csv": "1",
    "b.csv": "2",
    "store/part.txt": "3",
    "gain.txt": "4",
    "ops.py": "K = 1\nLOG = []\ndef add(x):\n    LOG.append(x)\n    return x + K\n",
}
for name, text in FILES.items():
    if not os.path.exists(name):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
        os.utime(name, (1_000_000_000, 1_000_000_000))
sys.path.insert(0, os.getcwd())
os.environ["UNITS"] = "mJy"

import ops  # noqa: E402

ops.K = 5
CONFIG = {"dt": 2, "calls": 0}
CACHE = {}


@dataclasses.dataclass
class Job:
    path: str

    def read(self):
        return int(Path(self.path).read_text())


def measure(item):
    CONFIG["calls"] += 1
    if "gain" not in CACHE:
        CACHE["gain"] = Job("gain.txt").read()
    job = item if isinstance(item, Job) else Job(item if "." in item else f"{item}/part.txt")
    return Job(f"{ops.add(job.read()) * CACHE['gain'] * CONFIG['dt']} {os.environ['UNITS']}")


items = ["a.csv", Job("b.csv"), "store"]
with daskrig.Cluster("debug", progress=False) as cluster:
    outcomes = list(cluster.stream(measure, items, checkpoint=sys.argv[1]))
outcomes.sort(key=lambda outcome: outcome.index)
values = [outcome.value.path for outcome in outcomes]
print(json.dumps({"values": values, "run": [o.index for o in outcomes if o.attempts]}))
