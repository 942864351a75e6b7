"""Settings of Python and of libraries that change what a function returns, or whether it raises.

Only those that differ from their defaults travel, so a worker keeps what its setup steps have set.
"""

import contextlib
import functools
import importlib
import operator
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from re import compile as compile_pattern
from typing import Any

from daskrig._plain_data import PlainData

Values = dict[str, Any]
# Dask's own threads share the process's filters, and must not fail on a warning.
_DASKS_FILTER = ("default", None, Warning, compile_pattern(r"(distributed|tornado|asyncio)\b"), 0)
_DECIMAL_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp", "traps")
_decimal_fields = operator.attrgetter(*_DECIMAL_FIELDS)


class Setting(PlainData):
    module: str
    read: Callable[[Any], Values]  # given the module
    apply: Callable[[Any, Values], AbstractContextManager[Any]]
    per_thread: bool = True
    is_compared: bool = True  # by checkpoints
    words: frozenset[str] = frozenset()  # If it has any, it is only for code that has one of them.


def _unlike(defaults: Values, now: Any) -> Values:
    if defaults.items() <= now.items():  # as in nearly every call
        return {}
    return {name: now[name] for name in defaults if name in now and now[name] != defaults[name]}


def _simple(
    module: str, default: Any, get: Callable[[Any], Any], set: Callable[..., Any]
) -> Setting:
    """One value for the whole process."""

    @contextlib.contextmanager
    def apply(library: Any, values: Values) -> Iterator[None]:
        before = get(library)
        set(library, values["value"])
        try:
            yield
        finally:
            set(library, before)

    def read(library: Any) -> Values:
        return _unlike({"value": default}, {"value": get(library)})

    return Setting(module, read, apply, per_thread=False)


def _warning_filters(module: Any) -> Values:
    """The filters up to the last that raises. The others change only what the driver shows."""
    actions = list(map(operator.itemgetter(0), module.filters))
    if "error" not in actions:
        return {}
    end = len(actions) - actions[::-1].index("error")
    filters = [
        (action, message, (category.__module__, category.__qualname__), where, line)
        for action, message, category, where, line in module.filters[:end]
    ]
    return {"filters": filters}


class _Category(type):
    """Matches a class of warnings by name, so that no worker imports a library for a filter."""

    def __subclasscheck__(cls, other: type) -> bool:
        name = (cls.__module__, cls.__qualname__)
        return any((base.__module__, base.__qualname__) == name for base in other.__mro__)


@contextlib.contextmanager
def _filtering(module: Any, values: Values) -> Iterator[None]:
    ours: list[Any] = [_DASKS_FILTER]
    for action, message, (origin, name), where, line in values["filters"]:
        category = getattr(sys.modules["builtins"], name, None) if origin == "builtins" else None
        names = {"__module__": origin, "__qualname__": name}
        ours.append((action, message, category or _Category(name, (Warning,), names), where, line))
    # Not `catch_warnings`, which would also drop the filters of libraries that items import.
    module.filters[:0] = ours
    _forget_shown_warnings()
    try:
        yield
    finally:
        module.filters[:] = [each for each in module.filters if not any(each is o for o in ours)]
        _forget_shown_warnings()


def _forget_shown_warnings() -> None:
    with warnings.catch_warnings():  # Entering tells Python that the filters have changed.
        pass


def _decimal_context(decimal: Any) -> Values:
    context = decimal.getcontext()
    default = decimal.DefaultContext
    if _decimal_fields(context) == _decimal_fields(default):
        return {}

    def fields(each: Any) -> Values:
        traps = sorted(signal.__name__ for signal, on in each.traps.items() if on)
        return dict(zip(_DECIMAL_FIELDS, _decimal_fields(each), strict=True)) | {"traps": traps}

    return _unlike(fields(default), fields(context))


def _with_decimal_context(decimal: Any, values: Values) -> Any:
    if "traps" in values:
        values = values | {"traps": [getattr(decimal, name) for name in values["traps"]]}
    return decimal.localcontext(**values)


def _pandas_options(pd: Any, display: bool) -> Values:
    options = _pandas_places(pd, display, len(pd._config.config._registered_options))
    return {
        name: value
        for name, group, key, default in options
        if (value := group[key]) is not default and value != default and not callable(value)
    }


@functools.lru_cache(2)
def _pandas_places(pd: Any, display: bool, _count: int) -> list[tuple[str, Values, str, Any]]:
    """pandas has no public list of defaults, and `get_option` takes a hundred times as long."""
    config = pd._config.config
    found = []
    for name, option in config._registered_options.items():
        if name.startswith(("display.", "styler.", "plotting.")) == display:
            *groups, key = name.split(".")
            group = functools.reduce(operator.getitem, groups, config._global_config)
            found.append((name, group, key, option.defval))
    return found


def _with_pandas_options(pd: Any, values: Values) -> Any:
    return pd.option_context(*(part for pair in values.items() for part in pair))


def _matplotlib_style(matplotlib: Any) -> Values:
    # Not `rcParams[name]`, which would choose a back end.
    original = dict(dict.items(matplotlib.rcParamsOrig))
    return {
        name: value
        for name, value in dict.items(matplotlib.rcParams)
        if value is not original.get(name) and name not in ("backend", "interactive")
    }


