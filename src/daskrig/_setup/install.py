"""Install packages into a private folder.

pip runs in a virtual environment that can see the worker's packages. So it adds only what is
missing, and will not uninstall anything outside. `--target` would bring a second NumPy.
"""

import http.client
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import urllib.parse
import urllib.request
import venv
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from daskrig._errors import ConfigError
from daskrig._setup import archives
from daskrig._setup.context import StepContext, StepProblem
from daskrig._spec.steps import without_logins
from daskrig._units import time_text

_MOST_SECONDS = 3600
_ARCHIVE_URL = re.compile(
    r"(?<![^\s@])https?://[^\s@]+/([^/\s?#]+\.(?:zip|whl))(\?[^\s#]*)?(?![^\s#])"
)
_ELSEWHERE = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_USER", "PIP_PYTHON", "PYTHONPATH")


@dataclass(frozen=True)
class PipInstall:
    requirements: tuple[str, ...] = field(repr=False)
    files: dict[str, str]  # the names of the driver's archives, by their keys in the scheduler

    def apply(self, context: StepContext) -> None:
        folder = context.node.once(context.key, lambda folder: self._fill(folder, context))
        packages = _packages(folder)
        if stale := context.make_importable(packages):
            raise StepProblem(
                f"It needs another version of {', '.join(stale)}, which the worker has already "
                "imported. Install that version in the workers' environment, or leave it unpinned."
            )
        before = list(sys.path)
        site.addsitedir(str(packages))
        for entry in set(sys.path) - set(before):  # named by a .pth file
            sys.path.remove(entry)
            context.make_importable(Path(entry), first=False)
        search = os.environ.get("PATH", os.defpath)
        context.set_variables({"PATH": f"{search}{os.pathsep}{folder / 'bin'}"})

    def _fill(self, folder: Path, context: StepContext) -> None:
        has_pip = find_spec("pip") is not None
        try:
            venv.create(folder, symlinks=True, with_pip=not has_pip)
        except (subprocess.SubprocessError, SystemExit):
            raise StepProblem(
                f"{sys.executable} has no pip. Install pip in the workers' environment."
            ) from None
        packages = _packages(folder)
        work = folder / "work"
        for name in () if has_pip else ("setuptools", "pkg_resources", "_distutils_hack"):
            shutil.rmtree(packages / name, ignore_errors=True)  # ensurepip's, before Python 3.12
            (packages / "distutils-precedence.pth").unlink(missing_ok=True)
        # pip hides whatever this file names from a build, so it must not name Python's library.
        library = os.path.dirname(os.__file__)
        visible = [
            os.path.abspath(entry)
            for entry in sys.path
            if os.path.isdir(entry) and entry != library and not entry.endswith("lib-dynload")
        ]
        (packages / "worker.pth").write_text("".join(f"{entry}\n" for entry in visible))
        work.mkdir()
        lines = [_downloaded(line, work / str(n)) for n, line in enumerate(self.requirements)]
        for key, name in self.files.items():
            (work / key).mkdir()
            with open(work / key / name, "wb") as file:
                file.writelines(context.fetch(key))
            lines.append((work / key / name).as_uri())
        # In a file, because a URL may hold a password, and command lines are public.
        (work / "requirements.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
        _run_pip(folder, work)
        shutil.rmtree(work, ignore_errors=True)


def _packages(folder: Path) -> Path:
    places = {"base": str(folder), "platbase": str(folder)}
    return Path(sysconfig.get_path("purelib", "venv", places))


def _downloaded(line: str, folder: Path) -> str:
    """Fetch and check a line's zip or wheel, if it has one: pip would unpack any size."""
    if line.startswith("-") or not (found := _ARCHIVE_URL.search(line)):
        return line
    name = os.path.basename(urllib.parse.unquote(found[1]))
    folder.mkdir()
    try:
        # pip may know a login or a certificate that we don't, and explains failures well.
        with suppress(OSError, http.client.HTTPException):
            with urllib.request.urlopen(found[0], timeout=60) as reply:
                archives.check_size(name, reply.length or 0)
                with open(folder / name, "wb") as file:
                    while piece := reply.read(2**20):
                        file.write(piece)
                        archives.check_size(name, file.tell())
            archives.check_file(name, folder / name)
            return line.replace(found[0], (folder / name).as_uri())
    except ConfigError as error:
        raise StepProblem(str(error)) from None
    return line


def _run_pip(folder: Path, work: Path) -> None:
    command = [str(folder / "bin" / "python"), "-P", "-m", "pip", "install", "--no-user"]
    command += ["--no-input", "--no-cache-dir", "--disable-pip-version-check"]
    # A `target` or `prefix` in the user's configuration must not lead it anywhere else.
    command += ["--prefix", str(folder), "-r", str(work / "requirements.txt")]
    variables = {name: value for name, value in os.environ.items() if name not in _ELSEWHERE}
    try:
        done = subprocess.run(
            command,
            env={**variables, "TMPDIR": str(work)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_MOST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise StepProblem(
            f"pip had not finished after {time_text(_MOST_SECONDS)}. Give `Install` built wheels, "
            "or install the packages in the workers' environment."
        ) from None
    if done.returncode:
        tail = "\n  ".join(done.stdout.decode(errors="replace").strip().splitlines()[-20:])
        raise StepProblem(
            f"pip ended with exit code {done.returncode}:\n  {without_logins(tail)}\n"
            "Check the requirement. If the nodes have no network, give `Install` a wheel's path."
        )
