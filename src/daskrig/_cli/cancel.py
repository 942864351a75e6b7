"""`daskrig cancel`."""

import signal
from collections.abc import Callable

import click

from daskrig._backends.batch.watchdog import sweep
from daskrig._cli.arguments import Assignments, find_run, run_argument, set_option
from daskrig._cli.submit.record import BY_CANCEL, SubmittedRun
from daskrig._cli.submit.state import driver_state
from daskrig._errors import ConfigError, DaskrigError
from daskrig._observe.messages import plain, say
from daskrig._runs import Run
from daskrig._system import processes
from daskrig._system.polling import polls

_PATIENCE_SECONDS = 45.0  # a little more than a cluster takes to close
_QUIET_SECONDS = 5.0


@click.command("cancel")
@run_argument
@set_option
def command(wanted: str | None, assignments: Assignments) -> None:
    """Stop a run, and cancel all of its jobs. Its checkpoints stay.

    RUN is a run's folder, its name or the start of its name; by default, the latest run.
    The exit status is 1 if the run may still be going.
    """
    run = find_run(wanted, assignments)
    run = run.parent() or run
    was_live = driver_state(run).exit_status is None if run.is_submitted else run.is_alive()
    try:
        if was_live:
            run.ask_to_cancel()
        problem = _cancel_submitted(run) if run.is_submitted else _cancel_driver(run)
    except DaskrigError as error:
        problem = str(error)
    except OSError as error:
        raise ConfigError(
            f"{run.path} can't be written: {error.strerror}. Make room there, or cancel the run's "
            "job by hand."
        ) from None
    if problem:
        say(plain(f"Run {run.name} was asked to stop, but may not have: {problem}."))
        raise SystemExit(1)
    click.echo(f"Cancelled run {run.name}." if was_live else f"Run {run.name} has ended already.")


def _cancel_submitted(run: Run) -> str:
    submitted = SubmittedRun(run)

    def has_left_the_queue() -> bool:
        submitted.cancel_jobs()  # each time, as the driver may just have submitted its successor
        return not submitted.is_in_queue()

    if not run.is_cancelled():
        pass  # It had ended, but may have left jobs.
    elif not submitted.is_in_queue():  # A driver that runs elsewhere finds the request by itself.
        _wait(lambda: not (run.local_driver() or (run.is_alive() and run.has_driver())))
    elif _wait(has_left_the_queue):
        BY_CANCEL.write(run)
    driver = driver_state(run)
    if driver.exit_status is None:
        return f"it is {driver.state}: {driver.text}"
    run.remove_leftovers()
    submitted.sweep_clusters()
    return ""


def _cancel_driver(run: Run) -> str:
    """A driver on another machine finds the request in its folder, and signals itself."""
    pid = run.local_driver()
    if pid and run.take_cancel():
        processes.send_signal(pid, signal.SIGTERM)
        processes.send_signal(pid, signal.SIGCONT)  # after Ctrl-Z
    if not _wait(lambda: not run.is_alive()):
        if not (pid and pid == run.local_driver()):
            return "its driver is on another machine, and doesn't answer. Try there"
        processes.kill_family(pid)
        _wait(lambda: not run.is_alive())
    sweep(run.path)
    return ""


def _wait(is_done: Callable[[], bool]) -> bool:
    has_spoken = False
    for waited in polls(_PATIENCE_SECONDS, 0.1, 2.0):
        if is_done():
            return True
        if waited > _QUIET_SECONDS and not has_spoken:
            has_spoken = True
            say("Waiting for the run to stop.")
    return False
