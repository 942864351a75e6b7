"""Everything that a call's results depend on, apart from its items and the files that it reads."""

import functools
import hashlib
import importlib.metadata
import sys
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from daskrig._checkpoint.fingerprint.content import Speller, hash_of
from daskrig._checkpoint.fingerprint.identity import hashed
from daskrig._checkpoint.fingerprint.names import Names
from daskrig._checkpoint.fingerprint.parts import Parts
from daskrig._snapshot.code.sources import locate
from daskrig._snapshot.code.user_code import is_users_file
from daskrig._snapshot.context import StepFacts
from daskrig._snapshot.driver.unnamed import patches
from daskrig._snapshot.snapshot import READING_VARIABLES, Snapshot
from daskrig._snapshot.state import settings

_NOT_COMPARED = {"daskrig", "dask", "distributed", "__main__", "None", *sys.stdlib_module_names}


@dataclass
class Fingerprint:
    """Compare two sets of parts with `identity.changes`: equal code may differ in their text."""

    parts: dict[str, str]
    names: Names
    words: set[str]  # of its code
    # What the setup steps that it uses name, with the time at which the cluster took each.
    step_names: list[tuple[int, Names]] = field(default_factory=list)


def fingerprint(snapshot: Snapshot, fn: Any = None) -> Fingerprint:
    """Of the snapshot's function, or of `fn`: a part of that, or code that an item brings."""
    own = Parts(fn or snapshot.fn, snapshot.ownership, snapshot.findings.iterates_argument)
    found = Fingerprint(own.parts | own.details, own.names, own.words)
    libraries = {name.partition(".")[0] for name in own.libraries}
    for owner, name in patches(snapshot.findings, snapshot.script):
        added = vars(owner).get(name)
        patch = Parts(functools.partial(id, added), snapshot.ownership)
        libraries |= {name.partition(".")[0] for name in patch.libraries}
        found.parts |= _within(f"{owner.__name__}.{name}", patch.parts | patch.details)
    for step in _steps_used(snapshot, own, libraries):
        found.parts |= _within(f"the setup step {step.label}", step.parts)
        found.step_names.append((step.taken, Names(set(step.texts), set(step.words))))
        libraries |= step.libraries
    found.parts |= variables_named(snapshot, own.words, own.names)
    for name, values in snapshot.settings.items():
        setting = settings.SETTINGS[name]
        library = setting.module.partition(".")[0]
        if setting.is_compared and (library in libraries or library == "warnings"):
            found.parts[name] = hashed(hash_of(Speller().spell(_plain(values))))
    for library in sorted(libraries - _NOT_COMPARED):
        if version := _version(library):
            found.parts[f"the version of {library}"] = version
    for name in sorted(own.libraries):
        file = locate(name)[0] if name in sys.modules else None
        if file and not file.endswith(".py") and is_users_file(file):
            with open(file, "rb") as compiled:
                found.parts[f"the module {name}"] = hashed(
                    hashlib.file_digest(compiled, "sha256").digest()
                )
    return found


def variables_named(snapshot: Snapshot, words: set[str], names: Names) -> dict[str, str]:
    if words.isdisjoint(READING_VARIABLES):
        return {}
    return {
        f"the environment variable {name}": hashed(hash_of(Speller().spell(value)))
        for name, value in snapshot.context.values(names.texts | names.words).items()
    }


def step_facts(
    label: str, kind: Literal["preload", "code"], names: frozenset[str], snapshot: Snapshot, fn: Any
) -> StepFacts:
    """Taken with the step, since workers get its arguments and globals as they are now."""
    own = Parts(fn, snapshot.ownership, snapshot.findings.iterates_argument)
    return StepFacts(
        label,
        kind,
        names,
        parts=own.parts | own.details | variables_named(snapshot, own.words, own.names),
        texts=frozenset(own.names.texts),
        words=frozenset(own.names.words),
        libraries=frozenset(name.partition(".")[0] for name in own.libraries),
        taken=time.time_ns(),
    )


def _steps_used(snapshot: Snapshot, own: Parts, libraries: set[str]) -> list[StepFacts]:
    steps = list(snapshot.context.steps.values())
    texts = own.names.texts | own.names.words
    preloads = {name for step in steps if step.kind == "preload" for name in step.names}
    wanted = set()
    if "preloaded" in own.words:  # If the code names none, it may take the name from anywhere.
        wanted = preloads & texts or preloads
    imports = set(libraries)
    used = []
    for step in reversed(steps):  # A step may use those before it.
        if step.kind == "preload":
            is_used = bool(step.names & wanted)
        elif step.kind == "upload":
            named = {part for text in texts for part in text.split("/")}
            is_used = bool(step.names & (imports | named))
        elif step.kind == "install":
            unknown = [name for name in imports - _NOT_COMPARED if locate(name) == (None, [])]
            is_used = bool(unknown or step.names & {name.lower() for name in imports})
        else:  # There is no telling what a function or a plugin changes.
            is_used = step.kind == "code"
        if is_used:
            used.append(step)
            texts = texts | step.texts | step.words
            wanted |= preloads & step.words
            imports |= step.libraries
    return used


def _within(title: str, parts: Any) -> dict[str, str]:
    return {f"in {title}, {name}": text for name, text in parts.items()}


def _plain(values: Any) -> Any:
    """Patterns, as in the filters of warnings, are known by their text."""
    return {name: repr(value) for name, value in values.items()}


@functools.cache
def _version(library: str) -> str | None:
    """From its record if it has one, since that is the same whether or not it is imported."""
    file = locate(library)[0]
    if file and is_users_file(file):
        return None
    try:
        return importlib.metadata.version(library)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        distributions = _distributions().get(library, []) if file else []
    if distributions:
        return ", ".join(map(importlib.metadata.version, sorted(set(distributions))))
    version = getattr(sys.modules.get(library), "__version__", None)
    return str(version) if version else None


@functools.cache
def _distributions() -> Any:
    """It reads every package's record, so it is asked only for a name such as `sklearn`."""
    return importlib.metadata.packages_distributions()
