"""What `bash -s` reads on a host. Only `prologue` is raw; all other text stays text."""

import os

from daskrig._backends.batch.script import expanding, prologue_lines, quote
from daskrig._spec import Spec
from daskrig._worker.keeper import ARRIVED

SHELL = ("bash", "-s")  # means the same to every login shell
# The script takes its input over, which crashes a bash that is reading its commands from there.
_HANDOVER = """exec bash -c 'IFS= read -r -d "" daskrig_script && eval "$daskrig_script"'"""


def render(spec: Spec, folder: str) -> bytes:
    """One line of launch settings must follow. Bash passes it on, and never parses or shows it."""
    python = f"{'-- ' * spec.python[0].startswith('-')}{' '.join(map(quote, spec.python))}"
    lines = [
        "set +xv",
        "IFS= read -r daskrig_launch || exit",
        # The input ends when the driver gives this job up, or dies: even during the prologue.
        "exec 41<&0 </dev/null",
        "( { while read -r _; do :; done; kill -TERM 0; } <&41 >/dev/null 2>&1 & )",
        "exec 41< <(printf '%s\\n' \"$daskrig_launch\")",
        "unset daskrig_launch",
        f"printf '\\n%s\\n' {quote(ARRIVED)}",
        "exec 42>&1 1>&2",
        f"cd {quote(folder)} 2>/dev/null",
        *prologue_lines(spec.prologue),
        *([f"export DASKRIG_JOB_SCRATCH={expanding(spec.scratch)}"] if spec.scratch else []),
        f"exec {python} -m daskrig._worker <&41 >&42 41<&- 42>&-",
    ]
    return os.fsencode("\n".join([_HANDOVER, *lines, "\0"]))
