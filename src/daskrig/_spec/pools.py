"""The setting `pools`: each pool is one more layer of settings, over the cluster's."""

from collections.abc import Mapping
from typing import Any

from daskrig._spec.derive import derive
from daskrig._spec.machine import Machine
from daskrig._spec.quantities import WorkerRange
from daskrig._spec.settings import Given, Layer, Resolved, kind_of


def merged(earlier: Given | None, later: Given) -> Given:
    """So a site's profile can give a pool its queue, and a script its setup."""
    if not (earlier and earlier.value and later.value):
        return later
    pools: dict[str, Layer] = dict(earlier.value)
    for name, layer in later.value.items():
        pools[name] = pools.get(name, {}) | layer
    return Given(pools, later.origin)


def with_pools(cluster: Resolved, machine: Machine, mistakes: list[str]) -> Resolved:
    """Resolve each pool too."""
    pools = {}
    values = {}
    notices = list(cluster.notices)
    for name, own in cluster.values["pools"].items():
        pools[name] = pool = derive(_layer_of(own, cluster), machine, mistakes)
        values[name] = {key: pool.values[key] for key in own}
        notices += [f"Pool {name}: {notice}" for notice in pool.notices]
    return cluster._replace(
        values=cluster.values | {"pools": values}, notices=tuple(notices), pools=pools
    )


def _layer_of(own: Layer, cluster: Resolved) -> Layer:
    """All that a pool is given: its own settings, over the cluster's."""
    layer = {key: given for key, given in cluster.given.items() if key != "pools"}
    memory = own["memory"].value if "memory" in own else None
    if isinstance(memory, int) and memory > (cluster.values["max_memory"] or memory):
        layer.pop("max_memory", None)  # a ceiling for the cluster's smaller workers
    if "workers" not in own or own["workers"].value is None:
        own = own | {"workers": _usual_workers(own, cluster.values)}
    return layer | own


def _usual_workers(own: Layer, cluster: Mapping[str, Any]) -> Given:
    """A pool's workers are often the costly ones, so they come only when there is work."""
    kind = kind_of(cluster["backend"])
    if kind == "allocation":  # It is booked already, and the back end finds what fits.
        return Given(None, "default")
    most = cluster["workers"][1] if isinstance(cluster["workers"], tuple) else cluster["workers"]
    if kind == "ssh" and "hosts" in own and own["hosts"].value:
        most = len(own["hosts"].value)
    return Given(WorkerRange(0, max(1, most)), "default")
