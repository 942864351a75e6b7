"""A run's report, in each of its forms."""

import json
import os
import textwrap
import time
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from statistics import median
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from daskrig._errors import ConfigError
from daskrig._observe.messages import one_line, plain
from daskrig._observe.record.history import RunHistory
from daskrig._observe.record.reader import read
from daskrig._observe.report import charts, export
from daskrig._observe.report.advice import advise
from daskrig._observe.report.findings import summarize
from daskrig._observe.report.usage import Usage, core_time_text, limits_text, measure_usage
from daskrig._runs import Run
from daskrig._units import cost_text, count_text, size_text, time_text

_FINDINGS = 8
_CAUSE_LINES = 15


class Figure(NamedTuple):
    label: str
    value: str
    note: str


class RunReport:
    def __init__(self, run: Run) -> None:
        self.history = read(run)
        self.summary = summarize(self.history)
        self.usage = measure_usage(self.history)
        self.advice = advise(self.history, self.usage)

    def text(self) -> str:
        """Write the short report, as text."""
        lines = [f"{self.summary.headline}.", self._heading()]
        for title, figures in self._figures().items():
            lines += ["", title] if title else [""]
            lines += [f"  {label:8} {value} ({note})" for label, value, note in figures]
        if findings := self.summary.findings:
            lines += ["", "What went wrong"]
            for found in findings[:_FINDINGS]:
                lines.append(_paragraph(f"{found.title}. {found.text}"))
                if found.trace_has_cause:
                    cause = textwrap.dedent(plain(found.trace)).splitlines()
                    lines += [f"    {line[:500]}" for line in cause[-_CAUSE_LINES:]]
            if len(findings) > _FINDINGS:
                lines.append(f"  - and {len(findings) - _FINDINGS} more, in the report's page")
        if self.advice.tips:
            lines += ["", "Next time"]
            lines += [_paragraph(f"{tip.title}: {tip.text}") for tip in self.advice.tips]
        if self.advice.profile:
            lines += ["", f"Change only this: {self._keywords()}"]
            lines += ["", '# Or, for daskrig.yaml. Use it with Cluster("advised").']
            lines.append(self.advice.profile.rstrip())
        return "\n".join(lines)

    def page(self) -> str:
        """Write one HTML page, with no scripts and nothing to fetch."""
        history = self.history
        over_time = charts.TimeCharts(history)
        lanes, hidden_lanes = over_time.lanes()
        return _template().render(
            **vars(self),
            heading=self._heading(),
            figures=self._figures(),
            keywords=self._keywords(),
            ticks=over_time.ticks(),
            activity=over_time.activity() if len(lanes) > 12 else None,
            lanes=lanes,
            hidden_lanes=hidden_lanes,
            memory=over_time.memory(),
            histograms=charts.histograms(history),
            tile_maps=charts.tile_maps(history),
            summed=export.left_out(history),
            notices=list(dict.fromkeys(history.notices))[:50],
            config=json.dumps(history.dask.config, indent=1) if history.dask else "",
        )

    def write(self, path: Path) -> str:
        """Write the form that the suffix names, whole or not at all, and say what was done."""
        items = {".csv": export.write_csv, ".json": export.write_json}.get(path.suffix.lower())
        target = Path(os.path.realpath(path))
        partial = target.with_name(f".{target.name[:100]}.{os.getpid()}.partial")
        try:
            with open(partial, "w", encoding="utf-8", newline="") as file:
                if items:
                    items(self.history, file)
                else:
                    file.write(self.page())
            partial.replace(target)
        except OSError as error:
            raise ConfigError(
                f"Can't write {path}: {error.strerror}. Give -o a file in a writable folder."
            ) from None
        finally:
            with suppress(OSError):
                partial.unlink()
        if items and (missing := export.left_out(self.history)):
            return f"Wrote {path}, without {count_text(missing, 'item')} kept only as totals."
        return f"Wrote {path}"

    def _heading(self) -> str:
        run = self.history.run
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.started))
        about = f": {run.backend}, started {started} from {run.host}"
        return one_line(f"Run {self.history.name}{about if run.started else ''}")

    def _keywords(self) -> str:
        """Not as `pools=`, which pasted over a script's own would drop the rest of that."""
        own = dict(self.advice.changes)
        parts = []
        for pool, changes in {"": own, **own.pop("pools", {})}.items():
            if keywords := ", ".join(f"{name}={value!r}" for name, value in changes.items()):
                parts.append(f"in the pool {pool}, {keywords}" if pool else keywords)
        return plain("; ".join(parts))

    def _figures(self) -> dict[str, list[Figure]]:
        """The whole run's, with no title, and then each pool's."""
        whole = _figures(self.history, self.usage)
        if not self.usage.pools:
            return {"": whole}
        groups = {"": [figure for figure in whole if figure.label in ("Booked", "Cost")]}
        for name, usage in self.usage.pools.items():
            title = f"Pool {one_line(name)}" if name else "The ordinary workers"
            part = self.history.pools[name]
            done = sum(call.done for call in part.calls.values())
            failed = sum(call.failed for call in part.calls.values())
            groups[title] = [
                Figure("Items", f"{done:,}", f"{failed:,} failed"),
                *_figures(part, usage),
            ]
        return groups


def _figures(history: RunHistory, usage: Usage) -> list[Figure]:
    rows = [Figure("Workers", f"{usage.workers:,}", f"at once; {len(history.workers):,} in all")]
    if usage.peak:
        limit = f"at the peak, with {limits_text(history.workers.values())}" if usage.limit else ""
        rows.append(Figure("Memory", size_text(usage.peak), limit or "at one worker's peak"))
    if usage.booked:
        cpu = f", {usage.cpu / usage.booked:.0%} as CPU time" if usage.cpu else ""
        if usage.cpu > 1.05 * usage.booked:
            cpu += ", since workers used more cores than they had booked"
        spent = f"{usage.working / usage.booked:.0%} spent on items{cpu}"
        rows.append(Figure("Booked", core_time_text(usage.booked), spent))
    if waits := usage.queue_waits:
        longest = f"longest {time_text(max(waits))}, of {count_text(len(waits), 'job')}"
        rows.append(Figure("Queue", time_text(median(waits)), f"typical wait; {longest}"))
    if usage.cost is not None:
        rate = (
            "of the pools with a rate" if usage.pools else f"at {history.run.rate:g} per core-hour"
        )
        rows.append(Figure("Cost", cost_text(usage.cost), rate))
    return rows


def _paragraph(text: str) -> str:
    return textwrap.fill(
        text, 100, initial_indent="  - ", subsequent_indent="    ", break_long_words=False
    )


def _template() -> jinja2.Template:
    def shown(value: object) -> object:
        if isinstance(value, float):
            return round(value, 2)
        return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value

    environment = jinja2.Environment(
        autoescape=True,
        finalize=shown,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(
        time=time_text, size=size_text, cores=core_time_text, count=count_text, number="{:,}".format
    )
    folder = files(__package__)
    style = Markup((folder / "report.css").read_text("utf-8"))
    text = (folder / "report.html").read_text("utf-8")
    return environment.from_string(text, {"style": style})
