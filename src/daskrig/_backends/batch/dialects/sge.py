"""Grid Engine and its descendants."""

import math
import re
from collections.abc import Sequence
from xml.etree import ElementTree

from daskrig._backends.batch.dialect import (
    Dialect,
    JobRequest,
    Row,
    clock_seconds,
    clock_text,
    is_plain,
    name_pattern,
)
from daskrig._backends.batch.site import Ask, Queue, Site, user_name, value_of
from daskrig._backends.supervisor.provider import ENDING

_MOST_QUEUES = 40  # each takes a command


class GridEngine(Dialect):
    label = "Grid Engine"
    prefix = "#$"
    refusal_advice = "`qconf -sql` lists the queues."
    array_index = "SGE_TASK_ID"
    passes_environment = False
    sizing_options = r"-pe \S+ \S+|-l (\w*gpu\w*|h_rt)=[^\s,]+"
    mail_directives = ("-M {}", "-m ea")
    limit_words = r"jobs are allowed per|jobs are allowed .*cluster"
    outage_words = r"unable to (contact|send message)|commlib error|failed receiving gdi|timeout"
    version_command = ("qconf", "-sc")  # the site's resources
    identity = (("qconf", "-sss"), r"^(\S+)$")
    _gpus_count_per_slot = False

    def for_version(self, text: str) -> Dialect:
        # The sixth column says how a resource is consumed: YES for each slot, or JOB or HOST.
        self._gpus_count_per_slot = bool(re.search(r"^gpu +(\S+ +){4}YES\b", text, re.MULTILINE))
        return self

    def directives(self, job: JobRequest) -> list[str]:
        lines = [f"{option} {value}" for option, value in self._named() if is_plain(value)]
        lines.append(f"-l h_rt={clock_text(job.seconds)}")
        if job.cores > 1 and not self.user_gave(r"-pe\b"):
            lines.append(f"-pe smp {job.cores}")
        # Requests are per slot. h_vmem would cap address space, which threads and maps eat up.
        if self.settings.memory_request != "none":
            lines.append(f"-l mem_free={job.mebibytes_per_core}M")
        if job.gpus and not self.user_gave(r"\w*gpu\w*="):
            slots = job.cores if self._gpus_count_per_slot else 1
            lines.append(f"-l gpu={math.ceil(job.gpus / slots)}")
        if job.count > 1:
            lines.append(f"-t 1-{job.count}")
        # It would read a variable into the folder's name.
        output = (
            ["-o /dev/null"] if "$" in job.folder else ["-cwd", f"-o {job.stem('$TASK_ID')}.log"]
        )
        return [*lines, "-S /bin/bash", *output, "-j y", "-r y" if job.is_driver else "-r n"]

    def check_command(self, job: JobRequest) -> list[str]:
        # A job that no queue can run waits for ever. The check knows nothing of measured values,
        # and would refuse any job that asks for one: mem_free, or perhaps the user's.
        if self.user_gave(r"-(l|pe|q|P|ar|@)\s"):
            return []
        named = [word for pair in self._named() for word in pair]
        slots = ["-pe", "smp", str(job.cores)] if job.cores > 1 else []
        time = ["-l", f"h_rt={clock_text(job.seconds)}"]
        return ["qsub", "-w", "v", *named, *slots, *time, "-b", "y", "true"]

    def parse_check(self, text: str) -> str:
        lines = [line for line in text.splitlines() if "hard queue list" not in line]
        return "\n".join(lines) if "no suitable queues" in text else ""

    def _named(self) -> list[tuple[str, str]]:
        named = {"-q": self.settings.queue, "-P": self.settings.account}
        return [(option, value) for option, value in named.items() if value]

    def submit_command(self, job: JobRequest) -> list[str]:
        # Directives have no way to quote every character, but an argument is always text.
        odd = [word for pair in self._named() if not is_plain(pair[1]) for word in pair]
        return ["qsub", *odd, *self.settings.submit_args, "-terse", "-N", job.name, job.script]

    def parse_submitted(self, job: JobRequest, text: str) -> list[str]:
        found = re.findall(r"^(\d+)(?:\.\d+-\d+:\d+)?\s*$", text, re.MULTILINE)
        return job.ids(found, "{}.{}")

    def queue_command(self, names: Sequence[str], ids: Sequence[str]) -> list[str]:
        # A site's defaults may list everybody's jobs, or only the running ones.
        return ["qstat", "-xml", "-g", "d", "-s", "prs", "-u", user_name()]

    def parse_queue(self, text: str) -> list[Row]:
        jobs = ElementTree.fromstring(text[text.index("<") :]).iter("job_list")
        return [_row({child.tag: child.text or "" for child in job}) for job in jobs]

    def history_command(self, names: Sequence[str], ids: Sequence[str]) -> list[str]:
        return ["qacct", "-j", names[0] if len(names) == 1 else name_pattern(names)]

    def parse_history(self, text: str) -> list[Row]:
        blocks = re.split(r"^=+$", text, flags=re.MULTILINE)[1:]
        return [_ended(dict(re.findall(r"^(\w+) +(.*?) *$", b, re.MULTILINE))) for b in blocks]

    def reason_command(self, id: str) -> list[str]:
        return ["qstat", "-j", id.partition(".")[0]]

    def parse_reason(self, text: str) -> str:
        if error := re.search(r"^error reason[\s\d]*:\s*(?:.*?\]: )?(.*)", text, re.MULTILINE):
            return error[1]
        lines = [line.strip() for line in text.partition("scheduling info:")[2].splitlines()]
        # It also says why the job can't use queues that it didn't ask for.
        others = re.findall(r'queue "([^"]+)" because it is not contained in its hard queue', text)
        useful = [
            line
            for line in lines
            if line and "turned off" not in line and not any(f'"{q}' in line for q in others)
        ]
        return useful[-1] if useful else ""

    def cancel_command(self, ids: Sequence[str]) -> list[str]:
        return ["qdel", *self.settings.cancel_args, *ids]

    def survey(self, ask: Ask) -> Site:
        site = Site(accounts=re.findall(r"^\S+$", ask(["qconf", "-sprjl"]), re.MULTILINE))
        # The last three columns count a queue's slots: all, overloaded, and disabled or broken.
        rows = re.findall(
            r"^(\S+) .* (\d+) +\d+ +(\d+) *$", ask(["qstat", "-g", "c"]), re.MULTILINE
        )
        for name, slots, unusable in rows[:_MOST_QUEUES]:
            limit = value_of(ask(["qconf", "-sq", name]), "h_rt")
            site.queues.append(Queue(name, slots != unusable, clock_seconds(limit)))
        is_enforced = value_of(ask(["qconf", "-sconf"]), "enforce_project") == "true"
        default = value_of(ask(["qconf", "-suser", user_name()]), "default_project")
        site.needs_account = is_enforced and default in ("", "NONE")
        return site

    def time_limits(self, ask: Ask) -> tuple[float, float]:
        queues = [q for q in self.survey(ask).queues if self.settings.queue in (None, q.name)]
        usable = [queue for queue in queues if queue.is_open] or queues
        return max((queue.seconds or math.inf for queue in usable), default=0), math.inf


