"""Which host a job goes to, and what `ssh` is told."""

import shutil
import socket
import subprocess
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import daskrig
from daskrig._backends.hosts.placement import Host, Placement
from daskrig._backends.hosts.ssh import Ssh, workers_per_session


def fill(placement, jobs, now=0):
    slots = []
    while len(slots) < jobs and (slot := placement.take(now)):
        placement.logged_in(slot)
        slots.append(slot)
    return slots


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6), st.integers(1, 60))
def test_every_job_gets_its_own_place_and_no_host_more_than_its_part(weights, jobs):
    hosts = [Host(str(number), weight) for number, weight in enumerate(weights)]
    slots = fill(Placement(hosts, jobs, 8), jobs)
    assert len({(slot.host, slot.place) for slot in slots}) == jobs
    for host, taken in Counter(slot.host for slot in slots).items():
        assert taken < jobs * host.weight / sum(weights) + 1
        assert [slot.place for slot in host.taken] == list(range(taken))


def test_a_failed_host_is_tried_by_one_job_ever_less_often_and_keeps_its_part():
    good, bad = Host("good"), Host("bad")
    placement = Placement([good, bad], 8, 8)
    placement.failed(bad, "can't be reached", 0)
    assert [slot.host for slot in fill(placement, 8)] == [good] * 4
    tries = []
    for now in range(1000):
        if slot := placement.take(now):
            assert placement.take(now) is None
            placement.leave(slot)
            placement.failed(bad, "can't be reached", now)
            tries.append(now)
    assert tries == [5, 15, 35, 75, 155, 315, 615, 915]


def test_a_host_whose_jobs_all_fail_together_is_tried_again_as_soon_as_after_one():
    placement = Placement([host := Host("a")], 8, 8)
    for slot in fill(placement, 8):
        placement.leave(slot)
        placement.failed(host, "can't start a worker", 0)
    assert placement.take(4) is None
    assert placement.take(5)


def test_only_a_few_logins_are_under_way_at_once():
    placement = Placement([Host(str(number)) for number in range(30)], 90, 8)
    slots = list(iter(lambda: placement.take(0), None))
    assert len({slot.host for slot in slots}) == len(slots) == 8


@pytest.mark.skipif(not shutil.which("ssh"), reason="needs OpenSSH's client")
def test_names_mean_what_the_users_configuration_says_and_never_an_option(tmp_path):
    config = tmp_path / "config"
    config.write_text("Host near\n HostName 127.0.0.9\nHost far\n ProxyJump near\n")
    ssh = Ssh(("-F", str(config)))
    assert ssh.destination("me@near") == "127.0.0.9"
    assert ssh.destination("far") is None
    assert ssh.command("-x")[-2:] == ["--", "-x"]
    with pytest.raises(daskrig.ConfigError, match="is an option"):
        daskrig.Cluster("ssh", hosts=["-x"])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ssh"), reason="needs OpenSSH's client")
def test_a_silent_jump_host_does_not_outlast_the_timeout(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        config = tmp_path / "config"
        config.write_text(f"Host far\n ProxyJump 127.0.0.1:{silent.getsockname()[1]}\n")
        ssh = Ssh(("-F", str(config), "-o", "ConnectTimeout=1"))
        with (tmp_path / "errors").open("w") as errors:
            done = subprocess.run(ssh.command("far"), stderr=errors, timeout=30)
    assert done.returncode == ssh.lost_code
    assert "timed out" in (tmp_path / "errors").read_text()


def test_no_hosts_and_no_ssh_are_clear_errors(monkeypatch):
    with pytest.raises(daskrig.ConfigError, match="needs `hosts`"):
        daskrig.Cluster("ssh")
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(daskrig.StartupError, match="`ssh` was not found"):
        daskrig.Cluster("ssh", hosts=["127.0.0.1"])


@pytest.mark.parametrize(
    ("weights", "workers", "expected"),
    [([1], 8, 1), ([1], 12, 2), ([1], 11, 11), ([1, 1], 64, 4), ([2, 1], 30, 5), ([1, 1], 25, 2)],
)
def test_workers_share_sessions_so_that_no_host_needs_more_than_eight(weights, workers, expected):
    assert workers_per_session(weights, workers) == expected
