"""`Cluster.reduce`: stream the items, and finish the tree that `_worker/folding.py` describes."""

import copy
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from daskrig._dispatch.associativity import AssociativityCheck
from daskrig._dispatch.dispatcher import Dispatcher, length_of, name_of
from daskrig._dispatch.failures import OTHERS_ARE_KEPT, summarise, task_error, to_raise
from daskrig._dispatch.options import Options
from daskrig._dispatch.work import Work
from daskrig._errors import TaskError
from daskrig._events import Notice
from daskrig._snapshot import identities
from daskrig._snapshot.code.bytecode import reads
from daskrig._snapshot.state.variables import MISSING
from daskrig._worker.folding import ABSORBED, Broken, Folding, Span, first

if TYPE_CHECKING:
    from daskrig._dispatch.kept_parts import KeptParts

_LARGE_BYTES = 16 * 1024
_FAILURES_SHOWN = 5
_MOST_PARTS = 64
_IN_PLACE = ("__iadd__", "__imul__", "__ior__", "__iand__", "__ixor__", "__imatmul__")


def reduce(
    dispatcher: Dispatcher,
    fn: Callable[..., Any],
    iterables: Sequence[Iterable[Any]],
    combine: Callable[[Any, Any], Any],
    initial: Any,
    options: Options,
) -> Any:
    dispatcher.check(fn, replace(options, timeout=None))
    if not callable(combine):
        raise TypeError(
            "`combine` must be a function of two results, such as `operator.add`, "
            f"not a {type(combine).__name__}."
        )
    tree = _Tree(combine)
    prepare = partial(_prepare, dispatcher, tree, length_of("reduce", iterables))
    carrier = partial(first, fn, combine)
    failures: list[TaskError] = []
    check = AssociativityCheck(combine)
    if initial is not MISSING:
        check.add(initial)
    with dispatcher.stream(
        carrier, iterables, options, kind="reduce", name=name_of(fn), prepare=prepare
    ) as outcomes:
        for outcome in outcomes:
            if outcome.error is None:
                if not check.is_over:
                    check.add(outcome.value)
                if not failures or tree.kept:  # The checkpoint stays small only by combining.
                    tree.add(outcome.index, outcome.value)
            elif options.errors == "raise":
                raise to_raise(outcome.error)
            else:
                failures.append(outcome.error)
    if failures:
        raise _summary(failures, options)
    return tree.finish(initial)


def _prepare(dispatcher: Dispatcher, tree: "_Tree", total: int | None, work: Work) -> None:
    work.halt = work.options.errors == "raise"
    folding = Folding(_LARGE_BYTES, shrinks_only=False)
    if work.kept:
        from daskrig._dispatch.kept_parts import BUDGET_BYTES, KeptParts, PartReader

        least_bytes = max(1024, BUDGET_BYTES // total) if total else _LARGE_BYTES
        folding = Folding(least_bytes, shrinks_only=True)
        tree.kept = KeptParts(
            work.kept, total, least_bytes, lambda text: dispatcher.bus.emit(Notice(text))
        )
        work.kept = tree.kept  # type: ignore[assignment]
        work.reader = partial(PartReader, tree.kept)
    work.function = replace(work.function, folding=folding)


class _Tree:
    """Holds only the parts whose other half has not come."""

    def __init__(self, combine: Callable[[Any, Any], Any]) -> None:
        self.kept: KeptParts | None = None
        self._combine = combine
        self._parts: dict[tuple[int, int], Any] = {}  # by start and number of items
        self._absorbed: set[int] = set()

    def add(self, index: int, value: Any) -> None:
        if value is ABSORBED:
            self._absorbed.add(index)
            return
        start = index
        while start - 1 in self._absorbed:
            start -= 1
            self._absorbed.remove(start)
        items = index + 1 - start
        if type(value) is Broken:
            name = f"`combine`, for {Span(start, items)},"
            failure = value.failure
            raise to_raise(
                task_error(failure, index=index, item=None, name=name, attempts=1, worker="")
            )
        if identities.originals:
            value = self._without_originals(value)
        parts = self._parts
        while (other := (start ^ items, items)) in parts:
            if start & items:
                start -= items
                value = self._join(parts.pop(other), value, start, 2 * items)
            else:
                value = self._join(value, parts.pop(other), start, 2 * items)
            items *= 2
            if self.kept:
                self.kept.joined(Span(start, items), value)
        parts[start, items] = value

    def finish(self, initial: Any) -> Any:
        """What is left has one part for each bit in the number of items."""
        assert not self._absorbed
        if not self._parts:
            if initial is MISSING:
                raise ValueError("`reduce` got no items. Pass `initial=` for what to return then.")
            return initial
        whole, *others = sorted(self._parts)
        value = self._parts.pop(whole)
        for start, items in others:
            value = self._join(value, self._parts.pop((start, items)), 0, start + items)
        return value if initial is MISSING else self._combine(initial, value)

    def _without_originals(self, value: Any, depth: int = 2) -> Any:
        """A result may be the script's own object, such as an empty sum. `combine` gets a copy."""
        kind = type(value)
        if id(value) in identities.originals:
            return copy.deepcopy(value) if self._may_change(kind) else value
        if not depth or kind not in (dict, list, tuple) or len(value) > _MOST_PARTS:
            return value
        if kind is dict:
            return {key: self._without_originals(each, depth - 1) for key, each in value.items()}
        return kind([self._without_originals(each, depth - 1) for each in value])

    def _may_change(self, cls: type) -> bool:
        if any(hasattr(cls, name) for name in _IN_PLACE):
            return True
        if not isinstance(code := getattr(self._combine, "__code__", None), types.CodeType):
            return False
        found = reads(code)
        is_method = getattr(cls, code.co_name, None) is self._combine
        calls_method = any(callable(getattr(cls, name, None)) for name in found.attributes)
        return is_method or calls_method or bool(found.attributes_assigned)

    def _join(self, left: Any, right: Any, start: int, items: int) -> Any:
        try:
            return self._combine(left, right)
        except Exception as error:
            note = f"`combine`, for {Span(start, items)}, raised this."
            object.__setattr__(error, "__notes__", [*getattr(error, "__notes__", ()), note])
            raise


def _summary(failures: list[TaskError], options: Options) -> TaskError:
    heading = f"{len(failures):,} of the items failed, so there is no result."
    advice = [OTHERS_ARE_KEPT] if options.checkpoint else []
    return summarise(failures, heading, _FAILURES_SHOWN, advice)
