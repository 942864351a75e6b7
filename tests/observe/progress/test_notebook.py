"""Progress and the cluster's table in a real Jupyter kernel."""

import os
import re

import pytest
from jupyter_client.manager import KernelManager
from waiting import is_running, until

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


def test_a_notebook_runs_on_after_an_error_an_interrupt_and_a_repeated_cell(kernel, tmp_path):
    def run(cell, meanwhile=lambda: None):
        request = kernel.execute(cell, stop_on_error=False)
        meanwhile()
        while (reply := kernel.get_shell_msg(timeout=120))["parent_header"]["msg_id"] != request:
            pass
        return reply["content"]

    def interrupt():
        until((tmp_path / "busy").exists)
        kernel.parent.interrupt_kernel()

    start = "import os, time, daskrig; cluster = daskrig.Cluster(workers=1, progress=False)"
    run(start)
    run(
        "def fail(x):\n    y = x + 1\n    raise ValueError(f'bad {y}')\n\ndef call(x):\n    fail(x)"
    )
    failed = run("cluster.map(call, [0])")
    assert (failed["ename"], failed["evalue"]) == ("ValueError", "bad 1")
    shown = re.sub(r"\x1b.*?m", "", "".join(failed["traceback"]))
    assert re.search(r"(?s)-> 6 +fail\(x\).*-> 3 +raise ValueError", shown), shown

    busy = "cluster.map(lambda _: open('busy', 'w').close() or time.sleep(600), [0])"
    assert run(busy, interrupt)["ename"] == "KeyboardInterrupt"
    assert run("open('pid', 'w').write(str(cluster.submit(os.getpid).result()))")["status"] == "ok"

    run("client = cluster.client")
    run(start)
    until(lambda: not is_running(int((tmp_path / "pid").read_text())))
    assert (
        run("assert client.submit(abs, -1).result() == cluster.map(abs, [1])[0]")["status"] == "ok"
    )
