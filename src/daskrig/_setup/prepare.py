"""Turn the user's steps into actions for workers: read the variables and files, pickle the code."""

import fnmatch
import io
import os
import re
import uuid
import zipfile
from collections.abc import Callable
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
from daskrig._setup.aws import AwsLogin
from daskrig._setup.install import PipInstall
from daskrig._snapshot.context import CallContext, StepFacts
from daskrig._snapshot.snapshot import Snapshot, Unsendable
from daskrig._spec.steps import Aws, Env, Install, Preload, Secret, Step, Upload, name_of
from daskrig._system import secrets
from daskrig._units import size_text
from daskrig._worker.exceptions import summary
from daskrig._worker.protocol import own_import_path

MOST_SECRET_BYTES = 2**20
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
    failed_renewals: int = 0  # in a row
    preload: Preload | None = None  # for the driver to build its own
    is_secret: bool = False
    notice: str = ""
    facts: StepFacts | None = None
    pool: str | None = None  # as in `PlanStep`
    key: str = field(default_factory=new_key)


def prepare(step: Any, context: CallContext, in_process: bool) -> PreparedStep:
    """Also tell `context` of it. `in_process`: the worker is in the driver, as under `debug`."""
    label = repr(step) if isinstance(step, Step) else name_of(step)
    try:
        match step:
            case Env():
                prepared = _env(label, step, context)
            case Upload():
                prepared = _upload(label, Path(step.path))
            case Install():
                prepared = _install(label, step)
            case Secret():
                prepared = _credentials(label, partial(_secret, step), context)
            case Aws():
                prepared = _credentials(label, AwsLogin(step).read, context)
            case _:
                prepared = _code(label, step, context, in_process)
    except OSError as error:
        raise ConfigError(
            f"The setup step {label} can't read {error.filename or 'its file'}: {error.strerror}. "
            "Paths are the driver's, and count from its current folder."
        ) from None
    if prepared.facts:
        context.add(prepared.facts)
    return prepared


def _credentials(
    label: str, read: Callable[[], actions.SetVariables | actions.KeepSecret], context: CallContext
) -> PreparedStep:
    def renew() -> actions.SetVariables | actions.KeepSecret:
        action = read()
        secrets.hide(context, action.hidden())
        return action

    action = renew()
    names = [action.variable] if isinstance(action, actions.KeepSecret) else action.values
    facts = StepFacts(label, "credentials", frozenset(names))
    return PreparedStep(label, action, renew=renew, is_secret=True, facts=facts)


def _env(label: str, step: Env, context: CallContext) -> PreparedStep:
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
    action = actions.SetVariables(values)
    secrets.hide(context, action.hidden())
    facts = StepFacts(label, "variables", values=values)
    return PreparedStep(label, action, is_secret=bool(values), notice=notice, facts=facts)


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
    suffix = path.suffix.lower()
    is_zip = path.is_file() and suffix in archives.ZIPS
    data = archives.read(path) if is_zip else archives.pack(label, path)
    # A zip holds its files' times too, but its index has a checksum of each one's content.
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        files = sorted((each.filename, each.CRC, each.file_size) for each in archive.infolist())
    tops = {part for name, *_ in files for part in name.split("/")[:2]}
    facts = StepFacts(
        f"Upload({path.name!r})",  # The project's folder may move.
        "upload",
        frozenset(tops | {name.partition(".")[0] for name in tops}),
        parts={"a file": hashed(hash_of(repr(files).encode()))},
    )
    key = new_key()
    importable = is_zip or path.is_dir() or suffix in (".py", ".pyc", ".so")
    return PreparedStep(label, actions.Unpack(key, importable), files={key: data}, facts=facts)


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
            files[key] = archives.read(path)
    # The label hides logins, so a line that it does not show whole has one.
    has_login = any(repr(line) not in label for line in lines)
    packages = (re.split(r"[^\w-]", line)[0] for line in step.requirements)
    modules = frozenset(name.lower().replace("-", "_") for name in packages)
    content = hash_of(b"".join([repr(step.requirements).encode(), *files.values()]))
    facts = StepFacts(label, "install", modules, parts={"a package": hashed(content)})
    action = PipInstall(tuple(lines), names)
    return PreparedStep(label, action, files=files, is_secret=has_login, facts=facts)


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
