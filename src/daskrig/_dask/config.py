"""Dask's configuration."""

from typing import Any


def flatten(mapping: Any, prefix: str = "") -> dict[str, Any]:
    """Turn nested settings into the dotted keys that `dask.config.set` merges one by one."""
    flat: dict[str, Any] = {}
    for key, value in mapping.items():
        nested = hasattr(value, "items") and value and f"{prefix}{key}" != "logging"
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat
