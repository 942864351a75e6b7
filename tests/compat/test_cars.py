import os
import subprocess
import threading
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import yaml
from sites import on
from waiting import until

from daskrig import ConfigError, StartupError, TaskError
from daskrig.compat import cars as layer
from daskrig.compat.cars._config import read_conf

real = pytest.mark.real("cars")


def pipeline():
    layer.install()
    from compat import cars_pipeline

    return cars_pipeline


def results(cluster, tasks, timeout=None):
    return cluster.future_iterator(cluster.start_tasks(tasks), timeout)


def test_the_keys_and_variables_of_slurm_dask_become_settings():
    conf = {"mode": "slurm_dask", "account": "geo", "qos": "high", "walltime": "30:00:00"}
    variables = {"CARS_SLURM_QUEUE": "long", "CARS_PBS_QUEUE": "no", "PYTHONPATH": "/a b/$c"}
    _, spec = read_conf(conf | {"python": "/env/python", "nb_workers": 9}, variables)
    assert (spec.backend, spec.account, spec.qos, spec.queue) == ("slurm", "geo", "high", "long")
    assert (spec.workers, spec.memory, spec.walltime) == (9, 2 * 10**9, timedelta(hours=30))
    assert spec.python == ("/env/python",) and spec.prologue == ("export PYTHONPATH='/a b/$c'",)
    assert read_conf({"mode": "pbs_dask"}, variables)[1].queue == "no"


def test_workers_may_run_in_a_container():
    python = ["apptainer", "exec", "cars.sif", "python"]
    _, spec = read_conf({"mode": "daskrig", "backend": "slurm", "python": python}, {})
    assert list(spec.python) == python


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        ({"mode": "local_dask", "nb_worker": 2}, "Did you mean 'nb_workers'"),
        ({"mode": "pbs_dask", "account": "geo"}, "no key 'account'"),
        ({"mode": "slurm_dask"}, "needs an `account`"),
        ({"mode": "local_dask", "nb_workers": True}, "whole number"),
        ({"mode": "local_dask", "task_timeout": 0}, "seconds above 0"),
        ({"mode": "local_dask", "max_ram_per_worker": "2GB"}, "megabytes"),
        ({"mode": "local_dask", "walltime": 43200}, "in quotes"),
        ({"mode": "local_dask", "walltime": "3:59"}, "walltime"),
        ({"mode": "local_dask", "config_name": "a/b"}, "slash"),
        ({"mode": "daskrig", "profile": "nowhere"}, "no profile"),
        ({"mode": "daskrig", "workers": 1, "nb_workers": 2}, "disagree"),
    ],
)
def test_mistakes_in_the_configuration_are_refused(conf, message):
    with pytest.raises(ConfigError, match=message):
        read_conf(conf, {})


@pytest.mark.parametrize(
    ("more", "workers", "memory", "told"),
    [
        ({}, (2, 20), 7 * 2**30, (20, 7516)),
        ({"threads": 2}, (2, 20), 7 * 2**30, (20, 3758)),
        ({"nb_workers": 3, "max_ram_per_worker": 500}, 3, 5 * 10**8, (3, 500)),
        ({"memory": "3GB", "max_ram_per_worker": 500}, (2, 20), 3 * 10**9, (20, 500)),
        ({"profile": "local", "workers": 1}, 1, 2 * 10**9, (1, 2000)),
    ],
)
def test_the_mode_daskrig_follows_a_profile_also_once_saved(more, workers, memory, told):
    profile = "{backend: slurm, workers: 2-20, memory: 7GiB, walltime: 3h}"
    Path("daskrig.yaml").write_text(f"profiles: {{hpc: {profile}}}")
    filled, spec = read_conf({"mode": "daskrig", "profile": "hpc", **more}, {})
    assert (spec.workers, spec.memory) == (workers, memory)
    assert (filled["nb_workers"], filled["max_ram_per_worker"]) == told
    assert read_conf(yaml.safe_load(yaml.safe_dump(filled)), {}) == (filled, spec)


