"""The settings, each declared once. docs/profiles.md says what they mean."""

# ruff: noqa: RUF009 (`_setting` returns a dataclass field)

import sys
from collections.abc import Callable, Mapping, Sequence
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
_ATTACHED = ("attach", "gateway")


class Setting(NamedTuple):
    parse: Callable[[object], Any]
    default: Any  # None where there is none, or where it follows from other settings
    backends: tuple[str, ...]  # the kinds of back end that use it; empty for all
    exceptions: tuple[str, ...]  # the schedulers that have no such thing

    def is_used_by(self, backend: str) -> bool:
        is_of_kind = not self.backends or kind_of(backend) in self.backends
        return is_of_kind and backend not in self.exceptions


class Given(NamedTuple):
    """A value, as written or once parsed, and where it came from."""

    value: Any
    origin: str


Layer = dict[str, Given]  # the settings that one source gives, by name


class Profile(NamedTuple):
    name: str
    file: Path | None
    settings: Layer  # as written; in a `Resolved`, parsed and with those that it inherits
    parent: Given | None = None  # the name that `extends` gives
    mistakes: Sequence[str] = ()
    notices: Sequence[str] = ()


class Resolved(NamedTuple):
    """Every setting's final value and origin, and what was given to arrive at them."""

    values: dict[str, Any]
    given: Layer
    origins: dict[str, str]
    notices: tuple[str, ...]
    profile: Profile | None = None
    pools: Mapping[str, "Resolved"] = {}


def kind_of(backend: str) -> str:
    return backend if backend in v.BACKENDS and backend not in v.BATCH else "batch"


def _setting(
    parse: Callable[[object], Any],
    default: Any = None,
    used_by: tuple[str, ...] = (),
    but: tuple[str, ...] = (),
) -> Any:
    hashable = not isinstance(default, dict) and parse is not v.parse_setup
    return field(hash=hashable, metadata={"setting": Setting(parse, default, used_by, but)})


@dataclass(frozen=True, init=False, repr=False)
class Settings:
    """The fields of `Spec`. To add a setting, add a line here and a row to the manual's table."""

    backend: str = _setting(v.parse_backend, "local")
    workers: int | tuple[int, int] = _setting(q.parse_wanted, None, (*_LAUNCHED, "gateway"))
    threads: int = _setting(q.parse_count, 1, _LAUNCHED)
    cores: int = _setting(q.parse_count, None, _LAUNCHED)
    gpus: int = _setting(partial(q.parse_count, least=0), 0, _LAUNCHED)
    resources: Mapping[str, float] = _setting(v.parse_resources, {}, ("debug", *_LAUNCHED))
    memory: int | None = _setting(q.parse_memory, None, _LAUNCHED)
    max_memory: int | None = _setting(q.parse_memory, None, _LAUNCHED)
    lifetime: timedelta | None = _setting(q.parse_duration, None, _LAUNCHED)
    idle_timeout: timedelta | None = _setting(q.parse_duration, None, _LAUNCHED)
    setup: tuple[Any, ...] = _setting(v.parse_setup, ())
    pools: Mapping[str, Mapping[str, Any]] = _setting(v.parse_pools, {}, ("debug", *_LAUNCHED))
    runs_dir: Path = _setting(v.parse_path)
    progress: bool | None = _setting(v.parse_flag)
    log_level: int | None = _setting(v.parse_level)
    dashboard: bool | str = _setting(v.parse_dashboard, False, ("debug", *_LAUNCHED))
    start_timeout: timedelta = _setting(q.parse_duration, timedelta(minutes=5))
    queue_timeout: timedelta | None = _setting(q.parse_duration, None, _BATCH)
    tls: bool | None = _setting(v.parse_flag)
    dask: Mapping[str, Any] = _setting(v.parse_mapping, {})
    queue: str | None = _setting(v.parse_text, None, _BATCH, but=("htcondor",))
    account: str | None = _setting(v.parse_text, None, _BATCH)
    qos: str | None = _setting(v.parse_text, None, _BATCH, but=("sge", "htcondor"))
    walltime: timedelta = _setting(q.parse_walltime, timedelta(hours=1), _BATCH)
    workers_per_job: int = _setting(q.parse_count, 1, _BATCH)
    max_pending: int | None = _setting(q.parse_count, None, _BATCH)
    memory_request: str = _setting(v.one_of("job", "cpu", "none"), "job", _BATCH)
    interface: str | None = _setting(v.parse_text, None, _REMOTE)
    worker_interface: str | None = _setting(v.parse_text, None, _REMOTE)
    ports: tuple[int, int] | None = _setting(q.parse_ports, None, _REMOTE)
    python: tuple[str, ...] = _setting(v.parse_python, (sys.executable,), _REMOTE)
    prologue: tuple[str, ...] = _setting(v.parse_shell, (), _REMOTE)
    directives: tuple[str, ...] = _setting(v.parse_directives, (), _BATCH)
    scratch: str | None = _setting(v.parse_text, None, _REMOTE)
    submit_args: tuple[str, ...] = _setting(v.parse_arguments, (), _REMOTE)
    cancel_args: tuple[str, ...] = _setting(v.parse_arguments, (), _BATCH)
    jobqueue: str | None = _setting(v.parse_text, None, _BATCH)
    rate: float | None = _setting(q.parse_number)
    hosts: tuple[str, ...] = _setting(v.parse_hosts, (), ("ssh",))
    address: str | None = _setting(v.parse_text, None, _ATTACHED)
    scheduler_file: Path | None = _setting(v.parse_path, None, ("attach",))
    name: str | None = _setting(v.parse_text, None, _ATTACHED)
    options: Mapping[str, Any] = _setting(v.parse_mapping, {}, ("gateway",))
    reuse: bool = _setting(v.parse_flag, False, ("gateway",))


SETTINGS: dict[str, Setting] = {each.name: each.metadata["setting"] for each in fields(Settings)}
# These belong to the driver and its one scheduler, so no pool can have its own.
CLUSTER_WIDE = frozenset(
    {"backend", "pools", "jobqueue", "runs_dir", "progress", "log_level", "dashboard", "tls"}
    | {"interface", "address", "scheduler_file", "name", "options", "reuse"}
)
