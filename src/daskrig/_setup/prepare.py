"""Turn the user's steps into actions for workers: read the variables and files, pickle the code."""

import fnmatch
import io
import os
import re
import uuid
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
from distributed import NannyPlugin, SchedulerPlugin, WorkerPlugin

from daskrig._checkpoint.fingerprint.content import hash_of
from daskrig._checkpoint.fingerprint.function import step_facts
from daskrig._checkpoint.fingerprint.identity import hashed
from daskrig._errors import ConfigError, SetupError
from daskrig._setup import actions, archives
from daskrig._setup.aws import AwsVariables, SetAwsVariables
from daskrig._setup.install import PipInstall
from daskrig._snapshot.context import CallContext, StepFacts
from daskrig._snapshot.snapshot import Snapshot, Unsendable
from daskrig._steps import Aws, Env, Install, Preload, Secret, Upload
from daskrig._steps.steps import Step, name_of
from daskrig._system import secrets
from daskrig._units import size_text
from daskrig._worker.exceptions import summary
from daskrig._worker.protocol import own_import_path

MOST_SECRET_BYTES = 2**20
_ZIPS = (".zip", ".whl", ".egg")
_DISTRIBUTIONS = (".zip", ".whl", ".tar.gz", ".tgz")


def new_key() -> str:
    return uuid.uuid4().hex[:16]


@dataclass
class PreparedStep:
    """All that must reach the workers for one step. It is made before any job is submitted."""

    label: str
    action: actions.Action | None = None
    scheduler_plugin: bytes = field(default=b"", repr=False)  # in place of an action
    files: dict[str, bytes] = field(default_factory=dict, repr=False)  # by key
    renew: Callable[[], actions.Action] | None = None
    preload: Preload | None = None  # for the driver to build its own
    is_secret: bool = False
    notice: str = ""
    facts: StepFacts | None = None
    pool: str | None = None  # as in `PlanStep`
    key: str = field(default_factory=new_key)


def prepare(step: Any, context: CallContext, in_process: bool) -> PreparedStep:
    """Also tell `context` of it. `in_process`: the worker is in the driver, as under `debug`."""
    label = repr(step) if isinstance(step, Step) else name_of(step)
    if isinstance(step, Env | Upload | Install | Secret | Aws):
        prepared = _data(label, step, context)
        prepared.facts = _facts(step, prepared)
    else:
        prepared = _code(label, step, context, in_process)
    if prepared.facts:
        context.add(prepared.facts)
    return prepared


def _facts(step: Step, prepared: PreparedStep) -> StepFacts:
    """What calls and checkpoints need to know of a step that is not code."""
    action: Any = prepared.action
    if isinstance(step, Env):
        return StepFacts(prepared.label, "variables", values=action.values)
    if isinstance(step, Secret | Aws):
        names = [step.env] if isinstance(step, Secret) else action.values
        return StepFacts(prepared.label, "credentials", frozenset(names))
    if isinstance(step, Install):
        content = hash_of(b"".join([repr(step.requirements).encode(), *prepared.files.values()]))
        names = {
            re.split(r"[^\w-]", line)[0].lower().replace("-", "_") for line in step.requirements
        }
        return StepFacts(
            prepared.label, "install", frozenset(names), parts={"a package": hashed(content)}
        )
    assert isinstance(step, Upload)
    # A zip holds its files' times too, but its index has a checksum of each one's content.
    with zipfile.ZipFile(io.BytesIO(*prepared.files.values())) as archive:
        files = sorted((each.filename, each.CRC, each.file_size) for each in archive.infolist())
    tops = {part for name, *_ in files for part in name.split("/")[:2]}
    return StepFacts(
        f"Upload({os.path.basename(step.path)!r})",  # The project's folder may move.
        "upload",
        frozenset(tops | {name.partition(".")[0] for name in tops}),
        parts={"a file": hashed(hash_of(repr(files).encode()))},
    )


def _data(
    label: str, step: Env | Upload | Install | Secret | Aws, context: CallContext
) -> PreparedStep:
    def hide(action: actions.SetVariables | actions.KeepSecret) -> actions.Action:
        secrets.hide(context, action.hidden())
        return action

    try:
        match step:
            case Env():
                return _env(label, step, hide)
            case Upload():
                return _upload(label, Path(step.path))
            case Install():
                return _install(label, step)
            case Secret():
                return _renewable(label, lambda: hide(_secret(step)))
            case Aws():
                variables = AwsVariables(step)
                return _renewable(label, lambda: hide(SetAwsVariables(variables())))
    except OSError as error:
        raise ConfigError(
            f"The setup step {label} can't read {error.filename or 'its file'}: {error.strerror}. "
            "Paths are the driver's, and count from its current folder."
        ) from None


def _renewable(label: str, read: Callable[[], actions.Action]) -> PreparedStep:
    return PreparedStep(label, read(), renew=read, is_secret=True)


