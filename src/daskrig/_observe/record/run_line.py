"""The record's first line: the settings, and how a profile would repeat them."""

import os
from collections.abc import Iterable
from typing import Any

from daskrig._observe.record import schema
from daskrig._spec import Spec, explain, pool_specs
from daskrig._spec.display import Row
from daskrig._spec.settings import Layer
from daskrig._spec.spec import resolution_of
from daskrig._system.secrets import MASK


def run_line(spec: Spec, started: float) -> schema.RunLine:
    rows = explain(spec)
    line = schema.RunLine(
        format=schema.FORMAT,
        started=started,
        host=os.uname().nodename,
        pid=os.getpid(),
        backend=spec.backend,
        rate=spec.rate,
        walltime=spec.walltime.total_seconds(),
        settings=[schema.SettingRow(r.name, r.text[:4000], r.origin, r.used) for r in rows],
        profile={"backend": spec.backend},
    )
    line.profile |= _as_profile(row for row in rows if not row.name.startswith("pools"))
    for name, pool in pool_specs(spec).items():
        line.pools[name] = run_line(pool, started)
        own = (row for row in explain(pool) if row.name in spec.pools[name])
        line.profile.setdefault("pools", {})[name] = _as_profile(own, with_unset=True)
    _add_inheritance(line, spec)
    return line


def _as_profile(rows: Iterable[Row], with_unset: bool = False) -> dict[str, Any]:
    """Write the settings that were given, as a profile would hold them."""
    profile = {}
    for row in rows:
        if row.used and row.origin != "default":
            is_range = row.name in ("workers", "ports")
            needs_its_type = isinstance(row.value, list | dict | bool) and not is_range
            profile[row.name] = row.value if needs_its_type else row.text
        elif row.used and with_unset:
            profile[row.name] = None
    if profile.get("setup"):
        profile["setup"] = MASK
    return profile


def _add_inheritance(line: schema.RunLine, spec: Spec) -> None:
    """Say what the advised profile can leave out, and still give the same settings."""
    resolved = resolution_of(spec)
    given = resolved.given
    layer: Layer = {}  # what it would inherit
    if profile := resolved.profile:
        line.extends = profile.name
        layer = profile.settings
    if profile and profile.name.lower() == schema.ADVISED:  # It is replaced: extend its parent.
        parent = profile.parent.value if profile.parent else ""
        line.extends = "" if parent.lower() == schema.ADVISED else parent
        mark = f"(profile {profile.name})"
        layer = {key: layer[key] for key in layer if not layer[key].origin.endswith(mark)}
        layer = layer if line.extends else {}
    same = [key for key in layer if given.get(key) is layer[key]]
    implied = [
        key
        for key, origin in resolved.origins.items()
        if origin != "default" and key not in ("backend", *given)
    ]
    # A profile that is named for its back end needn't state it, but one that extends it must.
    needs_backend = line.extends.lower() == spec.backend
    line.inherited = [key for key in same + implied if not (key == "backend" and needs_backend)]
    if "pools" in layer and layer["pools"].value and spec.pools:
        for pool, own in layer["pools"].value.items():
            now = given["pools"].value.get(pool, {})
            line.inherited += [f"pools.{pool}.{key}" for key in own if now.get(key) is own[key]]
    if line.extends or spec.jobqueue:
        line.unset = [key for key in given if given[key].value in (None, {}) and key not in same]
