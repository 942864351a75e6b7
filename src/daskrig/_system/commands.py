"""Run one of the site's commands, with a deadline."""

import logging
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from daskrig._plain_data import PlainData
from daskrig._system.files import quotable

_log = logging.getLogger("daskrig.commands")


class Reply(PlainData):
    program: str
    exit_code: int | None  # None: it didn't start, or didn't finish
    output: str
    errors: str

    @property
    def words(self) -> str:
        """What it said, to quote to the user."""
        lines = quotable(f"{self.errors}\n{self.output}").split("\n")
        said = [" ".join(line.split())[:500] for line in lines if line.strip()]
        return "\n".join(said[:20]) or f"{self.program} exited with status {self.exit_code}"

    @property
    def summary(self) -> str:
        return self.words.split("\n")[0][:200]


def run(
    command: Sequence[str],
    seconds: float,
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
    given: str = "",
) -> Reply:
    """Run it with `given` as its input. A failure to start or finish is a reply too."""
    began = time.monotonic()
    # Files, not pipes: a site's wrapper may leave a process behind that holds them open.
    with ExitStack() as stack:
        try:
            files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(3)]
            files[0].write(os.fsencode(given))
            files[0].seek(0)
            # In its own session, so that Ctrl-C doesn't cut a submission in half.
            process = subprocess.Popen(
                command,
                stdin=files[0],
                stdout=files[1],
                stderr=files[2],
                cwd=folder,
                env=environment,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            return Reply(command[0], None, "", f"{command[0]}: {getattr(error, 'strerror', error)}")
        try:
            code = process.wait(seconds)
            note = ""
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            code = None
            note = f"{command[0]} timed out after {seconds:g} s\n"
        # Only the program: its arguments and its output may hold a secret.
        _log.debug("Ran %s: exit code %s after %.2f s", command[0], code, time.monotonic() - began)
        for file in files:
            file.seek(0)
        output, errors = (file.read().decode(errors="replace") for file in files[1:])
        return Reply(command[0], code, output, note + errors)