def _env(
    label: str, step: Env, hide: Callable[[actions.SetVariables], actions.Action]
) -> PreparedStep:
    values: dict[str, str | None] = {}
    unmatched = []
    for name in step.names:
        if found := [known for known in os.environ if fnmatch.fnmatchcase(known, name)]:
            values |= {known: os.environ[known] for known in found}
        elif set(name) & set("*?["):
            unmatched.append(name)
        elif name not in step.values:
            raise ConfigError(
                f"The setup step {label} can't copy {name}, which is not set in the driver. "
                f"Export it, or write {name + '*'!r} if it is optional."
            )
    values |= step.values
    notice = ""
    if unmatched:
        notice = f"No variable of the driver's matches {', '.join(unmatched)}, in {label}."
    return PreparedStep(
        label, hide(actions.SetVariables(values)), is_secret=bool(values), notice=notice
    )


def _secret(step: Secret) -> actions.KeepSecret:
    if not os.path.isfile(step.path):
        raise ConfigError(
            f"The setup step {step!r} finds no file at {step.path}. "
            "Give it the path of a file on the driver, such as the one that your login tool writes."
        )
    with open(step.path, "rb") as file:
        content = file.read(MOST_SECRET_BYTES + 1)
    if not content:
        raise ConfigError(f"The secret {step.path} is empty. Log in again, to write it anew.")
    if len(content) > MOST_SECRET_BYTES:
        limit = size_text(MOST_SECRET_BYTES)
        raise ConfigError(f"The secret {step.path} is larger than {limit}. For data, use `Upload`.")
    return actions.KeepSecret(step.env, os.path.basename(step.path), content)


def _upload(label: str, path: Path) -> PreparedStep:
    key = new_key()
    suffix = path.suffix.lower()
    if path.is_file() and suffix in _ZIPS:
        return PreparedStep(label, actions.Unpack(key, True), files={key: _read_archive(path)})
    files = []
    size = 0
    for file in _files_in(path, frozenset()):
        files.append(file)
        size += file.stat().st_size
        archives.check_size(str(path), size, len(files))
    if not files:
        raise ConfigError(
            f"The setup step {label} finds no file to send there. Hidden ones are left "
            "out, so name such a file itself."
        )
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", strict_timestamps=False) as archive:
        for file in files:
            archive.write(file, file.relative_to(path.parent))
    importable = path.is_dir() or suffix in (".py", ".pyc", ".so")
    action = actions.Unpack(key, importable)
    return PreparedStep(label, action, files={key: packed.getvalue()})


def _files_in(path: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Links are followed. Hidden files stay at home, because `.env` and `.git` hold secrets."""
    if not above:
        path.stat()  # raises if the path that the user gave is missing
    if path.is_file():
        yield path
    elif path.is_dir() and (real := path.resolve()) not in above:
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith(".") and entry.name != "__pycache__":
                yield from _files_in(entry, above | {real})


def _read_archive(path: Path) -> bytes:
    archives.check_size(str(path), path.stat().st_size)
    if path.suffix.lower() in _ZIPS:
        archives.check_file(str(path), path)
    return path.read_bytes()


def _install(label: str, step: Install) -> PreparedStep:
    lines = []
    names = {}
    files = {}
    for line in step.requirements:
        if "://" in line or line.startswith("-") or not line.lower().endswith(_DISTRIBUTIONS):
            lines.append(line)
        else:
            key = new_key()
            path = Path(line).expanduser()
            names[key] = path.name
            files[key] = _read_archive(path)
    # The label hides logins, so a line that it does not show whole has one.
    has_login = any(repr(line) not in label for line in lines)
    return PreparedStep(label, PipInstall(tuple(lines), names), files=files, is_secret=has_login)


def _code(label: str, step: Any, context: CallContext, in_process: bool) -> PreparedStep:
    plugins = (WorkerPlugin, NannyPlugin, SchedulerPlugin)
    if isinstance(step, type) and issubclass(step, (Step, *plugins)):
        raise ConfigError(f"The setup step {label} is a class. Write {label}(...).")
    if not isinstance(step, (Preload, *plugins)) and not callable(step):
        raise ConfigError(
            f"A value of type {type(step).__name__} is no setup step. Give a function, a Dask "
            "plugin, or one of Env, Upload, Secret, Aws, Install and Preload."
        )
    try:
        if isinstance(step, SchedulerPlugin):
            return PreparedStep(label, scheduler_plugin=cloudpickle.dumps(step))
        snapshot = Snapshot(step, context, step="shared" if in_process else "copied")
    except Exception as error:
        name = error.name if isinstance(error, Unsendable) else None
        cause = error.__cause__ if isinstance(error, Unsendable) else error
        raise SetupError(
            f"The setup step {label} can't be pickled{f', because of `{name}`' if name else ''} "
            f"({summary(cause or error)}).\n"
            "  Let the step open files, locks and connections itself, on the worker."
        ) from cause
    if isinstance(step, Preload):
        build = partial(step.factory, *step.args, **step.kwargs)
        title = f"Preload({step.name!r})"
        facts = step_facts(title, "preload", frozenset([step.name]), snapshot, build)
    else:
        facts = step_facts(label, "code", frozenset(), snapshot, step)
    action = actions.RunCode(list(map(bytearray, snapshot.take_frames())), own_import_path())
    preload = step if isinstance(step, Preload) else None
    return PreparedStep(label, action, preload=preload, facts=facts)
