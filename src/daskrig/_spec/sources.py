"""Gather the settings from every source, in order of precedence."""

import json
import os
import re
from collections.abc import Mapping

from daskrig._errors import ConfigError
from daskrig._spec import pools
from daskrig._spec.derive import derive
from daskrig._spec.machine import this_machine
from daskrig._spec.messages import KEYWORD, did_you_mean, nearest, printable, quoted, refuse
from daskrig._spec.profiles import Profiles, read_profiles
from daskrig._spec.settings import SETTINGS, Given, Layer, Profile, Resolved, kind_of
from daskrig._spec.validation import canonical, check, nearest_setting
from daskrig._spec.values import BACKENDS, added_backends, find_backend

SUBMITTED = "DASKRIG_JOB_TARGET"  # JSON: what `daskrig submit` was given, and in which folder
_PREFIX = "DASKRIG_"
_OTHER_VARIABLES = ("PROFILE", "CONFIG", "RUN")
_TARGET = "target"
_ADDRESSES = ("address", "scheduler_file")


def resolve(target: object, keywords: Mapping[str, object]) -> Resolved:
    """Resolve a target and keywords, with the profiles and variables beneath them."""
    mistakes: list[str] = []
    return _resolve(target, check(_layer(keywords), mistakes), mistakes)


def resolve_over(given: Layer, keywords: Mapping[str, object]) -> Resolved:
    """Resolve keywords over settings that are parsed already, and read no other source."""
    mistakes: list[str] = []
    return _finish(_merge(given, check(_layer(keywords), mistakes)), mistakes, [])


def resolve_options(target: str | None, options: Mapping[str, str]) -> Resolved:
    """Resolve a target and the texts of `--set`."""
    mistakes: list[str] = []
    return _resolve(target, _check_typed(_layer(options, "--set"), mistakes), mistakes)


def _layer(settings: Mapping[str, object], origin: str = KEYWORD) -> Layer:
    return {name: Given(value, origin) for name, value in settings.items()}


def _resolve(target: object, keywords: Layer, mistakes: list[str]) -> Resolved:
    notices: list[str] = []
    variables = _variables(os.environ, mistakes)
    found = None
    profile: Layer = {}
    chosen: Layer = {}  # what the target itself fixes, which wins over variables
    run = os.environ.get("DASKRIG_RUN")
    names_a_cluster = any(_value(keywords, name) for name in ("backend", *_ADDRESSES))
    if target is None and run and not names_a_cluster:
        keywords = keywords | _attach("name", run, "$DASKRIG_RUN")
    elif target is None or isinstance(target, str):
        submitted = json.loads(os.environ.get(SUBMITTED) or "{}")
        is_submitted = submitted and target in (None, submitted["target"]) and not names_a_cluster
        if is_submitted:
            target = submitted["target"]
        try:
            folder = submitted.get("folder", os.curdir)
            found, profile, chosen = _named(target, folder, mistakes, notices)
        except ConfigError as error:
            refuse([str(error), *mistakes])
        if is_submitted:
            chosen |= _check_typed(_layer(submitted["settings"], "daskrig submit"), mistakes)
    else:
        chosen = _attach("address", _address_of(target), _TARGET)
    resolved = _finish(_merge(profile, variables, chosen, keywords), mistakes, notices)
    return resolved._replace(profile=found and found._replace(settings=profile))


def _merge(*layers: Layer) -> Layer:
    merged: Layer = {}
    for layer in layers:
        # An address and a scheduler file say the same thing, so either replaces both.
        if any(_value(layer, name) for name in _ADDRESSES):
            merged = {name: given for name, given in merged.items() if name not in _ADDRESSES}
        if "pools" in layer:
            layer = layer | {"pools": pools.merged(merged.get("pools"), layer["pools"])}
        merged |= layer
    return merged


def _value(layer: Layer, name: str) -> str:
    return str(layer[name].value or "") if name in layer else ""


def _attach(name: str, value: str, origin: str) -> Layer:
    layer = {other: Given(None, origin) for other in (*_ADDRESSES, "name")}
    return layer | {"backend": Given("attach", origin), name: Given(value, origin)}


def _named(
    target: str | None, folder: str, mistakes: list[str], notices: list[str]
) -> tuple[Profile | None, Layer, Layer]:
    """Give the profile, its settings, and those that the target itself fixes."""
    name = (target or "").strip()
    origin = _TARGET
    if not name:
        name = os.environ.get("DASKRIG_PROFILE", "").strip()
        origin = "$DASKRIG_PROFILE"
    if re.match("[A-Za-z]+://", name):
        layer = _attach("address", _checked_address(name), origin)
        return (None, {}, layer) if origin == _TARGET else (None, layer, {})
    profiles = read_profiles(folder)
    if not name and profiles.default:
        name, origin = profiles.default
    if not name:
        mistakes.extend(profiles.mistakes)
        return None, {}, {}
    found = profiles.find(name)
    backend = find_backend(name) if not found or name.lower() in BACKENDS else None
    if not found and not backend:
        refuse([_no_such_target(name, origin, profiles), *profiles.mistakes])
    profile = profiles.settings(found, mistakes, notices)
    fixed = {"backend": Given(backend, origin)} if backend else {}
    if backend and _value(profile, "backend") not in ("", backend):
        mistakes.append(
            f"{profile['backend'].origin}: backend: a profile named {quoted(name)} must use the "
            f"back end {backend}. Rename the profile."
        )
    return (found, profile, fixed) if origin == _TARGET else (found, profile | fixed, {})


