"""What the supervisor makes of each piece of news, in the orders in which news can come.

Each test plays the batch scheduler and the launchers by hand. Job `j1-2` has the id `#j1-2`.
"""

import pytest

from daskrig._backends.supervisor.commands import LOG, Cancel, Explain, Poll, Rules, Submit, Tell
from daskrig._backends.supervisor.provider import ENDING, PREEMPTED, JobStatus
from daskrig._backends.supervisor.scaling import ScalingPolicy
from daskrig._backends.supervisor.state_machine import Supervisor
from daskrig._events import (
    ClusterFailed,
    Demand,
    JobChanged,
    Notice,
    RecycleWanted,
    Running,
    Scaled,
    Waiting,
    WorkerDelivered,
    WorkerDraining,
    WorkerEnded,
    WorkerReady,
    WorkerSampled,
    WorkerStarted,
)
from daskrig._worker import protocol
from daskrig._worker.protocol import UNREACHABLE, JobDone

ITEM = (Running(batch=7, position=0, seconds=1.0),)


class Run:
    """Each method gives some news, and returns the commands that follow from it."""

    def __init__(self, workers=1, **rules):
        self.now = 1000.0
        self.scaling = ScalingPolicy(workers, workers, 1, None, 30, self.now)
        self.supervisor = Supervisor(Rules("Sim", 1000, **rules), self.scaling)

    def tell(self, method, *news, **more):
        getattr(self.supervisor, method)(*news, self.now, **more)
        return self.supervisor.commands()

    def plan(self, after=0):
        self.now += after
        return self.tell("plan")

    def scale(self, workers):
        self.scaling.low = self.scaling.high = workers
        return self.plan()

    def ask(self, after=0):
        (submit,) = only(Submit, self.plan(after))
        return submit.submission

    def take(self, submission):
        return self.tell("submitted", submission, {name: f"#{name}" for name in submission.jobs})

    def queue(self, after=0):
        submission = self.ask(after)
        self.take(submission)
        return submission.jobs

    def status(self, job, state, *more, **details):
        return self.tell("polled", [JobStatus(f"#{job}", state, *more, **details)])

    def connect(self, job, age=0.0):
        return self.tell("connected", job, f"node of {job}", age)

    def start_worker(self, job):
        self.tell("heard", WorkerStarted(f"{job}.1", job, "host", 1))
        return self.tell("heard", WorkerReady(f"{job}.1", "address", "host", 1, 1))

    def work(self, job):
        self.connect(job)
        return self.start_worker(job)

    def sample(self, job, **details):
        return self.tell("heard", WorkerSampled(f"{job}.1", 0, 0, 0.0, **details))


def working(workers=1, **rules):
    """A run in which `j1-1` has a ready worker, and any other jobs are queued."""
    run = Run(workers, **rules)
    run.work(run.queue()[0])
    return run


def only(kind, commands):
    return [command for command in commands if isinstance(command, kind)]


def states(commands):
    return [(event.job, event.state, event.reason) for event in only(JobChanged, commands)]


def explained(commands, kind=ClusterFailed):
    """The text of the one explanation, and the job whose log goes with it."""
    (command,) = only(Explain, commands)
    assert isinstance(command.event, kind)
    if kind is Notice:
        return command.event.text, command.job
    return f"{command.event.error}: {command.event.message}", command.job


# Submitting.


def test_a_job_is_announced_with_all_that_it_books_once_it_has_an_id():
    run = Run(3, workers_per_job=4, cores=2)
    commands = run.plan()
    assert only(Scaled, commands) == [Scaled(4)]
    assert only(JobChanged, commands) == []
    (submit,) = only(Submit, commands)
    assert run.take(submit.submission) == [JobChanged("j1-1", "#j1-1", "pending", "", 4, 8, 4000)]
    assert run.plan() == []
    assert run.plan(after=1) == [Poll(["#j1-1"])]


def test_nothing_more_is_submitted_while_an_answer_is_awaited():
    run = Run()
    submission = run.ask()
    assert only(Submit, run.scale(3)) == []
    run.take(submission)
    assert run.ask().jobs == ["j2-1", "j2-2"]


def test_max_pending_counts_only_the_jobs_that_wait():
    run = Run(9, max_pending=2)
    assert len(run.queue()) == 2
    assert only(Submit, run.plan()) == []
    run.status("j1-1", "running")
    assert len(run.queue()) == 1


