"""Gather the settings from every source, in order of precedence."""

import os
import re
from collections.abc import Mapping, Sequence

from daskrig._errors import ConfigError
from daskrig._spec.derive import derive
from daskrig._spec.machine import this_machine
from daskrig._spec.messages import did_you_mean, nearest, printable, quoted, refuse
from daskrig._spec.profiles import Profiles, read_profiles
from daskrig._spec.spec import SETTINGS, Given, Resolved, Spec, kind_of, resolution_of
from daskrig._spec.validation import Entry, canonical, check, entries_of, nearest_setting
from daskrig._spec.values import BACKENDS, added_backends, find_backend

_PREFIX = "DASKRIG_"
_OTHER_VARIABLES = ("PROFILE", "CONFIG", "RUN")
_TARGET = "target"
_PLACES = ("address", "scheduler_file")

Layer = dict[str, Given]


def resolve_keywords(settings: Mapping[str, object]) -> Resolved:
    mistakes: list[str] = []
    return _finish(check(entries_of(settings), mistakes), mistakes, [])


def resolve(target: object, settings: Mapping[str, object]) -> Resolved:
    if isinstance(target, Spec) and not settings:
        return resolution_of(target)
    mistakes: list[str] = []
    return _resolve(target, check(entries_of(settings), mistakes), mistakes)


def resolve_typed(target: str | None, settings: Mapping[str, str], origin: str) -> Resolved:
    """Resolve settings that were typed on a command line."""
    mistakes: list[str] = []
    entries = _unpack([Entry(name, text, origin) for name, text in settings.items()], mistakes)
    return _resolve(target, check(entries, mistakes), mistakes)


def _resolve(target: object, keywords: Layer, mistakes: list[str]) -> Resolved:
    if isinstance(target, Spec):
        return _finish(_merge(resolution_of(target).given, keywords), mistakes, [])
    notices: list[str] = []
    variables = _variables(os.environ, mistakes)
    profile: Layer = {}
    chosen: Layer = {}
    run = os.environ.get("DASKRIG_RUN")
    if target is None and run and not any(_value(keywords, n) for n in ("backend", *_PLACES)):
        keywords = keywords | _attach("name", run, "$DASKRIG_RUN")
    elif target is None or isinstance(target, str):
        try:
            profile, chosen = _named(target, mistakes, notices)
        except ConfigError as error:
            refuse([str(error), *mistakes])
    else:
        chosen = _attach("address", _address_of(target), _TARGET)
    return _finish(_merge(profile, variables, chosen, keywords), mistakes, notices)


def _merge(*layers: Layer) -> Layer:
    merged: Layer = {}
    for layer in layers:
        # An address and a scheduler file say the same thing, so either replaces both.
        if any(_value(layer, name) for name in _PLACES):
            merged = {name: given for name, given in merged.items() if name not in _PLACES}
        merged |= layer
    return merged


def _value(layer: Layer, name: str) -> str:
    return str(layer[name].value or "") if name in layer else ""


def _attach(name: str, value: str, origin: str) -> Layer:
    layer = {other: Given(None, origin) for other in (*_PLACES, "name")}
    return layer | {"backend": Given("attach", origin), name: Given(value, origin)}


def _named(target: str | None, mistakes: list[str], notices: list[str]) -> tuple[Layer, Layer]:
    """Give the profile's settings, and those that the target itself fixes."""
    name, origin = (target or "").strip(), _TARGET
    if not name:
        name, origin = os.environ.get("DASKRIG_PROFILE", "").strip(), "$DASKRIG_PROFILE"
    if re.match("[A-Za-z]+://", name):
        layer = _attach("address", _checked_address(name), origin)
        return ({}, layer) if origin == _TARGET else (layer, {})
    profiles = read_profiles()
    if not name and profiles.default:
        name, origin = profiles.default
    if not name:
        mistakes.extend(profiles.mistakes)
        return {}, {}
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
    return (profile, fixed) if origin == _TARGET else (profile | fixed, {})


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
    entries = []
    for variable in sorted(name for name in environ if name.startswith(_PREFIX)):
        suffix, text = variable.removeprefix(_PREFIX), environ[variable]
        name = canonical(suffix)
        if not text.strip() or suffix in _OTHER_VARIABLES:
            continue
        if name in SETTINGS:
            entries.append(Entry(name, text, f"${variable}"))
        elif not suffix.startswith("JOB"):
            match = nearest_setting(name, 0.8) or nearest(name, _OTHER_VARIABLES[:2], 0.8)
            if match:
                mistakes.append(
                    f"${printable(variable)} is not a setting. "
                    f"Did you mean {_PREFIX}{match.upper()}?"
                )
    return check(_unpack(entries, mistakes), mistakes)


def _unpack(entries: Sequence[Entry], mistakes: list[str]) -> list[Entry]:
    """Read typed text that is a list or a mapping, as `[2, 20]` or `{GPU: 1}`."""
    unpacked = []
    for entry in entries:
        text = str(entry.value).strip()
        if text[:1] + text[-1:] in ("[]", "{}"):
            from daskrig._spec.yaml_reader import parse

            try:
                where = f"{entry.origin}: {printable(entry.name)}"
                entry = entry._replace(value=parse(os.fsencode(text), where).data)
            except ConfigError as error:
                mistakes.append(str(error))
                continue
        unpacked.append(entry)
    return unpacked


def _finish(given: Layer, mistakes: list[str], notices: list[str]) -> Resolved:
    implied: Layer = {}
    backend = _value(given, "backend")
    ways = [name for name in _PLACES if _value(given, name)]
    if ways[1:] and backend in ("", "attach"):
        mistakes.append("address and scheduler_file each name a scheduler. Keep one.")
    elif ways and not backend:
        implied = {"backend": Given("attach", f"follows from {ways[0]}")}
    elif _value(given, "jobqueue") and (not backend or kind_of(backend) == "batch"):
        from daskrig._spec.jobqueue import import_section

        implied = import_section(given, backend or None, mistakes, notices)
    merged = implied | given
    if not backend and "backend" in implied:
        merged["backend"] = implied["backend"]
    resolved = derive(merged, this_machine(), mistakes)
    refuse(mistakes)
    return resolved._replace(given=given, notices=(*notices, *resolved.notices))
