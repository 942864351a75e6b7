"""The allocation back end, inside real Slurm jobs."""

import json
import subprocess
import sys
import textwrap

import pytest
from own_slurm import own_slurm
from waiting import is_running, until

import daskrig
from daskrig._backends.hosts.allocation import Node, expand, parse_job, workers_per_step

START = """
import json, os, signal, subprocess, sys, time
import daskrig

def say(*values):
    with open("said", "a") as file:
        print(json.dumps(values), file=file)

def steps():
    command = ["squeue", "-hs", "-j", os.environ["SLURM_JOB_ID"], "-o", "%j"]
    return subprocess.check_output(command, text=True).split().count("daskrig")

def Cluster(**settings):
    return daskrig.Cluster("allocation", interface="lo", progress=False, **settings)
"""


def in_job(folder, command, code):
    """Return what the script said. `command` takes a shell line as its last word."""
    (folder / "script.py").write_text(START + textwrap.dedent(code))
    line = f"{sys.executable} script.py >errors 2>&1"
    done = subprocess.run([*command.split(), line], cwd=folder, capture_output=True, timeout=170)
    assert (folder / "said").exists(), done.stderr.decode() + (folder / "errors").read_text()
    print((folder / "errors").read_text())
    return [json.loads(line) for line in (folder / "said").read_text().splitlines()]


@pytest.fixture
def two_nodes():
    with own_slurm(cores=(1, 2)):
        yield


@pytest.mark.slow
@pytest.mark.service("slurm")
def test_workers_fill_the_nodes_of_a_batch_job_and_share_out_their_memory(tmp_path, two_nodes):
    code = """
        def look(dask_worker):
            limit = dask_worker.memory_manager.memory_limit
            return os.environ["SLURM_JOB_ID"], os.environ["SLURMD_NODENAME"], limit, os.getpid()

        with Cluster() as cluster:
            cluster.wait()
            say(os.environ["SLURM_JOB_ID"], steps(), *cluster.client.run(look).values())
            say(sum(cluster.map(abs, range(-9, 0))), len(list(cluster.run_dir.glob("workers/j*"))))
        say(steps())
    """
    sbatch = "sbatch --wait --nodes=2 --ntasks=3 --mem=1000M --time=5 --wrap"
    (job, steps, *workers), results, after = in_job(tmp_path, sbatch, code)
    assert (steps, results, after) == (3, [45, 3], [0])
    assert [worker[0] for worker in workers] == [job] * 3
    shares = sorted((worker[1], worker[2] / 2**20) for worker in workers)
    assert shares == [("n1", 900), ("n2", 450), ("n2", 450)]
    assert not any(is_running(worker[3]) for worker in workers)


@pytest.mark.slow
@pytest.mark.service("slurm")
def test_a_driver_that_is_itself_a_step_gets_what_fits_and_replaces_a_cancelled_step(tmp_path):
    code = """
        try:
            Cluster(threads=5)
        except daskrig.ConfigError as error:
            say(str(error))
        with Cluster(memory="600MiB") as cluster:
            cluster.wait()
            say(cluster.spec.workers, steps())
            first = cluster.submit(os.getenv, "SLURM_STEP_ID").result()
            step = f"{os.environ['SLURM_JOB_ID']}.{first}"

            def item():
                if os.environ["SLURM_STEP_ID"] == first:
                    subprocess.run(["scancel", step])
                    time.sleep(1000)
                return "rerun"

            say(cluster.submit(item).result())
    """
    srun = "srun --ntasks=1 --cpus-per-task=4 --mem=1000M --time=5 bash -c"
    [refusal], size, rerun = in_job(tmp_path, srun, code)
    assert "needs 5 cores" in refusal
    assert "has 4 cores, 1000 MiB" in refusal
    assert (size, rerun) == ([1, 1], ["rerun"])


@pytest.mark.slow
@pytest.mark.service("slurm")
def test_work_stops_at_the_time_limit_and_says_so(tmp_path):
    code = """
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        finished = 0
        try:
            with Cluster() as cluster:
                for outcome in cluster.stream(time.sleep, [0.5] * 1000):
                    assert (outcome.error, outcome.attempts) == (None, 1)
                    finished += 1
        except daskrig.StartupError as error:
            say(finished, str(error), (cluster.run_dir / "events.jsonl").read_text())
    """
    [[finished, message, record]] = in_job(tmp_path, "salloc -n1 --time=1 bash -c", code)
    assert finished
    assert "has reached its time limit" in message
    assert "walltime is nearly over" in record


