"""`daskrig report`."""

import gc
import os
from dataclasses import asdict
from pathlib import Path

import click

from daskrig._cli.arguments import (
    Assignments,
    find_run,
    print_json,
    run_argument,
    set_option,
)
from daskrig._errors import ConfigError
from daskrig._observe.messages import plain

_SUFFIXES = (".html", ".htm", ".csv", ".json")


@click.command("report")
@run_argument
@set_option
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    help="Write a page (.html), or the items (.csv or .json).",
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
def command(
    wanted: str | None, assignments: Assignments, output: str | None, as_json: bool
) -> None:
    """Say what happened in a run, and what to ask for next time.

    RUN is a run's folder, its name or the start of its name; by default, the latest run.
    It may be finished, killed or still going.
    """
    from daskrig._observe.report.report import Report

    path = None if output is None else Path(os.path.expanduser(output))
    if path and path.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"-o {output!r}: the suffix picks the format. Use .html, .csv or .json.")
    gc.disable()  # a long record is millions of objects, and none of them is garbage
    click.get_current_context().call_on_close(gc.enable)
    report = Report(find_run(wanted, assignments))
    note = report.write(path) if path else ""
    if as_json:
        parts = {
            "run": report.history.name,
            "state": report.history.state,
            "verdict": asdict(report.summary),
            "usage": asdict(report.usage),
            "advice": asdict(report.advice),
        }
        print_json(parts)
    else:
        click.echo(report.text())
    if note:
        click.echo(plain(note), err=True)
