"""Carry an item's exception to the driver as itself, with its traceback and its causes."""

import ast
import pickle
import traceback
from contextlib import suppress
from types import TracebackType
from typing import Any

from daskrig._plain_data import PlainData
from daskrig._snapshot.items import pack_result
from daskrig._system.secrets import scrubbed

_MOST_CAUSES = 10
_MOST_FRAMES = 100
# The modules whose frames come before the item's own.
_CALLERS = {
    "daskrig._worker.batch",
    "daskrig._worker.folding",
    "daskrig._worker.item_loop",
    "daskrig._snapshot.state.generators",
    "daskrig._snapshot.worker.opened_files",
    "daskrig._snapshot.worker.restore",
    "daskrig._snapshot.worker.sharing",
}

_Frame = tuple[str, str, str, int, int]  # module, file, function, its first line, the line


class _Link(PlainData):
    """One exception in a chain."""

    pickled: bytes | None
    summary: str
    frames: list[_Frame]
    explicit: bool  # the next link is its `__cause__`, not just its `__context__`


class Failure(PlainData):
    """Why an attempt failed."""

    kind: str  # as `TaskError.kind`
    message: str  # follows the item's name: "raised ValueError: no"
    text: str = ""  # the traceback or stack
    chain: tuple[_Link, ...] = ()
    output: str = ""  # the end of what its subprocesses and C libraries wrote
    fix: str = ""  # in place of the usual advice for its kind


class Requeued(Failure):
    """The item raised `Requeue`. It travels as a failure, but isn't counted as one."""

    time_left: float = 0.0


def summary(error: BaseException) -> str:
    """Name an exception in one short line."""
    try:
        text = scrubbed(str(error).strip().partition("\n")[0])
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text[:500]}" if text else type(error).__name__


def capture(error: BaseException) -> Failure:
    """Describe an exception that an item raised."""
    while (entry := error.__traceback__) and entry.tb_frame.f_globals.get("__name__") in _CALLERS:
        error.__traceback__ = entry.tb_next
    text = "".join(traceback.format_exception(error))[-20_000:]
    chain: list[_Link] = []
    link: BaseException | None = error
    while link is not None and len(chain) < _MOST_CAUSES:
        try:
            pickled = _pickled(link)
        except Exception as problem:
            if link is error:
                message = f"raised {summary(error)}, which can't be pickled ({summary(problem)})"
                return Failure("pickle", message, text)
            pickled = None
        chain.append(_Link(pickled, summary(link), _frames(link), link.__cause__ is not None))
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return Failure("exception", f"raised {summary(error)}", text, tuple(chain))


def restore(failure: Failure) -> BaseException | None:
    """Rebuild the exception of a failure, if it has one. Raises whatever unpickling raises."""
    cause: BaseException | None = None
    for link in reversed(failure.chain):
        error: BaseException = Exception(link.summary)
        if link is failure.chain[0] and link.pickled:
            error = pickle.loads(link.pickled)
        elif link.pickled:
            with suppress(Exception):
                error = pickle.loads(link.pickled)
        if link.frames:
            error = error.with_traceback(_traceback(link.frames))
        if cause is not None:  # `setattr` fails on an exception that is a frozen dataclass
            object.__setattr__(error, "__cause__" if link.explicit else "__context__", cause)
        cause = error
    return cause


def _frames(error: BaseException) -> list[_Frame]:
    frames = []
    for frame, line in list(traceback.walk_tb(error.__traceback__))[-_MOST_FRAMES:]:
        code = frame.f_code
        module = str(frame.f_globals.get("__name__"))
        line = line or code.co_firstlineno
        frames.append(
            (module, code.co_filename, code.co_name, min(code.co_firstlineno, line), line)
        )
    return frames


def _traceback(frames: list[_Frame]) -> TracebackType | None:
    """Make real frames, by raising in code that claims to be at each place.

    It claims no columns. With tblib's, Python would underline the wrong words.
    """
    rebuilt = None
    for module, file, function, first, line in reversed(frames):
        tree = ast.parse("raise stand_in")
        for node in ast.walk(tree):
            vars(node).update(lineno=line - first + 1, end_lineno=line - first + 1)
            vars(node).update(col_offset=-1, end_col_offset=-1)
        code = compile(tree, file, "exec")
        code = code.replace(co_name=function, co_qualname=function, co_firstlineno=first)
        try:
            exec(code, {"__name__": module, "__file__": file, "stand_in": LookupError}, {})
        except LookupError as raised:
            *_, (frame, _) = traceback.walk_tb(raised.__traceback__)
            rebuilt = TracebackType(rebuilt, frame, frame.f_lasti, line)
    return rebuilt


def _pickled(error: BaseException) -> bytes:
    # Pickle calls the constructor with `args`, which fails or changes the message
    # when the constructor takes other arguments than it stores.
    with suppress(Exception):
        data = pack_result(_ByItsOwnRule(error))
        copy = pickle.loads(data)
        if type(copy) is type(error) and str(copy) == str(error):
            return data
    data = pack_result(_WithoutConstructor(error))
    pickle.loads(data)
    return data


class _ByItsOwnRule:
    """Dask registers a rule for every exception class, which drops what constructors set."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._error.__reduce_ex__(5)


class _WithoutConstructor:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        builtin: Any = next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins")
        state = dict(vars(error))
        for cls in type(error).__mro__:
            slots = vars(cls).get("__slots__", ())
            for name in [slots] if isinstance(slots, str) else slots:
                if not name.startswith("__") and hasattr(error, name):
                    state[name] = getattr(error, name)
        return _rebuild, (type(error), builtin, builtin.__reduce__(error)[1], state)


def _rebuild(cls: Any, builtin: Any, args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    error = builtin.__new__(cls, *args)
    builtin.__init__(error, *args)
    for name, value in state.items():
        object.__setattr__(error, name, value)
    return error
