"""Check a gateway cluster's options, and choose among running clusters."""

from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from numbers import Number
from os import PathLike
from typing import Any

from daskrig._dask import internals
from daskrig._errors import ConfigError, StartupError
from daskrig._spec.messages import did_you_mean, printable, quoted

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def check(offered: MutableMapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Set the given options in dask-gateway's `Options`, and return them all."""
    mistakes = []
    for name, value in given.items():
        if name not in offered:
            mistakes.append(
                f"The gateway has no option {quoted(name)}.{did_you_mean(name, list(offered))} "
                f"It offers: {', '.join(offered) or 'none'}."
            )
            continue
        try:
            offered[name] = _as_kind_of(offered[name], _plain(_with_text_variables(name, value)))
        except (TypeError, ValueError) as error:
            choices = internals.gateway_choices(offered, name)
            advice = f" Choose from: {', '.join(choices)}." if choices else " Correct it."
            problem = f"{name} can't be a mapping" if isinstance(value, Mapping) else error
            mistakes.append(f"The gateway refuses the option {quoted(name)}: {problem}.{advice}")
    if mistakes:
        raise ConfigError("\n".join(mistakes))
    return dict(offered)


def differing(
    wanted: Mapping[str, Any], running: Mapping[str, Any], defaults: Mapping[str, Any]
) -> list[str]:
    """The names of the options that a running cluster has otherwise."""
    return [
        name for name, value in wanted.items() if running.get(name, defaults.get(name)) != value
    ]


def pick(wanted: str, names: Sequence[str]) -> str:
    """Find a cluster by its name, or the start of it."""
    matches = [name for name in names if name == wanted] or [
        name for name in names if name.startswith(wanted)
    ]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ConfigError(
            f"Several of your clusters start with {quoted(wanted)}: {', '.join(matches)}. "
            "Give more of the name."
        )
    raise StartupError(
        f"You have no running cluster {quoted(wanted)} on the gateway: it has stopped, or the "
        "name is wrong. "
        f"Running now: {', '.join(names) or 'none'}. Leave `name` out to start a new one."
    )


def shown(options: Mapping[str, Any]) -> str:
    """One line, without the values inside mappings, which is where credentials go."""
    texts = {
        name: f"{{{', '.join(value)}}}" if isinstance(value, Mapping) else value
        for name, value in options.items()
    }
    return printable(" ".join(f"{name}={text}" for name, text in texts.items()))


def _with_text_variables(option: str, value: Any) -> Any:
    """A server accepts a number as a variable's value, and then fails to start the scheduler."""
    if "env" not in option.lower() or not isinstance(value, Mapping):
        return value
    return {name: str(v) if isinstance(v, Number | PathLike) else v for name, v in value.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(inner) for name, inner in value.items()}
    return [_plain(inner) for inner in value] if isinstance(value, list | tuple) else value


def _as_kind_of(default: Any, value: Any) -> Any:
    """Profiles and variables hold only text."""
    if isinstance(value, str) and isinstance(default, bool):
        return _FLAGS.get(value.strip().lower(), value)
    if isinstance(value, str) and isinstance(default, int | float):
        with suppress(ValueError):
            return type(default)(value)
    return str(value) if isinstance(default, str) and type(value) in (int, float) else value
