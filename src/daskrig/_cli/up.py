"""`daskrig up`: keep a cluster for scripts and notebooks to attach to."""

import signal
import time
from contextlib import suppress

import click

from daskrig._cli.arguments import Assignments, load_spec, set_option, target_argument
from daskrig._observe.messages import say


@click.command("up")
@target_argument
@set_option
@click.option("--name", required=True, help="What scripts call the cluster.")
def command(target: str | None, assignments: Assignments, name: str) -> None:
    """Keep a cluster until Ctrl-C, so that scripts skip the queue.

    Scripts and notebooks use it with Cluster("attach", name="NAME").
    With --set idle_timeout=30m, its jobs are freed while nobody does.
    """
    from daskrig._cli.shared_cluster import shared_cluster
    from daskrig._dispatch.worker_registry import error_for

    spec = load_spec(target, assignments)
    _stop_on_signals()
    with suppress(KeyboardInterrupt), shared_cluster(spec, name) as cluster:
        say(f'The cluster is up, for daskrig.Cluster("attach", name="{name}"). Ctrl-C stops it.')
        if cluster.dashboard:
            say(f"Its dashboard is at {cluster.dashboard}")
        while True:
            time.sleep(0.2)
            if state := cluster.new_state():
                say(state)
            if (failure := cluster.new_failure()) and not cluster.has_worked:
                raise error_for(failure)
            if failure:
                say(f"{failure.message}\n  The next call tries again.")


def _stop_on_signals() -> None:
    def stop(number: int, frame: object) -> None:
        for each in numbers:  # A second Ctrl-C must not leave jobs behind.
            signal.signal(each, lambda *_: None)
        raise KeyboardInterrupt

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under `nohup`
        numbers.append(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, stop)
