"""The demo, unchanged, on each real scheduler."""

import json
import shutil
from pathlib import Path

import pytest
from sites import on
from waiting import until

DEMO = Path(__file__).parents[3] / "examples" / "galaxies.py"
STALL = """
import os, pathlib, time
from scipy import ndimage
def stall(*args):
    pathlib.Path("busy-" + os.environ["SLURM_JOB_ID"]).touch()
    time.sleep(600)
ndimage.gaussian_filter = stall
"""


def start_demo(desk, **settings):
    profile = desk.settings(workers=2, **settings)
    (desk.folder / "daskrig.yaml").write_text(json.dumps({"profiles": {"hpc": profile}}))
    demo = shutil.copy(DEMO, desk.folder)
    return desk.start(demo, DASKRIG_PROFILE="hpc", MPLCONFIGDIR=str(desk.folder / "fonts"))


def check_demo(desk, driver):
    assert driver.wait(280) == 0, driver.said()
    assert "The tiled result equals the whole-image result." in driver.said()
    assert (desk.folder / "galaxies.png").exists()
    assert desk.names()
    assert desk.queued() == 0


@pytest.mark.timeout(300)
@on("sge", "htcondor")
def test_the_demo_runs_through_a_profile(desk):
    check_demo(desk, start_demo(desk))


@pytest.mark.timeout(400)
@on("slurm")
def test_the_demo_survives_scancel_with_a_one_minute_walltime(desk):
    # Workers of the first jobs stall in the demo's filter, so that the blow falls on running work.
    (site := desk.folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(STALL)
    prologue = [f"if [[ $daskrig_job = j1-* ]]; then export PYTHONPATH={site}; fi"]
    driver = start_demo(desk, walltime="1min", prologue=prologue)
    cancelled = set()

    def cancel_busy_jobs():
        for path in set(desk.folder.glob("busy-*")) - cancelled:
            desk.shell(f"scancel {path.name.removeprefix('busy-')}")
            cancelled.add(path)
        return driver.poll() is not None

    until(cancel_busy_jobs, 300, driver.said)
    check_demo(desk, driver)
    assert cancelled
