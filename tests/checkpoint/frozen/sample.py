"""Opens the checkpoint in the folder given, and prints what it holds.

`format-1/` was written by this script, and every release must find all of its items. Neither may
be edited or made again: a new format gets a new folder.
"""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import json
import sys
import uuid
from pathlib import Path

import numpy as np
import pandas as pd

import daskrig

SCALE = 2.5
WEIGHTS = {"b": (1, 2), "a": np.arange(3, dtype="i4")}


@dataclasses.dataclass(frozen=True)
class Station:
    name: str
    height: float = 0.0
    tags: frozenset = frozenset()


class Band(enum.Enum):
    RED = 1


class Model:
    def __init__(self, order):
        self.order = order


Pair = collections.namedtuple("Pair", "left right")


def scaled(number, by=SCALE):
    try:
        return sum(number * weight for weight in WEIGHTS["b"]) * by
    except TypeError:
        return None


def measure(number, item, *, prefix):
    labels = [f"{prefix}{n:>02}" for n in [number] if Band.RED in Band]
    return Station(labels[0], scaled(number)) if Pair(Model(1), np.pi) else None


def items():
    cycle = [1]
    cycle.append(cycle)
    times = pd.to_datetime(["2020-01-01", None])
    frame = pd.DataFrame({"n": [1, 2], "x": [0.5, np.nan], "text": ["a", None], "when": times})
    return [
        *(None, True, 1, 1.0, -(2**70), float("nan"), 1j, "é", "long" * 99, b"\0", bytearray(1)),
        *((1, "a"), [1, [2]], {"b": 1, "a": 2}, {"x", "y", "z"}, range(3), slice(1, None), cycle),
        *(Path("data/a.tif"), decimal.Decimal("1.5"), fractions.Fraction(1, 3), uuid.UUID(int=7)),
        *(datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)),
        *(datetime.timedelta(hours=1), collections.OrderedDict(b=1, a=2)),
        *(Station("s", 1.0, frozenset("pq")), Band.RED, Model(2), Pair(1, 2), scaled, np.sin, max),
        *(np.float32(1.5), np.int64(2), np.bool_(True), np.str_("s"), np.datetime64("2020-01-02")),
        *(np.arange(6.0).reshape(2, 3).T, np.array(["a", "bc"]), np.ones(2, [("a", "i2")])),
        *(np.ma.array([1.0, 2.0], mask=[0, 1]), np.dtype("f4"), np.mean),
        *(frame, frame.x, frame.iloc[0], frame.set_index(["n", "text"]), frame.n.astype("Int64")),
        *(frame.text.astype("category"), pd.Timestamp("2020-01-02", tz="UTC"), pd.Timedelta("1h")),
    ]


if __name__ == "__main__":
    numbered = [*enumerate(items()), (0, None)]
    with daskrig.Cluster(workers=1, progress=False) as cluster:
        fn = functools.partial(measure, prefix="s")
        outcomes = list(cluster.stream(fn, *zip(*numbered, strict=True), checkpoint=sys.argv[1]))
    assert all(o.value == fn(*numbered[o.index]) for o in outcomes)
    print(json.dumps({"items": len(outcomes), "run": [o.index for o in outcomes if o.attempts]}))
