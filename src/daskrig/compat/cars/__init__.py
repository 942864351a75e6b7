"""Cluster modes for CARS, on daskrig.

```python
import daskrig.compat.cars

daskrig.compat.cars.install()
```
"""

from importlib import import_module

from daskrig._errors import DaskrigError

__all__ = ["install"]


def install() -> None:
    """Register the mode `daskrig`, and replace `local_dask`, `pbs_dask` and `slurm_dask`."""
    try:
        # This registers CARS's own modes, which must not come after ours.
        modes = import_module("cars.orchestrator.cluster").AbstractCluster
    except ImportError as error:
        raise DaskrigError(f"CARS can't be imported ({error}). Run `pip install cars`.") from error
    from daskrig.compat.cars._cluster import DaskrigCluster
    from daskrig.compat.cars._config import MODES

    modes.register_subclass(*MODES)(DaskrigCluster)
