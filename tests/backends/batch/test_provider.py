"""Sites that refuse, limit and stall, played by wrappers in front of the real commands."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from sites import on
from waiting import until

from daskrig import Cluster, ConfigError, Spec, StartupError, _runs
from daskrig._backends.batch import provider as provider_module
from daskrig._backends.batch import scheduler
from daskrig._backends.batch.provider import BatchProvider
from daskrig._backends.supervisor.provider import Submission, TryLater
from daskrig._cli import main

MEMORY = 100 * 2**20
TIMED_OUT = "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1"


@pytest.mark.parametrize(
    ("backend", "command"),
    [("slurm", "sbatch"), ("pbs", "qsub"), ("lsf", "bsub"), ("htcondor", "condor_submit")],
)
def test_a_missing_submit_command_is_named(backend, command, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(StartupError, match=f"`{command}` command was not found"):
        BatchProvider(Spec.load(backend), tmp_path, print)


@on("lsf")
def test_the_highest_cost_per_hour_is_told_at_the_start(desk, capsys):
    Cluster(**desk.settings(workers=(0, 9), workers_per_job=2, cores=4, rate=0.05)).close()
    cost = "This cluster costs at most 2.00 per hour (40 cores at 0.05 per core-hour)."
    assert cost in capsys.readouterr().err


@on("lsf")
def test_a_run_folder_that_cannot_be_written_is_an_error_with_its_fix(desk):
    (desk.runs / "jobs").touch()
    with pytest.raises(StartupError, match="set `runs_dir`"):
        BatchProvider(Spec.load("lsf"), desk.runs, print)


@on("lsf")
def test_a_log_is_quoted_without_what_a_terminal_would_obey(desk):
    provider = desk.provider(r"printf '\e[31mred\e[0m\a\n'")
    provider.submit(Submission("a", 1, MEMORY))
    assert until(lambda: provider.log_tail("a-1")) == "red"


@on("lsf")
def test_close_waits_for_a_job_that_connected_but_not_for_one_that_is_starting(desk, monkeypatch):
    monkeypatch.setattr(provider_module, "EXIT_SECONDS", 600)
    monkeypatch.setattr(provider_module, "STARTING_EXIT_SECONDS", 0)
    desk.wrap("bkill", f'real "$@"; touch {desk.folder}/stop')
    provider = desk.provider("echo up; until [ $job = a-1 -a -e stop ]; do sleep 0.1; done")
    ids = list(provider.submit(Submission("a", 2, MEMORY)).values())
    until(lambda: provider.log_tail("a-1") and provider.log_tail("a-2"))
    provider.close(connected=["a-1"])
    assert [status.state for status in provider.poll(ids)] == ["completed", "cancelled"]


@on("slurm")
def test_where_arrays_are_refused_jobs_go_in_one_by_one(desk):
    desk.wrap(
        "sbatch", 'grep -q -e --array "${@: -1}" && { echo No arrays >&2; exit 1; }; real "$@"'
    )
    provider = desk.provider('echo "I am $job"')
    assert list(provider.submit(Submission("a", 3, MEMORY))) == ["a-1", "a-2", "a-3"]
    until(lambda: provider.log_tail("a-3") == "I am a-3")
    assert len(provider.submit(Submission("b", 2, MEMORY))) == 2
    assert len(desk.calls("sbatch")) == 1 + 3 + 2


@on("slurm")
def test_more_jobs_than_an_array_may_hold_take_few_commands(desk):
    provider, taken = desk.provider(queue="down"), {}
    desk.wrap("sbatch", 'grep -Eq "array=1-[0-9]{3}" "${@: -1}" && exit 1; real "$@"')
    for name in "abcd":
        if len(taken) < 150:
            taken |= provider.submit(Submission(name, 150 - len(taken), MEMORY))
    assert len(set(taken.values())) == desk.queued() == 150
    assert len(desk.calls("sbatch")) < 25


@on("slurm")
def test_a_submit_limit_means_later(desk):
    refuse = "{ echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1; }"
    room = f'grep -q -e --array "${{@: -1}}" && {refuse}; [ -e a-3.sh ] && {refuse}; real "$@"'
    desk.wrap("sbatch", room)
    provider = desk.provider(queue="down")
    assert list(provider.submit(Submission("a", 5, MEMORY))) == ["a-1", "a-2"]
    before = len(desk.calls("sbatch"))
    with pytest.raises(TryLater, match=r"submit limit reached: .*QOSMaxSubmitJobPerUserLimit"):
        provider.submit(Submission("b", 3, MEMORY))
    assert len(desk.calls("sbatch")) == before + 1
    desk.wrap("sbatch", 'real "$@"')
    assert len(provider.submit(Submission("b", 3, MEMORY))) == 3


@on("slurm")
def test_a_submit_command_that_hangs_is_given_up_on(desk, monkeypatch):
    provider = desk.provider(queue="down")
    desk.wrap("sbatch", "sleep 600")
    monkeypatch.setattr(scheduler, "COMMAND_SECONDS", 1)
    with pytest.raises(TryLater, match="sbatch timed out"):
        provider.submit(Submission("a", 1, MEMORY))
    monkeypatch.setattr(scheduler, "COMMAND_SECONDS", 60)


@on("slurm")
def test_a_submission_taken_during_an_outage_is_found_when_it_ends(desk):
    provider = desk.provider(queue="down")
    desk.wrap("sbatch", f'real "$@" >/dev/null; {TIMED_OUT}')
    desk.wrap("squeue", TIMED_OUT)
    for _ in range(2):
        with pytest.raises(TryLater):
            provider.submit(Submission("a", 2, MEMORY))
    desk.wrap("squeue", 'real "$@"')
    assert provider.poll([]) == []
    assert list(provider.submit(Submission("a", 2, MEMORY))) == ["a-1", "a-2"]
    assert len(desk.calls("sbatch")) == 1
    assert desk.queued() == 2


@on("slurm")
def test_a_submission_that_turns_up_after_its_repeat_is_cancelled(desk):
    provider = desk.provider(queue="down")
    desk.wrap("sbatch", f'echo "cd $PWD; sbatch $*" >{desk.folder}/late; {TIMED_OUT}')
    with pytest.raises(TryLater):
        provider.submit(Submission("a", 2, MEMORY))
    desk.wrap("sbatch", 'real "$@"')
    ids = list(provider.submit(Submission("a", 2, MEMORY)).values())
    desk.shell("sh late")
    assert desk.queued() == 4
    assert [status.state for status in provider.poll(ids)] == ["pending"] * 2
    assert desk.queued() == 2


@on("slurm", "torque")
def test_the_drivers_own_job_does_not_leak_into_new_ones(desk, monkeypatch):
    leaks = {"SLURM_JOB_ID": "1", "SLURM_MEM_PER_CPU": "77", "SLURM_ARRAY_TASK_ID": "77"}
    others = {"SBATCH_PARTITION": "down", "SQUEUE_PARTITION": "short", "TMPDIR": "/77"}
    for name, value in (leaks | others | {"KEPT": "yes"}).items():
        monkeypatch.setenv(name, value)
    provider = desk.provider('env | grep -E "^(KEPT|SLURM_CONF)=|[=/]77$" | sort', queue="main")
    ids = provider.submit(Submission("a", 1, MEMORY))
    assert provider.poll(list(ids.values()))
    until(lambda: "SLURM_CONF" in provider.log_tail("a-1"))
    names = [line.partition("=")[0] for line in provider.log_tail("a-1").split("\n")]
    assert [name for name in names if not re.search("ID$", name)] == ["KEPT", "SLURM_CONF"]
    assert "SLURM_ARRAY_TASK_ID" not in names


@on("slurm")
def test_an_odd_account_reaches_slurm_as_one_word(desk):
    provider = desk.provider(queue="a b\"c\\d'e #f --hold")
    with pytest.raises(StartupError, match=re.escape("specified: a b\"c\\d'e #f --hold\n")):
        provider.submit(Submission("a", 1, MEMORY))


DRIVER = """
import json, os, pathlib, sys, time
from daskrig import Spec, _runs
from daskrig._backends.batch.provider import BatchProvider
from daskrig._backends.supervisor.provider import Submission
spec = Spec.load(**json.loads(sys.argv[1]))
provider = BatchProvider(spec, _runs.create(spec.runs_dir).path, print)
provider.submit(Submission("a", 2, spec.memory))
if "spare-the-jobs" in sys.argv:
    provider._watchdog.dismiss()  # as when the login node itself goes down
