from datetime import timedelta

import pytest
import yaml
from made_up_runs import GIB, MIB, Story, bad_night, steady

from daskrig import Spec
from daskrig import _events as ev
from daskrig._spec import pool_specs


def changes(story, state="closed"):
    tips = story.report(state).advice.tips
    return {name: value for tip in tips for name, value in tip.settings.items()}


def test_a_run_that_asked_for_what_it_needed_gets_no_advice(tmp_path):
    report = steady(tmp_path).report()
    assert (report.advice.tips, report.advice.profile) == ([], "")
    assert report.summary.headline == "All 80 items finished in 20 min 1 s"
    assert report.usage.booked == 4 * 1201
    assert report.usage.working == report.usage.cpu == 4 * 1200


@pytest.mark.parametrize(
    ("waste", "advice"),
    [
        ({"memory": "16GiB"}, {"memory": "1.5GiB"}),
        ({"peak": 1500 * MIB}, {"memory": "2GiB"}),
        ({"walltime": "12h"}, {"walltime": "35min"}),
        ({"workers": 10, "busy": 4}, {"workers": 5}),
        ({"cores": 8}, {"cores": 1}),
        ({"cores": 8, "cpu": 3.9}, {"cores": 5}),
        ({"cores": 8, "cpu": 7.0}, {}),
        ({"threads": 8}, {"cores": 1, "threads": 2}),
    ],
)
def test_each_kind_of_waste_changes_only_its_own_setting(tmp_path, waste, advice):
    assert changes(steady(tmp_path, **waste)) == advice


@pytest.mark.parametrize("backend", ["slurm", "htcondor"])
def test_time_in_the_queue_and_stragglers_are_named(tmp_path, backend):
    story = steady(tmp_path, backend=backend, queued=900, longest=600)
    queue, straggler = story.report().advice.tips
    assert "For 15 min of 44 min 1 s" in queue.text
    assert "(Priority)" in queue.text
    assert "item 76 of simulate, took 10 min, and a typical one 1 min" in straggler.text


def test_workers_that_sat_unused_for_hours_get_an_idle_timeout(tmp_path):
    story = steady(tmp_path)
    story.at(4 * 3600, *(ev.WorkerEnded(name, "retired") for name in "1234"))
    assert changes(story)["idle_timeout"] == "5min"


@pytest.mark.parametrize("state", ["killed", "running"])
def test_an_unfinished_run_never_argues_for_less(tmp_path, state):
    assert changes(steady(tmp_path, memory="16GiB", cores=8), state) == {}


def test_a_moment_of_work_is_too_little_evidence(tmp_path):
    story = Story(tmp_path, memory="16GiB", cores=8, walltime="12h")
    story.worker(0, "1")
    story.at(1, ev.CallStarted(1, "map", "f", 100), ev.WorkerSampled("1", MIB, MIB, 0.1))
    story.items("1", range(100), 1, 0.001)
    assert story.report().advice.tips == []


def test_running_out_of_memory_or_time_argues_for_more_even_in_a_failed_run(tmp_path):
    story = Story(tmp_path, memory="2GiB", max_memory="2GiB", walltime="10min")
    story.worker(0, "1")
    story.at(1, ev.CallStarted(1, "map", "f", 100))
    story.failure(5, 0, "memory")
    story.failure(600, 1, "walltime")
    story.at(600, ev.WorkerEnded("1", "memory", peak=2 * GIB), ev.CallEnded(1, "failed"))
    advised = yaml.safe_load(story.report().advice.profile)["profiles"]["advised"]
    assert Spec(**advised).memory == 4 * GIB
    assert Spec(**advised).walltime == timedelta(minutes=40)


def test_the_advised_profile_loads_and_keeps_the_other_settings(tmp_path, monkeypatch):
    settings = {"account": "0123", "queue": "no: 'way'", "prologue": ["module load é"], "rate": 0.5}
    settings |= {"ports": "9000-9100", "python": ["apptainer", "exec", "a b.sif", "python"]}
    story = steady(tmp_path, memory="16GiB", dask={"a.password": "hunter2"}, **settings)
    profile = story.report().advice.profile
    (tmp_path / "daskrig.yaml").write_text(profile)
    monkeypatch.chdir(tmp_path)
    assert Spec.load("advised") == Spec.load(story.spec, memory="1.5GiB", dask=None)
    assert "# Add as before: dask" in profile


def test_a_job_replaced_just_before_its_walltime_counts_as_expired(tmp_path):
    story = Story(tmp_path, walltime="10min")
    story.at(0, ev.CallStarted(1, "map", "f", 18))
    story.worker(0, "1")
    story.items("1", range(9), 1, 60)
    story.worker(541, "2")
    story.at(543, ev.WorkerEnded("1", "walltime", running=()))
    story.items("2", range(9, 18), 544, 60)
    story.at(1085, ev.WorkerEnded("2", "retired"))
    report = story.report()
    [finding] = report.summary.findings
    assert finding.title == "1 job expired at the walltime of 10 min"
    assert "no work was lost" in finding.text
    assert (report.usage.workers, changes(story)["walltime"]) == (1, "25min")


def test_workers_that_died_are_not_taken_for_waste(tmp_path):
    assert "workers" not in changes(bad_night(tmp_path))


