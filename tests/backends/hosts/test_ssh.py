"""The ssh back end, with real sshd on hosts that share no /tmp with the driver."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
from networks import Lab
from waiting import is_running, until

from daskrig._spec.machine import this_machine

pytestmark = [pytest.mark.slow, pytest.mark.service("ssh")]

START = """
import json, os, socket, sys, time
from pathlib import Path
import daskrig

def say(*values):
    print(json.dumps(values), flush=True)

def where(_=None):
    return socket.gethostname()
"""


@pytest.fixture
def lab(request):
    with closing(Lab(getattr(request, "param", "ab"))) as lab:
        yield lab


class Driver:
    """A script on the driver's machine. It answers with `say`, and `input()` waits for `go`."""

    def __init__(self, lab, folder, code):
        self._folder = folder
        (folder / "script.py").write_text(START + textwrap.dedent(code))
        settings = {
            "DASKRIG_SUBMIT_ARGS": f"-F {lab.config}",
            "DASKRIG_RUNS_DIR": str(folder / "runs"),
            "DASKRIG_PROGRESS": "false",
        }
        with open(folder / "errors", "w") as errors:
            self.process = subprocess.Popen(
                [*lab.driver.enter, sys.executable, "script.py"],
                cwd=folder,
                env=os.environ | settings,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )

    @property
    def errors(self):
        return (self._folder / "errors").read_text()

    @property
    def run_dir(self):
        return max((self._folder / "runs").iterdir())

    def hear(self):
        for line in self.process.stdout:
            if line.startswith("[") and line.endswith("]\n"):
                return json.loads(line)
        pytest.fail(f"The driver ended:\n{self.errors}")

    def go(self):
        print(file=self.process.stdin, flush=True)

    def finish(self):
        self.process.communicate(timeout=90)
        assert self.process.returncode == 0, self.errors


@pytest.fixture
def drive(lab):
    # Not pytest's folder, which need not be under the /tmp that the hosts can't see.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        drivers = []
        yield lambda code: drivers.append(Driver(lab, Path(folder), code)) or drivers[-1]
        for driver in drivers:
            driver.process.kill()
            driver.process.wait()


def test_hosts_need_no_shared_disk_and_share_out_their_gpus_and_memory(lab, drive):
    driver = drive("""
        def look(dask_worker):
            limit = dask_worker.memory_manager.memory_limit
            return where(), os.environ["CUDA_VISIBLE_DEVICES"], limit

        def crash():
            os.write(2, b"last words \\xff\\n")
            os.abort()

        devices = "export CUDA_VISIBLE_DEVICES=4,5,6,7"
        Path("token").write_text("hush")
        Path("analysis.py").write_text("import os; read = lambda _: open(os.getenv('T')).read()")
        import analysis

        setup = [daskrig.Upload("analysis.py"), daskrig.Secret("token", env="T")]
        settings = dict(hosts="a,a,b", gpus=2, prologue=devices, setup=setup)
        with daskrig.Cluster("ssh", **settings) as cluster:
            cluster.wait()
            say(*sorted(cluster.client.run(look).values()))
            say(*set(cluster.client.run(os.path.exists, str(cluster.run_dir)).values()))
            say(*set(cluster.map(analysis.read, range(8))))
            say(cluster.submit(crash).exception().kind)
            input()
    """)
    half, whole = (pytest.approx(share * this_machine().memory) for share in (0.45, 0.9))
    workers = [["host-a", "4,5", half], ["host-a", "6,7", half], ["host-b", "4,5", whole]]
    assert driver.hear() == workers
    assert driver.hear() == [False]
    assert driver.hear() == ["hush"]
    assert driver.hear() == ["crash"]

    key = (driver.run_dir / "private" / "cluster.pem").read_text()
    secret = key.splitlines()[-2]
    for host in lab.hosts.values():
        assert not any(folder.stat().st_mode & 0o077 for folder in host.files())
        copies = list(host.tmp.glob("daskrig-*/cluster.pem"))
        assert {(copy.read_text(), copy.stat().st_mode & 0o077) for copy in copies} == {(key, 0)}
        for pid, command in host.processes().items():
            with suppress(psutil.NoSuchProcess):
                assert secret not in command + str(psutil.Process(pid).environ())
    children = psutil.Process(driver.process.pid).children()
    assert [child.name() for child in children] == ["ssh"] * 3
    assert not any(secret in " ".join(child.cmdline()) for child in children)

    driver.go()
    driver.finish()
    assert not any(child.is_running() for child in children)
    logs = [path.read_bytes() for path in driver.run_dir.glob("workers/*.log")]
    assert sum(b"last words \xff" in log and b"Aborted" in log for log in logs) == 1
    for host in lab.hosts.values():
        host.wait_until_clean()


