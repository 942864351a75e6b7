import os
import re
import sys
from pathlib import Path

import dask.config
import numpy as np
import psutil
import pytest
from sites import on
from waiting import until

import daskrig
from daskrig import ConfigError
from daskrig._backends.batch.script import job_of
from daskrig._spec.machine import Machine
from daskrig.compat import clusterwrap
from daskrig.compat.clusterwrap._local import local_settings

real = pytest.mark.real("bigstream")


def describe(cluster):
    """What each worker is like."""
    return list(cluster.client.scheduler_info()["workers"].values())


def job_scripts(cluster):
    found = until(lambda: list(cluster.cluster.run_dir.glob("jobs/*.sh")), what="a job script")
    cluster.cluster.wait()
    return found[0].read_text()


@clusterwrap.decorator.cluster
def total(numbers, cluster=None, cluster_kwargs=None):
    """Add up."""
    return cluster.client.submit(sum, numbers).result(), cluster


@pytest.mark.parametrize(
    ("keywords", "workers", "threads"),
    [
        ({}, 4, 4),
        ({"n_workers": 3}, 3, 6),
        ({"n_workers": 0}, 0, 1),
        ({"threads_per_worker": 2}, 8, 2),
        ({"processes": False}, 1, 16),
        ({"processes": False, "n_workers": 3}, 1, 3),
        ({"processes": False, "threads_per_worker": 5}, 1, 5),
    ],
)
def test_a_local_cluster_has_the_shape_that_dask_would_give_it(keywords, workers, threads):
    settings, _ = local_settings(keywords, Machine(16, 10**10))
    assert (settings["workers"], settings["threads"]) == (workers, threads)


