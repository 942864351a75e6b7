"""However jobs end without finishing an item, their replacements slow down, and then stop."""

import random
from itertools import pairwise
from typing import get_args

import pytest
from simulated_site import MEMORY, Site

from daskrig._backends.batch.dialects import htcondor, lsf, pbs, slurm
from daskrig._events import ClusterFailed, JobState, Notice, Running, WorkerSampled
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
    site.run(2000, doom(site, chance, states, ages))
    [failure] = site.seen(ClusterFailed)
    assert "Sim job " in failure.message
    assert site.logs_shown[-1] in {job.name for job in site.jobs.values()}
    assert len(site.jobs) <= 10 * workers
    assert site.live == []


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
