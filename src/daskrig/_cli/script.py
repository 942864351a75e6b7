"""`daskrig script`."""

import os
import shlex
from pathlib import Path

import click

from daskrig._backends.batch.scheduler import BatchScheduler
from daskrig._backends.batch.script import job_of, render, settings_of
from daskrig._cli.arguments import Assignments, load_spec, set_option, target_argument
from daskrig._spec import Spec, notices, pool_specs


@click.command("script")
@target_argument
@set_option
def command(target: str | None, assignments: Assignments) -> None:
    """Print the script of one job, without submitting it.

    TARGET is a batch back end, or a profile that uses one. RUN stands for the folder that each
    run gets. Where the site allows it, many such jobs go in as one array.
    """
    spec = load_spec(target, assignments)
    _print_script(spec)
    for name, pool in pool_specs(spec).items():
        click.echo(f"\n# A job of the pool {name}:")
        _print_script(pool)
    for notice in notices(spec):
        click.echo(notice, err=True)


def _print_script(spec: Spec) -> None:
    dialect = BatchScheduler(settings_of(spec)).dialect
    job = job_of(spec, spec.memory or 0)
    text = render(dialect, job, spec, spec.runs_dir / "RUN", Path.cwd())
    submit = shlex.join(dialect.submit_command(job))
    click.echo(os.fsencode(f"{text}\n# Submitted with: {submit}"))
