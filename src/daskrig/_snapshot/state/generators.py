"""Random generators whose copies would repeat each other's numbers.

Carrying one is harmless, and only drawing from it is not. So the driver marks them as it pickles,
and the worker compares their states before and after each item.
"""

import ctypes
import pickle
import random
import sys
import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any

from daskrig._errors import ConfigError
from daskrig._plain_data import PlainData
from daskrig._snapshot.code.culprits import name_within
from daskrig._snapshot.state.variables import Reference

_NUMPY_KINDS = ("Generator", "RandomState", "BitGenerator", "SeedSequence")
_MT19937_BYTES = 625 * 4  # its 624 words, and its position among them
_MOST_HELD = 1000
_SHARED_NAMES = {"numpy.random": "np.random", "random": "random", "torch": "torch"}
_FIX = """\
  Give each item a seed of its own, and make the generator inside the function:
    seeds = np.random.SeedSequence(0).spawn(len(items))
    cluster.map(fn, items, seeds)  # and in fn: rng = np.random.default_rng(seed)"""
_TORCHS_FIX = "\n    # or for PyTorch: torch.manual_seed(int(seed.generate_state(1)[0]))"

_arguments = threading.local()  # `shared` has the marked generators of the item that is loading


def is_generator_type(kind: type) -> bool:
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    if any(
        base.__module__.startswith("numpy.random") and base.__name__ in _NUMPY_KINDS
        for base in kind.__mro__
    ):
        return True
    return kind.__name__ == "Generator" and kind.__module__.startswith("torch")


def shared_generator(module: str) -> Any:
    """The generator behind `random.random`, `np.random.rand` or `torch.rand`."""
    __import__(module)
    library = sys.modules[module]
    return library.default_generator if module == "torch" else library.random.__self__


def reference_to(generator: Any) -> Reference | None:
    """SciPy's distributions hold NumPy's shared generator, for example."""
    for module in _SHARED_NAMES:
        if module in sys.modules and generator is shared_generator(module):
            return Reference(shared_generator, (module,))
    return None


def seed_of(generator: Any) -> Any:
    """Another answer than before shows that a shared generator has been seeded since."""
    if hasattr(generator, "initial_seed"):
        return generator.initial_seed()
    return getattr(_bits(generator), "seed_seq", None)


class SeenGenerators:
    """Those in the arguments of earlier items."""

    def __init__(self) -> None:
        self._items: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._held: dict[int, tuple[Any, object]] = {}

    def is_shared(self, generator: Any, item: object) -> bool:
        # NumPy's take no weak references, but each has a lock that does.
        handle = getattr(_bits(generator), "lock", generator)
        try:
            return self._items.setdefault(handle, item) is not item
        except TypeError:  # A `SeedSequence` has no lock either. Holding it keeps its id in use.
            if len(self._held) > _MOST_HELD:
                del self._held[next(iter(self._held))]
            return self._held.setdefault(id(generator), (generator, item))[1] is not item


def marked(pickled: bytes) -> Any:
    """Load a generator that an earlier item had too."""
    generator = pickle.loads(pickled)
    getattr(_arguments, "shared", []).append(generator)
    return generator


def expect_arguments() -> None:
    _arguments.shared = []


class DrawCheck:
    """Raises after an item that has drawn from a generator that is not its alone."""

    def __init__(self, carried: list[Any], seeded: Collection[str], reseeded: Collection[str]):
        self._carried = carried
        self._reseeded = reseeded  # the code calls `seed` on variables of these names
        self._shared = {_SHARED_NAMES[module]: shared_generator(module) for module in seeded}
        if "numpy.random" in seeded:  # With a fresh one, `seed_seq` shows if a library seeds it.
            module = sys.modules["numpy.random"]
            module.set_bit_generator(module.MT19937())
        if "torch" in seeded:
            self._shared["torch"].seed()
        self._seeds = {name: seed_of(each) for name, each in self._shared.items()}

    def run(self, fn: Callable[..., Any], roots: list[tuple[str, Any]], *args: Any) -> Any:
        """`roots` are the named values in which to look for a generator's name."""
        in_arguments = _arguments.shared
        expect_arguments()
        watched = [*self._carried, *in_arguments, *self._shared.values()]
        before = list(map(_state, watched))
        value = fn(*args)
        for generator, state in zip(watched, before, strict=True):
            if _state(generator) != state:
                self._refuse(generator, args, roots, is_argument=generator in in_arguments)
        return value

    def _refuse(
        self, generator: Any, args: tuple[Any, ...], roots: list[tuple[str, Any]], is_argument: bool
    ) -> None:
        for module, shared in self._shared.items():
            if generator is shared:
                if seed_of(shared) != self._seeds[module]:
                    return
                raise ConfigError(
                    f"The function draws from the random generator `{module}`, which the script "
                    "has seeded. Workers can't continue that sequence, so no run would give the "
                    f"same numbers twice.\n{_FIX}{_TORCHS_FIX if module == 'torch' else ''}"
                )
        if is_argument:
            roots = [(f"argument {n}", each) for n, each in enumerate(args, 1)]
        name = name_within(roots, lambda value: _bits(value) is _bits(generator))
        if (name or "").rpartition(".")[2] in self._reseeded or (is_argument and self._reseeded):
            return
        whose = "which several items share" if is_argument else "which it carries"
        raise ConfigError(
            f"The function draws from the random generator `{name or type(generator).__name__}`, "
            f"{whose}. Each copy would draw the same numbers.\n{_FIX}"
        )


def _bits(generator: Any) -> Any:
    """The part that holds the state."""
    if type(generator).__module__.startswith("numpy.random"):
        return getattr(generator, "_bit_generator", generator)
    return generator


def _state(generator: Any) -> Any:
    bits = _bits(generator)
    if isinstance(bits, random.Random):
        return bits.getstate()
    if hasattr(bits, "get_state"):  # PyTorch
        return bits.get_state().numpy().tobytes()
    sequence = getattr(bits, "seed_seq", bits)
    if type(bits).__name__ == "MT19937":  # Its `state` takes far longer than a short item.
        words = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
        return words, getattr(sequence, "n_children_spawned", 0)
    return pickle.dumps(bits.state), getattr(sequence, "n_children_spawned", 0)


class Carried(PlainData):
    """A random generator that is part of the account."""

    generator: Any
