"""Checkpoints as users meet them: through `map` and `stream`, in scripts that get killed."""

import fractions
import functools
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import chaos
import psutil
import pytest
from waiting import is_running, until

from daskrig import ConfigError, DaskrigError, TaskError
from daskrig._checkpoint import Keys, Store, stored_identity

FROZEN = Path(__file__).parent / "frozen"

SCRIPT = """
import dataclasses, enum, os, sys, time, typing
import daskrig

@dataclasses.dataclass(frozen=True)
class Site:
    number: int
    tags: frozenset = frozenset({"north", "coast", "rock"})

class Kind(enum.Enum):
    GOOD = 1

class Range(typing.NamedTuple):
    low: int

@dataclasses.dataclass(slots=True)
class Fit:
    kind: Kind
    range: Range

SCALE = 2

def scaled(number):
    return number * SCALE

class Model:
    def fit(self, site):
        with open("ran", "a") as file:
            print(site.number, file=file)
        while site.number >= 30 and os.path.exists("hold") and "north" in {"north", "south"}:
            time.sleep(0.01)
        return Fit(Kind.GOOD, Range(scaled(site.number)))

with daskrig.Cluster(sys.argv[1], workers=1, progress=False) as cluster:
    if "edited" in sys.argv:
        SCALE = 3
        try:
            cluster.map(Model().fit, [Site(0)], checkpoint="fits.ckpt")
        except daskrig.ConfigError as error:
            print(error, file=sys.stderr)
        SCALE = 2
    sites = map(Site, range(int(sys.argv[2])))
    for outcome in cluster.stream(Model().fit, sites, checkpoint="fits.ckpt"):
        assert outcome.value == Fit(Kind.GOOD, Range(outcome.index * 2)), outcome
        assert isinstance(outcome.value.range, Range)
        print(outcome.index, flush=True)
"""


def start(folder, *arguments, seed=0):
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONHASHSEED": str(seed)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    out, err = process.communicate(timeout=150)
    assert process.returncode == 0, err
    return out, err


def rerun(cluster, fn, items, folder, **options):
    """The values in input order, and the items that had to be run."""
    outcomes = sorted(
        cluster.stream(fn, items, checkpoint=folder, **options), key=lambda o: o.index
    )
    return [o.value for o in outcomes], [o.args[0] for o in outcomes if o.attempts]


@pytest.mark.slow
def test_a_killed_script_shuts_out_others_until_then_and_resumes_on_any_back_end(cluster, tmp_path):
    script, ran = tmp_path / "fit.py", tmp_path / "ran"
    script.write_text(SCRIPT)
    (tmp_path / "hold").touch()
    with start(tmp_path, script, "local", "40", seed=1) as first:
        try:
            finished = {int(first.stdout.readline()) for _ in range(30)}
            with pytest.raises(ConfigError, match=f"in use by process {first.pid}"):
                cluster.map(abs, [1], checkpoint=tmp_path / "fits.ckpt")
            workers = psutil.Process(first.pid).children(recursive=True)
        finally:
            first.kill()
    until(lambda: not any(is_running(worker.pid) for worker in workers))
    (tmp_path / "hold").unlink()

    moved = tmp_path / "renamed.py"
    moved.write_text("# Everything is further down now.\n\n" + SCRIPT)
    for target, count in ("debug", 35), ("local", 40):
        ran.unlink()
        out, err = finish(start(tmp_path, moved, target, str(count), "edited", seed=count))
        assert "the global SCALE changed from 2 to 3" in err
        assert sorted(map(int, out.split())) == list(range(count))
        assert set(map(int, ran.read_text().split())) == set(range(count)) - finished
        finished = set(range(count))


def test_the_list_may_grow_and_be_reordered(cluster, tmp_path):
    assert cluster.map(str, [1, 2, 3], checkpoint=str(tmp_path)) == ["1", "2", "3"]
    values, run = rerun(cluster, str, [4, 3, 1.0, 1, True], tmp_path)
    assert (values, run) == (["4", "3", "1.0", "1", "True"], [4, 1.0, True])
    assert rerun(cluster, str, [2, 4], tmp_path) == (["2", "4"], [])


def test_equal_items_keep_their_own_results(cluster, tmp_path):
    first = cluster.map(os.urandom, [8] * 5, checkpoint=tmp_path)
    values, run = rerun(cluster, os.urandom, [8] * 7, tmp_path)
    assert (values[:5], run, len(set(values))) == (first, [8, 8], 7)


def test_a_result_of_none_is_kept_too(cluster, tmp_path):
    for expected in ([1], []):
        assert rerun(cluster, {}.get, [1], tmp_path) == ([None], expected)


@pytest.mark.parametrize("errors", ["raise", "return"])
def test_failed_items_are_run_again(cluster, tmp_path, errors):
    paths = [tmp_path / name for name in "abc"]
    paths[0].write_text("a")
    folder = tmp_path / "c.ckpt"
    cluster.map(Path.read_text, paths[:1], checkpoint=folder)
    if errors == "raise":
        with pytest.raises(FileNotFoundError):
            cluster.map(Path.read_text, paths, checkpoint=folder)
    else:
        results = cluster.map(Path.read_text, paths, checkpoint=folder, errors="return")
        assert [type(result) for result in results] == [str, TaskError, TaskError]
    for path in paths[1:]:
        path.write_text(path.name)
    assert rerun(cluster, Path.read_text, paths, folder) == (list("abc"), paths[1:])


