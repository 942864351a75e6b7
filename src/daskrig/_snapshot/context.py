"""What a cluster adds to the account of each call: environment variables, and setup steps."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import field, replace
from typing import Any, Literal, NamedTuple

from daskrig._errors import ConfigError
from daskrig._plain_data import PlainData

# What a batch scheduler, a login or daskrig itself sets for each machine or job.
_NODE_VARIABLE = (
    r"(SLURMD?|PBS|LSB|LSF|SGE|_?CONDOR|OMPI|PMIX?|DASK|DASKRIG|SSH|XDG|KMP)_.*"
    r"|.*_(NUM|MAX|MAXIMUM)_THREADS|.*_VISIBLE_DEVICES"
    r"|JOB_ID|JOB_NAME|NSLOTS|NHOSTS|NCPUS|QUEUE|PE_HOSTFILE"
    r"|TMPDIR|TEMP|TMP|HOST|HOSTNAME|PWD|OLDPWD|DISPLAY|COLUMNS|LINES"
    r"|PYTHONHASHSEED|PYTEST_CURRENT_TEST|MALLOC_TRIM_THRESHOLD_"
)
# These say where things are on one machine. A worker that has its own keeps it.
_PLACE_VARIABLE = r"HOME|USER|SHELL|(LD_LIBRARY_|PYTHON)?PATH|.*SCRATCH.*|CONDA.*"
_SHORTEST_AFFIX = 3


def belongs_to_node(variable: str) -> bool:
    return bool(re.fullmatch(_NODE_VARIABLE, variable))


class StepFacts(PlainData):
    """What a checkpoint needs to know of one setup step, as it was when the cluster took it."""

    label: str
    kind: Literal["variables", "credentials", "preload", "upload", "install", "code"]
    names: frozenset[str] = frozenset()  # by which a function would use it
    values: Mapping[str, str | None] = field(default_factory=dict, repr=False)  # of variables
    parts: Mapping[str, str] = field(default_factory=dict)  # as of a function's fingerprint
    texts: frozenset[str] = field(default=frozenset(), repr=False)  # which may name files
    words: frozenset[str] = field(default=frozenset(), repr=False)  # the same, in its code
    libraries: frozenset[str] = frozenset()
    taken: int = 0  # in nanoseconds since 1970


class Environment(NamedTuple):
    """The variables that a call sets on its workers."""

    changed: dict[str, str | None]  # since the cluster started
    wanted: dict[str, str]  # read by name; for a worker that has none
    insisted: tuple[str, ...] = ()  # those of `wanted` that also replace what a worker began with

    def __repr__(self) -> str:
        return "Environment(...)"  # Values may be secret.


class CallContext:
    """One cluster's. Make it before the first worker starts."""

    def __init__(self) -> None:
        self.steps: dict[str, StepFacts] = {}  # by label
        self.steps_taken = 0
        self.step_values: dict[str, str | None] = {}
        self.is_private = True  # whether nobody on the network can read what is sent
        # If workers start from the driver's variables, any other value is their prologue's.
        self.is_inherited = True
        self.recent: dict[bytes, Any] = {}  # accounts, by the state of their function
        self._credentials: set[str] = set()
        self._known = dict(os.environ)  # what workers are taken to have, or to do without
        self._last_look: tuple[Any, dict[str, str], dict[str, str | None]] = (None, {}, {})

    def add(self, step: StepFacts) -> None:
        """A variable that the step sets stays the step's, until the script changes it again."""
        label = step.label
        while step.kind == "code" and label in self.steps and self.steps[label].parts != step.parts:
            label += "'"  # Two lambdas have one name.
        self.steps[label] = replace(step, label=label)
        self.steps_taken += 1
        if step.kind == "credentials":
            self._credentials |= step.names
        self.step_values |= step.values
        for name in step.values:
            self._known.pop(name, None)
            if name in os.environ:
                self._known[name] = os.environ[name]
        self._last_look = (None, {}, {})

    def environment(self, texts: Collection[str]) -> Environment:
        """`texts` are those of the code, if it reads variables."""
        now, changed = self._look()
        if not texts:
            return Environment(changed if self.is_private else {}, {})
        named = self.named_by(texts, now.keys() | changed.keys())
        if self.is_private:
            wanted = {name: now[name] for name in sorted(named - {*changed, *self.step_values})}
            insisted = [name for name in wanted if not re.fullmatch(_PLACE_VARIABLE, name)]
            return Environment(changed, wanted, () if self.is_inherited else tuple(insisted))
        if needed := sorted(named & changed.keys()):
            raise ConfigError(
                f"The function reads the environment variable {needed[0]}, which the script has "
                "changed, but this cluster's connections are not encrypted, so it is not sent.\n"
                "  Give the cluster TLS, set `tls=False`, or pass the value as an argument."
            )
        return Environment({}, {})

    def values(self, texts: Collection[str]) -> dict[str, str]:
        """What items will find in the variables that these texts name."""
        now, changed = self._look()
        merged = now | self.step_values | changed
        named = sorted(self.named_by(texts, merged))
        return {name: value for name in named if (value := merged[name]) is not None}

    def named_by(self, texts: Collection[str], variables: Collection[str]) -> set[str]:
        """Also those that code would name as in `f"SIM_{name}"` or `prefix + "_GAIN"`."""
        affixes = [text for text in texts if len(text) >= _SHORTEST_AFFIX and text.isupper()]
        prefixes = tuple(text for text in affixes if text.endswith("_"))
        suffixes = tuple(text for text in affixes if text.startswith("_"))
        return {
            name
            for name in variables
            if name in texts or name.startswith(prefixes) or name.endswith(suffixes)
            if not self._is_workers(name)
        }

    def _look(self) -> tuple[dict[str, str], dict[str, str | None]]:
        """All variables, and those that have changed."""
        # Decoding them all would take longer than the rest of a `submit`.
        encoded = getattr(os.environ, "_data", os.environ)
        before, now, changed = self._last_look
        if encoded != before:
            encoded = dict(encoded)  # First, so that another thread's change is seen next time.
            now = dict(os.environ)
            names = {name for name, _ in now.items() ^ self._known.items()}
            changed = {name: now.get(name) for name in sorted(names) if not self._is_workers(name)}
            self._last_look = (encoded, now, changed)
        return now, changed

    def _is_workers(self, name: str) -> bool:
        return belongs_to_node(name) or name in self._credentials
