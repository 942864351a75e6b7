"""The geometry of the report's charts: SVG paths in a box of 1000 by 100, and their labels.

Labels are placed by percentage, outside the SVG, so that they stay legible at any width.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from daskrig._observe.messages import CAUSES, item_text
from daskrig._observe.record import schema
from daskrig._observe.record.history import Call, History, Table, Worker, slowest_of
from daskrig._observe.record.status import PLANNED_ENDS
from daskrig._observe.report.usage import bin_edge, typical_seconds
from daskrig._units import size_text, time_text

MOST_ROWS = 1500
_COLUMNS = 250
_MAP_CELLS = 80
_SHADES = 6

Marks = list[tuple[float, str]]  # per cent along an axis, and a label


def time_ticks(seconds: float) -> Marks:
    steps = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800]
    steps += [21600, 43200, *(86400 * n * 10**power for power in range(8) for n in (1, 2, 5))]
    step = next(step for step in steps if step * 5 >= seconds)
    unit, size = next(u for u in (("d", 86400), ("h", 3600), ("min", 60), ("s", 0)) if step >= u[1])
    return [
        (100 * n * step / seconds, f"{n * step / (size or 1):g} {unit}" if n else "0")
        for n in range(int(0.97 * seconds / step) + 1)
    ]


def _span(history: History) -> float:
    return max(history.seconds, 0.1)


def _shares(spans: Table, rows: Table, count: int, columns: int, seconds: float) -> Table:
    """Find how many threads were busy, on average, in each column of each row."""
    width = seconds / columns
    length = np.maximum(spans["end"] - spans["start"], 1e-6)
    density = spans["busy"] / length
    # Work done so far is a sum of ramps: one rises from each start, one falls from each end.
    slopes, offsets = np.zeros((2, count, columns + 2))
    for at, weight in ((spans["start"], density), (spans["start"] + length, -density)):
        column = np.ceil(at / width).clip(0, columns + 1).astype(int)
        np.add.at(slopes, (rows, column), weight)
        np.add.at(offsets, (rows, column), weight * at)
    done = slopes.cumsum(1)[:, :-1] * np.arange(columns + 1) * width - offsets.cumsum(1)[:, :-1]
    shares: Table = np.diff(done, axis=1) / width
    return shares


def _boxes(levels: Table, y: int = 0, scale: float = 1) -> dict[int, str]:
    """Draw a row of cells as one path for each level, joining equal neighbours."""
    edges = [0, *(np.flatnonzero(np.diff(levels)) + 1).tolist(), len(levels)]
    paths: dict[int, str] = defaultdict(str)
    for start, end, level in zip(edges, edges[1:], levels[edges[:-1]].tolist(), strict=False):
        if level:
            paths[level] += f"M{start * scale:g} {y}h{(end - start) * scale:g}v1H{start * scale:g}z"
    return paths


@dataclass(frozen=True)
class Lane:
    name: str
    hint: str
    phases: list[tuple[str, float, float]]  # style, from and width in thousandths
    work: dict[int, str]
    end: float | None = None  # per cent, if the end wasn't planned
    cause: str = ""
    severe: bool = False


def timeline(history: History) -> tuple[list[Lane], int]:
    """Draw each worker, and each job that had none. Also count those left out for room."""
    seconds = _span(history)
    everyone = list(history.workers.values())
    chosen = sorted(everyone, key=lambda worker: worker.cause in ("", "walltime", *PLANNED_ENDS))
    chosen = sorted(chosen[:MOST_ROWS], key=lambda worker: worker.number)
    rows = np.full(len(everyone), -1)
    rows[[worker.number for worker in chosen]] = np.arange(len(chosen))
    spans = history.spans[rows[history.spans["worker"]] >= 0]
    columns = 500 if len(chosen) <= 100 else 125
    shares = _shares(spans, rows[spans["worker"]], len(chosen), columns, seconds)

    def phase(style: str, start: float, end: float) -> tuple[str, float, float]:
        return (
            style,
            round(1000 * start / seconds, 1),
            round(1000 * max(end - start, 0) / seconds, 1),
        )

    first_in_job: dict[str, float] = {}
    for worker in everyone:
        first_in_job.setdefault(worker.job, worker.started)
    lanes = []
    for worker, share in zip(chosen, shares, strict=True):
        end, job = history.end_of(worker), history.jobs.get(worker.job)
        ready, started, phases = end if worker.ready is None else worker.ready, worker.started, []
        if job and job.started is not None and started <= first_in_job[job.name] + 1:
            started = job.started
            phases.append(phase("queue" if history.has_queue else "setup", job.submitted, started))
        phases += [phase("setup", started, ready), phase("idle", ready, end)]
        levels = np.digitize(share / worker.threads, [0.005, 0.35, 0.75])
        died = worker.cause not in ("", *PLANNED_ENDS)
        lanes.append(
            Lane(
                worker.name,
                _hint(history, worker),
                phases,
                _boxes(levels, scale=1000 / columns),
                min(100 * end / seconds, 100) if died else None,
                CAUSES.get(worker.cause, worker.cause) if worker.cause != "retired" else "",
                died and worker.cause not in ("walltime", "evicted"),
            )
        )
    empty = [job for job in history.jobs.values() if job.name not in first_in_job]
    for job in empty[: MOST_ROWS - len(lanes)]:
        end = history.end_of(job)
        started = end if job.started is None else job.started
        phases = [phase("queue", job.submitted, started), phase("setup", started, end)]
        hint = f"{job.name}: {job.state} {job.reason or job.queue_reason}"
        failed = job.state == "failed"
        place = min(100 * end / seconds, 100) if failed else None
        cause = "failed" if failed else "no worker"
        lanes.append(Lane(f"job {job.id or job.name}", hint, phases, {}, place, cause, failed))
    return lanes, len(everyone) + len(empty) - len(lanes)


def _hint(history: History, worker: Worker) -> str:
    job = history.jobs.get(worker.job)
    parts = [f"{worker.name} on {worker.host}, process {worker.pid}", job and f"job {job.id}"]
    parts += [f"peak {size_text(worker.peak)}", f"CPU {time_text(worker.cpu)}", worker.detail]
    return ", ".join(part for part in parts if part)


def _steps(values: Table, top: float) -> str:
    heights = (100 - 100 * np.clip(values / top, 0, 1)).round(1).tolist()
    width = 1000 / len(heights)
    return "M0 100" + "".join(f"V{y:g}h{width:g}" for y in heights) + "V100"


@dataclass(frozen=True)
class Plot:
    paths: list[tuple[str, str]]  # style, path
    levels: Marks  # per cent from the bottom
    limits: Marks
    deaths: list[tuple[float, float]]


def activity(history: History) -> Plot | None:
    """Stack the numbers of workers at work, idle, starting and queued."""
    seconds = _span(history)

    def count(intervals: list[tuple[float, float, float]]) -> Table:
        rows = [(a, max(a, b), weight * max(b - a, 0)) for a, b, weight in intervals]
        return total(np.array(rows, [("start", "f8"), ("end", "f8"), ("busy", "f8")]))

    def total(spans: Table) -> Table:
        shares: Table = _shares(spans, np.zeros(len(spans), int), 1, _COLUMNS, seconds)[0]
        return shares

    workers, end_of = list(history.workers.values()), history.end_of
    spans = history.spans.copy()
    spans["busy"] /= np.array([worker.threads for worker in workers])[spans["worker"]]
    ready = count([(start, end, 1) for start, end in history.ready_spans()])
    alive = np.maximum(count([(w.started, end_of(w), 1) for w in workers]), ready)
    queued = count(
        [
            (job.submitted, end_of(job) if job.started is None else job.started, job.workers)
            for job in history.jobs.values()
            if history.has_queue
        ]
    )
    top = math.ceil((alive + queued).max() - 1e-6)
    if top < 1:
        return None
    layers = {"queue": alive + queued, "setup": alive, "idle": ready}
    layers["w3"] = np.minimum(total(spans), ready)
    paths = [(style, _steps(values, top)) for style, values in layers.items()]
    return Plot(paths, [(0, "0"), (100, f"{top:,}")], [], [])


def memory(history: History) -> Plot | None:
    seconds = _span(history)
    highest, held, total, count = np.zeros((4, _COLUMNS))

    def column(time: float) -> int:
        return min(int(_COLUMNS * time / seconds), _COLUMNS - 1)

    workers = [worker for worker in history.workers.values() if worker.peak > 0]
    for worker in workers:
        first, last = column(worker.started), column(history.end_of(worker))
        own = np.zeros((2, _COLUMNS))
        if len(samples := worker.samples):
            # Each sample tells of the time since the one before.
            columns = (samples["time"] * _COLUMNS / seconds).clip(0, _COLUMNS - 1).astype(int)
            following = np.searchsorted(columns, np.arange(first, last + 1)).clip(
                0, len(samples) - 1
            )
            for row, name in enumerate(("peak", "held")):
                own[row, first : last + 1] = samples[name][following]
                np.maximum.at(own[row], columns, samples[name])
        if own[0].max() < worker.peak:
            own[0, last] = float(worker.peak)
        np.maximum(highest, own[0], out=highest)
        np.maximum(held, own[1], out=held)
        total += own[0]
        count += own[0] > 0
    if not workers:
        return None
    limits = sorted({worker.limit for worker in workers if worker.limit})
    peak = float(highest.max())
    top = 1.12 * max([peak, *limits])
    paths = [("highest", _steps(highest, top)), ("mean", _steps(total / count.clip(1), top))]
    if held.any():
        paths.append(("held", _steps(held, top)))
    return Plot(
        paths,
        [(0, "0"), (100 * peak / top, size_text(peak))] if peak > top / 10 else [(0, "0")],
        [(100 * limit / top, size_text(limit)) for limit in {*limits[:1], *limits[-1:]}],
        [
            (min(100 * history.end_of(worker) / seconds, 100), 100 * worker.peak / top)
            for worker in workers
            if worker.cause == "memory"
        ][:200],
    )


@dataclass(frozen=True)
class Spread:
    name: str
    count: int
    typical: float
    bars: list[tuple[float, float, float, str]]  # left, width, height, hint
    ticks: Marks
    slowest: list[tuple[str, str, float]]  # item, worker, seconds


def spreads(history: History) -> list[Spread]:
    """Draw a histogram of item times for each of the functions that took longest."""
    by_name = defaultdict(list)
    for call in history.calls.values():
        if call.histogram:
            by_name[call.name].append(call)
    ranked = sorted(by_name.values(), key=lambda calls: -sum(call.seconds for call in calls))
    return [_spread(calls, list(history.workers)) for calls in ranked[:6]]


def _spread(calls: list[Call], workers: list[str]) -> Spread:
    histogram = sum((call.histogram for call in calls), Counter[int]())
    per = schema.BINS_PER_DECADE
    low, high = min(histogram) // per * per, (max(histogram) // per + 1) * per
    width, tallest = 1000 / (high - low), max(histogram.values())
    bars = [
        (
            (number - low) * width,
            width * 0.9,
            max(100 * count / tallest, 2),  # a lone straggler must show
            f"{count:,} from {time_text(bin_edge(number))} to {time_text(bin_edge(number + 1))}",
        )
        for number, count in sorted(histogram.items())
    ]
    decades = range(low, high + 1, per * math.ceil((high - low) / per / 4))
    slowest = [
        (item_text(index, call.names.get(index, "")), workers[worker], seconds)
        for call in calls
        for index, worker, _, seconds, _ in call.items[
            slowest_of(call.items["seconds"], 3)
        ].tolist()
    ]
    return Spread(
        calls[0].name,
        histogram.total(),
        typical_seconds(calls),
        bars,
        [((number - low) * width / 10, _decade(bin_edge(number))) for number in decades],
        sorted(slowest, key=lambda row: -row[2])[:3],
    )


def _decade(seconds: float) -> str:
    size, unit = next(u for u in ((1, "s"), (1e-3, "ms"), (0, "µs")) if seconds >= u[0] * 0.99)
    return f"{round(seconds / (size or 1e-6), 1):,g} {unit}"


@dataclass(frozen=True)
class TileMap:
    name: str
    grid: list[int]
    height: int
    width: int
    paths: dict[int, str]  # by shade, from 1; -1 for failed
    fastest: float
    slowest: float
    merged: bool


def tile_maps(history: History) -> list[TileMap]:
    calls = [call for call in history.calls.values() if call.grid and len(call.items)]
    calls = [call for call in calls if len(call.grid) <= 32 and math.prod(call.grid) < 2**53]
    return [_tile_map(history, call) for call in sorted(calls, key=lambda c: -c.seconds)[:4]]


def _tile_map(history: History, call: Call) -> TileMap:
    rows, columns = [1, *call.grid][-2:]
    step = math.ceil(max(rows, columns) / _MAP_CELLS)
    cells = np.full((math.ceil(rows / step), math.ceil(columns / step)), -1.0)

    def place(indices: Table) -> tuple[Table, Table]:
        return indices // columns % rows // step, indices % columns // step

    np.maximum.at(cells, place(call.items["index"]), call.items["seconds"])
    fastest, slowest = float(cells[cells >= 0].min()), float(cells.max())
    logs = np.log(np.maximum(cells, schema.SHORTEST) / max(fastest, schema.SHORTEST))
    # Stretching a few per cent of noise over all the shades would show a pattern that isn't there.
    shades = (logs / max(logs.max(), math.log(2)) * _SHADES).astype(int).clip(0, _SHADES - 1) + 1
    shades[cells < 0] = 0
    failed = [f.position for f in history.failures if f.final and f.call == call.number]
    shades[place(np.array(failed, "i8"))] = -1
    paths: dict[int, str] = defaultdict(str)
    for y, row in enumerate(shades):
        for shade, path in _boxes(row, y).items():
            paths[shade] += path
    merged = step > 1 or math.prod(call.grid) > rows * columns
    height, width = cells.shape
    top = max(slowest, 2 * fastest)
    return TileMap(call.name, call.grid, height, width, dict(paths), fastest, top, merged)
