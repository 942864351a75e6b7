"""`daskrig init` writes a profile that works, and changes nothing else."""

import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from sites import on

from daskrig import Spec
from daskrig._cli import main

# What a site's commands print, whatever their arguments but the first that matches.
SLURM = {
    "sbatch": {"": "Job 1 to start"},
    "sinfo": {
        "": "gpu|up|1-00:00:00|8|9000|gpu:2\ndev|up|30:00|8|9000|(null)\nold*|down|9:00|8|1|"
    },
}
PBS = {
    "qsub": {},
    "qstat": {
        "-B": "Server: vm\n    default_queue = workq",
        "-Q": "Queue: workq\n    resources_max.walltime = 00:45:00\n    enabled = True\n"
        "    started = True\n\nQueue: off\n    enabled = True\n    started = False",
    },
}
LSF = {
    "bsub": {},
    "bparams": {"": "Default Queues:  normal interactive"},
    "bqueues": {
        "": "QUEUE: normal\n 30 20 Open:Active - -\n\nDEFAULT LIMITS:\n RUNLIMIT\n 5.0 min\n\n"
        "MAXIMUM LIMITS:\n RUNLIMIT\n 20.0 min of host"
    },
}


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    def install(commands):
        for name, answers in commands.items():
            cases = "".join(f"*{word}*) echo '{text}';;\n" for word, text in answers.items())
            (tmp_path / "bin" / name).write_text(f'#!/bin/sh\ncase "$*" in\n{cases}esac\n')
            (tmp_path / "bin" / name).chmod(0o755)

    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.chdir(tmp_path)
    return install


def init(*words, status=0):
    result = CliRunner().invoke(main, ["init", *words])
    assert result.exit_code == status, result.output
    return result.output


@on("sge")
def test_on_grid_engine_the_scheduler_chooses_the_queue(desk):
    assert "# short.q: up to 2 min" in init("sge")  # This machine has several schedulers.
    assert (Spec.load("sge").backend, Spec.load("sge").queue) == ("sge", None)


@on("slurm")
def test_init_doctor_and_submit_give_a_first_result_with_no_edit(desk):
    script = "import daskrig; print(daskrig.Cluster().map(abs, [-4, -2]))"
    ours = {"DASKRIG_RUNS_DIR": str(desk.runs), "DASKRIG_INTERFACE": "lo", "DASKRIG_WORKERS": "1"}
    submit = ["submit", "hpc", "--", sys.executable, "-c", script]
    for words in (["init"], ["doctor", "hpc"], submit, ["status", "--wait"], ["logs"]):
        process = desk.start("-m", "daskrig", *words, **ours)
        assert process.wait(120) == 0, process.said()
    assert "[4, 2]" in process.said()
    assert "# short: up to 2 min" in Path("daskrig.yaml").read_text()


def refuse_accounts(desk, pattern):
    refusal = "echo 'allocation failure: Invalid account or account/partition' >&2; exit 1"
    desk.wrap("sbatch", f'[[ $input =~ --account=({pattern}) ]] || {{ {refusal}; }}; real "$@"')


@on("slurm")
def test_where_an_account_is_needed_it_names_the_users_and_the_line(desk):
    refuse_accounts(desk, "test|other")
    line = int(re.search(r"line (\d+) of daskrig.yaml. Yours are: test, other\.", init())[1])
    assert Path("daskrig.yaml").read_text().splitlines()[line - 1].startswith("    account:  #")
    refuse_accounts(desk, "other")
    init("only")
    assert (Spec.load("hpc").account, Spec.load("only").account) == (None, "other")


@on("slurm")
def test_on_a_terminal_it_asks_for_the_account(desk):
    refuse_accounts(desk, "test|other")
    ours, theirs = pty.openpty()
    os.write(ours, b"nonsense\nother\n")
    command = [sys.executable, "-m", "daskrig", "init"]
    subprocess.run(command, stdin=theirs, stdout=theirs, stderr=theirs, check=True, timeout=60)
    assert b"Which account?" in os.read(ours, 10000)
    os.close(ours)
    os.close(theirs)
    assert Spec.load("hpc").account == "other"


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        (SLURM, ("slurm", "dev", 30)),
        (PBS, ("pbs", "workq", 45)),
        (LSF, ("lsf", "normal", 20)),
        ({"condor_submit": {}}, ("htcondor", None, 60)),
    ],
)
def test_it_picks_an_open_queue_and_keeps_within_its_limit(pretend, commands, expected):
    pretend(commands)
    init()
    spec = Spec.load("hpc")
    assert (spec.backend, spec.queue, spec.walltime.total_seconds() / 60) == expected


@pytest.mark.parametrize(
    "old",
    [
        "",
        "# nothing yet",
        "default: a\nprofiles:\n  a: {workers: 2}  # mine",
        "profiles:\r\n    # first\r\n    a:\r\n        workers: 2\r\ndefault: a\r\n",
        "\ufeffprofiles:\n  a:\n    prologue: |+\n      module load é",
        "---\nProfiles:  # all\n  a: &a\n    workers: 2\n  b: *a\n...\n",
        "default: local\n",
        "profiles:\n",
    ],
)
def test_every_line_that_was_there_stays_and_means_the_same(pretend, old):
    pretend({"condor_submit": {}})
    Path("real.yaml").write_bytes(old.encode())
    Path("real.yaml").chmod(0o640)
    Path("daskrig.yaml").symlink_to("real.yaml")
    init()
    new = Path("real.yaml").read_bytes()
    assert set(old.encode().splitlines()) <= set(new.splitlines())
    assert new.count(b"\r\n") in (0, new.count(b"\n"))
    before, after = yaml.safe_load(old) or {}, yaml.safe_load(new)
    key = "Profiles" if "Profiles" in old else "profiles"
    assert after[key].pop("hpc")["backend"] == Spec.load("hpc").backend == "htcondor"
    assert after == before | {key: before.get(key) or {}}
    assert Path("real.yaml").stat().st_mode & 0o777 == 0o640
    assert "nothing was changed" in init()
    assert Path("real.yaml").read_bytes() == new


@pytest.mark.parametrize(
    ("old", "cause"), [('{"profiles": {"a": {}}}', "hpc:\n"), ("profiles:\n\ta:", "tabs")]
)
def test_a_file_that_cannot_take_the_profile_is_left_alone(pretend, old, cause):
    pretend({"condor_submit": {}})
    Path("daskrig.yaml").write_text(old)
    assert cause in init(status=2)
    assert Path("daskrig.yaml").read_text() == old


def test_a_missing_scheduler_and_a_bad_name_are_refused(pretend):
    assert "No batch scheduler" in init(status=2)
    pretend({"condor_submit": {}})
    assert "must use that back end" in init("slurm", status=2)
    assert "no good name" in init("a: b", status=2)
    assert not Path("daskrig.yaml").exists()


def test_a_scheduler_that_tells_nothing_is_not_taken_for_one_without_limits(pretend):
    pretend({"sbatch": {}, "sinfo": {}})
    assert "Slurm listed no queues" in init()


def test_a_file_that_no_run_could_use_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "daskrig.yaml"
    path.write_text("backend: slurm\n")
    result = CliRunner().invoke(main, ["init"])
    assert (result.exit_code, "belongs in a profile" in result.output) == (2, True)
    assert path.read_text() == "backend: slurm\n"