def _id(number: str, task: str) -> str:
    return f"{number}.{task}" if task.isdigit() else number


def _row(fields: dict[str, str]) -> Row:
    letters = set(fields["state"])
    state = "running"
    reason = ""
    if "d" in letters:
        reason = ENDING
    elif "E" in letters or {"h", "q"} <= letters:
        state = "held"
    elif "q" in letters:
        state = "pending"
    elif letters & set("sST"):
        reason = "suspended"
    return {
        "id": _id(fields["JB_job_number"], fields.get("tasks", "")),
        "name": fields["JB_name"],
        "state": state,
        "reason": reason,
        "node": fields.get("queue_name", "").partition("@")[2],
    }


def _ended(fields: dict[str, str]) -> Row:
    failed, _, reason = (part.strip() for part in fields["failed"].partition(":"))
    code = int(fields["exit_status"].split()[0])
    state = "failed" if code or failed != "0" else "completed"
    limit = re.search(r"h_rt=(\d+)", fields.get("category", ""))
    used = re.match(r"\d+", fields.get("ru_wallclock", ""))
    if failed in ("37", "44") or (code == 137 and limit and used and int(used[0]) >= int(limit[1])):
        # 37 stands for every limit that it enforces.
        early = limit and used and int(used[0]) < int(limit[1]) - 1
        state = "out_of_memory" if early else "expired"
    elif failed == "46":
        state = "out_of_memory"
    elif failed == "100" and code == 137:
        state = "cancelled"
    return {
        "id": _id(fields["jobnumber"], fields["taskid"]),
        "name": fields["jobname"],
        "state": state,
        "reason": reason if state == "failed" else "",
        "exit_code": code if code or state == "completed" else None,
        "node": fields["hostname"],
    }
