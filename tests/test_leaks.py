"""Credentials stay out of what is left on a node, and of what users pass on."""

import os
import subprocess
import sys

import pytest
import scripts
from waiting import is_running, until

PLANTED = "planted0123456789abcdef"


def holders(folder, text):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if text.encode() in path.read_bytes()]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_secret_goes_with_the_processes_that_are_killed(tmp_path):
    (tmp_path / "token").write_text(PLANTED)
    (node := tmp_path / "node").mkdir()
    source = """
        import daskrig, shutil, subprocess
        def read():
            return subprocess.check_output('cat "$FILE"', shell=True, text=True)
        cluster = daskrig.Cluster(workers=1, setup=[daskrig.Secret("token", env="FILE")])
        shutil.rmtree(cluster._backend.shared_folder)  # or this test would leave it behind
        print(cluster.submit(read).result(), flush=True)
        input()
    """
    with scripts.started(tmp_path, source, env={**os.environ, "TMPDIR": str(node)}) as driver:
        assert driver.stdout.readline().strip() == PLANTED
        family = [driver, *driver.children(recursive=True)]
        for process in family:
            process.suspend()
        for process in reversed(family):
            process.kill()
        until(lambda: not any(is_running(process.pid) for process in family))
    assert not holders(node, PLANTED)


@pytest.mark.slow
def test_arguments_and_output_reach_the_run_folder_and_the_report_masked(tmp_path):
    (tmp_path / "token").write_text(f"password={PLANTED}-file\n")
    source = """
        import daskrig, logging, os, pathlib, sys
        planted = sys.argv[1]
        def fetch(url):
            token = open(os.environ["FILE"]).read().strip().partition("=")[2]
            print(url, token, os.environ["LOGIN"])
            logging.warning("with %s", token)
            raise ValueError(f"{url} refused {'.' * 440} {token} {os.environ['LOGIN']}")
        items = [
            f"https://me:{planted}@data.invalid/a.nc",
            f"https://me:{planted * 9}@data.invalid/a.nc",
            f"https://data.invalid/b.nc?day=17&X-Amz-Signature={planted * 9}",
            {"url": pathlib.PurePath(f"c.nc?sig={planted * 9}")},
        ]
        steps = [daskrig.Secret("token", env="FILE"), daskrig.Env(LOGIN=f"{planted}-env")]
        with daskrig.Cluster(workers=1, runs_dir="out", setup=steps) as cluster:
            errors = cluster.map(fetch, items, errors="return")
        assert [error.item for error in errors] == [(item,) for item in items]
        print(cluster.run_dir)
    """
    run = scripts.run(tmp_path, source, PLANTED)[0].splitlines()[-1]
    subprocess.run(
        [sys.executable, "-m", "daskrig", "report", run, "-o", "a.html"], cwd=run, check=True
    )
    assert not holders(tmp_path / "out", PLANTED[:9])
    assert not holders(tmp_path / "out", PLANTED[-9:])
    suffixes = {path.suffix for path in holders(tmp_path / "out", "b.nc?day=17")}
    assert suffixes >= {".jsonl", ".log", ".html"}
