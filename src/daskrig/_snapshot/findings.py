"""What `Reach` has found out about the code of a call."""

from dataclasses import dataclass, field
from typing import Any

from daskrig._snapshot.sources import Source


@dataclass
class Findings:
    """What is known of all the code that has been met."""

    sources: dict[str, Source] = field(default_factory=dict)
    libraries: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)
    reseeded: set[str] = field(default_factory=set)
    cached_names: set[str] = field(default_factory=set)
    caches: set[str] = field(default_factory=set)  # names of globals and cells
    classes: list[type] = field(default_factory=list)
    sent_classes: set[type] = field(default_factory=set)  # those of them that go by value
    # The modules' variables that were read. `None` stands for all of one module's.
    places: list[tuple[dict[str, Any], str | None]] = field(default_factory=list)
    unimported: set[str] = field(default_factory=set)  # modules that only items may import
    changes_state: bool = False  # so an item may see what an earlier one has left
    iterates_argument: bool = False
    compares_identity: bool = False

    def copy_to(self, other: "Findings") -> None:
        for name in Findings.__annotations__:
            value = getattr(self, name)
            setattr(other, name, value if type(value) is bool else value.copy())
