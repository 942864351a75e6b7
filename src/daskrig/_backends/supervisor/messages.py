"""What the user is told when jobs don't become workers."""

import re
from collections.abc import Mapping

from daskrig._backends.supervisor.commands import LOG
from daskrig._backends.supervisor.job_table import Job
from daskrig._spec.messages import did_you_mean
from daskrig._system.secrets import scrubbed
from daskrig._units import count_text, size_text, time_text
from daskrig._worker.protocol import UNREACHABLE

FAILURES_IN_A_ROW = 3
_MUST_MATCH = ("daskrig", "distributed", "dask")
_NO_ROUTE_FIX = (
    "Set `interface` to a network that the nodes can reach, or `ports` to a range that the "
    "firewall allows"
)
# Reasons for waiting that last until the request changes, and the settings to change.
_FINAL_REASONS = {
    r"PartitionTimeLimit|\w+MaxWallDurationPerJobLimit": "`walltime`",
    r"MaxMemPerLimit|\w+(MaxMem\w*Per(Job|Node)|MinMemory)": "`memory`",
    r"\w+(MaxGRESPer(Job|Node)|MinGRES)": "`gpus`",
    r"(Assoc|QOS)(Max\w+Per(Job|Node)(Limit)?|Min\w+)|PartitionConfig|Can Never Run.*": (
        "`cores`, `memory`, `gpus` or `workers_per_job`"
    ),
    r"AccountNotAllowed": "`account`",
    r"QOSNotAllowed|InvalidQOS": "`qos`",
}


def fix_if_final(reason: str) -> str:
    """What to do about a pending job that can never start. Empty if it may."""
    for pattern, settings in _FINAL_REASONS.items():
        if re.fullmatch(pattern, reason):
            return f"Waiting won't help. Change {settings}, or choose another `queue`."
    return ""


def never_starts(job: Job) -> str:
    return f"{job} can never start{_why(job.reason)}.\n  {fix_if_final(job.reason)}"


def died_in_a_row(job: Job) -> str:
    if job.exit_code == UNREACHABLE:
        fix = _NO_ROUTE_FIX
    elif job.state == "expired":
        fix = "Raise `walltime`, or shorten `prologue` and `setup`"
    elif job.state == "out_of_memory":
        fix = "Raise `memory`"
    else:
        fix = "Check `python`, `prologue` and `runs_dir`, which the nodes must be able to use"
    jobs = count_text(FAILURES_IN_A_ROW, f"{job.label} job")
    return (
        f"{jobs} in a row ended before a worker connected.\n"
        f"  {_ending(job)}\n  {fix}, then try `daskrig doctor`."
    )


def wasted(job: Job, rounds: int) -> str:
    return (
        f"{job.label} jobs ended without finishing an item, {rounds} times in a row.\n"
        f"  {_ending(job)}\n"
        "  If they pass a limit, raise `memory` or `walltime`. If they are pre-empted, choose "
        "another `queue`, or make the items shorter."
    )


def pausing_after(failure: str, seconds: float) -> str:
    cause = scrubbed(failure).replace(LOG, "").partition("\n")[0].rstrip(".:")
    return f"pausing for {time_text(seconds)}, as the last try failed too: {cause}"


def scale_call(pool: str) -> str:
    return f"`cluster.scale(1, pool={pool!r})`" if pool else "`cluster.scale(1)`"


def no_workers_allowed(pool: str) -> str:
    whose = "the pool's" if pool else "the cluster's"
    return (
        f"Work is waiting, but {whose} `workers` is 0, so none will come. "
        f'Call {scale_call(pool)}, or give a range such as `workers="0-4"`.'
    )


def no_route(job: Job) -> str:
    return (
        f"No job has reached the driver.\n  {_ending(job)}\n"
        f"  {_NO_ROUTE_FIX}, then try `daskrig doctor`."
    )


def no_route_from_one(job: Job) -> str:
    return f"{_ending(job)}\n  Another job will take its place."


