"""Bash that starts a launcher on a node. Only `prologue` is raw; all other text stays text."""

import os
import re
import shlex
from collections.abc import Sequence

from daskrig._spec import Spec
from daskrig._system.gpus import GPU_VARIABLES

_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)(:-[\w/.-]*)?\}", re.ASCII)
_KEYWORD = r"(if|elif|while|until|for|then|do|else|test|\[\[?)\s"
# With --cleanenv or --containall, only variables with these prefixes enter a container.
_FOR_CONTAINERS = (
    f"for daskrig_name in DASKRIG_JOB_SCRATCH {' '.join(GPU_VARIABLES)}; do",
    '    [ -z "${!daskrig_name-}" ] ||',
    '        export {APPTAINER,SINGULARITY}ENV_$daskrig_name="${!daskrig_name}"',
    "done",
)


def launch_lines(spec: Spec, folder: str, arguments: str) -> list[str]:
    """Run the prologue, in `folder` if the node can see it, and become `daskrig._worker`."""
    python = "-- " * spec.python[0].startswith("-") + " ".join(map(quote, spec.python))
    return [
        f"cd {quote(folder)} 2>/dev/null",
        *prologue_lines(spec.prologue),
        *([f"export DASKRIG_JOB_SCRATCH={expanding(spec.scratch)}"] if spec.scratch else []),
        *(_FOR_CONTAINERS if spec.scratch or spec.gpus else []),
        f"exec {python} -m daskrig._worker {arguments}",
    ]


def prologue_lines(entries: Sequence[str]) -> list[str]:
    """Make any failing line end the job.

    `set -e` won't do: it also trips on what `module`, `conda activate` and sourced files try and
    shrug off, and it misses a failure to the left of `&&`.
    """
    if not entries:
        return []
    lines = "\n".join(entries).replace("\r\n", "\n").split("\n")
    separable = all(map(_stands_alone, lines))
    checked = []
    for line in lines:
        checked.append(line)
        if separable and "&&" in line and not re.match(rf"\s*(#|{_KEYWORD})", line):
            checked.append(f"daskrig_check $? {quote(line.strip())}")
    return [
        "",
        "daskrig_check() {",
        '    if [ "$1" = 0 ] || [ ${#BASH_SOURCE[@]} -gt $daskrig_depth ]; then return 0; fi',
        '    echo "daskrig: the prologue failed at: $2" >&2',
        '    exit "$1"',
        "}",
        "daskrig_depth=$((${#BASH_SOURCE[@]} + 1))",
        "trap 'daskrig_check $? \"$BASH_COMMAND\"' ERR",
        "set -o pipefail --",
        *checked,
        "",
    ]


def _stands_alone(line: str) -> bool:
    """Tell whether another command can safely be put after this line."""
    try:
        words = shlex.split(line, comments=True)
    except ValueError:
        return False
    return "<<" not in line and not (words and words[-1].endswith(("&&", "|", ";;", "(", "{")))


def quote(text: str) -> str:
    """Write one word for bash, on one line: some schedulers obey directives anywhere in a file."""
    if text.isprintable():
        return shlex.quote(text)
    plain = re.compile(rb"[\w /.,:=+-]")
    escaped = (
        chr(byte) if plain.match(bytes([byte])) else f"\\x{byte:02x}" for byte in os.fsencode(text)
    )
    return f"$'{''.join(escaped)}'"


def expanding(text: str) -> str:
    """Write one word for bash in which variables expand, and a leading `~`, but nothing else."""
    text = re.sub(r"^~(?=/|\Z)", "${HOME}", text)
    parts = []
    end = 0
    for match in _VARIABLE.finditer(text):
        before = text[end : match.start()]
        parts += [quote(before) if before else "", f'"${{{match[1] or match[2]}{match[3] or ""}}}"']
        end = match.end()
    return "".join(parts) + (quote(text[end:]) if text[end:] else "")
