"""Whatever a scheduler prints, or a ledger holds, the only failure is a clear one."""

import json
import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transcripts import said

from daskrig import ConfigError, DaskrigError, Spec, StartupError
from daskrig._backends.batch.dialect import JobRequest, Settings
from daskrig._backends.batch.ledger import Ledger
from daskrig._backends.batch.scheduler import BatchScheduler, Refused
from daskrig._backends.batch.watchdog import sweep
from daskrig._backends.hosts.allocation import Srun, enclosing_job
from daskrig._backends.supervisor.provider import TryLater
from daskrig._system import commands

JOB, ARRAY = (JobRequest("n", "a.sh", 1, 0, 2**30, 60, count=count) for count in (1, 2))
LSF_RECORD = {"JOBID": "7", "JOBINDEX": "2", "JOB_NAME": "n[2]", "STAT": "RUN", "EXIT_CODE": "3"}
LSF_RECORD |= {"RUN_TIME": "00:01:00", "RUNTIMELIMIT": "01:00:00", "FIRST_HOST": "vm"}
CONDOR_AD = {"ClusterId": 7, "ProcId": 0, "DaskrigName": "n", "JobStatus": 4, "ExitCode": 3}
CONDOR_AD |= {"RemoteHost": "slot1@vm", "HoldReason": "why"}
PBS_JOB = said("openpbs", "qstat -f 10.vm").replace("sample", "n")
SGE_QUEUE = re.sub("<JB_name>[^<]*", "<JB_name>n", said("sge", "qstat -xml"))
SGE_HISTORY = re.sub(r"jobname .*", "jobname  n", said("sge", "qacct -j 13", "timed-out"))
# What each prints of a job named "n": when it is submitted, listed, or asked about.
SAMPLES = {
    "slurm": [
        "812;rig\n",
        "1_2|n|RUNNING|0|1-01:00:00|vm|q|None|\n3|n|FAILED|768|0:00|vm|q|None|\n",
    ],
    "pbs": ["7[].vm\n", PBS_JOB, PBS_JOB.replace("state = R", "state = F\n    Exit_status = 3")],
    "lsf": ["Job <77> is submitted", json.dumps({"RECORDS": [LSF_RECORD]})],
    "sge": ["14.1-2:1\n", SGE_QUEUE, SGE_HISTORY, said("sge", "qstat -j 17")],
    "htcondor": [
        "6.0 - 6.1\n",
        json.dumps([CONDOR_AD]),
        said("htcondor", "condor_q -better-analyze 8.0"),
    ],
}
ALLOCATION = """JobId=70 JobName=a
   JobState=RUNNING Reason=None
   RunTime=00:10:00 TimeLimit=1-00:00:00 TimeMin=N/A
     Nodes=gpu[09-10],r[1-2]n[1-2] CPU_IDs=0-3,8 Mem=4096 GRES=gpu:a100:2(IDX:0,2)
"""
LEDGER = """{"version": 1, "settings": {"backend": "slurm", "cancel_args": ["-v"]}, "host": "h"}
{"name": "n"}
{"name": "n", "ids": ["1_2", "3"]}
"""
PIECES = st.sampled_from(
    [
        *("", "null", "7", "[]", "{}", '"x"', '["x", 1]', "NaN", "-1", "²", "9" * 12, "9" * 400),
        *("\x1b[2J", "\\u001b[2J", "\\u0000", "\n", *"|:-,[]{}<>&= "),
    ]
)


@st.composite
def damaged(draw, samples):
    """Replace a few of a sample's words, and perhaps cut it short."""
    parts = re.findall(r'"[^"\n]*"|\w+|\W', draw(st.sampled_from(samples)))
    words = [at for at, part in enumerate(parts) if not part.isspace()]
    for at, piece in draw(st.lists(st.tuples(st.sampled_from(words), PIECES), max_size=3)):
        parts[at] = piece
    return "".join(parts[: draw(st.none() | st.integers(0, len(parts)))])


def answer(patch, text, code=0):
    def run(command, *_):
        assert all(isinstance(word, str) for word in command)
        return commands.Reply(command[0], code, text, "")

    patch.setattr(commands, "run", run)


def is_harmless(text):
    return not re.search(r"[\x00-\x08\x0b-\x1f]", text)


