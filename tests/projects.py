"""Run a user's project, a script with modules and files beside it, in this process."""

import contextlib
import importlib
import linecache
import os
import re
import runpy
import sys
import textwrap
from unittest import mock

PREAMBLE = """\
import dataclasses, enum, functools, importlib, os, pathlib, sys, threading, time, warnings
import numpy as np, pytest, daskrig
"""


def side_of(text, side):
    """Each «before|after» is one edit."""
    return re.sub(r"«(.*?)\|(.*?)»", lambda edit: edit[side + 1], text, flags=re.DOTALL)


def write_project(folder, text):
    """What follows a line such as "# lib.py" is a file beside the script. Unchanged ones stay."""
    script, *rest = re.split(r"^# ([\w/]+\.\w+)\n", textwrap.dedent(text), flags=re.MULTILINE)
    files = {"script.py": PREAMBLE + script, **dict(zip(rest[::2], rest[1::2], strict=True))}
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or path.read_text() != content:
            rewrite(path, content)


def rewrite(path, content):
    """Python and checkpoints go by a file's time, which may be coarser than a test is quick."""
    before = os.stat(path).st_mtime if os.path.exists(path) else None
    with open(path, "w") as file:
        file.write(content)
    if before is not None:
        os.utime(path, (before + 2, before + 2))
    importlib.invalidate_caches()


@contextlib.contextmanager
def inside(folder):
    """As in a new process there: its modules and variables are gone afterwards."""
    with (
        contextlib.chdir(folder),
        mock.patch.dict(os.environ),
        mock.patch.object(sys, "path", [str(folder), *sys.path]),
    ):
        importlib.invalidate_caches()
        linecache.clearcache()
        try:
            yield
        finally:
            for name, module in list(sys.modules.items()):
                names = getattr(module, "__dict__", {})
                place = names.get("__file__") or names.get("__path__")
                if str(folder) in str(place):
                    del sys.modules[name]


def run_project(folder, text, **given):
    """Return the script's globals."""
    write_project(folder, text)
    with inside(folder):
        return runpy.run_path("script.py", {"rewrite": rewrite, **given}, "__main__")
