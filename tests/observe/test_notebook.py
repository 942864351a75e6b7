"""Progress and the cluster's table in a real Jupyter kernel."""

import os

import pytest
from jupyter_client.manager import KernelManager

pytestmark = pytest.mark.slow


@pytest.fixture
def kernel(tmp_path):
    manager = KernelManager(transport="ipc", ip="kernel", connection_file=str(tmp_path / "k.json"))
    manager.start_kernel(env=os.environ | {"IPYTHONDIR": str(tmp_path)})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        yield client
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_bar_stays_in_its_cell_and_a_cluster_shows_a_table(kernel, tmp_path):
    messages = []

    def read_until(wanted):
        while True:
            messages.append(message := kernel.get_iopub_msg(timeout=120))
            assert message["msg_type"] not in ("error", "stream"), message["content"]
            if wanted in message["content"].get("data", {}).get("text/html", ""):
                return message

    first = kernel.execute("""
import os, threading, time, daskrig
def after(name):
    while not os.path.exists(name):
        time.sleep(0.02)
cluster = daskrig.Cluster(workers=2)
""")
    second = kernel.execute("_ = cluster.map(after, ['.', 'a'])")
    assert "<progress" in read_until("1/2 (50%)")["content"]["data"]["text/html"]
    (tmp_path / "a").touch()
    read_until("2/2 (100%)")

    third = kernel.execute("""
def later(name):
    open("started", "w").close()
    after(name)
thread = threading.Thread(target=cluster.map, args=(later, ["b"] * 3))
thread.start()
after("started")
""")
    kernel.execute("thread.join(); cluster")
    read_until("0/3 (0%)")
    (tmp_path / "b").touch()
    table = read_until("<table")["content"]["data"]["text/html"]
    assert "2 workers" in table
    assert "later: 3/3 (100%)" in table
    kernel.execute("cluster.close(); cluster")
    read_until("local, closed")

    cells, shown = {}, {}
    for message in messages:
        if message["msg_type"] in ("display_data", "update_display_data"):
            place = message["content"]["transient"]["display_id"]
            cells.setdefault(place, message["parent_header"]["msg_id"])
            shown[cells[place], place] = message["content"]["data"]["text/plain"]
    left = [(cell, text.split(",")[0]) for (cell, _), text in shown.items() if text]
    assert left == [(second, "after: 2/2 (100%)"), (third, "later: 3/3 (100%)")]
    assert first not in dict(left)
