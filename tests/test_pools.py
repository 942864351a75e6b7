"""Several kinds of workers in one cluster."""

import json
import operator
import os
import signal
import sys
import time
from pathlib import Path

import dask
import distributed
import numpy as np
import pytest
import scripts
import yaml
from made_up_runs import command
from sites import desk, on  # noqa: F401
from waiting import until

import daskrig
from daskrig import Cluster, ConfigError, Env, Preload, SetupError, StartupError
from daskrig._observe.report.report import RunReport
from daskrig._runs import Run

# ruff: noqa: F811 (the fixture `desk`)

pytestmark = pytest.mark.slow
ANALYSIS = """
    import os, daskrig

    def prepare(number):
        return number * number

    def segment(square):
        assert "SLURM_JOB_ID" not in os.environ or os.environ["CUDA_VISIBLE_DEVICES"].isdigit()
        return daskrig.preloaded("model")[square % 3]

    model = daskrig.Preload("model", list, "abc")
    pools = {"gpu": dict(workers="0-2", gpus=1, setup=[model], idle_timeout="3s")}
    with daskrig.Cluster(workers=2, pools=pools) as cluster:
        on_gpu = cluster.executor(pool="gpu")
        masks = [on_gpu.submit(segment, cluster.submit(prepare, n)) for n in range(9)]
        print("".join(mask.result() for mask in masks))
"""


def kind(_=None):
    return os.environ.get("KIND")


def in_pool(cluster, pool):
    workers = cluster.client.scheduler_info(-1)["workers"].values()
    return [worker for worker in workers if pool in worker["resources"]]


def status_of(cluster):
    return json.loads(command("status", cluster.run_dir, "--json").stdout)


@pytest.fixture(scope="module")
def mixed():
    gpu = {"workers": "0-2", "setup": [Env(KIND="gpu")], "idle_timeout": "1s", "threads": 2}
    pools = {"gpu": gpu, "plain": {"workers": 1, "resources": {"DISK": 1}}}
    with Cluster(
        workers=1, setup=[Env(KIND="cpu", OWN="1")], pools=pools, progress=False
    ) as cluster:
        yield cluster


def test_each_kind_of_call_runs_in_the_pool_that_it_names(mixed):
    def is_gpu(block):
        return block + (kind() == "gpu")

    assert mixed.map(kind, range(9), pool="gpu") == ["gpu"] * 9
    assert [outcome.value for outcome in mixed.stream(kind, [1], pool="gpu")] == ["gpu"]
    assert mixed.executor(pool="gpu").submit(kind).result() == "gpu"
    assert mixed.reduce(kind, range(3), combine=operator.add, pool="gpu") == "gpu" * 3
    assert mixed.tiles(is_gpu, np.zeros((8, 8)), size=4, pool="gpu").all()
    assert set(mixed.map(kind, range(500))) == {"cpu"}
    assert mixed.submit(kind).result() == "cpu"


def test_a_pools_setup_replaces_the_clusters_and_later_steps_reach_all(mixed):
    def variables():
        return [os.environ.get(name) for name in ("KIND", "OWN", "LATER")]

    mixed.setup(Env(LATER="1"))
    seen = [mixed.executor(pool=pool).submit(variables).result() for pool in (None, "plain", "gpu")]
    assert seen == [["cpu", "1", "1"], ["cpu", "1", "1"], ["gpu", None, "1"]]


def test_a_graph_brings_a_pools_workers_only_for_the_tasks_that_name_it(mixed):
    until(lambda: not in_pool(mixed, "gpu"))
    gate = distributed.Event("gate")
    first = mixed.client.submit(gate.wait, pure=False)
    second = mixed.client.submit(lambda _: os.getenv("KIND"), first, resources={"gpu": 1})
    until(lambda: status_of(mixed)["dask_waiting"])
    assert status_of(mixed)["pools"]["gpu"]["wanted"] == 0
    gate.set()
    assert second.result(120) == "gpu"
    until(lambda: not in_pool(mixed, "gpu"))
    assert second.status == "finished"  # Its worker handed the result over.
    with dask.annotate(resources={"DISK": 1}):
        name = dask.delayed(lambda: distributed.get_worker().name)()
    assert name.compute().startswith("plain-")


