"""Whole clusters on real schedulers: starting, failing to start, and leaving nothing behind."""

import json
import re
import signal
import socket
import ssl
import stat
import sys

import psutil
import pytest
from sites import on
from waiting import until

from daskrig import Cluster, ConfigError, StartupError
from daskrig._backends.batch import provider

SCRIPT = """
import json, os, pathlib, sys, time, daskrig
def work(number):
    pathlib.Path(f"started-{number}").touch()
    time.sleep(600)
with daskrig.Cluster(**json.loads(sys.argv[1])) as cluster:
    print("open", flush=True)
    exec(sys.argv[2])
"""


def start(desk, code, **settings):
    return desk.start("-c", SCRIPT, json.dumps(desk.settings(**settings)), code)


def slurm_states(desk):
    listed = desk.shell(f"squeue -h -r -t all -o %T -n {','.join(desk.names())}")
    return listed.split()


@on("slurm", "torque", "lsf")  # The demo does this on the others.
def test_a_map_runs_and_its_jobs_end_by_themselves(desk):
    desk.wrap(desk.site.commands[2], 'real "$@"')
    code = (
        "cluster.wait(); print(cluster.map(lambda x: x * x, range(5)));"
        "print(len(cluster.client.nthreads()), 'workers')"
    )
    driver = start(desk, code, workers=4, workers_per_job=2)
    assert driver.wait(150) == 0, driver.said()
    assert driver.said() == "open\n[0, 1, 4, 9, 16]\n4 workers\n"
    assert desk.queued() == 0
    if desk.name == "slurm":
        assert slurm_states(desk) == ["COMPLETED"] * 2
        assert desk.calls("scancel") == []


@on("slurm")
def test_a_job_that_is_still_importing_dask_at_the_close_ends_as_completed(desk, monkeypatch):
    monkeypatch.setattr(provider, "STARTING_EXIT_SECONDS", 20)
    (slow := desk.folder / "slow").mkdir()
    (slow / "dask.py").write_text("import time; open('importing', 'w').close(); time.sleep(600)")
    with Cluster(**desk.settings(prologue=[f"export PYTHONPATH={slow}"])):
        until((desk.folder / "importing").exists, 120)
    assert slurm_states(desk) == ["COMPLETED"]


@on("slurm")
def test_a_rejected_job_is_an_error_with_the_schedulers_words(desk):
    driver = start(desk, "cluster.wait()", **desk.site.rejected)
    assert driver.wait(120) == 1
    assert re.search(
        f"StartupError: .* rejected the job:.*{desk.site.why_rejected}", driver.said(), re.S
    )


@on("slurm", "htcondor")
def test_three_jobs_that_die_in_a_row_stop_the_run_with_code_and_log(desk):
    driver = start(desk, "cluster.map(abs, [1])", python="/no/such/python")
    assert driver.wait(150) == 1
    assert re.search("3 .* jobs in a row.*exit code 127.*/no/such/python", driver.said(), re.S)
    assert len(desk.names()) == 3
    assert desk.queued() == 0


@on("slurm")
def test_client_work_does_not_hang_when_jobs_cannot_start(desk):
    with (
        Cluster(**desk.settings(prologue=["module load nothing"])) as cluster,
        pytest.raises(BaseException, match="module load nothing"),
    ):
        cluster.client.submit(abs, 1).result(timeout=120)


@on("slurm")
def test_a_job_that_waits_too_long_is_an_error_with_the_queues_reason(desk):
    with (
        Cluster(**desk.settings(queue="down", queue_timeout="6s")) as cluster,
        pytest.raises(StartupError, match=r"still pending.*PartitionDown"),
    ):
        cluster.map(abs, [1])


@on("slurm")
def test_a_job_that_runs_without_connecting_is_an_error_with_its_log(desk):
    settings = desk.settings(prologue=["echo mounting", "sleep 600"], start_timeout="3s")
    with (
        Cluster(**settings) as cluster,
        pytest.raises(StartupError, match=r"(?s)without connecting.*mounting"),
    ):
        cluster.map(abs, [1])
    assert desk.queued() == 0


