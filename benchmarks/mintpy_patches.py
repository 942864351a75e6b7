"""Time real MintPy on a stack of four patches, with its own cluster code and with daskrig's.

    tests/compat/environments.sh mintpy
    /var/tmp/daskrig-compat/mintpy/bin/python benchmarks/mintpy_patches.py

Each time is that of a whole process, from its first import to its exit. The two ways take turns,
and their outputs must be equal.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "compat"))
import mintpy_stack

STEPS = {"ifgram_inversion": mintpy_stack.invert, "dem_error": mintpy_stack.correct_dem_error}
WAYS = ("mintpy", "daskrig")


def run_step(way, step, workers):
    if way == "daskrig":
        import daskrig.compat.mintpy

        daskrig.compat.mintpy.install()
    STEPS[step]("--cluster=local", f"--num-worker={workers}")


def time_step(way, step, workers, folder):
    # Both ways get bytecode, as an installed package has.
    variables = {"PYTHONDONTWRITEBYTECODE": "", "DASKRIG_RUNS_DIR": str(folder / "runs")}
    variables["PYTHONPYCACHEPREFIX"] = str(Path(sys.prefix).parent / "bytecode")
    command = [sys.executable, Path(__file__).resolve(), f"--workers={workers}", "--run", way, step]
    started = time.perf_counter()
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    seconds = time.perf_counter() - started
    if done.returncode or done.stdout.count("start parallel processing") != 4:
        sys.exit(f"{way} did not run {step} on four patches:\n{done.stdout}{done.stderr}")
    return seconds


def one_round(ways, workers):
    seconds, outputs = {}, []
    for way in ways:
        with tempfile.TemporaryDirectory() as folder:
            mintpy_stack.write_stack(folder)
            seconds |= {(way, step): time_step(way, step, workers, Path(folder)) for step in STEPS}
            outputs.append(mintpy_stack.read_outputs(folder))
    np.testing.assert_equal(*outputs)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm-ups", type=int, default=1)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        run_step(*options.run, options.workers)
        return
    rounds = [
        one_round(WAYS[:: -1 if number % 2 else 1], options.workers)
        for number in range(options.warm_ups + options.rounds)
    ][options.warm_ups :]
    print(f"Medians of {len(rounds)} rounds; {os.cpu_count()} cores; load {os.getloadavg()[1]:.1f}")
    for step in STEPS:
        theirs, ours = (statistics.median(times[way, step] for times in rounds) for way in WAYS)
        print(f"{step:17} MintPy {theirs:5.1f} s   daskrig {ours:5.1f} s   {theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
