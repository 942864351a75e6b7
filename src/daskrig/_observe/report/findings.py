"""Says how a run went, and explains each thing that went wrong."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from daskrig._events import WALLTIME_ENDED
from daskrig._observe.messages import CAUSES, item_text, one_line, running_text
from daskrig._observe.record.history import RecordedJob, RecordedWorker, RunHistory
from daskrig._observe.record.item_lines import frames
from daskrig._observe.record.schema import FailureRow
from daskrig._observe.record.status import PLANNED_ENDS
from daskrig._units import count_text, size_text, time_text

Tone = Literal["good", "warning", "bad", "live"]
_EXAMPLES = 20
_KINDS = {
    "crash": "crashed the worker",
    "memory": "ran out of memory",
    "timeout": "passed the timeout",
    "walltime": "outlasted the walltime",
    "pickle": "could not be pickled",
}
_JOB_ENDS = {
    "failed": "failed",
    "preempted": "lost out to pre-emption",
    "node_failed": "went down with the node",
    "out_of_memory": "passed the scheduler's memory limit",
    "gone": "vanished from the queue",
}


@dataclass(frozen=True)
class Finding:
    tone: Tone
    title: str
    text: str
    examples: tuple[str, ...] = ()
    more: int = 0  # examples that aren't listed
    trace: str = ""
    trace_has_cause: bool = False  # so even the short report needs it


@dataclass(frozen=True)
class Summary:
    tone: Tone
    headline: str
    done: int
    failed: int
    findings: list[Finding]


def summarize(history: RunHistory) -> Summary:
    # As in `daskrig status`, Dask's own tasks are counted apart from items.
    items = [call for call in history.calls.values() if call.kind != "dask"]
    calls = items or list(history.calls.values())
    tasks = [call for call in history.calls.values() if items and call.kind == "dask"]
    restored = sum(call.restored for call in calls)
    done = sum(call.done for call in calls)
    failed = sum(call.failed for call in calls)
    if history.run_status:  # late in a long run, it is fresher than the totals
        done = max(done, history.run_status.done)
    done += restored
    total = sum(max(call.total or 0, call.settled) for call in calls)
    noun = "Dask task" if calls and not items else "item"
    total = max(total, done + failed)
    count = f"{done:,} of {count_text(total, noun)}" if total > done else count_text(done, noun)
    outcome = f"{count} finished" + (f", {failed:,} failed" if failed else "")
    findings = [*_driver(history), *_failures(history), *_pools_jobs(history), *_workers(history)]
    findings.sort(key=lambda finding: finding.tone != "bad")
    took = time_text(history.seconds)
    tone: Tone = "bad"
    if history.state == "running":
        tone = "live"
        headline = f"Running for {took}: {outcome}"
    elif history.state == "killed":
        headline = f"Killed after {took}: {outcome}"
    elif history.errors and (not done or done < total):
        headline = f"Stopped by a {one_line(history.errors[-1].error)}: {outcome}"
    elif failed:
        left = total - done - failed
        headline = outcome + (f", {left:,} not run" if left else "")
    elif not total or not history.is_complete():
        tone = "warning"
        headline = f"Stopped early: {outcome}" if total else f"Nothing ran in {took}"
    else:
        tone = "warning" if findings else "good"
        headline = f"{'All ' if done > 1 else ''}{count} finished in {took}"
        headline += f", {restored:,} from a checkpoint" if restored else ""
    if ran := sum(call.settled for call in tasks):
        headline += f", besides {count_text(ran, 'Dask task')}"
    if raised := sum(call.failed for call in tasks):
        tone = "live" if tone == "live" else "bad"
        headline += f" ({raised:,} failed)"
    return Summary(tone, headline, done, failed, findings)


def _driver(history: RunHistory) -> Iterator[Finding]:
    distinct = {error.message.partition("\n")[0]: error for error in history.errors[-3:]}
    for first_line, error in distinct.items():
        title = one_line(error.error)
        rest = error.message.partition("\n")[2]
        yield Finding("bad", title, one_line(first_line, 500), trace=rest, trace_has_cause=True)
    running = history.run_status.running if history.run_status else []
    if history.state == "killed":
        yield Finding(
            "bad",
            "The driver ended without closing the cluster",
            f"Process {history.run.pid} on {one_line(history.run.host)} was killed, or its "
            "machine went down. `daskrig clean` cancels any jobs that it left.",
            tuple(running_text(item, "had") for item in running),
        )
    slow = tuple(running_text(item) for item in running if item.unusual)
    if history.state == "running" and slow:
        title = "Some items are taking unusually long"
        yield Finding("warning", title, "A `timeout` would stop them.", slow)
    if history.damaged:
        title = f"{count_text(history.damaged, 'line')} of the record could not be read"
        yield Finding("warning", title, "The figures leave out whatever was there.")


def _where(history: RunHistory, name: str) -> str:
    worker = history.workers.get(name)
    job = history.jobs.get(worker.job) if worker and history.has_queue else None
    places = [job and job.latest.id and f"job {job.latest.id}", worker and worker.host]
    known = ", ".join(place for place in places if place)
    return one_line(f"{name} ({known})" if known else name)


def _failures(history: RunHistory) -> Iterator[Finding]:
    """Group failures by function, kind, exception and place in the code."""
    places = {number: frames(text) for number, text in history.tracebacks.items()}
    groups: dict[tuple[str, str, str, str], list[FailureRow]] = defaultdict(list)
    for failure in history.failures:
        raised = failure.message.partition(":")[0] if failure.kind == "exception" else ""
        where = places.get(failure.traceback, "") if raised else ""
        groups[history.calls[failure.call].name, failure.kind, raised, where].append(failure)
    final = {(failure.call, failure.index) for failure in history.failures if failure.final}
    largest_first = sorted(groups.items(), key=lambda group: -len(group[1]))
    for (name, kind, raised, _), failures in largest_first[:50]:
        items = {(failure.call, failure.index): failure for failure in failures}  # last attempts
        lost = [failure for key, failure in items.items() if key in final]
        examples = (lost or list(items.values()))[:_EXAMPLES]
        first = examples[0]
        what = one_line(raised, 60) or _KINDS.get(kind, f"failed ({one_line(kind)})")
        which = item_text(first.index, first.item)
        text = f"{which} {one_line(first.message, 300).rstrip('.')}."
        if retried := len(items) - len(lost):
            text += f" {retried:,} of them" if len(items) > 1 else " It"
            text += f" {'was' if retried == 1 else 'were'} tried again, and did not fail for good."
        worker = history.workers.get(first.worker)
        yield Finding(
            "bad" if lost else "warning",
            f"{count_text(len(items), 'item')} of {one_line(name, 60)} {what}",
            text,
            tuple(_attempt(history, failure) for failure in examples),
            len(items) - len(examples),
            history.tracebacks.get(first.traceback)
            or (worker.end.stack if worker and kind != "exception" else ""),
        )


def _attempt(history: RunHistory, failure: FailureRow) -> str:
    where = f" on worker {_where(history, failure.worker)}" if failure.worker else ""
    return (
        f"{item_text(failure.index, failure.item)} {one_line(failure.message).rstrip('.')}. "
        f"Attempt {failure.attempt}, after {time_text(failure.seconds)}{where}."
    )


def _lost_work(history: RunHistory, workers: list[RecordedWorker]) -> str:
    text = _lost_items(workers)
    if any(call.kind == "dask" for call in history.calls.values()) or not history.calls:
        text += " Any Dask task that was running had to start again."
    if held := sum(int(worker.samples["held"][-1]) for worker in workers if len(worker.samples)):
        text += f" {size_text(held)} of Dask's results went too, to be computed again if needed."
    return text


def _lost_items(workers: list[RecordedWorker]) -> str:
    ages = [seconds for worker in workers for seconds in worker.end.running]
    if not ages:
        return "No running item is known to have been lost."
    items = count_text(len(ages), "item")
    return f"This cut off {items} after {time_text(sum(ages))} of work, at no cost in attempts."


def _pools_jobs(history: RunHistory) -> Iterator[Finding]:
    for pool, part in history.pools.items():
        for found in _jobs(part):
            yield replace(found, title=f"Pool {one_line(pool)}: {found.title}") if pool else found


def _jobs(history: RunHistory) -> Iterator[Finding]:
    if not history.has_queue:
        return
    if expired := history.expired_jobs():
        workers = history.ended_by("walltime")
        limit = time_text(history.run.walltime)
        title = f"{count_text(len(expired), 'job')} expired at the walltime of {limit}"
        first_end = min(history.end_of(job) for job in expired)
        taken_over = bool((history.spans["start"] > first_end).any())
        killed = any(job.latest.state == "expired" for job in expired)
        killed = killed or any(worker.end.detail == WALLTIME_ENDED for worker in workers)
        in_time = not killed and not any(worker.end.running for worker in workers)
        text = "The workers left in time, so no work was lost."
        if not in_time:
            text = _lost_work(history, workers)
        text += " Other jobs took over." if taken_over else ""
        yield _about_jobs(history, title, text, expired)
    for state, what in _JOB_ENDS.items():
        if jobs := [job for job in history.jobs.values() if job.latest.state == state]:
            text = f"`daskrig logs {history.name} --job {one_line(jobs[0].name)}` shows the log."
            yield _about_jobs(history, f"{count_text(len(jobs), 'job')} {what}", text, jobs)
    waiting = [job for job in history.jobs.values() if job.started is None]
    waiting = [job for job in waiting if job.latest.state not in _JOB_ENDS]
    reasons = Counter(job.queue_reason for job in waiting if job.queue_reason)
    if reasons and (history.state == "running" or len(waiting) == len(history.jobs)):
        what = "still in the queue" if history.state == "running" else "never left the queue"
        why = one_line("; ".join(reason for reason, _ in reasons.most_common(3)))
        title = f"{count_text(len(waiting), 'job')} {what}"
        yield _about_jobs(history, title, f"The scheduler's reason: {why}.", waiting)


def _about_jobs(history: RunHistory, title: str, text: str, jobs: list[RecordedJob]) -> Finding:
    lines = []
    for job in jobs[:_EXAMPLES]:
        line = f"job {job.latest.id} ({job.name}) "
        if job.started is None:
            line += f"waited {time_text(history.queue_time(job))}"
        else:
            line += f"ran for {time_text(history.run_time(job))}"
        line += f", exit code {job.latest.exit_code}" if job.latest.exit_code else ""
        lines.append(one_line(f"{line}: {job.latest.reason}" if job.latest.reason else line))
    return Finding("warning", title, text, tuple(lines), len(jobs) - len(lines))


def _workers(history: RunHistory) -> Iterator[Finding]:
    """Tell of the workers whose end no item's failure explains."""
    blamed = history.blamed_workers()
    kinds = {failure.kind for failure in history.failures}
    for cause, what in CAUSES.items():
        workers = [worker for worker in history.ended_by(cause) if worker.name not in blamed]
        if workers and cause not in (*PLANNED_ENDS, "walltime"):  # `_jobs` tells of those
            detail = one_line(workers[0].end.detail, 300).rstrip(".")
            noun = "more worker" if cause in kinds else "worker"
            yield Finding(
                "warning",
                f"{count_text(len(workers), noun)} {what}",
                f"{_where(history, workers[0].name)}: {detail or what}. "
                + _lost_work(history, workers),
                tuple(
                    f"{_where(history, worker.name)}, {time_text(history.end_of(worker))} into the "
                    f"run: {one_line(worker.end.detail) or what}"
                    for worker in workers[:_EXAMPLES]
                ),
                max(len(workers) - _EXAMPLES, 0),
                workers[0].end.stack,
            )
