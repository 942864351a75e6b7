"""Runs a checkpointed map while killing its workers and its driver, and checks the answer.

    python tests/chaos.py [--items 100000] [--seed N]

Every item notes its number and its worker's process id in a file, which shows whom to kill, how far
the run is, and which items ran twice. Kills come at random points of progress, not of time, so a
slow machine sees as many as a fast one.
"""

import argparse
import contextlib
import functools
import hashlib
import json
import os
import random
import signal
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from waiting import is_running, until

NOTE = "<II"  # item, process id
STALL_SECONDS = 120


def answer(number):
    # The rounds give kills something to land in.
    return hashlib.pbkdf2_hmac("sha256", b"%d" % number, b"chaos", 50)[:8].hex()


def noted_answer(notes, number):
    with open(notes, "ab", buffering=0) as file:
        file.write(struct.pack(NOTE, number, os.getpid()))
    return answer(number)


def drive(folder, count):
    import daskrig

    fn = functools.partial(noted_answer, str(folder / "notes"))
    with daskrig.Cluster(workers=2, progress=False, runs_dir=folder / "runs") as cluster:
        results = cluster.map(fn, range(count), checkpoint=folder / "checkpoint")
    (folder / "results.json").write_text(json.dumps(results))


class Notes:
    """Follows the file that the items write."""

    def __init__(self, file):
        self.file = file
        self.items = set()
        self.runs = 0
        self.pids = set()

    def read(self):
        size = struct.calcsize(NOTE)
        whole = (os.fstat(self.file.fileno()).st_size - self.file.tell()) // size
        for number, pid in struct.iter_unpack(NOTE, self.file.read(whole * size)):
            self.items.add(number)
            self.pids.add(pid)
        self.runs += whole
        return whole


def family(driver):
    try:
        return psutil.Process(driver.pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def kill(victim, driver, notes, rng):
    """Send SIGKILL, and say whether there was anyone to send it to."""
    relatives = family(driver)
    if victim == "driver":
        driver.kill()
        driver.wait()
        until(lambda: not any(is_running(p.pid) for p in relatives), what="orphans to end")
        notes.read()
        return driver.returncode == -signal.SIGKILL
    workers = [process for process in relatives if process.pid in notes.pids]
    if victim == "worker" and workers:
        workers = [rng.choice(workers)]
    for worker in workers:
        notes.pids.discard(worker.pid)
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
    return bool(workers)


def run(folder, count, kills, seed):
    """Return how many of each kill landed, and how many items were run again."""
    rng = random.Random(seed)
    victims = (["driver", "worker", "all workers", "worker"] * kills)[:kills]
    rng.shuffle(victims)
    plan = list(zip(sorted(rng.sample(range(1, count * 9 // 10), kills)), victims, strict=True))
    landed = dict.fromkeys(sorted(victims), 0)
    command = [sys.executable, __file__, "--drive", folder, "--items", str(count)]
    (folder / "notes").touch()
    driver = subprocess.Popen(command)
    try:
        with (folder / "notes").open("rb") as file:
            notes = Notes(file)
            progressed = time.monotonic()
            while driver.poll() is None:
                if notes.read():
                    progressed = time.monotonic()
                    if plan and len(notes.items) >= plan[0][0]:
                        victim = plan.pop(0)[1]
                        landed[victim] += kill(victim, driver, notes, rng)
                        if driver.returncode == -signal.SIGKILL:
                            driver = subprocess.Popen(command)
                assert time.monotonic() - progressed < STALL_SECONDS, "The run hangs."
                time.sleep(0.005)
            notes.read()
    finally:
        driver.kill()
        driver.wait()
    assert driver.returncode == 0, f"The driver failed with status {driver.returncode}."
    results = json.loads((folder / "results.json").read_text())
    assert results == [answer(number) for number in range(count)], "The answer is wrong."
    return landed, notes.runs - count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=32)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--drive", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.drive:
        drive(args.drive, args.items)
        return
    print(f"Running {args.items:,} items with --seed {args.seed}.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        landed, again = run(Path(folder), args.items, args.kills, args.seed)
    print("Kills:", ", ".join(f"{victim} {n} times" for victim, n in landed.items()))
    print(f"The answer equals the serial one. Items run again: {again:,}.")


if __name__ == "__main__":
    main()
