"""However jobs end without finishing an item, their replacements slow down, and then stop."""

import random
from itertools import pairwise
from typing import get_args

import pytest
from simulated_site import MEMORY, Site

from daskrig._backends.batch.dialects import htcondor, lsf, pbs, slurm
from daskrig._events import ClusterFailed, JobState, Notice, Running, Scaled, WorkerSampled
from daskrig._worker.protocol import JobDone

# A dialect can report nothing else. Live states stand for a requeue, a hold and a cut connection.
ENDS = get_args(JobState)


def test_the_simulation_covers_what_the_dialects_report():
    tables = [slurm.STATES, lsf.STATES, lsf.ENDINGS, htcondor.ENDED_BY_HOLD, pbs.STATES]
    tables += [pbs.PbsPro.endings, pbs.Torque.endings]
    assert {state for table in tables for state in table.values()} <= set(ENDS)


def doom(site, chance, states, ages, spared=lambda job: False):
    """Return a step for `Site.run` that ends each job at one of these ages."""
    fates = {}

    def step():
        for job in list(site.live):
            age = fates.setdefault(job, chance.choice(ages))
            if job.state != "running" or job.cut_off or site.now < job.starts + age or spared(job):
                continue
            if job.linked and chance.random() < 0.5:
                site.supervisor.heard(JobDone(job.name, evicted=True), site.now)
            state = chance.choice(states)
            if state not in ("pending", "held", "running"):
                site.end(job, state)
            elif job.linked:
                site.unlink(job)
                job.state, job.starts = state, float("inf")

    return step


@pytest.mark.parametrize("states", [*([state] for state in ENDS), ENDS], ids="-".join)
@pytest.mark.parametrize("seed", range(4))
def test_every_end_state_leads_to_an_error_after_a_bounded_number_of_jobs(states, seed):
    chance = random.Random(seed)
    workers = [1, 3, 10, 2][seed]
    site = Site(workers)
    site.demand(workers)
    ages = [[5], [4, 9, 30], [20], [1, 1, 10]][seed]
    step = doom(site, chance, states, ages)
    while not site.seen(ClusterFailed) and site.now < 3000:
        site.run(50, step)
    site.run(100, step)
    [failure] = site.seen(ClusterFailed)
    assert "Sim job " in failure.message
    assert site.logs_shown[-1] in {job.name for job in site.jobs.values()}
    assert len(site.jobs) <= 10 * workers
    assert site.live == []


def come_and_go(site, chance):
    """Return a step for `Site.run`: a script whose work keeps arriving, however much has failed."""
    failures = 0

    def step():
        nonlocal failures
        waiting = site.scaling.demands.pop("driver", None)
        if len(site.logs_shown) > failures and site.supervisor.failures.halted:
            failures = len(site.logs_shown)
        elif waiting:
            site.demand(waiting.slots + 1)
        elif chance.random() < 0.7:
            site.demand(1)
            site.supervisor.failures.resume()

    return step


@pytest.mark.slow
@pytest.mark.parametrize("fault", [*ENDS, "dies at once", "rejected", "setup"])
@pytest.mark.parametrize("seed", range(3))
def test_work_that_keeps_coming_brings_ever_fewer_jobs_until_the_site_is_mended(fault, seed):
    chance = random.Random(seed)
    workers = [1, 4, 10][seed]
    site = Site(seed % 2, workers)
    script = come_and_go(site, chance)
    end = doom(site, chance, [fault], [[5], [4, 9, 30], [1, 1, 10]][seed])
    site.exit_codes = {"node": 127} if fault == "dies at once" else {}
    site.stuck_in_setup = fault == "setup"
    if fault == "rejected":
        site.limit, site.rejection = 0, "No such queue"

    def step():
        if fault in ENDS:
            end()
        for job in [job for job in site.live if job.linked and site.stuck_in_setup]:
            site.supervisor.heard(JobDone(job.name, "No driver", in_setup=True), site.now)
            site.end(job, "failed")
        site.obey()
        script()

    site.run(3600, step)
    assert len(site.jobs) <= 22 * workers
    before = len(site.jobs), site.submits
    site.run(3600, step)
    assert len(site.jobs) - before[0] <= 6 * 2 * workers  # A try in ten minutes, of two rounds.
    assert 1 <= site.submits - before[1] <= 6 * 2 * workers
    assert "pausing for 10 min, as the last try failed too: " in str(site.seen(Scaled))

    site.exit_codes, site.limit, site.stuck_in_setup = {}, 100, False
    site.run(1300, script)
    assert site.workers() == workers


def test_the_first_new_try_is_prompt_and_a_finished_item_ends_the_pauses():
    site = Site(1)
    for _ in range(3):
        site.exit_codes = {"node": 127}
        for job in list(site.live):
            site.end(job, "cancelled")
        while not site.supervisor.failures.halted:
            site.run(1)
        site.exit_codes = {}
        site.supervisor.failures.resume()
        site.run(8)
        site.supervisor.delivered(site.live[0].workers[0])


def test_the_pauses_double_and_the_error_has_the_last_state():
    site = Site(1)
    site.demand(1)
    site.run(600, doom(site, random.Random(0), ["preempted"], [5]))
    gaps = [later.starts - job.starts for job, later in pairwise(site.jobs.values())]
    life = site.queue_wait + 5
    assert [gap - life for gap in gaps] == [1, 1, 3, 7, 15, 31, 63]  # A step takes a second.
    assert "job 8 on node ended as preempted" in site.seen(ClusterFailed)[0].message


def test_jobs_that_finish_items_may_be_pre_empted_without_end():
    site = Site(2)
    site.demand(2)
    end = doom(site, random.Random(0), ["preempted"], [20])

    def step():
        for job in site.live:
            for worker in job.workers:
                site.supervisor.delivered(worker)
        end()

    site.run(1000, step)
    assert (len(site.jobs) > 70, site.seen(ClusterFailed)) == (True, [])


def test_an_idle_cluster_outlasts_any_number_of_walltimes():
    site = Site(1, walltime=60)
    site.run(1500)
    assert (len(site.jobs) > 20, site.seen(ClusterFailed)) == (True, [])


@pytest.mark.parametrize("busy", [True, False])
def test_a_lasting_job_keeps_the_call_alive_only_while_it_has_items(busy):
    site = Site(1)
    site.demand(1, {2 * MEMORY: 1})
    end = doom(site, random.Random(0), ["preempted"], [5], lambda job: job.memory == MEMORY)

    def step():
        if busy:
            site.supervisor.heard(
                WorkerSampled("j2-1.0", 0, 0, 0, 0, (Running(1, 0, 1),)), site.now
            )
        end()

    site.run(3600, step)
    assert len(site.jobs) < 20
    assert (len(site.seen(Notice)), len(site.seen(ClusterFailed))) == (busy, not busy)
