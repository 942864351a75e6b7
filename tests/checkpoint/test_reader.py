"""`daskrig.Checkpoint` reads what a call has kept, whenever it is asked."""

import json
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import scripts
from waiting import until

from daskrig import Checkpoint, ConfigError, DaskrigError
from daskrig._checkpoint import Keys, Store

FROZEN = Path(__file__).with_name("frozen")


def writer(folder, version=0):
    return Store(folder, {"version": str(version)}, "restart", print)


def keep(open_checkpoint, results):
    keys = [Keys(None)((item,)) for item in results]
    open_checkpoint.add(keys, [pickle.dumps(value) for value in results.values()])


def copy_of(sample, tmp_path):
    folder = Path(shutil.copytree(FROZEN / sample, tmp_path / sample))
    for path in (folder, *folder.iterdir()):
        path.chmod(0o500 if path.is_dir() else 0o400)
    return folder


@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_a_dict_through_additions_replacements_and_restarts(tmp_path, seed):
    draw = random.Random(seed)
    expected = {}
    writer(tmp_path / "c").close()
    kept = Checkpoint(tmp_path / "c")
    for version in range(20):
        expected.clear()
        with writer(tmp_path / "c", version) as open_checkpoint:
            for _ in range(draw.randrange(8)):
                new = {draw.randrange(9): draw.random() for _ in range(draw.randrange(3))}
                keep(open_checkpoint, new)
                open_checkpoint.add([b"daskrig:a-note.."], [b"{}"])
                expected |= new
                if draw.random() < 0.4:
                    assert len(kept) == len(expected)
                    assert list(kept.values()) == list(expected.values())
                    assert list(map(kept.get, range(9))) == list(map(expected.get, range(9)))


def test_a_record_that_is_half_written_appears_once_it_is_whole(tmp_path):
    with writer(tmp_path / "c") as open_checkpoint:
        keep(open_checkpoint, {1: "one", 2: "two"})
    path = tmp_path / "c" / "daskrig-results.bin"
    whole = path.read_bytes()
    path.write_bytes(b"")
    kept = Checkpoint(tmp_path / "c")
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        assert list(kept.values()) == ["one", "two"][: size * 2 // len(whole)]
        assert path.stat().st_size == size


def test_values_are_loaded_only_when_they_are_asked_for(tmp_path):
    with writer(tmp_path / "c") as open_checkpoint:
        open_checkpoint.add([b"a" * 16, b"b" * 16], [pickle.dumps(1), b"cno_such_module\nx\n."])
    values = Checkpoint(tmp_path / "c").values()
    assert next(values) == 1
    with pytest.raises(DaskrigError, match=r"no_such_module(.|\n)*importable"):
        next(values)


@pytest.mark.slow
def test_it_reads_a_sweep_that_is_running_and_leaves_it_undisturbed(tmp_path):
    source = """
        import os, time, daskrig

        def simulate(rate, site):
            while rate > 2 and not os.path.exists("go"):
                time.sleep(0.02)
            return None if rate == 0 else f"{site} {rate}"

        with daskrig.Cluster(workers=1) as cluster:
            options = dict(checkpoint="c", key=lambda rate, site: rate)
            cluster.map(simulate, range(3), "abc", **options)
            print(cluster.map(simulate, range(5), "abcde", **options))
        """
    with scripts.started(tmp_path, source) as process:
        until((tmp_path / "c" / "daskrig-results.bin").exists)
        kept = Checkpoint(tmp_path / "c", key=lambda rate, site: rate)
        until(lambda: len(kept) == 3 and list((tmp_path / "c").glob("lock.*")))
        assert [kept.get(n, "?", default=0) for n in range(4)] == [None, "b 1", "c 2", 0]
        (tmp_path / "go").touch()
        out, err = process.communicate(timeout=60)
    assert out.strip() == str([None, "b 1", "c 2", "d 3", "e 4"]), err
    assert set(kept.values()) == {None, "b 1", "c 2", "d 3", "e 4"}


@pytest.mark.slow
def test_it_finds_every_item_of_the_released_format_and_changes_no_byte(tmp_path):
    folder = copy_of("format-1", tmp_path)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    definitions = (FROZEN / "sample.py").read_text().partition("if __name__")[0]
    reading = """
kept = daskrig.Checkpoint(sys.argv[1])
wrong = [n for n, item in enumerate(items()) if kept.get(n, item) != measure(n, item, prefix="s")]
print(json.dumps([wrong, len(kept) - len(items()), len(list(kept.values())) - len(kept)]))
"""
    assert json.loads(scripts.run(tmp_path, definitions + reading, folder)[0]) == [[], 1, 0]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("sample", ["stateful-1", "stateful-2"])
def test_notes_are_no_results_and_a_missing_class_is_named(tmp_path, sample, monkeypatch):
    monkeypatch.setattr("daskrig._snapshot.classes._classes", {})  # Other tests define a `Job`.
    kept = Checkpoint(copy_of(sample, tmp_path))
    assert len(kept) == 3
    with pytest.raises(DaskrigError, match=r"__main__\.Job is not defined"):
        kept.get("a.csv")


def test_what_is_no_checkpoint_of_a_map_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="There is no checkpoint"):
        Checkpoint(tmp_path / "missing")
    assert not (tmp_path / "missing").exists()
    writer(tmp_path / "open").close()
    (tmp_path / "open").chmod(0o777)
    with pytest.raises(ConfigError, match="Other users can write"):
        Checkpoint(tmp_path / "open")


@pytest.mark.slow
def test_a_checkpoint_of_tiles_is_refused(tmp_path, cluster):
    cluster.tiles(np.negative, np.ones((4, 4)), size=2, checkpoint=tmp_path / "c")
    with pytest.raises(ConfigError, match="of `tiles`"):
        Checkpoint(tmp_path / "c")
