"""Keep a reduction in a checkpoint, in bounded space.

Small results are kept one by one, as a map's are. Large ones are kept as parts of the tree, as
small as `BUDGET_BYTES` allows. An item that has to run again takes the rest of its part with it.
"""

import pickle
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from daskrig._checkpoint.results import KeptResults
from daskrig._checkpoint.store.parts import Entry, PartFiles, loading_entries, term
from daskrig._dispatch.reading import Item, Portion, Reader
from daskrig._dispatch.work import Work
from daskrig._snapshot.items import pack_result
from daskrig._snapshot.state.variables import MISSING
from daskrig._snapshot.worker.opened_files import Opened
from daskrig._units import count_text
from daskrig._worker.folding import ABSORBED, ABSORBED_PICKLE, Span, is_broken

BUDGET_BYTES = 32 * 2**20
_FILES_AT_ONCE = 4  # Replacing each pair would write every result twice.


@dataclass(frozen=True)
class _Kept:
    """How a part of the tree is kept."""

    total: int  # of its items' terms
    files: int = 0
    size: int = 0  # of the files


class KeptParts:
    """Stands in for `KeptResults`. `keep` runs on the dispatcher's thread, not the caller's."""

    def __init__(
        self, kept: KeptResults, total: int | None, least_bytes: int, notify: Callable[[str], None]
    ) -> None:
        self.checkpoint = kept.checkpoint
        self.forget = kept.forget
        self.note_failures = kept.note_failures
        self.restored: dict[int, Any] = {}  # by index, for the reader to take
        self._results = kept
        self._total = total
        self._least_bytes = least_bytes
        self._notify = notify
        self._parts: dict[Span, _Kept] = {}
        self._span = Span(0, 0)  # of the file whose items are being read
        self._entries: dict[int, Entry] = {}  # of those items
        self._repeated = 0
        with self._failing("open"):
            self._files = PartFiles(self.checkpoint.folder)
            if not self.checkpoint.kept:
                self._files.clear()

    def find(self, index: int, args: tuple[Any, ...]) -> Any:
        """Whether a file can be used is known only at its last item. See `PartReader`."""
        if index >= self._span.stop:
            self.decide()
            self._span = Span(index, self._files.items_from(index) or 1)
        with loading_entries():
            found = self._results.find(index, args, may_run=True)
        if isinstance(found, Entry):
            self._entries[index] = found
        if index + 1 == self._span.stop:
            self.decide()
        return MISSING

    @property
    def undecided_until(self) -> int:
        return self._span.stop if self._entries else 0

    def decide(self) -> None:
        """Restore what can be, of the items that have been read."""
        entries = self._entries
        self._entries = {}
        span = self._span
        if len(entries) == span.items and self._files.items_from(span.start):
            total = sum(term(index, each.token) for index, each in entries.items())
            with self._failing("read"):
                packed = self._files.read(*span, total)
            if packed and self._restore(span, packed, _Kept(total, 1, len(packed))):
                return
        for index, each in entries.items():
            kept = _Kept(term(index, each.token))
            if not (each.packed and self._restore(Span(index, 1), each.packed, kept)):
                self._repeated += 1

    def keep(
        self, indices: Sequence[int], values: Sequence[Any], opened: Mapping[int, Opened]
    ) -> None:
        entries: dict[int, Entry] = {}
        absorbed: list[int] = []
        for index, value in zip(indices, values, strict=True):
            packed = value if isinstance(value, bytes | memoryview) else pickle.dumps(value, 5)
            absorbed.append(index)
            if packed == ABSORBED_PICKLE:
                continue
            span = Span(absorbed[0], len(absorbed))
            absorbed = []
            if is_broken(packed):
                continue
            is_alone = span.items == 1 and len(packed) < self._least_bytes
            total = 0
            for each in range(span.start, span.stop):
                entries[each] = Entry(secrets.token_bytes(8), bytes(packed) if is_alone else None)
                total += term(each, entries[each].token)
            self._parts[span] = _Kept(total) if is_alone else _Kept(total, 1, len(packed))
            if not is_alone:
                with self._failing("write to"):
                    self._files.write(*span, total, packed, sync=False)
        self._results.keep(list(entries), [pickle.dumps(x, 5) for x in entries.values()], opened)

    def joined(self, span: Span, value: Any) -> None:
        """The driver has made this part. Where that saves space, it replaces the files under it."""
        half = span.items // 2
        left = self._parts.pop(Span(span.start, half))
        right = self._parts.pop(Span(span.start + half, half))
        kept = _Kept(left.total + right.total, left.files + right.files, left.size + right.size)
        self._parts[span] = kept
        if kept.files < 2:
            return
        # With no end in sight, each doubling of the input adds as much again, so start finer.
        extent = self._total or 4 * span.stop
        enough = extent * kept.size / kept.files / BUDGET_BYTES  # items in a file, to fit
        if half >= enough or (kept.files < _FILES_AT_ONCE and span.items < enough):
            return
        try:
            packed = pack_result(value)
        except Exception:  # The driver itself has no need to pickle it.
            return
        if len(packed) < 0.75 * kept.size:
            with self._failing("write to"):
                self._files.write(*span, kept.total, packed, sync=True)
            self._parts[span] = _Kept(kept.total, 1, len(packed))

    def tell_of_changes(self) -> None:
        self._results.tell_of_changes()
        count = self._repeated
        self._repeated = 0
        if count:
            self._notify(
                f"{count_text(count, 'unchanged item')} in the checkpoint {self.checkpoint.folder} "
                "will be run again: large results are kept combined with their neighbours, and "
                "those have changed, moved or can't be loaded."
            )

    def _restore(self, span: Span, packed: bytes | memoryview, kept: _Kept) -> bool:
        try:
            value = pickle.loads(packed)
        except Exception:
            return False
        for index in range(span.start, span.stop):
            self._results.forget(index)
            self.restored[index] = ABSORBED
        self.restored[span.stop - 1] = value
        self._parts[span] = kept
        return True

    @contextmanager
    def _failing(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.checkpoint.failure(verb, error) from error


class PartReader(Reader):
    """Reads on to the end of a kept part, and then takes its items out of those to be run."""

    def __init__(self, parts: KeptParts, work: Work, items: Iterator[Item]) -> None:
        super().__init__(work, items)
        self._parts = parts
        self._count = 0

    def read(self, most: int) -> Portion:
        portions = []
        while most > 0:
            portions.append(super().read(most))
            self._count += len(portions[-1])
            most = 0 if portions[-1].last else self._parts.undecided_until - self._count
        self._parts.decide()  # if the input has ended inside a part
        portion = Portion.of(portions)
        if restored := self._parts.restored:
            self._work.drop_packed(list(restored))
            if portion.labels:
                pairs = zip(portion.indices, portion.labels, strict=True)
                portion.labels = [label for index, label in pairs if index not in restored]
            portion.indices = [index for index in portion.indices if index not in restored]
            portion.size = sum(len(self._work.packed[index]) for index in portion.indices)
            portion.restored += restored.items()
            restored.clear()
        return portion
