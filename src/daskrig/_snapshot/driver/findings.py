"""What `Reach` has found out about the code of a call."""

import copy
import pickle
import sys
from dataclasses import dataclass, field
from typing import Any

from daskrig._snapshot.code.bytecode import Traits
from daskrig._snapshot.code.sources import Source, source_of


@dataclass(eq=False, repr=False)
class Findings(Traits):
    """What is known of all the code that has been met."""

    sources: dict[str, Source] = field(default_factory=dict)
    libraries: set[str] = field(default_factory=set)
    cached_names: set[str] = field(default_factory=set)
    caches: set[str] = field(default_factory=set)  # names of globals and cells
    classes: list[type] = field(default_factory=list)
    sent_classes: set[type] = field(default_factory=set)  # those of them that go by value
    # The modules' variables that were read. `None` stands for all of one module's.
    places: list[tuple[dict[str, Any], str | None]] = field(default_factory=list)
    unimported: set[str] = field(default_factory=set)  # modules that only items may import
    # The script's globals that the account has, each with the id of the dict that it is in.
    sent_globals: set[tuple[int, str]] = field(default_factory=set)
    compared: dict[int, tuple[str, Any]] = field(default_factory=dict)  # see `compared`
    changes_state: bool = False  # so an item may see what an earlier one has left
    hands_on_variable: bool = False  # a mutable one, which may so get another name
    has_function_items: bool = False  # that go by value
    has_shared_generators: bool = False  # in the arguments

    @property
    def follows_containers(self) -> bool:
        """Whether the code could tell if an argument is one of its own lists, or only a copy."""
        return self.compares_identity or self.changes_alias

    def copy(self) -> "Findings":
        return Findings(**{name: copy.copy(value) for name, value in vars(self).items()})

    def add_library(self, module: Any) -> None:
        self.libraries.add(str(module).partition(".")[0])

    def add_source(self, name: str) -> Source | None:
        """Send the module's text, if it is one of the user's."""
        if name in self.sources:
            return self.sources[name]
        source = source_of(name)
        if name not in sys.modules:
            self.unimported.add(name)
        if source:
            try:
                source.code  # noqa: B018
            except (SyntaxError, ValueError) as error:
                if source.reloads is None:  # The item's import will raise it, as the loop's would.
                    return None
                raise pickle.PicklingError(
                    f"{source.file} was edited after it was imported, and no longer compiles: "
                    f"{error}. Correct it, and reload it with `importlib.reload`"
                ) from None
            self.sources[name] = source
        return source
