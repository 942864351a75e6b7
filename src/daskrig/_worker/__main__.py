"""The entry point of every launcher: `python -m daskrig._worker LAUNCH_FILE JOB`.

With no arguments, the settings come on standard input: see `remote_host`.
"""

import gc
import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import NoReturn

from daskrig._system.imports import import_dask

# Dask's shuffles need every worker to hash alike.
HASH_SEED = "6640"


def serve_driver(fd: int) -> NoReturn:
    """Run local workers for the parent process, which holds the other end of this socket."""
    gc.disable()
    os.set_inheritable(fd, False)
    import_dask()
    _serve(Connection(fd), local=True)


def serve_job(launch_file: str, job: str) -> NoReturn:
    """Run the workers of one job."""
    gc.disable()
    try:
        with open(launch_file, encoding="utf-8") as file:
            launch = json.load(file)
    except OSError as error:
        if os.path.isdir(os.path.dirname(os.path.dirname(launch_file))) and isinstance(
            error, FileNotFoundError
        ):
            _leave()
        sys.exit(
            f"daskrig: {os.uname().nodename} can't read the run folder: {error}. "
            "Set `runs_dir` to a shared folder."
        )
    os.environ.update(launch["environment"])  # before NumPy loads
    if "PYTHONHASHSEED" not in os.environ:
        # -P: files in the current folder must not stand in for the modules that Dask imports.
        command = [sys.executable, "-P", "-m", "daskrig._worker", launch_file, job]
        home = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        safe = command if home != os.getcwd() else [*command[:1], *command[2:]]
        os.execve(sys.executable, safe, {**os.environ, "PYTHONHASHSEED": HASH_SEED})

    with _unless_the_run_ends(launch_file):  # importing Dask can take many seconds
        from daskrig._worker.driver_connection import connect_to_driver

    host_settings = None
    if "host_settings" in launch:
        from daskrig._system.gpus import gpu_variables
        from daskrig._worker.remote_host import HostSettings

        host_settings = HostSettings(**launch["host_settings"])
        os.environ.update(gpu_variables(os.environ, host_settings.gpus, host_settings.place))
    _serve(
        connect_to_driver(launch["scheduler"], launch["key_file"], job, host_settings), local=False
    )


@contextmanager
def _unless_the_run_ends(launch_file: str) -> Iterator[None]:
    """Exit as soon as the launch file goes, which the driver removes when it closes."""

    def watch() -> None:
        while not done.wait(0.2):
            if not os.path.exists(launch_file):
                _leave()

    done = threading.Event()
    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()  # a process that forks must have no other thread


def _leave() -> NoReturn:
    print("daskrig: this job's run has ended, so it has nothing to do.", flush=True)
    os._exit(0)


def _serve(driver: Connection, local: bool) -> NoReturn:
    from daskrig._worker.launcher import Launcher

    status = Launcher(driver, local).run()
    sys.stdout.flush()
    os._exit(status)  # tearing down Dask's modules takes longer than all the rest


if __name__ == "__main__":
    if sys.argv[1:]:
        serve_job(*sys.argv[1:])
    from daskrig._worker.remote_host import serve_host

    os._exit(serve_host())  # a thread may be blocked on a network that was cut
