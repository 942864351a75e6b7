"""Users' code gets useful types. A test gives this file to mypy; it is never run."""

from concurrent.futures import Future
from typing import assert_type

import daskrig


def half(x: int) -> float:
    return x / 2


def use(cluster: daskrig.Cluster) -> None:
    assert_type(cluster.map(half, range(3), retries=1, timeout="1m"), list[float])
    assert_type(cluster.map(half, range(3), errors="return"), list[float | daskrig.TaskError])
    assert_type(next(cluster.stream(half, range(3))), daskrig.Outcome[float])
    assert_type(cluster.submit(half, 1), Future[float])
    cluster.submit(half, "one")  # type: ignore[arg-type]
    cluster.map(half, range(3), retry=1)  # type: ignore[call-overload]
