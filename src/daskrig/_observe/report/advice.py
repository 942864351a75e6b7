"""What to ask for next time. docs/reports.md states these rules."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import yaml

from daskrig._errors import ConfigError
from daskrig._observe.messages import item_text, one_line, plain
from daskrig._observe.record.history import RunHistory
from daskrig._observe.record.schema import ADVISED
from daskrig._observe.record.tables import covered, spans_of
from daskrig._observe.report.usage import (
    Usage,
    busy_seconds,
    cores_of,
    limits_text,
    typical_seconds,
)
from daskrig._spec import parse_size
from daskrig._system.secrets import MASK
from daskrig._units import count_text, size_text, time_text

_LEAST_WORK = 5  # seconds
_LEAST_ITEMS = 4
_MEMORY_MARGIN = 1.3
_MIB = 2**20


@dataclass(frozen=True)
class Tip:
    topic: str
    text: str
    settings: dict[str, object] = field(default_factory=dict)
    slowdown: float = 1.0  # how much longer the run may take with these settings
    pool: str = ""

    @property
    def title(self) -> str:
        return f"{self.topic}, pool {one_line(self.pool)}" if self.pool else self.topic


@dataclass(frozen=True)
class Advice:
    tips: list[Tip]
    changes: dict[str, Any]  # only the settings to change
    profile: str  # YAML for the whole run, with them; empty if there are none


def advise(history: RunHistory, usage: Usage) -> Advice:
    # Items that haven't run may be the hungry ones, so only a whole run can argue for less.
    is_whole = history.is_complete() and not history.damaged
    tips = [
        replace(tip, pool=pool)
        for pool, part in history.pools.items()
        for tip in _tips(part, usage.pools.get(pool, usage), is_whole)
    ]
    changes = _changes(history, tips)
    return Advice(tips, changes, _profile(history, changes) if changes else "")


def _tips(history: RunHistory, usage: Usage, is_whole: bool) -> list[Tip]:
    tips = list(_more_memory(history))
    done = sum(call.done for call in history.calls.values())
    work = sum(call.seconds for call in history.calls.values())
    enough = is_whole and work >= _LEAST_WORK and (done >= _LEAST_ITEMS or work >= 60)
    if enough:
        if not tips:
            tips += _memory(history, usage)
        fewer_cores = list(_cores(history))
        tips += fewer_cores
        # Idle threads can be cut from each worker, or by having fewer workers, but not both.
        if not fewer_cores or all(worker.threads == 1 for worker in history.workers.values()):
            tips += _workers(history, usage)
        tips += _idleness(history)
    tips += _walltime(history, math.prod(tip.slowdown for tip in tips), enough)
    if enough:
        tips += [*_queue(history), *_stragglers(history)]
    return tips


def _round_memory(size: float) -> str:
    """Round up to one of four steps between powers of two: 1GiB, 1.25GiB, 1.5GiB, 1.75GiB."""
    mebibytes = max(size / _MIB, 256)
    step = max(2 ** (int(math.log2(mebibytes)) - 2), 64)
    rounded = math.ceil(mebibytes / step) * step
    return f"{rounded / 1024:g}GiB" if rounded >= 1024 else f"{rounded}MiB"


def _round_time(seconds: float) -> str:
    step = 5 if seconds <= 3600 else 30
    hours, minutes = divmod(math.ceil(seconds / 60 / step) * step, 60)
    return (f"{hours}h" if hours else "") + (f"{minutes}min" if minutes else "")


def _more_memory(history: RunHistory) -> Iterator[Tip]:
    killed = [worker for worker in history.ended_by("memory") if worker.limit]
    if not killed:
        return
    limit = max(worker.limit for worker in killed)
    done = sum(call.done for call in history.calls.values())
    rare = len(killed) * 10 < done  # then retries cost less than more memory for all
    larger = [w.peak for w in history.workers.values() if w.limit > limit and w.peak > limit]
    text = f"{count_text(len(killed), 'worker')} passed {limits_text(killed)}."
    for_good = any(failure.kind == "memory" and failure.final for failure in history.failures)
    if larger and not for_good:
        text += f" Larger workers finished the job with {size_text(max(larger))} at most."
        if not rare:
            memory = _round_memory(max(larger) * _MEMORY_MARGIN)
            yield Tip("Memory", f"{text} Ask for {memory} at once.", {"memory": memory})
        else:
            yield Tip("Memory", f"{text} So few needed it that `max_memory` is the cheap way.")
        return
    need = max(limit, *(0.8 * worker.peak for worker in killed))  # a peak overshoots a little
    if rare:
        ceiling = _round_memory(4 * need)
        text += f" Most items fit, so let the rest retry on larger workers, up to {ceiling}."
        yield Tip("Memory", text, {"max_memory": ceiling})
    else:
        memory = _round_memory(2 * need)
        text += f" How much they needed is unknown, so try {memory}."
        yield Tip("Memory", text, {"memory": memory})


def _memory(history: RunHistory, usage: Usage) -> Iterator[Tip]:
    # An unset limit on one's own machine books nothing.
    booked = history.has_queue or "memory" in history.run.profile
    if not (booked and usage.peak and usage.limit):
        return
    memory = _round_memory(usage.peak * _MEMORY_MARGIN)
    text = f"Workers peaked at {size_text(usage.peak)} of {size_text(usage.limit)}"
    if usage.peak > 0.9 * usage.limit:
        yield Tip("Memory", f"{text}, which is close. Ask for {memory}.", {"memory": memory})
        return
    # Some schedulers kill a job for the files that it maps, so never advise less than those took.
    resident = max(worker.end.resident for worker in history.workers.values())
    need = max(usage.peak, resident if history.has_queue else 0) * _MEMORY_MARGIN
    if max(need, 256 * _MIB) <= 0.7 * usage.limit:
        memory = _round_memory(need)
        yield Tip("Memory", f"{text}. {memory} leaves a margin of 30%.", {"memory": memory})


def _with_margin(count: float, margin: float) -> int:
    """Round up to whole cores or workers, but book none for less than a quarter of one."""
    return max(math.ceil(count * margin - 0.25), 1)


def _cores(history: RunHistory) -> Iterator[Tip]:
    workers = [w for w in history.workers.values() if w.cpu and w.ready is not None]
    cores = round(max((cores_of(history, worker) for worker in workers), default=1))
    if cores == 1 or not history.uses("cores"):
        return
    spans = history.spans[np.argsort(history.spans["worker"], kind="stable")]
    edges = np.searchsorted(spans["worker"], np.arange(len(history.workers) + 1))
    # The seconds in which each worker had at least one item.
    active = sum(covered(spans[edges[w.number] : edges[w.number + 1]]) for w in workers)
    if active < 1:
        return
    busy = busy_seconds(history)
    at_once = sum(busy[worker.number] for worker in workers) / active
    # An average would hide a short phase that does use the cores.
    cpu = np.concatenate([np.diff(worker.samples["cpu"]) for worker in workers])
    time = np.concatenate([np.diff(worker.samples["time"]) for worker in workers])
    rates = cpu[time >= 0.5] / time[time >= 0.5]  # over shorter times, they are noise
    used = max(sum(w.cpu for w in workers) / active, float(np.quantile([0, *rates], 0.95)))
    needed = _with_margin(used, 1.1)
    if needed > 0.75 * cores:
        return
    threads = max(worker.threads for worker in workers)
    settings: dict[str, object] = {"cores": needed}
    text = f"Each worker booked {cores} cores, and kept {used:.1f} busy while it worked."
    needed_threads = math.ceil(at_once * 1.1)
    if needed_threads < threads:
        settings["threads"] = needed_threads
        text += f" It ran {at_once:.1f} items at a time on its {threads} threads."
    elif threads > 1:
        text += " Its threads wait, for input or for Python's global lock."
    yield Tip("Threads", f"{text} Book {count_text(needed, 'core')}.", settings)


def _workers(history: RunHistory, usage: Usage) -> Iterator[Tip]:
    active = covered(history.spans)  # the time in which some item ran
    work = float(history.spans["busy"].sum())
    adapts = "-" in history.setting("workers")
    if active < 1 or adapts or not history.uses("workers"):
        return
    had = usage.workers
    threads = max(worker.threads for worker in history.workers.values())
    at_once = work / active / threads
    needed = _with_margin(at_once, 1.2)
    per_job = max((job.latest.workers for job in history.jobs.values()), default=1)
    needed = math.ceil(needed / per_job) * per_job
    longest = max(float(call.items["seconds"].max(initial=0)) for call in history.calls.values())
    # No order of the items can take longer than an even share plus the longest one.
    slots = needed * threads
    at_most = max(work / slots + longest * (1 - 1 / slots), active)
    # Workers that came late or died lower the average too, and they were no waste.
    ready = history.ready_spans()
    # So compare with the time that workers were ready, less the gaps in which no item ran at all.
    present = float(ready["busy"].sum()) - had * (covered(ready) - active)
    if needed <= 0.75 * had and work / threads < 0.7 * present:
        text = f"Of {had:,} workers, {at_once:,.1f} were busy on average while items ran."
        # A range takes half a minute to shrink, so it can't help a short run.
        if at_most > max(1.1 * active, active + 60):
            text += " A range keeps them all for the busy times, and lets the idle ones go."
            yield Tip("Workers", text, {"workers": f"{needed}-{had}"})
            return
        text += f" With {needed:,}, the items should take "
        if at_most > 1.1 * active:
            text += f"at most about {time_text(at_most)}, against {time_text(active)}."
        else:
            text += "about as long."
        yield Tip("Workers", text, {"workers": needed}, at_most / active)


def _idleness(history: RunHistory) -> Iterator[Tip]:
    up = covered(history.ready_spans())
    idle = up - covered(history.spans)
    unset = history.uses("idle_timeout") and "idle_timeout" not in history.run.profile
    if unset and history.has_queue and idle > max(900, up / 2):
        text = f"For {time_text(idle)} of {time_text(up)}, no worker had anything to do."
        yield Tip("Idle time", f"{text} Release them meanwhile.", {"idle_timeout": "5min"})


def _walltime(history: RunHistory, slowdown: float, enough: bool) -> Iterator[Tip]:
    walltime = history.run.walltime
    if not history.has_queue or not walltime:
        return
    ran = [history.run_time(job) for job in history.jobs.values() if job.started is not None]
    expired = history.expired_jobs()
    if any(failure.kind == "walltime" for failure in history.failures):
        longer = _round_time(4 * walltime)
        text = f"An item needs more than the {time_text(walltime)} that a job has. Try {longer}."
        yield Tip("Walltime", text, {"walltime": longer})
    elif expired and enough:
        longer = _round_time(min(history.seconds * slowdown * 1.25 + 120, 4 * walltime + 300))
        text = (
            f"{count_text(len(expired), 'job')} ran out of time after {time_text(walltime)}, in a "
            f"run of {time_text(history.seconds)}. If the queue allows it, {longer} needs fewer "
            "replacements."
        )
        yield Tip("Walltime", text, {"walltime": longer})
    elif ran and enough:
        wanted = max(ran) * slowdown * 1.5 + 180
        text = f"The longest job ran for {time_text(max(ran))} of {time_text(walltime)}."
        if wanted + 300 <= 0.7 * walltime:  # also once it is rounded up
            text += f" {_round_time(wanted)} is enough, and short jobs leave the queue sooner."
            yield Tip("Walltime", text, {"walltime": _round_time(wanted)})


def _queue(history: RunHistory) -> Iterator[Tip]:
    if not history.has_queue:
        return
    jobs = history.jobs.values()
    running = [(job.started, history.end_of(job)) for job in jobs if job.started is not None]
    existing = [(job.submitted, history.end_of(job)) for job in jobs]
    lost = covered(spans_of(existing)) - covered(spans_of(running))
    never = [job for job in jobs if job.started is None and job.queue_reason]
    reasons = Counter(job.queue_reason for job in never or jobs if job.queue_reason)
    why = f" ({one_line(reasons.most_common(1)[0][0])})" if reasons else ""
    if lost >= max(10, history.seconds / 5):
        yield Tip(
            "Queue",
            f"For {time_text(lost)} of {time_text(history.seconds)}, every job was waiting in the "
            f"queue{why}. Less memory, a shorter walltime or another queue may start sooner.",
        )
    # Replacements for expiring jobs are submitted early, so the last of them never start.
    is_telling = history.seconds >= 60 and not history.expired_jobs()
    if is_telling and len(never) >= max(len(jobs) / 10, 1):
        text = f"{len(never):,} of {count_text(len(jobs), 'job')} never left the queue{why}."
        yield Tip("Queue", f"{text} The work was done without them.")


def _stragglers(history: RunHistory) -> Iterator[Tip]:
    for call in sorted(history.calls.values(), key=lambda call: -call.seconds)[:3]:
        if call.done < _LEAST_ITEMS or not len(call.items):
            continue
        slowest = call.items[call.items["seconds"].argmax()]
        seconds = float(slowest["seconds"])
        index = int(slowest["index"])
        usual = typical_seconds([call])
        lasted = history.end_of(call) - float(call.items["start"].min())
        if seconds >= max(2, 5 * usual, lasted / 5):
            which = item_text(index, call.names.get(index, ""), call.name)
            yield Tip(
                "Stragglers",
                f"The slowest, {which}, took {time_text(seconds)}, and a typical one "
                f"{time_text(usual)}. Put such items first, or split them.",
            )


def _changes(history: RunHistory, tips: list[Tip]) -> dict[str, Any]:
    by_pool: dict[str, dict[str, Any]] = {pool: {} for pool in history.pools}
    for tip in tips:
        by_pool[tip.pool] |= tip.settings
    for pool, changes in by_pool.items():
        if _is_outgrown(history.pools[pool].setting("max_memory"), changes.get("memory")):
            changes["max_memory"] = changes["memory"]
    own = by_pool.pop("")
    for pool, changes in by_pool.items():
        # What suits the cluster's own workers must not reach a pool that took their settings.
        for name in own:
            if name not in changes and not _sets_itself(history, pool, name):
                changes[name] = _typed(history.pools[pool].setting(name))
    pools = {pool: changes for pool, changes in by_pool.items() if changes}
    return own | ({"pools": pools} if pools else {})


def _sets_itself(history: RunHistory, pool: str, setting: str) -> bool:
    return setting in _pools_in(history.run.profile).get(pool, ())


def _pools_in(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A damaged record may hold anything there."""
    pools = settings.get("pools")
    pools = pools if isinstance(pools, dict) else {}
    return {name: own for name, own in pools.items() if isinstance(own, dict)}


