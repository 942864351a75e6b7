"""Runs a checkpointed map through kills, freezes and full disks, and checks the answer.

    python tests/chaos.py [--items 100000] [--seed N]

Every item notes its number and its worker's process id in a file, which shows whom to kill, how far
the run is, and which items ran twice. Kills come at random points of progress, not of time, so a
slow machine sees as many as a fast one. A full disk is a file size limit of 0 on every process of
the run, which fails the same writes and needs no privileges. Only Linux can set that from outside.
"""

import argparse
import contextlib
import errno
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
DISK_FULL = 75  # the driver's status, when its call has said that the checkpoint has no room
FAULTS = [
    "driver",
    "worker",
    "all workers",
    "everything",
    "frozen worker",
    "suspended driver",
    "full disk",
    "worker",
]


def answer(number):
    # The rounds give kills something to land in.
    return hashlib.pbkdf2_hmac("sha256", b"%d" % number, b"chaos", 50)[:8].hex()


def noted_answer(notes, number):
    with contextlib.suppress(OSError), open(notes, "ab", buffering=0) as file:
        file.write(struct.pack(NOTE, number, os.getpid()))
    if number % 100 == 0:
        print(number)  # into the worker's log, whose disk may be full
    return answer(number)


def drive(folder, count):
    import daskrig

    fn = functools.partial(noted_answer, str(folder / "notes"))
    with daskrig.Cluster(workers=2, progress=False, runs_dir=folder / "runs") as cluster:
        with open(folder / "shared", "a") as file:
            print(cluster._backend.shared_folder, file=file)
        try:
            results = cluster.map(fn, range(count), checkpoint=folder / "checkpoint", timeout=5)
        except daskrig.DaskrigError as error:
            if "checkpoint" in str(error) and os.strerror(errno.EFBIG) in str(error):
                sys.exit(DISK_FULL)
            raise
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


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def limit_files(processes, size):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))


def strike(victim, driver, notes, rng, longest_pause):
    """Cause one fault, and say whether there was anyone for it to hit."""
    relatives = family(driver)
    if victim == "suspended driver":
        driver.send_signal(signal.SIGSTOP)
        time.sleep(rng.uniform(0, longest_pause))
        driver.send_signal(signal.SIGCONT)
        return True
    if victim == "full disk":
        if sys.platform != "linux":
            return False
        limit_files([psutil.Process(driver.pid), *relatives], 0)
        with contextlib.suppress(subprocess.TimeoutExpired):
            driver.wait(rng.uniform(0.5, 2))
        if driver.poll() is None:
            limit_files([psutil.Process(driver.pid), *family(driver)], psutil.RLIM_INFINITY)
        notes.read()
        return True
    if victim in ("driver", "everything"):
        if victim == "everything":
            send([driver, *relatives], signal.SIGSTOP)  # so that none can clean up after another
            send(relatives, signal.SIGKILL)
        driver.kill()
        driver.wait()
        until(lambda: not any(is_running(p.pid) for p in relatives), what="orphans to end")
        notes.read()
        return driver.returncode == -signal.SIGKILL
    workers = [process for process in relatives if process.pid in notes.pids]
    if victim != "all workers" and workers:
        workers = [rng.choice(workers)]
    for worker in workers:
        notes.pids.discard(worker.pid)
    send(workers, signal.SIGSTOP if victim == "frozen worker" else signal.SIGKILL)
    return bool(workers)


def check_nothing_is_left(folder):
    clean = [sys.executable, "-m", "daskrig", "clean", "--set", f"runs_dir={folder / 'runs'}"]
    subprocess.run(clean, check=True, stdout=subprocess.DEVNULL)
    shared = map(Path, (folder / "shared").read_text().splitlines())
    left = [*filter(Path.exists, shared), *folder.glob("tmp/*"), *folder.glob("runs/*/private")]
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TMPDIR") == str(folder / "tmp"):
                left.append(process)
    assert not left, f"Left after `daskrig clean`: {left}"


def run(folder, count, kills, seed, longest_pause=1):
    """Return how many of each fault landed, and how many items were run again."""
    rng = random.Random(seed)
    victims = (FAULTS * kills)[:kills]
    rng.shuffle(victims)
    plan = list(zip(sorted(rng.sample(range(1, count * 9 // 10), kills)), victims, strict=True))
    landed = dict.fromkeys(sorted(victims), 0)
    command = [sys.executable, __file__, "--drive", folder, "--items", str(count)]
    (folder / "notes").touch()
    (folder / "tmp").mkdir()
    environment = {**os.environ, "TMPDIR": str(folder / "tmp")}
    start = functools.partial(subprocess.Popen, command, env=environment, stdout=subprocess.DEVNULL)
    driver = start()
    try:
        with (folder / "notes").open("rb") as file:
            notes = Notes(file)
            progressed = time.monotonic()
            while driver.poll() in (None, DISK_FULL):
                if driver.returncode == DISK_FULL:
                    notes.read()
                    driver = start()
                if notes.read():
                    progressed = time.monotonic()
                    if plan and len(notes.items) >= plan[0][0]:
                        victim = plan.pop(0)[1]
                        landed[victim] += strike(victim, driver, notes, rng, longest_pause)
                        if driver.returncode == -signal.SIGKILL:
                            driver = start()
                assert time.monotonic() - progressed < STALL_SECONDS, "The run hangs."
                time.sleep(0.005)
            notes.read()
    finally:
        driver.kill()
        driver.wait()
    assert driver.returncode == 0, f"The driver failed with status {driver.returncode}."
    results = json.loads((folder / "results.json").read_text())
    assert results == [answer(number) for number in range(count)], "The answer is wrong."
    check_nothing_is_left(folder)
    return landed, notes.runs - len(notes.items)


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
        landed, again = run(Path(folder), args.items, args.kills, args.seed, longest_pause=20)
    print("Faults:", ", ".join(f"{victim} {n} times" for victim, n in landed.items()))
    print(f"The answer equals the serial one, and nothing is left. Items run again: {again:,}.")


if __name__ == "__main__":
    main()
