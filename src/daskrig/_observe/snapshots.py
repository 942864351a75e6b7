"""Reads how a run stood when its driver last said."""

import json

from daskrig._observe.schema import FORMAT, Snapshot, conform
from daskrig._runs import SNAPSHOT, Run

_LARGEST = 2**24


def read_snapshot(run: Run) -> Snapshot | None:
    try:
        with open(run.path / SNAPSHOT, "rb") as file:
            snapshot = conform(Snapshot, json.loads(file.read(_LARGEST)))
    except (OSError, ValueError, RecursionError):
        return None
    return snapshot if snapshot["format"] == FORMAT else None
