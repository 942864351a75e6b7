"""The addresses and the encryption of a scheduler or a worker."""

import os

import psutil
from distributed import Security

from daskrig._dask import internals
from daskrig._errors import StartupError
from daskrig._system.network import is_routable


def security(key_file: str | None) -> Security:
    """Mutual TLS in which every party shows the cluster's one certificate, and trusts only that."""
    internals.skip_system_certificates()
    roles = ("client", "scheduler", "worker")
    files = {f"tls_{role}_{part}": key_file for role in roles for part in ("cert", "key")}
    return Security(require_encryption=key_file is not None, tls_ca_file=key_file, **files)


def interfaces() -> dict[str, str]:
    """The IPv4 address of each network interface of this machine, or else its IPv6 address."""
    return {
        interface: entry.address
        for family in ("AF_INET6", "AF_INET")
        for interface, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family.name == family and is_routable(entry.address)
    }


def interface_address(name: str, setting: str) -> str:
    known = interfaces()
    if name not in known:
        listed = ", ".join(f"{interface} ({address})" for interface, address in known.items())
        raise StartupError(
            f"{os.uname().nodename} has no network interface {name!r}. It has {listed}. "
            f"Set `{setting}` to one of these."
        )
    return known[name]
