"""Slurm. Everything comes from `squeue`, since many sites have no `sacct`."""

import math
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime

from daskrig._backends.batch.dialect import (
    Dialect,
    JobRequest,
    Row,
    clock_seconds,
    clock_text,
    is_plain,
)
from daskrig._backends.batch.site import Ask, Queue, Site, table, user_name
from daskrig._backends.supervisor.provider import ENDING, PREEMPTED
from daskrig._events import JobState
from daskrig._system.gpus import GPU_VARIABLES

STATES = {
    "PENDING": "pending",
    "CONFIGURING": "pending",  # its node may take many minutes to boot
    "REQUEUED": "pending",
    "REQUEUE_FED": "pending",
    "EXPEDITING": "pending",
    "REQUEUE_HOLD": "held",
    "RESV_DEL_HOLD": "held",
    "SPECIAL_EXIT": "held",
    "COMPLETED": "completed",
    "FAILED": "failed",
    "CANCELLED": "cancelled",
    "REVOKED": "cancelled",  # another cluster of the federation has it
    "DEADLINE": "cancelled",
    "TIMEOUT": "expired",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node_failed",
    "BOOT_FAIL": "node_failed",
    "OUT_OF_MEMORY": "out_of_memory",
}
_TIMES = "TimeLeft:@,PreemptTime:@,EndTime"
FIELDS = ("JobArrayID", "Name", "State", "exit_code", _TIMES, "NodeList", "Partition", "Reason")
# What Slurm writes to a job's log before it signals.
INTERRUPTIONS: Mapping[str, JobState] = {
    "TIME LIMIT": "expired",
    "PREEMPTION": "preempted",
    "NODE FAILURE": "node_failed",
    "JOB REQUEUE": "pending",
}
HELD = re.compile(r"held|BadConstraints|DependencyNeverSatisfied", re.IGNORECASE)

# These describe the driver's own job, or would filter the queue, or make a command wait.
NOT_PASSED_ON = re.compile(
    r"SLURM_(?!(CONF|CONF_SERVER|JWT|CLUSTERS|SACK_\w+)$)|SLURMD_|SRUN_|SQUEUE_|SCANCEL_"
    r"|SBATCH_(ARRAY_INX|WAIT|OUTPUT|ERROR|REQUEUE|TIMELIMIT)$"
)
_ACCOUNTING = ("sacctmgr", "-nP", "show")
SET_FOR_A_JOB = ("TMPDIR", *GPU_VARIABLES)


