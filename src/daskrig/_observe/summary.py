"""The short report, as text."""

import textwrap
import time
from statistics import median

from daskrig._observe.advice import Advice
from daskrig._observe.history import History
from daskrig._observe.usage import Usage, core_time_text
from daskrig._observe.verdict import Verdict
from daskrig._observe.wording import one_line, plain
from daskrig._units import cost_text, count_text, size_text, time_text

_FINDINGS = 8
_CAUSE_LINES = 15


def heading(history: History) -> str:
    run = history.run
    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(run["started"]))
    about = f": {run['backend']}, started {started} from {run['host']}" if run["started"] else ""
    return one_line(f"Run {history.name}{about}")


def figures(history: History, usage: Usage) -> list[tuple[str, str, str]]:
    """List the key figures, each with a label and a remark."""
    started = len(history.workers)
    rows = [("Workers", f"{usage.workers:,}", f"at once; {started:,} in all")]
    if usage.peak:
        limit = f"at the peak; the limit was {size_text(usage.limit)}" if usage.limit else ""
        rows.append(("Memory", size_text(usage.peak), limit or "at one worker's peak"))
    if usage.booked:
        cpu = f", {usage.cpu / usage.booked:.0%} as CPU time" if usage.cpu else ""
        spent = f"{usage.working / usage.booked:.0%} spent on items{cpu}"
        rows.append(("Booked", core_time_text(usage.booked), spent))
    if waits := usage.queue_waits:
        longest = f"longest {time_text(max(waits))}, of {count_text(len(waits), 'job')}"
        rows.append(("Queue", time_text(median(waits)), f"typical wait; {longest}"))
    if usage.cost is not None:
        rows.append(("Cost", cost_text(usage.cost), f"at {history.run['rate']:g} per core-hour"))
    return rows


def _paragraph(text: str) -> str:
    return textwrap.fill(
        text, 100, initial_indent="  - ", subsequent_indent="    ", break_long_words=False
    )


def summary(history: History, verdict: Verdict, usage: Usage, advice: Advice) -> str:
    lines = [f"{verdict.headline}.", heading(history), ""]
    lines += [f"  {label:8} {value} ({note})" for label, value, note in figures(history, usage)]
    if findings := verdict.findings:
        lines += ["", "What went wrong"]
        for found in findings[:_FINDINGS]:
            lines.append(_paragraph(f"{found.title}. {found.text}"))
            if found.trace_has_cause:
                cause = textwrap.dedent(plain(found.trace)).splitlines()
                lines += [f"    {line[:500]}" for line in cause[-_CAUSE_LINES:]]
        if len(findings) > _FINDINGS:
            lines.append(f"  - and {len(findings) - _FINDINGS} more, in the report's page")
    if advice.tips:
        lines += ["", "Next time"]
        lines += [_paragraph(f"{tip.topic}: {tip.text}") for tip in advice.tips]
    if advice.profile:
        lines += [
            "",
            '# For daskrig.yaml. Use it with Cluster("advised").',
            advice.profile.rstrip(),
        ]
    return "\n".join(lines)
