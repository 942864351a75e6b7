"""Turn dask-jobqueue's description of a job into settings, which describe a worker."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

from daskrig._errors import ConfigError
from daskrig._spec import dask_config
from daskrig._spec import quantities as q
from daskrig._spec import values as v
from daskrig._spec.messages import KEYWORD, did_you_mean, prefix, printable, quoted, refuse
from daskrig._spec.settings import SETTINGS, Given, Layer
from daskrig._spec.validation import canonical, check

_SCHEDULER_IN_NAME = {"condor": "htcondor", "torque": "pbs"} | {name: name for name in v.BATCH}
_DEFAULT_WALLTIME = timedelta(minutes=30)
_BARE_MEMORY_UNIT = {"slurm": "M", "lsf": "M", "htcondor": "M"}
# Values that ask for nothing which daskrig doesn't do anyway.
_HARMLESS = {
    "name": "dask-worker",
    "job_name": "dask-worker",
    "batch_name": "dask-worker",
    "shebang": r"#! ?\S*(/env |/)(bash|sh|condor_submit)",
    "worker_command": r"distributed\.cli\.dask_worker",
    "use_stdin": ".*",
    "nanny": "(?i)true",
}
_HARMLESS_FLAGS = (
    "--nanny",
    "--nanny-port",
    "--no-dashboard",
    "--lifetime-stagger",
    "--lifetime-restart",
)
_WORKER_FLAGS = {
    "--worker-port": "ports",
    "--lifetime": "lifetime",
    "--resources": "resources",
    "--interface": "worker_interface",
    "--local-directory": "scratch",
    "--nthreads": "threads",
}


def translate(backend: str, mapping: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Give keywords for `Spec.load` that ask for what dask-jobqueue's would, and the keys left."""
    job = _Translation(
        backend.lower(), {canonical(k): Given(x, KEYWORD) for k, x in mapping.items()}
    )
    refuse([message for _, message in job.mistakes])
    return {name: given.value for name, given in job.settings.items()}, job.unhonoured


def import_section(
    given: Layer, backend: str | None, mistakes: list[str], notices: list[str]
) -> Layer:
    """Give the settings of the section that `given` names, which lie beneath all others."""
    name, origin = given["jobqueue"]
    key = canonical(name).removeprefix("jobqueue.")
    try:
        sections = dask_config.read_sections()
    except ConfigError as error:
        mistakes.append(str(error))
        return {}
    if key not in sections:
        missing = (
            f"{prefix('jobqueue', origin)}Dask's configuration has no section "
            f"{quoted('jobqueue.' + key)}.{did_you_mean(key, sections)}"
        )
        if backend:
            looked = printable(", ".join(dask_config.search_paths()))
            mistakes.append(f"{missing} Put its file in one of: {looked}")
        else:
            notices.append(f"{missing} No back end is chosen either, so this runs locally.")
        return {}
    backend = backend or next((b for word, b in _SCHEDULER_IN_NAME.items() if word in key), None)
    if backend is None:
        mistakes.append(
            f"{prefix('jobqueue', origin)}the name {quoted(name)} doesn't tell which scheduler it "
            f"is for. Set backend to one of {', '.join(v.BATCH)}."
        )
        return {}

    section = sections[key]
    if key in v.BATCH and key != "htcondor":
        section.setdefault("walltime", Given(_DEFAULT_WALLTIME, "dask-jobqueue's default"))
    if backend == "htcondor" and "walltime" not in section and "walltime" not in given:
        notices.append(
            "dask-jobqueue gives HTCondor's jobs no time limit, but daskrig replaces them after "
            "`walltime`. Set that if an item may take an hour or more."
        )
    job = _Translation(backend, section)
    walltime, source = section.get("walltime", Given(None, ""))
    is_long_number = isinstance(walltime, int) and walltime >= 3600
    if is_long_number and source == dask_config.IN_MEMORY and backend in ("slurm", "lsf"):
        message = (
            f"{source}: walltime: {quoted(walltime)} is either minutes, or what YAML makes of an "
            "unquoted time such as 12:00:00. Set it as text, in quotes."
        )
        job.mistakes.append(("walltime", message))
    mistakes += [message for setting, message in job.mistakes if setting not in given]
    if job.unhonoured:
        keys = printable(", ".join(job.unhonoured))
        notices.append(f"These parts of jobqueue.{printable(key)} have no effect: {keys}.")
    settings = {name: found for name, found in job.settings.items() if name not in given}
    return {"backend": Given(backend, "follows from jobqueue"), **check(settings, mistakes)}