def test_a_task_whose_resource_no_pool_has_runs_anyway_or_fails_with_the_fix(mixed, capfd):
    assert mixed.client.submit(abs, -1, resources={"tpu": 1}).result(120) == 1
    assert "no pool or resource 'tpu' here" in capfd.readouterr().err
    fixes = {
        "has 1 of 'DISK'. Ask for no more, or raise it in `resources`": {"DISK": 9},
        "has 2 of 'gpu'. Ask for no more, or raise that pool's `threads`": {"gpu": 3},
        "No one kind of worker has them all": {"gpu": 1, "DISK": 1},
    }
    for fix, resources in fixes.items():
        stuck = mixed.client.submit(abs, 1, resources=resources, pure=False)
        with pytest.raises(Exception, match=fix):
            mixed.client.submit(abs, stuck).result(120)


@on("slurm")
def test_a_misspelt_resource_fails_the_graph_and_costs_no_job(desk):
    with Cluster(**desk.settings(workers=0, pools={"gpu": {}})) as cluster:
        with pytest.raises(Exception, match="Did you mean 'gpu'"):
            cluster.client.submit(abs, 1, resources={"GPU": 1}).result(120)
        assert not desk.calls("sbatch")


@on("slurm")
def test_futures_for_a_broken_pool_fail_aloud_once_and_then_wait_for_a_later_try(desk, capfd):
    with Cluster(**desk.settings(workers=0, pools={"gpu": {}})) as cluster:
        desk.wrap("sbatch", "echo 'sbatch: error: invalid partition specified: x' >&2; exit 1")
        on_gpu = cluster.executor(pool="gpu")
        for _ in range(2):
            assert isinstance(on_gpu.submit(abs, -1).exception(120), StartupError)
        tries = len(desk.calls("sbatch"))
        future = on_gpu.submit(abs, -1)
        until(lambda: "the last try failed too" in status_of(cluster)["shortage"])
        assert len(desk.calls("sbatch")) == tries
        desk.wrap("sbatch", 'real "$@"')
        assert future.result(120) == 1
    assert capfd.readouterr().err.count("Futures are failing. Pool gpu: Slurm rejected") == 1


def test_a_crash_in_a_pool_is_blamed_there_and_its_worker_is_replaced(mixed):
    own = mixed.submit(os.getpid).result()
    results = mixed.map(lambda n: n or os.abort(), [0, 1], errors="return", pool="plain")
    assert (results[0].kind, results[1]) == ("crash", 1)
    assert mixed.submit(os.getpid).result() == own


def test_scale_and_wait_concern_one_pool(mixed):
    mixed.scale(2, pool="plain")
    mixed.wait(pool="plain", timeout=120)
    until(lambda: len(in_pool(mixed, "plain")) == 2)
    with pytest.raises(ConfigError, match=r"scale\(3, pool='plain'\)"):
        mixed.wait(3, pool="plain")
    with pytest.raises(ConfigError, match="at most 1 worker"):
        mixed.wait(2)
    mixed.scale(1, pool="plain")


def test_locally_the_ordinary_workers_stand_in_for_a_pool_that_is_not_defined(mixed, capfd):
    mixed.scale(0, pool="gpus")
    mixed.wait(40, pool="gpus")
    assert mixed.map(kind, [1], pool="gpus") == ["cpu"]
    said = capfd.readouterr().err
    assert said.count("no pool 'gpus' here, so the ordinary workers run its work. Did you") == 1
    with pytest.raises(ConfigError, match="`pool` is the name of a pool"):
        mixed.map(kind, [1], pool=True)


def test_a_checkpoint_follows_the_steps_of_the_pool_that_runs_the_call(mixed, tmp_path):
    assert mixed.map(kind, [1], checkpoint=tmp_path / "kept", pool="gpu") == ["gpu"]
    with pytest.raises(daskrig.DaskrigError, match="KIND"):
        mixed.map(kind, [1], checkpoint=tmp_path / "kept")


def test_a_generator_that_items_of_two_pools_share_is_an_error(mixed):
    generator = np.random.default_rng(1)
    mixed.submit(lambda rng: rng.random(), generator).result()
    with pytest.raises(Exception, match="SeedSequence"):
        mixed.executor(pool="plain").submit(lambda rng: rng.random(), generator).result()