def scheduler_of(backend, patch, version=""):
    answer(patch, version)
    patch.setattr(Path, "write_bytes", lambda *_: None)  # the job script
    patch.setattr(Path, "chmod", lambda *_: None)
    return BatchScheduler(Settings(backend), Path("/"))


@pytest.mark.parametrize("backend", SAMPLES)
def test_the_samples_are_read_when_they_are_whole(backend, monkeypatch):
    scheduler = scheduler_of(backend, monkeypatch)
    answer(monkeypatch, SAMPLES[backend][1])
    assert scheduler.find(["n"])


@pytest.mark.parametrize(
    ("backend", "version"), [*((name, "") for name in SAMPLES), ("pbs", "Version: 6.1")]
)
@settings(max_examples=60)
@given(data=st.data())
def test_any_answer_is_read_or_means_later(backend, version, data):
    with pytest.MonkeyPatch.context() as patch:
        scheduler = scheduler_of(backend, patch, version)
        answer(patch, data.draw(damaged(SAMPLES[backend])), data.draw(st.sampled_from([0, 0, 1])))
        jobs, words = scheduler.history(["n"], ["1"]), [scheduler.reason("1"), scheduler.check(JOB)]
        try:
            jobs += scheduler.find(["n"])
        except TryLater as error:
            words.append(str(error))
        for job in (JOB, ARRAY):
            try:
                assert len(set(scheduler.submit(job, ""))) == job.count
            except (TryLater, Refused) as error:
                words.append(str(error))
    for job in jobs:
        assert isinstance(job.exit_code, int | None)
        assert isinstance(job.seconds_left, float | None)
        words += [job.id, job.reason, job.node]
    assert all(map(is_harmless, words))


@pytest.mark.parametrize(
    ("backend", "text"),
    [
        ("lsf", json.dumps({"RECORDS": [LSF_RECORD | {"JOB_NAME": None}]})),
        ("lsf", json.dumps({"RECORDS": None})),
        ("htcondor", "[7]"),
        ("slurm", f"1|n|RUNNING|0|{'9' * 400}:00|vm|q|None|"),
    ],
    ids=range(4),
)
def test_an_answer_of_the_wrong_shape_means_later(backend, text, monkeypatch):
    scheduler = scheduler_of(backend, monkeypatch)
    answer(monkeypatch, text)
    with pytest.raises(TryLater, match="answer can't be read"):
        scheduler.find(["n"])


@given(damaged([LEDGER]))
@example(LEDGER.replace('["1_2", "3"]', "7"))
@example(LEDGER.replace('["-v"]', "null"))
def test_any_ledger_is_swept_or_an_error(tmp_path_factory, text):
    (run_dir := tmp_path_factory.getbasetemp() / "damaged").mkdir(exist_ok=True)
    Ledger(run_dir).path.write_text(text)
    with pytest.MonkeyPatch.context() as patch, suppress(DaskrigError):
        answer(patch, SAMPLES["slurm"][1])
        assert sweep(run_dir) in ([], ["1_2"])


def test_a_ledger_that_lost_its_first_line_is_kept_and_names_its_jobs(tmp_path):
    (ledger := Ledger(tmp_path)).path.write_text(LEDGER[1:])
    with pytest.raises(DaskrigError, match="Cancel any with a name like 'n'"):
        sweep(tmp_path)
    assert ledger.path.exists()


@given(damaged([ALLOCATION]))
@example(ALLOCATION.replace("09-10", "09-x"))
@example(ALLOCATION.replace("09-10", "09-999999999999"))
@example(ALLOCATION.replace("1-00", "9" * 400))
def test_any_description_of_an_allocation_is_read_or_an_error(text):
    with pytest.MonkeyPatch.context() as patch, suppress(StartupError):
        answer(patch, text)
        srun = Srun("70", ())
        assert all(node.cores >= 0 for node in srun.nodes.values())
        assert isinstance(srun.seconds_left(), float | None)


@given(damaged(["70", "70_1", "70+1"]))
def test_any_job_id_is_a_number_or_an_error(text):
    with suppress(ConfigError):
        assert re.fullmatch("[0-9]+", enclosing_job({"SLURM_JOB_ID": text}))


@given(damaged(["ada, me@gpu2 node-7,[::1]"]))
def test_any_list_of_hosts_holds_single_words_that_are_no_options(text):
    with suppress(ConfigError):
        for host in Spec.load("ssh", hosts=text).hosts:
            assert re.fullmatch(r"[^-\s]\S*", host)
            assert is_harmless(host)