def _locales(locale: Any) -> Values:
    return _changed_locales(locale, locale.setlocale(locale.LC_ALL))


@functools.lru_cache(1)
def _changed_locales(locale: Any, _all: str) -> Values:
    names = dict.fromkeys(("LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"), "C")
    return _unlike(names, {name: locale.setlocale(getattr(locale, name)) for name in names})


@contextlib.contextmanager
def _with_locales(locale: Any, values: Values) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name, value in values.items():
            category = getattr(locale, name)
            undo.callback(locale.setlocale, category, locale.setlocale(category))
            with contextlib.suppress(locale.Error):  # A node may have fewer locales.
                locale.setlocale(category, value)
        yield


_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_NUMPY_PRINTING = {"precision": 8, "threshold": 1000, "edgeitems": 3, "linewidth": 75}
_NUMPY_PRINTING |= {"suppress": False, "legacy": False}
_XARRAY = {"arithmetic_join": "inner", "arithmetic_broadcast": True, "keep_attrs": "default"}

SETTINGS = {
    "the filters that make warnings errors": Setting(
        "warnings", _warning_filters, _filtering, False
    ),
    "the decimal context": Setting("decimal", _decimal_context, _with_decimal_context),
    "NumPy's handling of errors": Setting(
        "numpy",
        # A callback or a log would stay in the driver.
        lambda np: {
            k: v for k, v in _unlike(_NUMPY_ERRORS, np.geterr()).items() if v not in ("call", "log")
        },
        lambda np, values: np.errstate(**values),
    ),
    "NumPy's print options": Setting(
        "numpy",
        lambda np: _unlike(_NUMPY_PRINTING, np.get_printoptions()),
        lambda np, values: np.printoptions(**values),
        is_compared=False,
    ),
    "SciPy's handling of errors": Setting(
        "scipy.special",
        lambda special: {
            k: v for k, v in special.geterr().items() if v == "raise" and k != "memory"
        },
        lambda special, values: special.errstate(**values),
    ),
    "pandas' options": Setting(
        "pandas", lambda pd: _pandas_options(pd, display=False), _with_pandas_options, False
    ),
    "pandas' display options": Setting(
        "pandas", lambda pd: _pandas_options(pd, display=True), _with_pandas_options, False, False
    ),
    "xarray's options": Setting(
        "xarray",
        lambda xr: _unlike(_XARRAY, xr.get_options()),
        lambda xr, values: xr.set_options(**values),
        per_thread=False,
    ),
    "scikit-learn's configuration": Setting(
        "sklearn",
        lambda sklearn: _unlike(sklearn._config._global_config, sklearn.get_config()),
        lambda sklearn, values: sklearn.config_context(**values),
    ),
    "PyTorch's gradient mode": Setting(
        "torch",
        lambda torch: _unlike({"mode": True}, {"mode": torch.is_grad_enabled()}),
        lambda torch, values: torch.set_grad_enabled(**values),
    ),
    "PyTorch's default type": _simple(
        "torch",
        "float32",
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "JAX's 64-bit mode": _simple(
        "jax",
        False,
        lambda jax: jax.config.jax_enable_x64,
        lambda jax, on: jax.config.update("jax_enable_x64", on),
    ),
    "Matplotlib's style": Setting(
        "matplotlib",
        _matplotlib_style,
        lambda matplotlib, values: matplotlib.rc_context(values),
        per_thread=False,
        is_compared=False,
        words=frozenset({"rcParams", "savefig", "figure", "Figure", "subplots"}),
    ),
    "the locale": Setting("locale", _locales, _with_locales, per_thread=False),
    "mpmath's precision": _simple(
        "mpmath",
        53,
        lambda mpmath: mpmath.mp.prec,
        lambda mpmath, bits: setattr(mpmath.mp, "prec", bits),
    ),
}
_BY_MODULE: dict[str, list[tuple[str, Callable[[Any], Values]]]] = {}
for _name, _setting in SETTINGS.items():
    _BY_MODULE.setdefault(_setting.module, []).append((_name, _setting.read))


def capture() -> dict[str, Values]:
    found = {}
    for module in filter(sys.modules.__contains__, _BY_MODULE):
        for name, read in _BY_MODULE[module]:
            try:
                if values := read(sys.modules[module]):
                    found[name] = values
            except (AttributeError, KeyError):
                pass  # Another thread may be half-way through its import, or it may lack a name.
    return found


def for_code(captured: dict[str, Values], words: set[str]) -> dict[str, Values]:
    return {
        name: values
        for name, values in captured.items()
        if not SETTINGS[name].words or SETTINGS[name].words & words
    }


def apply(captured: dict[str, Values], stack: contextlib.ExitStack, per_thread: bool) -> None:
    for name, values in captured.items():
        setting = SETTINGS[name]
        if setting.per_thread == per_thread:
            try:
                module = importlib.import_module(setting.module)
            except ImportError:  # Then the function doesn't use it here.
                continue
            stack.enter_context(setting.apply(module, values))
