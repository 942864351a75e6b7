"""What a worker has to know before it can unpickle a part of an account."""

import os
import uuid
from typing import NamedTuple

from daskrig._snapshot.code.sources import SentText
from daskrig._snapshot.context import Environment
from daskrig._snapshot.state import settings

_IMPORT = uuid.uuid4().hex


def process_id() -> str:
    """Tells a worker whether it is in the driver's own process."""
    return f"{_IMPORT}-{os.getpid()}"


class Header(NamedTuple):
    driver: str  # as `process_id`
    steps_taken: int  # After another step, the same function is another call.
    imports: tuple[str, ...]  # that the script makes only for their effects
    environment: Environment
    recursion_limit: int
    seeded: tuple[str, ...]  # modules whose shared generator the script has seeded
    sources: dict[str, SentText]
    settings: dict[str, settings.Values]
    reseeded: tuple[str, ...]
    has_function_items: bool
    has_shared_generators: bool  # in the arguments
    cached_names: tuple[str, ...]
    caches: tuple[str, ...]  # variables that items fill, and that later ones may go on using
    changes_state: bool
    sets_variable: bool  # of the environment, to a constant
    needs_own_process: bool
    needs_own_variables: bool  # It may change one through an alias, or compare one with `is`.
    follows_containers: bool  # see `identities`