def _is_outgrown(max_memory: str, memory: object) -> bool:
    """Tell whether the old ceiling is below the new `memory`, which would be refused."""
    try:
        return parse_size(max_memory) < parse_size(memory)
    except ConfigError:  # one of them is not set
        return False


def _profile(history: RunHistory, changes: dict[str, Any]) -> str:
    """Write the changes, and of the run's settings only what no other profile supplies."""
    run = history.run
    given = dict(run.profile)
    inherited = set()
    if run.extends.lower() != ADVISED:  # as it may be in an old record, and can't extend itself
        inherited = set(run.inherited)
        given = ({"extends": run.extends} if run.extends else {}) | given | dict.fromkeys(run.unset)
    withheld: list[str] = []

    def kept(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        """Those that were masked can only be named."""
        settings = {key: settings[key] for key in settings if prefix + key not in inherited}
        masked = [name for name in settings if name != "pools" and MASK in str(settings[name])]
        withheld.extend(prefix + name for name in masked)
        return {name: _typed(value) for name, value in settings.items() if name not in masked}

    profile = kept(given) | changes
    own_pools = {} if "pools" in inherited else _pools_in(given)
    pools = {pool: kept(own, f"pools.{pool}.") for pool, own in own_pools.items()}
    for pool, own in _pools_in(changes).items():
        pools[pool] = pools.get(pool, {}) | own
    profile |= {"pools": pools} if pools else {}
    document = {"profiles": {ADVISED: profile}}
    text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=1000)
    if withheld:
        text += f"    # Add as before: {one_line(', '.join(withheld))}\n"
    return plain(text)


def _typed(value: object) -> object:
    """Write 8 and not '8', but leave an account such as '0123' as it is."""
    if isinstance(value, str) and re.fullmatch(r"[1-9][0-9]{0,8}|0\.[0-9]{0,3}[1-9]", value):
        return float(value) if "." in value else int(value)
    return value
