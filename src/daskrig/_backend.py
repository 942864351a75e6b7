"""What a `Cluster` needs from a back end. The back ends are in `_backends` and `_attach`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from daskrig._events import Bus
from daskrig._spec import Spec

if TYPE_CHECKING:
    from distributed import Client

_LOOPBACK = ("127.", "localhost:", "[::1]")


def is_private(address: str) -> bool:
    scheme, _, place = address.partition("://")
    return scheme in ("tls", "wss", "gateway", "inproc") or place.startswith(_LOOPBACK)


class PoolWorkers(NamedTuple):
    """What a back end offers of one pool."""

    spec: Spec
    scale: Callable[[int | tuple[int, int]], None]
    shared_folder: Path | None = None


class Backend(ABC):
    """It emits `Scaled` and the events of workers and jobs, and obeys each `Request` on the bus.

    Its methods are called on the user's threads. `start` adds to `_undo` what must be ended.
    """

    client: "Client"
    dashboard: str | None = None
    owned = True  # the scheduler is ours, and runs in this process
    direct = True  # the driver can connect to the workers
    prompt = False  # the workers come within moments, so the constructor waits for them
    shared_folder: Path | None = None  # in memory, private, and seen by every worker

    def __init__(self, spec: Spec, bus: Bus, run_dir: Path, target: object = None) -> None:
        self.spec = spec
        self.bus = bus
        self.run_dir = run_dir
        self.target = target
        self.pools: dict[str, PoolWorkers] = {}  # those that it runs, beside its own workers
        self.is_one_machine = spec.backend in ("local", "debug")  # then any pool's work may run
        self._undo = ExitStack()

    @property
    def private(self) -> bool:
        """Whether nobody on the network can read what is sent: TLS, or loopback only."""
        return is_private(str(self.client.scheduler.address))  # type: ignore[union-attr]

    @abstractmethod
    def start(self) -> None:
        """Set `client`, and ask for the workers."""

    @abstractmethod
    def scale(self, workers: int | tuple[int, int]) -> None: ...

    def close(self) -> None:
        """End whatever was started, also after `start` has failed halfway."""
        self._undo.close()

    def dask_config(self) -> Mapping[str, Any]:
        """Dask's effective configuration, for the record."""
        import dask.config

        return dask.config.config

    def as_worker(self) -> AbstractContextManager[None]:
        """The context in which the calling thread runs items, if it does."""
        return nullcontext()
