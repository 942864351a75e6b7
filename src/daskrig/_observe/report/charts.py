"""The geometry of the report's charts: SVG paths in a box of 1000 by 100, and their labels.

Labels are placed by percentage, outside the SVG, so that they stay legible at any width. Colours
are classes of `report.css`, so that they follow the reader's light or dark theme.
"""

import math
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from daskrig._observe.messages import CAUSES, item_text
from daskrig._observe.record import schema
from daskrig._observe.record.history import RecordedCall, RecordedJob, RecordedWorker, RunHistory
from daskrig._observe.record.status import PLANNED_ENDS
from daskrig._observe.record.tables import Table, bin_edge, slowest_of, spans_of
from daskrig._observe.report.usage import histogram_of_calls, typical_seconds
from daskrig._units import SECONDS_IN, in_largest_unit, size_text, time_text

_MOST_LANES = 1500
_COLUMNS = 250
_MAP_CELLS = 80
_SHADES = 6
_TICK_SECONDS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30]
_TICK_SECONDS += [60 * minutes for minutes in (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720)]
_TICK_SECONDS += [86400 * days * 10**power for power in range(8) for days in (1, 2, 5)]

Marks = list[tuple[float, str]]  # per cent along an axis, and a label


class Lane(NamedTuple):
    name: str
    hint: str
    phases: list[tuple[str, float, float]]  # style, and from and to in per cent
    work: dict[int, str]  # a path for each level of busyness
    death: float | None  # per cent, if the end wasn't planned
    cause: str
    severe: bool


class Plot(NamedTuple):
    paths: dict[str, str]  # by style
    levels: Marks  # per cent from the bottom
    limits: Marks
    deaths: list[tuple[float, float]]


class Histogram(NamedTuple):
    name: str
    items: int
    typical: float
    width: int  # in bins
    bars: list[tuple[int, float, str]]  # bin from the left, height in per cent, hint
    ticks: Marks
    slowest: list[tuple[str, str, float]]  # item, worker, seconds


class TileMap(NamedTuple):
    call: RecordedCall
    height: int
    width: int
    paths: dict[int, str]  # by shade, from 1; -1 for failed
    fastest: float
    slowest: float
    merged: bool


