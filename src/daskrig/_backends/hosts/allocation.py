"""The `allocation` back end: workers on the nodes of the Slurm job that the driver is in."""

import math
import os
import re
import shutil
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from daskrig._backends.batch.dialect import clock_seconds
from daskrig._backends.hosts import messages
from daskrig._backends.hosts.backend import HostsBackend
from daskrig._backends.hosts.placement import Host
from daskrig._backends.hosts.provider import RemoteShell
from daskrig._backends.supervisor.backend import bounds
from daskrig._errors import ConfigError, StartupError
from daskrig._events import Notice
from daskrig._spec import Spec
from daskrig._spec.machine import this_machine
from daskrig._spec.quantities import Share
from daskrig._spec.spec import resolution_of
from daskrig._system import commands
from daskrig._units import count_text, size_text

_STEPS = 64  # beyond this many, workers share steps: each costs the driver's node a process
_LAST_SECONDS = 8.0  # too few to start a worker in
_REFRESH_SECONDS = 60.0  # an administrator may change the time limit
_COMMAND_SECONDS = 45.0
_LEAST_MEMORY = 128 * 2**20
_MOST_NAMES = 2**16  # Slurm's own limit on a range
# `srun` reads these as options, and they describe the whole job, or the driver's own step.
_NOT_PASSED_ON = re.compile(
    r"SRUN_|SLURM_(NTASKS|NPROCS|NNODES|JOB_NUM_NODES|CPUS_PER_|TRES_|MEM_|GPUS(_PER|$)|GRES"
    r"|[CG]PU_BIND|DIST|EXACT|EXCLUSIVE|HINT|LABELIO|UNBUFFEREDIO|STD(IN|OUT|ERR)MODE|EXPORT_ENV)"
)