class _Translation:
    """One translation. Each step takes the keys that it knows; what is left is unhonoured."""

    def __init__(self, backend: str, section: Layer) -> None:
        self.settings: Layer = {}
        self.unhonoured: list[str] = []
        # Each comes with a setting. If the user gives that one, the mistake doesn't matter.
        self.mistakes: list[tuple[str, str]] = []
        self._backend = backend
        self._left = {key: given for key, given in section.items() if not _is_unset(given.value)}
        # Of the key that was taken last. Whatever is set or refused next is put down to it.
        self._key = ""
        self._origin = ""
        self._directive_lines: list[str] = []

        workers = self._cores()
        self._memory(workers)
        self._plain_keys()
        self._directives()
        self._worker_arguments()
        self._network()
        self.unhonoured += [
            key.replace("_", "-")
            for key, (value, _) in self._left.items()
            if not (key in _HARMLESS and re.fullmatch(_HARMLESS[key], str(value).strip()))
        ]

    def _take(self, setting: str, parse: Callable[[Any], Any], *keys: str) -> Any:
        """Read the first of these keys that is set: the later ones are its older names."""
        found = [(key, self._left.pop(key)) for key in keys if key in self._left]
        if found:
            key, (value, self._origin) = found[0]
            self._key = key.replace("_", "-")
            with self._catching_mistakes(setting):
                return parse(value)
        return None

    @contextlib.contextmanager
    def _catching_mistakes(self, setting: str) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.mistakes.append((setting, f"{prefix(self._key, self._origin)}{error}"))

    def _set(self, setting: str, value: object) -> None:
        if value is not None:
            with self._catching_mistakes(setting):
                SETTINGS[setting].parse(value)
                self.settings[setting] = Given(value, self._origin)

    def _copy(self, setting: str, parse: Callable[[Any], Any], *keys: str) -> None:
        self._set(setting, self._take(setting, parse, *keys))

    def _add_directives(self, *lines: str) -> None:
        if lines:
            self._directive_lines += lines
            self._set("directives", list(self._directive_lines))

    def _cores(self) -> int:
        """Share a job's cores and GPUs among its workers, and return how many those are."""
        processes: int | None = self._take("workers_per_job", q.parse_count, "processes")
        self._set("workers_per_job", processes)
        cores = self._take("cores", q.parse_count, "cores")
        if not processes:
            processes = _default_processes(cores or 1)
            self._set("workers_per_job", cores and processes)
        self._set("threads", cores and max(1, cores // processes))
        cores = self._take("cores", q.parse_count, "job_cpu", "ncpus") or cores
        self._set("cores", cores and max(1, cores // processes))
        if cores and cores % processes:
            booked = max(1, cores // processes) * processes
            self.unhonoured.append(f"cores ({processes} equal workers book {booked}, not {cores})")
        if gpus := self._take("gpus", lambda value: q.parse_count(value, 0), "gpus"):
            if gpus % processes:
                self.unhonoured.append(f"gpus ({gpus} can't be shared by {processes} workers)")
            self._set("gpus", gpus // processes)
        return processes

    def _memory(self, processes: int) -> None:
        """The keys that speak to the scheduler win over `memory`, as in dask-jobqueue."""
        units = self._take("memory", v.one_of("kb", "mb", "gb", "tb"), "lsf_units")
        unit = units[0] if units else _BARE_MEMORY_UNIT.get(self._backend, "B")
        memory = self._take("memory", lambda value: _dask_size(value, unit), "memory")
        self._set("memory", memory and f"{max(1, memory // processes)}B")
        if str(self._left.get("job_mem", Given(None, "")).value) == "0":
            # To Slurm, this is all the memory of the node.
            self._add_directives(self._take("directives", lambda _: "--mem=0", "job_mem"))
            self._set("memory_request", "none")
        memory = self._take("memory", _slurm_size, "job_mem")
        memory = self._take("memory", lambda value: _dask_size(value, unit), "mem") or memory
        self._set("memory", memory and f"{max(1, memory // processes)}B")

    def _plain_keys(self) -> None:
        self._copy("queue", v.parse_text, "queue")
        self._copy("account", v.parse_text, "account", "project")
        self._copy("walltime", lambda value: _walltime(value, self._backend), "walltime")
        self._copy("scratch", v.parse_text, "local_directory")
        self._copy("python", _python, "python")
        self._copy("prologue", v.parse_shell, "job_script_prologue", "env_extra")
        self._copy("submit_args", _words, "submit_command_extra")
        self._copy("cancel_args", _words, "cancel_command_extra")
        patience = self._take("start_timeout", q.parse_duration, "death_timeout")
        if patience and patience > SETTINGS["start_timeout"].default:
            self._set("start_timeout", patience)

    def _directives(self) -> None:
        if self._backend in ("pbs", "sge"):
            if request := self._take("directives", v.parse_text, "resource_spec"):
                self._add_directives(f"-l {request}")
                if self._backend == "sge" and "mem" in request:
                    self._set("memory_request", "none")
        elif self._backend == "htcondor":
            disk = self._take("directives", lambda value: _dask_size(value, "K"), "disk")
            if disk:
                self._add_directives(f"request_disk = {math.ceil(disk / 1024)}")
        keys = ("job_extra_directives", "job_extra")
        self._add_directives(*self._take("directives", self._lines, *keys) or ())
        keys = ("job_directives_skip", "header_skip")
        for skip in self._take("memory_request", v.parse_lines, *keys) or ():
            if re.match(r"(#\S+ )?((--)?mem\b|-M\b|(?i:request_?memory))", skip):
                self._set("memory_request", "none")
            else:
                self.unhonoured.append(f"{self._key} {quoted(skip)}")

    def _lines(self, value: object) -> list[str]:
        if isinstance(value, Mapping):
            return [self._line(key, setting) for key, setting in value.items()]
        lines: list[str] = []
        for entry in value if isinstance(value, list | tuple) else [value]:
            # YAML reads an unquoted `- --comment: x` as a mapping.
            for line in self._lines(entry) if isinstance(entry, Mapping) else v.parse_lines(entry):
                # `["--qos", "high"]` is one directive.
                if lines and re.fullmatch(r"-[\w-]+", lines[-1]) and not line.startswith("-"):
                    lines[-1] += f" {line}"
                else:
                    lines.append(line)
        return lines

    def _line(self, key: object, value: object) -> str:
        name = v.parse_text(key)
        if value is None:
            return name
        text = v.parse_text(str(value) if isinstance(value, bool | float) else value)
        if self._backend == "htcondor":
            return f"{name} = {text}"
        return f"{name}={text}" if name.startswith("--") else f"{name} {text}"

    def _worker_arguments(self) -> None:
        def split(value: object) -> tuple[str, ...]:
            return v.parse_arguments(" ".join(v.parse_shell(value)))

        flags: list[list[str]] = []
        for word in self._take("", split, "worker_extra_args", "extra") or ():
            if word.startswith("-") or not flags:
                flags.append(word.split("=", 1))
            else:
                flags[-1].append(word)
        for flag, *words in flags:
            if flag in _WORKER_FLAGS and words:
                self._set(_WORKER_FLAGS[flag], " ".join(words))
            elif flag not in _HARMLESS_FLAGS:
                self.unhonoured.append(f"{self._key} {flag}")

    def _network(self) -> None:
        interface = self._take("interface", v.parse_text, "interface")
        self._set("worker_interface", interface)
        self._set("interface", interface)
        options = self._take("interface", v.parse_mapping, "scheduler_options") or {}
        for key, value in options.items():
            if canonical(key) == "interface":
                self._set("interface", value)
            elif canonical(key) == "dashboard_address":
                self._set("dashboard", value and f":{value}" if type(value) is int else value)
            elif not _is_unset(value):
                self.unhonoured.append(f"scheduler-options {key}")


def _is_unset(value: object) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "None")
    return value is None or (isinstance(value, list | tuple | dict) and not value)


def _default_processes(cores: int) -> int:
    """Choose as dask-jobqueue does: near the square root, and dividing the cores."""
    if cores <= 4:
        return cores
    return cores // max(n for n in range(1, math.isqrt(cores) + 1) if cores % n == 0)


def _dask_size(value: object, bare_unit: str) -> int:
    """Read a size as Dask does, to which `40G` is decimal."""
    try:
        number = q.parse_number(value)
    except ConfigError:
        text = v.parse_text(value)
        return q.parse_size(text + "B" if text[-1:].lower() in "kmgtp" else text)
    # No job has 16 million megabytes, so a number this large is in Dask's own unit.
    return q.parse_size(f"{number:f}{'B' if number >= 2**24 else bare_unit}")


def _slurm_size(value: object) -> int:
    text = v.parse_text(value).upper().removesuffix("B").removesuffix("I")
    return q.parse_size(f"{text}M" if text.isdecimal() else text)


def _walltime(value: object, backend: str) -> timedelta:
    """Read `90` or `3:59` as this scheduler would have."""
    if isinstance(value, timedelta):
        return q.parse_walltime(value)
    text = v.parse_text(value)
    if re.fullmatch("[0-9]+", text) and backend in v.BATCH:
        text += "min" if backend in ("slurm", "lsf") else "s"
    elif match := re.fullmatch("([0-9]+):([0-9]+)", text):
        forms = {"lsf": "{}h{}m", "slurm": "{}m{}s", "pbs": "{}m{}s"}
        text = forms.get(backend, "{}:{}").format(*match.groups())
    elif backend == "sge" and re.fullmatch("[0-9]*:[0-9]*:[0-9]*", text):
        text = "{}h{}m{}s".format(*(part or 0 for part in text.split(":")))
    return q.parse_walltime(text)


def _python(value: object) -> tuple[str, ...]:
    """dask-jobqueue hands this to a shell."""
    return v.parse_arguments(os.path.expandvars(v.parse_text(value)))


def _words(value: object) -> list[str]:
    """dask-jobqueue joins these with spaces, so one entry may hold an option and its value."""
    words = []
    for word in v.parse_arguments(value):
        words += word.split(None, 1) if re.match(r"-[\w-]+ ", word) else [word]
    return words
