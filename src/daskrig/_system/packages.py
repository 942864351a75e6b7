"""The versions of installed packages."""

import re
from importlib import metadata

_VERSION = re.compile(r"^Version: *(\S+)$", re.MULTILINE)


def installed_version(name: str) -> str:
    """As `importlib.metadata.version`, which takes milliseconds to parse the whole description."""
    package = metadata.distribution(name)
    headers = (package.read_text("METADATA") or "").partition("\n\n")[0]
    found = _VERSION.search(headers)
    return found[1] if found else package.version
