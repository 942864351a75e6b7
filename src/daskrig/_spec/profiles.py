"""Find the files of profiles, and follow `extends`."""

import itertools
import os
import shlex
import stat
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import platformdirs

from daskrig._errors import ConfigError
from daskrig._spec.messages import did_you_mean, printable, quoted
from daskrig._spec.settings import SETTINGS, Given, Layer
from daskrig._spec.validation import canonical, check
from daskrig._spec.values import BACKENDS

if TYPE_CHECKING:
    from daskrig._spec.yaml_reader import Table

_FILE_NAMES = ("daskrig.yaml", "daskrig.yml")
_BUILTIN = Path(__file__).with_name("builtin_profiles.yaml")
# These may name files and variables that exist only where their own profile is used.
_SITE_BOUND = ("setup", "runs_dir", "scheduler_file")
# These hold shell lines or code, or choose what is run.
_RUNS_CODE = ("prologue", "directives", "python", "setup", "submit_args", "cancel_args")


class Profile(NamedTuple):
    name: str
    file: Path
    settings: Layer  # as written
    parent: Given | None  # the name that `extends` gives
    mistakes: list[str]


class Profiles:
    """The profiles of several files. Of two with one name, the one added first holds."""

    def __init__(self, searched: list[str]) -> None:
        self.searched = searched
        self.default: Given | None = None  # the default target's name
        self.mistakes: list[str] = []  # in the files' layout, outside any profile
        self._by_name: dict[str, list[Profile]] = {}
        self._has_builtin = False

    @property
    def names(self) -> list[str]:
        self._add_builtin()
        return sorted(same[0].name for same in self._by_name.values())

    @property
    def own_names(self) -> list[str]:
        """Without daskrig's own."""
        return [same[0].name for same in self._by_name.values() if same[0].file != _BUILTIN]

    def find(self, name: str) -> Profile | None:
        if name.lower() not in self._by_name and name.lower() not in BACKENDS:
            self._add_builtin()
        return next(iter(self._by_name.get(name.lower(), ())), None)

    def settings(self, profile: Profile | None, mistakes: list[str], notices: list[str]) -> Layer:
        """Merge a profile with those it extends. Mistakes in its neighbours don't stop a run."""
        found = list(self.mistakes)
        chain = self._chain(profile, found)
        given: Layer = {}
        for link in reversed(chain):
            found += link.mistakes
            given |= check(link.settings, found)
        elsewhere = self._neighbours_mistakes(chain)
        if found:
            mistakes += found + elsewhere
        elif elsewhere:
            more = f" (and {len(elsewhere) - 1} more)" if len(elsewhere) > 1 else ""
            notices.append(f"A profile that is not in use has a mistake{more}: {elsewhere[0]}")
        return given

    def _neighbours_mistakes(self, chain: list[Profile]) -> list[str]:
        """Check the other profiles in the file of the one in use."""
        mistakes: list[str] = []
        used = {(link.file, link.name) for link in chain}
        for other in itertools.chain(*self._by_name.values()):
            if chain and other.file == chain[0].file and (other.file, other.name) not in used:
                mistakes += other.mistakes
                check(_without_site_bound(other.settings), mistakes)
        return mistakes

    def _chain(self, profile: Profile | None, mistakes: list[str]) -> list[Profile]:
        chain: list[Profile] = []
        seen = set()
        while profile:
            chain.append(profile)
            seen.add(id(profile))
            if not profile.parent:
                break
            name = str(profile.parent.value).strip()
            origin = profile.parent.origin
            profile = self._parent(profile, name)
            if profile is None and name.lower() in BACKENDS:
                mistakes.append(f"{origin}: extends: for a back end, write `backend: {name}`.")
            elif profile is None:
                advice = did_you_mean(name, set(self.names) - {chain[-1].name})
                advice = advice or " Define it, or remove `extends`."
                mistakes.append(f"{origin}: extends: there is no profile {quoted(name)}.{advice}")
            elif id(profile) in seen:
                circle = printable(" -> ".join(link.name for link in [*chain[-20:], profile]))
                mistakes.append(f"{origin}: extends: this is a cycle: {circle}. Remove one link.")
                break
        return chain

    def _parent(self, child: Profile, name: str) -> Profile | None:
        if name.lower() != child.name.lower():
            return self.find(name)
        # A profile may extend the one that it hides, such as the site's.
        self._add_builtin()
        same = self._by_name[name.lower()]
        return next(iter(same[same.index(child) + 1 :]), child)

    def _add_builtin(self) -> None:
        """Put off until needed, so that a run without profiles doesn't wait for YAML."""
        if not self._has_builtin:
            self._has_builtin = True
            self.add(_BUILTIN)

    def add(self, file: Path, distrust: str = "") -> None:
        """`distrust` says why the file may not hold code."""
        from daskrig._spec.yaml_reader import Table, read

        data = read(file)
        if data is None:
            return
        if not isinstance(data, Table):
            raise ConfigError(f"{_place(file, 1)}: expected `profiles:`, then a mapping of them.")
        self.mistakes += _repeats(data, file)
        for key, value in data.items():
            place = _place(file, data.lines[key])
            if canonical(key) == "default" and isinstance(value, str | None):
                if value and not self.default:
                    self.default = Given(value.strip(), place)
            elif canonical(key) == "profiles" and isinstance(value, Table):
                self._add_profiles(value, file, distrust)
            elif canonical(key) != "profiles" or value is not None:
                self.mistakes.append(f"{place}: {_misplaced(key, value)}")

    def _add_profiles(self, table: "Table", file: Path, distrust: str) -> None:
        from daskrig._spec.yaml_reader import Table

        self.mistakes += _repeats(table, file)
        for name, body in table.items():
            if isinstance(body, Table | None):
                profile = _profile(name, body or Table(), file)
                if distrust:
                    profile.mistakes.extend(_refusals(profile, distrust))
                self._by_name.setdefault(name.lower(), []).append(profile)
            else:
                self.mistakes.append(
                    f"{_place(file, table.lines[name])}: {quoted(name)} stands where a profile "
                    "belongs, but holds no `name: value` settings. Check the indentation, and the "
                    "space after each colon."
                )


