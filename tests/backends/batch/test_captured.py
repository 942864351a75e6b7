"""The parsers, on what real schedulers printed."""

import json
import re

import pytest
from transcripts import captured, said

from daskrig import StartupError
from daskrig._backends.batch.dialect import JobRequest, Settings
from daskrig._backends.batch.dialects import dialect_for

JOB = JobRequest("daskrig-0-1", "a.sh", cores=1, gpus=0, memory=2**30, seconds=60)
ARRAY = JobRequest("daskrig-0-1", "a.sh", cores=1, gpus=0, memory=2**30, seconds=60, count=2)
SLURM, PBS, SGE, CONDOR, LSF = (
    dialect_for(Settings(name)) for name in ("slurm", "pbs", "sge", "htcondor", "lsf")
)
TORQUE = PBS.for_version("Version: 6.1.3\nCommit: 0")


def as_text(text):
    """Turn `qstat -F json` into the layout of `qstat -f`, which the same transcript shows."""
    blocks = []
    for id, job in json.loads(text)["Jobs"].items():
        flat = {}
        for key, value in job.items():
            nested = isinstance(value, dict)
            flat |= {f"{key}.{k}": v for k, v in value.items()} if nested else {key: value}
        blocks.append(f"Job Id: {id}\n" + "".join(f"    {k} = {v}\n" for k, v in flat.items()))
    return "\n".join(blocks)


def test_pbs_reads_a_running_job():
    [row] = PBS.parse_queue(said("openpbs", "qstat -f 10.vm"))
    assert (row["id"], row["name"], row["state"], row["node"]) == (
        "10.vm",
        "sample",
        "running",
        "vm",
    )
    assert PBS.parse_queue(as_text(said("openpbs", "qstat -x -f -F json 10.vm"))) == [row]


@pytest.mark.parametrize(
    ("heading", "id", "state", "reason", "code"),
    [
        ("pending-queue", 11, "pending", "Queue not started.", None),
        ("pending-forever", 12, "pending", "Can Never Run: Insufficient amount", None),
        ("held", 15, "held", "", None),
        ("failed", 13, "failed", "", 3),
        ("timed-out", 9, "expired", "", None),
        ("cancelled-while-running", 10, "cancelled", "", None),
        ("cancelled-while-pending", 11, "cancelled", "", None),
    ],
)
def test_pbs_tells_every_state_apart(heading, id, state, reason, code):
    [row] = PBS.parse_history(as_text(said("openpbs", f"qstat -x -f -F json {id}.vm", heading)))
    assert (row["id"], row["state"], row.get("exit_code")) == (f"{id}.vm", state, code)
    assert row.get("reason", "").startswith(reason)


def test_pbs_finished_and_unknown_jobs_are_no_outage():
    failed = [e for e in captured("openpbs") if e[1].startswith("qstat") and e[4]]
    assert len(failed) > 5
    assert all(PBS.answered(code, errors) for *_, errors, code in failed)
    assert not PBS.answered(153, "qstat: Unknown Job Id 1.vm\nqstat: cannot connect to server vm")
    assert not PBS.answered(1, "")


def test_pbs_joins_folded_lines_and_lists_an_array_by_its_jobs():
    text = (
        "Job Id: 7[].vm\n    Job_Name = n\n    job_state = B\n\n"
        "Job Id: 7[1].vm.example\n    Job_Name = n\n    job_state = R\n"
        "    resources_used.walltime = 00:10:00\n    Resource_List.walltime = 100:00:00\n\n"
        "Job Id: 7[2].vm\n    Job_Name = n\n    job_state = Q\n"
        "    comment = Not Running: Insufficient amount of reso\n\turce: ncpus\n"
    )
    first, second = PBS.parse_queue(text)
    assert PBS.parse_submitted(ARRAY, "7[].vm\n") == ["7[1].vm", "7[2].vm"]
    assert [PBS.short_id(first["id"]), PBS.short_id(second["id"])] == ["7[1]", "7[2]"]
    assert first["seconds_left"] == 100 * 3600 - 600
    assert second["reason"] == "Insufficient amount of resource: ncpus"


