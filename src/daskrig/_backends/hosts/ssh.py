"""The `ssh` back end: workers on machines that the user's own `ssh` can log in to."""

import math
import os
import re
import shlex
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence

from daskrig._backends.hosts.backend import HostsBackend
from daskrig._backends.hosts.placement import Host
from daskrig._backends.hosts.provider import RemoteShell
from daskrig._backends.supervisor.backend import bounds
from daskrig._errors import ConfigError, StartupError
from daskrig._spec import Spec
from daskrig._system import commands
from daskrig._system.network import address_towards

# An option's first value counts, so `submit_args` can overrule these.
_OPTIONS = {
    "BatchMode": "yes",  # nobody would see a prompt
    "ConnectTimeout": "15",
    # Longer than `remote_host.SILENCE_SECONDS`: a host that is cut off stops before it is replaced.
    "ServerAliveInterval": "5",
    "ServerAliveCountMax": "4",
    "ControlMaster": "no",  # use a shared connection, but never become one that others depend on
    "ClearAllForwardings": "yes",
    "RemoteCommand": "none",
}
_HOSTS_SAMPLED = 8
_MOST_JUMPS = 6
_SESSIONS = 8  # of the ten that sshd allows on one connection, so that the user keeps some


class Ssh(RemoteShell):
    label = "SSH"
    logins_at_once = 8  # sshd starts to drop logins at ten, and a jump host sees them all
    lost_code = 255
    login_fix = "Make `ssh HOST bash --version` work with no password or question"

    def __init__(self, arguments: Sequence[str], options: Mapping[str, str] = _OPTIONS) -> None:
        self.environment = dict(os.environ)
        # The user's own `ProxyCommand` gets none of our options, and might open a dialog.
        self.environment["SSH_ASKPASS_REQUIRE"] = "never"
        self._program = shutil.which("ssh") or "ssh"
        self._arguments = list(arguments)
        self._options = [word for pair in options.items() for word in ("-o", "=".join(pair))]
        self._settings: dict[str, dict[str, str]] = {}

    def command(self, host: str) -> list[str]:
        return [*self._start(host, _MOST_JUMPS), "-T", "--", _bare(host)]

    def destination(self, host: str) -> str | None:
        """The machine that a name stands for, unless it is reached through another."""
        settings = self._settings_for(host)
        is_indirect = "proxyjump" in settings or "proxycommand" in settings
        return None if is_indirect else settings.get("hostname")

    def is_shared(self, host: str) -> bool:
        """Whether logins go through a connection that the user has opened."""
        has_path = "controlpath" in self._settings_for(host)
        return has_path and self._ask(host, "-O", "check").exit_code == 0

    def _start(self, host: str, jumps_left: int) -> list[str]:
        """`ssh` gives a jump host no option but `-F`, so we write the command that it would."""
        settings = self._settings_for(host)
        if not (jumps_left and "proxyjump" in settings):
            return [self._program, *self._arguments, *self._options]
        earlier, _, last = settings["proxyjump"].rpartition(",")
        files, _ = _take("-F", self._arguments)
        arguments = [*(["-F", files[-1]] if files else []), *(["-J", earlier] if earlier else [])]
        options = _OPTIONS | {
            name: settings[name.lower()]
            for name in ("ConnectTimeout", "ServerAliveInterval", "ServerAliveCountMax")
            if name.lower() in settings
        }
        jump = "ssh://" + last.removeprefix("ssh://")
        words = Ssh(arguments, options)._start(jump, jumps_left - 1)
        ours = ["-o", f"ProxyCommand={_literal(*words)} -W '[%h]:%p' -- {_literal(jump)}"]
        if path := settings.get("controlpath"):  # From OpenSSH 9.6, its name depends on the jump.
            ours += ["-S", path.replace("%", "%%")]
        return [self._program, *ours, *_take("-J", self._arguments)[1], *self._options]

    def _settings_for(self, host: str) -> dict[str, str]:
        if host not in self._settings:
            lines = (line.partition(" ") for line in self._ask(host, "-G").output.splitlines())
            self._settings[host] = {name: value for name, _, value in lines if value != "none"}
        return self._settings[host]

    def _ask(self, host: str, *question: str) -> commands.Reply:
        words = [self._program, *self._arguments, *self._options, *question, "--", _bare(host)]
        return commands.run(words, 10)


def _bare(host: str) -> str:
    """Unlike `scp`, `ssh` takes an IPv6 address only without brackets."""
    return re.sub(r"(^|@)\[([^]]+)\]$", r"\1\2", host)


def _literal(*words: str) -> str:
    return shlex.join(words).replace("%", "%%")


def _take(flag: str, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The values of a flag, and the other arguments."""
    values = []
    others = []
    words = iter(arguments)
    for word in words:
        if word.startswith(flag):
            values.append(word.removeprefix(flag) or next(words, ""))
        else:
            others.append(word)
    return values, others


def workers_per_session(weights: Sequence[int], workers: int) -> int:
    """The fewest with which no host needs too many sessions, and if it can be, none is rounded."""
    shares = [divmod(workers * weight, sum(weights)) for weight in weights]
    least = max(1, math.ceil(workers * max(weights) / sum(weights) / _SESSIONS))
    common = 0 if any(rest for _, rest in shares) else math.gcd(*(share for share, _ in shares))
    return next((size for size in range(least, common + 1) if common % size == 0), least)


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
    from daskrig._backends.embedded.addresses import scheduler_host

    if not spec.interface:
        ssh = Ssh(spec.submit_args)
        destinations = map(ssh.destination, list(dict.fromkeys(spec.hosts))[:_HOSTS_SAMPLED])
        ours = [address_towards(name) if name else None for name in destinations]
        if set(ours) == {"127.0.0.1"}:
            return "127.0.0.1"
        outer = Counter(address for address in ours if address and address != "127.0.0.1")
        if outer:  # A host that was named by its IPv6 address most likely has IPv4 too.
            return max(outer, key=lambda address: (":" not in address, outer[address]))
    return scheduler_host(spec)


class SshBackend(HostsBackend):
    def find_hosts(self) -> tuple[RemoteShell, list[Host]]:
        require_hosts(self.spec)
        require_command()
        hosts = [Host(name, times) for name, times in Counter(self.spec.hosts).items()]
        ssh = Ssh(self.spec.submit_args)
        size = workers_per_session([host.weight for host in hosts], bounds(self.spec.workers)[1])
        if size > 1 and any(ssh.is_shared(host.name) for host in hosts[:_HOSTS_SAMPLED]):
            self.workers_per_job = size
        return ssh, hosts

    def listen_address(self) -> str:
        return listen_address(self.spec)
