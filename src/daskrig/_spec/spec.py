"""`Spec`, and what the rest of daskrig may ask about one."""

from dataclasses import dataclass
from typing import Any

from daskrig._errors import ConfigError
from daskrig._spec import derive, display, sources
from daskrig._spec.machine import this_machine
from daskrig._spec.quantities import parse_wanted
from daskrig._spec.settings import Resolved, Settings


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Spec(Settings):
    """The resolved settings of a cluster: flat, frozen and checked.

    `Spec.load` reads profiles and `DASKRIG_*` variables, as `Cluster` does. `Spec(...)` takes its
    keywords alone. Sizes are bytes, and durations are `timedelta`s.

    >>> spec = Spec.load("slurm", workers=40, memory="7GiB", walltime="1h30m")
    >>> spec.memory, spec.walltime.total_seconds()
    (7516192768, 5400.0)
    """

    __module__ = "daskrig"

    def __init__(self, /, **settings: Any) -> None:
        _fill(self, sources.resolve_over({}, settings))

    @classmethod
    def load(cls, target: object = None, /, **settings: Any) -> "Spec":
        """Resolve a target and settings as `Cluster` would, without starting anything.

        Later wins: defaults, the `jobqueue` section, the profile, `DASKRIG_*` variables, keywords.
        Given a `Spec`, it starts from what that one was given:

        >>> Spec.load(Spec.load("slurm"), threads=4).cores
        4

        Raises:
            ConfigError: With every mistake that was found.
        """
        if not isinstance(target, Spec):
            return spec_from(sources.resolve(target, settings))
        resolved = resolution_of(target)
        changed = sources.resolve_over(resolved.given, settings) if settings else resolved
        return spec_from(changed._replace(profile=resolved.profile))

    def __repr__(self) -> str:
        return f"Spec({display.summary(resolution_of(self))})"


def _fill(spec: Spec, resolved: Resolved) -> Spec:
    vars(spec).update(resolved.values, _resolved=resolved)  # it is frozen, so `setattr` won't do
    return spec


def spec_from(resolved: Resolved) -> Spec:
    return _fill(object.__new__(Spec), resolved)


def resolution_of(spec: Spec) -> Resolved:
    resolved: Resolved = vars(spec)["_resolved"]
    return resolved


def pool_specs(spec: Spec) -> dict[str, Spec]:
    """Give each pool's settings, with those that it takes from the cluster."""
    return {name: spec_from(pool) for name, pool in resolution_of(spec).pools.items()}


def notices(spec: Spec) -> list[str]:
    """List what the user should be told about how the settings were resolved."""
    return list(resolution_of(spec).notices)


def explain(spec: Spec) -> list[display.Row]:
    """Give each setting's value and origin, and whether the back end has a use for it."""
    return display.rows(resolution_of(spec))


def parse_workers(spec: Spec, value: object) -> derive.Workers:
    """Read a number, share or range of workers for a running cluster, in whole jobs."""
    try:
        return derive.count_workers(parse_wanted(value), vars(spec), this_machine())
    except ConfigError as error:
        raise ConfigError(f"workers: {error}") from None
