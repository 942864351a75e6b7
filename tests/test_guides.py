"""Each package's `__init__` says what is in it."""

import ast
import re
from pathlib import Path

import daskrig


def test_every_private_package_names_all_its_modules():
    missing = []
    for guide in Path(daskrig.__file__).parent.glob("_*/**/__init__.py"):
        words = re.findall(r"\w+", guide.read_text())
        assert ast.get_docstring(ast.parse(guide.read_text())), guide
        modules = [path for path in guide.parent.glob("*.py") if path != guide]
        missing += [str(path) for path in modules if path.stem not in words]
    assert missing == []
