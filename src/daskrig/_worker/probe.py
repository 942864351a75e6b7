"""Describe a node for `daskrig doctor`: `python -c SOURCE QUESTIONS SCRATCH`.

It runs where daskrig may be missing and Python may be old, so it uses only the standard library
and old syntax, and its annotations are strings. It connects only to the doctor's own listeners.
"""
# ruff: noqa: UP031

import json
import os
import socket
import sys
import tempfile
import threading
from importlib.util import find_spec
from typing import Any

ANSWER = "daskrig-probe: "
CONNECT_SECONDS = 5


def versions(packages: "list[str]") -> "dict[str, str]":
    found = {"Python": ".".join(map(str, sys.version_info[:3]))}
    for package in packages:
        try:
            from importlib import metadata

            found[package] = metadata.version(package)
        except ImportError:
            pass
    return found


def folder_state(path: str, create: bool = False) -> str:
    try:
        if create:
            os.makedirs(path, exist_ok=True)
        elif not os.path.isdir(path):
            return "missing"
        with tempfile.TemporaryFile(dir=path) as file:
            os.write(file.fileno(), b"?")
    except OSError as error:
        return str(error.strerror)
    return ""


def route_state(address: str, port: int, driver: str) -> str:
    """Say why the driver can't be reached at this address, if it can't."""
    try:
        with socket.socket() as own:
            own.bind((address, 0))
        if socket.gethostname() != driver:  # as a container bridge, which every machine has
            return "the node has that address itself"
    except OSError:
        pass
    try:
        socket.create_connection((address, port), CONNECT_SECONDS).close()
    except OSError as error:
        return error.strerror or str(error)
    return ""


def routes(questions: "dict[str, Any]") -> "dict[str, str]":
    """Try the chosen interface, and the others only if that fails."""
    found = {}

    def attempt(name: str) -> None:
        address, port = questions["listeners"][name]
        found[name] = route_state(address, port, questions["driver"])

    if questions["chosen"] in questions["listeners"]:
        attempt(questions["chosen"])
    if found.get(questions["chosen"]) != "":
        others = [name for name in questions["listeners"] if name not in found]
        threads = [threading.Thread(target=attempt, args=[name]) for name in others]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    return found


def main(questions: "dict[str, Any]", scratch: str) -> None:
    scratch = scratch or tempfile.gettempdir()
    answer = {
        "host": socket.gethostname(),
        "python": sys.executable,
        "missing": [name for name in ("daskrig", "distributed") if not find_spec(name)],
        "versions": versions(questions["packages"]),
        "runs": folder_state(questions["runs"]),
        "folder": folder_state(questions["folder"]),
        "scratch": [scratch, folder_state(scratch, create=True)],
        "routes": routes(questions),
    }
    print("\n%s%s" % (ANSWER, json.dumps(answer)), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
