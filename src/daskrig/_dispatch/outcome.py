"""How one item ended."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from daskrig._errors import TaskError

T = TypeVar("T")


@dataclass(slots=True)
class Outcome(Generic[T]):
    """One finished item of `Cluster.stream`.

    Attributes:
        index: Its position in the input.
        args: Its arguments, as a tuple.
        value: What the function returned, or `None` if it failed.
        error: A `TaskError` if it failed, else `None`.
        seconds: How long its last attempt ran; 0 if it came from a checkpoint.
        worker: The name of the worker that ran it, or `None` if none did.
        attempts: How many attempts were charged to it; 0 if it came from a checkpoint.
    """

    index: int
    args: tuple[Any, ...]
    value: T
    error: TaskError | None
    seconds: float
    worker: str | None
    attempts: int
