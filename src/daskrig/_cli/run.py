"""`daskrig run`: give one command a cluster."""

import os
import signal
import subprocess
import sys
import uuid
from importlib import resources
from typing import TYPE_CHECKING

import click

from daskrig._cli.arguments import Assignments, load_spec, set_option, target_argument
from daskrig._cli.submit.record import Ending
from daskrig._cli.user_command import Signals, WithCommand, check_command, shell_status
from daskrig._errors import ConfigError
from daskrig._observe.messages import say
from daskrig._runs import Run

if TYPE_CHECKING:
    from daskrig._cli.shared_cluster import SharedCluster


@click.command("run", cls=WithCommand)
@target_argument
@set_option
@click.pass_context
def command(ctx: click.Context, target: str | None, assignments: Assignments) -> None:
    """Start a cluster, run a command on it, and clean up.

    In the command, daskrig.Cluster() and Dask's Client() connect to that cluster.
    Signals are passed on, and the exit status is the command's.
    """
    from daskrig._cli.shared_cluster import shared_cluster

    words: list[str] = ctx.meta["command"]
    spec = load_spec(target, assignments)
    check_command(words)
    # Dask's scheduler and workers must find the modules that lie beside a script.
    scripts = [word for word in words if word.endswith(".py") and os.path.isfile(word)]
    sys.path += [os.path.dirname(os.path.realpath(script)) for script in scripts]
    name = f"run-{uuid.uuid4().hex[:12]}"
    try:
        with shared_cluster(spec, name) as cluster:
            status = _run(words, _environment(cluster, name), cluster)
            Ending.of_command(status).write(Run(cluster.run_dir))
    except KeyboardInterrupt:
        status = -signal.SIGINT
    sys.exit(shell_status(status))


def _environment(cluster: "SharedCluster", name: str) -> dict[str, str]:
    embedded = cluster.embedded
    folder = embedded.private / "startup"
    folder.mkdir()
    startup = resources.files("daskrig._cli").joinpath("sitecustomize.py").read_bytes()
    (folder / "sitecustomize.py").write_bytes(startup)
    variables = {
        "DASKRIG_RUN": name,
        "DASK_SCHEDULER_ADDRESS": embedded.scheduler.address,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
    }
    if embedded.key_file:
        for setting in ("CA_FILE", "CLIENT__CERT", "CLIENT__KEY"):
            variables[f"DASK_DISTRIBUTED__COMM__TLS__{setting}"] = embedded.key_file
    return {**os.environ, **variables}


def _run(words: list[str], environment: dict[str, str], cluster: "SharedCluster") -> int:
    signals = Signals()
    try:
        child = subprocess.Popen(words, env=environment, close_fds=False)
        while (status := child.poll()) is None:
            if (received := signals.wait(0.2)) and not signals.hit_everybody(received):
                child.send_signal(received)
            if (state := cluster.new_state()) and cluster.is_queued:
                say(state)
            if failure := cluster.new_failure():
                say(failure.message)
    except OSError as error:
        raise ConfigError(
            f"The command {words[0]!r} can't be run: {error.strerror}. If it is a script, check "
            "its first line, or put its interpreter before it."
        ) from None
    finally:
        signals.close()
    return status
