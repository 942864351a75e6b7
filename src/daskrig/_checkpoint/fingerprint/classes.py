"""What counts in one of the user's classes, apart from its methods' code."""

import dataclasses
import enum
import inspect
from typing import Any, Literal

from daskrig._snapshot.code.user_code import functions_in, is_users


def fields_of(cls: type) -> dict[str, Any]:
    """Those of a dataclass, or of a pydantic model."""
    if dataclasses.is_dataclass(cls):
        return {field.name: field for field in dataclasses.fields(cls)}
    return dict(getattr(cls, "__pydantic_fields__", {}))


def defaults_of_field(field: Any) -> list[Any]:
    # cloudpickle replaces MISSING with a copy when a class comes back from a worker.
    missing = type(dataclasses.MISSING)
    return [each for each in (field.default, field.default_factory) if type(each) is not missing]


def types_of_fields(fields: dict[str, Any], words: set[str]) -> list[Any]:
    """pydantic acts on type hints, and so may code that goes through a dataclass's fields."""
    models = [each for each in fields.values() if hasattr(each, "annotation")]
    found = [(each.annotation, each.metadata) for each in models]
    if words & {"fields", "__annotations__", "get_type_hints"}:
        found += [each.type for each in fields.values() if hasattr(each, "type")]
    return found


def role_of(
    cls: type, name: str, value: Any, fields: dict[str, Any]
) -> Literal["method", "part", "detail"] | None:
    """How a member counts. `None` is for what Python or a base class manages."""
    if name.startswith(("__annotate", "_abc_")):
        return None
    if name in fields:
        is_assigned = value is not fields[name].default and not inspect.isdatadescriptor(value)
        return "detail" if is_assigned else None
    if functions_in(value):
        return "method"
    if cls in type(value).__mro__:  # A Protocol refuses `isinstance`.
        return None if issubclass(cls, enum.Enum) and name in cls.__members__ else "detail"
    if name.startswith("_") and name.endswith("_"):
        return None
    return "part" if is_users(type(value)) or not inspect.isdatadescriptor(value) else None
