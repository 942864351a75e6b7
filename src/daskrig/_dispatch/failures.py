"""Turn an item's failure into the error that the user sees."""

import reprlib
import textwrap
import threading
from concurrent.futures import Future
from typing import Any

from daskrig._errors import TaskError
from daskrig._system.secrets import scrubbed
from daskrig._worker.exceptions import Failure, restore, summary

OTHERS_ARE_KEPT = "The checkpoint keeps the others: run again to repeat only these."


class _MaskedRepr(reprlib.Repr):
    """Masks before it shortens, since half of a credential can't be recognised."""

    def repr_str(self, x: str, level: int) -> str:
        ends = x if len(x) < 20_000 else x[:10_000] + x[-10_000:]
        return super().repr_str(scrubbed(ends), level)

    def repr_instance(self, x: Any, level: int) -> str:
        if type(x) is Future and x.done() and not x.cancelled() and x.exception() is None:
            return self.repr1(x.result(), level - 1)  # That is what the item was given.
        text = scrubbed(repr(x))
        return text if len(text) <= 100 else f"{text[:48]}...{text[-49:]}"


_short = _MaskedRepr()
_short.maxstring = 100


def short_repr(args: tuple[Any, ...]) -> str:
    try:
        text = ", ".join(_short.repr(arg) for arg in args)
    except Exception:
        text = ", ".join(f"<{type(arg).__name__}>" for arg in args)
    return textwrap.shorten(text, 200, placeholder=" ...") if "\n" in text else text[:200]


def raise_if_ctrl_c(error: BaseException) -> None:
    """Anything else that unpickling raises, even `SystemExit`, is the item's failure."""
    if type(error) is KeyboardInterrupt and threading.current_thread() is threading.main_thread():
        raise error


def task_error(
    failure: Failure, *, index: int, item: Any, name: str, attempts: int, worker: str
) -> TaskError:
    """`name` is how the item is called: "Item 3, simulate(0.5),"."""
    kind = failure.kind
    message = failure.message
    cause = None
    try:
        cause = restore(failure)
    except BaseException as problem:
        raise_if_ctrl_c(problem)
        kind = "pickle"
        message += f", which can't be unpickled in the driver ({summary(problem)})"
    where = f" on worker {worker}" if worker else ""
    tries = f", on the last of {attempts} attempts" if attempts > 1 else ""
    lines = [f"{name} {message}".rstrip(".") + "."]
    if cause is not None:
        note = f"{name} raised this{where}{tries}."
        if type(cause).__name__ == "BdbQuit":
            note += ' For `breakpoint()`, use `Cluster("debug")`.'
        note = f"{note}\n{failure.output}".rstrip()
        object.__setattr__(cause, "__notes__", [*getattr(cause, "__notes__", ()), note])
    elif failure.text:
        lines.append(failure.text.rstrip())
    if failure.output:
        lines.append(failure.output)
    if cause is None and worker:
        lines.append(f"That was{where}{tries}.")
    if fix := failure.fix or _FIXES.get(kind):
        lines.append(fix)
    text = "\n".join([lines[0], *(textwrap.indent(line, "  ") for line in lines[1:])])
    error = TaskError(text, index=index, item=item, kind=kind, attempts=attempts)
    error.__cause__ = cause
    return error


def to_raise(error: TaskError) -> BaseException:
    """What `errors="raise"` raises: the item's own exception, if it is an ordinary one."""
    cause = error.__cause__
    # In the driver, SystemExit would end the script and StopIteration the user's loop.
    if isinstance(cause, Exception) and not isinstance(cause, StopIteration):
        return cause
    return error


_FIXES = {
    "memory": (
        "Raise `memory`, or raise `max_memory`, up to which such items are retried on larger "
        "workers."
    ),
    "timeout": "Raise `timeout` if the item needs longer.",
    "walltime": "Raise `walltime`, or split the item.",
    "pickle": "Pass and return plain data, and open files or connections inside the function.",
}


def summarise(failures: list[TaskError], heading: str, shown: int, advice: list[str]) -> TaskError:
    """One error for many. It lists the first few, and has the details of the earliest."""
    failures.sort(key=lambda failure: failure.index)
    lines = [heading, *(str(failure).partition("\n")[0] for failure in failures[:shown])]
    if len(failures) > shown:
        lines.append(f"and {len(failures) - shown:,} more: see `failures`.")
    earliest = failures[0]
    return TaskError(
        "\n  ".join([*lines, *advice]),
        index=earliest.index,
        item=earliest.item,
        kind=earliest.kind,
        attempts=earliest.attempts,
        failures=failures,
    )
