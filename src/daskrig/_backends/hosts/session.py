"""One `ssh` or `srun` process, and the script that its bash reads on the host."""

import base64
import os
import re
import signal
import socket
import subprocess
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from daskrig._backends.shell import launch_lines, quote
from daskrig._spec import Spec
from daskrig._system.files import append_to_log
from daskrig._worker.remote_host import LOG_PIECE, LOGGED_IN

_SHELL = ("bash", "-s")  # means the same to every login shell
# The script takes its input over, which crashes a bash that is reading its commands from there.
_HANDOVER = """exec bash -c 'IFS= read -r -d "" daskrig_script && eval "$daskrig_script"'"""
_LONGEST_LINE = 2**20
_DRAIN_SECONDS = 2.0

_channels: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def script(spec: Spec, folder: str) -> bytes:
    """One line of launch settings must follow. Bash passes it on, and never parses or shows it."""
    lines = [
        "set +xv",
        "IFS= read -r daskrig_launch || exit",
        # The input ends when the driver gives this job up, or dies: even during the prologue.
        "exec 41<&0 </dev/null",
        "( { while read -r _; do :; done; kill -TERM 0; } <&41 >/dev/null 2>&1 & )",
        "exec 41< <(printf '%s\\n' \"$daskrig_launch\")",
        "unset daskrig_launch",
        f"printf '\\n%s\\n' {quote(LOGGED_IN)}",
        "exec 42>&1 1>&2",
        *launch_lines(spec, folder, "<&41 >&42 41<&- 42>&-"),
    ]
    return os.fsencode("\n".join([_HANDOVER, *lines, "\0"]))


class Session:
    """Its errors go to the job's log. Its output brings the logs of workers that can't see ours.

    `_talk` and `_take` run on its own thread, `daskrig-host`, and call `changed`. The other
    methods are for any thread.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        given: bytes,
        log: Path,
        changed: Callable[[], None],
    ) -> None:
        self.logged_in = False  # the host's shell is running the script
        self._drained = False
        self._exited = 0.0
        self._log = log
        self._changed = changed
        self._piece = re.compile(rf"{LOG_PIECE} ({log.stem}\.\d+\.log) (\S*)\n".encode())
        # Unlike a pipe, a socket can be shut by one thread while another is writing to it.
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(None)
        theirs.settimeout(None)
        _channels.add(self._channel)
        with theirs, open(log if os.access(log.parent, os.W_OK) else os.devnull, "ab") as errors:
            self._process = subprocess.Popen(
                [*command, *_SHELL],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=errors,
                env=environment,
                start_new_session=True,  # no terminal to prompt on, and no Ctrl-C
            )
        self._thread = threading.Thread(
            target=self._talk, args=[given], name="daskrig-host", daemon=True
        )
        self._thread.start()

    @property
    def exit_code(self) -> int | None:
        """None until it has exited and its output has been read, or has had time to be."""
        if (code := self._process.poll()) is None:
            return None
        self._exited = self._exited or time.monotonic()
        # A wrapper may leave a process behind that holds the output open.
        if not self._drained and time.monotonic() - self._exited < _DRAIN_SECONDS:
            return None
        return 128 - code if code < 0 else code

    def hang_up(self) -> None:
        """Ask the host to end the job."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def signal(self, number: signal.Signals) -> None:
        if self._process.poll() is None:
            with suppress(OSError):
                os.killpg(self._process.pid, number)

    def join(self, seconds: float) -> None:
        self._thread.join(max(0.0, seconds))

    def _talk(self, given: bytes) -> None:
        with self._channel, self._channel.makefile("rb") as output, suppress(OSError):
            self._channel.sendall(given, getattr(socket, "MSG_NOSIGNAL", 0))
            while line := output.readline(_LONGEST_LINE):
                self._take(line)
        self._drained = True
        self._process.wait()
        self._changed()

    def _take(self, line: bytes) -> None:
        if line.rstrip() == LOGGED_IN.encode():
            self.logged_in = True
            self._changed()
        elif piece := self._piece.fullmatch(line):
            with suppress(ValueError):
                path = self._log.parent.with_name("workers") / piece[1].decode()
                append_to_log(path, base64.b64decode(piece[2]))
        elif line.strip():
            append_to_log(self._log, line)


def _let_go() -> None:
    """A forked child of the driver must not keep jobs alive after the driver's death."""
    for channel in list(_channels):
        with suppress(OSError):
            os.close(channel.detach())


os.register_at_fork(after_in_child=_let_go)
