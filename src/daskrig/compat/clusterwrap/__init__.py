"""ClusterWrap's clusters and decorator, on daskrig.

```python
import daskrig.compat.clusterwrap

daskrig.compat.clusterwrap.install()
```
"""

import sys

from daskrig.compat.clusterwrap import clusters, decorator
from daskrig.compat.clusterwrap.clusters import (
    janelia_lsf_cluster,
    lancaster_slurm_cluster,
    local_cluster,
    remote_cluster,
)
from daskrig.compat.clusterwrap.decorator import cluster

__all__ = [
    "cluster",
    "clusters",
    "decorator",
    "install",
    "janelia_lsf_cluster",
    "lancaster_slurm_cluster",
    "local_cluster",
    "remote_cluster",
]


def install() -> None:
    """Make `import ClusterWrap` give this package, here and on the workers of its clusters."""
    if real := sys.modules.get("ClusterWrap.clusters"):
        # Functions that the real decorator has wrapped look their cluster up in this table.
        getattr(real, "clusters", {}).update(clusters.clusters)
    sys.modules["ClusterWrap"] = sys.modules[__name__]
    sys.modules["ClusterWrap.clusters"] = clusters
    sys.modules["ClusterWrap.decorator"] = decorator
