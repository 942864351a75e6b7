"""What real schedulers printed, from tests/backends/batch/captured."""

import re
from pathlib import Path


def captured(file):
    """Yield (heading, command, output, errors, exit code) for each command in a transcript."""
    text = (Path(__file__).parent / "backends" / "batch" / "captured" / f"{file}.txt").read_text()
    for section in text.split("######## "):
        heading = section.partition("\n")[0]
        for command, said, code in re.findall(r"^\$ (.*)\n((?s:.*?))\[rc=(\d+)\]", section, re.M):
            errors = "\n".join(re.findall(r"\[stderr\] ?(.*)", said))
            yield heading, command, re.sub(r"\[stderr\].*\n", "", said), errors, int(code)


def said(file, command, heading=""):
    found = [entry for entry in captured(file) if entry[1] == command and heading in entry[0]]
    return found[0][2]