@real
@pytest.mark.slow
def test_real_cars_keeps_its_defaults_runs_locally_and_writes_its_files(runs, monkeypatch):
    from cars.orchestrator.orchestrator import Orchestrator

    def checked():
        confs = [{"mode": "local_dask"}, {"mode": "pbs_dask"}]
        confs.append({"mode": "slurm_dask", "account": "geo"})
        made = [Orchestrator(conf, "out", launch_worker=False) for conf in confs]
        return [one.get_conf() for one in made], {type(one.cluster).__name__ for one in made}

    theirs, _ = checked()
    layer.install()
    assert checked() == (theirs, {"DaskrigCluster"}) and not runs()

    monkeypatch.setenv("DASK_GATEWAY__AUTH__TOKEN", "hush")
    cars = pipeline()
    with cars.orchestrator(mode="local_dask", use_memory_logger=True, config_name="a") as conductor:
        cars.run(conductor)
        client = conductor.cluster.client
        names = [worker["name"] for worker in client.scheduler_info()["workers"].values()]
        until(lambda: not any(client.has_what().values()), what="results to be released")
    assert client.status == "closed"
    saved = Path("out/dask_config_a.yaml").read_text()
    assert yaml.safe_load(saved)["distributed"]["worker"]["memory"]["spill"] and "hush" not in saved
    assert Path("out/logs/workers_log/workers.log").read_text().count("squaring") == 6
    assert "square_and_negate" in Path("out/logs/workers_log/profiling.log").read_text()
    tables = [np.load(f"out/dask_log/memory_{name!r}.npy") for name in names]
    assert len(tables) == 2 and all((np.diff(table[:, 0]) >= 0).all() for table in tables)
    seconds, held, tasks, resident = np.concatenate(tables).max(axis=0)
    assert seconds > 0 and 2400 <= held < 10**6 and 1 <= tasks < 30 and resident > 10**7


@real
@on("slurm")
@pytest.mark.parametrize("mode", ["slurm_dask", "daskrig"])
def test_real_cars_runs_on_slurm(desk, mode, monkeypatch):
    account = "other"
    profile = {"backend": "slurm", "account": account, "queue": "short", "walltime": "2min"}
    Path("daskrig.yaml").write_text(yaml.safe_dump({"profiles": {"hpc": profile}}))
    conf = {"profile": "hpc"} if mode == "daskrig" else {"account": account, "walltime": "00:02:00"}
    variables = {"GDAL_HTTP_USERPWD": "ada:it's $ecret", "OPJ_NUM_THREADS": "3"}
    variables |= {"LD_LIBRARY_PATH": "/no such/$lib"} if mode == "slurm_dask" else {}
    for name, value in {**variables, "CARS_SLURM_QUEUE": "short"}.items():
        monkeypatch.setenv(name, value)
    # As at sites whose jobs inherit nothing.
    monkeypatch.setenv("DASKRIG_PROLOGUE", "unset GDAL_HTTP_USERPWD OPJ_NUM_THREADS")
    cars = pipeline()
    with cars.orchestrator(mode=mode, **conf) as conductor:
        cars.run(conductor)
        seen = conductor.cluster.client.submit(lambda: dict(os.environ)).result()
        script = next(conductor.cluster.cluster.run_dir.glob("jobs/*.sh")).read_text()
    expected = {**variables, "SLURM_JOB_PARTITION": "short", "SLURM_JOB_ACCOUNT": account}
    assert {name: seen.get(name) for name in expected} == expected and "ecret" not in script
    conductor.cluster.cluster.close()
    until(lambda: not desk.queued(), what="the queue to empty")


@real
@on("lsf")
def test_the_stages_of_a_pipeline_queue_once(desk, runs, monkeypatch):
    cars = pipeline()
    monkeypatch.setenv("GDAL_CACHEMAX", "64")
    clusters = []
    for megabytes in (1000, 1000, 1500):
        conf = {"backend": "lsf", "nb_workers": 1, "max_ram_per_worker": megabytes}
        with cars.orchestrator(mode="daskrig", **conf) as conductor:
            cluster = conductor.cluster
            assert list(results(cluster, [cluster.create_task(abs)(-1)])) == [1]
            clusters.append(cluster.cluster)
    assert clusters[0] is clusters[1] is not clusters[2]
    assert "closed" in repr(clusters[0]) and len(desk.calls("bsub")) == 2
    until(lambda: not desk.queued(), 90, what="the last job to end by itself")
    clusters[2].close()


