"""Checkpoints: a folder of finished items, and the names by which a later call finds them.

The folder:  `folder` ties together `manifest`, `records` and the lock in `store.lock`.
The names:   `names` uses `content` and `arrays` for values, and `reach`, `compiled` and `sources`
             for code. `identity` compares what they give.
"""

from daskrig._checkpoint.identity import changes, hashed
from daskrig._checkpoint.names import Keys, digest, fingerprint
from daskrig._checkpoint.store.folder import Checkpoint, stored_identity

__all__ = ["Checkpoint", "Keys", "changes", "digest", "fingerprint", "hashed", "stored_identity"]