def test_pbs_gives_the_jobs_of_an_array_its_hold_but_not_its_start_as_a_reason():
    def job_of_array(state, comment):
        [row] = PBS.parse_queue(
            f"Job Id: 7[].vm\n    Job_Name = n\n    job_state = {state}\n\n"
            f"Job Id: 7[1].vm\n    Job_Name = n\n    job_state = Q\n    comment = {comment}\n"
        )
        return row["state"], row["reason"]

    assert PBS.queue_command(["n"], ["7[1].a", "7[2].a", "8.b"])[-2:] == ["7[].a", "8.b"]
    assert job_of_array("H", "") == ("held", "")
    assert job_of_array("B", "Job Array Began at Fri Dec 25 at 10:05") == ("pending", "")


def test_memory_kills_are_read_as_such():
    [row] = PBS.parse_history("Job Id: 7.vm\n    job_state = F\n    Exit_status = -27\n")
    [ad] = CONDOR.parse_history(
        '[{"ClusterId": 1, "ProcId": 0, "JobStatus": 3, "LastHoldReasonCode": 34}]'
    )
    assert row["state"] == ad["state"] == "out_of_memory"


def test_lsf_finds_its_answer_among_a_sites_own_text():
    record = '{"JOBID": "7", "JOB_NAME": "n", "STAT": "RUN"}'
    [row] = LSF.parse_queue(f'Quota {{low}}\n{{\n "RECORDS": [{record}]}}\nGoodbye\n')
    assert (row["id"], row["state"]) == ("7", "running")


def test_slurm_follows_the_cluster_and_the_key_that_variables_name(monkeypatch):
    monkeypatch.setenv("SBATCH_CLUSTERS", "other")
    assert "--clusters=other" in SLURM.cancel_command(["1"])
    assert SLURM.environment({"SLURM_SACK_KEY": "k", "SLURM_NTASKS": "2"}) == {
        "SLURM_SACK_KEY": "k"
    }


def test_torque_knows_the_jobs_of_an_array_by_the_arrays_name():
    text = (
        "Job Id: 7[2].vm\n    Job_Name = daskrig-0-1-2\n    job_state = C\n    exit_status = -11\n"
    )
    [row] = TORQUE.parse_queue(text)
    assert (row["name"], row["state"]) == ("daskrig-0-1", "expired")


def test_the_kind_of_pbs_is_told_from_its_version():
    assert PBS.for_version(said("openpbs", "qstat --version")) is PBS
    assert PBS.for_version("qstat: No such file or directory") is PBS
    assert TORQUE.label == "Torque"
    with pytest.raises(StartupError, match="belongs to Grid Engine"):
        PBS.for_version("SGE 8.1.9\nusage: qstat [options]")


@pytest.mark.parametrize(
    ("dialect", "file", "program"),
    [
        (SLURM, "slurm-submit", "sbatch"),
        (PBS, "openpbs", "qsub"),
        (SGE, "sge", "qsub"),
        (CONDOR, "htcondor", "condor_submit"),
    ],
)
def test_no_real_rejection_is_taken_for_a_limit_or_an_outage(dialect, file, program):
    refusals = [e[3] for e in captured(file) if e[1].startswith(program) and e[4]]
    assert refusals
    for words in refusals:
        assert not re.search(f"{dialect.limit_words}|{dialect.outage_words}", words, re.I), words


@pytest.mark.parametrize(
    ("dialect", "words"),
    [
        (SLURM, "sbatch: error: QOSMaxSubmitJobPerUserLimit"),
        (SLURM, "sbatch: error: AssocMaxSubmitJobLimit"),
        (PBS, "qsub: would exceed queue generic's per-user limit"),
        (TORQUE, "qsub: submit error (Maximum number of jobs already in queue for user)"),
        (SGE, "job rejected: only 100 jobs are allowed per user (current job count: 100)"),
        (CONDOR, "Number of submitted jobs would exceed MAX_JOBS_PER_OWNER"),
        (LSF, "User <me>: Pending job threshold reached. Job not submitted."),
    ],
)
def test_a_submit_limit_is_recognised(dialect, words):
    assert re.search(dialect.limit_words, words, re.I)


