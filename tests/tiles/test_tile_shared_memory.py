import contextlib
import errno
import mmap
import os
import pickle
import sys

import numpy as np
import pytest

from daskrig._tiles.worker import shared_memory
from daskrig._tiles.worker.shared_memory import SharedArray, SharedFolder


@pytest.fixture
def ends(tmp_path):
    """One folder, as the driver and a worker have it."""
    with contextlib.ExitStack() as stack:
        driver = SharedFolder.make(tmp_path, stack)
        yield driver, pickle.loads(pickle.dumps(driver))


def refuse_to_map(*_):
    raise OSError(errno.ENOMEM, "Cannot allocate memory")


@pytest.mark.parametrize("maps", ["all", "few", "none"])
def test_any_window_arrives_intact_through_files_that_have_served_others(ends, monkeypatch, maps):
    if maps == "few":
        monkeypatch.setattr(shared_memory, "MOST_MAPS", 1)
    elif maps == "none":
        monkeypatch.setattr(mmap, "mmap", refuse_to_map)
    random = np.random.default_rng(0)
    values = random.integers(0, 1000, (400, 400))
    under_way = []
    for _ in range(60):
        sender, receiver = ends[:: random.choice([1, -1])]
        rows, columns = random.integers(190, 400, 2)
        window = values.astype(random.choice(["i2", ">f4", "c8", "M8[s]"]))[:rows, :columns]
        window = [window, window.T, window[::-1]][random.integers(3)]
        under_way.append((sender.pack(window), window))
        if len(under_way) < 3:
            continue
        packed, sent = under_way.pop(random.integers(3))
        assert isinstance(packed, SharedArray)
        into = np.empty((400, 400), packed.dtype)[: sent.shape[0], : sent.shape[1]]
        received = receiver.unpack(packed, into if random.integers(2) else None)
        assert np.array_equal(received, sent)
        assert received.dtype.isnative
        received[...] = 0  # as a function may, and then be tried again
        assert np.array_equal(receiver.unpack(packed), sent)
        receiver.recycle(packed)


@pytest.mark.parametrize("release", [SharedFolder.recycle, SharedFolder.free])
def test_an_attempt_that_was_given_up_cannot_take_another_tiles_block(ends, release):
    driver, worker = ends
    packed = driver.pack(np.ones(20_000))
    worker.unpack(packed)
    release(driver, packed)
    driver.pack(np.zeros(20_000))
    with pytest.raises(FileNotFoundError):
        worker.unpack(packed)


@pytest.mark.skipif(sys.platform != "linux", reason="needs MADV_REMOVE")
def test_a_freed_block_gives_up_its_pages_while_a_worker_has_it_mapped(ends):
    driver, worker = ends
    driver.recycle(driver.pack(np.ones(200_000)))
    packed = driver.pack(np.ones(200_000))
    worker.unpack(packed)
    with open(packed.path, "rb") as file:
        driver.free(packed)
        status = os.fstat(file.fileno())
    assert status.st_size == 1_600_000
    assert status.st_blocks < 100