@pytest.mark.parametrize("lab", ["a"], indirect=True)
def test_settings_stay_text_a_killed_launcher_leaves_nothing_and_larger_jobs_find_room(lab, drive):
    odd = "a b'c\"d $(touch x) `y` #z; é\\"
    driver = drive(f"""
        def greedy():
            block = b"x" * 350 * 2**20
            time.sleep(1)
            return len(block)

        odd = {odd!r}
        with daskrig.Cluster(
            "ssh",
            hosts=["a"],
            python=["env", "ODD=" + odd + "\\n$HOME", sys.executable],
            prologue=["set -x", "export PLACE=/tmp/own", "cat", "wait", "printf hello"],
            scratch="$PLACE/" + odd,
            memory="300MiB",
            max_memory="1GiB",
        ) as cluster:
            from distributed import get_worker
            say(*cluster.submit(lambda: (os.environ["ODD"], get_worker().local_directory)).result())
            input()
            say(cluster.submit(greedy).result())
    """)
    variable, used = driver.hear()
    assert variable == odd + "\n$HOME"
    assert used.startswith(f"/tmp/own/{odd}/daskrig-")

    host = lab.hosts["a"]
    [folder] = (scratch := host.tmp / "own" / odd).iterdir()
    launcher = min(pid for pid, command in host.processes().items() if "launch.json" in command)
    os.kill(launcher, signal.SIGKILL)
    until(lambda: not folder.exists())
    driver.go()
    assert driver.hear() == [350 * 2**20]
    driver.finish()
    logs = "".join(path.read_text() for path in driver.run_dir.glob("jobs/*.log"))
    assert "hello" in logs
    assert "PRIVATE KEY" not in logs  # although the prologue turned tracing on
    until(lambda: not host.processes() and not list(scratch.iterdir()))


def test_hosts_that_cannot_join_are_named_and_the_rest_carry_on(lab, drive):
    lab.hosts["b"].block("tcp flags == syn", ["output"])
    driver = drive("""
        with daskrig.Cluster("ssh", hosts=["ghost", "stranger", "b", "a"]) as cluster:
            say(*set(cluster.map(where, range(20))))
            try:
                cluster.wait()
            except daskrig.StartupError as error:
                say(str(error))
            say(*set(cluster.map(where, range(20))))
            input()
            cluster.wait(2)
            say(*sorted(cluster.client.run(where).values()))
    """)
    assert driver.hear() == ["host-a"]
    [message] = driver.hear()
    assert "of 4 workers can start" in message
    assert "stranger can't be reached:\n    Host key verification failed." in message
    assert driver.hear() == ["host-a"]
    until(lambda: "ghost can't be reached" in driver.errors + message)
    until(lambda: "host-b can't reach the driver at tls://10.77.0.1:" in driver.errors + message)
    lab.hosts["b"].unblock()
    driver.go()
    assert driver.hear() == ["host-a", "host-b"]
    driver.finish()


