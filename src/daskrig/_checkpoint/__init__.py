"""Checkpoints: a folder of finished items, each kept for as long as the loop would still give it.

Start at `results`, which is what a `map` uses. It ties together:

    store/         the folder on disk
    fingerprint/   what the function is, and by which key a later call knows an item
    inputs         the files that items read

`reader` is the public `Checkpoint`. docs/stored-formats.md describes what is stored.
"""

from daskrig._checkpoint.fingerprint.function import fingerprint
from daskrig._checkpoint.fingerprint.identity import changes, hashed
from daskrig._checkpoint.fingerprint.keys import Keys, digest
from daskrig._checkpoint.store.folder import Store, stored_identity

__all__ = [
    "Keys",
    "Store",
    "changes",
    "digest",
    "fingerprint",
    "hashed",
    "stored_identity",
]
