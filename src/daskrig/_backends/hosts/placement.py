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
    taken: list["Slot"] = field(default_factory=list)
    answers: bool = False
    trouble: str = ""  # why its last job failed, until another connects
    lost: bool = False  # that job had connected
    retry_at: float = 0.0
    pause: float = 0.0

    @property
    def logging_in(self) -> int:
        return sum(not slot.logged_in for slot in self.taken)


@dataclass(eq=False)
class Slot:
    host: Host
    place: int  # among its host's jobs; it picks the job's GPUs
    extra: bool  # for a larger worker, which comes on top of the host's part
    logged_in: bool = False


class Placement:
    """A host never takes over a lost one's part: its memory and GPUs are shared out already."""

    def __init__(self, hosts: Sequence[Host], jobs: int, logins_at_once: int) -> None:
        self.hosts = hosts
        self.jobs = jobs
        self._logins_at_once = logins_at_once
        self._weight = sum(host.weight for host in hosts)

    def slots(self, host: Host) -> int:
        return max(1, -(-self.jobs * host.weight // self._weight))

    def troubled(self) -> list[Host]:
        return [host for host in self.hosts if host.trouble]

    def usable_slots(self) -> int:
        return sum(self.slots(host) for host in self.hosts if not host.trouble)

    def take(self, now: float, extra: bool = False) -> Slot | None:
        """A slot on the emptiest host that works, or else on one that is due another try."""
        if sum(host.logging_in for host in self.hosts) >= self._logins_at_once:
            return None
        free = [host for host in self.hosts if extra or self._has_room(host)]
        # One job tries a host for all: repeated failures to log in get a user banned.
        ready = [
            host for host in free if not host.trouble and (host.answers or not host.logging_in)
        ]
        ready = ready or [
            host for host in free if host.trouble and now >= host.retry_at and not host.logging_in
        ]
        if not ready:
            return None
        host = min(ready, key=lambda host: len(host.taken) / host.weight)
        if host.trouble:
            host.pause = min(2 * host.pause, RETRY_SECONDS[1])
            host.retry_at = now + host.pause
        places = {slot.place for slot in host.taken}
        slot = Slot(host, next(place for place in count() if place not in places), extra)
        host.taken.append(slot)
        return slot

    def _has_room(self, host: Host) -> bool:
        return sum(not slot.extra for slot in host.taken) < self.slots(host)

    def logged_in(self, slot: Slot) -> None:
        slot.logged_in = True
        slot.host.answers = True

    def connected(self, slot: Slot) -> None:
        slot.host.trouble = ""
        slot.host.pause = 0.0

    def leave(self, slot: Slot) -> None:
        slot.host.taken.remove(slot)

    def failed(self, host: Host, trouble: str, now: float, lost: bool = False) -> None:
        host.pause = host.pause or RETRY_SECONDS[0]  # it grows with each try, not with each job
        host.retry_at = now if lost else now + host.pause  # a lost one may be back already
        host.trouble = trouble
        host.lost = lost
        host.answers = False

    def try_again(self) -> None:
        for host in self.hosts:
            host.retry_at = 0.0

    def is_hopeless(self, now: float) -> bool:
        return all(host.trouble and not host.taken and now < host.retry_at for host in self.hosts)
