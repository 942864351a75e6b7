"""The items of one call that wait for a worker, and which of them a worker should get next."""

import hashlib
from bisect import bisect
from collections import deque
from collections.abc import Collection, Hashable, Sequence

_POINTS_PER_WORKER = 32
_REMEMBERED_LABELS = 100_000


class Backlog:
    """First in, first out. A range of items stays a range, which costs nothing for each."""

    def __init__(self) -> None:
        self._runs: deque[Sequence[int]] = deque()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, indices: Sequence[int], labels: list[Hashable] | None = None) -> None:
        if indices:
            self._runs.append(indices)
            self._count += len(indices)

    def put_back(self, indices: Sequence[int]) -> None:
        if indices:
            self._runs.appendleft(indices)
            self._count += len(indices)

    def take(self, worker: str, count: int) -> Sequence[int]:
        taken: Sequence[int] = range(0)
        while self._runs and (room := count - len(taken)):
            if len(run := self._runs.popleft()) > room:
                self._runs.appendleft(run[room:])
            taken = _joined(taken, run[:room])
        self._count -= len(taken)
        return taken

    def steal(self, count: int) -> Sequence[int]:
        """Take items that another worker would be better at."""
        return self.take("", count)

    def finished(self, indices: Sequence[int]) -> None:
        pass


class Homes:
    """Which worker each label prefers. It outlives calls, as the workers' caches do.

    A label stays where it last ran. Until it has run, or when that worker leaves, its home comes
    from a consistent hash, so that workers who come and go move no other labels.
    """

    def __init__(self) -> None:
        self.version = 0
        self._workers: Collection[str] = ()
        self._ring: list[tuple[int, str]] | None = None
        self._warm: dict[Hashable, str] = {}

    def update(self, workers: Collection[str]) -> None:
        self._workers = workers
        self._ring = None
        self.version += 1

    def of(self, label: Hashable) -> str:
        if self.is_warm(label):
            return self._warm[label]
        if self._ring is None:
            points = range(_POINTS_PER_WORKER)
            self._ring = sorted((_hash((name, n)), name) for name in self._workers for n in points)
        return (
            self._ring[bisect(self._ring, (_hash(label), "")) % len(self._ring)][1]
            if self._ring
            else ""
        )

    def is_warm(self, label: Hashable) -> bool:
        return self._warm.get(label) in self._workers

    def move(self, label: Hashable, worker: str) -> None:
        self._warm[label] = worker
        if len(self._warm) > _REMEMBERED_LABELS:
            self._warm = dict(list(self._warm.items())[_REMEMBERED_LABELS // 2 :])


class LabelledBacklog(Backlog):
    """A worker gets its own labels, then labels that have run nowhere, then a share of others'."""

    def __init__(self, homes: Homes) -> None:
        super().__init__()
        self._homes = homes
        self._version = homes.version
        self._labels: dict[int, Hashable] = {}
        self._queues: dict[Hashable, deque[int]] = {}
        self._home: dict[Hashable, str] = {}
        self._by_home: dict[str, dict[Hashable, None]] = {}
        self._cold: dict[Hashable, None] = {}

    def add(self, indices: Sequence[int], labels: list[Hashable] | None = None) -> None:
        if labels is not None:
            self._labels.update(zip(indices, labels, strict=True))
        for index in indices:
            self._queue_of(index).append(index)
        self._count += len(indices)

    def put_back(self, indices: Sequence[int]) -> None:
        for index in reversed(indices):
            self._queue_of(index).appendleft(index)
        self._count += len(indices)

    def take(self, worker: str, count: int) -> list[int]:
        if self._version != self._homes.version:
            self._version = self._homes.version
            self._home = {}
            self._by_home = {}
            self._cold = {}
            for label in self._queues:
                self._file(label)
        taken: list[int] = []
        while len(taken) < count and (own := self._by_home.get(worker) or self._cold):
            label = next(iter(own))
            self._unfile(label)
            if not self._homes.is_warm(label):
                self._homes.move(label, worker)
            self._file(label)
            if self._home[label] == worker:  # another call may have moved it meanwhile
                taken += self._take_from(label, count - len(taken))
        return taken

    def steal(self, count: int) -> list[int]:
        label = next(reversed(self._queues))
        return self._take_from(label, min(count, (len(self._queues[label]) + 1) // 2))

    def finished(self, indices: Sequence[int]) -> None:
        for index in indices:
            del self._labels[index]

    def _queue_of(self, index: int) -> deque[int]:
        label = self._labels[index]
        if label not in self._queues:
            self._queues[label] = deque()
            self._file(label)
        return self._queues[label]

    def _file(self, label: Hashable) -> None:
        self._home[label] = home = self._homes.of(label)
        self._by_home.setdefault(home, {})[label] = None
        if not self._homes.is_warm(label):
            self._cold[label] = None

    def _unfile(self, label: Hashable) -> None:
        del self._by_home[self._home.pop(label)][label]
        self._cold.pop(label, None)

    def _take_from(self, label: Hashable, count: int) -> list[int]:
        queue = self._queues[label]
        taken = [queue.popleft() for _ in range(min(count, len(queue)))]
        self._count -= len(taken)
        if not queue:
            del self._queues[label]
            self._unfile(label)
        return taken


def _joined(first: Sequence[int], second: Sequence[int]) -> Sequence[int]:
    """A list that comes first is extended in place."""
    if not first:
        return second
    if isinstance(first, range) and isinstance(second, range) and first.stop == second.start:
        return range(first.start, second.stop)
    joined = first if isinstance(first, list) else list(first)
    joined.extend(second)
    return joined


def _hash(value: object) -> int:
    return int.from_bytes(
        hashlib.blake2b(repr(value).encode(errors="replace"), digest_size=8).digest()
    )
