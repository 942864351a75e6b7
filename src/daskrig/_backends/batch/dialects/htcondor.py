"""HTCondor. It has no directives, so the submit description is made from the script's header."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from daskrig._backends.batch.dialect import Dialect, JobRequest, Row, is_plain
from daskrig._backends.supervisor.provider import ENDING

ATTRIBUTES = (
    "ClusterId,ProcId,DaskrigName,JobStatus,ExitCode,ExitSignal,HoldReason,"
    "HoldReasonCode,LastHoldReasonCode,RemoveReason,RemoteHost,LastRemoteHost,"
    "RemoteWallClockTime,MaxRuntime"
)
ENDED_BY_HOLD = {34: "out_of_memory", 46: "expired", 47: "expired"}


class HTCondor(Dialect):
    label = "HTCondor"
    prefix = "#CONDOR"
    array_index = "1"  # the script's argument
    passes_environment = False
    refuses_long_jobs = True
    sizing_options = r"(?i:request_?(gpus|cpus|memory)) *=.*"
    mail_directives = ("notify_user = {}", "notification = Complete")
    limit_words = r"MAX_JOBS_(PER_OWNER|SUBMITTED)"
    outage_words = r"failed to connect|can't find address|timed? ?out|failed to fetch ads"

    def directives(self, job: JobRequest) -> list[str]:
        lines = [f"request_cpus = {job.cores}"]
        if self.settings.memory_request != "none":
            lines.append(f"request_memory = {job.mebibytes}M")
        if job.gpus:
            lines.append(f"request_gpus = {job.gpus}")
        if account := self.settings.account:
            lines.append(f"accounting_group = {account if is_plain(account) else _text(account)}")
        # Left alone, it would start an evicted job again, and keep one that passed a limit.
        removal = (
            "(JobStatus == 2 && time() - EnteredCurrentStatus > MaxRuntime)",
            *([] if job.is_driver else ["(JobStatus == 1 && NumJobStarts > 0)"]),
            f"(JobStatus == 5 && member(HoldReasonCode, {set(ENDED_BY_HOLD)}))",
        )
        return [
            *lines,
            f"MY.MaxRuntime = {job.seconds}",
            f"periodic_remove = {' || '.join(removal)}",
            "daskrig_index = $(Process) + 1",
            f"output = {job.stem('$INT(daskrig_index)')}.out",
            "error = $(output)",
        ]

    def submit_command(self, job: JobRequest) -> list[str]:
        return ["condor_submit", *self.settings.submit_args, "-terse", "-"]

    def submit_input(self, job: JobRequest, script: str) -> str:
        header = takewhile(lambda line: line.startswith("#"), script.split("\n"))
        start = f"{self.prefix} "
        lines = [
            f"batch_name = {job.name}",
            *(line.removeprefix(start) for line in header if line.startswith(start)),
            f"executable = {job.script}",
            "arguments = $INT(daskrig_index)",
            f'MY.DaskrigName = "{job.name}"',
            f"queue {job.count}",
        ]
        return "\n".join(lines) + "\n"

    def parse_submitted(self, job: JobRequest, text: str) -> list[str]:
        found = re.findall(r"^(\d+)\.0 - ", text, re.MULTILINE)
        return [f"{cluster}.{process}" for cluster in found[-1:] for process in range(job.count)]

    def queue_command(self, names: Sequence[str], ids: Sequence[str]) -> list[str]:
        wanted = f'stringListMember(DaskrigName, "{",".join(names)}")'
        query = ["-constraint", wanted, "-json", "-attributes", ATTRIBUTES]
        return ["condor_q", *self._schedd(), *query]

    def parse_queue(self, text: str) -> list[Row]:
        ads = json.loads(text[text.index("[") :]) if text.strip() else []
        # A job that is still in the queue may still be running, whatever it is marked as.
        ending = {"state": "running", "reason": ENDING, "exit_code": None}
        return [{**_row(ad), **(ending if ad["JobStatus"] == 3 else {})} for ad in ads]

    def history_command(self, names: Sequence[str], ids: Sequence[str]) -> list[str]:
        # With a limit it stops reading at the last of them.
        query = [*ids, "-limit", str(len(ids)), "-json", "-attributes", ATTRIBUTES]
        return ["condor_history", *self._schedd(), *query]

    def parse_history(self, text: str) -> list[Row]:
        return [_row(ad) for ad in json.loads(text[text.index("[") :])]

    def reason_command(self, id: str) -> list[str]:
        return ["condor_q", *self._schedd(), "-better-analyze", id]

    def parse_reason(self, text: str) -> str:
        if unmet := re.search(r"^\[\d+\]\s+0\s+(.+)", text, re.MULTILINE):
            return f"no machine has {unmet[1].replace('TARGET.', '')}"
        if re.search(r"\b0 are able to run your job", text):
            return "no machine is free for it"
        return ""

    def cancel_command(self, ids: Sequence[str]) -> list[str]:
        return ["condor_rm", *self._schedd(), *self.settings.cancel_args, *ids]

    def _schedd(self) -> list[str]:
        """Follow the jobs to another queue, if they were sent to one."""
        words = " ".join(self.settings.submit_args)
        found = re.findall(r"(?<!\S)-(name|remote|pool) (\S+)", words)
        return [w for flag, to in found for w in ("-pool" if flag == "pool" else "-name", to)]


def _text(value: str) -> str:
    """Keep macros from expanding, and a backslash from joining the next line to this one."""
    return value.replace("$", "$(DOLLAR)") + "$(daskrig_nothing)"


def _row(ad: Mapping[str, Any]) -> Row:
    status = ad["JobStatus"]
    reason = ""
    code = None
    state = {1: "pending", 5: "held"}.get(status, "running")
    hold = ad.get("HoldReasonCode", ad.get("LastHoldReasonCode", 0))  # Removal may rename it.
    if status in (3, 5) and hold in ENDED_BY_HOLD:
        state = ENDED_BY_HOLD[hold]
        reason = ad.get("HoldReason", "")
    elif status == 5:
        reason = ad.get("HoldReason", "")
    elif status == 3 and "PeriodicRemove" in ad.get("RemoveReason", ""):
        ran_out = ad.get("RemoteWallClockTime", 0) >= ad.get("MaxRuntime", 0)
        state = "expired" if ran_out else "preempted"
    elif status == 3:
        state = "cancelled"
        reason = ad.get("RemoveReason", "")
    elif status == 4:
        code = 128 + ad["ExitSignal"] if "ExitSignal" in ad else ad.get("ExitCode")
        state = "failed" if code else "completed"
    elif status == 7:
        reason = "suspended"
    return {
        "id": f"{ad['ClusterId']}.{ad['ProcId']}",
        "name": ad.get("DaskrigName", ""),
        "state": state,
        "reason": reason,
        "exit_code": code,
        "node": ad.get("RemoteHost", ad.get("LastRemoteHost", "")).rpartition("@")[2],
    }