@pytest.mark.parametrize("lab", ["a"], indirect=True)
def test_when_no_host_works_the_error_says_why_for_each(lab, drive):
    driver = drive("""
        for settings in (
            dict(hosts=["stranger", "a"], python="/no/such/python", workers=6),
            dict(hosts=["a"], prologue=["ls /no/such/folder", "true"]),
            dict(hosts=["a"], prologue="echo 'left open"),
            dict(hosts=["a"], scratch="/proc/nowhere"),
            dict(hosts=["a"], interface="ib0"),
            dict(hosts=["a"], worker_interface="ib0"),
        ):
            try:
                with daskrig.Cluster("ssh", **settings) as cluster:
                    cluster.map(abs, [1])
            except daskrig.DaskrigError as error:
                say(f"{type(error).__name__}: {error}")
    """)
    for words in (
        ["StartupError", "Host key verification", "a can't start", "/no/such/python: No such"],
        ["StartupError", "the prologue failed at: ls /no/such/folder"],
        ["StartupError", "unexpected EOF"],
        ["StartupError", "host-a has no folder to work in", "`scratch`"],
        ["ConfigError", "no network interface 'ib0'", "lab (10.77.0.1)", "`worker_interface`"],
        ["StartupError", "host-a has no network interface 'ib0'", "lab (10.77.0.2)"],
    ):
        [message] = driver.hear()
        assert all(word in message for word in words), message
    driver.finish()
    lab.hosts["a"].wait_until_clean()


@pytest.mark.parametrize("lab", ["abc"], indirect=True)
def test_the_items_of_hosts_that_die_or_are_cut_off_are_run_elsewhere(lab, drive):
    driver = drive("""
        def item(number):
            Path("/tmp/started").touch()
            while where() != "host-a" or not os.path.exists("/tmp/go"):
                time.sleep(0.05)
            return number

        from daskrig._backends.supervisor import controller
        controller._STOP_SECONDS = 3600  # closing must not wait for the hosts that were lost

        with daskrig.Cluster("ssh", hosts=["a", "b", "c"]) as cluster:
            cluster.wait()
            say(*cluster.map(item, range(9)))
            input()
    """)
    until(lambda: all((host.tmp / "started").exists() for host in lab.hosts.values()))
    (lab.hosts["b"].tmp / "started").unlink()
    lab.hosts["b"].block()
    lab.hosts["c"].power_off()
    (lab.hosts["a"].tmp / "go").touch()
    assert driver.hear() == list(range(9))
    until(lambda: "b was lost" in driver.errors and "c was lost" in driver.errors)
    lab.hosts["b"].wait_until_clean()
    driver.go()
    driver.finish()


def test_killing_the_driver_leaves_nothing_even_during_a_prologue(lab, drive):
    driver = drive("""
        import ctypes, subprocess

        def hog():
            subprocess.Popen(["sleep", "1001"], start_new_session=True)
            ctypes.PyDLL(None).sleep(1000)

        slow = 'if [ "$HOSTNAME" = host-b ]; then sleep 1002; fi'
        cluster = daskrig.Cluster("ssh", hosts=["a", "b"], prologue=slow)
        future = cluster.submit(hog)
        input()
    """)
    until(lambda: "sleep 1001" in lab.hosts["a"].processes().values())
    until(lambda: "sleep 1002" in lab.hosts["b"].processes().values())
    children = psutil.Process(driver.process.pid).children()
    driver.process.send_signal(signal.SIGKILL)
    for host in lab.hosts.values():
        host.wait_until_clean()
    until(lambda: not any(is_running(child.pid) for child in children))