@dataclass(frozen=True)
class Node:
    name: str
    cores: int
    memory: int  # 0 where Slurm doesn't count it
    gpus: int

    def room(self, spec: Spec) -> int:
        """How many workers fit."""
        limits = [self.cores // spec.cores]
        if self.memory:
            limits.append(self.memory // (spec.memory or _LEAST_MEMORY))
        if spec.gpus and self.gpus:
            limits.append(self.gpus // spec.gpus)
        return min(limits)


@dataclass(frozen=True)
class Allocation:
    state: str
    seconds_left: float | None
    nodes: tuple[Node, ...]


def parse_job(text: str, job: str) -> Allocation:
    """Read `scontrol --details show job`, which may list a whole array."""
    records = re.split(r"^(?=JobId=\d+ )", text, flags=re.MULTILINE)
    record = next((record for record in records if record.startswith(f"JobId={job} ")), "")
    state = re.search(r"^ +JobState=(\w+)", record, re.MULTILINE)
    times = re.search(r"^ +RunTime=(\S+) TimeLimit=(\S+)", record, re.MULTILINE)
    used, limit = map(clock_seconds, times.groups()) if times else (None, None)
    nodes: list[Node] = []
    rows = re.findall(r"^ +Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+)(.*)", record, re.MULTILINE)
    for names, ids, mebibytes, rest in rows:
        gpus = sum(map(int, re.findall(r"[=,]gpu(?::[^:,(]+)?:(\d+)(?=[(,\s]|$)", rest)))
        cores = len(expand(f"[{ids}]"))
        nodes += [Node(name, cores, int(mebibytes) * 2**20, gpus) for name in expand(names)]
    left = None if used is None or limit is None else float(limit - used)
    return Allocation(state[1] if state else "UNKNOWN", left, tuple(nodes))


def expand(names: str) -> list[str]:
    """Spell out one of Slurm's lists, such as `gpu[08-10,12],rack[1-2]n[1-2]`."""
    found = []
    for name in re.findall(r"(?:[^,\[]|\[[^]]*\])+", names):
        if not (match := re.fullmatch(r"([^[]*)\[([^]]*)\](.*)", name)):
            found.append(name)
            continue
        for span in match[2].split(","):
            low, _, high = span.partition("-")
            for number in range(int(low), int(high or low) + 1):
                found += expand(f"{match[1]}{number:0{len(low)}}{match[3]}")
                if len(found) > _MOST_NAMES:
                    raise ValueError(f"{name[:80]!r} is too long a list")
    return found


def workers_per_step(rooms: Sequence[int], low: int, high: int) -> int:
    """The fewest that keep the steps few, of those that divide every node and both bounds."""
    common = math.gcd(*rooms, low, high)
    sizes = (size for size in range(1, common + 1) if not common % size)
    return next((size for size in sizes if high <= size * _STEPS), common)


def enclosing_job(environment: Mapping[str, str]) -> str:
    job = environment.get("SLURM_JOB_ID", "")
    if not (job.isascii() and job.isdecimal()):
        raise ConfigError(
            "The allocation back end runs inside a Slurm job, and this is none: SLURM_JOB_ID is "
            f"{repr(job) if job else 'not set'}.\n  Run the script under `sbatch` or `salloc`, or "
            'use the "slurm" back end, which submits jobs itself.'
        )
    return job


def require_commands() -> None:
    for program in ("srun", "scontrol"):
        if not shutil.which(program):
            raise StartupError(
                f"Slurm's `{program}` command was not found on this machine's PATH. Load the "
                "module that has it; in a container, start the driver outside."
            )


class Srun(RemoteShell):
    label = "Slurm step"
    logins_at_once = 32
    login_fix = "Check `submit_args`, and that `srun hostname` works in this job"

    def __init__(self, job: str, arguments: tuple[str, ...]) -> None:
        self._job = job
        self._arguments = arguments
        kept = {name: text for name, text in os.environ.items() if not _NOT_PASSED_ON.match(name)}
        # Steps share the whole node, with the driver's too. Slurm 20.02 has no such option, needs
        # none, and ignores the variable.
        self.environment = kept | {"SLURM_OVERLAP": "1"}
        self._deadline: float | None = None
        nodes = self._ask().nodes
        # Under --hint=nomultithread, a job holds more threads than its steps may ask for.
        usable = this_machine().allocation
        if len(usable) == len(nodes):
            pairs = zip(nodes, usable, strict=True)
            nodes = tuple(replace(node, cores=min(node.cores, cores)) for node, cores in pairs)
        self.nodes = {node.name: node for node in nodes}
        if not self.nodes or self._state != "RUNNING":
            raise StartupError(
                f"Slurm job {job} has no nodes to use: it is {self._state.lower()}. "
                "Start a new one with `sbatch` or `salloc`."
            )

    def command(self, host: str) -> list[str]:
        step = [f"--jobid={self._job}", f"--nodelist={host}", "--nodes=1", "--ntasks=1"]
        whole_node = [f"--cpus-per-task={self.nodes[host].cores}", "--mem=0", "--cpu-bind=none"]
        plain = ["--job-name=daskrig", "--export=ALL", "--mpi=none"]
        return ["srun", *step, *whole_node, *plain, *self._arguments]

    def seconds_left(self) -> float | None:
        if time.monotonic() > self._asked + _REFRESH_SECONDS:
            with suppress(StartupError):
                self._ask()
        return None if self._deadline is None else self._deadline - time.monotonic()

    def ending(self) -> str:
        if self._deadline is None or self._deadline - time.monotonic() > _LAST_SECONDS:
            return ""
        return messages.out_of_time(self._job)

    def _ask(self) -> Allocation:
        self._asked = time.monotonic()
        command = ["scontrol", "--details", "show", "job", self._job]
        reply = commands.run(command, _COMMAND_SECONDS)
        try:
            if reply.exit_code != 0:
                raise ValueError(reply.summary)
            grant = parse_job(reply.output, self._job)
        except (ValueError, OverflowError) as error:
            raise StartupError(
                f"Slurm can't describe job {self._job}: {error}\n"
                "  If the job has ended, start a new one with `sbatch` or `salloc`."
            ) from None
        self._state = grant.state
        left = grant.seconds_left
        self._deadline = None if left is None else self._asked + left
        return grant


class AllocationBackend(HostsBackend):
    def find_hosts(self) -> tuple[RemoteShell, list[Host]]:
        job = enclosing_job(os.environ)
        spec = self.spec
        require_commands()
        srun = Srun(job, spec.submit_args)
        # The driver's node comes last, since the driver needs some of it.
        here = socket.gethostname().partition(".")[0]
        nodes = sorted(srun.nodes.values(), key=lambda node: node.name == here)
        hosts = [Host(node.name, node.room(spec), node.memory) for node in nodes if node.room(spec)]
        if not hosts:
            raise _too_small(job, max(nodes, key=lambda node: node.cores), spec)
        room = sum(host.weight for host in hosts)
        given = resolution_of(spec).given.get("workers")
        wanted = Share(100) if given is None or given.value is None else given.value
        if isinstance(wanted, Share) and spec.workers != max(1, wanted.of(room)):
            self.spec = Spec.load(spec, workers=max(1, wanted.of(room)))
        low, high = bounds(self.spec.workers)
        if high > room:
            self.bus.emit(
                Notice(
                    f"Slurm job {job} has room for {count_text(room, 'worker')}, so {high:,} "
                    "will compete for its cores and memory. Leave `workers` out to fill it."
                )
            )
        self.workers_per_job = workers_per_step([host.weight for host in hosts], low, high)
        return srun, hosts


def _too_small(job: str, node: Node, spec: Spec) -> ConfigError:
    def text(cores: int, memory: int | None, gpus: int) -> str:
        parts = [count_text(cores, "core"), size_text(memory) if memory else ""]
        return ", ".join(filter(None, [*parts, count_text(gpus, "GPU") if gpus else ""]))

    return ConfigError(
        f"No node of Slurm job {job} has room for a worker, which needs "
        f"{text(spec.cores, spec.memory, spec.gpus)}. On {node.name} the job has "
        f"{text(node.cores, node.memory, node.gpus)}.\n"
        "  Ask Slurm for more, or lower `threads`, `cores`, `memory` or `gpus`."
    )