def _no_such_target(name: str, origin: str, profiles: Profiles) -> str:
    backends = [*BACKENDS, *added_backends()]
    advice = did_you_mean(name, [*profiles.names, *backends])
    if re.fullmatch(r"[\w.-]+:[0-9]+", name):
        advice = f" For a scheduler, write {quoted('tcp://' + name)}."
    elif name.lower().endswith(".json"):
        advice = " Give a scheduler file as scheduler_file=…."
    elif name.lower().endswith((".yaml", ".yml")):
        advice = " Name a file of profiles in $DASKRIG_CONFIG."
    where = "There" if origin == _TARGET else f"{origin}: there"
    return (
        f"{where} is no profile or back end {quoted(name)}.{advice}\n"
        f"  Back ends: {', '.join(backends)}\n"
        f"  Profiles: {printable(', '.join(profiles.names[:50]))}\n"
        f"  Looked in: {printable(', '.join(profiles.searched))}"
    )


def _checked_address(address: str) -> str:
    scheme, _, place = address.partition("://")
    if scheme.lower() in ("http", "https", "gateway"):
        raise ConfigError(
            f"A {scheme}:// address is not a scheduler's, which starts with tcp:// or tls://. "
            "For Dask Gateway, write Cluster('gateway', address=…)."
        )
    if not place or not place.isprintable() or " " in place:
        raise ConfigError(f"The address needs a host and a port, as in '{scheme}://node1:8786'.")
    return f"{scheme.lower()}://{place}"


def _address_of(target: object) -> str:
    try:
        address = getattr(target, "scheduler_address", None)
        address = address or getattr(getattr(target, "scheduler", None), "address", None)
    except (RuntimeError, ValueError):
        address = None
    if isinstance(address, str) and "://" in address:
        return address
    kind = type(target).__name__
    if any(hasattr(type(target), name) for name in ("scheduler_address", "scheduler_info")):
        raise ConfigError(
            f"This {kind} has no scheduler: it is closed, or not started yet. Pass a live one."
        )
    raise ConfigError(
        f"The target can't be of type {kind}. Give a back end, a profile's name, a scheduler's "
        "address, a Spec, or a live Dask cluster or client. Settings are keywords: workers=4."
    )


def _variables(environ: Mapping[str, str], mistakes: list[str]) -> Layer:
    layer = {}
    for variable in sorted(name for name in environ if name.startswith(_PREFIX)):
        suffix = variable.removeprefix(_PREFIX)
        text = environ[variable]
        name = canonical(suffix)
        if not text.strip() or suffix in _OTHER_VARIABLES:
            continue
        if name in SETTINGS:
            layer[suffix] = Given(text, f"${variable}")
        elif not suffix.startswith("JOB"):  # daskrig sets those itself, inside its jobs
            match = nearest_setting(name, 0.8) or nearest(name, _OTHER_VARIABLES[:2], 0.8)
            if match:
                mistakes.append(
                    f"${printable(variable)} is not a setting. "
                    f"Did you mean {_PREFIX}{match.upper()}?"
                )
    return _check_typed(layer, mistakes)


def _check_typed(layer: Layer, mistakes: list[str]) -> Layer:
    """Check texts from a shell, which may spell a list or a mapping: `[2, 20]`, `{GPU: 1}`."""
    values = {}
    for name, (value, origin) in layer.items():
        text = value.strip()
        if text[:1] + text[-1:] in ("[]", "{}"):
            from daskrig._spec.yaml_reader import parse

            try:
                value = parse(os.fsencode(text), f"{origin}: {printable(canonical(name))}")
            except ConfigError as error:
                mistakes.append(str(error))
                continue
        values[name] = Given(value, origin)
    return check(values, mistakes)


def _finish(given: Layer, mistakes: list[str], notices: list[str]) -> Resolved:
    """Add what the given settings imply, derive the rest, and raise if anything was wrong."""
    implied: Layer = {}
    backend = _value(given, "backend")
    ways = [name for name in _ADDRESSES if _value(given, name)]
    if len(ways) > 1 and backend in ("", "attach"):
        mistakes.append("address and scheduler_file each name a scheduler. Keep one.")
    elif ways and not backend:
        implied = {"backend": Given("attach", f"follows from {ways[0]}")}
    elif _value(given, "jobqueue") and (not backend or kind_of(backend) == "batch"):
        from daskrig._spec.jobqueue import import_section

        implied = import_section(given, backend or None, mistakes, notices)
    merged = implied | given
    if not backend and "backend" in implied:
        merged["backend"] = implied["backend"]
    machine = this_machine()
    resolved = pools.with_pools(derive(merged, machine, mistakes), machine, mistakes)
    refuse(mistakes)
    return resolved._replace(given=given, notices=(*notices, *resolved.notices))