class Slurm(Dialect):
    label = "Slurm"
    prefix = "#SBATCH"
    refusal_advice = "`sinfo -s` lists the queues, and `sshare -U` your accounts."
    sizing_options = (
        r"--gres[= ]\S*gpu\S*|--exclusive\S*|-[Gctn] ?\d\S*|--(gpus(-per-\w+)?|mem(-per-[cg]pu)?"
        r"|cpus-per-\w+|ntasks(-per-\w+)?|time(-min)?|signal|output)[= ]\S+"
    )
    mail_directives = ("--mail-user={}", "--mail-type=END,FAIL")
    trial_command = ("sbatch", "--test-only")
    identity = (
        ("scontrol", "show", "config"),
        r"^(?:ClusterName|Slurmctld(?:Host\S*|Port)) += (.*)",
    )
    array_index = "SLURM_ARRAY_TASK_ID"
    limit_words = r"(Max|Grp)Submit|temporarily (unavailable|unable)"
    outage_words = (
        r"timed out|unable to contact|connection refused|zero bytes were transmitted"
        r"|in standby mode|communication connection failure|unexpected message received"
    )

    def environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        # Slurm lets these variables overrule directives.
        overruled = {
            "SBATCH_PARTITION": self.settings.queue,
            "SBATCH_ACCOUNT": self.settings.account,
            "SBATCH_QOS": self.settings.qos,
            "SBATCH_MEM_PER_NODE": self.settings.memory_request != "none",
            "SBATCH_MEM_PER_CPU": self.settings.memory_request != "none",
            **dict.fromkeys(SET_FOR_A_JOB, "SLURM_JOB_ID" in variables),
        }
        return {
            name: value
            for name, value in variables.items()
            if not (NOT_PASSED_ON.match(name) or overruled.get(name))
        }

    def directives(self, job: JobRequest) -> list[str]:
        settings = self.settings
        named = {"partition": settings.queue, "account": settings.account, "qos": settings.qos}
        lines = [f"--{option}={_word(value)}" for option, value in named.items() if value]
        lines += [f"--time={clock_text(job.seconds)}", f"--nodes={job.nodes}"]
        lines.append("--ntasks=1" if job.nodes == 1 else "--ntasks-per-node=1")
        lines.append("--exclusive" if job.whole_nodes else f"--cpus-per-task={job.cores}")
        if not self.user_gave(r"--mem(-per-[cg]pu)?[= ]"):
            if job.whole_nodes and settings.memory_request == "job":
                lines.append("--mem=0")  # all of it
            elif settings.memory_request == "job":
                lines.append(f"--mem={job.mebibytes}M")
            elif settings.memory_request == "cpu":
                lines.append(f"--mem-per-cpu={job.mebibytes_per_core}M")
        lines += self._gres(job)
        if job.count > 1:
            lines.append(f"--array=1-{job.count}")
        lines += [f"--output={output(job, '.log')}", "--open-mode=append"]
        return lines if job.is_driver else [*lines, "--no-requeue"]

    def submit_command(self, job: JobRequest) -> list[str]:
        own = ["--parsable", f"--job-name={job.name}", job.script]
        # Only the last --gres counts, and an argument beats every directive and variable.
        return ["sbatch", *self.settings.submit_args, *self._gres(job), *own]

    def _gres(self, job: JobRequest) -> list[str]:
        """Ask for our GPUs together with the user's other generic resources."""
        if not job.gpus or self.user_gave(r"(--gpus|-G|(--gres=)?gpu\b:|--gres=gpu\b)"):
            return []
        theirs = self._given(r"--gres[= ]", "SBATCH_GRES").split(",")
        others = [entry for entry in theirs if entry.partition(":")[0] not in ("", "none", "gpu")]
        return [f"--gres={','.join([*others, f'gpu:{job.gpus}'])}"]

    def _given(self, option: str, variable: str) -> str:
        """Return the user's value for an option, from where `sbatch` would take it."""
        pattern = rf"(?<!\S)(?:{option})\s*[\"']?([\w.,:/=-]+)"
        directives = re.findall(pattern, " ".join(self.settings.directives))
        arguments = re.findall(pattern, " ".join(self.settings.submit_args))
        found: list[str] = ["", *directives, *filter(None, [os.environ.get(variable)]), *arguments]
        return found[-1]

    def own_jobs_command(self, limit: str) -> list[str]:
        # Sites give their default account a limit of 0, so that users have to name another.
        listing = ["squeue", *self._cluster(), "--all", f"--user={os.getuid()}", "--format=%A"]
        return listing if "AssocMaxSubmitJobLimit" in limit else []

    def parse_submitted(self, job: JobRequest, text: str) -> list[str]:
        found = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", text, re.MULTILINE)
        return job.ids(found, "{}_{}")

    def queue_command(self, names: Sequence[str], ids: Sequence[str]) -> list[str]:
        return [
            "squeue",
            *self._cluster(),
            *("--noheader", "--all", "--array", "--states=all"),
            f"--user={os.getuid()}",
            f"--name={','.join(names)}",
            f"--Format={','.join(f'{field}:|' for field in FIELDS)}",
        ]

    def parse_queue(self, text: str) -> list[Row]:
        lines = (line.strip().removesuffix("|") for line in text.splitlines())
        rows = (line.split("|", len(FIELDS) - 1) for line in lines)
        return [_row(*map(str.strip, fields)) for fields in rows if len(fields) == len(FIELDS)]

    def cancel_command(self, ids: Sequence[str]) -> list[str]:
        return ["scancel", *self._cluster(), *self.settings.cancel_args, *ids]

    def parse_interruption(self, log: str, is_ending: bool) -> JobState:
        said = re.findall(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+ DUE TO ([A-Z ]*[A-Z])", log)
        if said and said[-1] in INTERRUPTIONS:
            return INTERRUPTIONS[said[-1]]
        return "cancelled" if is_ending else "preempted"  # a warning, while it still runs

    def requeue_command(self, id: str) -> list[str]:
        return ["scontrol", "requeue", id]

    def no_mail_command(self, id: str) -> list[str]:
        return ["scontrol", "update", f"JobId={id}", "MailType=NONE"]

    def survey(self, ask: Ask) -> Site:
        site = Site()
        listing = ask(["sinfo", "--noheader", "--exact", "--format=%P|%a|%l|%c|%m|%G"])
        for starred, state, limit, cores, mebibytes, gres in table(listing, 6):
            name = starred.removesuffix("*")
            if name != starred:
                site.default_queue = name
            if not (queue := site.queue(name)):  # There is a row for each kind of node.
                site.queues.append(queue := Queue(name, state == "up", clock_seconds(limit)))
            queue.cores = max(queue.cores, _number(cores))
            queue.memory = max(queue.memory, _number(mebibytes) * 2**20)
            queue.has_gpus |= "gpu" in gres
        rows = table(
            ask([*_ACCOUNTING, "assoc", f"user={user_name()}", "format=account,maxsubmit"]), 2
        )
        # Sites give their default account a limit of 0, so that users have to name another.
        site.accounts = list(dict.fromkeys(account for account, most in rows if most != "0"))
        site.default_account = ask(
            [*_ACCOUNTING, "user", user_name(), "format=defaultaccount"]
        ).strip()
        site.needs_account = bool(site.accounts) and site.default_account not in site.accounts
        return site

    def time_limits(self, ask: Ask) -> tuple[float, float]:
        settings = self.settings
        site = self.survey(ask)
        queue = site.queue(self._given(r"-p|--partition[= ]", "SBATCH_PARTITION") or settings.queue)
        if not queue or self._given(r"-M|--clusters?[= ]|--reservation[= ]", "SBATCH_CLUSTERS"):
            return 0, math.inf
        account = self._given(r"-A|--account[= ]", "SBATCH_ACCOUNT") or settings.account
        qos = self._given(r"-q|--qos[= ]", "SBATCH_QOS") or settings.qos
        walls = _walls(ask, queue.name, account or site.default_account, qos)
        own = queue.seconds or math.inf
        # A QOS may lift its queue's limit.
        return min([own, *filter(None, map(clock_seconds, walls))]), math.inf if qos else own

    def _cluster(self) -> list[str]:
        """Follow the jobs to another cluster, if they were sent to one."""
        name = self._given(r"-M|--clusters?[= ]", "SBATCH_CLUSTERS")
        return [f"--clusters={name}"] if name else []


def _walls(ask: Ask, queue: str, account: str, qos: str | None) -> Iterator[str]:
    """Yield the `MaxWall` of each association and QOS that may apply."""
    names = {qos, *re.findall(r"\bQoS=(\S+)", ask(["scontrol", "show", "partition", queue]))}
    fields = "format=account,maxwall,defaultqos,qos"
    for row in table(ask([*_ACCOUNTING, "assoc", f"user={user_name()}", fields]), 4):
        if row[0] == account:
            yield row[1]
            names.update([] if qos else (row[2] or row[3]).split(","))
    limits = table(ask([*_ACCOUNTING, "qos", "format=name,maxwall"]), 2)
    yield from (wall for name, wall in limits if name in names)


def _number(text: str) -> int:
    """Read `64` or `64+`."""
    found = re.match(r"\d+", text)
    return int(found[0]) if found else 0


def output(job: JobRequest, suffix: str) -> str:
    """Name the file for Slurm's own messages. It reads patterns in the folder's name, too."""
    return "/dev/null" if {"%", "\\"} & set(job.folder) else job.stem("%a") + suffix


def _word(text: str) -> str:
    return text if is_plain(text) else '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'


def _row(
    id: str, name: str, word: str, code: str, times: str, node: str, queues: str, reason: str
) -> Row:
    state = STATES.get(word, "running")
    reason = "" if reason == "None" else reason
    if state == "pending" and HELD.search(reason):
        state = "held"
    elif state == "pending" and reason and "," in queues:
        reason += f" in one of {queues}"  # Another may take it, so this is not final.
    left, _, preemption = times.partition("@")
    grace = _grace_left(preemption) if word == "RUNNING" else None
    if grace is not None:
        reason = PREEMPTED
    elif word in ("COMPLETING", "STAGE_OUT"):
        reason = ENDING
    elif word in ("SUSPENDED", "STOPPED"):
        reason = "suspended"
    seconds_left = clock_seconds(left) if word == "RUNNING" else None
    return {
        "id": id,
        "name": name,
        "state": state,
        "reason": reason,
        "node": node,
        "exit_code": _exit_code(code) if state in ("completed", "failed") else None,
        "seconds_left": seconds_left if grace is None else grace,
    }


def _grace_left(times: str) -> float | None:
    """With `GraceTime`, Slurm moves a job's end, but not its `TimeLeft`, and signals only steps."""
    with suppress(ValueError, OverflowError):
        _preempted, end = map(datetime.fromisoformat, times.split("@"))
        return max(0.0, end.timestamp() - time.time())
    return None


def _exit_code(text: str) -> int | None:
    """Read a wait status, or `code:signal`. A signal counts as in the shell."""
    match = re.fullmatch(r"(\d+)(?::(\d+))?", text)
    if not match:
        return None
    code, signal = map(int, match.groups()) if match[2] else divmod(int(match[1]), 256)
    return 128 + signal % 128 if signal else code
