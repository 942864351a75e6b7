"""Mistakes in finding a scheduler."""

import socket
import threading

import dask
import pytest
from foreign_clusters import Foreign
from waiting import until

import daskrig
from daskrig._attach import handshake
from daskrig._backends.embedded.keys import make_key_file


def refusal(*target, **settings):
    before = set(threading.enumerate())
    with pytest.raises((daskrig.ConfigError, daskrig.StartupError)) as caught:
        daskrig.Cluster(*target, **{"start_timeout": 0.1, **settings})
    until(lambda: not any(t.name.startswith("daskrig") for t in {*threading.enumerate()} - before))
    assert "scheduler" not in dask.config.config
    return str(caught.value)


def test_attach_asks_for_something_to_attach_to():
    assert "`scheduler_file`" in refusal("attach")


@pytest.mark.parametrize("address", ["tcp://127.0.0.1", "127.0.0.1:http", "tcp://127.0.0.1:99999"])
def test_an_address_needs_a_port(address):
    assert "needs a host and a port" in refusal(address=address)


def test_an_address_where_nothing_listens_says_so(closed_port):
    assert "Nothing listens at" in refusal(f"tcp://127.0.0.1:{closed_port}")


def test_an_unknown_scheme_is_named():
    assert "tpc" in refusal("tpc://127.0.0.1:1")


def test_an_unknown_host_says_so(monkeypatch, closed_port):
    def unknown(*args, **kwargs):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert "is not known here" in refusal(f"tcp://localhost:{closed_port}")


def test_a_server_that_is_not_dask_does_not_hang_the_driver(monkeypatch):
    monkeypatch.setattr(handshake, "_ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        message = refusal(f"tcp://127.0.0.1:{silent.getsockname()[1]}")
    assert "does not answer" in message


def test_a_server_that_speaks_another_protocol_is_not_taken_for_dask():
    def greet():
        connection, _ = server.accept()
        with connection:
            connection.sendall(b"SSH-2.0-OpenSSH_9.2\r\n")
            while connection.recv(4096):
                pass

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=greet, daemon=True).start()
        message = refusal(f"tcp://127.0.0.1:{server.getsockname()[1]}", start_timeout=30)
    assert "does not answer as a Dask scheduler" in message


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "does not exist"),
        (b"", "half-written"),
        (b'{"type": "Scheduler", "addr', "half-written"),
        (b"\xff\xfe\xff", "is not JSON"),
        (b"[]", "holds no address"),
        (b'{"address": 7}', "holds no address"),
    ],
)
def test_a_scheduler_file_that_cannot_be_used_says_why(tmp_path, content, problem):
    path = tmp_path / "scheduler.json"
    if content is not None:
        path.write_bytes(content)
    message = refusal(scheduler_file=path, start_timeout=0.05)
    assert problem in message
    assert str(path) in message


def test_a_scheduler_file_left_by_a_dead_scheduler_says_so(tmp_path, closed_port):
    (path := tmp_path / "old.json").write_text(f'{{"address": "tcp://127.0.0.1:{closed_port}"}}')
    assert "Nothing listens at" in refusal(scheduler_file=path)


def certificates(authority, own=None):
    own = str(own or authority)
    tls = {"ca-file": str(authority), "client": {"cert": own, "key": own}}
    return {"distributed": {"comm": {"tls": tls}}}


@pytest.mark.slow
def test_tls_takes_certificates_from_dasks_configuration_and_names_what_is_wrong(tmp_path):
    make_key_file(right := tmp_path / "right.pem")
    make_key_file(wrong := tmp_path / "wrong.pem")
    files = [part for name in ("ca-file", "cert", "key") for part in (f"--tls-{name}", right)]
    with Foreign(tmp_path, *files, "--protocol", "tls") as foreign:
        foreign.add_worker(*files, "--protocol", "tls", "--no-nanny")
        address, patient = foreign.address, {"start_timeout": 3}
        with daskrig.Cluster(address, dask=certificates(right), start_timeout=60) as cluster:
            assert cluster.map(abs, [-1]) == [1]
        with dask.config.set(_dotted(right)):
            daskrig.Cluster(scheduler_file=foreign.file, start_timeout=60).close()
        assert "none are set" in refusal(address)
        assert "missing.pem" in refusal(address, dask=certificates(tmp_path / "missing.pem"))
        assert "not signed by" in refusal(address, dask=certificates(wrong), **patient)
        assert "refused the TLS" in refusal(address, dask=certificates(right, wrong), **patient)
        assert "write tls://" in refusal(address.replace("tls", "tcp"), **patient)


def _dotted(key):
    names = ("ca-file", "client.cert", "client.key")
    return {f"distributed.comm.tls.{name}": str(key) for name in names}
