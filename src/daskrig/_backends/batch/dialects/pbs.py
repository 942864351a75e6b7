"""PBS Professional and OpenPBS, and Torque, which share the names of their commands.

An id is `123.server`, with the server that took the job, which need not be the default one. A site
may then move the job to another. `qstat` and `qdel` ask the first server where it went, and if that
has lost track, its history still says so, and `123.server@other` finds the job.
"""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from daskrig._backends.batch.dialect import (
    Dialect,
    JobRequest,
    Row,
    Settings,
    clock_seconds,
    clock_text,
)
from daskrig._backends.batch.dialects.slurm import Slurm, output
from daskrig._backends.batch.site import Ask, Queue, Site, value_of
from daskrig._backends.supervisor.provider import ENDING
from daskrig._errors import StartupError

STATES = {"Q": "pending", "W": "pending", "T": "pending", "H": "held"}
FINISHED = ("F", "X", "C")
NOT_AN_ERROR = re.compile(r"Unknown Job Id|Job has finished", re.IGNORECASE)


class PbsPro(Dialect):
    label = "PBS"
    prefix = "#PBS"
    refusal_advice = "`qstat -Q` lists the queues."
    array_index = "PBS_ARRAY_INDEX"
    passes_environment = False
    sizing_options = r"-l ?(walltime|v?mem|ngpus)=[^\s,]+"
    mail_directives = ("-M {}", "-m ae")
    limit_words = r"would exceed .*limit(?! on resource)|maximum number of jobs"
    outage_words = r"cannot connect|connection refused|timed out|end of (file|message)|protocol"
    version_command = ("qstat", "--version")
    refuses_long_jobs = True
    identity = (("qstat", "-B", "-f"), r"^Server: (.*)")
    moves_jobs = True
    endings: Mapping[int, str] = {
        -29: "expired",
        -27: "out_of_memory",
        -26: "out_of_memory",
        -20: "node_failed",
        -14: "node_failed",
    }

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._moves: dict[str, list[str]] = {}  # the servers that a job went to, by its number

    def for_version(self, text: str) -> Dialect:
        if re.search(r"\b(SGE|UGE|OGS|AGE|GE|OCS|GCS) \d|SGE_ROOT|qmaster", text):
            raise StartupError(
                "The `qsub` on your PATH belongs to Grid Engine, not to PBS.\n"
                '  Use the "sge" back end, or load the module that has PBS\'s commands.'
            )
        if re.search(r"^\s*version: \d", text, re.IGNORECASE | re.MULTILINE):
            return Torque(self.settings)
        if "Unknown option: version" in text:
            return SlurmAsTorque(self.settings)
        return self

    def environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Make the server in `queue@server` the default, for a search without ids."""
        settings = self.settings
        words = " ".join([f"-q {settings.queue}", *settings.directives, *settings.submit_args])
        queues = re.findall(r"(?<!\S)-q\s*[\"']?([^\s\"']+)", words)
        server = queues[-1].partition("@")[2] if queues else ""
        if not server:
            return dict(variables)
        return {**variables, "PBS_DEFAULT": server, "PBS_SERVER": server}

    def directives(self, job: JobRequest) -> list[str]:
        named = {"-q": self.settings.queue, "-A": self.settings.account}
        lines = [f"{option} {shlex.quote(value)}" for option, value in named.items() if value]
        lines.append(f"-l walltime={clock_text(job.seconds)}")
        if self.settings.qos:  # one of Torque's resources, which some PBS Pro sites define too
            lines.append(f"-l {shlex.quote(f'qos={_value(self.settings.qos)}')}")
        # PBS refuses a job that describes its nodes in two ways.
        if not self.user_gave(r"(-l)?(select|nodes|ncpus)="):
            lines += self._node(job)
        return [*lines, "-j oe", *self._array(job)]

    def _node(self, job: JobRequest) -> list[str]:
        wanted = [f"ncpus={job.cores}"]
        if self.settings.memory_request != "none":
            wanted.append(f"mem={job.mebibytes}mb")
        if job.gpus:
            wanted.append(f"ngpus={job.gpus}")
        # PBS refuses `select` beside a host's resource that is asked for outside it.
        if self.user_gave(r"(-l)?(v?mem|ngpus|host|arch)="):
            return [f"-l {resource}" for resource in wanted]
        return [f"-l select=1:{':'.join(wanted)}"]

    def _array(self, job: JobRequest) -> list[str]:
        output = f"-o {job.stem('^array_index^')}.out"
        # PBS refuses an array that may not be run again.
        return [output, f"-J 1-{job.count}", "-r y"] if job.count > 1 else [output, _rerun(job)]

    def submit_command(self, job: JobRequest) -> list[str]:
        return ["qsub", *self.settings.submit_args, "-N", job.name, job.script]

    def parse_submitted(self, job: JobRequest, text: str) -> list[str]:
        found = re.findall(r"^(\d+)(\[\])?(\.\w[\w.:-]*)?(?:@\S+)?\s*$", text, re.MULTILINE)
        if not found:
            return []
        number, is_array, server = found[-1]
        indices = [f"[{index + 1}]" for index in range(job.count)] if is_array else [""]
        return [f"{number}{index}{server}" for index in indices]

    def short_id(self, id: str) -> str:
        return id.partition(".")[0]  # `qstat` and `qsub` may spell the server differently

    def _addresses(self, ids: Iterable[str]) -> list[str]:
        """Name each job as it was submitted, and on each server that it has gone to."""
        found = []
        for id in dict.fromkeys(ids):
            found += [id, *(f"{id}@{server}" for server in self._moves.get(_number(id), ()))]
        return found

    def queue_command(self, names: Sequence[str], ids: Sequence[str]) -> list[str]:
        return ["qstat", "-f", *(["-t"] if self.array_index else []), *self._addresses(_whole(ids))]

    def answered(self, exit_code: int, errors: str) -> bool:
        unknown_jobs_only = all(map(NOT_AN_ERROR.search, errors.strip().splitlines()))
        return exit_code == 0 or (exit_code in (35, 153) and unknown_jobs_only)

    def parse_queue(self, text: str) -> list[Row]:
        rows: dict[str, Row] = {}  # A job that has moved may be listed twice.
        arrays: dict[str, Row] = {}  # by number; each comes before its jobs
        for block in re.split(r"^Job Id:\s*", text, flags=re.MULTILINE)[1:]:
            id = re.split(r"[@\s]", block, maxsplit=1)[0]
            # A long value goes on after a tab. Slurm's imitation starts every line with one.
            unfolded = re.sub(r"\n\t(?![\w.]+ = )", "", block)
            fields = dict(re.findall(r"^\s+([\w.]+) = (.*)$", unfolded, re.MULTILINE))
            number = _number(id)
            if fields.get("job_state") == "M":  # It says nothing about how the job stands there.
                server = re.fullmatch(r".*@(\w[\w.:-]*)", fields.get("queue", ""))
                if server and server[1] not in self._moves.setdefault(number, []):
                    self._moves[number].append(server[1])
                continue
            row = self._row(id, fields)
            array = arrays.get(number)
            if "[]" in id:
                arrays[number] = row
            elif array and row["state"] == "pending" and array["state"] in ("held", "pending"):
                reason = row["reason"] or array["reason"]
                rows[id] = {**row, "state": array["state"], "reason": reason}
            else:
                rows[id] = row
        return list(rows.values())

    def _row(self, id: str, fields: Mapping[str, str]) -> Row:
        letter = fields.get("job_state", "")
        comment = fields.get("comment", "")
        name = fields.get("Job_Name", "")
        row = {"id": id, "name": name, "node": fields.get("exec_host", "").partition("/")[0]}
        if letter in STATES:
            reason = re.sub(r"^(Not Running: |Job Array Began.*)", "", comment)
            return {**row, "state": STATES[letter], "reason": reason}
        if letter not in FINISHED:
            limit = clock_seconds(fields.get("Resource_List.walltime", ""))
            used = clock_seconds(fields.get("resources_used.walltime", ""))
            left = None if limit is None or used is None else limit - used
            reason = {"E": ENDING, "S": "suspended", "U": "suspended"}.get(letter, "")
            return {**row, "state": "running", "reason": reason, "seconds_left": left}
        status = fields.get("Exit_status") or fields.get("exit_status")
        code = int(status) if status else None
        if code and code in self.endings:
            return {**row, "state": self.endings[code]}
        if "terminated" in comment or code == 271:  # 256 + SIGTERM
            return {**row, "state": "cancelled"}
        state = "gone" if code is None else "failed" if code else "completed"
        return {**row, "state": state, "exit_code": code}

    def history_command(self, names: Sequence[str], ids: Sequence[str]) -> list[str]:
        return ["qstat", "-x", "-f", "-t", *self._addresses(_whole(ids))]

    def cancel_command(self, ids: Sequence[str]) -> list[str]:
        return ["qdel", *self.settings.cancel_args, *self._addresses(ids)]

    def survey(self, ask: Ask) -> Site:
        site = Site(default_queue=value_of(ask(["qstat", "-B", "-f"]), "default_queue"))
        for block in re.split(r"^Queue: *", ask(["qstat", "-Q", "-f"]), flags=re.MULTILINE)[1:]:
            is_open = value_of(block, "enabled") == value_of(block, "started") == "True"
            limit = clock_seconds(value_of(block, r"resources_max\.walltime"))
            site.queues.append(Queue(block.partition("\n")[0].strip(), is_open, limit))
        return site


def _number(id: str) -> str:
    return re.split(r"[\[.]", id, maxsplit=1)[0]


def _whole(ids: Iterable[str]) -> Iterable[str]:
    """Ask for whole arrays, since a hold or a move shows only on the array itself."""
    return (re.sub(r"\[\d+\]", "[]", id) for id in ids)


def _rerun(job: JobRequest) -> str:
    return "-r y" if job.is_driver else "-r n"


def _value(text: str) -> str:
    """Keep a comma from starting another resource."""
    quote = "'" if '"' in text else '"'
    return f"{quote}{text}{quote}" if re.search(r"[,\s\"']", text) else text


class Torque(PbsPro):
    label = "Torque"
    array_index = "PBS_ARRAYID"
    moves_jobs = False  # It does, but has no history to say where.
    endings: Mapping[int, str] = {-11: "expired", -10: "out_of_memory"}

    def _node(self, job: JobRequest) -> list[str]:
        memory = {
            "job": [f"-l mem={job.mebibytes}mb"],
            "cpu": [f"-l pmem={job.mebibytes_per_core}mb"],
        }
        gpus = f":gpus={job.gpus}" if job.gpus else ""
        return [f"-l nodes=1:ppn={job.cores}{gpus}", *memory.get(self.settings.memory_request, [])]

    def _array(self, job: JobRequest) -> list[str]:
        if job.count > 1:  # Torque adds "-INDEX" to the file's name, and to the job's.
            return [f"-o {job.submission}.out", f"-t 1-{job.count}", "-r n"]
        return [f"-o {job.stem('')}.out", _rerun(job)]

    def _row(self, id: str, fields: Mapping[str, str]) -> Row:
        row = super()._row(id, fields)
        return {**row, "name": row["name"].rpartition("-")[0]} if "[" in id else row

    def history_command(self, names: Sequence[str], ids: Sequence[str]) -> list[str]:
        return []  # Here -x means XML.


class SlurmAsTorque(Torque):
    """Slurm's own `qsub`, `qstat` and `qdel`, which can't list the jobs of an array."""

    array_index = ""
    limit_words = Slurm.limit_words
    outage_words = Slurm.outage_words

    def environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        return Slurm(self.settings).environment(variables)

    def submit_command(self, job: JobRequest) -> list[str]:
        # It ignores the script's -o.
        *start, script = super().submit_command(job)
        return [*start, "-j", "oe", "-o", output(job, ".out"), script]