class TimeCharts:
    """The charts that share the run's time axis."""

    def __init__(self, history: RunHistory) -> None:
        self._history = history
        self._seconds = max(history.seconds, 0.1)
        self._workers = list(history.workers.values())

    def ticks(self) -> Marks:
        step = next(step for step in _TICK_SECONDS if step * 5 >= self._seconds)
        amount, unit = in_largest_unit(step, SECONDS_IN)
        count = int(0.97 * self._seconds / step)  # a label at the very end would stick out
        later = [(self._percent(n * step), f"{n * amount:g} {unit}") for n in range(1, count + 1)]
        return [(0, "0"), *later]

    def lanes(self) -> tuple[list[Lane], int]:
        """Draw each worker, and each job that had none. Also count those left out for room."""
        ordinary = ("", "walltime", *PLANNED_ENDS)
        deaths_first = sorted(self._workers, key=lambda worker: worker.end.cause in ordinary)
        chosen = sorted(deaths_first[:_MOST_LANES], key=lambda worker: worker.number)
        rows = np.full(len(self._workers), -1)
        rows[[worker.number for worker in chosen]] = np.arange(len(chosen))
        spans = self._history.spans[rows[self._history.spans["worker"]] >= 0]
        columns = 500 if len(chosen) <= 100 else 125
        busy = self._busy_threads(spans, rows[spans["worker"]], len(chosen), columns)

        first_start: dict[str, float] = {}
        for worker in self._workers:
            first_start.setdefault(worker.job, worker.started)
        lanes = [
            self._worker_lane(worker, threads, first_start[worker.job])
            for worker, threads in zip(chosen, busy, strict=True)
        ]
        empty = [job for job in self._history.jobs.values() if job.name not in first_start]
        lanes += map(self._job_lane, empty[: _MOST_LANES - len(lanes)])
        return lanes, len(self._workers) + len(empty) - len(lanes)

    def _worker_lane(
        self, worker: RecordedWorker, busy_threads: Table, first_in_job: float
    ) -> Lane:
        job = self._history.jobs.get(worker.job)
        started = worker.started
        end = self._history.end_of(worker)
        ready = end if worker.ready is None else worker.ready
        phases = []
        # A worker that replaced another in its job did not wait in the queue.
        if job and job.started is not None and started <= first_in_job + 1:
            started = job.started
            style = "queue" if self._history.has_queue else "setup"
            phases.append(self._phase(style, job.submitted, started))
        phases += [self._phase("setup", started, ready), self._phase("idle", ready, end)]
        levels = np.digitize(busy_threads / worker.threads, [0.005, 0.35, 0.75])
        hints = [f"{worker.name} on {worker.host}, process {worker.pid}"]
        hints += [f"job {job.latest.id}"] if job else []
        hints += [f"peak {size_text(worker.peak)}", f"CPU {time_text(worker.cpu)}"]
        cause = worker.end.cause
        died = cause not in ("", *PLANNED_ENDS)
        return Lane(
            name=worker.name,
            hint=", ".join(filter(None, [*hints, worker.end.detail])),
            phases=phases,
            work=_boxes(levels, scale=1000 / len(levels)),
            death=self._percent(end) if died else None,
            cause="" if cause == "retired" else CAUSES.get(cause, cause),
            severe=died and cause not in ("walltime", "evicted"),
        )

    def _job_lane(self, job: RecordedJob) -> Lane:
        started = self._history.left_queue(job)
        end = self._history.end_of(job)
        failed = job.latest.state == "failed"
        return Lane(
            name=f"job {job.latest.id or job.name}",
            hint=f"{job.name}: {job.latest.state} {job.latest.reason or job.queue_reason}",
            phases=[
                self._phase("queue", job.submitted, started),
                self._phase("setup", started, end),
            ],
            work={},
            death=self._percent(end) if failed else None,
            cause="failed" if failed else "no worker",
            severe=failed,
        )

    def activity(self) -> Plot | None:
        """Stack the numbers of workers at work, idle, starting and queued."""
        history = self._history
        jobs = list(history.jobs.values()) if history.has_queue else []
        waits = spans_of([(job.submitted, history.left_queue(job)) for job in jobs])
        queued = self._open_at_once(waits, np.array([job.latest.workers for job in jobs]))
        ready = self._open_at_once(history.ready_spans())
        lives = spans_of([(worker.started, history.end_of(worker)) for worker in self._workers])
        alive = np.maximum(self._open_at_once(lives), ready)
        threads = np.array([worker.threads for worker in self._workers])
        working = self._open_at_once(history.spans, 1 / threads[history.spans["worker"]])
        top = math.ceil((alive + queued).max() - 1e-6)
        if top < 1:
            return None
        # Each is painted over the one before.
        layers = {"queue": alive + queued, "setup": alive, "idle": ready}
        layers["w3"] = np.minimum(working, ready)
        paths = {style: _steps(values, top) for style, values in layers.items()}
        return Plot(paths, [(0, "0"), (100, f"{top:,}")], [], [])

    def memory(self) -> Plot | None:
        workers = [worker for worker in self._workers if worker.peak > 0]
        if not workers:
            return None
        peaks = np.array([self._sampled(worker, "peak") for worker in workers])
        held = np.max([self._sampled(worker, "held") for worker in workers], axis=0)
        for row, worker in zip(peaks, workers, strict=True):
            if row.max() < worker.peak:  # it came after the last sample
                row[self._column(self._history.end_of(worker))] = worker.peak
        mean = peaks.sum(axis=0) / (peaks > 0).sum(axis=0).clip(1)
        peak = float(peaks.max())
        limits = sorted({worker.limit for worker in workers if worker.limit})
        top = 1.12 * max([peak, *limits])

        paths = {"highest": _steps(peaks.max(axis=0), top), "mean": _steps(mean, top)}
        if held.any():
            paths["held"] = _steps(held, top)
        levels: Marks = [(0, "0")]
        if peak > top / 10:  # or the two labels would overlap
            levels.append((100 * peak / top, size_text(peak)))
        lines = [(100 * limit / top, size_text(limit)) for limit in {*limits[:1], *limits[-1:]}]
        deaths = [
            (self._percent(self._history.end_of(worker)), 100 * worker.peak / top)
            for worker in workers
            if worker.end.cause == "memory"
        ]
        return Plot(paths, levels, lines, deaths[:200])

    def _sampled(self, worker: RecordedWorker, name: str) -> Table:
        """Spread a worker's samples over the columns. Each tells of the time since the last."""
        values = np.zeros(_COLUMNS)
        if len(worker.samples):
            end = self._history.end_of(worker)
            first, last = self._column(np.array([worker.started, end])).tolist()
            alive = np.arange(first, last + 1)
            columns = self._column(worker.samples["time"])
            following = np.searchsorted(columns, alive).clip(0, len(columns) - 1)
            values[alive] = worker.samples[name][following]
            np.maximum.at(values, columns, worker.samples[name])
        return values

    def _open_at_once(self, spans: Table, weights: Table | float = 1) -> Table:
        weighted = spans.copy()
        weighted["busy"] = spans["busy"].clip(0) * weights
        counts: Table = self._busy_threads(weighted, np.zeros(len(spans), int), 1, _COLUMNS)[0]
        return counts

    def _busy_threads(self, spans: Table, rows: Table, count: int, columns: int) -> Table:
        """Find how many threads were busy, on average, in each column of each of `count` rows."""
        width = self._seconds / columns
        length = np.maximum(spans["end"] - spans["start"], 1e-6)
        density = spans["busy"] / length
        # Work done so far is a sum of ramps: one rises from each start, one falls from each end.
        slopes = np.zeros((count, columns + 2))
        offsets = np.zeros((count, columns + 2))
        for at, weight in ((spans["start"], density), (spans["start"] + length, -density)):
            column = np.ceil(at / width).clip(0, columns + 1).astype(int)
            np.add.at(slopes, (rows, column), weight)
            np.add.at(offsets, (rows, column), weight * at)
        edges = np.arange(columns + 1) * width
        done = slopes.cumsum(1)[:, :-1] * edges - offsets.cumsum(1)[:, :-1]
        threads: Table = np.diff(done, axis=1) / width
        return threads

    def _column(self, time: Table | float) -> Table:
        return np.asarray(np.clip(_COLUMNS * time / self._seconds, 0, _COLUMNS - 1), int)

    def _percent(self, time: float) -> float:
        return min(100 * time / self._seconds, 100)

    def _phase(self, style: str, start: float, end: float) -> tuple[str, float, float]:
        return style, self._percent(start), self._percent(end)


