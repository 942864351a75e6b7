"""Send daskrig's own code along with a call, to processes that may not have it."""

import json
import zlib
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

_DRIVER_ONLY = ("_cli", "_observe")


@dataclass(frozen=True)
class Code:
    version: str
    bootstrap: str  # the text of `_attach/bootstrap.py`
    packed: bytes


@cache
def own_code() -> Code:
    package = Path(__file__).parents[1]
    files = {
        f"daskrig/{name.as_posix()}": path.read_text(encoding="utf-8")
        for path in sorted(package.rglob("*.py"))
        if (name := path.relative_to(package)).parts[0].removesuffix(".py") not in _DRIVER_ONLY
    }
    packed = zlib.compress(json.dumps(files).encode(), 3)
    try:
        version = metadata.version("daskrig")
    except metadata.PackageNotFoundError:
        version = f"0+{zlib.crc32(packed):x}"
    return Code(version, files["daskrig/_attach/bootstrap.py"], packed)


@dataclass(frozen=True)
class RemoteObject:
    """Unpickles as the object called `name`, having made daskrig importable."""

    code: Code
    name: str | None  # None: a worker plugin that does nothing more

    def __reduce__(self) -> tuple[Any, ...]:
        # Text, unlike bytecode, also runs on another version of Python, which can then be reported.
        return eval, (
            "(exec(text, scope), scope['load_remote'](*arguments))[1]",
            {
                "text": self.code.bootstrap,
                "scope": {"__name__": "daskrig._attach.bootstrap"},
                "arguments": (self.code.version, self.code.packed, self.name),
            },
        )
