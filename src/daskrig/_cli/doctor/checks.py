"""The checks in order: the settings, this machine, and then one trial for each kind of node."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from datetime import timedelta

from daskrig._backends.batch import dialects
from daskrig._backends.batch.scheduler import BatchScheduler
from daskrig._backends.batch.script import job_of, settings_of
from daskrig._backends.hosts import allocation, ssh
from daskrig._backends.supervisor.provider import TryLater
from daskrig._cli.doctor.diagnosis import Check, diagnose, failure, is_probed, trial_checks
from daskrig._cli.doctor.trial import listen_interface, run_trial
from daskrig._errors import DaskrigError
from daskrig._spec import Spec, explain, notices, pool_specs
from daskrig._worker import probe

_SHORT = timedelta(minutes=15)


def run_checks(spec: Spec, say: Callable[[str], None]) -> Iterator[Check]:
    """`say` is told what is being waited for."""
    first = [_settings(spec)]
    if is_probed(spec):
        first.append(_commands(spec))
    yield from first
    if any(check.status == "failed" for check in first):
        yield from (Check(name, "skipped") for name in trial_checks(spec))
        return
    for pool, own in {"": spec, **(pool_specs(spec) if is_probed(spec) else {})}.items():
        yield from (dataclasses.replace(check, pool=pool) for check in _trials(own, say))
    yield from _unchecked_scheduler(spec)


def _trials(spec: Spec, say: Callable[[str], None]) -> Iterator[Check]:
    small = _smallest(Spec.load(spec, pools=None))
    for host in dict.fromkeys(spec.hosts) if spec.backend == "ssh" else [""]:
        seen = run_trial(Spec.load(small, hosts=[host]) if host else small, say)
        for check in diagnose(spec, seen):
            yield dataclasses.replace(check, host=host)


def _unchecked_scheduler(spec: Spec) -> Iterator[Check]:
    """Only name it: a job costs the user's allowance, and nobody asked for one."""
    if any(row.name == "backend" and row.origin != "default" for row in explain(spec)):
        return
    for backend in dialects.installed()[:1]:
        command = dialects.COMMANDS[backend]
        detail = f"`{command}` is here, but no back end is chosen: work runs on this machine."
        fix = f"Run `daskrig doctor {backend}` to try a job, or `daskrig init` to write a profile."
        yield Check("scheduler", "warning", detail, fix)


def _settings(spec: Spec) -> Check:
    try:
        if spec.backend == "ssh":
            ssh.require_hosts(spec)
        if spec.backend == "allocation":
            allocation.enclosing_job(os.environ)
        if is_probed(spec):
            listen_interface(spec)
    except DaskrigError as error:
        return failure("settings", str(error))
    if problem := probe.folder_state(str(spec.runs_dir), create=True):
        fix = "Set `runs_dir` to a folder of yours"
        problem = f"{spec.runs_dir} can't be written: {problem}."
        if is_probed(spec):
            return failure("settings", problem, f"{fix} that the compute nodes can see.")
        return Check("settings", "warning", f"{problem} Runs go to a temporary folder. {fix}.")
    if remarks := notices(spec):
        return Check("settings", "warning", "\n".join(remarks))
    return Check("settings", "ok", f"the back end is {spec.backend}")


def _commands(spec: Spec) -> Check:
    try:
        if spec.backend == "ssh":
            ssh.require_command()
            return Check("commands", "ok", "ssh")
        if spec.backend == "allocation":
            allocation.require_commands()
            return Check("commands", "ok", "srun, scontrol")
        scheduler = BatchScheduler(settings_of(spec))
        scheduler.require_commands()
        scheduler.find(["daskrig-doctor"])
    except TryLater as error:
        return failure("commands", str(error), "Try again later, or ask the site.")
    except DaskrigError as error:
        return failure("commands", str(error))
    return Check("commands", "ok", f"{scheduler.dialect.label} answers")


def _smallest(spec: Spec) -> Spec:
    """One job, which asks for less than the profile only where no mistake can hide in that."""
    small = Spec.load(spec, progress=False, dashboard=False, idle_timeout=None, rate=None)
    if spec.backend == "attach" or (spec.backend == "gateway" and (spec.name or spec.reuse)):
        return small  # it is somebody's, and keeps its size
    small = Spec.load(small, workers=1)
    if is_probed(spec) and (interface := listen_interface(spec)):
        small = Spec.load(small, interface=interface)
    job = job_of(spec, spec.memory or 0)
    if spec.backend == "slurm" and not BatchScheduler(settings_of(spec)).try_out(job):
        short = f"{min(spec.walltime, _SHORT).total_seconds():.0f}s"
        small = Spec.load(small, workers_per_job=1, walltime=short)
    return small
