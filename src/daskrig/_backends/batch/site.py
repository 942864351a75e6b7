"""What a site offers: its scheduler, queues, accounts and limits. Any answer may be missing."""

import os
import pwd
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from daskrig._backends.batch.dialect import Settings, clock_seconds
from daskrig._backends.batch.dialects.slurm import Slurm
from daskrig._backends.batch.scheduler import BatchScheduler

# Slurm is first, as it may come with imitations of the others' commands.
COMMANDS = {
    "slurm": "sbatch",
    "lsf": "bsub",
    "sge": "qconf",
    "pbs": "qsub",
    "htcondor": "condor_submit",
}
# What is the same on all login nodes of a cluster. With HTCondor, each has a queue of its own.
_IDENTITIES = {
    "slurm": (
        ["scontrol", "show", "config"],
        r"^(?:ClusterName|Slurmctld(?:Host\S*|Port)) += (.*)",
    ),
    "lsf": (["lsid"], r"^My cluster name is (.*)"),
    "sge": (["qconf", "-sss"], r"^(\S+)$"),
    "pbs": (["qstat", "-B", "-f"], r"^Server: (.*)"),
}
_MOST_QUEUES = 40  # where each takes a command

Ask = Callable[[Sequence[str]], str]


@dataclass
class Queue:
    name: str
    is_open: bool = True
    seconds: int | None = None  # the longest job
    cores: int = 0  # of its largest node
    memory: int = 0
    has_gpus: bool = False


@dataclass
class Site:
    queues: list[Queue] = field(default_factory=list)
    default_queue: str = ""
    accounts: list[str] = field(default_factory=list)  # the user's
    default_account: str = ""
    needs_account: bool = False  # as far as its configuration says

    def queue(self, name: str | None) -> Queue | None:
        wanted = name or self.default_queue
        return next((queue for queue in self.queues if queue.name == wanted), None)


def installed() -> list[str]:
    """Name the back ends whose commands are on the PATH, the likeliest first."""
    return [backend for backend, command in COMMANDS.items() if shutil.which(command)]


def cluster_name(backend: str, scheduler: BatchScheduler) -> str:
    """Tell clusters apart that share a home folder. Empty if it isn't known."""
    command, pattern = _IDENTITIES.get(backend, ([], "(?!)"))
    return " ".join(re.findall(pattern, scheduler.ask(command) or "", re.MULTILINE))


def survey(backend: str, scheduler: BatchScheduler) -> Site:
    look = {"slurm": _slurm, "sge": _grid_engine, "pbs": _pbs, "lsf": _lsf}.get(backend)
    return look(lambda command: scheduler.ask(command) or "") if look else Site()


def time_limits(settings: Settings, scheduler: BatchScheduler) -> tuple[float, float]:
    """Return how long a job may certainly be, and how long at the very most.

    Slurm and Grid Engine may take a longer one, and never start it. The others refuse it.
    """
    if settings.backend == "sge":
        site = survey("sge", scheduler)
        queues = [queue for queue in site.queues if settings.queue in (None, queue.name)]
        usable = [queue for queue in queues if queue.is_open] or queues
        return max((queue.seconds or float("inf") for queue in usable), default=0), float("inf")
    if settings.backend != "slurm":
        return float("inf") if settings.backend in COMMANDS else 0, float("inf")
    slurm = Slurm(settings)
    site = survey("slurm", scheduler)
    queue = site.queue(slurm.given(r"-p|--partition[= ]", "SBATCH_PARTITION") or settings.queue)
    if not queue or slurm.given(r"-M|--clusters?[= ]|--reservation[= ]", "SBATCH_CLUSTERS"):
        return 0, float("inf")
    account = slurm.given(r"-A|--account[= ]", "SBATCH_ACCOUNT") or settings.account
    qos = slurm.given(r"-q|--qos[= ]", "SBATCH_QOS") or settings.qos
    walls = _slurm_walls(scheduler, queue.name, account or site.default_account, qos)
    own = queue.seconds or float("inf")
    # A QOS may lift its queue's limit.
    return min([own, *filter(None, map(clock_seconds, walls))]), float("inf") if qos else own


