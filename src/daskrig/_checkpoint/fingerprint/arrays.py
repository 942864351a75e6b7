"""The content of scientific libraries' objects, apart from their layout and library version."""

import hashlib
import sys
from typing import Any

_BLOCK = 1 << 20
_MOST_LOADED = 256 << 20
_PACKING = ("scale_factor", "add_offset", "units", "calendar")
_WORKED_OUT = {"_transform", "_vertex_to_simplex", "_vertex_neighbor_vertices", "_vertices"}


def parts(value: Any, details: list[Any]) -> tuple[Any, ...] | None:
    """A tag and plainer values that stand for `value`, if it is from one of these libraries."""
    for name, split in _LIBRARIES.items():
        # An object can't be from a library that isn't imported.
        if (library := sys.modules.get(name)) and (found := split(library, value)):
            details += _details(name, library, value)
            return found
    return None


def without_bookkeeping(value: Any, state: Any) -> Any:
    """An object's state without the timings and counters that using it changes."""
    module = type(value).__module__
    if module.startswith("scipy.spatial") and type(state) is dict:
        # A triangulation works these out when it is first asked.
        return {name: part for name, part in state.items() if name not in _WORKED_OUT}
    if not module.startswith("sklearn"):
        return state
    if type(value).__name__.startswith(("KDTree", "BallTree")):
        return state[:7], state[11:]
    if type(state) is dict and "cv_results_" in state:
        results = state["cv_results_"]
        untimed = {name: results[name] for name in results if not name.endswith("_time")}
        return state | {"cv_results_": untimed, "refit_time_": None}
    return state


def _details(name: str, library: Any, value: Any) -> list[Any]:
    found: list[Any] = []
    if not type(value).__module__.startswith(
        name.partition(".")[0]
    ):  # a subclass, with its methods
        found += [
            type(value),
            [getattr(value, each, None) for each in getattr(value, "_metadata", ())],
        ]
    if name == "numpy" and isinstance(value, library.ma.MaskedArray) and value.ndim:
        found.append(value.fill_value)
    if name == "xarray" and isinstance(value, library.Variable):
        found += [(key, value.encoding[key]) for key in _PACKING if key in value.encoding]
    if name != "pandas":
        return found
    if isinstance(value, library.DataFrame | library.MultiIndex):
        found.append([str(dtype) for dtype in value.dtypes])
    else:  # The unit of time is in one of these.
        found += [
            str(getattr(value, each, None))
            for each in ("dtype", "unit", "freq")
            if hasattr(type(value), each)
        ]
    return found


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


def is_tree(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("scipy.spatial"), "cKDTree", ()))


def _scipy(spatial: Any, value: Any) -> tuple[Any, ...] | None:
    if is_tree(value):  # Its pickle holds addresses in memory.
        return "kdtree", type(value), value.data, value.indices, value.leafsize, value.boxsize
    return None


def _torch(torch: Any, value: Any) -> tuple[Any, ...] | None:
    if not isinstance(value, torch.Tensor):  # A tensor's pickle holds an address too.
        return None
    plain = value.detach().cpu()
    plain = plain.dequantize() if plain.is_quantized else plain.to_dense()
    content = plain.resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy()
    return "tensor", str(value.dtype), tuple(value.shape), value.requires_grad, content


_LIBRARIES = {
    "numpy": _numpy,
    "pandas": _pandas,
    "xarray": _xarray,
    "scipy.spatial": _scipy,
    "torch": _torch,
}
