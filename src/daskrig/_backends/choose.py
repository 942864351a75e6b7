"""Find a back end by its name."""

import pkgutil

from daskrig._backends.backend import Backend

_CLASSES = {
    "local": "local:LocalBackend",
    "debug": "debug:DebugBackend",
    "attach": "attach.backend:AttachBackend",
    "gateway": "gateway.backend:GatewayBackend",
    "ssh": "hosts.ssh:SshBackend",
    "allocation": "hosts.allocation:AllocationBackend",
}


def backend_class(name: str) -> type[Backend]:
    """Any name not listed is a batch scheduler's, ours or a third party's."""
    found: type[Backend] = pkgutil.resolve_name(
        f"daskrig._backends.{_CLASSES.get(name, 'fleet.supervised:BatchBackend')}"
    )
    return found
