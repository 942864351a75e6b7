"""The back end of every batch scheduler."""

import dataclasses

from daskrig._backends.batch.provider import BatchProvider
from daskrig._backends.supervisor.backend import SupervisedBackend, bounds
from daskrig._backends.supervisor.commands import Rules
from daskrig._backends.supervisor.provider import Provider
from daskrig._events import Notice
from daskrig._spec.resources import job_memory
from daskrig._units import cost_text, count_text


class BatchBackend(SupervisedBackend):
    def make_provider(self) -> Provider:
        spec = self.spec
        if spec.rate is not None:
            cores = bounds(spec.workers)[1] * spec.cores  # `workers` is in whole jobs already
            payer = "This cluster costs"
            if self.pool or spec.pools:
                payer = "It costs" if self.pool else "The cluster's own workers cost"
            self._notify(
                f"{payer} at most {cost_text(cores * spec.rate)} per hour "
                f"({count_text(cores, 'core')} at {spec.rate:g} per core-hour)."
            )
        return BatchProvider(spec, self.run_dir, self._notify, self.pool)

    def rules(self, provider: Provider) -> Rules:
        spec = self.spec
        return dataclasses.replace(
            super().rules(provider),
            workers_per_job=spec.workers_per_job,
            walltime=spec.walltime.total_seconds(),
            booked=job_memory,
            max_pending=spec.max_pending,
            queue_timeout=spec.queue_timeout.total_seconds() if spec.queue_timeout else None,
        )

    def _notify(self, text: str) -> None:
        self.pool_bus.emit(Notice(text))