def test_hosts_with_only_ipv6_work_and_a_mixture_is_explained(lab, drive):
    for number, machine in enumerate([lab.driver, lab.hosts["a"]], 1):
        machine.run(f"ip address add fd77::{number}/64 dev lab nodad")
    lab.hosts["a"].run("ip -4 address flush dev lab")
    with open(lab.folder / "known", "a") as known:
        known.write(f"fd77::* {(lab.folder / 'key.pub').read_text()}")
    driver = drive("""
        for settings in (
            dict(hosts=["fd77::2"]),
            dict(hosts=["root@[fd77::2]"], worker_interface="lab", ports="9000-9010"),
        ):
            with daskrig.Cluster("ssh", **settings) as cluster:
                say(cluster.submit(where).result(), cluster.client.submit(where).result())
        with daskrig.Cluster("ssh", hosts=["fd77::2", "b"]) as cluster:
            try:
                cluster.wait()
            except daskrig.StartupError as error:
                say(str(error))
    """)
    assert driver.hear() == driver.hear() == ["host-a", "host-a"]
    assert "IPv4 or IPv6" in driver.hear()[0]
    driver.finish()


@pytest.mark.parametrize("lab", ["a"], indirect=True)
def test_more_workers_than_sessions_fit_on_a_shared_connection(lab, drive):
    lab.config.write_text(f"ControlPath {lab.folder}/%C\n{lab.config.read_text()}")
    ssh = [*lab.driver.enter, "ssh", "-F", lab.config]
    with subprocess.Popen([*ssh, "-NM", "a"]) as master:
        try:
            until(lambda: not subprocess.run([*ssh, "-qO", "check", "a"]).returncode)
            (lab.folder / "key.pub").unlink()  # as with a second factor, no new login works
            driver = drive("""
                with daskrig.Cluster("ssh", hosts=["a"], workers=12) as cluster:
                    cluster.wait()
                    say(len(cluster.client.nthreads()))
                input()
                with daskrig.Cluster("ssh", hosts=["a"]) as cluster:
                    cluster.wait()
                    input()
                    cluster.scale(2)
                    try:
                        cluster.wait()
                    except daskrig.StartupError as error:
                        say(str(error))
            """)
            assert driver.hear() == [12]
            lab.hosts["a"].wait_until_clean()
            others = [subprocess.Popen([*ssh, "a", "cat"], stdin=subprocess.PIPE) for _ in range(9)]
            until(lambda: list(lab.hosts["a"].processes().values()).count("cat") == 9)
            driver.go()
            driver.go()
            assert "MaxSessions" in driver.hear()[0]
            driver.finish()
            for other in others:
                other.communicate(timeout=60)
        finally:
            master.kill()  # It can miss a SIGTERM that comes as a session closes.


@pytest.mark.parametrize("lab", ["abc"], indirect=True)
def test_jump_hosts_get_our_options_so_none_asks_or_becomes_a_shared_connection(
    lab, drive, monkeypatch
):
    askpass = lab.folder / "askpass"
    askpass.write_text(f"#!/bin/sh\ntouch {lab.folder}/asked\nsleep 60\n")
    askpass.chmod(0o700)
    monkeypatch.setenv("SSH_ASKPASS", str(askpass))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    lab.config.write_text(
        f"ControlMaster auto\nControlPath {lab.folder}/shared-%C\n"
        "Host far\n  HostName 10.77.0.4\n  ProxyJump root@a:22,b\n"
        f"Host beyond\n  HostName 10.77.0.3\n  ProxyJump stranger\n{lab.config.read_text()}"
    )
    driver = drive("""
        with daskrig.Cluster("ssh", hosts=["far", "beyond"], interface="lab") as cluster:
            say(cluster.submit(where).result())
            try:
                cluster.wait()
            except daskrig.StartupError as error:
                say(str(error))
            input()
    """)
    assert driver.hear() == ["host-c"]
    assert "Host key verification failed" in driver.hear()[0]
    sshs = psutil.Process(driver.process.pid).children(recursive=True)
    jumps = [words for each in sshs if "-W" in (words := each.cmdline())]
    assert len(jumps) >= 2
    assert all("BatchMode=yes" in words for words in jumps)
    assert not [*lab.folder.glob("asked"), *lab.folder.glob("shared-*")]
    driver.go()
    driver.finish()
