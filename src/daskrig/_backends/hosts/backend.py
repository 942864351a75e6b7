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
    shrink_delay = 10.0
    shares_run_folder = False
    workers_per_job = 1

    @abstractmethod
    def find_hosts(self) -> tuple[RemoteShell, list[Host]]:
        """Find the hosts, and settle `spec.workers`."""

    def make_provider(self) -> Provider:
        shell, hosts = self.find_hosts()
        self._script = script(self.spec, self._folder)
        self._placement = Placement(hosts, self._jobs(self.spec.workers), shell.logins_at_once)
        self._hosts = HostProvider(
            shell,
            self._placement,
            self._input_for,
            lambda job, message: self.controller.give_up(job, message),  # It is made later.
            self.spec.memory or 0,
            self.workers_per_job,
            self.run_dir,
            self.pool_bus,
        )
        return self._hosts

    def rules(self, provider: Provider) -> Rules:
        return dataclasses.replace(super().rules(provider), workers_per_job=self.workers_per_job)

    def scale(self, workers: int | tuple[int, int]) -> None:
        self._hosts.scale(self._jobs(workers))
        super().scale(workers)

    def _jobs(self, workers: int | tuple[int, int]) -> int:
        return -(-bounds(workers)[1] // self.workers_per_job)

    def _input_for(self, job: str, slot: Slot) -> bytes:
        """What the host's bash reads: the script, then the key and settings as one line."""
        request = LaunchRequest(
            job=job,
            scheduler=self.embedded.scheduler.address,
            key=Path(self.embedded.key_file).read_text() if self.embedded.key_file else None,
            environment=thread_variables(self.spec),
            log_folder=str(self.run_dir / "workers"),
            gpus=self.spec.gpus * self.workers_per_job,
            place=slot.place,
            memory=slot.host.memory,
            sharers=self._placement.slots(slot.host) * self.workers_per_job,
        )
        return self._script + json.dumps(dataclasses.asdict(request)).encode() + b"\n"
