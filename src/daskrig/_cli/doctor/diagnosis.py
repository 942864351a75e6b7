"""Turn the evidence of a trial into checks. There is no I/O here."""

import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypedDict

from daskrig._backends.supervisor.messages import fix_if_final, other_versions
from daskrig._spec import Spec
from daskrig._spec.settings import kind_of
from daskrig._units import count_text, time_text
from daskrig._worker.protocol import UNREACHABLE

_PROBE_CHECKS = ("accepted", "started", "prologue", "python", "versions", "route", "folders")
_WITH_PROBE = (*_PROBE_CHECKS, "setup", "work")
_WITHOUT_PROBE = ("started", "versions", "setup", "work")
_SAME_VERSIONS = "Set `python` to an interpreter with the driver's versions, or install them."


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str = ""
    fix: str = ""
    host: str = ""  # with ssh, which is checked host by host
    pool: str = ""


class Answer(TypedDict):
    """The probe's. The state of a folder or route is empty if all is well."""

    host: str
    python: str
    missing: list[str]
    versions: dict[str, str]
    runs: str
    folder: str
    scratch: tuple[str, str]
    routes: dict[str, str]


@dataclass
class Evidence:
    """How far one trial got."""

    ours: dict[str, str] = field(default_factory=dict)  # the driver's versions
    folder: str = ""  # the driver's
    interface: str = ""  # the one that the scheduler listens on
    addresses: dict[str, str] = field(default_factory=dict)  # of the interfaces offered
    job: str = ""  # our name for the probe job
    id: str = ""
    state: str = ""
    reason: str = ""
    exit_code: int | None = None
    queued_seconds: float = 0.0
    started: bool = False
    prologue_passed: bool = False
    answer: Answer | None = None
    log: str = ""  # its last lines, without the doctor's own
    connected: bool = False
    ready: bool = False
    versions: dict[str, str] = field(default_factory=dict)  # of a worker that had no probe
    worked: bool = False
    error: str = ""  # the cluster's, or why the doctor stopped waiting
    in_setup: bool = False
    run_dir: str = ""


def is_probed(spec: Spec) -> bool:
    return kind_of(spec.backend) in ("batch", "allocation", "ssh")


def diagnose(spec: Spec, seen: Evidence) -> list[Check]:
    found = _with_probe(spec, seen) if is_probed(spec) else _without_probe(spec, seen)
    if seen.in_setup and not (seen.id or seen.ready):
        found = _setup_and_work(spec, seen)
    checks = {check.name: check for check in found}
    return [checks.get(name, Check(name, "skipped")) for name in trial_checks(spec)]


def trial_checks(spec: Spec) -> tuple[str, ...]:
    return _WITH_PROBE if is_probed(spec) else _WITHOUT_PROBE


def failure(name: str, message: str, fix: str = "") -> Check:
    """Without `fix`, the message is one of daskrig's errors, which end with theirs."""
    if not fix:
        message = message.strip()
        detail, _, last = message.rpartition("\n" if "\n" in message else ". ")
        if detail:
            message = detail
            fix = last.strip()
    fix = fix.replace(", then try `daskrig doctor`", "")
    return Check(name, "failed", message, fix)


def fix_if_stuck(reason: str) -> str:
    """What to do about a pending job whose reason won't pass. Empty if it may."""
    if re.search(r"Partition(Down|Inactive)|disabled|Queue not started", reason):
        return "This queue starts no jobs now. Choose another `queue`, or ask the site why."
    if re.search(r"PartitionNodeLimit$|no machine has", reason):  # unless more machines come
        return "Waiting won't help. Ask for less, or choose another `queue`."
    return fix_if_final(reason)


def _with_probe(spec: Spec, seen: Evidence) -> Iterator[Check]:
    batch = kind_of(spec.backend) == "batch"
    if not (seen.id if batch else seen.started):
        yield failure("accepted", seen.error.removeprefix("No host can run workers.\n  "))
        return
    what = {"ssh": "logged in", "allocation": "srun started a step"}
    yield Check("accepted", "ok", what.get(spec.backend, f"job {seen.id}"))
    if not seen.started:
        yield from _not_started(spec, seen)
        return
    where = f"on {seen.answer['host']}" if seen.answer else ""
    queued = batch and seen.queued_seconds >= 1
    waited = f"after {time_text(seen.queued_seconds)} in the queue" if queued else ""
    yield Check("started", "ok", " ".join(filter(None, [where, waited])))
    if not seen.prologue_passed:
        fix = "Correct `prologue`. If it is only slow, raise `start_timeout`."
        yield failure("prologue", f"It did not finish.{_log(seen)}", fix)
        return
    yield Check("prologue", "ok", "" if spec.prologue else "none")
    if not (answer := seen.answer):
        fix = "Set `python` to an interpreter that the nodes can see, or load one in `prologue`."
        yield failure("python", f"{' '.join(spec.python)} did not run.{_log(seen)}", fix)
        return
    about = f"{answer['python']} ({answer['versions']['Python']})"
    if answer["missing"]:
        fix = "Install daskrig there, or set `python` to the interpreter that has it."
        yield failure("python", f"{about} has no {' or '.join(answer['missing'])}.", fix)
    else:
        yield Check("python", "ok", about)
    early = [
        _versions(answer["versions"], seen.ours, answer["host"]),
        _route(spec, seen, answer),
        _folders(spec, answer, seen.folder),
    ]
    yield from early
    if seen.connected or not (answer["missing"] or any(c.status == "failed" for c in early)):
        yield from _setup_and_work(spec, seen)


