"""The settings, each declared once."""

# ruff: noqa: RUF009 (`_setting` returns a dataclass field)

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from daskrig._spec import quantities as q
from daskrig._spec import values as v

# "batch" stands for the five schedulers, and for any back end that another package adds.
_BATCH = ("batch",)
_REMOTE = ("batch", "allocation", "ssh")
_LAUNCHED = ("local", *_REMOTE)
_SIZED = (*_LAUNCHED, "gateway")
_JOINED = ("attach", "gateway")


class Setting(NamedTuple):
    parse: Callable[[object], Any]
    default: Any
    """None where there is none, or where it follows from other settings."""
    help: str
    backends: tuple[str, ...]
    """The kinds of back end that use it; empty for all."""
    exceptions: tuple[str, ...]
    """The schedulers that have no such thing."""

    def is_used_by(self, backend: str) -> bool:
        is_of_kind = not self.backends or kind_of(backend) in self.backends
        return is_of_kind and backend not in self.exceptions


class Given(NamedTuple):
    """A parsed value, and where it came from."""

    value: Any
    origin: str


class Resolved(NamedTuple):
    values: dict[str, Any]
    given: dict[str, Given]
    origins: dict[str, str]
    notices: tuple[str, ...]


def kind_of(backend: str) -> str:
    return backend if backend in v.BACKENDS and backend not in v.BATCH else "batch"


