"""`daskrig logs`."""

import re
from dataclasses import replace
from itertools import chain

import click

from daskrig._cli.arguments import Assignments, find_run, print_json, run_argument, set_option
from daskrig._cli.submit.record import SubmittedRun
from daskrig._cli.submit.state import RunWatcher, driver_state
from daskrig._errors import ConfigError
from daskrig._observe.logs import Log, all_logs, matching, owner_of_workers, read_logs
from daskrig._observe.messages import one_line, plain
from daskrig._runs import Run
from daskrig._units import size_text

_LINES_OF_EACH = 20
_DASKS_ROUTINE = re.compile(r"^[\d :,-]*distributed[\w.]* - INFO - .*\n", re.MULTILINE)


@click.command("logs")
@run_argument
@set_option
@click.option("-w", "--worker", metavar="NAME", help="Show this worker's log.")
@click.option("-j", "--job", metavar="NAME", help="Show this job's log, by name or scheduler's id.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the run ends.")
@click.option("-n", "--lines", type=click.IntRange(0), help="Show only so many last lines of each.")
@click.option("--list", "as_list", is_flag=True, help="List the logs.")
@click.option("--json", "as_json", is_flag=True, help="List the logs as JSON.")
def command(
    wanted: str | None,
    assignments: Assignments,
    worker: str | None,
    job: str | None,
    follow: bool,
    lines: int | None,
    as_list: bool,
    as_json: bool,
) -> None:
    """Show what a submitted command, and a run's workers and jobs, printed.

    RUN is a run's folder, its name or the start of its name; by default, the latest run.
    It may also name a worker or job of the latest run.
    Without --worker or --job, a submitted command's output is shown whole, after the last 20
    lines of every other log, less Dask's INFO lines.
    """
    asked = [(kind, name) for kind, name in (("worker", worker), ("job", job)) if name]
    try:
        run = owner_of_workers(find_run(wanted, assignments))
    except ConfigError:  # so it may be the name of a worker or job
        run = owner_of_workers(find_run(None, assignments))
        named = [log for log in _logs_of(run, with_ids=True) if wanted in (log.name, log.id)]
        if not named:
            raise
        asked += [(log.kind, log.name) for log in named]
    logs = _logs_of(run, with_ids=bool(job) or as_list or as_json)
    chosen = [log for kind, name in asked for log in _named(run, logs, kind, name)]
    if as_list or as_json:
        _list(chosen or logs, as_json)
        return
    last = _LINES_OF_EACH if lines is None and not asked else lines
    go_on = RunWatcher(run).is_going if follow else lambda: False
    texts = read_logs(lambda: chosen or all_logs(run), last, go_on)
    if run.is_submitted and not asked:
        others = [log for log in logs if not log.path.is_relative_to(run.path)]
        # What items print reaches the command's output too, so it is the only one to follow.
        ends = read_logs(lambda: [] if follow else others, last, lambda: False)
        texts = chain(
            ((log, said) for log, text in ends if (said := _DASKS_ROUTINE.sub("", text))),
            read_logs(lambda: all_logs(run), lines, go_on),
        )
    shown = None
    gap = ""  # what it takes to leave one empty line above the next heading
    try:
        for log, text in texts:
            if log != shown and len(chosen) != 1:
                click.echo(f"{gap}==> {log.kind} {one_line(log.name)} <==")
            # Progress bars redraw with a carriage return.
            click.echo(plain(text.replace("\r\n", "\n").replace("\r", "\n")), nl=False)
            shown = log
            gap = "\n" if text.endswith("\n") else "\n\n"
    except BrokenPipeError:  # as under `| head`, which click handles
        raise
    except OSError as error:
        raise ConfigError(
            f"A log can't be read: {error}. Check its permissions, and try again."
        ) from None
    except KeyboardInterrupt:
        return
    if shown is None and lines != 0:
        why = f" It is {driver_state(run).state}." if run.is_submitted else ""
        click.echo(f"Nothing was printed there, in run {one_line(run.name)}.{why}", err=True)


def _logs_of(run: Run, with_ids: bool) -> list[Log]:
    """A submitted run's are its last cluster's, and then its own."""
    if not run.is_submitted:
        return all_logs(run, with_ids)
    ids = {f"driver-{n}": receipt.id for n, receipt in SubmittedRun(run).receipts().items()}
    own = [replace(log, id=ids.get(log.name, "")) for log in all_logs(run)]
    owners = map(owner_of_workers, run.clusters()[-1:])
    return [*(log for cluster in owners for log in all_logs(cluster, with_ids)), *own]


def _named(run: Run, logs: list[Log], kind: str, name: str) -> list[Log]:
    if found := matching(logs, kind, name):
        return found
    names = [log.label for log in logs if log.kind == kind]
    if names:
        there = f"There are {', '.join(names[:8])}" + (" and more" if len(names) > 8 else "")
    else:
        there = f"No {kind} has written one; a queued job has none yet"
    problem = f"Run {run.name} has no log of a {kind} {name!r}. {there}"
    raise ConfigError(f"{plain(problem)}. `daskrig logs --list` shows them all.")


def _list(logs: list[Log], as_json: bool) -> None:
    if as_json:
        rows = [{**vars(log), "path": str(log.path), "bytes": log.size} for log in logs]
        print_json(rows)
        return
    for log in logs:
        click.echo(plain(f"{log.kind:7}{log.label:24} {size_text(log.size):>10}  {log.path}"))
