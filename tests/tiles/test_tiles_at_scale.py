import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tile_files import field

import daskrig

pytestmark = pytest.mark.slow

MEMORY = 128 << 20
SIDE = 13_000

SCRIPT = f"""
import json, threading, time
import numpy as np, psutil
import daskrig

def watch(process=psutil.Process()):
    while True:
        sizes.append(process.memory_info().rss)
        time.sleep(0.02)

def ridges(block):
    return block > np.roll(block, 1, axis=0)

with daskrig.Cluster(workers=1, memory="{MEMORY}B", progress=False) as cluster:
    cluster.tiles(ridges, np.zeros((9, 9)), "warm.npy")
    sizes = []
    threading.Thread(target=watch, daemon=True).start()
    cluster.tiles(ridges, "huge.npy", "ridges.npy", halo=1)
print(json.dumps([sizes[0], max(sizes)]))
"""


def test_a_raster_ten_times_the_workers_memory_leaves_the_drivers_memory_flat(tmp_path):
    huge = np.lib.format.open_memmap(tmp_path / "huge.npy", "w+", "float64", (SIDE, SIDE))
    assert huge.nbytes > 10 * MEMORY
    rows = np.arange(5, SIDE, 997)
    huge[rows, rows] = 1
    huge.flush()
    try:
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT], cwd=tmp_path, stdout=subprocess.PIPE, check=True
        )
        before, peak = json.loads(done.stdout)
        assert peak - before < 32 << 20
        ridges = np.load(tmp_path / "ridges.npy", mmap_mode="r")
        assert ridges[rows, rows].all()
        assert np.count_nonzero(ridges) == len(rows)
    finally:
        for path in tmp_path.glob("*.npy"):
            path.unlink()


def test_labelling_a_volume_ten_times_the_workers_memory_leaves_memory_flat(tmp_path):
    shape = (600, 780, 780)
    huge = np.lib.format.open_memmap(tmp_path / "huge.npy", "w+", "float32", shape)
    assert huge.nbytes > 10 * MEMORY
    huge[:, 5::100, 7] = huge[300, 50::100, 20:] = 1  # rods through many tiles
    huge.flush()
    script = SCRIPT.replace("block > np.roll(block, 1, axis=0)", "label(block)[0].astype('u1')")
    script = script.replace("halo=1", "halo=(1, 1, 1), labels=True")
    try:
        done = subprocess.run(
            [sys.executable, "-c", "from scipy.ndimage import label" + script],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            check=True,
        )
        before, peak = json.loads(done.stdout)
        assert peak - before < 32 << 20
        labels = np.load(tmp_path / "ridges.npy", mmap_mode="r")
        assert (labels[:, 5::100, 7] == np.arange(1, 9)).all()
        assert (np.arange(9, 17) == labels[300, 50::100, 20:].T).all()
    finally:
        for path in tmp_path.glob("*.npy"):
            path.unlink()


def test_a_tile_that_passes_the_workers_memory_suggests_a_size_that_works():
    def greedy(block):
        held = np.ones(block.size * 500)
        while held.nbytes > MEMORY:
            held.sum()
        return block

    array = field(200, 200)
    with daskrig.Cluster(workers=1, memory=f"{MEMORY}B", progress=False) as cluster:
        with pytest.raises(daskrig.TaskError, match=r"Try size=\(100, 100\)") as caught:
            cluster.tiles(greedy, array, size=200)
        assert (caught.value.kind, caught.value.item.index) == ("memory", 0)
        assert np.array_equal(cluster.tiles(greedy, array, size=(100, 100)), array)


@pytest.mark.service("slurm")
def test_the_manuals_hillshade_runs_on_slurm(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "tiles.md").read_text()
    section = page[page.index("## A hillshade") : page.index("## Labelling")]
    script = "".join(re.findall(r"```python\n(.*?)```", section, re.S))
    local = "daskrig.Cluster(workers=2)"
    assert local in script
    slurm = 'daskrig.Cluster("slurm", workers=2, memory="1GiB", walltime="10min", interface="lo")'
    check = "assert cluster.submit(os.getenv, 'SLURM_JOB_ID').result()\ncluster.close()\n"
    (tmp_path / "shade.py").write_text("import os\n" + script.replace(local, slurm) + check)
    subprocess.run([sys.executable, "shade.py"], cwd=tmp_path, check=True, timeout=170)
    assert sorted(os.listdir(tmp_path)) == ["dem.tif", "shade.py", "shade.tif"]
