"""Moved to `daskrig._checkpoint`."""

from daskrig._checkpoint import Keys, digest, fingerprint

__all__ = ["Keys", "digest", "fingerprint"]
