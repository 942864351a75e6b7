"""The schedulers that tests run on, and ways to look at and disturb them from outside."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from waiting import until

from daskrig import Spec
from daskrig._backends.batch.provider import BatchProvider


@dataclass(frozen=True)
class Site:
    backend: str
    commands: tuple[str, str, str]  # submit, list, cancel
    listing: str  # prints a line, with its name, for each job that is in the queue
    stuck: dict  # settings with which a job stays queued
    why_stuck: str
    rejected: dict
    why_rejected: str
    held: dict = field(default_factory=dict)
    arrays: bool = True


SITES = {
    "slurm": Site(
        "slurm",
        ("sbatch", "squeue", "scancel"),
        "squeue -h -r -o %j",
        {"queue": "down"},
        "PartitionDown",
        {"account": "nope"},
        "Invalid account",
        {"directives": ["--hold"]},
    ),
    "sge": Site(
        "sge",
        ("qsub", "qstat", "qdel"),
        "qstat -xml -g d",
        {"queue": "down.q"},
        "disabled",
        {"queue": "short.q", "walltime": "10min"},
        "no suitable queues",
        {"directives": ["-h"]},
    ),
    "htcondor": Site(
        "htcondor",
        ("condor_submit", "condor_q", "condor_rm"),
        "condor_q -af JobBatchName",
        {"memory": "900GiB"},
        "no machine has Memory",
        {"directives": ["requirements = (("]},
        "Parse error",
        {"directives": ["hold = true"]},
    ),
    "torque": Site(
        "pbs",
        ("qsub", "qstat", "qdel"),
        "squeue -h -r -o %j",
        {"queue": "down"},
        "",
        {"queue": "nope"},
        "Invalid partition",
        arrays=False,
    ),
    "lsf": Site(
        "lsf",
        ("bsub", "bjobs", "bkill"),
        "bjobs -json -o job_name || true",
        {"queue": "down"},
        "queue is inactivated",
        {"queue": "nope"},
        "No such queue",
        {"directives": ["-H"]},
    ),
}


STRICT = {"strict": SITES["slurm"]}  # only for the tests that name it


def on(*names):
    """Run a test once for each of these sites, by default all. LSF's stand-in needs no service."""
    marks = {name: [pytest.mark.service(name)] * (name != "lsf") for name in names or SITES}
    sites = [pytest.param(name, marks=[*own, pytest.mark.slow]) for name, own in marks.items()]
    return pytest.mark.parametrize("desk", sites, indirect=True)


class Desk:
    """One user's folder at one site. Whatever it submits is cancelled when the test ends."""

    def __init__(self, name, monkeypatch):
        self.name, self.site = name, (SITES | STRICT)[name]
        # Not pytest's folder, which is closed to HTCondor's user.
        self.folder = Path(tempfile.mkdtemp(prefix="daskrig-test-"))
        self.runs = self.folder / "runs"
        self.bin = self.folder / "bin"
        for folder in (self.folder, self.runs, self.bin):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o777)
        self.notices = []
        self._providers = []
        self._drivers = []
        monkeypatch.chdir(self.folder)
        if name == "lsf":
            (state := self.folder / "lsf").mkdir()
            stand_in = [sys.executable, "-IS", Path(__file__).with_name("lsf_stand_in.py"), state]
            for command in self.site.commands:
                _program(state / command, f'exec {shlex.join(map(str, stand_in))} {command} "$@"')
            monkeypatch.setenv("PATH", f"{state}:{os.environ['PATH']}")
        self._path = os.environ["PATH"]
        monkeypatch.setenv("PATH", f"{self.bin}:{self._path}")
        self.wrap(self.site.commands[0], 'real "$@"')

    def wrap(self, command, body):
        """Put a script in front of a command. In it, `real` is the command. Calls are counted."""
        real = shutil.which(command, path=self._path)
        calls = self.folder / f"{command}.calls"
        calls.touch()
        calls.chmod(0o666)
        start = f'input=$(cat)\necho "$* $input" | tr "\\n" " " >>{calls}; echo >>{calls}\n'
        define = f'real() {{ printf "%s\\n" "$input" | {real} "$@"; }}\n'
        _program(self.bin / command, start + define + body)

    def calls(self, command):
        return (self.folder / f"{command}.calls").read_text().splitlines()

    def shell(self, command):
        variables = {**os.environ, "PATH": self._path}
        done = subprocess.run(command, shell=True, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def names(self):
        """Return the names under which this desk has submitted jobs."""
        submitted = "\n".join(self.calls(self.site.commands[0]))
        return set(re.findall(r"daskrig-[0-9a-f]{8}-\d+", submitted))

    def queued(self):
        """Count this desk's jobs that are in the queue, as the scheduler's own command sees it."""
        time.sleep(0.1)  # Tests call this in a loop, and the scheduler is shared.
        listed = re.findall(r"daskrig-[0-9a-f]{8}-\d+", self.shell(self.site.listing))
        names = self.names()
        return sum(name in names for name in listed)

    def provider(self, body="until [ -e stop ]; do sleep 0.2; done", **settings):
        """Return a provider whose jobs run `body`, by default until there is a file `stop`."""
        run_dir = self.runs / f"run{len(self._providers)}"
        for folder in (run_dir, run_dir / "jobs", run_dir / "private"):
            folder.mkdir()
            folder.chmod(0o777)
        (run_dir / "private" / "launch.json").touch()
        launcher = _program(run_dir / "launcher", f"job=$4\n{body}")
        settings = {"python": [str(launcher)], "memory": "100MiB", "walltime": "5min", **settings}
        spec = Spec.load(self.site.backend, **settings)
        self._providers.append(BatchProvider(spec, run_dir, self.notices.append))
        return self._providers[-1]

    def start(self, *arguments, **variables):
        """Start Python as this site's user, in the background."""
        python = "user-python" if self.name == "htcondor" else sys.executable
        output = self.folder / f"driver{len(self._drivers)}.txt"
        with output.open("w") as file:
            process = subprocess.Popen(
                [python, *map(str, arguments)],
                env={**os.environ, "XDG_CONFIG_HOME": str(self.folder), **variables},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                preexec_fn=_heed_signals,
            )
        process.said = output.read_text
        self._drivers.append(process)
        return process

    def settings(self, **settings):
        """Return settings for a small cluster here."""
        small = {"memory": "1GiB", "walltime": "10min", "interface": "lo", "progress": False}
        return {"backend": self.site.backend, "runs_dir": str(self.runs), **small, **settings}

    def tidy(self):
        for command in self.site.commands[1:]:
            (self.bin / command).unlink(missing_ok=True)
        for process in self._drivers:
            process.terminate()
            try:
                process.wait(60)
            except subprocess.TimeoutExpired:
                process.kill()
        (self.folder / "stop").touch()
        for provider in self._providers:
            provider.close()
        until(lambda: self.queued() == 0)  # A dead driver's jobs are cancelled from its ledger.
        shutil.rmtree(self.folder, ignore_errors=True)


def _heed_signals():
    """Undo what `nohup` or a shell's `&` did to the tests' own process."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def _program(path, body):
    new = path.with_name(f"{path.name}.new")
    new.write_text(f"#!/bin/bash\n{body}\n")
    new.chmod(0o755)
    return new.replace(path)


@pytest.fixture
def desk(request, monkeypatch):
    desk = Desk(request.param, monkeypatch)
    yield desk
    desk.tidy()
