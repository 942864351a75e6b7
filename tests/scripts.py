"""Run a user's script in a process of its own."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager

import psutil


@contextmanager
def started(folder, source, *args, **options):
    """Yield the running script. Whatever it leaves is killed afterwards."""
    (folder / "script.py").write_text(textwrap.dedent(source))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "script.py", *map(str, args)]
    with psutil.Popen(command, cwd=folder, text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def run(folder, source, *args, typed=None, **options):
    """Return what a script that succeeds prints on its two streams."""
    with started(folder, source, *args, **options) as process:
        out, err = process.communicate(typed, timeout=150)
    assert process.returncode == 0, out + err
    return out, err
