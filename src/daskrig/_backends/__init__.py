"""The back ends whose workers daskrig starts. Each ends in a Dask scheduler with workers.

    supervisor/   keeps the wanted number of jobs running, through a `Provider`; start here
    local.py      a provider for this machine
    batch/        one for Slurm, PBS, LSF, Grid Engine and HTCondor
    hosts/        one for `ssh` and `allocation`
    debug.py      one worker inside the driver, with no supervisor
    embedded/     the Dask scheduler that all of these run inside the driver
    stand_in.py   on one machine, runs the graphs of pools that aren't there
    shell.py      the bash that starts a launcher on a node

`daskrig/_backend.py` is what they have in common with the back ends in `_attach`.
"""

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