def test_a_stream_that_is_left_early_keeps_what_it_yielded_and_frees_the_folder(cluster, tmp_path):
    with cluster.stream(abs, range(10**9), checkpoint=tmp_path) as stream:
        seen = [next(stream).args[0] for _ in range(20)]
        with pytest.raises(ConfigError, match="another call in this process"):
            cluster.map(abs, [1], checkpoint=tmp_path)
    assert rerun(cluster, abs, seen, tmp_path) == (seen, [])
    dropped = cluster.stream(abs, range(10**9), checkpoint=tmp_path)
    next(dropped)
    del dropped
    until(lambda: not list(tmp_path.glob("lock.*")))


def test_key_names_items_whose_content_varies(cluster, tmp_path):
    def first(name, token):
        return name, token

    options = {"checkpoint": tmp_path, "key": lambda name, token: name}
    cluster.map(first, "ab", [1, 2], **options)
    assert cluster.map(first, "cb", [3, 4], **options) == [("c", 3), ("b", 2)]


def test_an_item_with_no_content_asks_for_a_key_and_frees_the_folder(cluster, tmp_path):
    with pytest.raises(ConfigError, match="key="):
        cluster.map(bool, [1, object()], checkpoint=tmp_path)
    assert cluster.map(bool, [object()], checkpoint=tmp_path, key=lambda _: "it") == [True]


def test_if_changed_refuses_keeps_or_restarts(cluster, tmp_path):
    def times(k):
        return functools.partial(lambda x, k: x * k, k=k)

    assert cluster.map(times(2), [1], checkpoint=tmp_path) == [2]
    with pytest.raises(ConfigError, match="the bound argument k changed from 2 to 3"):
        cluster.map(times(3), [1], checkpoint=tmp_path)
    assert cluster.map(times(3), [1, 2], checkpoint=tmp_path, if_changed="keep") == [2, 6]
    assert cluster.map(times(4), [1, 2], checkpoint=tmp_path, if_changed="restart") == [4, 8]
    with pytest.raises(ConfigError, match="if_changed"):
        cluster.map(times(4), [1], checkpoint=tmp_path, if_changed="ignore")


def test_damage_is_reported_and_only_its_item_is_redone(cluster, tmp_path, capfd, caplog):
    words = [f"word {n}" for n in range(50)]
    cluster.map(str.upper, words, checkpoint=tmp_path)
    results = tmp_path / "daskrig-results.bin"
    results.write_bytes(results.read_bytes().replace(b"WORD 17", b"WORD 71"))
    assert rerun(cluster, str.upper, words, tmp_path) == ([w.upper() for w in words], ["word 17"])
    until(lambda: "is damaged in 1 place" in capfd.readouterr().err + caplog.text)


def test_a_result_that_no_longer_loads_is_run_again(cluster, tmp_path):
    cluster.map(fractions.Fraction, [1, 2], checkpoint=tmp_path)
    with Store(tmp_path, stored_identity(tmp_path), "error", print) as kept:
        key = Keys(None)((2,))
        kept.add([key], [kept.get(key).replace(b"fractions", b"gone_away")])
    assert rerun(cluster, fractions.Fraction, [1, 2], tmp_path) == ([1, 2], [2])


def test_a_full_disk_is_a_clear_error_and_the_run_resumes(cluster, tmp_path):
    def blob(n):
        return bytes([n]) * 100_000

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    cluster.wait()
    with pytest.raises(DaskrigError, match="The disk is full"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_050_000, limits[1]))
        try:
            cluster.map(blob, range(30), checkpoint=tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    values, run = rerun(cluster, blob, range(30), tmp_path)
    assert values == list(map(blob, range(30))) and len(run) == 20


def copy_of(sample, folder):
    folder.mkdir(0o700)
    for path in (FROZEN / sample).iterdir():
        shutil.copyfile(path, folder / path.name).chmod(0o600)
    return folder


@pytest.mark.slow
def test_the_frozen_sample_still_opens_with_every_item(tmp_path):
    folder = copy_of("format-1", tmp_path / "sample")
    for _ in range(2):  # The second time, its manifest has been written anew.
        out, _ = finish(start(tmp_path, FROZEN / "sample.py", folder, seed="random"))
        assert json.loads(out) == {"items": 53, "run": []}


@pytest.mark.slow
@pytest.mark.parametrize(("sample", "after_edits"), [("stateful-1", []), ("stateful-2", [1, 2])])
def test_frozen_samples_resume_and_keep_what_facts_they_have(tmp_path, sample, after_edits):
    def resume():
        return json.loads(finish(start(tmp_path, FROZEN / "stateful.py", folder))[0])

    folder = copy_of(sample, tmp_path / "run.ckpt")
    assert resume() == {"values": ["48 mJy", "56 mJy", "64 mJy"], "run": []}
    for name in "b.csv", "store/part.txt":
        (tmp_path / name).write_text("10")
    assert resume()["run"] == after_edits


@pytest.mark.slow
def test_kills_freezes_and_a_full_disk_leave_the_answer_right_and_nothing_behind(tmp_path):
    landed, _ = chaos.run(tmp_path, count=30_000, kills=7, seed=1)
    assert sum(landed.values()) > 0
