"""`[TARGET]` and `--set name=value`, for the commands that need settings."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import click

from daskrig._errors import ConfigError
from daskrig._spec import Spec
from daskrig._spec.layer import canonical
from daskrig._spec.mistakes import quoted
from daskrig._spec.sources import resolve_typed
from daskrig._spec.spec import spec_from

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
    return spec_from(resolve_typed(target, settings, "--set"))


def with_spec(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add `[TARGET]` and `--set` to a command, and pass it the resolved `spec`."""

    @functools.wraps(function)
    def resolved(*args: Any, target: str | None, assignments: Iterable[str], **rest: Any) -> Any:
        return function(*args, spec=load_spec(target, assignments), **rest)

    return click.argument("target", required=False)(set_option(resolved))
