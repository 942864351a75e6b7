"""Make what was written last through a power cut."""

import contextlib
import os


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(path: str) -> None:
    """Make the names in a folder last: a file that was synced can still lose its name."""
    with contextlib.suppress(OSError):  # not every file system can
        sync(path)
