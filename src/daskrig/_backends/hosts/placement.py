"""Decide which host each job runs on. There is no I/O and no clock here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

RETRY_SECONDS = (5.0, 300.0)  # for a host that failed: at first, and at most


@dataclass(eq=False)
class Host:
    name: str
    weight: int = 1  # its part of the workers
    memory: int = 0  # for all its workers; 0 if only the host itself can tell
    places: set[int] = field(default_factory=set)  # one for each job; it picks the job's GPUs
    seated: int = 0  # jobs of the ordinary size
    arriving: int = 0  # jobs that have not logged in yet
    answers: bool = False
    trouble: str = ""  # why its last job failed, until another connects
    lost: bool = False  # that job had connected
    retry_at: float = 0.0
    pause: float = 0.0


@dataclass(frozen=True)
class Slot:
    host: Host
    place: int
    extra: bool  # for a larger worker, which comes on top of the host's part


class Placement:
    """A host never takes over a lost one's part: its memory and GPUs are shared out already."""

    def __init__(self, hosts: Sequence[Host], jobs: int, arrivals_at_once: int) -> None:
        self.hosts, self.jobs, self._arrivals_at_once = hosts, jobs, arrivals_at_once
        self._weight = sum(host.weight for host in hosts)

    def seats(self, host: Host) -> int:
        return max(1, -(-self.jobs * host.weight // self._weight))

    def troubled(self) -> list[Host]:
        return [host for host in self.hosts if host.trouble]

    def usable_seats(self) -> int:
        return sum(self.seats(host) for host in self.hosts if not host.trouble)

    def take(self, now: float, extra: bool = False) -> Slot | None:
        if sum(host.arriving for host in self.hosts) >= self._arrivals_at_once:
            return None
        free = [host for host in self.hosts if extra or host.seated < self.seats(host)]
        # One job tries a host for all: repeated failures to log in get a user banned.
        ready = [host for host in free if not host.trouble and (host.answers or not host.arriving)]
        ready = ready or [
            host for host in free if host.trouble and now >= host.retry_at and not host.arriving
        ]
        if not ready:
            return None
        host = min(ready, key=lambda host: len(host.places) / host.weight)
        if host.trouble:
            host.pause = min(2 * host.pause, RETRY_SECONDS[1])
            host.retry_at = now + host.pause
        seat = Slot(host, next(place for place in count() if place not in host.places), extra)
        host.places.add(seat.place)
        host.seated += not extra
        host.arriving += 1
        return seat

    def arrived(self, seat: Slot) -> None:
        seat.host.arriving -= 1
        seat.host.answers = True

    def connected(self, seat: Slot) -> None:
        seat.host.trouble, seat.host.pause = "", 0.0

    def leave(self, seat: Slot, arrived: bool) -> None:
        seat.host.places.remove(seat.place)
        seat.host.seated -= not seat.extra
        seat.host.arriving -= not arrived

    def failed(self, host: Host, trouble: str, now: float, lost: bool = False) -> None:
        host.pause = host.pause or RETRY_SECONDS[0]  # it grows with each try, not with each job
        host.retry_at = now if lost else now + host.pause  # a lost one may be back already
        host.trouble, host.lost, host.answers = trouble, lost, False

    def try_again(self) -> None:
        for host in self.hosts:
            host.retry_at = 0.0

    def is_hopeless(self, now: float) -> bool:
        return all(host.trouble and not host.places and now < host.retry_at for host in self.hosts)
