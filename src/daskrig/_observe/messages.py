"""A run's state in words, for progress, `daskrig status` and the notebook table."""

import re
import sys
from collections import Counter
from contextlib import suppress

from msgspec.structs import replace

from daskrig._observe.record.schema import CallState, FailureState, ItemState, RunStatus
from daskrig._units import count_text, in_largest_unit, time_text

# Control characters, halves of surrogate pairs, and marks that reorder the text around them.
_UNSAFE = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
_ENDINGS = {"finished": "took", "failed": "stopped after"}

CAUSES = {
    "crash": "crashed",
    "killed": "got killed from outside",
    "memory": "ran out of memory",
    "timeout": "passed an item's timeout",
    "walltime": "reached the walltime",
    "evicted": "got cancelled or pre-empted",
    "lost": "vanished",
    "recycled": "replaced on purpose",
    "retired": "no longer needed",
    "setup": "failed in setup",
}


def say(text: str) -> None:
    # Standard error may be closed, missing, a pipe that nobody reads, or a terminal that is gone.
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"daskrig: {text}\n")
        sys.stderr.flush()


def plain(text: str) -> str:
    """Spell out whatever a terminal would obey, apart from tabs and line ends."""
    return text if text.isprintable() else re.sub(_UNSAFE, lambda c: ascii(c[0])[1:-1], text)


def one_line(text: str, width: int = 200) -> str:
    text = plain(" ".join(text[: 4 * width].split()))
    return text if len(text) <= width else text[: width - 3] + "..."


def rate_text(rate: float) -> str:
    amount, unit = in_largest_unit(rate, {"s": 1, "min": 1 / 60, "h": 1 / 3600})
    return f"{amount:,.0f}/{unit}" if amount >= 10 else f"{amount:.2g}/{unit}"


def call_text(call: CallState) -> str:
    """Write `120/480 (25%), 2 failed, 3.1/s, 1 min 56 s left`."""
    if call.total is None:
        parts = [f"{call.done:,} done"]
    else:
        percent = 100 * call.done // call.total if call.total else 100
        parts = [f"{call.done:,}/{call.total:,} ({percent}%)"]
    if call.failed:
        parts.append(f"{call.failed:,} failed")
    if call.rate:
        parts.append(rate_text(call.rate))
    if call.outcome != "running":
        verb = _ENDINGS.get(call.outcome, f"{call.outcome} after")
        parts.append(f"{verb} {time_text(call.seconds)}")
        if call.restored:
            parts.append(f"{call.restored:,} from the checkpoint")
    elif call.left is not None:
        parts.append(f"{time_text(max(round(call.left), 1))} left")
    else:
        elapsed = call.seconds if call.seconds < 1 else round(call.seconds)
        parts.append(f"{time_text(elapsed)} so far")
    return ", ".join(parts)


def workers_text(state: RunStatus) -> str:
    text = count_text(state.workers, "worker")
    return text + (f" (+{state.starting:,} starting)" if state.starting else "")


def jobs_text(state: RunStatus) -> str:
    """Write `35 running, 5 pending (QOSMaxJobsPerUserLimit)`."""
    parts = []
    for name in ("running", "pending", "held"):
        reasons: Counter[str] = Counter()
        for jobs in state.jobs:
            if jobs.state == name:
                reasons[one_line(jobs.reason, 120)] += jobs.count
        why = "; ".join([reason for reason, _ in reasons.most_common() if reason][:3])
        if reasons or name == "running":
            parts.append(f"{reasons.total():,} {name}" + (f" ({why})" if why else ""))
    if state.shortage:
        parts.append(one_line(state.shortage))
    return ", ".join(parts)


def is_queued(state: RunStatus) -> bool:
    return bool(state.shortage) or any(jobs.state != "running" for jobs in state.jobs)


def item_text(index: int, item: str, name: str = "") -> str:
    if item:
        return f"{one_line(item, 70)} (item {index:,})"
    return f"item {index:,}" + (f" of {one_line(name, 40)}" if name else "")


def running_text(item: ItemState, has: str = "has") -> str:
    which = item_text(item.index, item.item, item.name)
    seconds = time_text(max(round(item.seconds), 1))
    return f"{which} {has} run for {seconds} on {one_line(item.worker, 60)}"


def failure_text(failure: FailureState) -> str:
    which = item_text(failure.index, failure.item, failure.name)
    return f"{which} {one_line(failure.message)}" + ("" if failure.final else " (retried)")


def pool_label(pool: str) -> str:
    return f"pool {one_line(pool)}" if pool else "ordinary"


def _wanted_text(state: RunStatus) -> str:
    return f", {state.wanted:,} wanted" if state.wanted > state.workers else ""


def _items_text(state: RunStatus) -> str:
    return f"{state.done:,} done" + (f", {state.failed:,} failed" if state.failed else "")


def state_rows(state: RunStatus, alive: bool = True) -> list[tuple[str, str]]:
    """Lay out a run's status as labelled lines. Only a live run has workers or time left."""
    calls = state.calls
    if not alive:
        calls = [replace(c, outcome="cut off") if c.outcome == "running" else c for c in calls]
    to_go = f", {state.dask_waiting:,} to go" if state.dask_waiting else ""
    was = "" if alive else " when last heard of"
    present = alive or not state.closed  # a killed driver may have left its workers behind
    pools = [(f"{pool_label(name)}: ", state.of_pool(name)) for name in state.pools]
    pools = pools or [("", state)]
    live = pools if present else []
    groups = {
        "Error": plain(state.error).splitlines(),
        "Workers": [label + workers_text(pool) + _wanted_text(pool) + was for label, pool in live],
        "Lost": [f"{n:,} {CAUSES.get(why, one_line(why))}" for why, n in state.lost.items()],
        "Jobs": [
            label + jobs_text(pool) + was for label, pool in live if pool.jobs or pool.shortage
        ],
        "Items": [label + _items_text(pool) for label, pool in pools],
        "Dask tasks": [f"{state.dask_done:,} done{to_go}"] if state.dask_done or to_go else [],
        "Calls": [f"{one_line(call.name, 40)}: {call_text(call)}" for call in calls],
        "Longest": [running_text(item) + was for item in state.running] if present else [],
        "Failures": [failure_text(failure) for failure in reversed(state.failures)],
    }
    return [
        ("" if number else label, line)
        for label, lines in groups.items()
        for number, line in enumerate(lines)
    ]
