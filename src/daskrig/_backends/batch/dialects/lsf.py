"""IBM Spectrum LSF, from 10.1 fix pack 9."""

import json
import math
import re
from collections.abc import Mapping, Sequence

from daskrig._backends.batch.dialect import (
    Dialect,
    JobRequest,
    Row,
    clock_seconds,
    is_plain,
    name_pattern,
)
from daskrig._backends.batch.site import Ask, Queue, Site

FIELDS = (
    "jobid jobindex job_name stat exit_code exit_reason pend_reason first_host run_time "
    "runtimelimit"
)
STATES = {
    "PEND": "pending",
    "WAIT": "pending",
    "PROV": "pending",
    "PSUSP": "held",
    "DONE": "completed",
    "EXIT": "failed",
    "ZOMBI": "node_failed",
}
# Some releases print only the sentence, without its TERM_ keyword.
ENDINGS = {
    r"TERM_RUNLIMIT|run time limit": "expired",
    r"TERM_MEMLIMIT|memory usage limit": "out_of_memory",
    r"TERM_PREEMPT|preemption": "preempted",
    r"TERM_(FORCE_)?(OWNER|ADMIN)|killed by (owner|root)": "cancelled",
    r"TERM_ZOMBIE|TERM_REMOVE_HUNG_JOB|TERM_RC_RECLAIM": "node_failed",
}
SET_FOR_A_JOB = re.compile(
    r"LSB_(JOB(ID|INDEX|NAME|FILENAME|_)|BATCH_JID|DJOB_|HOSTS|MCPU_HOSTS|QUEUE|AFFINITY_|SUB_)"
    r"|TMPDIR$|CUDA_VISIBLE_DEVICES"
)


class Lsf(Dialect):
    label = "LSF"
    prefix = "#BSUB"
    refusal_advice = "`bqueues` lists the queues."
    sizing_options = r"""-gpu ("[^"]*"|'[^']*'|\S+)|-[nWM] \S+|-x"""
    mail_directives = ("-u {}", "-N")
    refuses_long_jobs = True
    identity = (("lsid",), r"^My cluster name is (.*)")
    array_index = "LSB_JOBINDEX"
    limit_words = r"pending job (slot )?threshold"
    outage_words = r"LSF is down|not responding|cannot connect|timed? ?out|daemon.*(down|internal)"

    def environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        in_a_job = "LSB_JOBID" in variables
        kept = {n: v for n, v in variables.items() if not (in_a_job and SET_FOR_A_JOB.match(n))}
        return {**kept, "LSB_NTRIES": "1"}  # or else its commands try for ever

    def directives(self, job: JobRequest) -> list[str]:
        lines = [f"{option} {value}" for option, value in self._named() if is_plain(value)]
        hours, minutes = divmod(math.ceil(job.seconds / 60), 60)
        lines += [f"-W {hours:02}:{minutes:02}", f"-n {job.cores}"]
        # LSF refuses a second span or gpu section.
        if not self.user_gave(r"span\["):
            lines.append('-R "span[hosts=1]"')
        # A bare number is in whatever unit the site chose, and per task or per host as it chose.
        request = self.settings.memory_request
        if request != "none" and not self.user_gave(r"rusage\[[^]]*\bmem="):
            share = {"job": f"{job.mebibytes}MB/host", "cpu": f"{job.mebibytes_per_core}MB/task"}
            lines.append(f'-R "rusage[mem={share[request]}]"')
        if request != "none" and not self.user_gave(r"-M\b"):
            lines.append(f"-M {job.mebibytes if request == 'job' else job.mebibytes_per_core}MB")
        if job.gpus and not self.user_gave(r"-gpu\b"):
            lines.append(f'-gpu "num={job.gpus}/host"')
        rerun = "-r" if job.is_driver else "-rn"
        return [*lines, f'-J "{_name(job)}"', f"-o {job.stem('%I')}.out", rerun]

    def _named(self) -> list[tuple[str, str]]:
        named = {"-q": self.settings.queue, "-P": self.settings.account, "-sla": self.settings.qos}
        return [(option, value) for option, value in named.items() if value]

    def submit_command(self, job: JobRequest) -> list[str]:
        # How directives are unquoted is not documented, but an argument is always text.
        odd = [word for pair in self._named() if not is_plain(pair[1]) for word in pair]
        return ["bsub", *odd, *self.settings.submit_args, "-J", _name(job)]

    def submit_input(self, job: JobRequest, script: str) -> str:
        return script  # Directives count only on standard input.

    def parse_submitted(self, job: JobRequest, text: str) -> list[str]:
        return job.ids(re.findall(r"Job <(\d+)> is submitted", text), "{}[{}]")

    def queue_command(self, names: Sequence[str], ids: Sequence[str]) -> list[str]:
        return ["bjobs", "-a", "-J", name_pattern(names), "-o", FIELDS, "-json", "-hms"]

    def answered(self, exit_code: int, errors: str) -> bool:
        return exit_code == 0 or bool(re.search(r"is not found|No .*job found", errors))

    def parse_queue(self, text: str) -> list[Row]:
        if "{" not in text:
            return []
        # Sites print their own text before and after it.
        start = re.search(r'\{\s*"', text)
        answer, _ = json.JSONDecoder(strict=False).raw_decode(text, start.start() if start else 0)
        records = answer.get("RECORDS", [])
        return [_row(record) for record in records if "STAT" in record]

    def cancel_command(self, ids: Sequence[str]) -> list[str]:
        return ["bkill", *self.settings.cancel_args, *ids]

    def survey(self, ask: Ask) -> Site:
        default = re.search(r"Default Queues?: +(\S+)", ask(["bparams"]))
        site = Site(default_queue=default[1] if default else "")
        for block in re.split(r"^QUEUE: *", ask(["bqueues", "-l"]), flags=re.MULTILINE)[1:]:
            # The default limits come before the highest.
            minutes = re.findall(
                r"RUNLIMIT\s+(\d+)[\d.]* min", block.partition("MAXIMUM LIMITS")[2]
            )
            minutes = minutes or re.findall(r"RUNLIMIT\s+(\d+)[\d.]* min", block)
            limit = 60 * int(minutes[0]) if minutes else None
            site.queues.append(
                Queue(block.partition("\n")[0].strip(), "Open:Active" in block, limit)
            )
        return site


def _name(job: JobRequest) -> str:
    return f"{job.name}[1-{job.count}]" if job.count > 1 else job.name


def _row(record: Mapping[str, str]) -> Row:
    index = record.get("JOBINDEX") or "0"
    word = record["STAT"]
    state = STATES.get(word, "running")
    reason = {"USUSP": "suspended", "SSUSP": "suspended", "UNKWN": "its node is silent"}.get(word)
    if state in ("pending", "held"):
        reason = record.get("PEND_REASON", "").strip(" ;\n")
    elif state == "failed":
        reason = record.get("EXIT_REASON", "")
        state = next((end for words, end in ENDINGS.items() if re.search(words, reason)), state)
    limit = clock_seconds(record.get("RUNTIMELIMIT", ""))
    used = clock_seconds(record.get("RUN_TIME", ""))
    code = record.get("EXIT_CODE", "")
    return {
        "id": record["JOBID"] + ("" if index == "0" else f"[{index}]"),
        "name": record["JOB_NAME"].partition("[")[0],
        "state": state,
        "reason": reason or "",
        "node": record.get("FIRST_HOST", ""),
        "exit_code": int(code) if code.isdigit() else 0 if state == "completed" else None,
        "seconds_left": limit - used if word == "RUN" and limit and used is not None else None,
    }
