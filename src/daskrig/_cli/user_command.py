"""The command after `--`, for `daskrig run` and `daskrig submit`: checking it, and signals."""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue

import click

from daskrig._errors import ConfigError
from daskrig._spec.messages import did_you_mean
from daskrig._system import commands

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_FIND_MODULE = "import importlib.util as u, sys; print(u.find_spec(sys.argv[1]) is not None)"


class WithCommand(click.Command):
    """Only `--` tells a target from a command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        if at + 1 >= len(args) and not set(args) & set(ctx.help_option_names):
            example = f"daskrig {self.name} hpc -- python script.py"
            ctx.fail(f"Give the command after --, as in: {example}")
        ctx.meta["command"] = args[at + 1 :]
        return super().parse_args(ctx, args[:at])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


def check_command(words: list[str]) -> None:
    """Refuse now what would otherwise fail after a wait in the queue."""
    if not shutil.which(words[0]):
        is_script = words[0].endswith(".py")
        advice = f" For a script, write: -- python {words[0]}" if is_script else " Give its path."
        if len(parts := words[0].split()) > 1 and shutil.which(parts[0]):
            advice = f" Leave out the quotes: -- {words[0]}"
        raise ConfigError(f"The command {words[0]!r} is not found, or is not executable.{advice}")
    program = os.path.basename(words[0])
    arguments = iter(words[1:])
    if _PYTHON.fullmatch(program):
        for word in arguments:
            if word in ("-W", "-X"):
                next(arguments, None)
            elif module := re.fullmatch(r"-[bBdEiIOPqsSuvx]*m(.*)", word):
                return _check_module(words[0], module[1] or next(arguments, ""))
            elif re.match(r"-[bBdEiIOPqsSuvx]*c|-$|--", word):
                return None
            elif not word.startswith("-"):
                return _check_script(word)
    elif program in ("bash", "sh", "Rscript", "julia"):
        script = next(arguments, "-")
        if not script.startswith(("-", "+")) and not shutil.which(script):
            _check_script(script)
    return None


def _check_script(path: str) -> None:
    if not os.path.exists(path):
        folder, name = os.path.split(path)
        others = os.listdir(folder or ".") if os.access(folder or ".", os.R_OK | os.X_OK) else []
        advice = did_you_mean(name, others) or " Check its name, and the current folder."
        raise ConfigError(f"The script {os.path.abspath(path)!r} does not exist.{advice}")


def _check_module(python: str, name: str) -> None:
    package = name.partition(".")[0]  # Looking further would run its code.
    if commands.run([python, "-c", _FIND_MODULE, package], 20).output.strip() == "False":
        raise ConfigError(f"{python} has no module {package!r}. Check its name, or install it.")


def shell_status(status: int) -> int:
    """Turn Python's account of how a process ended into the shell's."""
    return status if status >= 0 else 128 - status


class Signals:
    """Queues the signals that a command's parent gets.

    The handlers stay until the end, so that no signal cuts the cleaning up short.
    """

    def __init__(self, numbers: Iterable[int] = (*_PASSED_ON, signal.SIGCHLD)) -> None:
        self._received: SimpleQueue[int] = SimpleQueue()
        for number in numbers:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: self._received.put(number))
        self._process = self._start()
        self._hits: set[int] = set()  # Handlers may run in another order than the signals came.

    @property
    def idle_pid(self) -> int:
        return self._process.pid

    def wait(self, seconds: float) -> int | None:
        """Return the next signal, or None after that long, or when a child has ended."""
        with suppress(Empty):
            if (number := self._received.get(timeout=seconds)) != signal.SIGCHLD:
                return number
        return None

    def hit_everybody(self, number: int) -> bool:
        """Tell whether a signal went to the whole process group or job, as Ctrl-C does.

        The command has then had it already, and a second one would interrupt its cleaning up.
        Python can't see who sent a signal, so an idle `cat` stands in our group: if it dies of the
        same signal, the group was hit.
        """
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
