"""Carry `install()` to the workers, which import the modules that import ClusterWrap."""

import sys
from collections.abc import Callable


def install_steps() -> list[Callable[[], None]]:
    if getattr(sys.modules.get("ClusterWrap"), "__name__", "") != __package__:
        return []

    # Nested, so that it travels by value: attached workers may have ClusterWrap and no daskrig.
    def install_clusterwrap() -> None:
        from importlib import import_module, util

        if util.find_spec("daskrig"):
            import_module("daskrig.compat.clusterwrap").install()

    return [install_clusterwrap]
