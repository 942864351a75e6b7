"""The `ssh` back end: workers on machines that the user's own `ssh` can log in to."""

import os
import re
import shutil
from collections import Counter

from daskrig._backends.hosts.backend import HostsBackend
from daskrig._backends.hosts.placement import Host
from daskrig._backends.hosts.provider import RemoteShell
from daskrig._errors import ConfigError, StartupError
from daskrig._spec import Spec
from daskrig._system import commands

# An option's first value counts, so `submit_args` can overrule these.
_OPTIONS = (
    "BatchMode=yes",  # nobody would see a prompt
    "ConnectTimeout=15",
    # Longer than `remote_host.SILENCE_SECONDS`: a host that is cut off stops before it is replaced.
    "ServerAliveInterval=5",
    "ServerAliveCountMax=4",
    "ControlMaster=no",  # use a shared connection, but never become one that others depend on
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
)
_HOSTS_SAMPLED = 8


class Ssh:
    label = "SSH"
    logins_at_once = 8  # sshd starts to drop logins at ten, and a jump host sees them all
    lost_code: int | None = 255
    login_fix = "Make `ssh HOST bash --version` work with no password or question"

    def __init__(self, arguments: tuple[str, ...]) -> None:
        self.environment = dict(os.environ)
        options = [word for option in _OPTIONS for word in ("-o", option)]
        self._start = [shutil.which("ssh") or "ssh", *arguments, *options, "-T"]

    def command(self, host: str) -> list[str]:
        return [*self._start, "--", host]

    def seconds_left(self) -> None:
        return None

    def ending(self) -> str:
        return ""

    def destination(self, host: str) -> str | None:
        """The machine that a name stands for, unless it is reached through another."""
        settings = commands.run([*self._start, "-G", "--", host], 10).output
        found = re.search(r"^hostname (\S+)$", settings, re.MULTILINE)
        indirect = re.search(r"^proxy(jump|command) (?!none$)", settings, re.MULTILINE)
        return found[1] if found and not indirect else None


def require_hosts(spec: Spec) -> None:
    if not spec.hosts:
        raise ConfigError(
            'The ssh back end needs `hosts`, as in Cluster("ssh", hosts=["node1", "me@node2"]).'
        )


def require_command() -> None:
    if not shutil.which("ssh"):
        raise StartupError("`ssh` was not found on this machine's PATH. Install OpenSSH's client.")


def listen_address(spec: Spec) -> str:
    """This machine's address on the way to the hosts."""
    from daskrig._backends.embedded.addresses import address_towards, scheduler_host

    if not spec.interface:
        ssh = Ssh(spec.submit_args)
        destinations = map(ssh.destination, list(dict.fromkeys(spec.hosts))[:_HOSTS_SAMPLED])
        ours = [address_towards(name) if name else None for name in destinations]
        if set(ours) == {"127.0.0.1"}:
            return "127.0.0.1"
        for address, _ in Counter(ours).most_common():
            if address and address != "127.0.0.1":
                return address
    return scheduler_host(spec)


class SshBackend(HostsBackend):
    def find_hosts(self) -> tuple[RemoteShell, list[Host]]:
        require_hosts(self.spec)
        require_command()
        hosts = [Host(name, times) for name, times in Counter(self.spec.hosts).items()]
        return Ssh(self.spec.submit_args), hosts

    def listen_address(self) -> str:
        return listen_address(self.spec)