def test_a_job_that_is_retired_before_it_has_an_id_is_cancelled_when_the_id_comes():
    run = Run()
    submission = run.ask()
    assert only(Cancel, run.scale(0)) == []
    assert states(run.take(submission))[-1] == ("j1-1", "cancelled", "no longer needed")
    assert only(Cancel, run.plan()) == [Cancel(["#j1-1"])]


def test_a_job_that_ends_before_it_has_an_id_is_cancelled_in_case_it_lingers():
    run = Run()
    submission = run.ask()
    assert states(run.connect("j1-1")) == [("j1-1", "running", "")]
    run.tell("heard", JobDone("j1-1"))
    run.take(submission)
    assert only(Cancel, run.plan()) == [Cancel(["#j1-1"])]


def test_a_cancellation_that_failed_is_tried_again_with_any_others():
    run = Run(0)
    run.supervisor.not_cancelled(["1"])
    run.supervisor.not_cancelled(["2"])
    assert only(Cancel, run.plan()) == [Cancel(["1", "2"])]
    assert run.plan() == []


def test_an_unanswered_submission_is_sent_again_as_it_was_after_a_pause():
    run = Run(2)
    submission = run.ask()
    run.tell("submitted", submission, {}, delay="down")
    assert run.plan(after=0.25) == [Scaled(2, "down")]
    assert run.ask(after=0.25) == submission
    assert only(Submit, run.scale(5) + run.plan(after=60)) == []


def test_an_unanswered_submission_is_dropped_once_it_is_too_large():
    run = Run(2)
    run.tell("submitted", run.ask(), {}, delay="down")
    assert run.scale(1) == [Scaled(1)]
    assert run.ask(after=1).jobs == ["j2-1"]


def test_an_unanswered_submission_is_kept_if_one_of_its_jobs_has_connected():
    run = Run(2)
    submission = run.ask()
    run.tell("submitted", submission, {}, delay="down")
    run.connect("j1-1")
    run.scale(1)
    assert run.ask(after=1) == submission


def test_a_larger_worker_does_not_wait_behind_a_submission_that_is_at_the_limit():
    run = Run(2)
    run.tell("submitted", run.ask(), {}, delay="limit reached")
    run.scaling.demands["driver"] = Demand("driver", 0, {2000: 1})
    run.plan()
    assert run.ask(after=1).memory == 2000


def test_a_rejected_job_stops_the_run_with_the_schedulers_words():
    run = Run()
    assert explained(run.tell("rejected", run.ask(), "No.")) == ("StartupError: No.", "")
    assert only(Submit, run.plan(after=600)) == []
    run.supervisor.failures.resume()
    assert run.ask().jobs == ["j2-1"]


def test_a_rejected_larger_job_fails_the_call_and_leaves_the_ordinary_jobs_alone():
    run = Run()
    run.queue()
    run.scaling.demands["driver"] = Demand("driver", 0, {2048: 1})
    (failure,) = run.tell("rejected", run.ask(), "Too much.")
    assert failure.error == "StartupError"
    assert "2 KiB. Lower `max_memory`" in failure.message
    assert failure.message.endswith("Too much.")
    assert list(run.supervisor.jobs) == ["j1-1"]


def test_a_rejection_after_such_jobs_were_taken_is_shown_until_none_is_lacking():
    run = working()
    run.scaling.low = run.scaling.high = 2
    run.tell("rejected", run.ask(), "No.")
    assert only(Scaled, run.plan()) == [Scaled(2, "Sim takes no more jobs for now")]
    assert only(Scaled, run.scale(1)) == [Scaled(1)]


def test_a_failing_poll_is_shown_only_while_there_are_jobs_to_poll():
    run = Run()
    run.queue()
    run.tell("polled", [], problem="down")
    assert only(Scaled, run.plan()) == [Scaled(1, "down")]
    assert only(Scaled, run.scale(0)) == [Scaled(0)]


# Jobs that don't become workers.


def test_only_changes_of_state_or_reason_are_announced():
    run = Run()
    run.queue()
    assert states(run.status("j1-1", "pending", "Priority")) == [("j1-1", "pending", "Priority")]
    assert run.status("j1-1", "pending", "Priority") == []
    assert states(run.status("j1-1", "running")) == [("j1-1", "running", "")]


