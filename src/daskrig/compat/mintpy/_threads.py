"""The variables that limit numerical libraries' threads."""

import os
from collections.abc import Mapping

NUM_THREADS_ENV_LIST = [
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
]


def set_num_threads(
    num_threads: int | str | None = None, print_msg: bool = True
) -> dict[str, str | None]:
    """Set the variables, unless `num_threads` is `None`, and return their old values.

    ```python
    old = set_num_threads(1)
    roll_back_num_threads(old)
    ```
    """
    old = {name: os.environ.get(name) for name in NUM_THREADS_ENV_LIST}
    if num_threads:
        os.environ.update(dict.fromkeys(old, str(num_threads)))
        if print_msg:
            print(f"Threads for each numerical library: {num_threads}")
    return old


def roll_back_num_threads(old: Mapping[str, str | None], print_msg: bool = True) -> None:
    """Put back what `set_num_threads` returned."""
    for name, value in old.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if print_msg:
        print("Threads for each numerical library: as before")
