"""Parsers for the settings that are not quantities."""

import numbers
import os
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from daskrig._errors import ConfigError
from daskrig._spec.messages import did_you_mean, quoted, refuse
from daskrig._spec.quantities import parse_count, parse_number

MAX_DEPTH = 20
BATCH = ("slurm", "pbs", "lsf", "sge", "htcondor")
BACKENDS = ("local", "debug", *BATCH, "allocation", "ssh", "gateway", "attach")
_LEVELS = {"debug": 10, "info": 20, "warning": 30, "warn": 30, "error": 40, "critical": 50}
_FLAGS = dict.fromkeys(("true", "yes", "on", "y", "1"), True)
_FLAGS |= dict.fromkeys(("false", "no", "off", "n", "0"), False)


class Unquoted(str):
    """Text that stood in YAML without quotes, so that it may mean a number or a flag."""

    __slots__ = ()


def added_backends() -> list[str]:
    """Name the back ends that other packages have installed. This reads every package's data."""
    from importlib.metadata import entry_points

    return sorted(entry_points(group="daskrig.backends").names)


def find_backend(name: str) -> str | None:
    name = name.strip().lower()
    if name in BACKENDS:
        return name
    return next((added for added in added_backends() if added.lower() == name), None)


def parse_backend(value: object) -> str:
    name = parse_text(value)
    if found := find_backend(name):
        return found
    known = [*BACKENDS, *added_backends()]
    raise ConfigError(
        f"there is no back end {quoted(name)}.{did_you_mean(name, known)} "
        f"The back ends are {', '.join(known)}."
    )


def _as_text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        value = str(value) if abs(int(value)) < 10**30 else value
    if not isinstance(value, str):
        kind = "mapping" if isinstance(value, Mapping) else type(value).__name__
        hint = (
            " In YAML, quote text that holds ': ' or starts with '{'." if kind == "mapping" else ""
        )
        raise ConfigError(f"expected text, not a value of type {kind}.{hint}")
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", value):
        raise ConfigError("the text holds a NUL or a broken character. Remove it.")
    return str.__str__(value)  # a plain `str`, also for an enum or `Unquoted`


def _one_line(value: object) -> str:
    text = _as_text(value)
    if found := re.search("[\0-\x1f\x7f-\x9f\u2028\u2029]", text):
        raise ConfigError(
            f"the text holds a line break or control character ({found[0]!r}). Write one line."
        )
    return text


def parse_text(value: object) -> str:
    text = _one_line(_as_text(value).strip())
    if re.fullmatch("[“”„‘’].*[“”‘’]", text):
        raise ConfigError("the text is in curly quotes. Use straight ones, or none.")
    return text


def parse_path(value: object) -> Path:
    text = os.path.expanduser(os.path.expandvars(parse_text(value)))
    if unset := re.search(r"\$\{?([A-Za-z_]\w*)", text):
        raise ConfigError(
            f"{quoted(text)} uses ${unset[1]}, which is not set here. Set it, or leave it out."
        )
    return Path(os.path.abspath(text))


def _flag(value: object) -> bool | None:
    if isinstance(value, str):
        return _FLAGS.get(value.strip().lower())
    return bool(value) if isinstance(value, int) and value in (0, 1) else None


def parse_flag(value: object) -> bool:
    flag = _flag(value)
    if flag is None:
        raise ConfigError(f"{quoted(value)} is neither true nor false. Write one of the two.")
    return flag


def parse_dashboard(value: object) -> bool | str:
    if (flag := _flag(value)) is not None:
        return flag
    match = re.fullmatch(r"(?:([\w.-]*|\[[0-9a-fA-F:]+\]):)?([0-9]{1,5})", parse_text(value))
    if not match or int(match[2]) > 65535:
        raise ConfigError(
            f"{quoted(value)} is not true, false or an address such as ':8787' or 'localhost:8787'."
        )
    return f"{match[1] or ''}:{match[2]}"


def parse_level(value: object) -> int:
    try:
        return _LEVELS.get(str(value).strip().lower()) or parse_count(value, 0)
    except ValueError:
        raise ConfigError(
            f"{quoted(value)} is not a level: debug, info, warning, error, critical or a number."
        ) from None


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        text = parse_text(value).lower()
        if text not in choices:
            raise ConfigError(
                f"{quoted(value)} is not one of {', '.join(choices)}.{did_you_mean(text, choices)}"
            )
        return text

    return parse


def _entries(value: object) -> list[object]:
    entries = list(value) if isinstance(value, list | tuple) else [value]
    return [entry for entry in entries if entry is not None]


def parse_shell(value: object) -> tuple[str, ...]:
    """Keep each entry whole: one may be a loop or a here-document."""
    texts = (_as_text(entry).replace("\r\n", "\n").rstrip("\n") for entry in _entries(value))
    return tuple(text for text in texts if text.strip())


def parse_lines(value: object) -> tuple[str, ...]:
    lines = (line.strip() for text in parse_shell(value) for line in text.splitlines())
    return tuple(line for line in lines if line)


