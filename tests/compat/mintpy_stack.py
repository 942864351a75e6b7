"""A small synthetic stack of interferograms, and two of MintPy's steps on it."""

from pathlib import Path

import h5py
import numpy as np

DATES = [f"2020{month:02}15" for month in range(1, 9)]
LENGTH, WIDTH = 40, 61
WAVELENGTH = 0.056
# In gigabytes: with these, each step cuts the image into four patches.
INVERSION_MEMORY, DEM_ERROR_MEMORY = 0.00012, 0.00017


def write_stack(folder):
    rng = np.random.default_rng(0)
    pairs = [(i, j) for i in range(len(DATES)) for j in range(i + 1, min(i + 3, len(DATES)))]
    first, second = np.array(pairs).T
    baselines = rng.normal(0, 100, len(DATES))
    speed, height_error = rng.normal(0, [[[0.01]], [[10]]], (2, LENGTH, WIDTH))
    years = np.arange(len(DATES)) / 12
    metres = years[:, None, None] * speed + baselines[:, None, None] * height_error / 500e3
    phase = (metres[second] - metres[first]) * -4 * np.pi / WAVELENGTH
    datasets = {
        "ifgramStack": {
            "date": np.array(DATES, "S8")[np.array(pairs)],
            "bperp": (baselines[second] - baselines[first]).astype("f4"),
            "dropIfgram": np.ones(len(pairs), bool),
            "unwrapPhase": (phase + rng.normal(0, 0.1, phase.shape)).astype("f4"),
            "coherence": rng.uniform(0.5, 0.95, phase.shape).astype("f4"),
        },
        "geometry": {
            "height": np.full((LENGTH, WIDTH), 100, "f4"),
            "incidenceAngle": rng.uniform(34, 36, (LENGTH, WIDTH)).astype("f4"),
            "slantRangeDistance": np.full((LENGTH, WIDTH), 850e3, "f4"),
        },
    }
    attributes = {"LENGTH": LENGTH, "WIDTH": WIDTH, "WAVELENGTH": WAVELENGTH, "PROCESSOR": "isce"}
    attributes |= {"REF_X": 3, "REF_Y": 3, "ALOOKS": 4, "RLOOKS": 4, "CENTER_LINE_UTC": 0}
    Path(folder).mkdir(exist_ok=True)
    for kind, arrays in datasets.items():
        with h5py.File(Path(folder, f"{kind}.h5"), "w") as file:
            file.update(arrays)
            file.attrs.update({"FILE_TYPE": kind, **{k: str(v) for k, v in attributes.items()}})


def invert(*options):
    from mintpy.cli import ifgram_inversion

    ifgram_inversion.main(["ifgramStack.h5", "-w", "coh", f"--ram={INVERSION_MEMORY}", *options])


def correct_dem_error(*options):
    from mintpy.cli import dem_error

    dem_error.main(["timeseries.h5", "-g", "geometry.h5", f"--ram={DEM_ERROR_MEMORY}", *options])


def read_outputs(folder):
    """Return every array that the steps wrote, by file and name."""
    arrays = {}
    for path in Path(folder).glob("*.h5"):
        if path.stem not in ("ifgramStack", "geometry"):
            with h5py.File(path) as file:
                arrays |= {f"{path.name}:{name}": file[name][()] for name in file}
    return arrays
