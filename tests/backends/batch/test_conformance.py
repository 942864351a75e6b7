"""What every dialect must do, on its scheduler. Jobs run a few lines of shell, not workers."""

import time

import pytest
from sites import on
from waiting import until

from daskrig import StartupError
from daskrig._backends.batch import provider as provider_module
from daskrig._backends.batch import scheduler
from daskrig._backends.supervisor.provider import Submission, TryLater
from daskrig._events import LIVE_JOB_STATES

MEMORY = 100 * 2**20


def settle(provider, ids, condition):
    """Poll until every job's status meets the condition, and return them in order."""
    ids, seen = list(ids), {}

    def done():
        seen.update((status.id, status) for status in provider.poll(ids))
        if all(id in seen and condition(seen[id]) for id in ids):
            return [seen[id] for id in ids]
        time.sleep(0.3)
        return None

    return until(done, 90, what=seen)


def running(status):
    return status.state == "running"


def ended(status):
    return status.state not in LIVE_JOB_STATES


@on()
def test_many_jobs_go_in_together_and_each_knows_its_name(desk):
    provider = desk.provider(
        'echo "I am $job in $PWD with $DASKRIG_JOB_SCRATCH $greeting, since $DASKRIG_JOB_STARTED"\n'
        "until [ -e stop ]; do sleep 0.2; done",
        prologue=["export greeting=hello"],
        scratch="/tmp/a b/$greeting",
        cores=2,
    )
    ids = provider.submit(Submission("a", 3, MEMORY))
    assert list(ids) == ["a-1", "a-2", "a-3"]
    assert len(desk.names()) == (1 if desk.site.arrays else 3)
    # HTCondor may call a job running a moment before it names the node.
    for status in settle(provider, ids.values(), lambda status: running(status) and status.node):
        assert status.seconds_left is None or 200 < status.seconds_left <= 300
    for job in ids:
        said = f"I am {job} in {desk.folder} with /tmp/a b/hello hello, since 1"
        until(lambda job=job, said=said: said in provider.log_tail(job))

    provider.cancel([ids["a-2"]])
    assert settle(provider, [ids["a-2"]], ended)[0].state in ("cancelled", "gone")
    desk.wrap(desk.site.commands[1], 'real "$@"')
    assert all(map(running, provider.poll([ids["a-1"], ids["a-3"]])))
    assert len(desk.calls(desk.site.commands[1])) == 1

    (desk.folder / "stop").touch()
    finished = "gone" if desk.name == "torque" else "completed"  # Its qstat has no exit codes.
    assert [s.state for s in settle(provider, [ids["a-1"], ids["a-3"]], ended)] == [finished] * 2
    provider.cancel(list(ids.values()))


@on()
def test_a_job_that_dies_gives_its_exit_code_and_last_words(desk):
    cases = {
        "a": (desk.provider("echo oops >&2; exit 3"), 3, "oops"),
        "b": (desk.provider(python="/no/such/python"), 127, "/no/such/python"),
        "c": (desk.provider(prologue=["ls /no/such/folder", "true"]), 2, "at: ls /no/such/folder"),
    }
    if desk.name == "torque":
        del cases["a"]
    ids = {name: case[0].submit(Submission(name, 1, MEMORY)) for name, case in cases.items()}
    for name, (provider, code, words) in cases.items():
        [status] = settle(provider, ids[name].values(), ended)
        assert (status.state, status.exit_code) == ("failed", code)
        assert words in provider.log_tail(f"{name}-1")


@on()
def test_a_rejected_job_raises_with_the_schedulers_words(desk):
    provider = desk.provider(**desk.site.rejected)
    with pytest.raises(StartupError, match=desk.site.why_rejected):
        provider.submit(Submission("a", 4, MEMORY))
    assert desk.queued() == 0


@on()
def test_a_queued_job_says_why_and_is_gone_after_close(desk, monkeypatch):
    monkeypatch.setattr(provider_module, "REASON_SECONDS", (0.3, 1))
    provider = desk.provider(**desk.site.stuck)
    ids = provider.submit(Submission("a", 2, 900 * 2**30 if desk.name == "htcondor" else MEMORY))
    statuses = settle(provider, ids.values(), lambda status: desk.site.why_stuck in status.reason)
    assert [status.state for status in statuses] == ["pending"] * 2
    assert desk.queued() == 2
    provider.close()
    assert desk.queued() == 0
    assert not list(desk.runs.glob("*/ledger.jsonl"))


@on("slurm", "sge", "htcondor", "lsf")
def test_a_held_job_is_called_held(desk):
    provider = desk.provider(**desk.site.held)
    ids = provider.submit(Submission("a", 1, MEMORY))
    assert settle(provider, ids.values(), lambda status: True)[0].state == "held"


