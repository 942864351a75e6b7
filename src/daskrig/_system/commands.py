"""Run one of the site's commands, with a deadline."""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

_TERMINAL_CODES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def quotable(text: str) -> str:
    """Drop the colours, and whatever else a terminal would obey, from another program's words."""
    return _TERMINAL_CODES.sub("", text).rstrip()


@dataclass(frozen=True)
class Reply:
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
            code, note = process.wait(seconds), ""
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            code, note = None, f"{command[0]} timed out after {seconds:g} s\n"
        for file in files:
            file.seek(0)
        output, errors = (file.read().decode(errors="replace") for file in files[1:])
        return Reply(command[0], code, output, note + errors)
