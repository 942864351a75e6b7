"""Turn other projects' ways of asking for a cluster into a `Spec`."""

from collections.abc import Iterable, Mapping
from typing import Any

from daskrig._observe.messages import say
from daskrig._spec import Spec
from daskrig._spec.dask_config import read_sections
from daskrig._spec.jobqueue import translate
from daskrig._spec.messages import printable
from daskrig._spec.spec import resolution_of
from daskrig._spec.validation import canonical

# dask-jobqueue describes a job, so a change to one of these changes each worker's share of all.
_JOB_SIZE = frozenset(("workers_per_job", "threads", "cores", "gpus", "memory"))


def has_section(name: str) -> bool:
    return canonical(name) in read_sections()


def job_settings(
    backend: str, section: str, keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Ask for what dask-jobqueue would, with these keywords over this section, if it exists.

    Returns the settings, and the keywords that have no effect.
    """
    keywords = {canonical(key): value for key, value in keywords.items() if value is not None}
    settings, unhonoured = translate(backend, keywords)
    if (found := read_sections().get(canonical(section))) is None:
        return settings, unhonoured
    merged, _ = translate(backend, {key: given.value for key, given in found.items()} | keywords)
    names = set(settings) | (_JOB_SIZE if _JOB_SIZE & set(settings) else set())
    return {name: merged[name] for name in names & set(merged)} | {"jobqueue": section}, unhonoured


def with_defaults(spec: Spec, **defaults: Any) -> Spec:
    """Fill in the settings that no profile, variable or keyword gave."""
    origins = resolution_of(spec).origins
    return Spec.load(spec, **{n: value for n, value in defaults.items() if origins[n] == "default"})


def say_unused(keywords: Iterable[str]) -> None:
    if listed := ", ".join(keywords):
        say(f"these keywords have no effect here: {printable(listed)}.")
