"""`daskrig run`: give one command a cluster."""

import os
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from importlib import resources
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

import click

from daskrig._cli.arguments import (
    Assignments,
    load_spec,
    set_option,
    target_argument,
)
from daskrig._errors import ConfigError
from daskrig._observe.messages import say

if TYPE_CHECKING:
    from daskrig._cli.shared_cluster import SharedCluster

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class _WithCommand(click.Command):
    """Only `--` tells a target from a command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        if at + 1 >= len(args) and not set(args) & set(ctx.help_option_names):
            ctx.fail("Give the command after --, as in: daskrig run hpc -- python script.py")
        ctx.meta["command"] = args[at + 1 :]
        return super().parse_args(ctx, args[:at])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


@click.command("run", cls=_WithCommand)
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
    if not shutil.which(words[0]):
        is_script = words[0].endswith(".py")
        advice = f" For a script, write: -- python {words[0]}" if is_script else " Give its path."
        raise ConfigError(f"The command {words[0]!r} is not found, or is not executable.{advice}")
    # Dask's scheduler and workers must find the modules that lie beside a script.
    scripts = [word for word in words if word.endswith(".py") and os.path.isfile(word)]
    sys.path += [os.path.dirname(os.path.realpath(script)) for script in scripts]
    name = f"run-{uuid.uuid4().hex[:12]}"
    try:
        with shared_cluster(spec, name) as cluster:
            status = _run(words, _environment(cluster, name), cluster)
    except KeyboardInterrupt:
        status = -signal.SIGINT
    sys.exit(status if status >= 0 else 128 - status)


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
    # The handlers stay until the end, so that no signal cuts the cleaning up short.
    events: SimpleQueue[int] = SimpleQueue()
    for number in (*_PASSED_ON, signal.SIGCHLD):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: events.put(number))
    detector = _GroupSignalDetector()
    try:
        child = subprocess.Popen(words, env=environment, close_fds=False)
        while (status := child.poll()) is None:
            with suppress(Empty):
                received = events.get(timeout=0.2)
                if received != signal.SIGCHLD and not detector.was_hit(received):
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
        detector.close()
    return status


class _GroupSignalDetector:
    """Tells whether a signal went to the whole process group, as Ctrl-C does.

    The command has then had it already, and a second one would interrupt its cleaning up.
    Python can't see who sent a signal, so an idle `cat` stands in our group: if it dies of the
    same signal, the group was hit.
    """

    def __init__(self) -> None:
        self._process = self._start()
        self._hits: set[int] = set()  # Handlers may run in another order than the signals came.

    def was_hit(self, number: int) -> bool:
        if number not in self._hits:
            with suppress(subprocess.TimeoutExpired):
                self._hits.add(-self._process.wait(0.25))
                self.close()
                self._process = self._start()
        hit = number in self._hits
        self._hits.discard(number)
        return hit

    def close(self) -> None:
        self._process.communicate()

    def _start(self) -> "subprocess.Popen[bytes]":
        program = shutil.which("cat", path=os.defpath) or "cat"
        return subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
