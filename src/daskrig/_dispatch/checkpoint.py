"""Moved to `daskrig._checkpoint`."""

from daskrig._checkpoint import Checkpoint, stored_identity

__all__ = ["Checkpoint", "stored_identity"]
