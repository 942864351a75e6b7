"""The names of `mintpy.objects.cluster`, on daskrig.

```python
import daskrig.compat.mintpy

daskrig.compat.mintpy.install()
```
"""

import sys
from importlib import import_module

from daskrig._errors import DaskrigError
from daskrig.compat.mintpy._boxes import split_box2sub_boxes
from daskrig.compat.mintpy._cluster import CLUSTER_LIST, DaskCluster
from daskrig.compat.mintpy._threads import (
    NUM_THREADS_ENV_LIST,
    roll_back_num_threads,
    set_num_threads,
)

__all__ = [
    "CLUSTER_LIST",
    "NUM_THREADS_ENV_LIST",
    "DaskCluster",
    "install",
    "roll_back_num_threads",
    "set_num_threads",
    "split_box2sub_boxes",
]


def install() -> None:
    """Make MintPy use these names in this process, whether or not it has been imported."""
    try:
        home = import_module("mintpy.objects.cluster")
    except ImportError as error:
        raise DaskrigError(
            f"MintPy can't be imported ({error}). Run `pip install mintpy`."
        ) from error
    theirs = {name: getattr(home, name, None) for name in __all__ if name != "install"}
    # `from mintpy.objects.cluster import …` has left copies in other modules.
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in ("mintpy", "__main__"):
            for name, value in theirs.items():
                if module is home or (value and getattr(module, name, None) is value):
                    setattr(module, name, globals()[name])
