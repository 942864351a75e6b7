"""A Slurm for one test, on loopback, with several nodes. It uses the `slurm` service's munge."""

import os
import re
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from waiting import until

PARTITIONS = """
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=all Nodes=ALL Default=YES PriorityTier=1
PartitionName=requeued Nodes=ALL PriorityTier=1 PreemptMode=REQUEUE
PartitionName=warned Nodes=ALL PriorityTier=1 GraceTime=20
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


@contextmanager
def own_slurm(cores, memory=4000):
    """Jobs in `urgent` pre-empt the others. Yields a file that gets a line for each mail."""
    if os.geteuid() and os.environ.get("CI") != "true":
        pytest.skip("slurmd needs root")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with ExitStack() as held:
            servers = [
                held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in (0, *cores)
            ]
            control, *ports = [server.getsockname()[1] for server in servers]
        (folder / "mailer").write_text(f'#!/bin/sh\necho "$*" >>{folder}/mail\n')
        (folder / "mailer").chmod(0o755)
        (folder / "mail").touch()
        own = r"Cluster|Accounting|NodeName|PartitionName|StateSave|Mail|Slurm\w*(Port|Dir|File)="
        lines = Path(os.environ["SLURM_CONF"]).read_text().splitlines()
        lines = [line for line in lines if not re.match(own, line)]
        lines += ["ClusterName=own", f"SlurmctldPort={control}", f"StateSaveLocation={folder}"]
        lines += [f"SlurmctldPidFile={folder}/pid", f"SlurmdPidFile={folder}/%n.pid"]
        lines += [f"SlurmdSpoolDir={folder}/%n", f"MailProg={folder}/mailer"]
        daemons = [["slurmctld"]]
        for number, (port, count) in enumerate(zip(ports, cores, strict=True), 1):
            (folder / f"n{number}").mkdir()
            where = f"NodeHostname={socket.gethostname()} NodeAddr=127.0.0.1 Port={port}"
            lines.append(f"NodeName=n{number} {where} CPUs={count} RealMemory={memory}")
            daemons.append(["slurmd", "-N", f"n{number}"])
        (folder / "slurm.conf").write_text("\n".join(lines) + PARTITIONS)
        log = stack.enter_context(open(folder / "log", "w"))
        monkeypatch = stack.enter_context(pytest.MonkeyPatch.context())
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        for daemon in daemons:
            process = stack.enter_context(subprocess.Popen([*daemon, "-D"], cwd=folder, stderr=log))
            stack.callback(process.terminate)
        until(lambda: len(_listed("sinfo", "-hN", "-p", "all", "-t", "idle")) == len(cores))
        try:
            yield folder / "mail"
        finally:
            if jobs := _listed("squeue", "-h", "-o", "%A"):
                subprocess.run(["scancel", *jobs])
                until(lambda: not _listed("squeue", "-h"))


def _listed(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
