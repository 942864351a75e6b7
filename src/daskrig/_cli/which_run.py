"""`[RUN]`, for the commands that look at one run."""

from collections.abc import Iterable

import click

from daskrig import _runs
from daskrig._cli.target import load_spec
from daskrig._errors import ConfigError
from daskrig._runs import Run

run_argument = click.argument("wanted", metavar="[RUN]", required=False)


def find_run(wanted: str | None, assignments: Iterable[str]) -> Run:
    """Find a run by folder, name or prefix. Given a profile, find the latest in its `runs_dir`."""
    if wanted and (run := _runs.at(wanted)):
        return run
    try:
        return _runs.find(load_spec(None, assignments).runs_dir, wanted)
    except ConfigError as error:
        if not wanted:
            raise
        try:
            spec = load_spec(wanted, assignments)
        except ConfigError:
            raise error from None
    return _runs.find(spec.runs_dir, None)