@pytest.mark.slow
@pytest.mark.service("slurm")
def test_a_killed_driver_leaves_no_step_in_a_job_that_goes_on(tmp_path):
    code = """
        if not os.fork():
            cluster = Cluster()
            say(cluster.submit(os.getpid).result(), steps())
            os.kill(os.getpid(), signal.SIGKILL)
        os.wait()
        deadline = time.monotonic() + 60
        while steps() and time.monotonic() < deadline:
            time.sleep(0.2)
        say(steps())
    """
    [worker, before], after = in_job(tmp_path, "salloc -n1 --time=5 bash -c", code)
    assert (before, after) == (1, [0])
    until(lambda: not is_running(worker))


@pytest.mark.slow
@pytest.mark.service("strict")
def test_a_job_without_hyperthreads_gets_a_worker_for_each_core(tmp_path):
    code = """
        with Cluster() as cluster:
            say(cluster.spec.workers, cluster.map(abs, [-1]))
    """
    sbatch = "sbatch --wait --ntasks=2 --hint=nomultithread --time=5 --wrap"
    assert in_job(tmp_path, sbatch, code) == [[2, [1]]]


@pytest.mark.service("slurm")
def test_a_job_that_slurm_does_not_know_is_an_error(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "9999999")
    with pytest.raises(daskrig.StartupError, match=r"job 9999999: .*Invalid job id"):
        daskrig.Cluster("allocation", interface="lo")


def test_outside_a_job_the_error_says_what_to_do(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    with pytest.raises(daskrig.ConfigError, match="`sbatch` or `salloc`"):
        daskrig.Cluster("allocation")


def test_unequal_nodes_with_gpus_are_read_from_the_right_job_of_an_array():
    text = textwrap.dedent("""\
        JobId=71 ArrayJobId=70 ArrayTaskId=1 JobName=a
           JobState=RUNNING Reason=None Dependency=(null)
             Nodes=other CPU_IDs=0 Mem=1 GRES=

        JobId=70 ArrayJobId=70 ArrayTaskId=2 JobName=a
           JobState=RUNNING Reason=None Dependency=(null)
           RunTime=00:10:00 TimeLimit=1-00:00:00 TimeMin=N/A
           NumNodes=3 NumCPUs=20 NumTasks=20 CPUs/Task=1 ReqB:S:C:T=0:0:*:*
             Nodes=gpu[09-10] CPU_IDs=0-3,8-11 Mem=4096 GRES=gpu:a100:2(IDX:0,2),gpu:1(IDX:3)
             Nodes=cpu7 CPU_IDs=4-7 Mem=0 GRES=
    """)
    grant = parse_job(text, "70")
    assert grant.seconds_left == 86400 - 600
    gpu_nodes = [Node(name, 8, 2**32, 3) for name in ("gpu09", "gpu10")]
    assert grant.nodes == (*gpu_nodes, Node("cpu7", 4, 0, 0))
    assert parse_job(text.replace("1-00:00:00", "UNLIMITED"), "70").seconds_left is None
    assert gpu_nodes[0].room(daskrig.Spec.load("allocation", workers=1, gpus=1)) == 3


@pytest.mark.service("slurm")
@pytest.mark.parametrize("names", ["a", "gpu[08-11,13],b7", "r[1-2]n[9-10]", "a-b[098-101],c[1,5]"])
def test_lists_of_nodes_mean_what_they_do_to_slurm(names):
    theirs = subprocess.check_output(["scontrol", "show", "hostnames", names], text=True)
    assert expand(names) == theirs.split()


def test_a_large_allocation_needs_few_steps_and_gets_exactly_its_workers():
    assert workers_per_step([32, 32], 64, 64) == 1
    assert workers_per_step([128] * 10, 1280, 1280) == 32
    assert workers_per_step([128] * 100, 0, 12800) == 128
    assert workers_per_step([128] * 4, 500, 500) == 4