def _without_site_bound(settings: Layer) -> Layer:
    kept = {key: given for key, given in settings.items() if canonical(key) not in _SITE_BOUND}
    for key, given in kept.items():
        if pools := _pools_in(key, given):
            cut = {name: _without_site_bound(layer) for name, layer in pools.items()}
            kept[key] = Given(given.value | cut, given.origin)
    return kept


def _pools_in(key: str, given: Given) -> dict[str, Layer]:
    """The pools that a profile's entry holds, as far as they have the shape of pools."""
    if canonical(key) != "pools" or not isinstance(given.value, dict):
        return {}
    return {name: layer for name, layer in given.value.items() if isinstance(layer, dict)}


def _with_lines(pools: Any, profile: str, file: Path, mistakes: list[str]) -> Any:
    """Give each setting of each pool its own origin."""
    from daskrig._spec.yaml_reader import Table

    if not isinstance(pools, Table):
        return pools
    mistakes += _repeats(pools, file)
    found = dict(pools)
    for name, body in pools.items():
        if isinstance(body, Table):
            mistakes += _repeats(body, file)
            where = printable(f"(profile {profile[:80]}, pool {name[:80]})")
            found[name] = {
                key: Given(value, f"{_place(file, body.lines[key])} {where}")
                for key, value in body.items()
            }
    return found


