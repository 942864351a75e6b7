import contextlib
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import dask.config
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskrig import ConfigError, DaskrigError, StartupError
from daskrig._spec.machine import this_machine
from daskrig.compat import mintpy as ours
from daskrig.compat._settings import job_settings
from daskrig.compat.mintpy import DaskCluster, _cluster, split_box2sub_boxes

CORES = this_machine().cores
real = pytest.mark.real("mintpy")


@pytest.fixture(autouse=True)
def _end_kept_clusters():
    yield
    while _cluster._clusters:
        _cluster._clusters.popitem()[0].close()


def opened(*args, **kwargs):
    workers = DaskCluster(*args, **kwargs)
    workers.open()
    return workers


@pytest.mark.slow
def test_the_layers_import_without_the_packages_that_they_stand_in_for():
    code = """if True:
        import sys, daskrig
        sys.modules.update(dict.fromkeys(["mintpy", "cars", "ClusterWrap", "dask_jobqueue"]))
        from daskrig.compat import cars, clusterwrap, mintpy
        for layer in (cars, clusterwrap, mintpy):
            assert all(hasattr(layer, name) for name in layer.__all__)
        for layer in (cars, mintpy):
            try:
                layer.install()
            except daskrig.DaskrigError as error:
                print(error)
    """
    said = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "pip install cars" in said and "pip install mintpy" in said


@pytest.mark.parametrize(
    ("size", "pieces", "widths"),
    [
        (100, 4, [25] * 4),
        (104, 40, [10] * 9 + [14]),
        (105, 40, [10] * 10 + [5]),
        (14, 2, [14]),
        (1001, 3, [334, 334, 333]),
        (4, 2, [4]),
    ],
)
def test_boxes_are_cut_as_mintpy_cuts_them(size, pieces, widths):
    boxes, count = split_box2sub_boxes([7, 0, 7 + size, 3], pieces)
    assert [x1 - x0 for x0, _, x1, _ in boxes] == widths and count == len(widths)


@given(st.integers(0, 50), st.integers(1, 9000), st.integers(-1, 300))
def test_every_pixel_is_in_one_box(start, size, pieces):
    boxes, count = split_box2sub_boxes((2, start, 9, start + size), pieces, "y")
    assert (boxes[0][1], boxes[-1][3]) == (start, start + size) and count <= max(1, pieces)
    assert all(before[3] == after[1] for before, after in pairwise(boxes))
    assert all((box[0], box[2]) == (2, 9) and box[1] < box[3] for box in boxes)


