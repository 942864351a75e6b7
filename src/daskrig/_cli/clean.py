"""`daskrig clean`."""

from contextlib import suppress

import click

from daskrig import _runs
from daskrig._backends.batch.watchdog import sweep
from daskrig._cli.arguments import Assignments, load_spec, print_json, set_option, target_argument
from daskrig._cli.submit.state import driver_state
from daskrig._errors import ConfigError, DaskrigError
from daskrig._units import count_text


@click.command("clean")
@target_argument
@set_option
@click.option("--json", "as_json", is_flag=True, help="Print what was done as JSON.")
def command(target: str | None, assignments: Assignments, as_json: bool) -> None:
    """Remove the jobs, keys and scratch files left by dead drivers, and prune old runs.

    The jobs of a run that is still going are never touched. TARGET matters only for its
    `runs_dir`. The exit status is 1 if a scheduler could not be asked.
    """
    spec = load_spec(target, assignments)
    cancelled = {}
    problems = {}
    live = []
    runs = _runs.all_runs(spec.runs_dir)
    for run in runs:  # First, since only this shows that a submitted run's clusters are dead.
        if run.is_submitted:
            with suppress(ConfigError):
                driver_state(run, tidy=False)
    for run in runs:
        if run.is_alive():
            live.append(run.name)
            continue
        try:
            if ids := sweep(run.path):
                cancelled[run.name] = ids
        except (DaskrigError, OSError) as error:
            problems[run.name] = str(error)
    # Only now: a run is kept for as long as it has a ledger.
    pruned = [run.name for run in _runs.prune(spec.runs_dir)]

    if as_json:
        done = {"cancelled": cancelled, "pruned": pruned, "live": live, "problems": problems}
        print_json(done)
    else:
        for name, ids in cancelled.items():
            listed = ", ".join(ids[:8]) + (", …" if ids[8:] else "")
            click.echo(f"Cancelled {count_text(len(ids), 'job')} of run {name}: {listed}")
        if not cancelled and not problems:
            click.echo("No jobs were left behind.")
        if live:
            click.echo(f"Left {count_text(len(live), 'live run')} alone.")
        if pruned:
            click.echo(f"Removed {count_text(len(pruned), 'old run')} from {spec.runs_dir}.")
    for name, problem in problems.items():
        click.echo(f"Run {name} may have left jobs: {problem}", err=True)
    if problems:
        click.echo("Run `daskrig clean` again where its scheduler answers.", err=True)
        raise SystemExit(1)
