import datetime
import functools
import http.server
import importlib
import json
import os
import signal
import stat
import sys
import threading
import zipfile
from pathlib import Path

import distributed
import psutil
import pytest
import scripts
from waiting import until

import daskrig
from daskrig import Aws, ConfigError, Env, Install, Preload, Secret, SetupError, Upload
from daskrig._backend import Backend
from daskrig._setup import archives
from daskrig._worker import node_folder

BUILDER = """
import shutil
def build_wheel(folder, config_settings=None, metadata_directory=None):
    return shutil.copy("zipped-1-py3-none-any.whl", folder).rpartition("/")[2]
"""


def make_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def make_wheel(folder, name, version=1, needs=""):
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"VALUE = {version}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": f"{name}.py,,\n{info}/METADATA,,\n",
    }
    return make_zip(folder / f"{name}-{version}-py3-none-any.whl", files)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The URL of `tmp_path`, and the requests for it."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


@pytest.fixture
def debug():
    """Enough for steps that are refused before they are sent."""
    with daskrig.Cluster("debug") as cluster:
        yield cluster


def value_in():
    return lambda name: importlib.import_module(name).VALUE


@pytest.mark.slow
def test_uploads_of_every_kind_need_no_shared_disk(start, tmp_path):
    (tmp_path / "single.py").write_text("VALUE = 'module'")
    (tmp_path / "bundle" / "inner").mkdir(parents=True)
    (tmp_path / "bundle" / "__init__.py").write_text("from .inner.deep import VALUE")
    (tmp_path / "bundle" / "inner" / "deep.py").write_text("VALUE = 'package'")
    (tmp_path / "bundle" / "inner" / "loop").symlink_to(tmp_path / "bundle")
    (tmp_path / "bundle" / ".env").write_text("hunter2")
    (tmp_path / "my table.csv").write_text("1,2")
    make_zip(tmp_path / "main.ZIP", {"repo-main/wrapped.py": "VALUE = 'zip'"})
    make_wheel(tmp_path, "wheeled")
    names, path = ["single", "bundle", "wrapped", "wheeled"], list(sys.path)

    def look():
        home = Path(distributed.get_worker().local_directory)
        table = home / "my table.csv"
        return table.read_text(), (home / "bundle" / ".env").exists(), table.resolve()

    with start(setup=[Upload(each) for each in tmp_path.iterdir()]) as cluster:
        tmp_path.rename(tmp_path.with_name(f"{tmp_path.name}-moved"))
        assert cluster.map(value_in(), names) == ["module", "package", "zip", 1]
        text, has_hidden_file, copy = cluster.submit(look).result()
        assert (text, has_hidden_file) == ("1,2", False)
        tmp_path.mkdir()
        (tmp_path / "single.py").write_text("VALUE = 'edited'")
        cluster.setup(Upload(tmp_path / "single.py"))
        assert cluster.map(value_in(), ["single"]) == ["edited"]
    assert (sys.path, set(names) & set(sys.modules), copy.exists()) == (path, set(), False)


def test_an_archive_cant_write_outside_its_folder(debug, tmp_path):
    for entry in ["../out.py", "/tmp/out.py", "a/../../out.py", "..\\out.py"]:
        for step in (Upload, Install):
            with pytest.raises(ConfigError, match="outside its folder"):
                debug.setup(step(make_zip(tmp_path / "bad.zip", {entry: ""})))


