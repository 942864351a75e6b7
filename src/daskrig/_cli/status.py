"""`daskrig status`."""

import time
from contextlib import suppress

import click

from daskrig import _runs
from daskrig._cli.arguments import (
    Assignments,
    find_run,
    load_spec,
    print_json,
    run_argument,
    set_option,
)
from daskrig._errors import ConfigError
from daskrig._observe.messages import one_line, plain, state_rows
from daskrig._observe.record.schema import Snapshot, as_data, read_snapshot
from daskrig._runs import Run
from daskrig._spec import Spec
from daskrig._units import time_text

_STALE_SECONDS = 60


@click.command("status")
@run_argument
@set_option
@click.option("--all", "every", is_flag=True, help="List all runs, newest first.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(wanted: str | None, assignments: Assignments, every: bool, as_json: bool) -> None:
    """Show how a run is going, and whether its driver is alive.

    RUN is a run's folder, its name or the start of its name; by default, the latest run.
    With `gateway`, or a profile for one, list your clusters on the gateway.
    """
    if every:
        runs = _runs.all_runs(load_spec(wanted, assignments).runs_dir)
        _print_table([_brief(run) for run in runs], "There are no runs.", as_json)
    elif spec := _gateway(wanted, assignments):
        from daskrig._attach.gateway.backend import list_clusters

        _print_table(list_clusters(spec), "You have no clusters on this gateway.", as_json)
    else:
        _print_run(find_run(wanted, assignments), as_json)


def _gateway(wanted: str | None, assignments: Assignments) -> Spec | None:
    if wanted == "gateway":
        return load_spec(wanted, assignments)
    with suppress(ConfigError):
        if wanted and (spec := load_spec(wanted, assignments)).backend == "gateway":
            return spec
    return None


def _state_of(run: Run) -> tuple[str, Snapshot | None]:
    alive = run.is_alive()  # first, so that a run which closes meanwhile doesn't look killed
    snapshot = read_snapshot(run)
    if snapshot and snapshot.closed:
        return "closed", snapshot
    if alive:
        return "running", snapshot
    return ("killed" if snapshot else "ended"), snapshot


def _brief(run: Run) -> dict[str, str]:
    state, snapshot = _state_of(run)
    return {
        "run": run.name,
        "state": state,
        "backend": snapshot.backend if snapshot else "",
        "time": time_text(snapshot.seconds) if snapshot else "",
        "done": str(snapshot.done or snapshot.dask_done) if snapshot else "",
        "failed": str(snapshot.failed) if snapshot else "",
    }


def _print_table(rows: list[dict[str, str]], if_empty: str, as_json: bool) -> None:
    if as_json:
        print_json(rows)
    else:
        click.echo(_table(rows) if rows else if_empty)


def _table(rows: list[dict[str, str]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [names, *([one_line(row.get(name, "")) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _print_run(run: Run, as_json: bool) -> None:
    state, snapshot = _state_of(run)
    alive = state == "running"
    if as_json:
        about = {"run": run.name, "folder": str(run.path), "state": state, "alive": alive}
        print_json(about | (as_data(snapshot) if snapshot else {}))
        return
    title = f"{run.name} ({snapshot.backend})" if snapshot else run.name
    rows = [("Run", title), ("Driver", _driver(state, snapshot))]
    if snapshot:
        rows += state_rows(snapshot, alive)
    for label, text in [*rows, ("Folder", str(run.path))]:
        click.echo(plain(f"{label:11}{text}"))


def _driver(state: str, snapshot: Snapshot | None) -> str:
    if not snapshot:
        return "alive, but it has left no status" if state == "running" else "gone, with no status"
    who = f"process {snapshot.pid} on {one_line(snapshot.host)}"
    seconds = time_text(snapshot.seconds)
    silence = max(time.time() - snapshot.started - snapshot.seconds, 0)
    if state == "closed":
        return f"finished: it closed the cluster after {seconds}, {time_text(silence)} ago"
    if state == "killed":
        return (
            f"dead: {who} ended after {seconds} without closing the cluster. "
            "`daskrig clean` cancels any jobs that it left"
        )
    stale = f", but silent for {time_text(silence)}" if silence > _STALE_SECONDS else ""
    return f"alive: {who}, running for {seconds}{stale}"
