"""The options that `map`, `stream` and `tiles` share."""

import operator
import os
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, TypedDict

from daskrig._errors import ConfigError
from daskrig._spec import parse_duration
from daskrig._spec.messages import nearest

IfChanged = Literal["error", "keep", "restart"]


class StreamOptions(TypedDict, total=False):
    retries: int
    timeout: float | str | timedelta | None
    checkpoint: str | os.PathLike[str] | None
    key: Callable[..., Any] | None
    if_changed: IfChanged
    affinity: Callable[..., Hashable] | None
    pool: str | None  # `Cluster` takes it out, to choose the dispatcher


@dataclass(frozen=True)
class Options:
    retries: int = 0
    timeout: float | None = None
    errors: Literal["raise", "return"] = "raise"
    checkpoint: Path | None = None
    key: Callable[..., Any] | None = None
    if_changed: IfChanged = "error"
    affinity: Callable[..., Hashable] | None = None


def read_options(method: str, given: Mapping[str, Any], without: Collection[str] = ()) -> Options:
    """Check what the user passed to `method`, which takes all options but `without`."""
    known = [field.name for field in fields(Options) if field.name not in without] + ["pool"]
    if method == "tiles":
        known = ["size", "halo", "axes", "shape", "decode", "overwrite", "check_seams", *known]
        known += ["combine", "where", "labels", "boundary", "scale"]
    for name in given.keys() - known:
        near = nearest(name, known)
        fix = (
            f"Did you mean `{near}`?"
            if near
            else f"Its options are {', '.join(known)}. To give the function a constant argument, "
            f"use `functools.partial(fn, {name}=...)`."
        )
        raise ConfigError(f"`{method}` has no option `{name}`. {fix}")
    values = dict(given)
    if "retries" in values:
        values["retries"] = _retries(values["retries"])
    if values.get("timeout") is not None:
        values["timeout"] = _timeout(values["timeout"])
    if (folder := values.get("checkpoint")) is not None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise ConfigError(f'`checkpoint` is a folder, such as "run.ckpt", not {folder!r}.')
        values["checkpoint"] = Path(folder).expanduser().absolute()
    for name, choices in (
        ("errors", ("raise", "return")),
        ("if_changed", ("error", "keep", "restart")),
    ):
        if values.get(name, choices[0]) not in choices:
            raise ConfigError(
                f"`{name}` is one of {', '.join(map(repr, choices))}, not {values[name]!r}."
            )
    for name in ("key", "affinity"):
        if values.get(name) is not None and not callable(values[name]):
            raise ConfigError(
                f"`{name}` is a function of an item's arguments, not {values[name]!r}."
            )
    return Options(**values)


def _retries(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 0:
        raise ConfigError(f"`retries` is a whole number, 0 or more, not {value!r}.")
    return operator.index(value)


def _timeout(value: Any) -> float:
    try:
        seconds = parse_duration(value).total_seconds()
    except ValueError as error:
        raise ConfigError(f"`timeout`: {error}") from None
    if seconds <= 0:
        raise ConfigError(f"`timeout` must be more than 0, not {value!r}. For no limit, use None.")
    return seconds
