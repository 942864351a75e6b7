"""The supervisor, on a simulated scheduler in simulated time."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_site import MEMORY, Site

from daskrig._backends.supervisor.provider import JobStatus
from daskrig._events import (
    ClusterFailed,
    JobChanged,
    Notice,
    Scaled,
    WorkerEnded,
    WorkerReady,
    WorkerStarted,
)
from daskrig._worker.protocol import UNREACHABLE

PICK = st.integers(0, 9)
MISHAPS = st.one_of(
    st.tuples(st.just("end"), PICK, st.sampled_from(["cancelled", "preempted", "failed", "gone"])),
    st.tuples(st.just("unlink"), PICK, st.none()),
    st.tuples(st.just("requeue"), PICK, st.none()),
    st.tuples(st.just("set"), st.sampled_from(["down", "loses_replies"]), st.booleans()),
    st.tuples(st.just("set"), st.just("limit"), st.integers(0, 5)),
    st.tuples(st.just("set"), st.just("queue_wait"), st.sampled_from([0, 5, 40])),
    st.tuples(st.just("demand"), st.integers(0, 8), st.sampled_from([{}, {2 * MEMORY: 1}])),
)


@pytest.mark.slow
@settings(max_examples=50)
@given(
    st.integers(0, 3),
    st.integers(1, 3),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([None, 90]),
    st.lists(st.tuples(MISHAPS, st.sampled_from([0, 1, 2, 7, 40])), max_size=25),
)
def test_whatever_happens_the_count_recovers_and_no_job_is_left(
    low, per_job, max_pending, walltime, story
):
    site = Site(low, 6, workers_per_job=per_job, max_pending=max_pending, walltime=walltime)

    def check():
        waiting = [job for job in site.supervisor.jobs.values() if job.state == "pending"]
        assert len(waiting) <= (max_pending or len(waiting))

    for (what, which, value), seconds in story:
        job = site.live[which % len(site.live)] if site.live and isinstance(which, int) else None
        if what == "set":
            setattr(site, which, value)
        elif what == "demand":
            site.demand(which, value)
        elif job and what == "end":
            site.end(job, value)
        elif job and job.linked:
            site.unlink(job)
            if what == "requeue":
                job.state, job.cut_off, job.starts = "pending", False, site.now + 5
        site.run(seconds, check)

    site.down, site.loses_replies, site.limit, site.queue_wait = False, False, 100, 2
    site.demand(6)
    for _ in range(2):  # deaths from before may still come to light, and stop the run
        site.supervisor.failures.resume()
        site.run(130, check)
        while "the last try failed" in site.seen(Scaled)[-1].reason:
            site.run(60, check)
    assert not site.supervisor.failures.halted
    assert 6 <= site.workers() <= (12 if walltime else 6)
    assert site.workers(2 * MEMORY) == 0

    site.scaling.low = 0
    site.demand(0)
    site.run(90)
    assert site.live == []
    assert site.supervisor.jobs == {}
    started, ended = (Counter(e.worker for e in site.seen(k)) for k in (WorkerStarted, WorkerEnded))
    assert started == ended
    assert set(ended.values()) == {1}
    last = {event.job: event.state for event in site.seen(JobChanged)}
    assert not {"pending", "running"} & set(last.values())


@pytest.mark.parametrize(("walltime", "queue_wait"), [(60, 3), (60, 35), (3600, 2400)])
def test_replacements_are_queued_early_enough_to_keep_the_count(walltime, queue_wait):
    site = Site(4, walltime=walltime, workers_per_job=2)
    site.queue_wait = queue_wait
    site.run(queue_wait + 5)
    counts = []
    site.run(3 * walltime, lambda: counts.append(site.workers()))
    assert min(counts) == 4
    assert sum(counts) / len(counts) < 4.2
    assert {job.state for job in site.jobs.values()} <= {"pending", "running", "completed"}


def test_polls_are_few_when_nothing_changes_and_bounded_when_everything_does():
    site = Site(5)
    site.run(3600)
    assert len(site.polls) < 3600 / 30 + 15
    site.polls.clear()

    def pre_empt():
        for worker in site.live[0].workers:
            site.supervisor.delivered(worker)
        site.end(site.live[0], "preempted")

    site.run(3600, lambda: site.now % 2 or pre_empt())
    assert len(site.polls) <= 3600 / 10 + 16


def test_ten_thousand_workers_take_one_submission():
    site = Site(10_000, workers_per_job=10, walltime=3600)
    site.run(10)
    assert (site.workers(), site.submits) == (10_000, 1)


@pytest.mark.slow
def test_a_submit_limit_is_shown_and_tried_again_gently():
    site = Site(200)
    site.limit = 100
    site.run(600)
    assert site.workers() == 100
    assert site.seen(Scaled)[-1] == Scaled(200, "limit reached")
    assert site.submits < 30
    site.limit = 200
    site.run(40)
    assert site.workers() == 200
    assert site.seen(Scaled)[-1] == Scaled(200)


def test_a_limit_in_unknown_words_does_not_cost_the_jobs_that_were_taken():
    site = Site(5)
    site.limit, site.rejection, site.queue_wait = 3, "Five is too many", 100
    site.run(200)
    assert site.workers() == 3
    assert [notice.text.split("\n")[0] for notice in site.seen(Notice)] == ["Five is too many"]
    assert not site.seen(ClusterFailed)


def test_jobs_whose_submission_went_unanswered_work_through_the_outage():
    site = Site(3)
    site.loses_replies = True
    site.run(1)
    site.down = True
    site.run(100)
    assert site.workers() == 3
    site.down = False
    site.run(100)
    assert (site.workers(), len(site.jobs)) == (3, 3)


def test_a_queue_that_forgets_its_jobs_does_not_cost_their_workers():
    site = Site(2)
    site.run(20)
    site.lists_nothing = True
    site.run(600)
    assert (site.workers(), len(site.jobs)) == (2, 2)


@pytest.mark.parametrize("state", ["cancelled", "preempted", "node_failed", None])
def test_the_workers_of_a_job_that_was_taken_away_are_not_suspects(state):
    site = Site(1)
    for _ in range(5):
        site.run(60)
        site.end(site.live[0], state) if state else site.unlink(site.live[0])
    site.run(60)
    assert [event.cause for event in site.seen(WorkerEnded)] == ["evicted"] * 5
    assert (site.workers(), len(site.live)) == (1, 1)


def test_three_deaths_in_a_row_stop_the_run_until_it_is_asked_again():
    site = Site(1)
    site.exit_codes = {"node": 127}
    site.run(600)
    [failure] = site.seen(ClusterFailed)
    assert "3 Sim jobs in a row" in failure.message
    assert "exit code 127" in failure.message
    assert len(site.jobs) == 3
    site.exit_codes = {}
    site.supervisor.failures.resume()
    site.run(10)
    assert site.workers() == 1


def test_one_bad_node_is_named_and_does_not_stop_jobs_that_are_starting_elsewhere():
    site = Site(5)
    site.start_up, site.exit_codes = 40, {"bad": UNREACHABLE}
    site.place = lambda job: "bad" if job.id in ("1", "2", "3", "4") else "good"
    site.run(200)
    assert not site.seen(ClusterFailed)
    assert ["on bad" in notice.text for notice in site.seen(Notice)] == [True]
    assert site.workers() == 5


@pytest.mark.parametrize("workers", [1, 2])
def test_a_driver_that_no_job_can_reach_is_an_error_without_a_second_round(workers):
    site = Site(workers)
    site.exit_codes = {"node": UNREACHABLE}
    site.run(600)
    [failure] = site.seen(ClusterFailed)
    assert "`interface`" in failure.message
    assert len(site.jobs) == workers


def test_a_node_without_a_route_is_no_error_once_another_has_had_one():
    site = Site(1)
    site.exit_codes = {"bad": UNREACHABLE}
    site.place = lambda job: "bad" if job.id == "2" else "good"
    site.run(20)
    site.end(site.live[0], "preempted")
    site.run(100)
    assert (site.workers(), site.seen(ClusterFailed)) == (1, [])


def test_a_worker_that_is_no_longer_needed_near_its_walltime_is_only_retired():
    site = Site(1, walltime=600)
    site.queue_wait = 200
    site.run(650)
    assert len(site.live) == 2
    site.scaling.low = site.scaling.high = 0
    site.run(5)
    assert [end.cause for end in site.seen(WorkerEnded)] == ["retired"]


def test_a_walltime_too_short_to_start_in_is_an_error_and_not_a_loop():
    site = Site(1, walltime=60)
    site.stuck_in_setup = True
    site.run(1000)
    [failure] = site.seen(ClusterFailed)
    assert "Raise `walltime`" in failure.message


def test_workers_that_are_stuck_in_setup_are_mentioned_once():
    site = Site(2, start_timeout=100)
    site.stuck_in_setup = True
    site.run(500)
    assert ["none of its workers" in notice.text for notice in site.seen(Notice)] == [True]
    assert len(site.live) == 2


@pytest.mark.parametrize(("limit", "reason"), [(9, "Priority"), (0, "limit reached")])
def test_queue_timeout_gives_the_reason_even_if_no_job_was_taken(limit, reason):
    site = Site(2, queue_timeout=100)
    site.limit, site.queue_wait = limit, 1000
    site.run(110)
    [failure] = site.seen(ClusterFailed)
    assert f"({reason})" in failure.message
    assert site.live == []


def test_a_deadline_moves_for_real_news_and_not_for_a_stale_answer():
    site = Site(1, walltime=3600)
    site.run(10)
    [first] = [event.deadline for event in site.seen(WorkerReady)]
    for change in (110, -1, -600, 7200):
        status = JobStatus("1", "running", seconds_left=first + change - site.now)
        site.supervisor.polled([status], site.now)
    site.obey()
    assert [event.deadline - first for event in site.seen(WorkerReady)] == [0, -600, 7200]


def test_work_that_comes_in_bursts_does_not_make_jobs_come_and_go():
    site = Site(0, 4, workers_per_job=2)
    site.run(60)
    assert site.jobs == {}
    site.queue_wait = 50
    for slots in [1, 3, 0, 4, 1, 0] * 20:
        site.demand(slots)
        site.run(5)
    assert len(site.jobs) == 2
    site.run(60)
    assert [job.state for job in site.jobs.values()] == ["completed"] * 2


def test_time_in_the_queue_does_not_count_towards_idle_timeout_once_work_waits():
    site = Site(2, idle_timeout=20)
    site.queue_wait = 100
    site.demand(1)
    site.run(110)
    assert (site.workers(), len(site.jobs)) == (2, 2)
    site.demand(0)
    site.run(25)
    assert site.live == []


@pytest.mark.parametrize(("pool", "fix"), [("", "scale(1)"), ("gpu", "scale(1, pool='gpu')")])
def test_work_for_no_workers_is_told_the_fix_once(pool, fix):
    site = Site(0, pool=pool)
    site.run(60)
    site.demand(1)
    site.run(2)
    assert not site.seen(Notice)  # A script may be about to scale.
    site.run(60)
    assert [fix in notice.text for notice in site.seen(Notice)] == [True]
    assert fix in site.seen(Scaled)[-1].reason