if not os.fork():
    while os.path.exists(spec.runs_dir):
        time.sleep(0.5)
    os._exit(0)
print("submitted", flush=True)
time.sleep(600)
"""


def driver_with_queued_jobs(desk, *arguments):
    driver = desk.start("-c", DRIVER, json.dumps(desk.settings(**desk.site.stuck)), *arguments)
    until(lambda: driver.said() or driver.poll() is not None)
    assert until(driver.said).strip() == "submitted"
    return driver


@on()
def test_queued_jobs_are_cancelled_when_the_driver_is_killed(desk):
    driver = driver_with_queued_jobs(desk)
    assert desk.queued() == 2
    driver.send_signal(signal.SIGKILL)
    until(lambda: desk.queued() == 0)
    until(lambda: not list(desk.runs.glob("*/ledger.jsonl")))


@on("lsf")
def test_jobs_are_cancelled_when_the_driver_is_killed_before_it_learns_their_ids(desk):
    desk.wrap("bsub", 'real "$@"; kill -KILL $PPID')
    driver = desk.start("-c", DRIVER, json.dumps(desk.settings(**desk.site.stuck)))
    assert driver.wait(60) == -signal.SIGKILL
    until(lambda: desk.queued() == 0)
    assert desk.shell("bjobs -a -json -o stat").count("EXIT") == 2


def clean(desk, *arguments):
    return CliRunner().invoke(main, ["clean", "--set", f"runs_dir={desk.runs}", *arguments])


@on()
def test_clean_cancels_a_dead_drivers_jobs_and_not_a_live_ones(desk):
    dead = driver_with_queued_jobs(desk, "spare-the-jobs")
    driver_with_queued_jobs(desk)
    dead.kill()
    dead.wait()
    live_run, dead_run = _runs.all_runs(desk.runs)
    with (dead_run.path / "ledger.jsonl").open("a") as file:
        file.write('{"name": "daskrig-')
    assert desk.queued() == 4

    desk.wrap(desk.site.commands[1], "echo 'the server is resting' >&2; exit 1")
    result = clean(desk)
    assert result.exit_code == 1
    assert "the server is resting" in result.output
    desk.wrap(desk.site.commands[1], 'real "$@"')

    done = json.loads(clean(desk, "--json").output)
    assert {run: len(ids) for run, ids in done["cancelled"].items()} == {dead_run.name: 2}
    assert done["live"] == [live_run.name]
    until(lambda: desk.queued() == 2)
    assert clean(desk).output == "No jobs were left behind.\nLeft 1 live run alone.\n"


@on("slurm")
def test_clean_spares_another_job_that_has_since_got_the_same_id(desk):
    [id] = desk.provider(queue="down").submit(Submission("a", 1, MEMORY)).values()
    (run := _runs.create(desk.runs)).finish()
    lines = [{"settings": {"backend": "slurm"}, "host": "h"}, {"name": "daskrig-0-1", "ids": [id]}]
    (run.path / "ledger.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert clean(desk).exit_code == 0
    assert desk.queued() == 1


@on("slurm")
def test_jobs_that_close_could_not_cancel_are_reported_and_cancelled_later(desk):
    provider = desk.provider(queue="down")
    provider.submit(Submission("a", 2, MEMORY))
    desk.wrap("scancel", TIMED_OUT)
    provider.close()
    assert "`daskrig clean`" in desk.notices[0]
    desk.wrap("scancel", 'real "$@"')
    until(lambda: desk.queued() == 0)


def install(folder, source, monkeypatch, target="example_dialect:Example"):
    (folder / "example_dialect.py").write_text(source)
    (info := folder / "example_dialect-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: example-dialect\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[daskrig.backends]\nexample = {target}\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    sys.modules.pop("example_dialect", None)


@on("slurm")
def test_the_manuals_dialect_runs_a_cluster(desk, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "dialects.md").read_text()
    source = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert source.count("\n") < 100
    install(desk.folder, source, monkeypatch)
    with Cluster(**desk.settings(backend="example")) as cluster:
        assert cluster.map(abs, [-1, -2]) == [1, 2]
        assert desk.queued() == 1
    assert desk.queued() == 0


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import no_such_module", "can't be loaded: ModuleNotFoundError"),
        ("Example = 1", "is not a class"),
        ("class Example: directives = None", "Add these methods: submit_command, "),
    ],
)
def test_a_broken_dialect_says_what_is_wrong_with_it(source, words, tmp_path, monkeypatch):
    install(tmp_path, source, monkeypatch)
    with pytest.raises(ConfigError, match=words):
        BatchProvider(Spec.load("example"), tmp_path, print)
