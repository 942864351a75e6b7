"""Copies of settings and of Dask's configuration, with whatever may be a credential left out."""

import os
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from daskrig._system.secrets import MASK, URL_LOGIN

_SECRET = "token(?!ize)|secret|passw|passphrase|pwd|credential|auth|cookie|key|signature"
_SECRET_NAME = re.compile(rf"{_SECRET}|preload|(?<![a-z])(env|(pass|tls)(?![a-z]))")
# Each match is masked, but for its first group.
_SECRET_TEXTS = (
    # https://user:password@host
    URL_LOGIN,
    # user:password@host
    r"(^)[\w.-]+:[^\s/]+(?=@)",
    # The query of a URL.
    r"(://[^\s?]{0,2000}\?)[^\s'\"]+",
    # TOKEN=value, or --token value
    rf"""(?i)((?:{_SECRET})\w{{0,40}}=|--(?:token|password|secret) )(?:"[^"]*"|'[^']*'|\S+)""",
    # A key or certificate.
    r"(?s)()-----BEGIN.*",
)
_MAY_BE_SECRET = re.compile("[@?=]|--")  # a quick test, which spares most texts those five
_DASK_SECTIONS = {"admin", "array", "dataframe", "distributed", "optimization", "tokenize"}
_DASK_SECTIONS |= {"temporary-directory", "temporary_directory", "visualization"}


def masked(value: object, hide: bool = False) -> Any:
    """Copy a value as JSON can hold it, with durations in seconds."""
    if isinstance(value, Mapping):
        return {
            str(key): masked(inner, hide or bool(_SECRET_NAME.search(str(key).lower())))
            for key, inner in value.items()
        }
    if isinstance(value, list | tuple):
        return [masked(inner, hide) for inner in value]
    if hide and value is not None:
        return MASK
    if isinstance(value, timedelta):
        return value.total_seconds()
    if value is None or isinstance(value, int | float):
        return value
    if not isinstance(value, str | os.PathLike):
        return type(value).__name__
    text = str(value)
    for pattern in _SECRET_TEXTS if _MAY_BE_SECRET.search(text) else ():
        text = re.sub(pattern, rf"\1{MASK}", text)
    return text


def without_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    """Other packages keep their settings in Dask's too, under names that we can't judge."""
    ours = {name: value for name, value in config.items() if _is_dasks(str(name))}
    return dict.fromkeys(map(str, config), MASK) | dict(masked(ours))


def _is_dasks(name: str) -> bool:
    return name.partition(".")[0] in _DASK_SECTIONS
