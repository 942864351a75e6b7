"""`daskrig script`."""

import os
import shlex
from pathlib import Path

import click

from daskrig._backends.batch.scheduler import BatchScheduler
from daskrig._backends.batch.script import job_of, render, settings_of
from daskrig._cli.arguments import with_spec
from daskrig._spec import Spec, notices


@click.command("script")
@with_spec
def command(spec: Spec) -> None:
    """Print the script of one job, without submitting it.

    TARGET is a batch back end, or a profile that uses one. RUN stands for the folder that each
    run gets. Where the site allows it, many such jobs go in as one array.
    """
    dialect = BatchScheduler(settings_of(spec), Path.cwd()).dialect
    job = job_of(spec, spec.memory or 0)
    text = render(dialect, job, spec, spec.runs_dir / "RUN", Path.cwd())
    submit = shlex.join(dialect.submit_command(job))
    click.echo(os.fsencode(f"{text}\n# Submitted with: {submit}"))
    for notice in notices(spec):
        click.echo(notice, err=True)