@pytest.fixture
def misleading_python(desk):
    """An interpreter that looks for the driver at a closed port, in jobs that match $LOST."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        text = (
            f'[[ $4 == $LOST ]] && sed -E "s/127.0.0.1:[0-9]+/{address}/" "$3" >"$4.json" && '
            f'set -- "$1" "$2" "$4.json" "$4"; exec {sys.executable} "$@"'
        )
        yield ["bash", "-c", text, "bash"], address


@on("slurm")
def test_workers_that_cannot_reach_the_driver_name_node_and_address(desk, misleading_python):
    python, address = misleading_python
    settings = desk.settings(python=python, prologue=["export LOST='*'"])
    with Cluster(**settings) as cluster, pytest.raises(StartupError) as raised:
        cluster.map(abs, [1])
    assert f"{socket.gethostname()} can't reach the driver at tls://{address}" in str(raised.value)
    assert len(desk.names()) == 1


@on("slurm")
def test_a_job_waits_for_a_driver_that_is_too_busy_to_answer(desk):
    with Cluster(**desk.settings(prologue=["until [ -e go ]; do sleep 0.1; done"])) as cluster:
        port = int(cluster.client.scheduler.address.rpartition(":")[2])

        def connections():
            return {c.laddr for c in psutil.net_connections() if c.raddr and c.raddr.port == port}

        def stall():
            before = connections()
            (desk.folder / "go").touch()
            until(lambda: len(connections() - before) > 1)  # the second one tests the route

        cluster._backend.embedded.thread.call(stall)
        assert cluster.map(abs, [-1]) == [1]
    assert len(desk.names()) == 1


@on("slurm")
def test_one_job_without_a_route_is_named_and_the_rest_carry_on(desk, misleading_python):
    python, address = misleading_python
    code = "cluster.wait(); print(cluster.map(abs, [-1]))"
    driver = start(desk, code, workers=2, python=python, prologue=["export LOST=j1-2"])
    assert driver.wait(150) == 0, driver.said()
    assert f"{socket.gethostname()} can't reach the driver at tls://{address}" in driver.said()
    assert driver.said().endswith("[1]\n")


@on("slurm")
def test_an_interface_that_one_side_lacks_is_an_error_that_lists_those_it_has(desk):
    with pytest.raises(ConfigError, match=r"(?s)ib9.*\blo\b.*`worker_interface`"):
        Cluster(**desk.settings(interface="ib9"))
    settings = desk.settings(workers=3, worker_interface="ib9")
    with Cluster(**settings) as cluster, pytest.raises(StartupError, match=r"(?s)ib9.*\blo\b"):
        cluster.map(abs, [1])


@on("slurm")
def test_another_version_of_dask_on_the_nodes_is_an_error(desk):
    (info := desk.folder / "old" / "distributed-2021.1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: distributed\nVersion: 2021.1.0\n")
    with (
        Cluster(**desk.settings(prologue=[f"export PYTHONPATH={info.parent}"])) as cluster,
        pytest.raises(StartupError, match=r"distributed 2021\.1\.0 \(the driver has"),
    ):
        cluster.map(abs, [1])


@on("slurm")
def test_progress_counts_running_and_pending_jobs_with_the_queues_reason(desk):
    code = "cluster.map(work, [1])"
    driver = start(desk, code, workers=3, submit_args=["--array=1-3%2"], progress=True)
    until(lambda: "2 running, 1 pending (JobArrayTaskLimit)" in driver.said(), 120, driver.said)


@on("slurm")
def test_max_pending_caps_the_queue(desk):
    with Cluster(**desk.settings(workers=200, max_pending=7, queue="down")) as cluster:
        with pytest.raises(StartupError, match="PartitionDown"):
            cluster.wait(timeout=5)
        assert desk.queued() == 7
    assert desk.queued() == 0


@on("slurm")
def test_a_run_outlasts_a_scheduler_that_is_down_for_a_while(desk):
    down = "echo 'error: Unable to contact slurm controller (connect failure)' >&2; exit 1"
    desk.wrap("sbatch", down)
    desk.wrap("sacct", "exit 1")
    with Cluster(**desk.settings(workers=2)) as cluster:
        desk.wrap("squeue", down)
        until(lambda: desk.calls("squeue"))
        with pytest.raises(StartupError, match="Unable to contact"):
            cluster.wait(timeout=1)
        # The reply to the one submission that gets through is lost as well.
        desk.wrap("sbatch", f'real "$@" >/dev/null; {down}')
        desk.wrap("squeue", f'[ -n "$(real "$@")" ] || exit 0; {down}')
        cluster.wait(timeout=120)
        assert cluster.map(abs, [-1]) == [1]
        asked = len(desk.calls("squeue"))
        desk.wrap("squeue", 'real "$@"')
        until(lambda: len(desk.calls("squeue")) > asked + 1, 120)
        assert desk.queued() == 2
    assert slurm_states(desk) == ["COMPLETED"] * 2
    assert desk.calls("sacct") == []


@pytest.mark.parametrize("ending", ["exception", "SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
@on("slurm")
def test_however_the_driver_ends_no_job_is_left_running_or_queued(desk, ending):
    code = "cluster.map(work, [1])"
    if ending == "exception":
        code = "cluster.submit(work, 1)\nwhile not os.path.exists('go'): time.sleep(0.1)\n1 / 0"
    driver = start(desk, code, workers=3, submit_args=["--array=1-3%1"])
    until((desk.folder / "started-1").exists, 120, driver.said)
    assert desk.queued() == 3
    if ending == "exception":
        (desk.folder / "go").touch()
    else:
        driver.send_signal(getattr(signal, ending))
    assert driver.wait(90) != 0
    if ending == "SIGKILL":
        until(lambda: desk.queued() == 0)
    assert desk.queued() == 0
    assert not list(desk.runs.glob("*/private"))


@on("slurm")
def test_keys_stay_in_private_files_and_a_client_without_them_is_refused(desk):
    with Cluster(**desk.settings(ports="21300-21340")) as cluster:
        cluster.wait()
        [worker] = cluster.client.nthreads()
        addresses = [cluster.client.scheduler.address, worker]
        ports = [int(re.fullmatch(r"tls://127.0.0.1:(\d+)", address)[1]) for address in addresses]
        assert all(21300 <= port <= 21340 for port in ports)

        keys = [
            p
            for p in cluster.run_dir.rglob("*")
            if p.is_file() and b"PRIVATE KEY" in p.read_bytes()
        ]
        assert keys
        assert {path.parent.name for path in keys} == {"private"}
        assert {stat.S_IMODE(path.stat().st_mode) for path in keys} == {0o600}
        assert "PRIVATE KEY" not in "".join(desk.calls("sbatch"))

        stranger = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        stranger.check_hostname, stranger.verify_mode = False, ssl.CERT_NONE
        for port in ports:
            with (
                socket.create_connection(("127.0.0.1", port), timeout=60) as plain,
                pytest.raises((ssl.SSLError, ConnectionError)),
                stranger.wrap_socket(plain) as secure,
            ):
                secure.recv(1)
    assert not any(path.exists() for path in keys)