def test_a_held_job_is_cancelled_and_stops_the_run():
    run = Run(2)
    run.queue()
    commands = run.status("j1-1", "held", "BadConstraints")
    assert "Sim job #j1-1 is held, and will not start: BadConstraints" in explained(commands)[0]
    assert states(commands) == [
        ("j1-1", "cancelled", "BadConstraints"),
        ("j1-2", "cancelled", "no longer needed"),
    ]
    assert only(Cancel, run.plan()) == [Cancel(["#j1-1", "#j1-2"])]


def test_while_other_jobs_work_trouble_is_one_warning_and_a_new_try_each_minute():
    run = working(2)
    text, job = explained(run.status("j1-2", "held", "BadConstraints"), Notice)
    assert (text.endswith("The other workers carry on."), job) == (True, "")
    assert only(Submit, run.plan(after=59)) == []
    (name,) = run.queue(after=1)
    assert only(Explain, run.status(name, "held")) == []
    assert only(Submit, run.plan(after=59)) == []


def test_a_job_that_never_connects_is_given_up_after_start_timeout_with_its_log():
    run = Run(start_timeout=100)
    run.queue()
    run.plan(after=500)  # Time in the queue doesn't count.
    run.status("j1-1", "running", node="n1")
    assert only(Explain, run.plan(after=100)) == []
    commands = run.plan(after=1)
    text, job = explained(commands)
    assert f"job #j1-1 on n1 has run for 1 min 40 s without connecting.{LOG}" in text
    assert job == "j1-1"
    assert states(commands) == [("j1-1", "cancelled", "it never connected")]


def test_queue_timeout_does_not_end_a_run_that_has_a_running_job():
    run = Run(2, queue_timeout=100)
    run.queue()
    run.status("j1-1", "running")
    assert only(Explain, run.plan(after=101)) == []


@pytest.mark.parametrize("job", ["j9-9", "j1-1", "j1-2"], ids=["unknown", "twice", "retired"])
def test_a_launcher_is_turned_away_unless_its_job_is_awaited(job):
    run = Run(2)
    submission = run.ask()
    assert run.supervisor.connected("j1-1", "node", 0, run.now) is True
    run.scale(1)
    assert submission.jobs == ["j1-1", "j1-2"]
    assert run.supervisor.connected(job, "node", 0, run.now) is False


def test_a_launcher_of_another_version_stops_the_run():
    run = Run()
    run.queue()
    commands = run.tell("refused", "j1-1", "Wrong Dask.")
    assert states(commands) == [("j1-1", "failed", "Wrong Dask.")]
    assert explained(commands) == ("StartupError: Wrong Dask.", "")
    assert working().tell("refused", "j1-1", "A stranger with the name of a job.") == []


def test_a_failed_setup_step_stops_the_run_at_once_and_spares_the_jobs_that_work():
    run = working(3)
    run.connect("j1-2")
    commands = run.tell("heard", JobDone("j1-2", "The step failed.", in_setup=True))
    assert explained(commands) == ("SetupError: The step failed.", "")
    assert states(commands) == [("j1-2", "failed", ""), ("j1-3", "cancelled", "no longer needed")]
    assert only(Tell, commands) == []


def false_start(run):
    (job,) = run.queue(after=60)
    run.connect(job)
    return run.tell("heard", JobDone(job, "ImportError"))


def test_three_jobs_in_a_row_whose_workers_cannot_start_stop_the_run_and_then_one_does():
    run = Run()
    assert only(Explain, false_start(run) + false_start(run)) == []
    assert only(Submit, run.plan()) == []  # There is a pause first.
    for _ in range(2):
        text, _ = explained(false_start(run))
        assert "No worker could start" in text
        assert "ImportError" in text
        run.supervisor.failures.resume()


def test_a_job_that_works_ends_a_row_of_failures():
    run = Run()
    false_start(run), false_start(run)
    (job,) = run.queue(after=60)
    run.work(job)
    assert states(run.tell("heard", JobDone(job))) == [(job, "completed", "")]
    assert only(Explain, false_start(run) + false_start(run)) == []


def test_jobs_that_drain_before_a_worker_is_ready_ask_for_more_walltime():
    run = Run(walltime=60)
    for _ in range(3):
        (job,) = run.queue(after=60)
        run.connect(job)
        commands = run.tell("heard", JobDone(job))
    text, logged = explained(commands)
    assert "ended as expired (its walltime ended before a worker was ready)" in text
    assert logged == job


