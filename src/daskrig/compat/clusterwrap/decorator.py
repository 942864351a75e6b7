"""The `cluster` decorator."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakSet

from daskrig._cluster import Cluster
from daskrig._errors import ConfigError
from daskrig._spec.messages import did_you_mean, quoted
from daskrig.compat.clusterwrap.clusters import clusters, install_steps

__all__ = ["cluster"]

T = TypeVar("T")

_prepared: WeakSet[Cluster] = WeakSet()


def cluster(func: Callable[..., T]) -> Callable[..., T]:
    """Give `func` a `cluster` for the length of each call, unless the caller passes one.

    ```python
    @cluster
    def total(numbers, cluster=None, cluster_kwargs={}):
        return cluster.client.submit(sum, numbers).result()

    total([1, 2], cluster_kwargs={"cluster_type": "local_cluster", "n_workers": 2})
    ```

    The caller's cluster may be a plain `daskrig.Cluster`.
    """

    @functools.wraps(func)
    def with_cluster(*args: Any, **kwargs: Any) -> T:
        if (given := kwargs.get("cluster")) is not None:
            if isinstance(given, Cluster) and given not in _prepared and (steps := install_steps()):
                given.setup(*steps)
                _prepared.add(given)
            return func(*args, **kwargs)
        keywords = dict(kwargs.get("cluster_kwargs") or {})
        with _class_named(keywords.pop("cluster_type", None))(**keywords) as opened:
            return func(*args, **{**kwargs, "cluster": opened})

    return with_cluster


def _class_named(name: object) -> Any:
    if isinstance(name, str) and name in clusters:
        return clusters[name]
    problem = (
        "There is no `cluster`, and `cluster_kwargs` has no `cluster_type`."
        if name is None
        else f"There is no cluster_type {quoted(name)}.{did_you_mean(str(name), clusters)}"
    )
    raise ConfigError(f"{problem} Set `cluster_type` to one of {', '.join(clusters)}.")
