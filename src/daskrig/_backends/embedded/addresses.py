"""Where the scheduler listens."""

import socket
from contextlib import suppress
from pathlib import Path

from daskrig._errors import ConfigError, StartupError
from daskrig._spec import Spec
from daskrig._worker.network import interface_address


def scheduler_host(spec: Spec) -> str:
    """One address that other machines are likely to reach. Finding it sends nothing."""
    if spec.interface:
        try:
            return interface_address(spec.interface, "interface")
        except StartupError as error:
            hint = "If only the compute nodes have it, use `worker_interface`."
            if spec.interface == spec.worker_interface:  # as it is for a submitted driver
                hint = "Correct `worker_interface` too."
            raise ConfigError(f"{error} {hint}") from None
    with suppress(OSError):
        # On a login node, the host's name is usually its address on the cluster's own network.
        host = socket.gethostbyname(socket.gethostname())
        if not host.startswith("127.") and _is_ours(host):
            return host
    with suppress(OSError, StartupError):
        for row in Path("/proc/net/route").read_text().splitlines()[1:]:
            interface, destination, *_ = row.split()
            if int(destination, 16) == 0:
                return interface_address(interface, "interface")
    return "127.0.0.1"


def free_port(host: str, ports: tuple[int, int] | None) -> int:
    """A port of the range; 0, which lets the system choose, if there is no range."""
    if ports is None:
        return 0
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in range(ports[0], ports[1] + 1):
        with suppress(OSError), socket.create_server((host, port), family=family):
            return port
    raise StartupError(
        f"Every port from {ports[0]} to {ports[1]} is in use on {host}. Widen `ports`."
    )


def _is_ours(host: str) -> bool:
    with suppress(OSError), socket.create_server((host, 0)):
        return True
    return False