@pytest.mark.parametrize(("state", "tries"), [("failed", 3), ("preempted", 8)])
def test_jobs_that_somebody_else_ends_get_more_tries_than_those_that_fail(state, tries):
    run = Run()
    for _ in range(tries):
        assert not run.supervisor.failures.halted
        (job,) = run.queue(after=600)
        run.now += 1
        commands = run.status(job, state, "why", exit_code=9)
        run.scaling.low = run.scaling.high = 0  # so that this plan submits nothing
        commands += run.plan()
        run.scaling.low = run.scaling.high = 1
    assert only(JobChanged, commands) == [JobChanged(job, f"#{job}", state, "why", 1, 1, 1000, 9)]
    assert explained(commands)[1] == job


def test_each_node_without_a_route_is_named_once_with_its_log():
    run = working(4)
    first = run.status("j1-2", "failed", exit_code=UNREACHABLE, node="a")
    second = run.status("j1-3", "failed", exit_code=UNREACHABLE, node="b")
    assert [explained(commands, Notice)[1] for commands in (first, second)] == ["j1-2", "j1-3"]


def test_a_death_is_judged_after_the_other_news_of_the_same_poll():
    run = Run(4)
    run.queue()
    dead = [JobStatus(f"#j1-{number}", "failed", node="bad") for number in (1, 2, 3)]
    run.tell("polled", [*dead, JobStatus("#j1-4", "running", node="good")])
    assert not run.supervisor.failures.halted


def test_a_driver_that_no_job_reaches_is_given_up_only_after_all_that_went_in_together():
    run = Run(2)
    run.queue()
    text, _ = explained(run.status("j1-1", "failed", exit_code=UNREACHABLE), Notice)
    assert "Another job will take its place" in text
    text, job = explained(run.status("j1-2", "failed", exit_code=UNREACHABLE))
    assert ("No job has reached the driver" in text, job) == (True, "j1-2")


@pytest.mark.parametrize("node", ["bad", ""])
def test_a_job_that_is_queued_or_on_the_same_node_is_no_reason_to_go_on(node):
    run = Run(4)
    run.queue()
    run.status("j1-4", "running" if node else "pending", node=node)
    commands = [run.status(f"j1-{number}", "failed", node="bad") for number in (1, 2, 3)]
    assert "3 Sim jobs in a row" in explained(commands[-1])[0]


def test_jobs_that_were_let_go_are_no_failures_however_they_end():
    run = Run(3, walltime=600)
    for job in (jobs := run.queue()):
        run.connect(job)
    run.scale(0)
    assert [only(Explain, run.tell("heard", JobDone(job))) for job in jobs] == [[]] * 3


def test_jobs_that_gave_up_while_the_driver_was_suspended_are_no_failures():
    run = Run(3)
    jobs = run.queue()
    run.now += 1000
    run.tell("woke")
    commands = [run.status(job, "failed", exit_code=UNREACHABLE) for job in jobs]
    assert [only(Explain, each) for each in commands] == [[]] * 3
    assert len(run.queue()) == 3


def test_time_for_which_the_driver_was_suspended_counts_against_no_job():
    run = working(3, start_timeout=100)
    run.status("j1-2", "running")
    run.now += 1000
    run.tell("woke")
    assert run.status("j1-1", "gone") == []
    assert states(run.plan(after=100)) == []
    assert states(run.plan(after=1)) == [("j1-2", "cancelled", "it never connected")]


@pytest.mark.parametrize(
    ("request_", "resumes"),
    [
        (Demand("old", 5), False),
        (Demand("new", 0), False),
        (Demand("new", 1), True),
        (Demand("new", 0, {2000: 1}), True),
        (Waiting(None), False),
        (Waiting(1), True),
    ],
)
def test_only_a_new_wish_for_workers_ends_a_halt(request_, resumes):
    run = Run()
    run.tell("requested", Demand("old", 1))
    run.tell("rejected", run.ask(), "No.")
    run.tell("requested", request_)
    assert bool(only(Submit, run.plan())) == resumes


@pytest.mark.parametrize(
    ("wish", "end"), [(Demand("driver", 3), Demand("driver", 0)), (Waiting(3), Waiting(None))]
)
def test_a_range_of_workers_follows_what_drivers_ask_for(wish, end):
    run = Run(0)
    run.scaling.high = 9
    run.tell("requested", wish)
    assert len(run.queue()) == 3
    run.tell("requested", end)
    assert only(Scaled, run.plan(after=31)) == [Scaled(0)]


