"""`[TARGET]`, `[RUN]`, `--set name=value` and `--json`, which the commands share."""

import json

import click

from daskrig import _runs
from daskrig._errors import ConfigError
from daskrig._spec import Spec
from daskrig._spec.messages import quoted
from daskrig._spec.sources import resolve_options
from daskrig._spec.spec import spec_from
from daskrig._spec.validation import canonical

Assignments = tuple[str, ...]  # the texts of `--set`

target_argument = click.argument("target", required=False)
run_argument = click.argument("wanted", metavar="[RUN]", required=False)
set_option = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="NAME=VALUE",
    help="Override a setting, as in --set memory=7GiB. May be repeated.",
)


def load_spec(target: str | None, assignments: Assignments) -> Spec:
    return spec_from(resolve_options(target, read_assignments(assignments)))


def read_assignments(assignments: Assignments) -> dict[str, str]:
    settings = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise ConfigError(f"--set {quoted(name)} has no value. Write --set name=value.")
        settings[canonical(name)] = text
    return settings


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2))


def find_run(wanted: str | None, assignments: Assignments) -> _runs.Run:
    """Find a run by folder, name or prefix. Given a profile, find the latest in its `runs_dir`."""
    if wanted and (run := _runs.at(wanted)):
        return run
    try:
        run = _runs.find(load_spec(None, assignments).runs_dir, wanted)
        return run if wanted else _whole(run)
    except ConfigError as error:
        if not wanted:
            raise
        try:
            spec = load_spec(wanted, assignments)
        except ConfigError:
            raise error from None
    return _whole(_runs.find(spec.runs_dir, None))


def _whole(run: _runs.Run) -> _runs.Run:
    """Under `daskrig run` or `up`, the command's record has the script's items and the jobs."""
    return _runs.at(run.attached_to() or str(run.path)) or run
