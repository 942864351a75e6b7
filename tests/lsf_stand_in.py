"""`bsub`, `bjobs` and `bkill` after IBM's documentation of LSF 10.1. Jobs really run, here.

Usage: lsf_stand_in.py STATE_FOLDER COMMAND [ARGUMENT...]. The queues are `normal`, `short` (two
minutes) and `down`. As in LSF, a bare memory size is in the site's unit, here gigabytes.
"""

import argparse
import fcntl
import fnmatch
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

STATE = Path(sys.argv[1])
QUEUES = {"normal": None, "short": 120, "down": None}
MAX_JOB_ARRAY_SIZE = 1000
HOST_MEGABYTES = 2**18


@contextmanager
def all_jobs():
    with open(STATE / "jobs.json", "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        jobs = json.loads(file.read() or "{}")
        yield jobs
        file.truncate(0)
        file.write(json.dumps(jobs))


def refuse(message):
    print(f"{message}. Job not submitted.", file=sys.stderr)
    sys.exit(255)


def megabytes(text):
    match = re.fullmatch(r"(\d+)(?:([KMGT])B?)?", text) or refuse(f"{text}: Bad resource limit")
    return int(match[1]) * 1024.0 ** ("KMGT".index(match[2] or "G") - 1)


def read_options(script, arguments):
    parser = argparse.ArgumentParser(prog="bsub", allow_abbrev=False)
    for option in ("-J", "-P", "-W", "-M", "-o", "-gpu", "-sla", "-u"):
        parser.add_argument(option)
    parser.add_argument("-q", default="normal")
    parser.add_argument("-n", type=int, default=1)
    parser.add_argument("-R", action="append", default=[])
    parser.add_argument("-H", action="store_true")
    for option in ("-rn", "-r", "-N"):
        parser.add_argument(option, action="store_true")
    lines = re.findall(r"^#BSUB (.*)", script, re.MULTILINE)
    return parser.parse_args([word for line in lines for word in shlex.split(line)] + arguments)


def bsub(arguments):
    script = sys.stdin.read()
    options = read_options(script, arguments)
    if options.q not in QUEUES:
        refuse(f"{options.q}: No such queue")
    time_limit = re.fullmatch(r"(?:(\d+):)?(\d+)", options.W) or refuse(
        "Bad RUNLIMIT specification"
    )
    seconds = 60 * (60 * int(time_limit[1] or 0) + int(time_limit[2]))
    if seconds > (QUEUES[options.q] or seconds):
        refuse("RUNLIMIT: Cannot exceed queue's hard limit(s)")
    if " ".join(options.R).count("span[") > 1:
        refuse("Bad resource requirement syntax")
    memory = re.search(r"rusage\[mem=(\w+)(/host|/job|/task)?\]", " ".join(options.R))
    reserved = megabytes(memory[1]) * (options.n if memory[2] == "/task" else 1) if memory else 0
    megabytes(options.M or "1")
    name, last = re.fullmatch(r"([^[]*)(?:\[1-(\d+)\])?", options.J).groups()
    if int(last or 0) > MAX_JOB_ARRAY_SIZE:
        refuse("Job array index too large")
    stat, reason = "PEND", "New job is waiting for scheduling;"
    if options.H:
        stat, reason = "PSUSP", "Job was suspended by the user while pending;"
    elif options.q == "down":
        reason = "The queue is inactivated by the administrator;"
    elif reserved > HOST_MEGABYTES:
        reason = "Job requirements for reserving resource (mem) not satisfied: 1 host;"
    keys = []
    with all_jobs() as jobs:
        number = 1 + max((int(job["JOBID"]) for job in jobs.values()), default=100)
        (STATE / f"{number}.sh").write_text(script)
        (STATE / f"{number}.sh").chmod(0o700)
        for index in range(1, int(last) + 1) if last else [0]:
            suffix = f"[{index}]" if index else ""
            keys.append(f"{number}{suffix}")
            jobs[keys[-1]] = {
                "JOBID": str(number),
                "JOBINDEX": str(index),
                "JOB_NAME": name + suffix,
                "STAT": stat,
                "PEND_REASON": reason,
                "limit": seconds,
                "output": options.o.replace("%I", str(index)).replace("%J", str(number)),
            }
    for key in keys if reason.startswith("New job") else []:
        if not os.fork():
            os.setsid()
            for descriptor in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            run(key)
            os._exit(0)
    print(f"Job <{number}> is submitted to queue <{options.q}>.")


def run(key):
    with all_jobs() as jobs:
        job = jobs[key]
        if job["STAT"] != "PEND":
            return
        variables = {**os.environ, "LSB_JOBID": job["JOBID"], "LSB_JOBINDEX": job["JOBINDEX"]}
        with open(job["output"], "a") as output:
            process = subprocess.Popen(
                [STATE / f"{job['JOBID']}.sh"],
                env=variables,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        job.update(STAT="RUN", PEND_REASON="", FIRST_HOST=os.uname().nodename, start=time.time())
    reason = ""
    while not reason and process.poll() is None:
        time.sleep(0.05)
        if (STATE / f"{key}.kill").exists():
            reason, signals = "TERM_OWNER: job killed by owner", [signal.SIGINT, signal.SIGTERM]
        elif (STATE / "over-memory").exists():
            (STATE / "over-memory").unlink()
            reason = "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit"
            signals = [signal.SIGINT, signal.SIGTERM]
        elif time.time() - job["start"] > job["limit"]:
            reason = "TERM_RUNLIMIT: job killed after reaching LSF run time limit"
            signals = [signal.SIGUSR2, signal.SIGINT, signal.SIGTERM]
    for number in [*signals, signal.SIGKILL] if reason else []:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(2)
    code = process.wait()
    with all_jobs() as jobs:
        jobs[key].update(STAT="EXIT" if code or reason else "DONE", EXIT_REASON=reason)
        jobs[key]["EXIT_CODE"] = str(128 - code if code < 0 else code or "")


def bjobs(arguments):
    parser = argparse.ArgumentParser(prog="bjobs", allow_abbrev=False)
    for option in ("-a", "-json", "-hms"):
        parser.add_argument(option, action="store_true")
    parser.add_argument("-J", default="*")
    parser.add_argument("-o", required=True)
    options = parser.parse_args(arguments)
    with all_jobs() as jobs:
        found = [job for job in jobs.values() if fnmatch.fnmatch(job["JOB_NAME"], options.J)]
    records = []
    for job in found:
        times = {
            "RUN_TIME": time.time() - job.get("start", time.time()),
            "RUNTIMELIMIT": job["limit"],
        }
        job |= {key: time.strftime("%H:%M:%S", time.gmtime(value)) for key, value in times.items()}
        if options.a or job["STAT"] not in ("DONE", "EXIT"):
            records.append({field: job.get(field, "") for field in options.o.upper().split()})
    print(json.dumps({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}, indent=2))
    if not records:
        print(f"Job <{options.J}> is not found", file=sys.stderr)
        sys.exit(255)


def bkill(arguments):
    status = 0
    with all_jobs() as jobs:
        for key in (argument for argument in arguments if argument != "-d"):
            if key not in jobs or jobs[key]["STAT"] in ("DONE", "EXIT"):
                problem = "Job has already finished" if key in jobs else "No matching job found"
                print(f"Job <{key}>: {problem}", file=sys.stderr)
                status = 255
                continue
            if jobs[key]["STAT"] == "RUN":
                (STATE / f"{key}.kill").touch()
            else:
                jobs[key].update(STAT="EXIT", EXIT_REASON="TERM_OWNER: job killed by owner")
            print(f"Job <{key}> is being terminated")
    sys.exit(status)


{"bsub": bsub, "bjobs": bjobs, "bkill": bkill}[sys.argv[2]](sys.argv[3:])