def _setting(
    parse: Callable[[object], Any],
    default: Any,
    help: str,
    backends: tuple[str, ...] = (),
    but: tuple[str, ...] = (),
) -> Any:
    hashed = not isinstance(default, dict) and parse is not v.parse_setup
    return field(hash=hashed, metadata={"setting": Setting(parse, default, help, backends, but)})


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """The resolved settings of a cluster: flat, frozen and checked.

    `Spec.load` reads profiles and `DASKRIG_*` variables, as `Cluster` does. `Spec(...)` takes its
    keywords alone. Sizes are bytes, and durations are `timedelta`s.

    >>> spec = Spec.load("slurm", workers=40, memory="7GiB", walltime="1h30m")
    >>> spec.memory, spec.walltime.total_seconds()
    (7516192768, 5400.0)
    """

    __module__ = "daskrig"

    backend: str = _setting(v.parse_backend, "local", "Where the workers run")
    workers: int | tuple[int, int] = _setting(
        q.parse_wanted, None, "Worker processes: a number, a share, or a range to adapt in", _SIZED
    )
    threads: int = _setting(q.parse_count, 1, "Tasks that a worker runs at once", _LAUNCHED)
    cores: int = _setting(q.parse_count, None, "Cores booked for each worker", _LAUNCHED)
    gpus: int = _setting(partial(q.parse_count, least=0), 0, "GPUs for each worker", _LAUNCHED)
    resources: Mapping[str, float] = _setting(
        v.parse_resources, {}, "Dask's abstract resources of each worker", ("debug", *_LAUNCHED)
    )
    memory: int | None = _setting(q.parse_memory, None, "Memory for each worker", _LAUNCHED)
    max_memory: int | None = _setting(
        q.parse_memory, None, "The ceiling for retrying an item with more memory", _LAUNCHED
    )
    lifetime: timedelta | None = _setting(
        q.parse_duration, None, "Recycle a worker after this long, between items", _LAUNCHED
    )
    idle_timeout: timedelta | None = _setting(
        q.parse_duration, None, "Release the workers after this long without work", _LAUNCHED
    )
    setup: tuple[Any, ...] = _setting(v.parse_setup, (), "Steps that every worker runs first")
    runs_dir: Path = _setting(v.parse_path, None, "Where run folders go")
    progress: bool | None = _setting(v.parse_flag, None, "Whether to show progress")
    log_level: int | None = _setting(v.parse_level, None, "The level of forwarded worker logs")
    dashboard: bool | str = _setting(
        v.parse_dashboard, False, "Serve Dask's dashboard, or its address", ("debug", *_LAUNCHED)
    )
    start_timeout: timedelta = _setting(
        q.parse_duration, timedelta(minutes=5), "How long a running job may take to connect"
    )
    queue_timeout: timedelta | None = _setting(
        q.parse_duration, None, "How long a job may wait in the queue", _BATCH
    )
    tls: bool | None = _setting(
        v.parse_flag, None, "Mutual TLS; false also lets secrets travel unencrypted"
    )
    dask: Mapping[str, Any] = _setting(
        v.parse_mapping, {}, "Dask configuration for this cluster and its workers"
    )
    queue: str | None = _setting(
        v.parse_text, None, "The queue or partition", _BATCH, but=("htcondor",)
    )
    account: str | None = _setting(v.parse_text, None, "The account or project to charge", _BATCH)
    qos: str | None = _setting(
        v.parse_text, None, "The quality of service", _BATCH, but=("sge", "htcondor")
    )
    walltime: timedelta = _setting(
        q.parse_walltime, timedelta(hours=1), "The time limit of each job", _BATCH
    )
    workers_per_job: int = _setting(q.parse_count, 1, "Workers in each job", _BATCH)
    max_pending: int | None = _setting(q.parse_count, None, "A cap on queued jobs", _BATCH)
    memory_request: str = _setting(
        v.one_of("job", "cpu", "none"), "job", "Ask for memory per job, per cpu, or none", _BATCH
    )
    interface: str | None = _setting(
        v.parse_text, None, "The scheduler's network interface", _REMOTE
    )
    worker_interface: str | None = _setting(
        v.parse_text, None, "The workers' network interface", _REMOTE
    )
    ports: tuple[int, int] | None = _setting(
        q.parse_ports, None, "A range of ports that the firewall allows", _REMOTE
    )
    python: tuple[str, ...] = _setting(
        v.parse_python, (sys.executable,), "The workers' interpreter, or a command", _REMOTE
    )
    prologue: tuple[str, ...] = _setting(
        v.parse_shell, (), "Shell lines that run before the workers start", _REMOTE
    )
    directives: tuple[str, ...] = _setting(
        v.parse_directives, (), "Raw scheduler directives", _BATCH
    )
    scratch: str | None = _setting(
        v.parse_text, None, "A node-local folder; variables expand on the node", _REMOTE
    )
    submit_args: tuple[str, ...] = _setting(
        v.parse_arguments, (), "More arguments for the command that starts a job", _REMOTE
    )
    cancel_args: tuple[str, ...] = _setting(
        v.parse_arguments, (), "More arguments for the command that cancels a job", _BATCH
    )
    jobqueue: str | None = _setting(
        v.parse_text, None, "A section of dask-jobqueue's configuration to start from", _BATCH
    )
    rate: float | None = _setting(q.parse_number, None, "Cost per core-hour")
    hosts: tuple[str, ...] = _setting(v.parse_hosts, (), "The machines to log in to", ("ssh",))
    address: str | None = _setting(
        v.parse_text, None, "The address of the scheduler or gateway", _JOINED
    )
    scheduler_file: Path | None = _setting(v.parse_path, None, "A Dask scheduler file", ("attach",))
    name: str | None = _setting(v.parse_text, None, "The name of a running cluster", _JOINED)
    options: Mapping[str, Any] = _setting(
        v.parse_mapping, {}, "The gateway's cluster options", ("gateway",)
    )
    reuse: bool = _setting(
        v.parse_flag, False, "Use a gateway cluster that is already running", ("gateway",)
    )

    def __init__(self, /, **settings: Any) -> None:
        from daskrig._spec.sources import resolve_keywords

        _fill(self, resolve_keywords(settings))

    @classmethod
    def load(cls, target: object = None, /, **settings: Any) -> "Spec":
        """Resolve a target and settings as `Cluster` would, without starting anything.

        Later wins: defaults, the `jobqueue` section, the profile, `DASKRIG_*` variables, keywords.
        Given a `Spec`, it starts from what that one was given:

        >>> Spec.load(Spec.load("slurm"), threads=4).cores
        4

        Raises:
            ConfigError: With every mistake that was found.
        """
        from daskrig._spec.sources import resolve

        return spec_from(resolve(target, settings))

    def __repr__(self) -> str:
        from daskrig._spec.display import summary

        return f"Spec({summary(self)})"


SETTINGS: dict[str, Setting] = {each.name: each.metadata["setting"] for each in fields(Spec)}


def _fill(spec: Spec, resolved: Resolved) -> None:
    vars(spec).update(resolved.values, _resolved=resolved)


def spec_from(resolved: Resolved) -> Spec:
    spec = object.__new__(Spec)
    _fill(spec, resolved)
    return spec


def resolution_of(spec: Spec) -> Resolved:
    resolved: Resolved = vars(spec)["_resolved"]
    return resolved


def notices(spec: Spec) -> list[str]:
    """List what the user should be told about how the settings were resolved."""
    return list(resolution_of(spec).notices)