def no_worker_started(job: Job, problem: str) -> str:
    where = f" on {job.node}" if job.node else ""
    return (
        f"No worker could start, {FAILURES_IN_A_ROW} times in a row. The last{where}:\n"
        f"  {problem.rstrip()}\n  Correct that, then try `daskrig doctor`."
    )


def not_submitted(error: Exception) -> str:
    return f"Jobs can't be submitted: {error!r}\n  Correct that, then try `daskrig doctor`."


def held(job: Job, reason: str) -> str:
    return (
        f"{job} is held, and will not start: "
        f"{reason.rstrip('.') or 'no reason is given'}.\n"
        "  Correct what the reason names, or what holds it, then try `daskrig doctor`."
    )


def never_connected(job: Job, seconds: float) -> str:
    return (
        f"{job} has run for {time_text(seconds)} without connecting.{LOG}"
        "\n  If it is only slow, raise `start_timeout`. Otherwise try `daskrig doctor`."
    )


def slow_to_set_up(job: Job, seconds: float) -> str:
    return (
        f"{job} connected {time_text(seconds)} ago, and none of its "
        "workers is ready yet.\n  Still waiting. If `setup` should be done by now, see "
        "`daskrig logs`."
    )


def still_pending(job: Job, seconds: float, reason: str) -> str:
    return (
        f"{job} is still pending after {time_text(seconds)}{_why(reason)}.\n"
        "  Ask for less, choose another `queue`, or raise `queue_timeout`."
    )


def too_large(memory: int, rejection: str) -> str:
    return (
        f"An item needs a worker with {size_text(memory)}. Lower `max_memory` if the site has none."
        f"\n  {rejection}"
    )


def other_versions(
    theirs: Mapping[str, str], ours: Mapping[str, str], host: str
) -> tuple[str, str]:
    """Describe a node's fatal differences from the driver, and the others. Either may be empty."""
    fatal: list[str] = []
    lesser: list[str] = []
    for name, version in ours.items():
        if (other := theirs.get(name, version)) != version:
            # Functions travel as bytecode, which changes with Python's minor version.
            minor = name == "Python" and other.split(".")[:2] != version.split(".")[:2]
            (fatal if minor or name in _MUST_MATCH else lesser).append(
                f"{name} {other} (the driver has {version})"
            )
    error = (
        f"Workers on {host} can't work with this driver: they have {', '.join(fatal)}.\n"
        "  Set `python` to an interpreter with the driver's versions."
    )
    return error if fatal else "", f"Workers on {host} have {', '.join(lesser)}." if lesser else ""


def _ending(job: Job) -> str:
    how = "" if job.state == "gone" else f" as {job.state.replace('_', ' ')}"
    code = "" if job.exit_code is None else f" with exit code {job.exit_code}"
    return f"{job} ended{how}{code}{_why(job.reason)}.{LOG}"


def _why(reason: str) -> str:
    return f" ({reason})" if reason else ""


def task_too_long(key: str) -> str:
    return (
        f"The Dask task {key} needs longer than the walltime: it has run for most of a job, which "
        "is ending. It will fail with `KilledWorker`. Raise `walltime`, or split the task."
    )


def no_such_resources(wanted: Mapping[str, float], pools: Mapping[str, Mapping[str, float]]) -> str:
    """`pools` has the resources of one worker of each pool."""
    known = {name for has in pools.values() for name in has}
    fix = "No one kind of worker has them all. Give them to one pool, in `resources`."
    for name, amount in wanted.items():
        most = max(has.get(name, 0) for has in pools.values())
        if name not in known:
            fix = did_you_mean(name, known).strip()
            fix = fix or f"Define a pool {name!r}, or give the workers that in `resources`."
        elif most < amount:
            setting = "that pool's `threads`" if name in pools else "it in `resources`"
            fix = f"A worker has {most:g} of {name!r}. Ask for no more, or raise {setting}."
    return f"A Dask task asks for the resources {dict(wanted)}, which no worker will have.\n  {fix}"
