"""From a `Spec` to what a dialect is told, and to the job script."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from daskrig._backends.batch.dialect import Dialect, JobRequest, Settings
from daskrig._backends.shell import launch_lines, quote
from daskrig._backends.supervisor.provider import launch_file
from daskrig._events import pool_of
from daskrig._runs import DRIVER, Run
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
# A worker gets these from its driver, or sets its own. A submitted driver needs the shell's.
_DRIVERS_TOO = re.compile(
    r"DASK_.*|DASKRIG_(?!JOB_).*|XDG_(?!RUNTIME|SESSION).*|PYTHONHASHSEED|.*_THREADS"
    r"|CONDOR_CONFIG|PBS_(SERVER|DEFAULT|CONF_FILE)"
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


def job_of(spec: Spec, memory: int) -> JobRequest:
    """Return one job for workers with this much memory each."""
    workers = spec.workers_per_job
    return JobRequest(
        name="daskrig",
        script="job.sh",
        cores=workers * spec.cores,
        gpus=workers * spec.gpus,
        memory=job_memory(workers, memory),
        seconds=math.ceil(spec.walltime.total_seconds()),
    )


def exports(variables: Mapping[str, str], *, for_driver: bool = False) -> str:
    """Return variables as bash. It goes to disk, so workers get none that may be a credential.

    The schedulers' own options for this, such as `qsub -V`, would put them in the queue's records.
    """

    def is_passed_on(name: str) -> bool:
        if not (name.isascii() and name.isidentifier()) or _JOBS_OWN.fullmatch(name):
            return False
        if for_driver:
            return not belongs_to_node(name) or bool(_DRIVERS_TOO.fullmatch(name))
        variable = {name: variables[name]}
        return not belongs_to_node(name) and masked(variable) == variable

    names = filter(is_passed_on, variables)
    return "".join(f"export {name}={quote(variables[name])}\n" for name in names)


def render(dialect: Dialect, job: JobRequest, spec: Spec, run_dir: Path, folder: Path) -> str:
    """Return a worker job's script. `folder` is where the prologue runs, if the node can see it."""
    launch = f'"$daskrig_run/{launch_file(pool_of(job.submission))}"'
    body = launch_lines(spec, str(folder), f'{launch} "$daskrig_job"')
    if submitted := Run(run_dir).parent():
        body[:0] = _check_on_driver(submitted, launch)
    return job_script(dialect, job, settings_of(spec), run_dir, launch, body)


def _check_on_driver(run: Run, launch: str) -> list[str]:
    """When a submitted driver's whole job dies, so does the watchdog that would cancel this one.

    So a job that finds the driver silent asks for the run's status. That asks the scheduler, and
    if the driver is indeed dead, it cancels all jobs of the run and removes its private files.
    """
    status = [sys.executable, "-P", "-m", "daskrig", "status", str(run.path)]
    return [
        f'if [ -n "$(find {quote(str(run.path / DRIVER))} -mmin +1 2>/dev/null)" ]; then',
        f"    {' '.join(map(quote, status))}",
        f"    [ -e {launch} ] || exit 0",
        "fi",
    ]


def job_script(
    dialect: Dialect,
    job: JobRequest,
    settings: Settings,
    run_dir: Path,
    needed: str,
    body: Sequence[str],
) -> str:
    """The job ends at once if the file `needed`, a word of bash, is gone."""
    mail = (line.format(job.notify) for line in dialect.mail_directives if job.notify)
    theirs = (line.removeprefix(dialect.prefix).strip() for line in settings.directives)
    index = f"${{{dialect.array_index}:-1}}"
    variables = f'"$daskrig_run/{VARIABLES_FILE}"'
    lines = [
        "#!/usr/bin/env bash",
        *(f"{dialect.prefix} {line}" for line in (*dialect.directives(job), *theirs, *mail)),
        "",
        "export DASKRIG_JOB_STARTED=$(date +%s)",
        f"daskrig_job={job.stem(index)}",
        f"daskrig_run={quote(str(run_dir))}",
        'if [ -d "$daskrig_run/jobs" ]; then',
        '    exec >>"$daskrig_run/jobs/$daskrig_job.log" 2>&1',
        f'    [ -e {needed} ] || {{ echo "The run is over."; exit 0; }}',
        "else",
        '    echo "daskrig: $HOSTNAME can\'t see the run folder, $daskrig_run" >&2',
        "fi",
        f"trap 'echo \"{EXIT_NOTE} $?\" >&2' EXIT",
        "shopt -s execfail",
        *([] if dialect.passes_environment else [f"[ ! -r {variables} ] || . {variables}"]),
        "export PATH HOME=${HOME:-~}",
        *body,
    ]
    return "\n".join(lines) + "\n"
