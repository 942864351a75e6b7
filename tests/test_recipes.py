"""Each recipe runs as a user would run it, and then hands over some of its variables."""

import csv
import json
import math
import os
import re
import shutil
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scripts
from distributed.system import MEMORY_LIMIT
from foreign_clusters import RESTFUL, Foreign, gateway_at
from waiting import until

from daskrig._cli import main

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def source(name):
    return (ROOT / "examples" / f"{name}.py").read_text()


def run(folder, text, *args, then="None", **options):
    """Return what the script prints, and the value of the expression `then` at its end."""
    ending = f"\nimport json\nprint(json.dumps({then}, default=str))\n"
    out, err = scripts.run(folder, text + ending, *args, **options)
    assert "Traceback" not in err
    printed, _, value = out.rstrip().rpartition("\n")
    return printed, json.loads(value)


def edited(text, old, new):
    assert text.count(old) == 1
    return text.replace(old, new)


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """Two workers that Dask's own commands started, in a folder of their own."""
    with Foreign(tmp_path_factory.mktemp("theirs"), **RESTFUL) as cluster:
        for name in ("ada", "bob"):
            cluster.add_worker("--name", name, "--no-nanny")
        log = cluster.folder / "scheduler-0.log"
        until(lambda: log.read_text().count("Starting worker compute stream") == 2, 120)
        yield cluster


def test_the_manual_links_every_recipe():
    linked = re.findall(r"examples/(\w+\.py)", (ROOT / "docs" / "recipes.md").read_text())
    assert {*linked, "galaxies.py"} == {path.name for path in (ROOT / "examples").glob("*.py")}


def test_evolution_finds_the_rates_with_one_simulator_for_each_recycled_worker(tmp_path):
    then = "[birth, death, list(simulators)]"
    # A fast machine could finish within one lifetime, so pause until the first workers are gone.
    pause = """simulators.update(used)
        if generation == 10:
            from waiting import is_running, until
            until(lambda: not any(is_running(pid) for pid, _ in simulators))"""
    text = edited(source("evolution"), "simulators.update(used)", pause)
    text = edited(text, 'LIFETIME = "5s"', 'LIFETIME = "1s"')
    shutil.copy(ROOT / "tests" / "waiting.py", tmp_path)
    _, (birth, death, simulators) = run(tmp_path, text, then=then)
    assert (birth, death) == pytest.approx((1.1, 0.7), abs=0.02)
    processes, serials = map(set, zip(*simulators, strict=True))
    assert len(processes) == len(serials) == len(simulators) > 2


@pytest.mark.parametrize("attached", [False, True], ids=["locally", "scheduler file"])
def test_the_steady_search_replaces_each_candidate_and_logs_where_it_ran(
    tmp_path, request, attached
):
    args = [request.getfixturevalue("theirs").file] if attached else []
    then = "[lowest, [path.stem for path in cluster.run_dir.glob('workers/*.log')]]"
    _, (lowest, started) = run(tmp_path, source("steady_state"), *args, then=then)
    assert lowest == pytest.approx(-9.103852, abs=1e-3)  # the triangular bipyramid

    log = (tmp_path / "search.log").read_text()
    order = "".join(word[0] for word in re.findall(r"submitted|candidate", log))
    assert order == "s" * 4 + "cs" * 36 + "c" * 4
    places = dict(re.findall(r"candidate (\d+) .* on (\S+)", log))
    assert sorted(map(int, places)) == list(range(40))
    assert set(places.values()) <= set(["ada", "bob"] if attached else started)


