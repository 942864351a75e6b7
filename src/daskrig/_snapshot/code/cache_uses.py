"""Tell from the code that uses a variable whether it is only a cache, a counter or a log."""

import types
from collections.abc import Collection
from typing import Any

from daskrig._snapshot.code.bytecode import arguments_of, codes_naming, nested, own_reads
from daskrig._snapshot.code.instructions import Does, Use

_CACHE_USES = (
    Does.BLANK | Does.PROBE | Does.LOOK_UP | Does.STORE | Does.MEASURE | Does.CALL_BARE | Does.TEST
)


def is_used_as_cache(
    outers: list[types.CodeType], name: str, closure: types.CodeType | None
) -> bool:
    codes = [code for outer in outers for code in codes_naming(outer, name)]
    if closure:
        found = [(code, own_reads(code).cells) for code in _sharing_a_cell(codes, closure, name)]
    else:
        found = [(code, own_reads(code).globals) for code in codes]
    uses = [(code, variables[name]) for code, variables in found if name in variables]
    starts_blank = any(use.does & Does.BLANK for _, use in uses)
    return starts_blank and (_is_table_of_results(uses) or _is_loaded_on_first_use(uses))


def _sharing_a_cell(
    codes: list[types.CodeType], inner: types.CodeType, name: str
) -> list[types.CodeType]:
    """The function that makes the variable `name` for `inner`, and all the code within it."""
    for code in codes:
        if name in code.co_cellvars and inner.co_qualname.startswith(f"{code.co_qualname}."):
            return [] if name in arguments_of(code) else list(nested(code))
    return []


def _is_table_of_results(uses: list[tuple[types.CodeType, Use]]) -> bool:
    """`if x not in cache: cache[x] = ...`, in a function."""
    fillers = [(code, use) for code, use in uses if use.does & Does.STORE]
    return (
        bool(fillers)
        and all(use.only(_CACHE_USES) for _, use in uses)
        # A function that looks up nothing is a setter, and one that the script can call.
        and all(use.does & Does.PROBE and use.does & Does.LOOK_UP for _, use in fillers)
        and all(code.co_name != "<module>" for code, _ in fillers)
    )


def _is_loaded_on_first_use(uses: list[tuple[types.CodeType, Use]]) -> bool:
    """`if model is None: model = ...`, in a function whose caller has no say in the value."""
    fillers = [(code, use) for code, use in uses if use.does & Does.ASSIGN]
    return (
        bool(fillers)
        and not any(use.does & (Does.STORE | Does.CHANGE | Does.COUNT) for _, use in uses)
        and all(use.does & Does.TEST and code.co_name != "<module>" for code, use in fillers)
        and not any(arguments_of(code) for code, _ in fillers)
    )


def is_write_only(use: Use, value: Any) -> bool:
    """Whether the code only adds to a counter or a log, and so can't depend on it."""
    is_plain = type(value).__module__ in ("builtins", "collections")
    is_container = issubclass(type(value), int | float | Collection)
    return is_plain and is_container and use.only(Does.COUNT | Does.BLANK | Does.CALL_BARE)