def _boxes(levels: Table, y: int = 0, scale: float = 1) -> dict[int, str]:
    """Draw a row of cells as one path for each level but 0, joining equal neighbours."""
    edges = [0, *(np.flatnonzero(np.diff(levels)) + 1).tolist(), len(levels)]
    paths: dict[int, str] = defaultdict(str)
    for start, end in pairwise(edges):
        if level := int(levels[start]):
            paths[level] += f"M{start * scale:g} {y}h{(end - start) * scale:g}v1H{start * scale:g}z"
    return paths


def _steps(values: Table, top: float) -> str:
    heights = (100 - 100 * np.clip(values / top, 0, 1)).round(1).tolist()
    width = 1000 / len(heights)
    return "M0 100" + "".join(f"V{y:g}h{width:g}" for y in heights) + "V100"


def histograms(history: RunHistory) -> list[Histogram]:
    """Draw the times of the items, for each of the functions that took longest."""
    by_name = defaultdict(list)
    for call in history.calls.values():
        if call.histogram:
            by_name[call.name].append(call)
    ranked = sorted(by_name.values(), key=lambda calls: -sum(call.seconds for call in calls))
    return [_histogram(calls, list(history.workers)) for calls in ranked[:6]]


def _histogram(calls: list[RecordedCall], workers: list[str]) -> Histogram:
    counts = histogram_of_calls(calls)
    decade = schema.BINS_PER_DECADE
    low = min(counts) // decade * decade
    width = (max(counts) // decade + 1) * decade - low
    tallest = max(counts.values())
    bars = []
    for number, count in sorted(counts.items()):
        hint = f"{count:,} from {time_text(bin_edge(number))} to {time_text(bin_edge(number + 1))}"
        bars.append((number - low, max(100 * count / tallest, 2), hint))  # a lone item must show
    ticks = []
    for offset in range(0, width + 1, decade * math.ceil(width / decade / 4)):
        seconds = round(bin_edge(low + offset), 9)
        amount, unit = in_largest_unit(seconds, {"s": 1, "ms": 1e-3, "µs": 1e-6})
        ticks.append((100 * offset / width, f"{round(amount, 1):,g} {unit}"))
    slowest = [
        (item_text(index, call.names.get(index, "")), workers[worker], seconds)
        for call in calls
        for index, worker, _, seconds, _ in slowest_of(call.items, 3).tolist()
    ]
    slowest.sort(key=lambda row: -row[2])
    typical = typical_seconds(calls)
    return Histogram(calls[0].name, counts.total(), typical, width, bars, ticks, slowest[:3])


def tile_maps(history: RunHistory) -> list[TileMap]:
    calls = [call for call in history.calls.values() if call.grid and len(call.items)]
    # Only a damaged record has a grid beyond these bounds.
    calls = [call for call in calls if len(call.grid) <= 32 and math.prod(call.grid) < 2**53]
    return [_tile_map(history, call) for call in sorted(calls, key=lambda c: -c.seconds)[:4]]


def _tile_map(history: RunHistory, call: RecordedCall) -> TileMap:
    """Show the last two tiled axes. A cell that stands for several tiles shows the slowest."""
    rows, columns = [1, *call.grid][-2:]
    step = math.ceil(max(rows, columns) / _MAP_CELLS)
    height = math.ceil(rows / step)
    width = math.ceil(columns / step)

    def cells_of(indices: Table) -> tuple[Table, Table]:
        return indices // columns % rows // step, indices % columns // step

    cells = np.full((height, width), -1.0)
    np.maximum.at(cells, cells_of(call.items["index"]), call.items["seconds"])
    fastest = float(cells[cells >= 0].min())
    # Stretching a few per cent of noise over all the shades would show a pattern that isn't there.
    slowest = max(float(cells.max()), 2 * fastest)
    logs = np.log(np.maximum(cells, schema.SHORTEST) / max(fastest, schema.SHORTEST))
    shades = (logs / max(logs.max(), math.log(2)) * _SHADES).astype(int).clip(0, _SHADES - 1) + 1
    shades[cells < 0] = 0
    failed = [f.index for f in history.failures if f.final and f.call == call.number]
    shades[cells_of(np.array(failed, "i8"))] = -1
    paths: dict[int, str] = defaultdict(str)
    for y, row in enumerate(shades):
        for shade, path in _boxes(row, y).items():
            paths[shade] += path
    merged = step > 1 or math.prod(call.grid) > rows * columns
    return TileMap(call, height, width, dict(paths), fastest, slowest, merged)