def _slurm_walls(
    scheduler: BatchScheduler, queue: str, account: str, qos: str | None
) -> Iterator[str]:
    """Yield the `MaxWall` of each association and QOS that may apply."""
    about = scheduler.ask(["scontrol", "show", "partition", queue]) or ""
    names = {qos, *re.findall(r"\bQoS=(\S+)", about)}
    listing = ["sacctmgr", "-nP", "show"]
    fields = "format=account,maxwall,defaultqos,qos"
    for row in _rows(scheduler.ask([*listing, "assoc", f"user={_user()}", fields]) or "", 4):
        if row[0] == account:
            yield row[1]
            names.update([] if qos else (row[2] or row[3]).split(","))
    limits = _rows(scheduler.ask([*listing, "qos", "format=name,maxwall"]) or "", 2)
    yield from (wall for name, wall in limits if name in names)


def _slurm(ask: Ask) -> Site:
    site = Site()
    listing = ask(["sinfo", "--noheader", "--exact", "--format=%P|%a|%l|%c|%m|%G"])
    for starred, state, limit, cores, mebibytes, gres in _rows(listing, 6):
        name = starred.removesuffix("*")
        if name != starred:
            site.default_queue = name
        if not (queue := site.queue(name)):  # There is a row for each kind of node.
            site.queues.append(queue := Queue(name, state == "up", clock_seconds(limit)))
        queue.cores = max(queue.cores, _number(cores))
        queue.memory = max(queue.memory, _number(mebibytes) * 2**20)
        queue.has_gpus |= "gpu" in gres
    show = ["sacctmgr", "-nP", "show"]
    rows = _rows(ask([*show, "assoc", f"user={_user()}", "format=account,maxsubmit"]), 2)
    # Sites give their default account a limit of 0, so that users have to name another.
    site.accounts = list(dict.fromkeys(account for account, most in rows if most != "0"))
    site.default_account = ask([*show, "user", _user(), "format=defaultaccount"]).strip()
    site.needs_account = bool(site.accounts) and site.default_account not in site.accounts
    return site


def _grid_engine(ask: Ask) -> Site:
    site = Site(accounts=re.findall(r"^\S+$", ask(["qconf", "-sprjl"]), re.MULTILINE))
    # The last three columns count a queue's slots: all, overloaded, and disabled or broken.
    rows = re.findall(r"^(\S+) .* (\d+) +\d+ +(\d+) *$", ask(["qstat", "-g", "c"]), re.MULTILINE)
    for name, slots, unusable in rows[:_MOST_QUEUES]:
        limit = _field(ask(["qconf", "-sq", name]), "h_rt")
        site.queues.append(Queue(name, slots != unusable, clock_seconds(limit)))
    is_enforced = _field(ask(["qconf", "-sconf"]), "enforce_project") == "true"
    default = _field(ask(["qconf", "-suser", _user()]), "default_project")
    site.needs_account = is_enforced and default in ("", "NONE")
    return site


def _pbs(ask: Ask) -> Site:
    site = Site(default_queue=_field(ask(["qstat", "-B", "-f"]), "default_queue"))
    for block in re.split(r"^Queue: *", ask(["qstat", "-Q", "-f"]), flags=re.MULTILINE)[1:]:
        is_open = _field(block, "enabled") == _field(block, "started") == "True"
        limit = clock_seconds(_field(block, r"resources_max\.walltime"))
        site.queues.append(Queue(block.partition("\n")[0].strip(), is_open, limit))
    return site


def _lsf(ask: Ask) -> Site:
    default = re.search(r"Default Queues?: +(\S+)", ask(["bparams"]))
    site = Site(default_queue=default[1] if default else "")
    for block in re.split(r"^QUEUE: *", ask(["bqueues", "-l"]), flags=re.MULTILINE)[1:]:
        # The default limits come before the highest.
        minutes = re.findall(r"RUNLIMIT\s+(\d+)[\d.]* min", block.partition("MAXIMUM LIMITS")[2])
        minutes = minutes or re.findall(r"RUNLIMIT\s+(\d+)[\d.]* min", block)
        limit = 60 * int(minutes[0]) if minutes else None
        site.queues.append(Queue(block.partition("\n")[0].strip(), "Open:Active" in block, limit))
    return site


def _user() -> str:
    return pwd.getpwuid(os.getuid()).pw_name


def _rows(text: str, width: int) -> list[list[str]]:
    rows = ([cell.strip() for cell in line.split("|")] for line in text.splitlines())
    return [row for row in rows if len(row) == width and row[0]]


def _field(text: str, name: str) -> str:
    found = re.search(rf"^\s*{name}[ =]+([^\s,]+)", text, re.MULTILINE)
    return found[1] if found else ""


def _number(text: str) -> int:
    """Read `64` or `64+`."""
    found = re.match(r"\d+", text)
    return int(found[0]) if found else 0