@real
@pytest.mark.slow
def test_after_a_timeout_real_cars_finishes_on_a_new_cluster_with_its_scattered_data(runs):
    cars = pipeline()
    with cars.orchestrator(mode="local_dask", nb_workers=1, task_timeout=2) as conductor:
        reset = conductor.reset_cluster

        def reset_and_be_patient():
            reset()
            Path("second-try").touch()
            conductor.task_timeout = 600

        conductor.reset_cluster = reset_and_be_patient
        cars.run(conductor, hangs_once=True)
    assert len(runs()) == 2


@real
@on("slurm")
def test_time_in_the_queue_is_not_a_timeout_and_a_rejected_job_is_an_error(desk):
    cars = pipeline()
    with (
        pytest.raises(StartupError, match="Invalid account"),
        cars.orchestrator(mode="daskrig", backend="slurm", account="nope") as conductor,
    ):
        list(results(conductor.cluster, [conductor.cluster.create_task(abs)(-1)], 60))

    before = desk.names()
    with cars.orchestrator(mode="daskrig", backend="slurm", directives=["--hold"]) as conductor:
        cluster, waits = conductor.cluster, threading.Event()
        cluster.cluster._bus.subscribe(lambda e: type(e).__name__ == "Waiting" and waits.set())

        def release():
            until(waits.is_set, what="the iterator to outlast its timeout")
            until(desk.queued, what="the job")
            name = f"jobname={desk.names().difference(before).pop()}"
            subprocess.run(["scontrol", "release", name], check=True)

        (releasing := threading.Thread(target=release)).start()
        with pytest.raises(TimeoutError, match="task_timeout"):
            list(results(cluster, [cluster.create_task(lambda: threading.Event().wait())()], 0.1))
        assert cluster.client.nthreads(), "the clock started with the worker"
        releasing.join()


@real
@pytest.mark.slow
def test_results_have_their_true_size_are_freed_and_must_fit_max_ram_per_worker(monkeypatch):
    import xarray as xr
    from cars.data_structures.cars_dict import CarsDict

    def make(kind):
        big, small = np.ones(10**6), {f"key{n}": n for n in range(200)}
        return [
            xr.Dataset({"a": ("x", big), **small}),
            xr.Dataset(attrs={"grid": big, **small}),
            xr.DataArray(np.ones(10**6, bool), {"lon": ("x", big)}, "x"),
            CarsDict({"grid": big}),
        ][kind]

    def greedy():
        block = np.ones(10**8)
        threading.Event().wait()
        return block

    monkeypatch.setenv("DASKRIG_DASK", "{distributed.scheduler.allowed-failures: 1}")
    conf = {"mode": "local_dask", "nb_workers": 1, "max_ram_per_worker": 600}
    with pipeline().orchestrator(**conf) as conductor:
        cluster, client = conductor.cluster, conductor.cluster.client
        futures = cluster.start_tasks([cluster.create_task(make)(kind) for kind in range(4)])
        until(lambda: all(future.done() for future in futures))
        sizes = sorted(client.nbytes(summary=False).values())
        assert [size // 10**6 for size in sizes] == [8, 8, 8, 9]
        for taken, _ in enumerate(cluster.future_iterator(futures), 1):
            until(lambda: sum(map(len, client.has_what().values())) == 4 - taken)  # noqa: B023
        assert taken == 4
        with pytest.raises(ZeroDivisionError):
            list(results(cluster, [cluster.create_task(divmod)(1, 0)]))
        with pytest.raises(TaskError, match=r"greedy.*max_ram_per_worker") as caught:
            list(results(cluster, [cluster.create_task(greedy)()]))
    assert caught.value.kind == "memory"
    assert "ZeroDivisionError" in Path("out/logs/workers_log/workers.log").read_text()