def test_thread_variables_are_set_and_put_back(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    before = dict(os.environ)
    assert ours.set_num_threads()["OMP_NUM_THREADS"] == "7" and os.environ == before
    old = ours.set_num_threads(1)
    assert old["MKL_NUM_THREADS"] is None
    assert {os.environ[name] for name in ours.NUM_THREADS_ENV_LIST} == {"1"}
    ours.roll_back_num_threads(old)
    assert os.environ == before


@pytest.mark.parametrize(
    ("kind", "text", "number"),
    [
        ("local", "all", CORES),
        ("local", "100%", CORES),
        ("local", " 80 % ", max(1, CORES * 8 // 10)),
        ("local", "0.1%", 1),
        ("local", 1, 1),
        ("slurm", "4000", 4000),
        (None, "4000", 4000),
        (False, 4, 4),
    ],
)
def test_numbers_of_workers_are_read(kind, text, number):
    assert DaskCluster.format_num_worker(kind, text) == number


def test_more_local_workers_than_cores_become_half_with_a_warning(capsys):
    assert DaskCluster.format_num_worker("local", str(CORES + 1)) == max(1, CORES // 2)
    assert "WARNING" in capsys.readouterr().out


@pytest.mark.parametrize(
    "args", [("slurm", "all"), ("pbs", "50%"), ("local", "150%"), ("local", "0"), ("sge", "2")]
)
def test_wrong_types_and_numbers_are_refused(args):
    with pytest.raises(ConfigError):
        DaskCluster(*args)


def test_keywords_combine_with_the_named_section_of_dask_jobqueue(capsys):
    section = {"cores": 4, "processes": 1, "memory": "8GB", "queue": "long"}
    with dask.config.set({"jobqueue.big": section}):
        assert DaskCluster("slurm", 2, "big").config_name == "big"
        assert DaskCluster("SLURM", 2, "bog").config_name == "slurm"
        settings, unused = job_settings("slurm", "big", {"processes": 2, "shebang": "#!/bin/zsh"})
    assert "no section 'bog'" in capsys.readouterr().out and unused == ["shebang"]
    shape = {"workers_per_job": 2, "threads": 2, "cores": 2, "memory": "4000000000B"}
    assert settings == {"jobqueue": "big", **shape}


@pytest.mark.slow
def test_patches_share_one_cluster_and_land_in_place(runs):
    def estimate(box, scale):
        y, x = np.mgrid[box[1] : box[3], box[0] : box[2]]
        flat = (y * 100 + x) * scale * int(Path("factor").read_text())
        return flat, None, np.broadcast_to(flat, (2, 3, *flat.shape)), box

    logs = [Path("earlier.o"), Path("earlier.e")]
    for log in logs:
        log.touch()
    for factor, top in enumerate((0, 6), 1):
        Path(f"patch{top}").mkdir()
        with contextlib.chdir(f"patch{top}"):
            Path("factor").write_text(str(factor))
            workers = opened("local", "all", queue="unused")
            data = {"box": (5, top, 46, top + 6), "scale": 2}
            results = [np.zeros((6, 41)), None, np.zeros((2, 3, 6, 41))]
            assert workers.run(estimate, data, results) is results
            workers.close()
            for found, expected in zip(results, estimate(**data), strict=False):
                np.testing.assert_array_equal(found, expected)
    assert len(runs()) == 1 and all(log.exists() for log in logs)
    with pytest.raises(DaskrigError, match="not open"):
        workers.run(estimate, data, results)


@pytest.mark.slow
def test_a_strip_is_retried_three_times_and_failing_leaves_the_cluster_usable(runs):
    def flaky(box, failures):
        with open("attempts", "a") as file:
            file.write(".")
        if os.path.getsize("attempts") <= failures:
            raise KeyError("no such date")
        return np.ones((2, 3)), box

    def run(func, **data):
        Path("attempts").write_text("")
        return opened("local", 1).run(func, {"box": [0, 0, 3, 2], **data}, [np.zeros((2, 3))])

    with pytest.raises(KeyError, match="no such date"):
        run(flaky, failures=4)
    with pytest.raises(DaskrigError, match="must return 2 values"):
        run(lambda box: (box,))
    with pytest.raises(DaskrigError, match="outside"):
        run(lambda box: (np.ones((2, 3)), [1, 0, 4, 2]))
    assert run(flaky, failures=3)[0].all() and len(runs()) == 1


@pytest.mark.slow
def test_a_kept_cluster_ends_when_other_settings_are_asked_for(monkeypatch):
    first = opened("local", 1)
    monkeypatch.setenv("DASKRIG_MEMORY", "1GiB")
    second = opened("local", 1)
    assert first.client.status == "running", "it is still in use"
    first.close()
    second.close()
    second.cluster.close()
    third = opened("local", 1)
    assert first.client.status == "closed"
    assert third.client.submit(abs, -1).result() == 1


@pytest.mark.slow
@pytest.mark.service("slurm")
def test_a_rejected_job_is_an_error_and_not_a_hang():
    with pytest.raises(StartupError, match="Invalid account"):
        opened("slurm", 1, account="nope").run(abs, {"box": [0, 0, 1, 1]}, [])


@real
@pytest.mark.slow
def test_real_mintpy_cuts_the_same_boxes_and_takes_ours_after_its_import():
    import mintpy.reference_date
    from mintpy.objects import cluster as theirs

    for size in [*range(5, 260), *range(1001, 30_000, 397)]:
        for pieces in (1, 2, 3, 7, 20, 40, 99, 150):
            for dimension in "xy":
                args = ([3, 4, 3 + size, 4 + size], pieces, dimension)
                assert split_box2sub_boxes(*args) == theirs.split_box2sub_boxes(*args), args
    assert theirs.CLUSTER_LIST == ours.CLUSTER_LIST
    assert theirs.NUM_THREADS_ENV_LIST == ours.NUM_THREADS_ENV_LIST
    ours.install()
    ours.install()
    assert theirs.DaskCluster is DaskCluster
    assert mintpy.reference_date.split_box2sub_boxes is split_box2sub_boxes


@real
@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["local", pytest.param("slurm", marks=pytest.mark.service("slurm"))]
)
def test_real_mintpy_gives_what_its_serial_run_gives(kind, runs, capsys):
    from compat import mintpy_stack as stack

    assert "mintpy" not in sys.modules
    ours.install()
    for folder, options in (("serial", []), ("parallel", [f"--cluster={kind}", "--num-worker=2"])):
        stack.write_stack(folder)
        with contextlib.chdir(folder):
            stack.invert(*options)
            stack.correct_dem_error(*options)
    said = capsys.readouterr().out
    assert said.count("patch 4 out of 4") == 4 and said.count("start parallel processing") == 8
    assert len(runs()) == 1
    assert len(list(runs()[0].glob("jobs/*.sh"))) == (kind == "slurm"), "it queued once"
    serial, parallel = stack.read_outputs("serial"), stack.read_outputs("parallel")
    assert serial.keys() == parallel.keys() and serial["demErr.h5:dem"].std() > 5
    for name, expected in serial.items():
        np.testing.assert_array_equal(parallel[name], expected, err_msg=name)