def test_slurm_tells_every_state_apart():
    seen = {}
    for heading, command, output, _, code in captured("slurm-states"):
        if "-t all" in command and not code:
            id, state, reason, *_, node = output.strip().split("|")
            [row] = SLURM.parse_queue(f"CLUSTER: rig\n{id}|n|{state}|0|1:00|{node}|q|{reason}|\n")
            seen[heading] = row["state"]
    assert seen["pending"] == "pending"
    assert seen["held"] == "held"
    assert seen["running"] == "running"
    assert seen["failed-exit-3"] == seen["killed-by-signal"] == "failed"
    assert seen["cancelled-while-running"] == seen["cancelled-while-pending"] == "cancelled"
    assert seen["timed-out"] == "expired"


@pytest.mark.parametrize(("text", "code"), [("768", 3), ("3:0", 3), ("9", 137), ("0:9", 137)])
def test_slurm_exit_codes_read_as_in_the_shell(text, code):
    assert SLURM.parse_queue(f"1|n|FAILED|{text}|0:00|vm|q|None|")[0]["exit_code"] == code


def test_grid_engine_tells_every_state_apart():
    rows = SGE.parse_queue(said("sge", "qstat -xml"))
    assert [row["state"] for row in rows] == [*["running"] * 3, "pending", "pending", "held"]
    for id, heading, state, code in [
        (18, "failed", "failed", 3),
        (13, "timed-out", "expired", 137),
        (15, "cancelled", "cancelled", 137),
        (19, "Eqw", "failed", None),
    ]:
        [row] = SGE.parse_history(said("sge", f"qacct -j {id}", heading))
        assert (row["id"], row["state"], row["exit_code"]) == (str(id), state, code)


def test_grid_engine_and_htcondor_give_the_reason_that_matters():
    assert SGE.parse_reason(said("sge", "qstat -j 16")).endswith("because it is disabled")
    assert SGE.parse_reason(said("sge", "qstat -j 17")).startswith("(-l h_rt=600) cannot run")
    assert SGE.parse_reason(said("sge", "qstat -j 19")).startswith("error: can't open output")
    analysis = said("htcondor", "condor_q -better-analyze 8.0")
    assert CONDOR.parse_reason(analysis) == "no machine has Memory >= RequestMemory"


@pytest.mark.parametrize(
    ("dialect", "text", "id"),
    [
        (SLURM, "You have 300 hours left.\n812;rig\n", "812"),
        (PBS, said("openpbs", "qsub -A anything fail.sh"), "8.vm"),
        (SGE, "Note 2: quotas\n14\n", "14"),
        (LSF, "Memory is (MB): 5\nJob <77> is submitted to default queue <normal>.\n", "77"),
        (CONDOR, "6.0 - 6.0\n", "6.0"),
    ],
)
def test_a_sites_banner_is_not_taken_for_the_job_id(dialect, text, id):
    assert dialect.parse_submitted(JOB, text) == [id]
    assert dialect.parse_submitted(JOB, "Welcome to node 7\n") == []


@pytest.mark.parametrize(("word", "state"), [("REVOKED", "cancelled"), ("EXPEDITING", "pending")])
def test_slurm_takes_neither_a_revoked_nor_an_expedited_job_for_running(word, state):
    [row] = SLURM.parse_queue(f"7|n|{word}|0|1:00:00||main|None|\n")
    assert (row["state"], row["seconds_left"], row["exit_code"]) == (state, None, None)


@pytest.mark.parametrize(
    ("given", "server"),
    [
        ({"queue": "work@far.example"}, "far.example"),
        ({"directives": ["-q @far:15001"]}, "far:15001"),
        ({"queue": "work@far", "submit_args": ["-q", "other"]}, "near"),
        ({"queue": "work", "directives": ["-M me@mail.example"]}, "near"),
        ({}, "near"),
    ],
)
def test_pbs_asks_the_server_that_has_the_jobs(given, server):
    usual = {"PBS_DEFAULT": "near", "PBS_SERVER": "near"}
    assert dialect_for(Settings("pbs", **given)).environment(usual) == dict.fromkeys(usual, server)
