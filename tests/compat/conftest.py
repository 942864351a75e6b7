"""`@pytest.mark.real("cars")` runs a test in a new process, in that package's environment."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from sites import desk  # noqa: F401

ROOT = Path(os.environ.get("COMPAT_ENVIRONMENTS", "/var/tmp/daskrig-compat"))


def pytest_configure(config):
    config.addinivalue_line("markers", "real(name): runs in the environment of a real package")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    mark = pyfuncitem.get_closest_marker("real")
    if mark is None or Path(sys.prefix).resolve() == (place := ROOT / mark.args[0]).resolve():
        return None
    if not (place / "built").exists():
        message = f"{place} is missing; build it with tests/compat/environments.sh"
        if os.environ.get("CI") == "true":
            pytest.fail(message, pytrace=False)
        pytest.skip(message)
    scratch = pyfuncitem.funcargs["tmp_path"] / "inner"
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={scratch}", "--tb=short"]
    variables = {name: v for name, v in os.environ.items() if not name.startswith("PYTEST_")}
    # The environments are installed without bytecode, since little of them is ever imported.
    variables |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(ROOT / "bytecode")}
    # Another checkout may have built the environment.
    variables["PYTHONPATH"] = str(pyfuncitem.config.rootpath / "src")
    done = subprocess.run(
        [place / "bin" / "python", "-m", "pytest", *options, pyfuncitem.nodeid],
        cwd=pyfuncitem.config.rootpath,
        env=variables,
        capture_output=True,
        text=True,
    )
    if done.returncode or "1 passed" not in done.stdout:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
    return True


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Work in an empty folder, with an empty home, on loopback."""
    (home := tmp_path / "home").mkdir()
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("MPLCONFIGDIR", str(ROOT / "matplotlib"))
    monkeypatch.setenv("DASKRIG_INTERFACE", "lo")
    monkeypatch.setenv("DASKRIG_RUNS_DIR", str(tmp_path / "runs"))


@pytest.fixture
def runs(tmp_path):
    """A function that lists the folders of this test's runs."""
    return lambda: sorted(path for path in (tmp_path / "runs").glob("*") if path.is_dir())
