"""`[TARGET]`, `[RUN]` and `--set name=value`, which the commands share."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import click

from daskrig import _runs
from daskrig._errors import ConfigError
from daskrig._spec import Spec
from daskrig._spec.messages import quoted
from daskrig._spec.sources import resolve_options
from daskrig._spec.spec import spec_from
from daskrig._spec.validation import canonical

run_argument = click.argument("wanted", metavar="[RUN]", required=False)
set_option = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="NAME=VALUE",
    help="Override a setting, as in --set memory=7GiB. May be repeated.",
)


def load_spec(target: str | None, assignments: Iterable[str]) -> Spec:
    settings = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise ConfigError(f"--set {quoted(name)} has no value. Write --set name=value.")
        settings[canonical(name)] = text
    return spec_from(resolve_options(target, settings))


def with_spec(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add `[TARGET]` and `--set` to a command, and pass it the resolved `spec`."""

    @functools.wraps(function)
    def resolved(*args: Any, target: str | None, assignments: Iterable[str], **rest: Any) -> Any:
        return function(*args, spec=load_spec(target, assignments), **rest)

    return click.argument("target", required=False)(set_option(resolved))


def find_run(wanted: str | None, assignments: Iterable[str]) -> _runs.Run:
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