def test_a_pool_whose_setup_fails_stops_only_its_own_work():
    pools = {"gpu": {"setup": [lambda: 1 / 0]}}
    with Cluster(workers=1, pools=pools, setup=[Env(KIND="cpu")], progress=False) as cluster:
        gate = distributed.Event("gate")
        bystander = cluster.client.submit(gate.wait)
        stuck = cluster.client.submit(abs, cluster.client.submit(abs, 1, resources={"gpu": 1}))
        with pytest.raises(Exception, match="Pool gpu: The setup step"):
            stuck.result(120)
        with pytest.raises(SetupError, match=r"(?s)Pool gpu: .*ZeroDivisionError"):
            cluster.map(abs, [1], pool="gpu")
        gate.set()
        assert bystander.result(120)
        cluster.setup()  # which drops the broken step, and no other
        assert cluster.map(kind, [1]) + cluster.map(kind, [1], pool="gpu") == ["cpu", None]


def test_under_debug_the_one_worker_has_every_pools_steps_or_says_why_not():
    pools = {"gpu": {"setup": [Preload("model", int, 7)]}, "odd": {"setup": [Env(KIND="odd")]}}
    with Cluster("debug", pools=pools, setup=[Env(KIND="cpu")]) as cluster:
        assert cluster.map(daskrig.preloaded, ["model"], pool="gpu") == [7]
        assert cluster.client.submit(os.getenv, "KIND", resources={"gpu": 1}).result(60) == "cpu"
        with pytest.raises(ConfigError, match="gives the variable KIND another value"):
            cluster.map(kind, [1], pool="odd")


def test_a_cluster_that_daskrig_did_not_start_refuses_pools():
    options = {"n_workers": 1, "processes": False, "dashboard_address": None}
    with (
        distributed.LocalCluster(**options) as theirs,
        Cluster(theirs, pools={"gpu": {}}) as cluster,
        pytest.raises(ConfigError, match="has no pool 'gpu'"),
    ):
        cluster.map(abs, [1], pool="gpu")


@pytest.mark.parametrize("defined", [True, False])
def test_a_script_under_daskrig_run_uses_the_commands_pools(tmp_path, defined):
    code = """
        import os, daskrig, distributed
        look = lambda _: (distributed.get_worker().name.split("j")[0], os.getenv("KIND"))
        with daskrig.Cluster(pools={"gpu": {"setup": [daskrig.Env(KIND="gpu")]}}) as cluster:
            cluster.scale(1, pool="gpu")
            cluster.wait(pool="gpu")
            print(*cluster.map(look, [1]), *cluster.map(look, [1], pool="gpu"))
    """
    (tmp_path / "inner.py").write_text(f"if True:{code}")
    settings = ["--set", "workers=1", *["--set", "pools={gpu: {workers: 0}}"] * defined]
    outer = "import sys; from daskrig._cli import main; main(sys.argv[1:])"
    out, _ = scripts.run(
        tmp_path, outer, "run", "local", *settings, "--", sys.executable, "inner.py"
    )
    assert out.strip() == ("('', None) ('gpu-', 'gpu')" if defined else "('', 'gpu') ('', 'gpu')")


@pytest.mark.service("ssh")
def test_a_pool_can_have_hosts_of_its_own():
    login = {"hosts": "127.0.0.1", "submit_args": ["-F", os.environ["TEST_SSH_CONFIG"]]}
    gpu = {"hosts": "127.0.0.1 127.0.0.1", "prologue": "export KIND=gpu"}
    with Cluster("ssh", **login, interface="lo", pools={"gpu": gpu}, progress=False) as cluster:
        cluster.wait(2, pool="gpu")
        assert cluster.map(kind, [1]) + cluster.map(kind, [1], pool="gpu") == [None, "gpu"]
        with pytest.raises(ConfigError, match=r"There is no pool 'gup'\. Did you mean 'gpu'"):
            cluster.executor(pool="gup")


@on("strict")
def test_in_an_allocation_a_pool_takes_the_gpus_that_it_has(desk):
    (desk.folder / "script.py").write_text(
        "import os, daskrig\n"
        "with daskrig.Cluster(workers=1, pools={'gpu': {'gpus': 1}}) as cluster:\n"
        "    cluster.wait(pool='gpu')\n"
        "    devices = cluster.client.run(os.getenv, 'CUDA_VISIBLE_DEVICES')\n"
        "    workers = cluster.client.scheduler_info(-1)['workers']\n"
        "    print(len({devices[at] for at in workers if workers[at]['resources']}))\n"
    )
    variables = f"DASKRIG_PROFILE=allocation DASKRIG_INTERFACE=lo DASKRIG_RUNS_DIR={desk.runs}"
    job = "salloc -Q -c 4 --mem 4G --gres gpu:2 -t 5"
    assert desk.shell(f"{variables} {job} {sys.executable} script.py").strip() == "2"


