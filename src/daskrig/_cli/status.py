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
from daskrig._cli.submit.record import Ending, SubmittedRun
from daskrig._cli.submit.state import DriverState, RunWatcher, driver_state
from daskrig._errors import ConfigError, DaskrigError
from daskrig._observe.messages import one_line, plain, say, state_rows
from daskrig._observe.record.schema import RunStatus, as_data, read_run_status
from daskrig._runs import Run
from daskrig._spec import Spec
from daskrig._system.polling import polls
from daskrig._units import time_text

_STALE_SECONDS = 60
_TIDYING_SECONDS = 60

_Description = tuple[dict[str, object], list[tuple[str, str]]]  # for JSON, and for a person


@click.command("status")
@run_argument
@set_option
@click.option("--all", "every", is_flag=True, help="List all runs, newest first.")
@click.option("--wait", is_flag=True, help="Wait for the run's end, and exit with its status.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    wanted: str | None, assignments: Assignments, every: bool, wait: bool, as_json: bool
) -> None:
    """Show how a run is going, and whether its driver is alive.

    RUN is a run's folder, its name or the start of its name; by default, the latest run.
    With `gateway`, or a profile for one, list your clusters on the gateway.
    """
    if every and wait:
        raise ConfigError("--wait waits for one run. Leave out --all.")
    if wait:
        run = find_run(wanted, assignments)
        _wait_for(run)
        _print_run(run, as_json)
        raise SystemExit(_exit_status(run))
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


def _wait_for(run: Run) -> None:
    """Say what is being waited for, whenever that changes."""
    watch = RunWatcher(run)
    shown = ""
    while watch.is_going():
        driver = watch.driver or DriverState("running", f"run {run.name}")
        text = f"{driver.state}: {driver.text.partition(', with ')[0]}"
        if text != shown:
            shown = text
            say(plain(f"Waiting. The driver is {text}."))
        time.sleep(0.2)
    # The driver notes the end first, and then stops its command and cancels what is left.
    with suppress(DaskrigError):
        for _ in polls(_TIDYING_SECONDS, 0.5) if run.is_submitted else ():
            submitted = SubmittedRun(run)
            if not (submitted.is_in_queue() if submitted.request.job else run.local_driver()):
                break


def _exit_status(run: Run) -> int:
    """Only `submit` and `run` know a script's own. For any other, the record has to do."""
    if ending := Ending.read(run):
        return ending.exit_status
    if run.is_submitted:  # Its end could not be written down.
        return driver_state(run).exit_status or 1
    state, run_status = _state_of(run)
    return 0 if state == "closed" and run_status and not run_status.error else 1


def _state_of(run: Run) -> tuple[str, RunStatus | None]:
    alive = run.is_alive()  # first, so that a run which closes meanwhile doesn't look killed
    run_status = read_run_status(run)
    if run_status and run_status.closed:
        return "stopped" if run_status.stopped_by else "closed", run_status
    if alive:
        return "running", run_status
    return ("killed" if run_status else "ended"), run_status


def _brief(run: Run) -> dict[str, str]:
    if run.is_submitted:
        blank = dict.fromkeys(["script", "backend", "time", "done", "failed"], "")
        row = {"run": run.name, "state": "damaged"} | blank
        with suppress(ConfigError):
            request = SubmittedRun(run).request
            row |= {"script": one_line(request.command, 40), "backend": request.backend}
            row["state"] = driver_state(run).state
        return row
    state, run_status = _state_of(run)
    return {
        "run": run.name,
        "state": state,
        "script": run_status.script if run_status else "",
        "backend": run_status.backend if run_status else "",
        "time": time_text(run_status.seconds) if run_status else "",
        "done": str(run_status.done or run_status.dask_done) if run_status else "",
        "failed": str(run_status.failed) if run_status else "",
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
    facts, rows = _describe_submitted(run) if run.is_submitted else _describe(run)
    if as_json:
        print_json({"run": run.name, "folder": str(run.path)} | facts)
        return
    for label, text in [*rows, ("Folder", str(run.path))]:
        click.echo(plain(f"{label:11}{text}"))


def _describe(run: Run) -> _Description:
    state, run_status = _state_of(run)
    facts: dict[str, object] = {"state": state, "alive": state == "running"}
    title = f"{run.name} ({run_status.backend})" if run_status else run.name
    rows = [("Run", title), ("Driver", _driver(state, run_status))]
    if not run_status:
        return facts, rows
    return facts | as_data(run_status), rows + state_rows(run_status, state == "running")


def _describe_submitted(run: Run) -> _Description:
    driver = driver_state(run)
    submitted = SubmittedRun(run)
    request = submitted.request
    ids = [receipt.id for receipt in submitted.receipts().values()]
    clusters = run.clusters()
    facts: dict[str, object] = {
        "state": driver.state,
        "alive": driver.exit_status is None,
        "exit_status": driver.exit_status,
        "detail": driver.text,
        "command": request.command,
        "driver_jobs": ids,
        "clusters": [cluster.name for cluster in clusters],
    }
    first, *more = f"{driver.state}: {driver.text}".split("\n")
    rows = [("Run", f"{run.name} ({request.backend})"), ("Command", one_line(request.command))]
    rows += [("Driver", first), *(("", line) for line in more)]
    if len(ids) > 1:
        rows.append(("", f"submitted {len(ids)} times, as jobs {one_line(', '.join(ids))}"))
    if not clusters:
        return facts, rows
    which = f", the last of {len(clusters)}" if len(clusters) > 1 else ""
    rows.append(("Cluster", f"{clusters[-1].name}{which}"))
    cluster_facts, (_run_row, _driver_row, *cluster_rows) = _describe(clusters[-1])
    return cluster_facts | facts, rows + cluster_rows


def _driver(state: str, run_status: RunStatus | None) -> str:
    if not run_status:
        return "alive, but it has left no status" if state == "running" else "gone, with no status"
    who = f"process {run_status.pid} on {one_line(run_status.host)}"
    seconds = time_text(run_status.seconds)
    silence = max(time.time() - run_status.started - run_status.seconds, 0)
    if state == "closed":
        return f"finished: it closed the cluster after {seconds}, {time_text(silence)} ago"
    if state == "stopped":
        cause = one_line(run_status.stopped_by)
        return f"stopped by {cause} after {seconds}, {time_text(silence)} ago"
    if state == "killed":
        return (
            f"dead: {who} ended after {seconds} without closing the cluster. "
            "`daskrig clean` cancels any jobs that it left"
        )
    stale = f", but silent for {time_text(silence)}" if silence > _STALE_SECONDS else ""
    return f"alive: {who}, running for {seconds}{stale}"