def _profile(name: str, body: "Table", file: Path) -> Profile:
    settings = {}
    parent = None
    mistakes = _repeats(body, file)
    for key, value in body.items():
        origin = f"{_place(file, body.lines[key])} (profile {printable(name[:80])})"
        if file == _BUILTIN:
            origin = f"daskrig's own profile {name}"
        if canonical(key) in ("extend", "inherits", "inherit", "base", "parent"):
            mistakes.append(f"{origin}: unknown setting {quoted(key)}. Did you mean 'extends'?")
        elif canonical(key) == "pools":
            settings[key] = Given(_with_lines(value, name, file, mistakes), origin)
        elif canonical(key) != "extends":
            settings[key] = Given(value, origin)
        elif isinstance(value, str):
            parent = Given(value, origin)
        elif value is not None:
            mistakes.append(f"{origin}: extends: expected the name of one profile.")
    return Profile(name, file, settings, parent, mistakes)


def _distrust(file: Path) -> str:
    """Say why somebody other than the user or an administrator may have written this file."""
    if {file.stat().st_uid, file.lstat().st_uid} - {os.getuid(), 0}:
        return "it belongs to another user"
    return "anyone can write it" if file.stat().st_mode & stat.S_IWOTH else ""


def _refusals(profile: Profile, distrust: str) -> list[str]:
    def runs_code(name: str, value: Any) -> bool:
        if name == "dask":  # Its preloads are code, and its variables can load some.
            return any(word in str(value).lower() for word in ("preload", "environ"))
        return name in _RUNS_CODE and bool(value)

    entries = list(profile.settings.items())
    for key, given in profile.settings.items():
        for layer in _pools_in(key, given).values():
            entries += layer.items()
    return [
        f"{given.origin}: {canonical(key)}: this would run code as you, from a file that can't be "
        f"trusted: {distrust}. Read it, and then name it: "
        f"export DASKRIG_CONFIG={printable(shlex.quote(str(profile.file)))}"
        for key, given in entries
        if runs_code(canonical(key), given.value)
    ]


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


def _repeats(table: "Table", file: Path) -> list[str]:
    """Name the keys that came twice, also in another letter case."""
    repeats = list(table.repeats)
    seen: dict[str, int] = {}
    for key, line in table.lines.items():
        if key.lower() in seen:
            repeats.append((key, seen[key.lower()]))
        seen[key.lower()] = line
    return [
        f"{_place(file, table.lines[key])}: {quoted(key)} is also given on line {line}. Keep one."
        for key, line in repeats
    ]


def _place(file: Path, line: int) -> str:
    return f"{printable(str(file))}, line {line}"


def _file_in(folder: str) -> Path | None:
    paths = (os.path.join(folder, name) for name in _FILE_NAMES)
    files = [Path(path).absolute() for path in paths if os.path.isfile(path)]
    if len(files) > 1 and not files[0].samefile(files[1]):
        raise ConfigError(f"Both {files[0]} and {files[1].name} exist. Keep one.")
    return files[0] if files else None


def _named_file(path: str) -> Path:
    file = _file_in(path) if os.path.isdir(path) else Path(path).absolute()
    if file is None or not os.path.exists(file):
        raise ConfigError(
            f"$DASKRIG_CONFIG names {printable(path)}, which is neither a file nor a folder with "
            "a daskrig.yaml. Correct it, or unset it."
        )
    return file


def read_profiles(here: str = os.curdir) -> Profiles:
    named = os.path.expanduser(os.environ.get("DASKRIG_CONFIG", "").strip())
    site = platformdirs.site_config_dir("daskrig", multipath=True).split(os.pathsep)
    folders = [here, platformdirs.user_config_dir("daskrig"), *site]
    files = [_named_file(named) if named else None, *map(_file_in, folders)]
    searched = [os.path.join(folder, _FILE_NAMES[0]) for folder in folders]
    profiles = Profiles([named or "$DASKRIG_CONFIG (not set)", *searched])
    # The current folder may be one of the others, and a file must count once.
    chosen = {file.resolve() for file in [files[0], *files[2:]] if file}  # by the user or the site
    for real, file in {file.resolve(): file for file in files if file}.items():
        profiles.add(file, "" if real in chosen else _distrust(file))
    return profiles