@on()
def test_close_cancels_a_job_that_does_not_end_by_itself(desk, monkeypatch):
    monkeypatch.setattr(provider_module, "EXIT_SECONDS", 0.1)
    provider = desk.provider()
    settle(provider, provider.submit(Submission("a", 1, MEMORY)).values(), running)
    provider.close(connected=["a-1"])
    assert desk.queued() == 0


@on()
def test_a_submission_that_timed_out_is_neither_lost_nor_doubled(desk, monkeypatch):
    monkeypatch.setattr(scheduler, "COMMAND_SECONDS", 600)
    provider = desk.provider(**desk.site.stuck)
    desk.wrap(desk.site.commands[0], 'real "$@" >/dev/null; kill -KILL $$')
    ids = provider.submit(Submission("a", 3, 900 * 2**30 if desk.name == "htcondor" else MEMORY))
    assert list(ids) == ["a-1", "a-2", "a-3"]
    assert desk.queued() == 3
    provider.cancel([ids["a-3"]])
    until(lambda: desk.queued() == 2)


@on()
def test_a_scheduler_that_is_down_means_later_and_no_job_is_thought_gone(desk):
    provider = desk.provider(**desk.site.stuck)
    ids = provider.submit(Submission("a", 1, 900 * 2**30 if desk.name == "htcondor" else MEMORY))
    for command in desk.site.commands[1:]:
        desk.wrap(command, "echo 'the server is resting' >&2; exit 1")
    with pytest.raises(TryLater, match="the server is resting"):
        provider.poll(list(ids.values()))
    with pytest.raises(TryLater):
        provider.cancel(list(ids.values()))
    desk.wrap(desk.site.commands[1], 'real "$@"')
    assert [status.state for status in provider.poll(list(ids.values()))] == ["pending"]


@on("slurm", "sge", "torque", "lsf")  # Here HTCondor's jobs are another user's.
def test_a_variable_of_the_drivers_shell_reaches_the_job(desk, monkeypatch):
    monkeypatch.setenv("SURVEY", "a 'b' $c")
    monkeypatch.setenv("SURVEY_TOKEN", "hunter2")
    provider = desk.provider('echo "$SURVEY"')
    provider.submit(Submission("a", 1, MEMORY))
    assert until(lambda: provider.log_tail("a-1")) == "a 'b' $c"
    assert not any("hunter2" in path.read_text() for path in desk.runs.glob("*/private/*"))


@on("slurm")
def test_a_new_job_that_a_cached_queue_lacks_is_not_thought_gone(desk, monkeypatch):
    monkeypatch.setattr(provider_module, "MISSING_SECONDS", 0)
    provider = desk.provider(**desk.site.stuck)
    ids = list(provider.submit(Submission("a", 1, MEMORY)).values())
    for squeue, states in [("true", []), ('real "$@"', ["pending"]), ("true", ["gone"])]:
        desk.wrap("squeue", squeue)
        assert [status.state for status in provider.poll(ids)] == states


@pytest.mark.parametrize(("own_jobs", "error"), [("", StartupError), ("812", TryLater)])
@on("slurm")
def test_a_submit_limit_that_no_job_counts_towards_is_a_rejection(desk, own_jobs, error):
    desk.wrap("sbatch", "echo 'sbatch: error: AssocMaxSubmitJobLimit' >&2; exit 1")
    desk.wrap("squeue", f"echo JOBID; echo {own_jobs}")
    with pytest.raises(error, match="AssocMaxSubmitJobLimit"):
        desk.provider().submit(Submission("a", 2, MEMORY))


@on("sge", "htcondor")
def test_a_job_that_outruns_its_walltime_is_called_expired(desk):
    provider = desk.provider(walltime="3s")
    ids = provider.submit(Submission("a", 1, MEMORY))
    assert settle(provider, ids.values(), ended)[0].state == "expired"


@on("slurm", "sge", "htcondor", "torque")
def test_odd_text_in_paths_and_settings_reaches_the_job_as_it_is(desk):
    odd = "a b'c\"d $HOME $(touch x) %j `y` #z; é"
    desk.runs /= odd
    desk.runs.mkdir()
    provider = desk.provider(
        'printf "%s\\n" "$DASKRIG_JOB_SCRATCH"', scratch=odd.replace("$H", "H")
    )
    ids = provider.submit(Submission("a", 2, MEMORY))
    assert {s.state for s in settle(provider, ids.values(), ended)} <= {"completed", "gone"}
    assert provider.log_tail("a-2") == odd.replace("$H", "H")
