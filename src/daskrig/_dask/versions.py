"""Keep Dask's reading and comparing of versions from slowing a cluster's start."""

from typing import Any

import distributed.versions

from daskrig._system.packages import installed_version

_error_message = distributed.versions.error_message


def read_versions_quickly() -> None:
    """Dask reads those of nine packages in each process."""
    vars(distributed.versions)["version"] = installed_version


def compare_distinct_versions_only() -> None:
    """For each worker that joins, Dask goes through every package of every other worker."""
    vars(distributed.versions)["error_message"] = _of_distinct_workers


def _of_distinct_workers(scheduler: Any, workers: dict[str, Any], *args: Any, **more: Any) -> Any:
    """The message is the same, since it shows only which versions occur."""
    seen = []
    distinct = {}
    for address, versions in workers.items():
        if (packages := versions and versions.get("packages")) not in seen:
            seen.append(packages)
            distinct[address] = versions
    return _error_message(scheduler, distinct, *args, **more)  # type: ignore[no-untyped-call]
