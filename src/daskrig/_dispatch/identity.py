"""Moved to `daskrig._checkpoint`."""

from daskrig._checkpoint import changes, hashed

__all__ = ["changes", "hashed"]