@pytest.mark.parametrize("limit", ["2GB", "2G", "2 GB", 2e9, "2e9", 2 * 10**9, 0.25, "0.25"])
def test_a_memory_limit_means_what_it_means_to_dask(limit):
    assert (
        local_settings({"memory_limit": limit}, Machine(2, 8 * 10**9))[0]["memory"] == "2000000000B"
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: total([1]), "no `cluster_type`"),
        (lambda: total([1], cluster_kwargs={"cluster_type": "local_clusters"}), "Did you mean"),
        (lambda: clusterwrap.local_cluster(n_worker=2), "Did you mean 'n_workers'"),
        (lambda: clusterwrap.local_cluster(n_workers="2"), "whole number"),
        (lambda: clusterwrap.local_cluster(memory_limit="plenty"), "memory_limit"),
        (lambda: clusterwrap.local_cluster(memory_limit=float("inf")), "memory_limit"),
        (lambda: clusterwrap.remote_cluster(None), "a Dask cluster or an address"),
        (lambda: clusterwrap.janelia_lsf_cluster(ncpus="4"), "ncpus"),
        (lambda: clusterwrap.janelia_lsf_cluster(min_workers=5), "max_workers is 4"),
        (lambda: clusterwrap.lancaster_slurm_cluster(walltime="soon"), "walltime"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(call, message, runs):
    with pytest.raises(ConfigError, match=message):
        call()
    assert not runs()


@pytest.mark.slow
def test_a_local_cluster_keeps_to_itself(capsys):
    config = {"array.chunk-size": "3MiB", "distributed.worker.resources.concurrency": 1}
    keywords = {"n_workers": 2, "processes": False, "env": {"LAB": 7}, "ncpus": 4}
    with clusterwrap.local_cluster(config, "500MB", **keywords) as cluster:
        (worker,) = describe(cluster)
        assert (worker["nthreads"], worker["memory_limit"]) == (2, 10**9)
        seen = cluster.client.submit(
            lambda: (dask.config.get("array.chunk-size"), os.environ["LAB"]),
            resources={"concurrency": 1},
        )
        assert seen.result(60) == ("3MiB", "7")
        assert cluster.get_dashboard() is None
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sockets = [socket for process in family for socket in process.net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
    assert dask.config.get("array.chunk-size", None) != "3MiB"
    assert not list(Path.home().rglob("*.yaml")) and not os.listdir()
    assert "no effect here: ncpus" in capsys.readouterr().err


@pytest.mark.slow
def test_the_decorator_opens_and_closes_a_cluster_and_leaves_the_keywords_alone():
    keywords = {"cluster_type": "local_cluster", "n_workers": 1, "dashboard_address": None}
    value, used = total([1, 2], cluster_kwargs=keywords)
    assert value == 3 and used.client.status == "closed" and used.get_dashboard() is None
    assert keywords["cluster_type"] == "local_cluster"
    assert total.__doc__ == "Add up." and clusterwrap.cluster is clusterwrap.decorator.cluster


@pytest.mark.slow
def test_clusters_that_were_running_already_are_left_running():
    from distributed import LocalCluster

    options = {"n_workers": 1, "processes": False, "host": "127.0.0.1", "protocol": "tcp"}
    with LocalCluster(dashboard_address="127.0.0.1:0", **options) as theirs:
        for target in (theirs, theirs.scheduler_address.removeprefix("tcp://")):
            with clusterwrap.remote_cluster(target) as remote:
                assert total([1, 2], cluster=remote) == (3, remote) and remote.cluster is target
            assert remote.client.status == "closed"
    with daskrig.Cluster("debug") as plain:
        with clusterwrap.remote_cluster(plain) as remote:
            assert total([3], cluster=remote)[0] == 3
        assert total([4], cluster=plain) == (4, plain)


@on("lsf")
def test_janelia_jobs_follow_its_conventions_and_can_be_changed(desk, capsys):
    desk.wrap("bkill", 'real "$@"')
    keywords = {"local_directory": str(desk.folder / "scratch"), "project": "lab"}
    with clusterwrap.janelia_lsf_cluster(4, 2, max_workers=3, **keywords) as cluster:
        script = job_scripts(cluster)
        for line in ("-n 4", "-W 03:59", "-P lab", "-M 5722[01]MB"):
            assert re.search(f"^#BSUB {line}$", script, re.MULTILINE), line
        assert [worker["nthreads"] for worker in describe(cluster)] == [2, 2]
        assert cluster.cluster.spec.memory == 30 * 10**9
        seen = cluster.client.submit(
            lambda: (os.environ["OMP_NUM_THREADS"], dask.config.get("distributed.comm.timeouts"))
        )
        assert seen.result() == ("4", {"connect": "180s", "tcp": "360s"})
        assert "upper bound of the cost is 0.84 dollars per hour" in capsys.readouterr().out

        with pytest.raises(ConfigError):
            cluster.change_worker_attributes(1, 1, walltime="soon")
        assert len(describe(cluster)) == 2
        cluster.change_worker_attributes(1, 1, ncpus=1, processes=1)
        assert "#BSUB -P lab" in job_scripts(cluster) and cluster.ncpus == 1
        assert [worker["nthreads"] for worker in describe(cluster)] == [1]
        assert cluster.cluster.spec.memory == 15 * 10**9
        assert "0.07 dollars" in capsys.readouterr().out
        until(lambda: desk.queued() == 1, what="the first job to end")

    with clusterwrap.janelia_lsf_cluster(queue="down") as stuck:
        assert stuck.cluster.spec.scratch == "/scratch/$USER"
        until(lambda: desk.queued() == 1, what="the job to queue")
    assert "-d" in desk.calls("bkill")[-1].split()
    until(lambda: not desk.queued(), what="the queue to empty")


@on("slurm")
def test_lancaster_counts_its_workers_in_jobs(desk, monkeypatch):
    monkeypatch.setenv("global_scratch", str(desk.folder))
    monkeypatch.setenv("USER", "ada")
    with clusterwrap.lancaster_slurm_cluster(2, "2GB", 2, 0, 1, walltime="10:00") as cluster:
        assert total([1, 2], cluster=cluster)[0] == 3
        cluster.adapt_cluster(max_workers=2)
        cluster.adapt_cluster(min_workers=2)
        cluster.cluster.wait()
        assert desk.queued() == 2
        workers = describe(cluster)
        assert [worker["memory_limit"] for worker in workers] == [10**9] * 4
        assert workers[0]["local_directory"].startswith(f"{desk.folder}/ada/")
    until(lambda: not desk.queued(), what="the queue to empty")


@real
@pytest.mark.slow
def test_real_bigstream_runs_on_the_layer_and_on_a_plain_cluster():
    with pytest.raises(ImportError):
        import ClusterWrap
    clusterwrap.install()
    import ClusterWrap.clusters
    from bigstream import metrics, piecewise_transform, transform

    assert ClusterWrap.clusters.local_cluster is ClusterWrap.local_cluster
    image = np.random.default_rng(0).random((24, 24, 24), dtype="f4")
    shift, spacing = np.eye(4), np.ones(3)
    shift[:3, 3] = (1, -2, 0.5)
    args = (image, image, spacing, spacing, [shift])
    whole = transform.apply_transform(*args)
    regions = [(slice(0, 12),) * 3, (slice(12, 24),) * 3]
    expected = [np.corrcoef(image[r].ravel(), whole[r].ravel())[0, 1] for r in regions]

    resample = piecewise_transform.distributed_apply_transform
    # Without any cluster, bigstream's blocks already differ from the whole at one edge.
    serial = resample.__wrapped__(*args, (12, 12, 12))
    np.testing.assert_allclose(serial[:, :-1], whole[:, :-1], atol=1e-6)

    def check(**how):
        np.testing.assert_array_equal(resample(*args, (12, 12, 12), **how), serial)

    check(cluster_kwargs={"cluster_type": "local_cluster", "n_workers": 2})
    with daskrig.Cluster(workers=1) as plain:
        check(cluster=plain)
        found = metrics.roi_correlations(image, whole, regions, cluster=plain)
        np.testing.assert_allclose(found, expected)
        # This imports bigstream.metrics, and so ClusterWrap, on the worker.
        assert plain.submit(lambda: metrics.__name__).result() == "bigstream.metrics"
    assert sys.modules["ClusterWrap"] is clusterwrap


@pytest.mark.parametrize("keywords", [{}, {"threads": 1}, {"threads": 31}, {"processes": 4}])
def test_a_janelia_job_books_the_cpus_that_were_asked_for(monkeypatch, keywords):
    def refuse(spec):
        raise InterruptedError(job_of(spec, spec.memory).cores)

    monkeypatch.setattr("daskrig.compat.clusterwrap.clusters.Cluster", refuse)
    with pytest.raises(InterruptedError, match=r"^32$"):
        clusterwrap.janelia_lsf_cluster(ncpus=32, **keywords)
