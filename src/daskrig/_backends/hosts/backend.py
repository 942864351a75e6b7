"""A supervised back end whose jobs run on a fixed list of hosts."""

import dataclasses
import json
from abc import abstractmethod
from pathlib import Path

from daskrig._backends.hosts.placement import Host, Placement, Slot
from daskrig._backends.hosts.provider import HostProvider, RemoteShell
from daskrig._backends.hosts.session import script
from daskrig._backends.supervisor.backend import SupervisedBackend, bounds, thread_variables
from daskrig._backends.supervisor.commands import Rules
from daskrig._backends.supervisor.provider import Provider
from daskrig._worker.remote_host import LaunchRequest


class HostsBackend(SupervisedBackend):
    patience = 10.0
    shares_run_folder = False
    workers_per_job = 1

    @abstractmethod
    def survey(self) -> tuple[RemoteShell, list[Host]]:
        """Find the hosts, and settle `spec.workers`."""

    def make_provider(self) -> Provider:
        carrier, hosts = self.survey()
        self._script = script(self.spec, self._folder)
        self._seating = Placement(hosts, self._jobs(self.spec.workers), carrier.arrivals_at_once)
        self._hosts = HostProvider(
            carrier,
            self._seating,
            self._given,
            self._give_up,
            self.spec.memory or 0,
            self.workers_per_job,
            self.run_dir,
            self.bus,
        )
        return self._hosts

    def rules(self, provider: Provider) -> Rules:
        return dataclasses.replace(super().rules(provider), workers_per_job=self.workers_per_job)

    def scale(self, workers: int | tuple[int, int]) -> None:
        self._hosts.scale(self._jobs(workers))
        super().scale(workers)

    def _jobs(self, workers: int | tuple[int, int]) -> int:
        return -(-bounds(workers)[1] // self.workers_per_job)

    def _give_up(self, job: str, message: str) -> None:
        assert self.fleet is not None
        self.fleet.give_up(job, message)

    def _given(self, job: str, seat: Slot) -> bytes:
        assert self.hub is not None
        invitation = LaunchRequest(
            job=job,
            scheduler=self.hub.scheduler.address,
            key=Path(self.hub.key_file).read_text() if self.hub.key_file else None,
            environment=thread_variables(self.spec),
            log_folder=str(self.run_dir / "workers"),
            gpus=self.spec.gpus * self.workers_per_job,
            place=seat.place,
            memory=seat.host.memory,
            sharers=self._seating.seats(seat.host) * self.workers_per_job,
        )
        return self._script + json.dumps(dataclasses.asdict(invitation)).encode() + b"\n"
