import copy
import dataclasses
import pickle
import re
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from daskrig import ConfigError, Spec
from daskrig._spec import explain, notices, parse_workers, sources
from daskrig._spec.machine import Machine
from daskrig._spec.settings import SETTINGS

GIB = 2**30
SHARED = int(16 * GIB * 0.9)


def test_a_local_cluster_takes_every_core_and_shares_out_the_memory():
    spec = Spec.load()
    assert (spec.backend, spec.workers, spec.memory) == ("local", 8, SHARED // 8)
    assert notices(spec) == []


def test_a_batch_worker_gets_two_gibibytes_for_each_core_and_one_hour():
    spec = Spec.load("pbs", threads=3)
    assert (spec.workers, spec.cores, spec.memory) == (1, 3, 6 * GIB)
    assert (spec.walltime, spec.python) == (timedelta(hours=1), (sys.executable,))


@pytest.mark.parametrize("backend", ["debug", "ssh", "allocation", "gateway", "attach"])
def test_other_back_ends_set_no_memory_unless_asked(backend):
    assert Spec.load(backend).memory is None


@pytest.mark.parametrize(
    ("settings", "workers", "memory"),
    [
        ({"workers": "all", "cores": 2}, 4, SHARED // 4),
        ({"workers": "80%"}, 6, SHARED // 6),
        ({"workers": "1%"}, 1, SHARED),
        ({"threads": 64}, 1, SHARED),
        ({"workers": 20}, 20, SHARED // 20),
        ({"workers": "0-all"}, (0, 8), SHARED // 8),
        ({"workers": 0}, 0, SHARED // 8),
        ({"workers": 2, "memory": "50%"}, 2, 4 * GIB),
        ({"workers": 2, "max_memory": "1GiB"}, 2, GIB),
    ],
)
def test_local_shares_follow_the_machine(settings, workers, memory):
    spec = Spec.load(**settings)
    assert (spec.workers, spec.memory, notices(spec)) == (workers, memory, [])


@pytest.mark.parametrize(("asked", "left"), [(40, 2), ("1-40", (1, 2)), ("5-40", (2, 2))])
def test_local_workers_are_cut_to_what_fits_with_a_notice(asked, left):
    spec = Spec.load(workers=asked, memory="7GiB")
    assert (spec.workers, spec.memory) == (left, 7 * GIB)
    assert "Using 2 workers, not 40" in notices(spec)[0]


def test_a_worker_larger_than_the_laptop_still_runs_there():
    spec = Spec.load(workers=1, memory="60GiB")
    assert spec.workers == 1
    assert "only 16 GiB" in notices(spec)[0]


def test_all_means_the_gpus_or_the_allocation_where_those_are_the_limit(monkeypatch):
    monkeypatch.setattr(sources, "this_machine", lambda: Machine(8, 16 * GIB, 2, (5, 5, 4)))
    assert Spec.load(gpus=1).workers == 2
    assert Spec.load("allocation", workers="all", cores=2).workers == 6


def test_workers_are_rounded_up_to_whole_jobs():
    spec = Spec.load("slurm", workers="0-5", workers_per_job=4)
    assert spec.workers == (0, 8)
    assert [parse_workers(spec, value) for value in (0, 4, "5", (1, 9))] == [0, 4, 8, (4, 12)]
    assert Spec.load(spec, backend="local").workers == (0, 5)
    with pytest.raises(ConfigError, match="workers: -1"):
        parse_workers(spec, -1)


def test_settings_that_contradict_each_other_are_refused(refusal):
    assert "max_memory: 1 GiB is less than memory" in refusal(memory="2G", max_memory="1G")
    assert "only locally" in refusal("slurm", memory="90%")
    assert "Write a number" in refusal("slurm", workers="all")
    assert "Keep one" in refusal(address="tcp://127.0.0.1:1", scheduler_file="s.json")


def test_batch_settings_on_a_laptop_are_shown_as_unused():
    spec = Spec.load("local", queue="big", walltime="2h", jobqueue="absent", threads=2)
    used = {row.name: row.used for row in explain(spec) if row.origin == "keyword"}
    assert used == {"queue": False, "walltime": False, "jobqueue": False, "threads": True}


@pytest.mark.parametrize(
    ("backend", "unused"), [("slurm", []), ("sge", ["qos"]), ("htcondor", ["queue", "qos"])]
)
def test_what_a_scheduler_lacks_is_shown_as_unused(backend, unused):
    rows = explain(Spec.load(backend, queue="big", qos="high", account="geo"))
    assert [row.name for row in rows if row.origin == "keyword" and not row.used] == unused


def test_every_mistake_is_named_at_once_with_the_nearest_setting():
    with pytest.raises(ConfigError) as caught:
        Spec(wokers=2, n_workers=2, partition="a", memory=8, retries=1, backend="slrum")
    for part in ("6 mistakes", "'workers'?", "'queue'?", "no unit", "each call", "'slurm'?"):
        assert part in str(caught.value)


def test_loading_from_a_spec_derives_values_again(monkeypatch):
    spec = Spec.load(workers=2, queue="big")
    monkeypatch.setenv("DASKRIG_QUEUE", "late")
    assert Spec.load(spec) == spec
    changed = Spec.load(spec, workers=4, threads=2)
    assert (changed.memory, changed.cores, changed.queue) == (SHARED // 4, 2, "big")
    assert Spec.load(spec, queue=None).queue is None


def test_a_spec_is_frozen_and_survives_pickling():
    options = {"a": {"b": 1}}
    spec = Spec(backend="slurm", memory="7G", options=options, setup=print)
    options["a"]["b"] = 2
    assert (spec.options, spec.setup) == ({"a": {"b": 1}}, (print,))
    for twin in (pickle.loads(pickle.dumps(spec)), copy.deepcopy(spec)):
        assert (twin, hash(twin), explain(twin)) == (spec, hash(spec), explain(spec))
    assert spec != Spec.load(spec, memory="8G")
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.workers = 3


def test_credentials_are_never_shown(refusal):
    spec = Spec.load(
        "gateway",
        address="https://me:hunter2@127.0.0.1/api?token=hunter2",
        options={"environment": {"ANY": "hunter2"}, "image": "geo:1"},
        dask={
            "gateway": {"auth": {"kwargs": {"x": "hunter2"}}},
            "distributed.nanny.environ": {"A": "hunter2"},
        },
        prologue="export AWS_SECRET_ACCESS_KEY='a hunter2'",
    )
    shown = f"{spec!r} {explain(spec)}"
    assert "hunter2" not in shown
    assert "geo:1" in shown
    assert "hunter2" not in refusal(options="TOKEN=hunter2", address="tcp://a:hunter2@b\nc")


def test_an_address_or_a_scheduler_file_means_attach(monkeypatch):
    address = "tls://127.0.0.1:8786"
    for spec in (Spec.load(address), Spec.load(address=address), Spec(address=address)):
        assert (spec.backend, spec.address) == ("attach", address)
    assert Spec.load("slurm", address=address).backend == "slurm"
    monkeypatch.setenv("DASKRIG_ADDRESS", address)
    spec = Spec.load(scheduler_file="s.json")
    assert (spec.backend, spec.address) == ("attach", None)
    assert spec.scheduler_file == Path.cwd() / "s.json"


@pytest.mark.slow
def test_a_live_dask_cluster_or_client_means_attach(refusal):
    from distributed import Client, LocalCluster

    options = {"n_workers": 0, "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        for spec in (Spec.load(cluster), Spec.load(client)):
            assert (spec.backend, spec.address) == ("attach", cluster.scheduler_address)
    assert "closed" in refusal(client)


def test_a_wrong_target_gets_advice(refusal):
    assert "Did you mean 'slurm'?" in refusal("slurn")
    assert "'tcp://node1:8786'" in refusal("node1:8786")
    assert "Cluster('gateway'" in refusal("https://127.0.0.1")
    assert "workers=4" in refusal(4)


def test_an_enclosing_run_is_the_cluster_unless_another_is_named(monkeypatch):
    monkeypatch.setenv("DASKRIG_RUN", "run-7")
    monkeypatch.setenv("DASKRIG_PROFILE", "slurm")
    monkeypatch.setenv("DASKRIG_BACKEND", "slurm")
    spec = Spec.load(workers=40)
    assert (spec.backend, spec.name) == ("attach", "run-7")
    assert Spec.load("debug").backend == Spec.load(backend="debug").backend == "debug"


def test_a_back_end_from_another_package_uses_the_batch_settings(write, monkeypatch, tmp_path):
    write("Name: flux-rig\nVersion: 1\n", "flux_rig-1.dist-info/METADATA")
    write("[daskrig.backends]\nflux = flux_rig:Flux\n", "flux_rig-1.dist-info/entry_points.txt")
    monkeypatch.syspath_prepend(tmp_path)
    spec = Spec.load("Flux", queue="a")
    assert (spec.backend, spec.memory) == ("flux", 2 * GIB)
    assert all(row.used for row in explain(spec) if row.name == "queue")


def test_the_manual_lists_every_setting_as_the_code_declares_it():
    page = (Path(__file__).parents[2] / "docs/profiles.md").read_text(encoding="utf-8")
    table = page.partition("\n## Settings\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \| (.*?) \| (.*?) \|$", table, re.MULTILINE)
    assert [(name, users) for name, _, _, users in rows] == [
        (name, ", not ".join([", ".join(each.backends) or "all", *each.exceptions]))
        for name, each in SETTINGS.items()
    ]
    for name, _, default, _ in rows:
        if literal := re.fullmatch("`([^`]*)`", default):
            assert SETTINGS[name].parse(literal[1]) == SETTINGS[name].default, name
