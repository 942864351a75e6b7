"""Read one file of profiles. Its settings stay as they were written: `validation` checks them."""

import shlex
from pathlib import Path
from typing import Any

from daskrig._errors import ConfigError
from daskrig._spec.messages import did_you_mean, printable, quoted
from daskrig._spec.settings import SETTINGS, Given, Layer, Profile
from daskrig._spec.validation import canonical
from daskrig._spec.yaml_reader import YamlMapping, read, repeat_notices

# These hold shell lines or code, or choose what is run.
_RUNS_CODE = ("prologue", "directives", "python", "setup", "submit_args", "cancel_args")


class ProfileFile:
    def __init__(self, file: Path, distrust: str) -> None:
        """`distrust` says why the file may not hold code."""
        self.default: Given | None = None
        self.profiles: list[Profile] = []
        self.mistakes: list[str] = []  # outside any profile
        self._file = file
        self._distrust = distrust
        data = read(file)
        if isinstance(data, YamlMapping):
            self._read_top(data)
        elif data is not None:
            raise ConfigError(
                f"{printable(str(file))}, line 1: expected `profiles:`, then a mapping of them."
            )

    def _read_top(self, top: YamlMapping) -> None:
        self.mistakes += top.repeats
        for key, value in top.items():
            if canonical(key) == "default" and isinstance(value, str | None):
                self.default = Given(value.strip(), top.places[key]) if value else None
            elif canonical(key) == "profiles" and isinstance(value, YamlMapping):
                self.mistakes += value.repeats
                for name, body in value.items():
                    self._read_profile(name, body, value.places[name])
            elif canonical(key) != "profiles" or value is not None:
                self.mistakes.append(f"{top.places[key]}: {_misplaced(key, value)}")

    def _read_profile(self, name: str, body: object, place: str) -> None:
        if not isinstance(body, YamlMapping | None):
            self.mistakes.append(
                f"{place}: {quoted(name)} stands where a profile belongs, but holds no "
                "`name: value` settings. Check the indentation, and the space after each colon."
            )
            return
        settings = {}
        parent = None
        mistakes: list[str] = []
        for key, given in self._layer(body, f"profile {name[:80]}", mistakes).items():
            if canonical(key) in ("extend", "inherits", "inherit", "base", "parent"):
                unknown = f"{given.origin}: unknown setting {quoted(key)}. Did you mean 'extends'?"
                mistakes.append(unknown)
            elif canonical(key) != "extends":
                settings[key] = given
            elif isinstance(given.value, str):
                parent = Given(given.value.strip(), given.origin)
            elif given.value is not None:
                mistakes.append(f"{given.origin}: extends: expected the name of one profile.")
        notices = repeat_notices(body)
        self.profiles.append(Profile(name, self._file, settings, parent, mistakes, notices))

    def _layer(self, body: YamlMapping | None, whose: str, mistakes: list[str]) -> Layer:
        """Give each setting of a profile, and of each of its pools, its own origin."""
        body = body or YamlMapping()
        mistakes += body.repeats
        layer = {}
        for key, value in body.items():
            origin = f"{body.places[key]} ({printable(whose)})"
            if canonical(key) == "pools" and isinstance(value, YamlMapping):
                mistakes += value.repeats
                value = value | {
                    pool: self._layer(own, f"{whose}, pool {pool[:80]}", mistakes)
                    for pool, own in value.items()
                    if isinstance(own, YamlMapping)
                }
            elif self._distrust and _runs_code(canonical(key), value):
                mistakes.append(
                    f"{origin}: {canonical(key)}: this would run code as you, from a file that "
                    f"can't be trusted: {self._distrust}. Read it, and then name it: "
                    f"export DASKRIG_CONFIG={printable(shlex.quote(str(self._file)))}"
                )
            layer[key] = Given(value, origin)
        return layer


def _runs_code(name: str, value: Any) -> bool:
    if name == "dask":  # Its preloads are code, and its variables can load some.
        return any(word in str(value).lower() for word in ("preload", "environ"))
    return name in _RUNS_CODE and bool(value)


def _misplaced(key: str, value: Any) -> str:
    name = canonical(key)
    if name == "default":
        return "default: expected the name of a profile. Profiles go under `profiles:`."
    if name == "profiles":
        return "profiles: expected a mapping from names to settings, not a list or text."
    if name == "jobqueue" and isinstance(value, dict):
        return "this is dask-jobqueue's configuration. Keep it in ~/.config/dask, and set jobqueue."
    if name in SETTINGS:
        return f"{name}: a setting belongs in a profile, under `profiles:` and its name."
    advice = did_you_mean(name, ("default", "profiles"))
    return f"unknown key {quoted(key)}.{advice} The top level holds `default` and `profiles`."
