"""Back ends: each ends in a Dask scheduler with workers, and reports on them through events."""

import pkgutil

from daskrig._backend import Backend

# By name, so that a cluster imports only the back end that it uses.
_CLASSES = {
    "local": "_backends.local:LocalBackend",
    "debug": "_backends.debug:DebugBackend",
    "ssh": "_backends.hosts.ssh:SshBackend",
    "allocation": "_backends.hosts.allocation:AllocationBackend",
    "attach": "_attach.backend:AttachBackend",
    "gateway": "_attach.gateway.backend:GatewayBackend",
}


def backend_class(name: str) -> type[Backend]:
    """Any name not listed is a batch scheduler's, ours or a third party's."""
    where = _CLASSES.get(name, "_backends.batch.backend:BatchBackend")
    found: type[Backend] = pkgutil.resolve_name(f"daskrig.{where}")
    return found
