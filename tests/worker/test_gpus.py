import pytest

from daskrig._system import gpus as devices
from daskrig._system.gpus import gpu_variables

CUDA = "CUDA_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"


@pytest.mark.parametrize(
    ("given", "gpus", "place", "own"),
    [
        ({CUDA: "4,5"}, 0, 1, {}),
        ({CUDA: "4, 5, 6, 7"}, 2, 1, {CUDA: "6,7"}),
        ({CUDA: "4,5"}, 1, 2, {CUDA: "4"}),
        ({CUDA: "4"}, 2, 0, {CUDA: "4"}),
        ({ROCR: "2,3"}, 1, 1, {ROCR: "3"}),
        ({"SGE_HGR_gpu": "gpu2 gpu3"}, 1, 1, {CUDA: "3"}),
    ],
)
def test_workers_share_gpus_only_when_there_are_too_few(given, gpus, place, own):
    assert gpu_variables(given, gpus, place) == own


@pytest.mark.parametrize(("device", "cuda"), [("/dev/kfd", "0"), ("/dev/nvidia[0-9]*", "3")])
def test_slurms_variables_for_every_make_name_one_device_on_either(monkeypatch, device, cuda):
    monkeypatch.setattr(devices.glob, "glob", lambda pattern: [pattern] * (pattern == device))
    given = dict.fromkeys([CUDA, ROCR, "GPU_DEVICE_ORDINAL"], "2,3")
    assert gpu_variables(given, 1, 1) == {ROCR: "3", CUDA: cuda, "GPU_DEVICE_ORDINAL": cuda}


@pytest.mark.parametrize(
    ("installed", "given", "seen"),
    [
        (0, {}, [None] * 4),
        (1, {}, ["0"] * 4),
        (3, {}, ["0", "1", "2", "0"]),
        (4, {CUDA: ""}, [""] * 4),
        (4, {CUDA: "-1"}, ["-1"] * 4),
        (4, {CUDA: "2,-1,1"}, ["2"] * 4),
        (2, {ROCR: ""}, ["0", "1"] * 2),
    ],
)
def test_no_worker_gets_a_device_that_is_hidden_or_absent(monkeypatch, installed, given, seen):
    monkeypatch.setattr(devices.glob, "glob", lambda name: [name] * installed * ("nvidia" in name))
    assert [(given | gpu_variables(given, 1, n)).get(CUDA) for n in range(4)] == seen


def test_amds_devices_are_counted_without_the_processors(monkeypatch, tmp_path):
    for number, id in enumerate(["0", "4321", "8765"]):
        (tmp_path / str(number)).write_text(f"{id}\n")
    nodes = list(tmp_path.iterdir())
    monkeypatch.setattr(devices.glob, "glob", lambda name: nodes * ("topology" in name))
    assert gpu_variables({}, 1, 3) == {CUDA: "1"}
    assert gpu_variables({ROCR: ""}, 1, 3) == {}


def test_torques_file_names_the_gpus(tmp_path):
    (path := tmp_path / "gpus").write_text("node7-gpu1\nnode7-gpu3\n")
    assert gpu_variables({"PBS_GPUFILE": str(path)}, 1, 1) == {CUDA: "3"}
