"""What a function depends on, though no chain of names in its code leads there.

It may look a global up by a text, use a library that the script has patched or seeded, or rely on
an import that the script has made.
"""

import builtins
import inspect
import random
import re
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any, cast

from daskrig._snapshot.code.bytecode import reads
from daskrig._snapshot.code.script import Script
from daskrig._snapshot.code.user_code import is_importable, is_users, is_users_module
from daskrig._snapshot.driver.findings import Findings
from daskrig._snapshot.state.generators import seed_of, shared_generator
from daskrig._snapshot.state.variables import is_immutable

NAMING_GLOBALS = {"globals", "eval", "exec"}
_UNPICKLING = {"pickle", "_pickle", "cloudpickle", "dill", "joblib", "pandas", "torch"}
_HAVE_ACCESSORS = {"xarray": ("DataArray", "Dataset"), "pandas": ("DataFrame", "Series", "Index")}


def dynamic_globals(fn: types.FunctionType) -> list[str]:
    """The script's globals that a function may name through `globals()` or `eval`."""
    found = reads(fn.__code__)
    namespace = fn.__globals__
    if found.words.isdisjoint(NAMING_GLOBALS):  # Then only a text names them, as in `query`.
        return [name for name in found.globals if name not in found.words and name in namespace]
    texts = [*found.texts, *(namespace.get(name) for name in found.globals)]
    named = {word for text in texts if isinstance(text, str) for word in re.findall(r"\w+", text)}
    return [
        name
        for name, value in sorted(namespace.items())
        if not name.startswith("_") and name not in found.words
        if name in named or is_users(value) or is_immutable(value) or inspect.ismodule(value)
    ]


def patches(found: Findings, script: Script) -> Iterator[tuple[Any, str]]:
    """What the script has put into code that can't be followed, such as a library's."""
    yield from _accessors(found.words, found.texts)
    if "argv" in found.words and "sys" in found.libraries:
        yield sys, "argv"
    for owner, name in script.assigned():
        is_module = isinstance(owner, types.ModuleType)
        module = owner if is_module else sys.modules.get(owner.__module__)
        if module is None or name.startswith("__"):
            continue
        if module is builtins:
            is_used = name in found.words and name != "print"  # Workers forward their own.
        elif is_users_module(module):
            # What an item unpickles from a file may belong to any of the user's modules.
            loads = found.words & {"load", "loads", "read_pickle"}
            is_used = bool(loads and found.libraries & _UNPICKLING) and is_importable(module)
        else:
            is_used = module is not sys and module.__name__.partition(".")[0] in found.libraries
        if is_used:
            yield owner, name


def subclasses(found: Findings) -> list[type]:
    """Code that asks for them finds them without naming them."""
    classes = found.classes if "__subclasses__" in found.words else ()
    return [each for cls in classes for each in cast(Any, type).__subclasses__(cls)]


def _accessors(words: set[str], texts: set[str]) -> Iterator[tuple[type, str]]:
    """Attributes such as `array.rio`, which an import in the script has added to a library."""
    for library, names in _HAVE_ACCESSORS.items():
        for name in names if library in sys.modules else ():
            cls: Any = getattr(sys.modules[library], name, object)  # It may be half imported.
            for word in sorted(filter(vars(cls).__contains__, words | texts)):
                added = getattr(vars(cls)[word], "_accessor", None)
                if added and not added.__module__.startswith(f"{library}."):
                    yield cls, word


def seeded_by_script(found: Findings, script: Script) -> Iterator[str]:
    """The modules whose shared generator the script has seeded, and the code may draw from."""
    words = found.words
    # `np.random.seed` drops the sequence that the generator began with. But a library may have
    # called it, and then the script's author expects no particular numbers.
    is_seeded = "numpy.random" in sys.modules and seed_of(shared_generator("numpy.random")) is None
    if is_seeded and "set_state" not in words and _mentions_seeds(script, script.main.words):
        yield "numpy.random"
    # Python's keeps no such trace, so the code must show it.
    may_draw = "random" in found.libraries and "seed" not in words and "setstate" not in words
    if may_draw and _mentions_seeds(script) and script.calls(random.seed):
        yield "random"
    # PyTorch begins with a seed of over 50 bits. Those that people choose are mostly shorter.
    torch: Any = sys.modules.get("torch")
    may_draw = torch and "torch" in found.libraries and "set_rng_state" not in words
    if may_draw and _mentions_seeds(script, script.main.words):
        is_short = torch.initial_seed() < 2**32
        if is_short or script.calls(torch.manual_seed):
            yield "torch"


def imports_for_effects(script: Script) -> tuple[str, ...]:
    """`import hdf5plugin`, in a script that never names it again."""
    main = vars(sys.modules["__main__"])
    return tuple(
        name
        for name, package in script.main.unused_imports
        if name in sys.modules and main.get(package) is sys.modules[package]
        if not is_users_module(main[package])
    )


def _mentions_seeds(script: Script, words: Collection[str] = ()) -> bool:
    running = (word for _, code in script.running for word in code.co_names)
    return "seed" in " ".join([*words, *running])
