"""Measure daskrig beside its peers, and print a Markdown table. See docs/performance.md."""

import argparse
import compileall
import contextlib
import hashlib
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import contenders
import psutil

FILTERS = {"npy", "memory", "zarr1000", "zarr250"}
NAMES = [*contenders.ROWS, "workers"]  # The last has no peer, and a table of its own.


def family(pid):
    with contextlib.suppress(psutil.Error):
        return [process := psutil.Process(pid), *process.children(recursive=True)]
    return []


def cpu_seconds():
    total = 0.0
    for process in family(os.getpid()):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def memory(pid):
    """Bytes that the system can't drop: its share of anonymous and shared memory."""
    try:
        rows = [line.split() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()]
        return sum(int(row[1]) * 1024 for row in rows if row[0] in ("Pss_Anon:", "Pss_Shmem:"))
    except OSError:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(pid).memory_info().rss
        return 0


def digest(result):
    import numpy as np

    if isinstance(result, str) and result.endswith(".zarr"):
        import zarr

        # Cubed pads the array's edge with a constant, where the others reflect it.
        inner = slice(contenders.HALO, -contenders.HALO)
        result = zarr.open_array(result)[inner, inner]
    elif isinstance(result, str):
        result = np.load(result)
    if isinstance(result, np.ndarray) or (
        isinstance(result, list) and isinstance(result[0], np.ndarray)
    ):
        return hashlib.sha1(np.ascontiguousarray(result)).hexdigest()
    return hashlib.sha1(repr(result).encode()).hexdigest()


def touch_free_memory():
    """A virtual machine's host takes back pages that stay free, and is slow to lend them again.

    Without this, whoever runs just after a contender that needed much memory has an advantage.
    """
    import numpy as np

    np.ones(1 << 30, np.uint8)


def contend(row, name):
    """In the contender's own process."""
    with contextlib.closing(contenders.ROWS[row][1][name]()) as steps:
        work = next(steps)
        if row in FILTERS:
            touch_free_memory()
        idle = sum(memory(process.pid) for process in family(os.getpid()))
        cpu = cpu_seconds()
        Path("out-began").touch()
        began = time.perf_counter()
        result = work()
        wall = time.perf_counter() - began
        figures = {"wall": wall, "cpu": cpu_seconds() - cpu, "idle": idle}
        time.sleep(0.15)  # for one more look at the memory, while the result is held
        Path("out-ended").touch()
        Path("out-figures").write_text(json.dumps({**figures, "digest": digest(result)}))


def measure(row, name, folder, watch_memory=False):
    """Watching memory takes CPU from the contender, so such a run is not timed."""
    for path in folder.glob("out-*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    command = [sys.executable, os.path.abspath(__file__), "--contend", name, row]
    environment = {**os.environ, "DASKRIG_RUNS_DIR": str(folder / "out-runs")}
    peak = driver = 0
    with open(folder / "out-log", "w") as log:
        child = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        while watch_memory and child.poll() is None:
            if (folder / "out-began").exists() and not (folder / "out-ended").exists():
                sizes = [memory(process.pid) for process in family(child.pid)] or [0]
                peak, driver = max(peak, sum(sizes)), max(driver, sizes[0])
            time.sleep(0.05)
        child.wait()
    if not (folder / "out-figures").exists():
        sys.exit(f"{name} failed on {row}:\n{(folder / 'out-log').read_text()[-3000:]}")
    return {**json.loads((folder / "out-figures").read_text()), "peak": peak, "driver": driver}


def compare(row, repeats, folder, only):
    title, everyone = contenders.ROWS[row]
    runs = {name: [] for name in everyone if not only or name in only}
    watched = {name: measure(row, name, folder, watch_memory=True) for name in runs}
    for _ in range(repeats):
        for name in runs:
            runs[name].append(measure(row, name, folder))
    if len({run["digest"] for figures in runs.values() for run in figures}) != 1:
        sys.exit(f"The contenders' results differ on {row}.")
    first = statistics.median(run["wall"] for run in next(iter(runs.values())))
    for name, found in runs.items():
        wall, cpu = (statistics.median(run[key] for run in found) for key in ("wall", "cpu"))
        peak, driver, idle = (watched[name][key] / 1e6 for key in ("peak", "driver", "idle"))
        walls = [run["wall"] for run in found]
        cells = [
            title,
            name,
            f"{wall:.3g} ({min(walls):.3g}–{max(walls):.3g})" if repeats > 1 else f"{wall:.3g}",
            f"{wall / first:,.2f}",
            f"{max(cpu, 0):.3g}",
            f"{peak:,.0f} ({driver:,.0f})",
            f"{idle:,.0f}",
        ]
        print("|", " | ".join(cells), "|", flush=True)
        title = ""


def print_table(rows, repeats, only):
    print("| work | contender | seconds (range) | time ÷ daskrig's | CPU seconds ", end="")
    print("| peak MB (driver) | MB before |\n| --- | --- | --: | --: | --: | --: | --: |")
    with tempfile.TemporaryDirectory() as folder:
        if FILTERS.intersection(rows):
            with contextlib.chdir(folder):
                contenders.make_images()
        for row in rows:
            if row.startswith("slurm") and not shutil.which("sbatch"):
                print(f"| {contenders.ROWS[row][0]} | not run: there is no Slurm | | | | | |")
            else:
                compare(row, repeats, Path(folder), only)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(NAMES)}; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", action="append", help="a contender; may be repeated")
    parser.add_argument("--contend", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(NAMES):
        parser.error(f"no such row: {', '.join(unknown)}. There are {', '.join(NAMES)}")
    if arguments.contend:
        return contend(*arguments.rows, arguments.contend)
    compileall.compile_dir(Path(importlib.util.find_spec("daskrig").origin).parent, quiet=1)
    rows = arguments.rows or NAMES
    if compared := [row for row in rows if row in contenders.ROWS]:
        print_table(compared, arguments.repeats, arguments.only)
    if "workers" in rows:
        print(flush=True)
        scale = Path(__file__).with_name("scale.py")
        subprocess.run([sys.executable, scale, "workers"], check=True)
    return None


if __name__ == "__main__":
    main()
