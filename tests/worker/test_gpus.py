import pytest

from daskrig._worker.fork import gpu_variables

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
        ({ROCR: "2,3", CUDA: "0,1"}, 1, 1, {ROCR: "3", CUDA: "0"}),
    ],
)
def test_workers_share_gpus_only_when_there_are_too_few(given, gpus, place, own):
    assert gpu_variables(given, gpus, place) == own