def test_the_second_halt_in_a_row_brings_a_pause_and_says_why():
    run = Run()
    for _ in range(2):
        run.tell("rejected", run.ask(), "No such queue.\n  Check it.")
        run.tell("requested", Waiting(1))
    reason = "pausing for 15 s, as the last try failed too: No such queue"
    assert run.plan(after=14) == [Scaled(1, reason)]
    run.ask(after=1)


def lose(run, job):
    run.now += 1
    return run.tell("heard", JobDone(job)) + run.plan()


@pytest.mark.parametrize("end", ["delivered", "let go", "out of time"])
def test_only_jobs_that_were_wanted_and_finished_nothing_slow_their_replacements(end):
    run = Run()
    run.tell("requested", Waiting(1))
    (job,) = run.queue()
    for _ in range(2):
        run.work(job)
        if end == "delivered":
            run.tell("requested", WorkerDelivered(f"{job}.1"))
        elif end == "let go":
            run.scale(0)
            run.scaling.low = run.scaling.high = 1
        else:
            run.tell("requested", RecycleWanted(f"{job}.1", "no time", job=True))
        commands = lose(run, job)
        for submit in only(Submit, commands):
            run.take(submit.submission)
            (job,) = submit.submission.jobs
    pausing = Scaled(1, "pausing, as jobs keep ending before they finish an item")
    assert (pausing in commands) == (end == "out of time") == (not only(Submit, commands))


@pytest.mark.parametrize(
    ("state", "kind"),
    [({}, Notice), ({"dask_tasks": 1}, Notice), ({"awaited": 2}, ClusterFailed)],
    ids=["no work", "Dask's tasks", "work that it doesn't do"],
)
def test_an_older_job_turns_the_error_about_wasted_jobs_into_a_warning(state, kind):
    run = working()
    vars(run.scaling).update(state)
    for _ in range(8):
        run.scaling.low = run.scaling.high = 2
        (job,) = run.queue(after=100)
        run.work(job)
        run.scaling.low = run.scaling.high = 1  # so that this plan submits nothing
        commands = lose(run, job)
    text, logged = explained(commands, kind)
    assert ("without finishing an item, 8 times in a row" in text, logged) == (True, job)


@pytest.mark.parametrize(("memory", "kind"), [(1000, Explain), (2000, ClusterFailed)])
def test_a_job_that_can_never_start_is_cancelled_and_not_sent_again_at_once(memory, kind):
    run = Run(int(memory == 1000))
    run.tell("requested", Demand("driver", 0, {2000: 1} if memory == 2000 else {}))
    run.queue()
    run.status("j1-1", "pending", "PartitionTimeLimit")
    commands = run.plan()
    assert "Sim job #j1-1 can never start (PartitionTimeLimit)" in str(only(kind, commands))
    assert states(commands) == [("j1-1", "cancelled", "PartitionTimeLimit")]
    assert only(Submit, commands + run.plan(after=14)) == []


# Jobs that end.


def test_a_silent_jobs_workers_get_no_more_items_and_the_scheduler_is_asked_at_once():
    run = working()
    assert run.tell("disconnected", "j1-1") == [WorkerDraining("j1-1.1", "its job fell silent")]
    assert run.tell("disconnected", "j1-1") == []
    assert only(Poll, run.plan(after=0.25)) == [Poll(["#j1-1"])]


@pytest.mark.parametrize(
    ("state", "cause", "running"),
    [("out_of_memory", "memory", None), ("failed", "evicted", None), ("expired", "walltime", ITEM)],
)
def test_workers_end_with_the_schedulers_reason_for_their_jobs_end(state, cause, running):
    run = working()
    run.sample("j1-1", running=ITEM)
    run.tell("heard", JobDone("j1-1", evicted=True))
    detail = f"its job ended as {state.replace('_', ' ')} (why)"
    ended = only(WorkerEnded, run.status("j1-1", state, "why"))
    assert ended == [WorkerEnded("j1-1.1", cause, detail, running)]


def test_a_memory_kill_is_blamed_on_the_worker_that_was_seen_over_its_share():
    run = working()
    run.tell("heard", WorkerStarted("j1-1.2", "j1-1", "host", 2))
    run.sample("j1-1", resident=1001)
    run.tell("disconnected", "j1-1")
    ended = only(WorkerEnded, run.status("j1-1", "out_of_memory"))
    assert [end.cause for end in ended] == ["memory", "evicted"]


