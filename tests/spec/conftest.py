import os
import textwrap

import pytest

from daskrig._spec import sources, spec
from daskrig._spec.machine import Machine


@pytest.fixture(autouse=True)
def _alone(tmp_path, monkeypatch):
    """An empty folder and home, on a machine of 8 cores and 16 GiB."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "site"))
    for name in [name for name in os.environ if name.startswith(("DASKRIG_", "DASK_JOBQUEUE"))]:
        monkeypatch.delenv(name)
    for module in (sources, spec):
        monkeypatch.setattr(module, "this_machine", lambda: Machine(8, 16 * 2**30))


@pytest.fixture
def write(tmp_path):
    def write(content, name="daskrig.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        is_text = isinstance(content, str)
        path.write_bytes(textwrap.dedent(content).lstrip("\n").encode() if is_text else content)
        return path

    return write


@pytest.fixture
def refusal():
    """The message with which `Spec.load` refuses these arguments."""
    from daskrig import ConfigError, Spec

    def refusal(*target, **settings):
        with pytest.raises(ConfigError) as caught:
            Spec.load(*target, **settings)
        return str(caught.value)

    return refusal