@on("strict")
def test_one_script_runs_on_a_laptop_and_feeds_gpus_on_a_cluster(desk, monkeypatch):
    profiles = {"profiles": {"hpc": desk.settings(pools={"gpu": {"memory": "2GiB"}})}}
    Path("daskrig.yaml").write_text(yaml.safe_dump(profiles))
    serial = "".join("abc"[n * n % 3] for n in range(9))
    assert scripts.run(desk.folder, ANALYSIS)[0].strip() == serial
    assert not desk.calls("sbatch")
    monkeypatch.setenv("DASKRIG_PROFILE", "hpc")
    assert scripts.run(desk.folder, ANALYSIS)[0].strip() == serial
    assert desk.queued() == 0
    assert not list(desk.runs.glob("*/ledger.jsonl"))


@on("strict")
def test_gpus_are_booked_only_while_they_have_work_and_each_pool_is_accounted_for(desk):
    def gpu_jobs():
        names = ",".join(desk.names())
        return desk.shell(f"squeue -h -r -o %b -n {names}").count("gpu")

    def threads(_):
        time.sleep(1.5)
        return os.environ["OMP_NUM_THREADS"]

    gpu = {
        "workers": "0-2",
        "gpus": 1,
        "cores": 2,
        "memory": "8GiB",
        "idle_timeout": "2s",
        "rate": 50,
    }
    with Cluster(**desk.settings(workers=1, rate=1, pools={"gpu": gpu})) as cluster:
        assert cluster.map(threads, [1]) == ["1"]
        assert not any("gpu" in call for call in desk.calls("sbatch"))
        assert cluster.map(threads, range(4), pool="gpu") == ["2"] * 4
        assert gpu_jobs()
        until(lambda: not gpu_jobs(), 120)
        until(lambda: "pool gpu: 4 done" in command("status", cluster.run_dir).stdout)
        assert "ordinary: 1 running" in command("status", cluster.run_dir).stdout
    report = RunReport(Run(cluster.run_dir))
    own, gpu = report.usage.pools.values()
    assert report.usage.cost == pytest.approx((own.booked + 50 * gpu.booked) / 3600)
    assert "Memory, pool gpu: Workers peaked" in report.text()
    assert list(report.advice.changes) == ["pools"]


@on("slurm", "sge")
def test_a_killed_driver_leaves_no_job_of_any_pool(desk):
    settings = desk.settings(**desk.site.stuck, pools={"a": {"workers": 2}, "b-j1": {"workers": 1}})
    driver = desk.start("-c", f"import daskrig; daskrig.Cluster(**{settings}).wait()")
    until(lambda: desk.queued() == 4, 120, driver.said)
    driver.send_signal(signal.SIGKILL)
    until(lambda: not desk.queued() and not list(desk.runs.glob("*/ledger.jsonl")), 120)


@on("slurm")
def test_a_pool_that_the_scheduler_refuses_is_named(desk):
    settings = desk.settings(workers=0, pools={"gpu": {"workers": 1, "account": "nope"}})
    with pytest.raises(StartupError, match=r"(?s)Pool gpu: Slurm rejected.*Invalid account"):
        Cluster(**settings)


def test_idle_workers_are_released_while_the_last_item_runs(tmp_path):
    def work(is_last):
        while is_last and not (tmp_path / "go").exists():
            time.sleep(0.05)
        return os.getpid()

    with Cluster(workers=3, idle_timeout="1s", progress=False) as cluster:
        outcomes = cluster.stream(work, [False, False, True])
        until(lambda: len(cluster.client.nthreads()) == 1)
        (left,) = cluster.client.run(os.getpid).values()
        (tmp_path / "go").touch()
        last = max(outcomes, key=lambda outcome: outcome.index)
        assert (last.value, last.attempts) == (left, 1)
        cluster.wait(timeout=120)
