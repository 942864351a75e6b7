"""What the job of `daskrig submit` asks for, and whatever can be refused before it is sent."""

import math
import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from daskrig._backends.batch.dialect import Dialect, JobRequest, Settings
from daskrig._backends.batch.refusals import rejection
from daskrig._backends.batch.scheduler import BatchScheduler
from daskrig._backends.batch.script import job_of, settings_of
from daskrig._backends.supervisor.backend import bounds
from daskrig._cli.arguments import Assignments, load_spec, read_assignments
from daskrig._errors import ConfigError, StartupError
from daskrig._spec import Spec, parse_size, pool_specs
from daskrig._spec.profiles import read_profiles
from daskrig._spec.quantities import parse_walltime
from daskrig._spec.resources import job_memory
from daskrig._spec.settings import kind_of
from daskrig._spec.spec import resolution_of
from daskrig._units import count_text, size_text, time_text

T = TypeVar("T")

_MEMORY = 4 * 2**30
_MEMORY_BESIDE_WORKERS = 2 * 2**30  # Slurm books it on every node
_LEAST_MEMORY = 64 * 2**20
_SECONDS = (24 * 3600, 12 * 3600, 4 * 3600)  # tried in turn, since a refusal costs nothing


@dataclass(frozen=True)
class SubmitOptions:
    """The command's options, as typed."""

    driver_memory: str | None = None
    driver_walltime: str | None = None
    notify: str | None = None
    nodes: int | None = None


@dataclass
class Plan:
    spec: Spec
    target: str | None
    overrides: dict[str, str]  # for the command's `Cluster()`, as for `--set`
    settings: Settings | None = None
    # The first that is taken counts. With none, the command runs here.
    jobs: list[JobRequest] = field(default_factory=list)
    holds_workers: bool = False
    cluster: str = ""
    remarks: list[str] = field(default_factory=list)

    def rejection(self, dialect: Dialect, words: str) -> StartupError:
        error = rejection(dialect, words)
        flags = "--nodes, " * self.holds_workers + "--driver-memory and --driver-walltime"
        error.add_note(f"  This was the command's own job, so check {flags} too.")
        return error


def make_plan(target: str | None, assignments: Assignments, options: SubmitOptions) -> Plan:
    memory = _parse("--driver-memory", parse_size, options.driver_memory)
    walltime = _parse("--driver-walltime", parse_walltime, options.driver_walltime)
    seconds = math.ceil(walltime.total_seconds()) if walltime else None
    if memory is not None and memory < _LEAST_MEMORY:
        raise ConfigError(f"--driver-memory: {size_text(memory)} is too little. Write '4GiB'.")
    if options.notify is not None and not re.fullmatch(r"\w[\w.+@,=-]*", options.notify, re.ASCII):
        raise ConfigError(f"--notify {options.notify!r} is no address. Write name@example.org.")

    spec = load_spec(target, assignments)
    if spec.backend == "allocation" and not options.nodes:
        raise ConfigError("The allocation back end needs a job to run in. Add --nodes N.")
    _check_interface(spec)
    if spec.backend == "allocation":
        spec = load_spec(target, (*assignments, "backend=slurm"))
    if options.nodes and spec.backend != "slurm":
        raise ConfigError(
            f"--nodes works on Slurm only, and the back end is {spec.backend}. Leave it out."
        )
    profile = resolution_of(spec).profile
    overrides = read_assignments(assignments)
    plan = Plan(spec, target or (profile[0] if profile else None), overrides)
    if kind_of(spec.backend) != "batch":
        if options != SubmitOptions():
            plan.remarks.append(f"There is no job on {spec.backend}, so its options are unused.")
        if not plan.target and (name := _batch_profile()):
            plan.remarks.append(
                f"No profile was named, so no job is submitted. For one, write: daskrig submit "
                f"{name} -- ..."
            )
        return plan

    settings = settings_of(spec)
    scheduler = BatchScheduler(settings)
    scheduler.require_commands()
    plan.cluster = scheduler.dialect.cluster_name(scheduler.ask)
    if options.notify and not scheduler.dialect.mail_directives:
        raise ConfigError(
            f"daskrig can't ask {scheduler.dialect.label} for mail. Leave out --notify."
        )
    if spec.worker_interface:  # The driver is on a compute node too.
        overrides["interface"] = spec.worker_interface
    usual = math.ceil(spec.walltime.total_seconds())
    certain, most = scheduler.dialect.time_limits(scheduler.ask)
    if seconds and seconds > most:
        raise _too_long("--driver-walltime", seconds, most)
    if usual > most and not (options.nodes and seconds):
        raise _too_long("`walltime`", usual, most)

    job = JobRequest(
        name=f"daskrig-{os.urandom(4).hex()}-",
        script="",
        cores=1,
        gpus=0,
        memory=memory or _MEMORY,
        seconds=seconds or usual,
        submission="driver",
        is_driver=True,
        notify=options.notify or "",
    )
    if options.nodes:
        plan.settings = settings
        plan.jobs = [_with_workers(plan, job, options.nodes, memory or _MEMORY_BESIDE_WORKERS)]
        if words := _refusal(settings, plan.jobs[0]):
            raise plan.rejection(scheduler.dialect, words)
        return plan
    # Or a mistake in the workers' settings would show only after the driver's wait in the queue.
    for kind in (spec, *pool_specs(spec).values()):
        if words := _refusal(settings_of(kind), job_of(kind, kind.memory or 0)):
            raise rejection(scheduler.dialect, words)
    plan.settings = _without_sizes(settings, scheduler.dialect)
    longer = {int(min(each, certain)) for each in _SECONDS if not seconds}
    lengths = sorted({job.seconds, *(each for each in longer if each > usual)}, reverse=True)
    plan.jobs = [replace(job, seconds=each) for each in lengths]
    return plan