def parse_directives(value: object) -> tuple[str, ...]:
    if isinstance(value, list) and any(entry is None for entry in value):
        raise ConfigError("an entry is empty. YAML takes #SBATCH for a comment, so quote the line.")
    return parse_lines(value)


def parse_arguments(value: object) -> tuple[str, ...]:
    if not isinstance(value, str):
        return tuple(_as_text(entry) for entry in _entries(value))
    text = _as_text(value)
    try:
        return tuple(shlex.split(text))
    except ValueError:
        raise ConfigError("a quote is left open. Close it, or give a list of words.") from None


def parse_python(value: object) -> tuple[str, ...]:
    words: tuple[str, ...] = ()
    if isinstance(value, str):
        first = value.split()[0]
        # `/opt/my env/bin/python` is one word, and `/usr/bin/env python` is two.
        if "/" in first and first[0] not in "'\"" and not os.path.isfile(os.path.expanduser(first)):
            words = (parse_text(value),)
    words = words or parse_arguments(value)
    if not words or not words[0]:
        raise ConfigError("no interpreter is named. Give its path, or a list of words.")
    return (os.path.expanduser(words[0]), *words[1:])


def parse_hosts(value: object) -> tuple[str, ...]:
    texts = (_as_text(entry) for entry in _entries(value))
    hosts = tuple(_one_line(host) for text in texts for host in re.findall(r"[^\s,]+", text))
    for host in hosts:
        if host.startswith("-"):
            raise ConfigError(f"{quoted(host)} is an option, not a host. Put it in ~/.ssh/config.")
    return hosts


def parse_mapping(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(
            f"expected a mapping such as {{name: value}}, not a {type(value).__name__}."
        )
    if not all(isinstance(key, str) for key in value):
        raise ConfigError("the mapping's keys must be text. Quote them.")
    copied: dict[str, Any] = _copy(value, _meaning)
    return copied


def parse_resources(value: object) -> dict[str, float]:
    if isinstance(value, str):
        pairs = (pair.partition("=") for pair in value.replace(",", " ").split())
        value = {name: amount for name, _, amount in pairs}
    amounts = {}
    for name, amount in parse_mapping(value).items():
        try:
            number = parse_number(amount)
        except ConfigError as error:
            raise ConfigError(f"for {quoted(name)}, {error} Write {{GPU: 1}}.") from None
        amounts[name] = int(number) if number.is_integer() else number
    return amounts


def parse_pools(value: object) -> dict[str, Mapping[str, Any]]:
    """Check the names and the shape. Each pool's settings are checked as any other source's."""
    example = "as in {gpu: {gpus: 1, workers: 0-4}}"
    if not isinstance(value, Mapping):
        raise ConfigError(f"expected each pool's name and settings, {example}.")
    pools = {}
    for name, settings in value.items():
        # The name becomes part of the names of jobs and files.
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]{0,31}", name, re.ASCII)):
            raise ConfigError(
                f"{quoted(name)} can't name a pool. Use a letter, then up to 31 letters, digits, "
                "`_` or `-`."
            )
        settings = {} if settings is None else settings
        if not (isinstance(settings, Mapping) and all(isinstance(key, str) for key in settings)):
            raise ConfigError(f"{quoted(name)} stands for a pool, so it needs settings, {example}.")
        pools[str.__str__(name)] = settings
    return pools


def parse_setup(value: object) -> tuple[Any, ...]:
    """Keep steps and functions as they are, and make steps of what a profile describes."""
    steps = []
    mistakes = []
    for number, entry in enumerate(_entries(value), 1):
        if not isinstance(entry, str | Mapping | list | tuple | numbers.Number | bytes):
            steps.append(entry)
            continue
        from daskrig._spec.steps_in_profiles import from_data

        try:
            steps.append(from_data(_copy(entry, str.__str__)))
        except ConfigError as error:
            mistakes.append(f"step {number}: {error}")
    refuse(mistakes)
    return tuple(steps)


def _copy(value: object, read: Callable[[str], object], depth: int = 0) -> Any:
    """Copy nested data into plain containers, passing unquoted text through `read`."""
    if depth > MAX_DEPTH:
        raise ConfigError(f"the value is nested more than {MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, Mapping):
        return {_copy(key, str.__str__): _copy(v, read, depth + 1) for key, v in value.items()}
    if isinstance(value, list):
        return [_copy(entry, read, depth + 1) for entry in value]
    return read(value) if isinstance(value, Unquoted) else value


def _meaning(text: str) -> object:
    """Read unquoted text as Dask would, but leave `0123` and `12:00:00` alone."""
    if text.lower() in ("true", "false", "yes", "no", "on", "off"):
        return _FLAGS[text.lower()]
    if re.fullmatch("-?(0|[1-9][0-9]{0,30})", text):
        return int(text)
    if re.fullmatch(r"-?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=e))(e[+-]?[0-9]{1,2})?", text):
        return float(text)
    return str.__str__(text)
