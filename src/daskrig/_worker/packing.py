"""Results in checkpoints of format 1 find the script's classes by this name."""

from daskrig._snapshot.classes import named_class

__all__ = ["named_class"]