@pytest.mark.parametrize("attached", [False, True], ids=["debug", "address"])
def test_the_root_histogram_is_that_of_the_whole_files_each_kept_on_one_worker(
    tmp_path, request, attached
):
    uproot = pytest.importorskip("uproot")
    target = request.getfixturevalue("theirs").address if attached else "debug"
    spy = 'print("proxy", os.environ["X509_USER_PROXY"], oct(os.stat(os.environ["X509_USER_PROXY"])'
    spy += ".st_mode)); "
    text = edited(source("root_histogram"), 'print("opening"', spy + 'print("opening"')
    # An idle worker may help with another's file, so load can blur where chunks run. With one
    # chunk in flight at a time nobody has a backlog, and only affinity keeps a file in place.
    call = "cluster.reduce(fill, paths, starts, combine=operator.add, affinity=file_of)"
    one = call.replace("paths, starts", "[path], [start]")
    singly = f"[{one} for path, start in chunks]; print('together'); counts = "
    out, _ = run(tmp_path, edited(text, "counts = ", singly), target)

    events = uproot.concatenate(f"{tmp_path}/run*.root:events", library="np")
    expected = np.histogram(events["mass"][events["pt"] > 30], 30, (60, 120))[0]
    assert np.load(tmp_path / "histogram.npy").tolist() == expected.tolist()
    assert "a peak at 91 GeV" in out

    (mode,) = {mode for _, mode in re.findall(r"proxy (\S+) (\S+)", out)}
    assert mode == "0o100600"
    opened = Counter(re.findall(r"(?:\[(\w+)\] )?opening (\S+)", out))
    assert set(opened.values()) == {1}
    singly = re.findall(r"(?:\[(\w+)\] )?opening (\S+)", out.partition("together")[0])
    assert sorted(name for _, name in singly) == [f"run{number}.root" for number in range(4)]
    assert {worker for worker, _ in singly} == ({"ada", "bob"} if attached else {""})


def test_the_two_stages_give_what_one_loop_does_and_only_the_pool_classifies(tmp_path):
    pytest.importorskip("sklearn")
    then = """[
        confusion.diagonal().tolist(),
        train().predict(prepare(digits.images[TRAINING:])).tolist(),
        digits.target[TRAINING:].tolist(),
        np.allclose(ink, sum(map(straighten, digits.images))),
        cluster.run_dir,
    ]"""
    _, (right, taken, true, is_same_ink, run_dir) = run(tmp_path, source("two_stages"), then=then)
    assert right == [sum(a == b == n for a, b in zip(taken, true, strict=True)) for n in range(10)]
    assert sum(right) > 0.9 * len(true)
    assert is_same_ink
    main(["report", run_dir, "-o", str(tmp_path / "items.csv")], standalone_mode=False)
    assert sum(row["worker"].startswith("model-") for row in rows(tmp_path / "items.csv")) == 9


def test_the_delayed_analysis_finds_periods_and_keeps_its_logs_and_timings(tmp_path):
    _, (fine, pages) = run(tmp_path, source("delayed_analysis"), then="[fine, logbook.pages]")
    assert [1 / f for f in fine] == pytest.approx([0.57, 1.31, 2.9, 5.37], rel=0.01)
    stars = re.findall(r"star (\d) peaks", str(pages))
    assert sorted(stars) == list("00112233")

    timings = rows(tmp_path / "timings.csv")
    kinds = Counter(row["item"].partition("-")[0] for row in timings)
    assert (kinds["observe"], kinds["search"]) == (4, 8)
    searches = [row for row in timings if row["item"].startswith("search")]
    assert all(float(row["seconds"]) > 0 for row in searches)
    assert Counter(row["worker"] for row in searches) == {w: len(m) for w, m in pages.items()}


def test_every_worker_has_the_zarr_codec_and_its_share_of_the_memory(tmp_path):
    pytest.importorskip("zarr")
    asking = "\n    cluster.wait()\n    seen = cluster.client.run(brightness, 0)"
    text = edited(source("zarr_codec"), "\n\nprint(", asking + "\n\nprint(")
    then = "[curve, movie.mean(axis=(1, 2)).tolist(), list(seen.values()), cluster.spec.memory]"
    out, (curve, expected, seen, memory) = run(tmp_path, text, then=then)
    assert curve == expected
    assert "fades in 8.00 frames" in out
    assert seen == [expected[0]] * 2
    stored = json.loads((tmp_path / "movie.zarr" / ".zarray").read_text())
    assert stored["compressor"] == {"id": "steps"}

    assert 2 * memory == pytest.approx(MEMORY_LIMIT / 2, rel=0.01)


