"""`@pytest.mark.service("slurm")` gives a test the environment of a service in tests/services.

The services are shared, with other test processes too: a test looks only at its own jobs, and
never stops a daemon. Fixtures wider than one test can use `service_environment`.
"""

import functools
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(os.environ.get("SCHED_STATE", "/var/tmp/daskrig-sched"))

# A shell command that succeeds only while the service answers.
PROBES = {
    "slurm": "sinfo",
    "strict": "sinfo",
    "torque": "sinfo && qstat -Q",  # plain `qstat` fails while Slurm knows no job
    "sge": "qstat",
    "htcondor": "condor_q && command -v user-python",
    "gateway": 'curl -fs --noproxy "*" "$DASK_GATEWAY__ADDRESS/api/health"',
    "ssh": 'ssh -n -F "$TEST_SSH_CONFIG" -o BatchMode=yes 127.0.0.1 true',
}


def _environment_after(script, *args):
    command = ["bash", "-c", f"{{ {script}; }} >&2 && env -0", "bash", *args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, check=True)
    return dict(entry.split("=", 1) for entry in done.stdout.split("\0") if entry)


@functools.cache
def _probe(name):
    """Return the variables that the service's env.sh sets, or why it can't be used."""
    try:
        before = _environment_after(":")
        after = _environment_after(f'source "$1" && {PROBES[name]}', ROOT / name / "env.sh")
    except subprocess.SubprocessError as error:
        return str(error.stderr or error).strip()
    return {key: value for key, value in after.items() if before.get(key) != value}


def service_environment(name):
    """Return the variables that point at a service. Without it, skip; in CI, fail."""
    found = _probe(name)
    if isinstance(found, str):
        message = f"{name} is not running; start it with tests/services/up.sh ({found})"
        if os.environ.get("CI") == "true":
            pytest.fail(message, pytrace=False)
        pytest.skip(message)
    return found


@pytest.fixture(autouse=True)
def _services(request):
    with pytest.MonkeyPatch.context() as patch:
        for mark in request.node.iter_markers("service"):
            for name, value in service_environment(*mark.args).items():
                patch.setenv(name, value)
        yield
