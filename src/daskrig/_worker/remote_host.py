"""Keep a launcher on a host that may share no disk with the driver.

This process reads its request from standard input, and gives the launcher a private folder. It
sends the workers' logs home on standard output, and removes the folder however the launcher ends.
"""

import base64
import dataclasses
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from daskrig._plain_data import PlainData
from daskrig._system import processes
from daskrig._system.files import write_private
from daskrig._worker import node_folder, protocol

LOGGED_IN = "daskrig-arrived"
LOG_PIECE = "daskrig-log"
SILENCE_SECONDS = 15  # of the driver's machine, before a host gives it up
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_MEMORY_SHARE = 0.9
_PIECE_BYTES = 48 * 1024
_SEND_SECONDS = 0.2
_LAST_WORDS_SECONDS = 3.0


class LaunchRequest(PlainData):
    """It travels as JSON, which another version of daskrig can read far enough to be refused."""

    job: str
    scheduler: str
    key: str | None
    environment: dict[str, str]
    log_folder: str  # the driver's
    gpus: int  # of the whole job
    place: int  # among the jobs on this host
    memory: int  # of the host; 0 to measure it
    sharers: int  # workers that divide it, unless the `memory` setting is given


class HostSettings(PlainData):
    """What is different on this host."""

    folder: str
    key_file: str | None
    log_folder: str
    gpus: int
    place: int
    memory: int  # for a worker that has no limit

    def adapt(self, message: bytes) -> bytes:
        """Make one of the driver's orders fit."""
        match order := pickle.loads(message):
            case protocol.Configure():
                own = dataclasses.replace(order, key_file=self.key_file, log_folder=self.log_folder)
                return pickle.dumps(own)
            case protocol.StartJob(memory=0):
                return pickle.dumps(dataclasses.replace(order, memory=self.memory))
        return message

    @property
    def cut_off(self) -> Path:
        """A file that exists if the connection to the driver broke."""
        return Path(self.folder, "cut-off")


def serve_host() -> int:
    """Return the exit status."""
    try:
        given = json.loads(sys.stdin.buffer.readline())
        request = LaunchRequest(
            **{f.name: given[f.name] for f in dataclasses.fields(LaunchRequest)}
        )
    except (ValueError, LookupError):
        sys.exit(
            "daskrig: the launch settings did not arrive. `python` must pass standard input on "
            "(as `docker run -i` does), and have the driver's version of daskrig."
        )
    signals: list[int] = []
    for number in _SIGNALS:
        signal.signal(number, lambda number, _: signals.append(number))
    try:
        if scratch := os.environ.get("DASKRIG_JOB_SCRATCH") or None:
            os.makedirs(scratch, exist_ok=True)
        folder = os.path.abspath(tempfile.mkdtemp(prefix="daskrig-", dir=scratch))
    except OSError as error:
        sys.exit(
            f"daskrig: {os.uname().nodename} has no folder to work in: {error}. Set `scratch`."
        )
    try:
        return _run(request, folder, signals)
    finally:
        for pid in processes.descendants(os.getpid()):
            processes.send_signal(pid, signal.SIGKILL)
        shutil.rmtree(folder, ignore_errors=True)
        node_folder.sweep(os.path.dirname(folder))


def _run(request: LaunchRequest, folder: str, early_signals: list[int]) -> int:
    host_settings = _prepare_folder(request, folder)
    launch = Path(folder, "launch.json")
    settings = {"scheduler": request.scheduler, "environment": request.environment}
    own = {"key_file": host_settings.key_file, "host_settings": dataclasses.asdict(host_settings)}
    launch.write_text(json.dumps(settings | own))
    processes.adopt_orphans()
    launcher = subprocess.Popen(
        [sys.executable, "-m", "daskrig._worker", launch, request.job],
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        env=os.environ
        | {"DASKRIG_JOB_SCRATCH": folder, "DASKRIG_NODE_SCRATCH": os.path.dirname(folder)},
    )
    # On a thread that can be abandoned: writing blocks for good once the network is cut.
    over = threading.Event()
    relay = threading.Thread(target=_send_logs, args=[Path(folder), over], daemon=True)
    relay.start()
    for number in _SIGNALS:
        signal.signal(number, lambda number, _: launcher.send_signal(number))
    if early_signals:
        launcher.send_signal(early_signals[0])
    launcher.wait()
    over.set()
    relay.join(_LAST_WORDS_SECONDS)
    if host_settings.cut_off.exists():
        return protocol.UNREACHABLE
    return launcher.returncode if launcher.returncode >= 0 else 128 - launcher.returncode


def _prepare_folder(request: LaunchRequest, folder: str) -> HostSettings:
    from daskrig._spec.machine import this_machine

    key_file = None
    if request.key:
        key_file = os.path.join(folder, "cluster.pem")
        write_private(Path(key_file), request.key.encode())
    log_folder = request.log_folder if os.access(request.log_folder, os.W_OK) else folder
    memory = _MEMORY_SHARE * (request.memory or this_machine().memory) / request.sharers
    return HostSettings(folder, key_file, log_folder, request.gpus, request.place, int(memory))


def _send_logs(folder: Path, over: threading.Event) -> None:
    sent: dict[Path, int] = {}
    last = False
    with suppress(OSError), open(os.dup(1), "wb") as output:
        while not last:
            last = over.wait(_SEND_SECONDS)
            for log in folder.glob("*.log"):
                if (size := log.stat().st_size) <= sent.get(log, -1):
                    continue
                with log.open("rb") as file:
                    # No further than it was, so that one busy worker doesn't hold up the others.
                    for start in range(sent.get(log, 0), size or 1, _PIECE_BYTES):
                        piece = os.pread(file.fileno(), min(_PIECE_BYTES, size - start), start)
                        text = base64.b64encode(piece).decode()
                        output.write(f"{LOG_PIECE} {log.name} {text}\n".encode())
                sent[log] = size
            output.flush()
