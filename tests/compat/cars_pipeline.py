"""A two-stage pipeline, written as CARS's applications are, for its real orchestrator."""

import logging
import os
import threading

import numpy as np
import rasterio
import xarray as xr
from cars.core.tiling import generate_tiling_grid
from cars.data_structures import cars_dataset
from cars.data_structures.cars_dict import CarsDict
from cars.orchestrator.orchestrator import Orchestrator, update_saving_infos

IMAGE = np.arange(20 * 30, dtype="f4").reshape(20, 30)
PROFILE = {"driver": "GTiff", "height": 20, "width": 30, "count": 1, "dtype": "float32"}


def cut(shared, window):
    rows = slice(window["row_min"], window["row_max"])
    return shared.data["image"][rows, window["col_min"] : window["col_max"]]


def square_and_negate(block, window, infos, hangs_once):
    logging.getLogger("CARS").warning("squaring %s", block[0, 0])
    if hangs_once and block[0, 0] == 0 and not os.path.exists("second-try"):
        threading.Event().wait()
    tiles = [xr.Dataset({"im": (("row", "col"), values)}) for values in (block**2, -block)]
    for tile, info in zip(tiles, infos, strict=True):
        cars_dataset.fill_dataset(tile, saving_info=info, window=window, profile=PROFILE)
    return tuple(tiles)


def orchestrator(**conf):
    return Orchestrator(conf, out_dir="out")


def run(conductor, hangs_once=False):
    """Save one output as a GeoTIFF, keep the other in memory, and check both."""
    squares, negatives = outputs = [cars_dataset.CarsDataset("arrays") for _ in range(2)]
    for output in outputs:
        output.tiling_grid = generate_tiling_grid(0, 0, 20, 30, 10, 10)
    conductor.add_to_save_lists("squares.tif", "im", squares)
    conductor.add_to_replace_lists(negatives)
    infos, cluster = conductor.get_saving_infos(outputs), conductor.cluster
    shared = cluster.scatter(CarsDict({"image": IMAGE}))
    for row, col in np.ndindex(squares.shape):
        window = squares.get_window_as_dict(row, col)
        block = cluster.create_task(cut)(shared, window)
        own = [update_saving_infos(info, row, col) for info in infos]
        task = cluster.create_task(square_and_negate, nout=2)
        squares[row, col], negatives[row, col] = task(block, window, own, hangs_once)
    conductor.breakpoint()
    with rasterio.open("squares.tif") as file:
        np.testing.assert_array_equal(file.read(1), IMAGE**2)
    kept = np.block([[tile["im"].values for tile in row] for row in negatives.tiles])
    np.testing.assert_array_equal(kept, -IMAGE)
