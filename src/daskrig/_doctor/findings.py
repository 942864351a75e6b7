"""What the doctor sees, and what it makes of it."""

from dataclasses import dataclass, field
from typing import Literal, TypedDict

Status = Literal["ok", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str = ""
    fix: str = ""
    host: str = ""  # with ssh, which is checked host by host


class Answer(TypedDict):
    """The probe's. The state of a folder or route is empty if all is well."""

    host: str
    python: str
    missing: list[str]
    versions: dict[str, str]
    runs: str
    folder: str
    scratch: tuple[str, str]
    routes: dict[str, str]


@dataclass
class Evidence:
    """How far one trial got."""

    interface: str = ""  # the one that the scheduler listens on
    addresses: dict[str, str] = field(default_factory=dict)  # of the interfaces offered
    job: str = ""  # our name for the probe job
    id: str = ""
    state: str = ""
    reason: str = ""
    exit_code: int | None = None
    queued_seconds: float = 0.0
    started: bool = False
    prologue_passed: bool = False
    answer: Answer | None = None
    log: str = ""  # its last lines, without the doctor's own
    connected: bool = False
    ready: bool = False
    versions: dict[str, str] = field(default_factory=dict)  # of a worker that had no probe
    worked: bool = False
    error: str = ""  # the cluster's, or why the doctor stopped waiting
    in_setup: bool = False
    run_dir: str = ""