@pytest.mark.parametrize(
    ("keywords", "written"),
    [
        ({}, {"extends": "hpc", "memory": "1.5GiB"}),
        ({"queue": "long"}, {"extends": "hpc", "queue": "long", "memory": "1.5GiB"}),
        ({"account": None}, {"extends": "hpc", "account": None, "memory": "1.5GiB"}),
    ],
)
def test_the_advice_extends_the_runs_profile(tmp_path, monkeypatch, keywords, written):
    hpc = {"backend": "slurm", "workers": 4, "walltime": "30min", "memory": "16GiB"}
    profiles = {"hpc": hpc | {"queue": "main", "account": "geo"}}
    (tmp_path / "daskrig.yaml").write_text(yaml.safe_dump({"profiles": profiles}))
    monkeypatch.chdir(tmp_path)
    spec = Spec.load(Spec.load("hpc"), **keywords)
    monkeypatch.setattr("made_up_runs.Spec", lambda **_: spec)
    advised = yaml.safe_load(steady(tmp_path, memory="16GiB").report().advice.profile)["profiles"]
    assert advised["advised"] == written
    (tmp_path / "daskrig.yaml").write_text(yaml.safe_dump({"profiles": profiles | advised}))
    assert Spec.load("advised") == Spec.load(spec, memory="1.5GiB")


def test_workers_that_are_all_needed_for_a_while_become_a_range(tmp_path):
    story = Story(tmp_path, workers=8)
    story.at(0, ev.CallStarted(1, "map", "f", 8))
    for number in range(8):
        story.worker(0, str(number))
    for number in range(8):
        story.items(str(number), [number], 1, 1200 if number == 7 else 200)
    story.at(1201, *(ev.WorkerEnded(str(number), "retired") for number in range(8)))
    assert changes(story)["workers"] == "3-8"


def test_advice_for_the_advised_profile_extends_what_that_one_did(tmp_path, monkeypatch):
    hpc = {"backend": "slurm", "workers": 4, "account": "geo"}
    profiles = {"hpc": hpc, "advised": {"extends": "hpc", "walltime": "30min", "memory": "16GiB"}}
    (tmp_path / "daskrig.yaml").write_text(yaml.safe_dump({"profiles": profiles}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("made_up_runs.Spec", lambda **_: Spec.load("advised"))
    report = steady(tmp_path, memory="16GiB").report()
    advised = yaml.safe_load(report.advice.profile)["profiles"]["advised"]
    assert advised == {"extends": "hpc", "walltime": "30 min", "memory": "1.5GiB"}
    assert "Change only this: memory='1.5GiB'\n" in report.text()


def test_advice_for_the_ordinary_workers_leaves_the_pools_as_they_were(tmp_path):
    pools = {"gpu": {"gpus": 1, "account": None}, "big": {"memory": "64GiB"}}
    story = steady(tmp_path, memory="16GiB", workers=10, busy=4, account="geo", pools=pools)
    advised = Spec(**yaml.safe_load(story.report().advice.profile)["profiles"]["advised"])
    assert (advised.memory, advised.workers) == (1.5 * GIB, 5)
    assert pool_specs(advised) == pool_specs(story.spec)


def test_an_attached_run_counts_cpu_time_from_each_workers_first_sample(tmp_path):
    story = Story(tmp_path, "attach")
    story.at(0, ev.WorkerStarted("1", "", "node7", 100), ev.WorkerReady("1", "", "node7", 100, 1))
    for time, cpu in ((0.1, 500.0), (0.4, 500.3), (2.1, 502.0)):
        story.at(time, ev.WorkerSampled("1", MIB, MIB, cpu))
    assert story.report().usage.cpu == 2


def test_the_advice_repeats_nothing_of_a_pool_that_the_profile_gives(tmp_path, monkeypatch):
    hpc = {"backend": "slurm", "workers": 4, "walltime": "30min", "memory": "16GiB"}
    profiles = {"hpc": hpc | {"pools": {"gpu": {"queue": "gpu", "memory": "8GiB"}}}}
    (tmp_path / "daskrig.yaml").write_text(yaml.safe_dump({"profiles": profiles}))
    monkeypatch.chdir(tmp_path)
    spec = Spec.load("hpc", pools={"gpu": {"gpus": 1}})
    monkeypatch.setattr("made_up_runs.Spec", lambda **_: spec)
    advised = yaml.safe_load(steady(tmp_path, memory="16GiB").report().advice.profile)["profiles"]
    assert advised["advised"] == {
        "extends": "hpc",
        "memory": "1.5GiB",
        "pools": {"gpu": {"gpus": 1}},
    }


def test_a_pools_changes_are_not_written_as_a_keyword_that_would_drop_its_settings(tmp_path):
    report = steady(tmp_path, memory="16GiB", pools={"gpu": {"gpus": 1}}).report()
    assert "Change only this: memory='1.5GiB'; in the pool gpu, memory='16 GiB'\n" in report.text()


def test_workers_that_passed_different_limits_are_not_said_to_have_passed_one(tmp_path):
    story = Story(tmp_path, memory="300MiB", max_memory="700MiB")
    for name, limit in {"1": 300, "2": 600, "3": 700}.items():
        story.worker(0, name, limit * MIB)
        story.at(5, ev.WorkerEnded(name, "memory", peak=(limit + 5) * MIB))
    text = story.report().text()
    assert "3 workers passed limits of 300 MiB to 700 MiB." in text
    assert "705 MiB (at the peak, with limits of 300 MiB to 700 MiB)" in text
