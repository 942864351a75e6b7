"""The numbers in a value for `combine`, whatever holds them."""

import dataclasses
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from daskrig._tiles.grid import Array


def numbers_in(value: Any) -> Array:
    """Raises `TypeError` if it holds anything else."""
    return np.concatenate([[], *_numbers(value)])


def _numbers(value: Any) -> Iterator[Array]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.astuple(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        for each in value:
            yield from _numbers(each)
    elif names := getattr(getattr(value, "dtype", None), "names", None):
        yield from _numbers([value[name] for name in names])
    elif isinstance(value, Real) or hasattr(value, "__array__"):
        yield np.asarray(value).astype(float, casting="same_kind").ravel()
    else:
        raise TypeError
