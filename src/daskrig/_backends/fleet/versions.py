"""Compare a node's software with the driver's."""

from collections.abc import Mapping
from functools import cache

from daskrig._worker import link

_driver_versions = cache(link.versions)
_MUST_MATCH = ("daskrig", "distributed", "dask")


def compare(
    theirs: Mapping[str, str], host: str, ours: Mapping[str, str] | None = None
) -> tuple[str, str]:
    """Describe the fatal differences, and the others. Either may be empty."""
    ours = ours or _driver_versions()
    fatal: list[str] = []
    lesser: list[str] = []
    for name, version in ours.items():
        if (other := theirs.get(name, version)) != version:
            # Functions travel as bytecode, which changes with Python's minor version.
            minor = name == "Python" and other.split(".")[:2] != version.split(".")[:2]
            (fatal if minor or name in _MUST_MATCH else lesser).append(
                f"{name} {other} (the driver has {version})"
            )
    return (
        f"Workers on {host} can't work with this driver: they have {', '.join(fatal)}.\n"
        "  Set `python` to an interpreter with the driver's versions."
        if fatal
        else "",
        f"Workers on {host} have {', '.join(lesser)}." if lesser else "",
    )
