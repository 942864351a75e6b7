"""From a `Spec` to what a dialect is told, and to the job script."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from daskrig._backends.batch.dialect import Dialect, Job, Settings
from daskrig._backends.shell import launch_lines, quote
from daskrig._backends.supervisor.provider import launch_file
from daskrig._events import pool_of
from daskrig._snapshot.context import belongs_to_node
from daskrig._spec import Spec
from daskrig._spec.masking import masked
from daskrig._spec.resources import job_memory

EXIT_NOTE = "daskrig: the job script ended with exit code"
VARIABLES_FILE = "private/variables.sh"
# Bash's own, and what a scheduler may set for each job.
_JOBS_OWN = re.compile(
    r"_|SHLVL|SHELLOPTS|BASH\w*|E?UID|PPID|IFS|daskrig_\w*|KRB5CCNAME|X509_\w*"
    r"|GPU_DEVICE_ORDINAL|OMP_THREAD_LIMIT"
)


def settings_of(spec: Spec) -> Settings:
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


def job_of(spec: Spec, memory: int) -> Job:
    """Return one job for workers with this much memory each."""
    workers = spec.workers_per_job
    return Job(
        name="daskrig",
        script="job.sh",
        cores=workers * spec.cores,
        gpus=workers * spec.gpus,
        memory=job_memory(workers, memory),
        seconds=math.ceil(spec.walltime.total_seconds()),
    )


def exports(variables: Mapping[str, str]) -> str:
    """Return the driver's variables as bash, but none that may be a credential: it goes to disk.

    The schedulers' own options for this, such as `qsub -V`, would put them in the queue's records.
    """
    return "".join(
        f"export {name}={quote(value)}\n"
        for name, value in variables.items()
        if name.isascii() and name.isidentifier() and masked({name: value}) == {name: value}
        if not (belongs_to_node(name) or _JOBS_OWN.fullmatch(name))
    )


def render(dialect: Dialect, job: Job, spec: Spec, run_dir: Path, folder: Path) -> str:
    """Return the script. `folder` is where the prologue runs, if the node can see it."""
    theirs = (line.removeprefix(dialect.prefix).strip() for line in settings_of(spec).directives)
    index = f"${{{dialect.array_index}:-1}}"
    variables = f'"$daskrig_run/{VARIABLES_FILE}"'
    launch = f'"$daskrig_run/{launch_file(pool_of(job.submission))}"'
    lines = [
        "#!/usr/bin/env bash",
        *(f"{dialect.prefix} {line}" for line in (*dialect.directives(job), *theirs)),
        "",
        "export DASKRIG_JOB_STARTED=$(date +%s)",
        f"daskrig_job={job.stem(index)}",
        f"daskrig_run={quote(str(run_dir))}",
        'if [ -d "$daskrig_run/jobs" ]; then',
        '    exec >>"$daskrig_run/jobs/$daskrig_job.log" 2>&1',
        f'    [ -e {launch} ] || {{ echo "The run is over."; exit 0; }}',
        "else",
        '    echo "daskrig: $HOSTNAME can\'t see the run folder, $daskrig_run" >&2',
        "fi",
        f"trap 'echo \"{EXIT_NOTE} $?\" >&2' EXIT",
        "shopt -s execfail",
        *([] if dialect.passes_environment else [f"[ ! -r {variables} ] || . {variables}"]),
        "export PATH HOME=${HOME:-~}",
        *launch_lines(spec, str(folder), f'{launch} "$daskrig_job"'),
    ]
    return "\n".join(lines) + "\n"