@pytest.mark.parametrize(("early", "cause"), [(4, "walltime"), (5, "evicted")])
def test_a_job_that_falls_silent_at_its_deadline_has_run_out_of_time(early, cause):
    run = working(walltime=600)
    run.now += 600 - early
    run.tell("disconnected", "j1-1")
    run.now += 10
    (ended,) = only(WorkerEnded, run.status("j1-1", "cancelled"))
    assert (ended.cause, ended.detail) == (cause, "its job ended as cancelled")


@pytest.mark.parametrize(("reason", "state"), [("", "node_failed"), (ENDING, "gone")])
def test_a_silent_job_that_the_scheduler_does_not_explain_is_cancelled(reason, state):
    run = working()
    run.tell("disconnected", "j1-1")
    run.status("j1-1", "running", reason)
    assert only(Cancel, run.plan(after=15)) == []
    commands = run.plan(after=1)
    assert states(commands) == [("j1-1", state, "it lost its connection to the driver")]
    assert only(Cancel, commands) == [Cancel(["#j1-1"])]


@pytest.mark.parametrize(("reason", "shown"), [("", "it was requeued"), ("BeginTime", "BeginTime")])
def test_a_job_that_is_requeued_is_cancelled_because_its_replacement_is_ours_to_send(reason, shown):
    run = working()
    run.tell("disconnected", "j1-1")
    assert states(run.status("j1-1", "pending", reason)) == [("j1-1", "preempted", shown)]
    assert only(Cancel, run.plan()) == [Cancel(["#j1-1"])]


def test_a_silent_job_that_the_site_holds_for_its_memory_has_run_out_of_it():
    run = working()
    run.tell("disconnected", "j1-1")
    commands = run.status("j1-1", "held", "Memory over the limit")
    assert states(commands) == [("j1-1", "out_of_memory", "Memory over the limit")]
    assert only(Cancel, run.plan()) == [Cancel(["#j1-1"])]


@pytest.mark.parametrize("state", ["pending", "held", "gone"])
def test_a_launcher_that_is_heard_outweighs_a_stale_queue(state):
    run = working()
    run.now += 120
    assert run.status("j1-1", state) == []


@pytest.mark.parametrize(("state", "silence"), [("failed", 0), ("gone", 121)])
def test_a_job_that_the_queue_calls_ended_gets_time_for_its_last_words(state, silence):
    run = working()
    run.now += silence
    assert run.status("j1-1", state) == [WorkerDraining("j1-1.1", "its job fell silent")]
    crash = WorkerEnded("j1-1.1", "crash", "SIGSEGV", ITEM)
    assert run.tell("heard", crash) == [crash]
    assert only(WorkerEnded, run.status("j1-1", state)) == []


def test_news_of_a_job_that_was_given_up_reaches_nobody():
    run = working()
    run.tell("disconnected", "j1-1")
    run.status("j1-1", "failed")
    late = [run.start_worker("j1-1"), run.sample("j1-1"), run.tell("heard", JobDone("j1-1"))]
    assert [*late, run.tell("heard", WorkerEnded("j1-1.1", "crash"))] == [[]] * 4


def test_closing_accounts_for_every_worker_and_job():
    commands = working(2).tell("close")
    assert only(WorkerEnded, commands) == [WorkerEnded("j1-1.1", "retired", "the cluster closed")]
    assert states(commands) == [
        ("j1-1", "completed", "the cluster closed"),
        ("j1-2", "cancelled", "the cluster closed"),
    ]


# Deadlines, and letting jobs go.


def test_the_time_that_a_job_took_to_connect_comes_off_its_walltime():
    run = Run(2, workers_per_job=2, walltime=600)
    run.queue()
    assert only(Tell, run.connect("j1-1", age=50)) == [
        Tell("j1-1", protocol.StartJob("j1-1", 2, 1000)),
        Tell("j1-1", protocol.SetDeadline("j1-1", 550)),
    ]
    (ready,) = run.start_worker("j1-1")
    assert ready.deadline == run.now + 550


def test_a_walltime_that_the_site_cut_short_holds_when_the_job_connects():
    run = Run(walltime=600)
    run.queue()
    assert only(Tell, run.status("j1-1", "running", seconds_left=100)) == []
    assert only(Tell, run.connect("j1-1"))[-1].order == protocol.SetDeadline("j1-1", 100)