def _without_probe(spec: Spec, seen: Evidence) -> Iterator[Check]:
    if not (seen.ready or seen.in_setup):
        yield failure("started", seen.error)
        return
    yield Check("started", "ok")
    if seen.versions:
        yield _versions(seen.versions, seen.ours, "the cluster")
    yield from _setup_and_work(spec, seen)


def _not_started(spec: Spec, seen: Evidence) -> Iterator[Check]:
    why = f" ({seen.reason})" if seen.reason else ""
    if seen.state == "pending" or fix_if_final(seen.reason):
        detail = f"It is still pending after {time_text(seen.queued_seconds)}{why}."
        fix = "Ask for less, choose another `queue`, or raise `queue_timeout` to wait longer."
        yield failure("started", detail, fix_if_stuck(seen.reason) or fix)
    elif seen.state == "held" or " is held" in seen.error:
        fix = "Correct what the reason names: see `directives`, `account` and `runs_dir`."
        yield failure("started", f"It is held{why}.", fix)
    elif seen.state in ("cancelled", "preempted", "node_failed") and not seen.error:
        detail = f"It ended as {seen.state.replace('_', ' ')}{why}, before it ran."
        yield failure("started", detail, "Try again, or ask the site why.")
    else:
        code = "" if seen.exit_code is None else f" with exit code {seen.exit_code}"
        has_run = seen.state in ("running", "cancelled")
        how = "ran" if has_run else f"ended as {seen.state}{code}{why}"
        yield Check("started", "warning", f"It {how}.{_log(seen)}")
        detail = f"The job wrote nothing to {spec.runs_dir}: its node can't see it, or write there."
        yield failure("folders", detail, "Set `runs_dir` to a folder on a shared file system.")


def _versions(theirs: Mapping[str, str], ours: Mapping[str, str], host: str) -> Check:
    fatal, lesser = other_versions(theirs, ours, host)
    if fatal:
        return failure("versions", fatal.partition("\n")[0], _SAME_VERSIONS)
    if lesser:
        return Check("versions", "warning", lesser, f"If items fail to unpickle: {_SAME_VERSIONS}")
    shown = [name for name in ("Python", "daskrig", "distributed") if name in theirs]
    return Check("versions", "ok", ", ".join(f"{name} {theirs[name]}" for name in shown))


def _route(spec: Spec, seen: Evidence, answer: Answer) -> Check:
    def named(interface: str) -> str:
        return f"{interface} ({seen.addresses[interface]})"

    routes = answer["routes"]
    host = answer["host"]
    if seen.connected or (routes.get(seen.interface) == "" and seen.exit_code != UNREACHABLE):
        return Check("route", "ok", f"{host} reaches the driver through {named(seen.interface)}")
    gave_up = seen.exit_code == UNREACHABLE or "can't reach the driver" in seen.log
    if seen.interface not in routes and not gave_up:
        return Check("route", "skipped")
    failed = {seen.interface: "no answer"} | {name: why for name, why in routes.items() if why}
    tried = "".join(f"\n  {named(name)}: {why}" for name, why in failed.items())
    detail = f"{host} can't reach the driver through:{tried}"
    if working := [name for name in routes if name not in failed]:
        detail += f"\nIt can through {', '.join(map(named, working))}."
        return failure("route", detail, f"Set `interface: {working[0]}`.")
    firewall = "If a firewall leaves some ports open, set `ports` to them."
    other = {
        "ssh": "Otherwise run the script on one of the hosts.",
        "allocation": "Otherwise run the script on one of the job's nodes, with `sbatch`.",
        "slurm": "Otherwise run the script inside a job, with the `allocation` back end.",
    }
    inside = "Otherwise run the script inside a job (on Slurm, `allocation` does this)."
    return failure("route", detail, f"{firewall} {other.get(spec.backend, inside)}")


def _folders(spec: Spec, answer: Answer, folder: str) -> Check:
    def state(problem: str) -> str:
        return "can't see" if problem == "missing" else f"can't write ({problem}) to"

    host = answer["host"]
    (scratch, problem) = answer["scratch"]
    if problem:
        fix = "Set `scratch` to a folder that the nodes can write to."
        return failure("folders", f"{host} {state(problem)} {scratch}.", fix)
    if answer["runs"] and kind_of(spec.backend) == "batch":
        fix = "Set `runs_dir` to a folder on a shared file system."
        return failure("folders", f"{host} {state(answer['runs'])} {spec.runs_dir}.", fix)
    if answer["folder"]:
        detail = f"{host} {state(answer['folder'])} the current folder, {folder}."
        fix = "If items use its modules or files, work in a shared folder, or `Upload` them."
        return Check("folders", "warning", detail, fix)
    shared = "the current folder" if answer["runs"] else "the run folder, the current folder"
    return Check("folders", "ok", f"{shared} and {scratch} are writable")


def _setup_and_work(spec: Spec, seen: Evidence) -> Iterator[Check]:
    if seen.in_setup:
        yield failure("setup", seen.error, "Correct that step, or take it out of `setup`.")
    elif not seen.ready:
        fix = "Correct what it names. If it is only slow, raise `start_timeout`."
        yield failure("work", f"No worker became ready. {seen.error}{_log(seen)}", fix)
    else:
        yield Check("setup", "ok", count_text(len(spec.setup), "step") if spec.setup else "none")
        if seen.worked:
            yield Check("work", "ok", "a worker ran an item, and returned its result")
        else:
            fix = "The driver must reach the workers too: see `worker_interface` and `ports`."
            yield failure("work", seen.error, fix)


def _log(seen: Evidence) -> str:
    return f" Its log ends:\n{textwrap.indent(seen.log, '  ')}" if seen.log else ""
