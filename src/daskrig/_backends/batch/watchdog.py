"""Cancels what a dead driver left in the queue: at once, or later through `daskrig clean`."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from daskrig._backends.batch.ledger import Entries, Ledger
from daskrig._backends.batch.scheduler import BatchScheduler, to_cancel
from daskrig._backends.supervisor.provider import TryLater
from daskrig._errors import DaskrigError
from daskrig._runs import Run

RETRY_SECONDS = (1, 2, 4, 8, 15, 30, 60, 120, 300)


def sweep(run_dir: Path, *, final: bool = True) -> list[str]:
    """Remove what a run that is over has left, and return its jobs' ids. Raises `DaskrigError`.

    Unless `final`, a submission that was never confirmed stays on the ledger, as it may turn up.
    """
    Run(run_dir).remove_leftovers()
    ids = []
    trouble = None
    for pool, entries in Ledger(run_dir).read().items():
        try:
            ids += _sweep_pool(Ledger(run_dir, pool), entries, final)
        except DaskrigError as error:  # Another pool's server may still answer.
            trouble = error
    if trouble:
        raise trouble
    if not Ledger(run_dir).read():
        Ledger(run_dir).clear()
    return ids


def _sweep_pool(ledger: Ledger, entries: Entries, final: bool) -> list[str]:
    if not entries.settings:
        raise DaskrigError(
            f"{ledger.path} is damaged, and doesn't say which scheduler had its jobs. Cancel any "
            f"with a name like {next(iter(entries.submitted))!r} yourself, then delete that file."
        )
    scheduler = BatchScheduler(entries.settings, ledger.path.parent / "jobs")
    unconfirmed = {name for name, ids in entries.submitted.items() if ids is None}
    known = [] if unconfirmed else [id for ids in entries.submitted.values() for id in ids or ()]
    # Only jobs that bear our names: ids come round again, and differ between clusters.
    found = scheduler.find(entries.submitted, known)
    ids = to_cancel(found)
    scheduler.cancel(entries.submitted, ids)
    # Clusters may share a home folder, and an empty queue on this one says nothing of the other.
    right_cluster = bool(found) or entries.host == socket.gethostname()
    if right_cluster and (final or unconfirmed <= {job.name for job in found}):
        ledger.clear()
    return ids


class Watchdog:
    """A sleeping shell that runs `sweep` if the driver dies, however it dies."""

    def __init__(self, run_dir: Path) -> None:
        # -P: a file in the current folder must not stand in for a module.
        then = [sys.executable, "-P", "-m", "daskrig._backends.batch.watchdog", str(run_dir)]
        theirs, ours = os.pipe()
        self._pipe: int | None = ours
        # Nobody's child, so that it outlives whatever kills the driver's process tree.
        wait = 'exec 3<&0; { read -r _ <&3 || exec "$@"; } &'
        try:
            subprocess.run(
                ["/bin/sh", "-c", wait, "daskrig-watchdog", *then],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                check=False,
            )
        finally:
            os.close(theirs)
        # A forked child of the driver must not keep the pipe open.
        os.register_at_fork(after_in_child=self.release)

    def dismiss(self) -> None:
        if self._pipe is not None:
            with contextlib.suppress(OSError):
                os.write(self._pipe, b"\n")
        self.release()

    def release(self) -> None:
        """Let it sweep now."""
        pipe = self._pipe
        self._pipe = None
        if pipe is not None:
            os.close(pipe)


def _keep_sweeping(run_dir: Path) -> None:
    for pause in RETRY_SECONDS:
        with contextlib.suppress(TryLater):
            sweep(run_dir, final=pause >= 60)
        if not Ledger(run_dir).read():
            return
        time.sleep(pause)


if __name__ == "__main__":
    _keep_sweeping(Path(sys.argv[1]))
