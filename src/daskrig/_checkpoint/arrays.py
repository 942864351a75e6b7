"""The content of NumPy, pandas and xarray objects, apart from their layout and library version."""

import hashlib
import sys
from typing import Any

_BLOCK = 1 << 20
_MOST_LOADED = 256 << 20


def parts(value: Any) -> tuple[Any, ...] | None:
    """A tag and plainer values that stand for `value`, if it is from one of these libraries."""
    for name, split in (("numpy", _numpy), ("pandas", _pandas), ("xarray", _xarray)):
        # An object can't be from a library that isn't imported.
        if (library := sys.modules.get(name)) and (found := split(library, value)):
            return found
    return None


def _numpy(np: Any, value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, np.dtype):
        return "dtype", str(value.descr if value.names else value.str)
    if isinstance(value, np.vectorize):
        return "vectorize", value.pyfunc, value.otypes, value.signature, value.excluded
    if type(value) is type(np.mean):
        return "numpy function", value.__module__, value.__name__
    if isinstance(value, np.generic):
        return "scalar", *_elements(np, np.asarray(value))
    if not isinstance(value, np.ndarray):
        # SciPy's distributions hold NumPy's shared generator, which each process seeds anew.
        shared = getattr(sys.modules.get("numpy.random"), "rand", None)
        return ("shared generator",) if shared and value is shared.__self__ else None
    plain = np.asarray(value)
    if type(value) in (np.ndarray, np.memmap, np.recarray):
        return "array", value.shape, *_elements(np, plain)
    if isinstance(value, np.ma.MaskedArray):
        mask = np.ma.getmaskarray(value)
        return "masked", mask, plain if value.dtype.names else plain[~mask]
    # A subclass may keep a unit, say, in its attributes.
    return "subarray", type(value), plain, getattr(value, "__dict__", None)


def _elements(np: Any, array: Any) -> tuple[str, Any]:
    dtype = array.dtype
    if dtype.names:  # Field by field, since the padding between them holds anything.
        return "fields", [(name, array[name]) for name in dtype.names]
    if dtype.kind in "OTUS":  # The width of strings depends on the longest of their neighbours.
        return dtype.kind, array.ravel().tolist()
    if dtype.char in "gG":  # Long doubles are padded too.
        numbers = (part for number in array.flat for part in (number.real, number.imag))
        return dtype.char, [np.format_float_scientific(number) for number in numbers]
    dtype = dtype.newbyteorder("<")
    digest = hashlib.sha256()
    if array.size <= _BLOCK:
        blocks = [array]
    else:
        flags = ["external_loop", "buffered"]
        blocks = np.nditer(array, flags, order="C", buffersize=_BLOCK)
    for block in blocks:
        if dtype.kind == "f" and (missing := block != block).any():
            # The sign of a computed NaN depends on the processor.
            block = np.where(missing, dtype.type("nan"), block)
        digest.update(block.astype(dtype, copy=False).tobytes())
    return dtype.str, digest.digest()[:16]


def _pandas(pd: Any, value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, pd.DataFrame):
        columns = [_column(pd, column) for _, column in value.items()]
        return "frame", value.columns, value.index, columns, value.attrs
    if isinstance(value, pd.Series):
        return "series", value.name, value.index, _column(pd, value), value.attrs
    if isinstance(value, pd.Index):
        levels = [_column(pd, value.get_level_values(n)) for n in range(value.nlevels)]
        return "index", list(value.names), levels
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return "column", _column(pd, pd.Series(value))
    if value is pd.NaT or value is pd.NA:
        return "missing", str(value)
    if isinstance(value, pd.Timestamp):
        return "timestamp", value.isoformat(), str(value.tz)
    if isinstance(value, pd.Timedelta):
        return "timedelta", value.isoformat()
    if isinstance(value, pd.Period):
        return "period", value.start_time, (value + 1).start_time
    if isinstance(value, pd.Interval):
        return "interval", value.left, value.right, value.closed
    return None


def _column(pd: Any, column: Any) -> Any:
    """pandas 3 infers other types than pandas 2 for the same text and times; this hides that."""
    import numpy as np

    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return dtype.categories, dtype.ordered, column.array.codes
    if dtype.kind in "mM" and hasattr(column.array, "as_unit"):
        try:
            times = column.array.as_unit("ns")
        except ValueError:  # Too far from 1970 for nanoseconds.
            times = column.array
        return dtype.kind, times.unit, str(getattr(dtype, "tz", None)), times.asi8
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return column.to_numpy()
    if isinstance(dtype, np.dtype | pd.StringDtype | pd.PeriodDtype | pd.IntervalDtype):
        name = "object"
    else:
        name = str(dtype)
    return name, [None if gap else x for x, gap in zip(column.tolist(), column.isna(), strict=True)]


def _xarray(xr: Any, value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, xr.Dataset):
        return "dataset", dict(value.variables), set(value.coords), value.attrs
    if isinstance(value, xr.DataArray):
        return "dataarray", value.name, value.variable, dict(value.coords.variables)
    if not isinstance(value, xr.Variable):
        return None
    if value.chunks is not None:
        return "variable", value.dims, value.data.name, value.attrs
    if value.nbytes > _MOST_LOADED and "source" in value.encoding:
        raise ValueError(f"it would have to be read from {value.encoding['source']}")
    # Reading through a copy leaves a lazy original lazy, and cheap to send.
    return "variable", value.dims, value.copy(deep=False).values, value.attrs
