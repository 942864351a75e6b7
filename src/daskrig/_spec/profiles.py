"""Find the files of profiles, and follow `extends`."""

import os
import stat
from pathlib import Path

from daskrig._errors import ConfigError
from daskrig._spec.messages import did_you_mean, printable, quoted
from daskrig._spec.settings import Given, Layer, Profile
from daskrig._spec.validation import check
from daskrig._spec.values import BACKENDS

_FILE_NAMES = ("daskrig.yaml", "daskrig.yml")
# These may name files and variables that exist only where their own profile is used.
_SITE_BOUND = ("setup", "runs_dir", "scheduler_file")

# The LSF cluster of the Janelia Research Campus, which grants 15 GB with each core.
_JANELIA = {
    "backend": "lsf",
    "memory": "15GB",
    "walltime": "3h59m",
    "rate": 0.07,
    "scratch": "/scratch/$USER",
    "cancel_args": ["-d"],
    "dask": {"distributed.comm.timeouts.connect": "180s", "distributed.comm.timeouts.tcp": "360s"},
}
_BUILT_IN = Profile(
    "janelia",
    None,
    {name: Given(value, "daskrig's own profile janelia") for name, value in _JANELIA.items()},
)


class Profiles:
    """The profiles of several files, then daskrig's own. Of two with a name, the first holds."""

    def __init__(self, files: dict[Path, str], searched: list[str]) -> None:
        """With each file comes the reason, if any, why it may not hold code."""
        self.searched = searched
        self.default: Given | None = None  # the default target's name
        self.mistakes: list[str] = []  # in the files' layout, outside any profile
        self._by_name: dict[str, list[Profile]] = {}
        for file, distrust in files.items():
            from daskrig._spec.profile_file import ProfileFile  # Only now is YAML needed.

            found = ProfileFile(file, distrust)
            self.default = self.default or found.default
            self.mistakes += found.mistakes
            for profile in found.profiles:
                self._by_name.setdefault(profile.name.lower(), []).append(profile)
        self.own_names = [same[0].name for same in self._by_name.values()]  # without daskrig's
        self._by_name.setdefault(_BUILT_IN.name, []).append(_BUILT_IN)
        self.names = sorted(same[0].name for same in self._by_name.values())

    def find(self, name: str) -> Profile | None:
        return next(iter(self._by_name.get(name.lower(), ())), None)

    def settings(self, profile: Profile | None, mistakes: list[str], notices: list[str]) -> Layer:
        """Merge a profile with those it extends. Mistakes in its neighbours don't stop a run."""
        found = list(self.mistakes)
        chain = self._chain(profile, found)
        given: Layer = {}
        for link in reversed(chain):
            found += link.mistakes
            notices += [notice for notice in link.notices if notice not in notices]
            given |= check(link.settings, found)
        elsewhere: list[str] = []
        used = set(map(id, chain))
        for other in (other for same in self._by_name.values() for other in same):
            if profile and other.file == profile.file and id(other) not in used:
                elsewhere += other.mistakes
                check(other.settings, elsewhere, skip=_SITE_BOUND)
        if found:
            mistakes += found + elsewhere
        elif elsewhere:
            more = f" (and {len(elsewhere) - 1} more)" if len(elsewhere) > 1 else ""
            notices.append(f"A profile that is not in use has a mistake{more}: {elsewhere[0]}")
        return given

    def _chain(self, profile: Profile | None, mistakes: list[str]) -> list[Profile]:
        chain: list[Profile] = []
        seen = set()
        while profile:
            chain.append(profile)
            seen.add(id(profile))
            if not profile.parent:
                break
            name, origin = profile.parent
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
        same = self._by_name[name.lower()]
        return next(iter(same[same.index(child) + 1 :]), child)


def _distrust(file: Path) -> str:
    """Say why somebody other than the user or an administrator may have written this file."""
    if {file.stat().st_uid, file.lstat().st_uid} - {os.getuid(), 0}:
        return "it belongs to another user"
    return "anyone can write it" if file.stat().st_mode & stat.S_IWOTH else ""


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
    import platformdirs  # not above: see the package's docstring

    named = os.path.expanduser(os.environ.get("DASKRIG_CONFIG", "").strip())
    site = platformdirs.site_config_dir("daskrig", multipath=True).split(os.pathsep)
    folders = [here, platformdirs.user_config_dir("daskrig"), *site]
    files = [_named_file(named) if named else None, *map(_file_in, folders)]
    searched = [os.path.join(folder, _FILE_NAMES[0]) for folder in folders]
    # The current folder may be one of the others, and a file must count once.
    unique = {file.resolve(): file for file in files if file}
    chosen = {file.resolve() for file in [files[0], *files[2:]] if file}  # by the user or the site
    distrusts = {file: "" if real in chosen else _distrust(file) for real, file in unique.items()}
    return Profiles(distrusts, [named or "$DASKRIG_CONFIG (not set)", *searched])