@pytest.mark.parametrize(("left", "told"), [(20.0, 20.0), (None, 0.0)])
def test_a_job_in_its_grace_time_is_told_so_and_replaced(left, told):
    run = working()
    assert only(Tell, run.status("j1-1", "running", PREEMPTED, seconds_left=left)) == [
        Tell("j1-1", protocol.Preempted("j1-1", told)),
        Tell("j1-1", protocol.RetireJob("j1-1")),
    ]
    assert run.ask().jobs == ["j2-1"]
    (ended,) = run.tell("heard", WorkerEnded("j1-1.1", "retired"))
    assert ended.cause == "walltime"


def test_a_worker_is_recycled_by_its_launcher():
    run = working()
    order = protocol.Recycle("j1-1.1", "a leak", True)
    assert run.tell("requested", RecycleWanted("j1-1.1", "a leak", True)) == [Tell("j1-1", order)]
    assert run.tell("requested", RecycleWanted("stranger", "a leak", job=True)) == []


def test_a_job_with_too_little_time_for_an_item_is_replaced_and_its_walltime_is_the_cause():
    run = working(walltime=600)
    commands = run.tell("requested", RecycleWanted("j1-1.1", "no time", job=True))
    assert commands == [Tell("j1-1", protocol.RetireJob("j1-1"))]
    assert run.ask().jobs == ["j2-1"]
    assert run.tell("heard", WorkerEnded("j1-1.1", "retired")) == [
        WorkerEnded("j1-1.1", "walltime", "replaced just before its job's end", ())
    ]


@pytest.mark.parametrize(("left", "cause"), [(30, "walltime"), (31, "retired")])
def test_a_worker_that_its_launcher_drains_near_the_deadline_ends_for_its_walltime(left, cause):
    run = working(walltime=600)
    run.now += 600 - left
    (ended,) = run.tell("heard", WorkerEnded("j1-1.1", "retired", "drained"))
    assert (ended.cause, ended.detail) == (cause, "drained")


def test_a_replacement_is_sent_ahead_by_the_last_wait_and_takes_over_when_it_works():
    run = Run(walltime=1000)
    run.queue()
    run.now += 100
    run.work("j1-1")
    lead = 50 + 120 + 3  # to drain, to wait a fifth longer than before, and to spare
    assert only(Submit, run.plan(after=1000 - lead)) == []
    run.queue(after=1)
    run.connect("j2-1")
    assert only(Tell, run.plan()) == []
    run.start_worker("j2-1")
    assert only(Tell, run.plan()) == [Tell("j1-1", protocol.RetireJob("j1-1"))]


@pytest.mark.parametrize("busy", [{"running": ITEM}, {"in_setup": True}])
def test_shrinking_takes_queued_jobs_first_then_starting_then_idle_then_busy_ones(busy):
    run = Run(4)
    run.queue()
    run.work("j1-1")
    run.sample("j1-1", **busy)
    run.work("j1-2")
    run.status("j1-3", "running")
    gone = []
    for workers in (3, 2, 1, 0):
        commands = run.scale(workers)
        gone += [command.job for command in only(Tell | JobChanged, commands)]
    assert gone == ["j1-4", "j1-3", "j1-2", "j1-1"]


def test_of_two_queued_jobs_the_one_that_has_waited_longer_stays():
    run = Run()
    run.queue()
    run.scaling.low = run.scaling.high = 2
    run.queue(after=10)
    assert only(Cancel, run.scale(1)) == [Cancel(["#j2-1"])]


def test_a_worker_that_runs_a_later_step_is_not_idle_until_the_step_ends():
    run = working()
    run.scaling.idle_timeout = 10
    run.sample("j1-1", in_setup=True)
    assert only(Tell, run.plan(after=100)) == []
    run.sample("j1-1")
    assert only(Tell, run.plan(after=11)) == [Tell("j1-1", protocol.RetireJob("j1-1"))]


def test_idleness_is_counted_from_the_first_worker_and_not_from_later_ones():
    run = Run(2)
    run.queue()
    run.scaling.idle_timeout = 10
    run.now += 100
    run.work("j1-1")
    assert only(Tell, run.plan(after=9)) == []
    run.work("j1-2")
    assert len(only(Tell, run.plan(after=2))) == 2
