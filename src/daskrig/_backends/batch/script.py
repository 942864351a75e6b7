"""The job script. Only `prologue` and `directives` are raw; all other text stays text."""

import math
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from daskrig._backends.batch.dialect import Dialect, Job, Settings

if TYPE_CHECKING:
    from daskrig._spec import Spec

EXIT_NOTE = "daskrig: the job script ended with exit code"

VARIABLE = re.compile(r"\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)(:-[\w/.-]*)?\}", re.ASCII)
KEYWORD = r"(if|elif|while|until|for|then|do|else|test|\[\[?)\s"


def settings_of(spec: "Spec") -> Settings:
    lines = (line.strip() for entry in spec.directives for line in entry.splitlines())
    return Settings(
        backend=spec.backend,
        queue=spec.queue,
        account=spec.account,
        qos=spec.qos,
        memory_request=spec.memory_request,
        directives=tuple(line for line in lines if line),
        submit_args=spec.submit_args,
        cancel_args=spec.cancel_args,
    )


def job_of(spec: "Spec", memory: int) -> Job:
    """Return one job for workers with this much memory each."""
    workers = spec.workers_per_job
    return Job(
        name="daskrig",
        script="job.sh",
        cores=workers * spec.cores,
        gpus=workers * spec.gpus,
        memory=workers * memory,
        seconds=math.ceil(spec.walltime.total_seconds()),
    )


def render(dialect: Dialect, job: Job, spec: "Spec", run_dir: Path, folder: Path) -> str:
    """Return the script. `folder` is where the prologue runs, if the node can see it."""
    theirs = (line.removeprefix(dialect.prefix).strip() for line in settings_of(spec).directives)
    index = f"${{{dialect.array_index}:-1}}"
    lines = [
        "#!/usr/bin/env bash",
        *(f"{dialect.prefix} {line}" for line in (*dialect.directives(job), *theirs)),
        "",
        "export DASKRIG_JOB_STARTED=$(date +%s)",
        f"daskrig_job={job.stem(index)}",
        f"daskrig_run={quote(str(run_dir))}",
        'if [ -d "$daskrig_run/jobs" ]; then',
        '    exec >>"$daskrig_run/jobs/$daskrig_job.log" 2>&1',
        '    [ -e "$daskrig_run/private/launch.json" ] || { echo "The run is over."; exit 0; }',
        "else",
        '    echo "daskrig: $HOSTNAME can\'t see the run folder, $daskrig_run" >&2',
        "fi",
        f"trap 'echo \"{EXIT_NOTE} $?\" >&2' EXIT",
        "shopt -s execfail",
        "export PATH HOME=${HOME:-~}",
        f"cd {quote(str(folder))} 2>/dev/null",
        *prologue_lines(spec.prologue),
        *([f"export DASKRIG_JOB_SCRATCH={expanding(spec.scratch)}"] if spec.scratch else []),
        f"exec {'-- ' if spec.python[0].startswith('-') else ''}{' '.join(map(quote, spec.python))}"
        ' -m daskrig._worker "$daskrig_run/private/launch.json" "$daskrig_job"',
    ]
    return "\n".join(lines) + "\n"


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
        if separable and "&&" in line and not re.match(rf"\s*(#|{KEYWORD})", line):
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
    parts, end = [], 0
    for match in VARIABLE.finditer(text):
        before = text[end : match.start()]
        parts += [quote(before) if before else "", f'"${{{match[1] or match[2]}{match[3] or ""}}}"']
        end = match.end()
    return "".join(parts) + (quote(text[end:]) if text[end:] else "")
