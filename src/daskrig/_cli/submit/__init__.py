"""`daskrig submit`: run a command as a job of its own, and return.

    plan.py     what that job asks for
    record.py   a submitted run's files, and its jobs in the queue; start here
    driver.py   the job's first process: runs the command, and submits the next job
    output.py   masks the secrets in what the command prints
    state.py    how the run stands, for `status` and the other commands

No process stays on the login node. So whoever first sees that the run has ended, inside the job or
outside, writes that down and cancels what is left.
"""

import dataclasses
import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from typing import Any

import click

from daskrig import _runs
from daskrig._backends.batch import script
from daskrig._backends.batch.scheduler import Refused
from daskrig._backends.shell import prologue_lines, quote
from daskrig._backends.supervisor.provider import TryLater
from daskrig._cli.arguments import Assignments, load_spec, set_option, target_argument
from daskrig._cli.submit import record
from daskrig._cli.submit.plan import Plan, SubmitOptions, make_plan
from daskrig._cli.user_command import WithCommand, check_command
from daskrig._errors import ConfigError, StartupError
from daskrig._observe.messages import plain, say
from daskrig._spec import notices
from daskrig._spec.masking import masked
from daskrig._spec.sources import SUBMITTED
from daskrig._system.files import write_private
from daskrig._units import count_text, size_text, time_text


@click.command("submit", cls=WithCommand)
@target_argument
@set_option
@click.option("--driver-memory", metavar="SIZE", help="For the command itself. Default: 4GiB.")
@click.option(
    "--driver-walltime",
    metavar="TIME",
    help="Of the command's job. Default: a day, or as long as the queue allows.",
)
@click.option("--notify", metavar="ADDRESS", help="Have the scheduler send mail at the end.")
@click.option(
    "--nodes",
    type=click.IntRange(1),
    metavar="N",
    help="Run the command and its workers in one Slurm job of N nodes.",
)
@click.pass_context
def command(
    ctx: click.Context, /, target: str | None, assignments: Assignments, **options: Any
) -> None:
    """Run a command as a small job of its own, print the run's name, and return.

    In the command, daskrig.Cluster() means TARGET with these settings. At its time limit, or after
    a pre-emption, it is submitted again if its checkpoints have grown. Without a batch scheduler,
    it runs on this machine, apart from the terminal.
    """
    words: list[str] = ctx.meta["command"]
    check_command(words)
    plan = make_plan(target, assignments, SubmitOptions(**options))
    run = None
    try:
        run = _runs.create(plan.spec.runs_dir, is_cluster=False)
        _write_command(run, plan, words)
        started = _submit(run, plan, words) if plan.jobs else _detach(run, plan, words)
    except BaseException as error:
        if run:  # A job that turns up after all then ends at once.
            shutil.rmtree(run.path, ignore_errors=True)
        if not isinstance(error, OSError):
            raise
        raise ConfigError(
            f"{plan.spec.runs_dir} can't be written: {error.strerror}. Set `runs_dir` to a folder "
            "of yours that has room, and that the compute nodes can see."
        ) from None
    _link_from_usual_folder(run)
    for text in (*notices(plan.spec), *plan.remarks, started):
        say(plain(text))
    click.echo(run.name)


def _link_from_usual_folder(run: _runs.Run) -> None:
    """So that a bare `daskrig status` finds a run whose profile has a `runs_dir` of its own."""
    with suppress(OSError, ConfigError):
        usual = load_spec(None, ()).runs_dir
        usual.mkdir(parents=True, exist_ok=True, mode=0o700)
        if not (usual / run.name).exists():
            (usual / run.name).symlink_to(run.path)


def _write_command(run: _runs.Run, plan: Plan, words: list[str]) -> None:
    """It is private, and goes when the run ends, since an argument or setting may be a secret."""
    from daskrig._checkpoint.store import growth  # It would slow `daskrig --help`.

    folder = os.getcwd()
    target = {"target": plan.target, "settings": plan.overrides, "folder": folder}
    variables = {
        SUBMITTED: json.dumps(target),
        _runs.SUBMITTED_VARIABLE: str(run.path),
        growth.VARIABLE: str(run.path / record.GROWTH),
    }
    # The one that this shell would run, though a site may give jobs another PATH.
    program = os.path.join(folder, shutil.which(words[0]) or words[0])
    enter = f"cd {quote(folder)} || exit"
    lines = [
        enter,
        # A prologue prepares a compute node, and this machine is prepared already.
        *prologue_lines(plan.spec.prologue if plan.jobs else ()),
        enter,
        *(f"export {name}={quote(value)}" for name, value in variables.items()),
        "export PYTHONUNBUFFERED=${PYTHONUNBUFFERED-1}",
        f"exec {' '.join(map(quote, [program, *words[1:]]))}",
    ]
    (run.path / "private").mkdir(mode=0o700)
    write_private(run.path / record.COMMAND, os.fsencode("\n".join(lines) + "\n"))


def _request(plan: Plan, words: list[str]) -> record.SubmitRequest:
    return record.SubmitRequest(
        command=masked(shlex.join(words)),
        folder=os.getcwd(),
        python=sys.executable,
        backend=plan.spec.backend,
        site=record.this_site(),
        settings=plan.settings,
        holds_workers=plan.holds_workers,
        cluster=plan.cluster,
    )


def _submit(run: _runs.Run, plan: Plan, words: list[str]) -> str:
    refusal = ""
    for job in plan.jobs:
        submitted = record.SubmittedRun.begin(
            run, dataclasses.replace(_request(plan, words), job=job)
        )
        dialect = submitted.scheduler.dialect
        if not dialect.passes_environment:
            variables = script.exports(os.environ, for_driver=True)
            write_private(run.path / script.VARIABLES_FILE, os.fsencode(variables))
        try:
            id = submitted.send()
        except Refused as error:
            refusal = str(error)
            continue
        except TryLater as error:
            raise StartupError(f"The job was not submitted: {error}. Try again later.") from None
        run.forget_driver()
        size = count_text(job.nodes, "node") if plan.holds_workers else size_text(job.memory)
        return (
            f"{dialect.label} job {id} ({size}, up to {time_text(job.seconds)}) will run the "
            "command. See `daskrig status` and `daskrig logs`."
        )
    raise plan.rejection(dialect, refusal)


def _detach(run: _runs.Run, plan: Plan, words: list[str]) -> str:
    submitted = record.SubmittedRun.begin(run, _request(plan, words))
    with open(submitted.log(1), "ab") as log:
        # Nobody's child, so that it outlives whatever kills this shell's process tree.
        started = subprocess.run(
            ["/bin/sh", "-c", '"$@" >&2 & echo $!', "daskrig", *submitted.driver_command(1)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
            check=True,
        )
    run.note_driver(int(started.stdout))
    return "The command runs on this machine. See `daskrig status` and `daskrig logs`."
