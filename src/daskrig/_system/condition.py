"""A condition for a thread that Ctrl-C may interrupt."""

import threading
from operator import attrgetter


class Condition(threading.Condition):
    """The standard one enters and leaves `with` in Python, where Ctrl-C can leave it held for ever.

    This one uses the methods of its lock, which are in C.
    """

    __enter__ = property(attrgetter("_lock.__enter__"))
    __exit__ = property(attrgetter("_lock.__exit__"))
