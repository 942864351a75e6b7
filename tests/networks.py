"""Machines made of namespaces, on a network that has no way out. They end with this process."""

import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from waiting import until

import daskrig

SSHD = "/usr/sbin/sshd"


@functools.cache
def _obstacle():
    if os.geteuid():
        return "namespaces need root"
    if missing := [name for name in ("ip", "nft", "ssh", SSHD) if not shutil.which(name)]:
        return f"{missing[0]} is missing; run tests/services/netns-up.sh"
    return subprocess.run(["unshare", "-nm", "true"], capture_output=True, text=True).stderr


def require_namespaces():
    if obstacle := _obstacle():
        if os.environ.get("CI") == "true":
            pytest.fail(obstacle, pytrace=False)
        pytest.skip(obstacle)


class Machine:
    """A network namespace, and with `more` other kinds. `start` is shell that runs in it."""

    def __init__(self, start=":", more=()):
        script = f"set -e; ip link set lo up; {start}; echo up; read -r _"
        self._holder = subprocess.Popen(
            ["unshare", "--net", *more, "bash", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"up\n"
        self.pid = self._holder.pid
        self.enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def run(self, script):
        subprocess.run([*self.enter, "bash", "-ec", script], check=True)

    def plug_into(self, other, link, address):
        """Join the bridge `link` of another machine. Our end of the cable has the same name."""
        cable = f"{link}-{address.rpartition('.')[2]}"
        other.run(
            f"ip link add {cable} type veth peer name {link} netns {self.pid}\n"
            f"ip link set {cable} master {link} up"
        )
        self.run(f"ip address add {address}/24 dev {link}; ip link set {link} up")

    def add_bridge(self, link, address):
        self.run(
            f"ip link add {link} type bridge; ip address add {address}/24 dev {link}\n"
            f"ip link set {link} up"
        )

    def block(self, rule="", chains=("input", "output"), verdict="drop"):
        lines = ["add table inet wall"]
        for chain in chains:
            lines.append(f"add chain inet wall {chain} {{ type filter hook {chain} priority 0; }}")
            lines.append(f"add rule inet wall {chain} {rule} {verdict}")
        self.run(shlex.join(["nft", "; ".join(lines)]))

    def unblock(self):
        self.run("nft flush ruleset")

    def close(self):
        self._holder.communicate(timeout=60)


class Host(Machine):
    """It runs sshd, and has its own name, processes and /tmp."""

    def __init__(self, name, folder):
        self.name = name
        own = folder / "tmp"
        needed = {sys.prefix, sys.base_prefix, str(Path(daskrig.__file__).parents[1])}
        lines = [f"hostname {name}", f"mount -t tmpfs tmp {own}"]
        for path in sorted(path for path in needed if path.startswith("/tmp/")):
            inside = shlex.quote(f"{own}{path.removeprefix('/tmp')}")
            lines += [f"mkdir -p {inside}", f"mount --bind {shlex.quote(path)} {inside}"]
        lines += [f"mount --rbind {own} /tmp", "cd /", f"{SSHD} -f {folder}/sshd_config"]
        super().__init__("; ".join(lines), ["--mount", "--uts", "--pid", "--fork", "--mount-proc"])
        self.tmp = Path(f"/proc/{self.pid}/root/tmp")
        self._furniture = set(self.tmp.iterdir())
        [self._init] = psutil.Process(self.pid).children()
        until(lambda: ":0016 " in Path(f"/proc/{self.pid}/net/tcp").read_text(), what="sshd")

    def processes(self):
        """The command lines of all that users run here, by process."""
        found = {}
        for process in self._init.children(recursive=True):
            with suppress(psutil.Error):
                if process.name() != "sshd" and process.status() != psutil.STATUS_ZOMBIE:
                    found[process.pid] = " ".join(process.cmdline())
        return found

    def files(self):
        return set(self.tmp.iterdir()) - self._furniture

    def wait_until_clean(self):
        try:
            until(lambda: not self.processes() and not self.files(), 90)
        except AssertionError:
            pytest.fail(f"Left on {self.name}: {self.processes()} {self.files()}")

    def power_off(self):
        self.block()
        self._init.kill()


class Lab:
    """A driver's machine, and hosts that it knows as a, b, ... `ghost` has no machine."""

    def __init__(self, names):
        require_namespaces()
        self.folder = folder = Path(tempfile.mkdtemp(prefix="daskrig-lab-", dir="/var/tmp"))
        (folder / "tmp").mkdir()
        os.makedirs("/run/sshd", exist_ok=True)
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / "key"], check=True)
        (folder / "known").write_text(f"10.77.0.* {(folder / 'key.pub').read_text()}")
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/key\nAuthorizedKeysFile {folder}/key.pub\nPidFile none\n"
            f"StrictModes no\nUsePAM no\nPermitRootLogin yes\nSetEnv HOME={folder}\n"
        )
        addresses = {name: f"10.77.0.{n}" for n, name in enumerate([*names, "ghost"], 2)}
        self.config = folder / "config"
        self.config.write_text(
            "".join(f"Host {name}\n  HostName {address}\n" for name, address in addresses.items())
            + f"Host stranger\n  HostName 10.77.0.2\n  UserKnownHostsFile {folder}/none\n"
            + f"Host *\n  IdentityFile {folder}/key\n  IdentitiesOnly yes\n  IdentityAgent none\n"
            + f"  UserKnownHostsFile {folder}/known\n  KexAlgorithms curve25519-sha256\n"
        )
        self.driver = Machine()
        self.driver.add_bridge("lab", "10.77.0.1")
        self.hosts = {name: Host(f"host-{name}", folder) for name in names}
        for name, host in self.hosts.items():
            host.plug_into(self.driver, "lab", addresses[name])

    def close(self):
        for machine in (*self.hosts.values(), self.driver):
            machine.close()
        shutil.rmtree(self.folder)