def _check_interface(spec: Spec) -> None:
    """Only this machine's interfaces can be known, and `interface` is this machine's setting.

    A driver in a job listens on `worker_interface` if that is set, and `allocation` is for compute
    nodes alone. A name that is wrong there fails the command's first `Cluster` at once.
    """
    kind = kind_of(spec.backend)
    if spec.interface and (kind == "ssh" or (kind == "batch" and not spec.worker_interface)):
        from daskrig._backends.embedded.addresses import scheduler_host  # It imports Dask.

        scheduler_host(spec)


def _batch_profile() -> str:
    """Name one of the user's own profiles that has a batch scheduler, if there is any."""
    for name in read_profiles().own_names:
        with suppress(ConfigError):
            if kind_of(load_spec(name, ()).backend) == "batch":
                return name
    return ""


def _parse(option: str, parse: Callable[[str], T], text: str | None) -> T | None:
    try:
        return None if text is None else parse(text)
    except ConfigError as error:
        raise ConfigError(f"{option}: {error}") from None


def _too_long(what: str, seconds: int, most: float) -> ConfigError:
    return ConfigError(
        f"{what} is {time_text(seconds)}, but the queue allows {time_text(most)}, so the job "
        "would never start. Lower it, or choose another `queue`."
    )


def _with_workers(plan: Plan, job: JobRequest, nodes: int, own_memory: int) -> JobRequest:
    """Size the job for the workers that were asked for. If none were, take whole nodes."""
    spec = plan.spec
    pools = pool_specs(spec).values()
    origins = resolution_of(spec).origins
    plan.holds_workers = True
    # `submit_args` are for `sbatch`, and the allocation back end would give them to `srun`.
    plan.overrides |= {"backend": "allocation", "submit_args": "[]"}
    if origins["workers"] != "default":
        workers = bounds(spec.workers)[1]
    elif origins["workers_per_job"] != "default":
        workers = nodes * spec.workers_per_job
        plan.overrides["workers"] = str(workers)
    else:
        gpus = max(kind.gpus for kind in (spec, *pools))
        return replace(job, nodes=nodes, whole_nodes=True, gpus=gpus)
    if workers < nodes:
        raise ConfigError(
            f"{count_text(workers, 'worker')} ({origins['workers']}) would leave some of {nodes} "
            "nodes idle. Ask for more, or fill whole nodes with --set workers=auto."
        )
    plan.overrides["memory"] = f"{spec.memory}B"  # or they would share the driver's too
    job = replace(job, nodes=nodes, cores=0, memory=own_memory)
    for kind, most in [(spec, workers), *((pool, bounds(pool.workers)[1]) for pool in pools)]:
        each = math.ceil(most / nodes)
        job = replace(
            job,
            cores=job.cores + each * kind.cores,
            gpus=job.gpus + each * kind.gpus,
            memory=job.memory + job_memory(each, kind.memory or 0),
        )
    return job


def _refusal(settings: Settings, job: JobRequest) -> str:
    """Return the scheduler's words, if it says already that it would never run such a job."""
    scheduler = BatchScheduler(settings)
    words = scheduler.try_out(job)
    # Slurm's trial also fails while the nodes are down, and then so does the smallest job's.
    smallest = replace(job, cores=1, gpus=0, memory=_LEAST_MEMORY, nodes=1, whole_nodes=False)
    if "not available" in words and scheduler.try_out(smallest):
        return ""
    return "" if re.search(scheduler.dialect.limit_words, words, re.IGNORECASE) else words


def _without_sizes(settings: Settings, dialect: Dialect) -> Settings:
    """A site's own options hold for every job, but the workers' GPUs and sizes don't."""
    sizes = re.compile(rf"(?<!\S)(?:{dialect.sizing_options})(?!\S)")
    lines = (sizes.sub("", line.removeprefix(dialect.prefix)) for line in settings.directives)
    return replace(
        settings,
        directives=[line.strip() for line in lines if line.strip()],
        submit_args=_without(sizes, list(settings.submit_args)),
    )


def _without(sizes: re.Pattern[str], words: list[str]) -> list[str]:
    """An option and its value may be one argument, or up to three."""
    kept: list[str] = []
    for word in words:
        kept.append(word)
        for count in (3, 2, 1):
            if sizes.fullmatch(shlex.join(kept[-count:])):
                del kept[-count:]
                break
    return kept
