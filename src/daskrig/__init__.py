"""Run maps and tiled arrays on Dask, with one script for a laptop and a cluster."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from daskrig._checkpoint.reader import Checkpoint
    from daskrig._cluster import Cluster
    from daskrig._dispatch.outcome import Outcome
    from daskrig._errors import (
        ConfigError,
        DaskrigError,
        Requeue,
        SetupError,
        StartupError,
        TaskError,
    )
    from daskrig._setup.preloads import preloaded
    from daskrig._spec import Spec
    from daskrig._spec.steps import Aws, Env, Install, Preload, Secret, Upload
    from daskrig._tiles.choices import Output
    from daskrig._tiles.grid import Tile
    from daskrig._worker.deadline import time_left

if sys.platform == "win32":
    raise ImportError("daskrig runs on Linux and macOS. On Windows, run it inside WSL.")

__all__ = [  # noqa: RUF022
    "Cluster",
    "Spec",
    "Outcome",
    "Tile",
    "Checkpoint",
    "Output",
    "Env",
    "Upload",
    "Secret",
    "Aws",
    "Install",
    "Preload",
    "preloaded",
    "time_left",
    "Requeue",
    "DaskrigError",
    "ConfigError",
    "StartupError",
    "SetupError",
    "TaskError",
]

# Names load on first use, so that workers and `daskrig --help` import only what they need.
_HOMES = {
    "Checkpoint": "_checkpoint.reader",
    "Cluster": "_cluster",
    "ConfigError": "_errors",
    "DaskrigError": "_errors",
    "Outcome": "_dispatch.outcome",
    "Output": "_tiles.choices",
    "Requeue": "_errors",
    "SetupError": "_errors",
    "Spec": "_spec",
    "StartupError": "_errors",
    "TaskError": "_errors",
    "Tile": "_tiles.grid",
    **dict.fromkeys(["Aws", "Env", "Install", "Preload", "Secret", "Upload"], "_spec.steps"),
    "preloaded": "_setup.preloads",
    "time_left": "_worker.deadline",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'daskrig' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"daskrig.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