def test_what_is_too_large_or_damaged_is_refused_unread(debug, tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w") as archive:
        archive.writestr("zeros", "")
        archive.filelist[0].file_size = archives.MOST_BYTES + 1
    with open(tmp_path / "sparse.bin", "wb") as file:
        file.truncate(archives.MOST_BYTES + 1)
    (tmp_path / "torn.whl").write_text("<html>")
    for name, message in [("bomb.zip", "1 GiB"), ("sparse.bin", "1 GiB"), ("torn.whl", "a zip")]:
        with pytest.raises(ConfigError, match=message):
            debug.setup(Upload(tmp_path / name))


def test_a_nodes_folder_is_swept_away_only_when_no_worker_holds_it(tmp_path):
    first, second = (
        node_folder.NodeFolder(str(tmp_path), "run", tmp_path / "own") for _ in range(2)
    )
    made = first.once("step", lambda folder: (folder / "file").touch())
    assert second.once("step", lambda folder: 1 / 0) == made
    first.release()
    node_folder.sweep(str(tmp_path))
    assert (made / "file").exists()
    second.release()
    node_folder.sweep(str(tmp_path))
    assert not os.listdir(tmp_path)


def test_a_nodes_folder_that_others_can_write_to_is_not_imported_from(tmp_path):
    first = node_folder.NodeFolder(str(tmp_path), "run", tmp_path / "own")
    first.release()
    first.path.chmod(0o777)
    assert node_folder.NodeFolder(str(tmp_path), "run", tmp_path / "own").path == tmp_path / "own"


@pytest.mark.slow
def test_installs_and_uploads_come_once_per_node_and_leave_the_environment_alone(
    tmp_path, served, monkeypatch
):
    url, requests = served
    make_wheel(tmp_path, "fetched", needs="Requires-Dist: numpy\n")
    project = '[build-system]\nrequires = []\nbuild-backend = "builder"\nbackend-path = ["."]'
    built = make_wheel(tmp_path, "zipped")
    source = {"pyproject.toml": project, "builder.py": BUILDER, built.name: built.read_bytes()}
    make_zip(tmp_path / "main.zip", {f"repo-main/{name}": text for name, text in source.items()})
    zipfile.ZipFile(make_wheel(tmp_path, "older")).extractall(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    wanted = [f"{url}/fetched-1-py3-none-any.whl", f"{url}/main.zip"]
    steps = [Install(*wanted, make_wheel(tmp_path, "older", 2))]
    with daskrig.Cluster(workers=2, setup=steps, progress=False) as cluster:
        assert cluster.map(value_in(), ["fetched", "zipped", "older"]) == [1, 1, 2]
        for pid in (pids := set(cluster.client.run(os.getpid).values())):
            os.kill(pid, signal.SIGKILL)
        until(lambda: not pids & {worker.pid for worker in cluster._registry.ready()})
        (place,) = cluster.map(lambda _: __import__("fetched").__file__, [0])
        assert sorted(requests) == ["/fetched-1-py3-none-any.whl", "/main.zip"]

        cluster.wait()
        (tmp_path / "big.bin").write_bytes(data := os.urandom(1024) * 17 * 1024)  # two pieces
        cluster.setup(Upload(tmp_path / "big.bin"))
        found = cluster.client.run(lambda dask_worker: f"{dask_worker.local_directory}/big.bin")
        (copy,) = {Path(path).resolve() for path in found.values()}
        assert (len(found), copy.read_bytes() == data) == (2, True)

        make_zip(tmp_path / "bad.zip", {"../out.py": ""})
        with pytest.raises(SetupError, match="outside its folder"):
            cluster.setup(Install(f"{url}/bad.zip"))
        with pytest.raises(SetupError, match=r"(?s)pip ended.*404") as caught:
            cluster.setup(Install(url.replace("//", "//me:hunter2@") + "/missing.zip"))
        assert "hunter2" not in str(caught.value)
    assert not os.path.exists(place)
    assert importlib.util.find_spec("fetched") is None
    assert (tmp_path / "site" / "older.py").read_text() == "VALUE = 1"


@pytest.mark.slow
def test_variables_and_a_private_secret_arrive_are_renewed_and_are_removed(
    start, tmp_path, monkeypatch
):
    def blas_threads():
        import numpy  # noqa: F401
        import threadpoolctl

        found = threadpoolctl.threadpool_info()
        return {pool["num_threads"] for pool in found if pool["user_api"] == "blas"}

    def look(_):
        path = Path(os.environ["TOKEN_FILE"])
        return path.read_text(), stat.S_IMODE(path.stat().st_mode), path

    (token := tmp_path / "token").write_text("first")
    monkeypatch.setattr("daskrig._setup.driver._LOOK_SECONDS", 0.05)
    before = blas_threads()
    with start(setup=[Env(GONE="soon"), Secret(token, env="TOKEN_FILE")]) as cluster:
        monkeypatch.setenv("SURVEY_A", "it's $a\nb")
        monkeypatch.setenv("SURVEY_B", "b")
        variables = {k: v for k, v in os.environ.items() if k not in ("GONE", "TOKEN_FILE")}
        cluster.setup(Env("SURVEY_*", SURVEY_B=2, GONE=None, OMP_NUM_THREADS=3))
        assert cluster.map(os.getenv, ["SURVEY_A", "SURVEY_B", "GONE"]) == ["it's $a\nb", "2", None]
        assert cluster.submit(blas_threads).result() == {3}

        ((text, mode, copy),) = cluster.map(look, [0])
        assert (text, mode, copy == token) == ("first", 0o600, False)
        token.write_text("second")
        until(lambda: cluster.map(look, [0]) == [("second", 0o600, copy)])
    assert (copy.exists(), token.exists()) == (False, True)
    assert (dict(os.environ), blas_threads()) == (variables, before)


@pytest.mark.slow
def test_secrets_need_encryption_beyond_loopback(foreign, tmp_path, monkeypatch):
    monkeypatch.setattr(Backend, "private", False)
    (tmp_path / "token").write_text("hunter2")
    with foreign.attach(setup=[Preload("open", int)]) as cluster:
        for step in (Secret(tmp_path / "token"), Env(A="1"), Install("http://me:pw@127.0.0.1/a")):
            with pytest.raises(ConfigError, match="tls=False"):
                cluster.setup(step)
    with foreign.attach(setup=[Env(A="1")], tls=False) as cluster:
        assert cluster.map(os.getenv, ["A"]) == ["1"]


@pytest.mark.slow
def test_the_openmp_limit_reaches_every_thread_of_a_worker():
    [library, *_] = (
        Path(importlib.util.find_spec("sklearn").origin)
        .parents[1]
        .glob("scikit_learn.libs/libgomp*")
    )

    def load():
        import ctypes
        import threading

        return ctypes.CDLL(str(library)), threading.Barrier(2)

    def limit():
        openmp, both_threads = daskrig.preloaded("openmp")
        both_threads.wait(30)
        return openmp.omp_get_max_threads()

    steps = [Preload("openmp", load)]
    with daskrig.Cluster(workers=1, threads=2, setup=steps, progress=False) as cluster:
        for threads in (5, 3):
            cluster.setup(Env(OMP_NUM_THREADS=threads))
            futures = [cluster.client.submit(limit, pure=False) for _ in range(2)]
            assert cluster.client.gather(futures) == [threads, threads]


@pytest.fixture
def no_aws(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_missing_aws_credentials_are_explained(debug, no_aws, tmp_path):
    (tmp_path / "keys.csv").write_text("id,hunter2")
    for step, message in [
        (Aws(), "^`Aws` found no credentials"),
        (Aws("nobody"), "could not be found"),
        (Aws(file=tmp_path / "missing"), "can't find"),
        (Aws(file=tmp_path / "keys.csv"), "Unable to parse"),
    ]:
        with pytest.raises(ConfigError, match=message):
            debug.setup(step)


def test_aws_follows_botocores_variables_for_the_profile_and_for_s3(no_aws, tmp_path, monkeypatch):
    keys = "[{0}]\naws_access_key_id = {0}\naws_secret_access_key = s\n"
    (tmp_path / "keys").write_text(keys.format("default") + keys.format("work"))
    monkeypatch.setenv("AWS_DEFAULT_PROFILE", "work")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9")
    with daskrig.Cluster("debug", setup=[Aws(file=tmp_path / "keys")]) as cluster:
        seen = cluster.map(os.getenv, ["AWS_ACCESS_KEY_ID", "AWS_S3_ENDPOINT"])
    assert seen == ["work", "127.0.0.1:9"]


def issue(folder, key, seconds):
    """Give the profile `survey` temporary credentials."""
    if not (config := folder / "AWS_CONFIG_FILE").exists():
        config.write_text(
            f"[profile survey]\nregion = us-east-1\ncredential_process = cat {folder}/issued\n"
        )
    end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=seconds)
    keys = {"AccessKeyId": key, "SecretAccessKey": "s", "SessionToken": f"token-{key}"}
    (folder / "new").write_text(json.dumps({"Version": 1, "Expiration": str(end), **keys}))
    (folder / "new").replace(folder / "issued")


def test_credentials_that_cannot_be_renewed_are_mentioned(no_aws, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("daskrig._setup.driver._LOOK_SECONDS", 0.02)
    monkeypatch.setattr("daskrig._setup.aws._MOST_SECONDS", 0.5)
    issue(tmp_path, "old", 300)
    with daskrig.Cluster("debug", setup=[Aws("survey")]) as cluster:
        (tmp_path / "issued").unlink()
        until(lambda: "can't be renewed" in capsys.readouterr().err, 30)
        assert cluster.map(os.getenv, ["AWS_ACCESS_KEY_ID"]) == ["old"]


@pytest.mark.slow
def test_workers_read_from_s3_with_temporary_credentials_that_are_renewed(
    no_aws, tmp_path, monkeypatch
):
    from moto.server import ThreadedMotoServer

    def connect():
        import botocore.session

        return botocore.session.Session().create_client("s3")

    def read():
        s3, signed = daskrig.preloaded("s3"), []
        s3.meta.events.register("before-send", lambda request, **_: signed.append(request.headers))
        s3.create_bucket(Bucket="survey")
        s3.put_object(Bucket="survey", Key="a", Body=b"data")
        body = s3.get_object(Bucket="survey", Key="a")["Body"].read()
        return body, signed[-1]["X-Amz-Security-Token"]

    monkeypatch.setattr("daskrig._setup.driver._LOOK_SECONDS", 0.05)
    monkeypatch.setattr("daskrig._setup.aws._MOST_SECONDS", 0.2)
    issue(tmp_path, "old", 300)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        url = f"http://127.0.0.1:{server._server.server_port}"
        # The workers have no profile, so only the step can tell them who they are.
        steps = [
            Env(AWS_CONFIG_FILE=os.devnull),
            Aws("survey", endpoint=url),
            Preload("s3", connect),
        ]
        with daskrig.Cluster(workers=1, setup=steps, progress=False) as cluster:
            assert cluster.submit(read).result() == (b"data", b"token-old")
            issue(tmp_path, "new", 3600)
            until(lambda: cluster.submit(read).result() == (b"data", b"token-new"))
    finally:
        server.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", ["local", pytest.param("slurm", marks=pytest.mark.service("slurm"))]
)
def test_a_planted_secret_is_in_no_script_log_record_repr_or_command_line(target, no_aws, tmp_path):
    planted = "planted-" + os.urandom(8).hex()
    (tmp_path / "token").write_text(f"{planted}-file")
    (tmp_path / "keys").write_text(
        f"[default]\naws_access_key_id = {planted}-id\naws_secret_access_key = {planted}-key"
    )
    source = """
        import logging, os, sys, daskrig as d, daskrig._cli
        logging.basicConfig(level="DEBUG")
        steps = [d.Env(TOKEN=input()), d.Secret("token", env="FILE"), d.Aws(file="keys")]
        def careless():
            raise ValueError(os.environ["TOKEN"], os.environ["AWS_SECRET_ACCESS_KEY"],
                             open(os.environ["FILE"]).read())
        with d.Cluster(sys.argv[1], workers=1, interface="lo", memory="500MiB", walltime="5min",
                       runs_dir="runs", setup=steps) as cluster:
            assert cluster.map(os.getenv, ["TOKEN"])[0].startswith("planted")
            print("ready", flush=True)
            input()
            try:
                cluster.setup(careless)
            except d.SetupError as error:
                print(error)
            print(steps, cluster, cluster.spec, cluster._repr_html_())
        daskrig._cli.main(["report", str(cluster.run_dir), "-o", "runs/report.html"])
    """

    def files():
        return [p.read_text(errors="replace") for p in tmp_path.glob("runs/**/*") if p.is_file()]

    with scripts.started(tmp_path, source, target) as script:
        print(planted, file=script.stdin, flush=True)
        assert script.stdout.readline() == "ready\n", script.communicate()
        texts = [*files(), *(str(p.info["cmdline"]) for p in psutil.process_iter(["cmdline"]))]
        out, err = script.communicate("\n", timeout=150)
    assert "ValueError: ('***', '***', '***')" in out, err
    assert (tmp_path / "runs" / "report.html").exists(), err
    assert not [text for text in [*texts, *files(), out, err] if planted in text]


@pytest.mark.slow
@pytest.mark.service("gateway")
def test_a_gateway_needs_no_option_for_variables(capsys):
    settings = {"address": os.environ["DASK_GATEWAY__ADDRESS"], "workers": 1, "progress": False}
    with daskrig.Cluster("gateway", setup=[Env(TOKEN="a")], **settings) as cluster:
        assert cluster.map(lambda name: print("heard") or os.getenv(name), ["TOKEN"]) == ["a"]
    assert capsys.readouterr().out.endswith("] heard\n")
