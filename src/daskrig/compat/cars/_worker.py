"""What runs on CARS's workers: the wrapper of each task, true sizes, and the memory logger."""

import functools
import io
import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import psutil
from dask.sizeof import sizeof
from distributed import Worker, WorkerPlugin

from daskrig._dask import internals


def run_task(
    func: Callable[..., Any], log_dir: str, log_level: int, /, *args: Any, **kwargs: Any
) -> Any:
    logger = _logger(log_dir, log_level)
    try:
        return func(*args, **kwargs)
    except Exception as error:
        logger.exception(error)
        raise


@functools.cache
def _logger(log_dir: str, log_level: int) -> Any:
    # Once only: each call opens the two files again, and adds a copy of every later line.
    cars_logging = import_module("cars.core.cars_logging")
    cars_logging.setup_logging_workers(loglevel=log_level, log_dir=log_dir)
    return cars_logging.logger


class LoadCars(WorkerPlugin):
    """Imports CARS, and has Dask count the true size of its results.

    Dask leaves out xarray's attributes, a DataArray's coordinates, and all of a CarsDict.
    """

    name = "cars-load"

    def setup(self, worker: Worker) -> None:
        import_module("cars.orchestrator.cluster")
        import xarray

        # Dask and CARS register their own measures at first use, which must not follow ours.
        sizeof(xarray.Dataset())
        sizeof.register((xarray.Dataset, xarray.DataArray), _size_of_xarray)
        cars_dict = import_module("cars.data_structures.cars_dict").CarsDict
        sizeof.register(cars_dict, _size_of_cars_dict)


def _size_of_xarray(data: Any) -> int:
    variables = getattr(data, "data_vars", {None: data}).values()
    parts = [*variables, *data.coords.values()]
    attributes = {id(part.attrs): part.attrs for part in (data, *parts)}
    return sum(int(part.nbytes) for part in parts) + sum(map(_size_of_all, attributes.values()))


def _size_of_cars_dict(data: Any) -> int:
    return _size_of_all(data.data) + _size_of_all(data.attrs)


def _size_of_all(value: Any) -> int:
    # Dask measures only a sample of a dict, and so can miss its one large array.
    if isinstance(value, dict):
        return sys.getsizeof(value) + sum(map(_size_of_all, value.values()))
    return int(sizeof(value))


class MemoryLogger(WorkerPlugin):
    """Adds a row to the worker's `.npy` file whenever one of its tasks changes state.

    The columns are elapsed seconds, bytes held by tasks, tasks, and resident memory.
    """

    name = "cars-memory-logger"

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def setup(self, worker: Worker) -> None:
        self._worker = worker
        self._process = psutil.Process()
        self._started = time.monotonic()
        self._rows = 0
        os.makedirs(self._folder, exist_ok=True)
        name = f"memory_{worker.name!r}.npy".replace("/", "_")
        self._file = open(os.path.join(self._folder, name), "wb", buffering=0)  # noqa: SIM115
        self._append(0, 0, 0, 0)

    def transition(self, *args: Any, **kwargs: Any) -> None:
        if not self._file.closed:
            self._append(
                time.monotonic() - self._started,
                internals.held_bytes(self._worker),
                internals.known_tasks(self._worker),
                self._process.memory_info().rss,
            )

    def teardown(self, worker: Worker) -> None:
        self._file.close()

    def _append(self, *numbers: float) -> None:
        row = np.array(numbers, "<f8").tobytes()
        # NumPy pads the header, so that it keeps its length as the first axis grows.
        shape = (self._rows + 1, len(numbers))
        header = io.BytesIO()
        layout = {"descr": "<f8", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header, layout)
        # The row goes first, so that the file can be read whenever the worker is killed.
        os.pwrite(self._file.fileno(), row, header.tell() + self._rows * len(row))
        os.pwrite(self._file.fileno(), header.getvalue(), 0)
        self._rows += 1
