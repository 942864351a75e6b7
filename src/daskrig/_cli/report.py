"""`daskrig report`."""

import gc
import json
import os
from dataclasses import asdict
from pathlib import Path

import click

from daskrig._cli.arguments import Assignments, find_run, print_json, run_argument, set_option
from daskrig._cli.submit.state import driver_state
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
    from daskrig._observe.report.report import RunReport

    path = None if output is None else Path(os.path.expanduser(output))
    if path and path.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"-o {output!r}: the suffix picks the format. Use .html, .csv or .json.")
    gc.disable()  # a long record is millions of objects, and none of them is garbage
    click.get_current_context().call_on_close(gc.enable)
    run = find_run(wanted, assignments)
    if run.is_submitted:
        driver = driver_state(run)
        clusters = run.clusters()
        about = plain(f"Run {run.name}: {driver.state}: {driver.text}.")
        if not clusters and path:
            raise ConfigError(f"{about}\nIt has opened no cluster, so there is nothing to write.")
        if not clusters:
            empty = json.dumps({"run": run.name, "state": driver.state}, indent=2)
            click.echo(empty if as_json else f"{about}\nIt has opened no cluster.")
            return
        *earlier, run = clusters
        if earlier:
            names = ", ".join(cluster.name for cluster in earlier)
            about += f"\nThis is its last cluster. The earlier ones have reports too: {names}."
        click.echo(f"{about}\n", err=as_json)
    report = RunReport(run)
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