@pytest.fixture
def store():
    """An S3 server on loopback, and the requests that it has had."""
    moto = pytest.importorskip("moto.server")
    from werkzeug.serving import make_server

    application, requests = moto.DomainDispatcherApplication(moto.create_backend_app), []

    def recording(environ, respond):
        requests.append(dict(environ))
        return application(environ, respond)

    server = make_server("127.0.0.1", 0, recording, threaded=True)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(server.serve_forever)
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


@pytest.mark.service("gateway")
def test_a_running_gateway_cluster_reads_s3_with_the_drivers_credentials(
    tmp_path, monkeypatch, store
):
    boto3, *_ = map(pytest.importorskip, ["boto3", "dask_gateway", "rasterio"])
    endpoint, requests = store
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    isolated = {"AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1"}
    isolated |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    login = {"AWS_ACCESS_KEY_ID": "MADEUPKEY", "AWS_SECRET_ACCESS_KEY": "made-up-secret"}
    # The mark keeps the recipe off the clusters of other tests.
    options = {"environment": {**isolated, "MARK": uuid.uuid4().hex}}
    for name, value in {**isolated, **login, "DASKRIG_OPTIONS": json.dumps(options)}.items():
        monkeypatch.setenv(name, value)
    boto3.Session().client("s3", "us-east-1", endpoint_url=endpoint).create_bucket(Bucket="survey")

    # Should the endpoint not arrive, fail before GDAL can turn to Amazon.
    opening = '    with rasterio.open(f"s3:'
    guard = f"    assert {endpoint.removeprefix('http://')!r} in os.environ['AWS_S3_ENDPOINT']\n"
    text = "import os\n" + edited(source("gateway_raster"), opening, guard + opening)
    with (
        gateway_at(os.environ["DASK_GATEWAY__ADDRESS"]) as gateway,
        gateway.new_cluster(**options) as running,
    ):
        running.scale(1)
        then = "[area, cluster.dashboard]"
        _, (area, dashboard) = run(tmp_path, text, "survey", endpoint, then=then)
        assert running.name in dashboard
        assert running.name in [cluster.name for cluster in gateway.list_clusters()]

    assert area == pytest.approx(math.pi * 9**2 * math.log(2), rel=0.002)
    reads = [request for request in requests if "GDAL" in request.get("HTTP_USER_AGENT", "")]
    assert reads
    assert all("Credential=MADEUPKEY/" in read["HTTP_AUTHORIZATION"] for read in reads)
    # Without the recipe's setting, GDAL lists the folder and looks for files beside the raster.
    assert {read["PATH_INFO"] for read in reads} == {"/survey/daskrig-example/hill.tif"}


def test_scikit_learn_and_scipy_compute_on_the_workers_what_they_would_alone(tmp_path):
    pytest.importorskip("sklearn")
    then = """[
        search.cv_results_["mean_test_score"].tolist(),
        search.set_params(n_jobs=1).fit(points, labels).cv_results_["mean_test_score"].tolist(),
        fit.x.tolist(),
        differential_evolution(misfit, bounds, updating="deferred", seed=0).x.tolist(),
        fit.nit,
        cluster.run_dir,
    ]"""
    _, found = run(tmp_path, source("sklearn_scipy"), then=then)
    scores, serial_scores, line, serial_line, generations, run_dir = found
    assert scores == serial_scores
    assert max(scores) > 0.9
    assert line == pytest.approx(serial_line)
    assert line == pytest.approx([656.3, 0.8], abs=0.02)

    main(["report", run_dir, "-o", str(tmp_path / "items.csv")], standalone_mode=False)
    items = rows(tmp_path / "items.csv")
    fits = [row for row in items if "fit_and_score" in row["item"]]
    assert fits
    assert len(items) - len(fits) >= 30 * (generations + 1)
