"""Sites that enforce what a job has booked."""

import mmap
import os
import tempfile
import time

import pytest
import yaml
from sites import on
from waiting import until

from daskrig import Cluster, StartupError, TaskError
from daskrig._observe.report.report import RunReport
from daskrig._runs import Run


def mapping(folder):
    """Return a function that maps a file in, which counts for Slurm but not for the worker."""

    def work(mebibytes):
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(mebibytes * 2**20)
            with mmap.mmap(file.fileno(), 0) as block:
                sum(block[:: mmap.PAGESIZE])
                time.sleep(2.2)  # Slurm looks once a second.
        return mebibytes

    return work


@on("strict")
def test_a_job_that_slurm_kills_for_memory_is_followed_by_a_larger_one(desk):
    work = mapping(desk.folder)
    with Cluster(**desk.settings(memory="300MiB", max_memory="600MiB")) as cluster:
        assert cluster.map(work, [500]) == [500]
        with pytest.raises(TaskError, match="its job ended as out of memory") as raised:
            cluster.map(work, [900])
    assert raised.value.kind == "memory"


@on("lsf", "htcondor")
def test_a_memory_kill_that_comes_as_a_signal_is_not_pre_emption(desk):
    code = (
        "import daskrig, pathlib, time\n"
        "def work(_): pathlib.Path('started').touch(); time.sleep(600)\n"
        f"with daskrig.Cluster(**{desk.settings()}) as cluster: cluster.map(work, [1])"
    )
    driver = desk.start("-c", code)
    until((desk.folder / "started").exists, 120, driver.said)
    if desk.name == "lsf":
        (desk.folder / "lsf" / "over-memory").touch()
    else:
        [name] = desk.names()
        desk.shell(f"""condor_hold -reason 'Over its memory' -constraint 'DaskrigName=="{name}"'""")
    assert driver.wait(90) == 1
    assert "ran out of memory: its job ended as out of memory" in driver.said()


@pytest.mark.parametrize("variable", [False, True])
@on("strict")
def test_each_worker_has_a_gpu_of_its_own_beside_other_resources(desk, monkeypatch, variable):
    settings = {"gpus": 1, "workers": 2, "workers_per_job": 2}
    if variable:
        monkeypatch.setenv("SBATCH_GRES", "lscratch:10")
    else:
        settings["directives"] = ["--gres=lscratch:10"]
    with Cluster(**desk.settings(**settings)) as cluster:
        cluster.wait()
        devices = cluster.client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()
        booked = desk.shell(f"squeue -h -o %b -n {','.join(desk.names())}")
    assert len({int(device) for device in devices}) == 2
    assert "lscratch:10" in booked


@on("strict")
def test_a_job_that_can_never_start_is_an_error_that_names_the_setting(desk):
    with (
        Cluster(**desk.settings(queue="short", walltime="1h")) as cluster,
        pytest.raises(StartupError, match=r"(?s)PartitionTimeLimit.*`walltime`"),
    ):
        cluster.map(abs, [1])
    with Cluster(**desk.settings(queue="short,main", walltime="1h")) as cluster:
        assert cluster.map(abs, [-1]) == [1]


@pytest.mark.parametrize("mapped", [False, True])
@on("strict")
def test_the_reports_advice_on_memory_works_when_it_is_followed(desk, mapped):
    def hold(mebibytes):
        block = b"x" * (mebibytes * 2**20)
        time.sleep(2)
        return len(block) >> 20

    work, size = (mapping(desk.folder), 500) if mapped else (hold, 130)
    with Cluster(**desk.settings(memory="4GiB", workers=2)) as cluster:
        cluster.map(work, [size] * 4)
    advised = yaml.safe_load(RunReport(Run(cluster.run_dir)).advice.profile)["profiles"]["advised"]
    with Cluster(**advised) as cluster:
        assert cluster.spec.memory <= 2**30
        assert cluster.map(work, [size]) == [size]
