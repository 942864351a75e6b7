"""Runs written event by event on a made-up clock, through the real recorder."""

import json
from array import array

from click.testing import CliRunner
from msgspec.structs import replace

from daskrig import Spec, _runs
from daskrig import _events as ev
from daskrig._cli import main
from daskrig._observe.record import schema
from daskrig._observe.record.recorder import Recorder
from daskrig._observe.record.run_line import run_line
from daskrig._observe.record.status import StatusTracker
from daskrig._observe.report.report import RunReport

START = 1_700_000_000.0
MIB, GIB = 2**20, 2**30
HOSTILE = (
    '</pre></title>"><img src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}\x1b]0;x\x07\ud800'
)


def command(*arguments):
    runner = CliRunner()
    runner.mix_stderr = False  # for click before 8.2
    return runner.invoke(main, [str(argument) for argument in arguments])


class Story:
    def __init__(self, runs_dir, backend="slurm", **settings):
        self.spec = Spec(backend=backend, **settings)
        self.run = _runs.create(runs_dir)
        self.record = self.run.path / _runs.RECORD
        self.recorder, self.live = Recorder(START), StatusTracker(backend, START)
        self.recorder.add(replace(run_line(self.spec, START), host="login1", pid=4242), START)
        self.now = 0.0

    def at(self, time, *events):
        if time >= self.now + 0.5:
            self.flush()
        self.now = max(self.now, time)
        for event in events:
            self.recorder.add(event, START + time)
            if isinstance(event, ev.Event):
                self.live.apply(event, START + time)

    def job(self, time, name, state, reason=""):
        spec = self.spec
        self.at(
            time, ev.JobChanged(f"j-{name}", f"88{name}", state, reason, 1, spec.cores, spec.memory)
        )

    def worker(self, time, name, memory=None):
        self.job(time, name, "running")
        self.at(time, ev.WorkerStarted(name, f"j-{name}", "node7", 100))
        memory = memory or self.spec.memory
        self.at(time + 1, ev.WorkerReady(name, "tls://x", "node7", 100, self.spec.threads, memory))

    def items(self, worker, indices, start, seconds, call=1):
        times = array("d", seconds if isinstance(seconds, list) else [seconds] * len(indices))
        self.at(start + sum(times), ev.ItemsFinished(call, worker, indices, START + start, times))

    def failure(self, time, index, kind="exception", message="raised ValueError: no", **fields):
        defaults = {"item": f"f({index})", "traceback": "", "worker": "1", "seconds": 1.0}
        fields = defaults | {"attempt": 1, "final": True} | fields
        self.at(time, ev.ItemFailed(1, index, kind=kind, message=message, **fields))

    def flush(self, last=False):
        if text := self.recorder.flush(START + self.now, last):
            with self.record.open("a") as file:
                file.write(text)

    def end(self, state="closed"):
        self.flush(state == "closed")
        run_status = self.live.run_status(START + self.now, state == "closed")
        (self.run.path / _runs.SNAPSHOT).write_text(json.dumps(schema.as_data(run_status)))
        if state != "running":
            self.run.finish()
        return self.run

    def report(self, state="closed"):
        return RunReport(self.end(state))


def steady(runs_dir, *, busy=None, peak=GIB, cpu=1.0, rounds=20, queued=0, longest=60, **settings):
    """Workers run items of a minute, one after another. Only the first `busy` get any."""
    story = Story(runs_dir, **{"workers": 4, "memory": "1.5GiB", "walltime": "40min"} | settings)
    names = [str(n + 1) for n in range(story.spec.workers)]
    working = names[:busy]
    story.at(0, ev.CallStarted(1, "map", "simulate", rounds * len(working)))
    for name in names:
        story.job(0, name, "pending", "Priority")
    for name in names:
        story.worker(queued, name)
    time = queued + 1
    for turn in range(rounds):
        for number, name in enumerate(working):
            seconds = longest if (turn, number) == (rounds - 1, 0) else 60
            story.items(name, [turn * len(working) + number], time, seconds)
            story.at(time + 60, ev.WorkerSampled(name, peak, peak, cpu * 60 * (turn + 1)))
        time += 60
    story.at(story.now, ev.CallEnded(1, "finished"), *(ev.WorkerEnded(n, "retired") for n in names))
    return story


def bad_night(runs_dir, text="scene"):
    """Every kind of event, and every kind of trouble."""
    story = Story(runs_dir, workers=3, memory="2GiB", walltime="10min", account="0123", rate=0.05)
    story.at(0, ev.Scaled(3, "submit limit reached"), ev.Notice(f"Mind the {text}"))
    story.at(0, schema.DaskLine("", {text: "1"}, {"a": text}))
    story.at(0, ev.CallStarted(1, "tiles", text, 24, (4, 6)), ev.ItemsRestored(1, 2))
    for name in "123":
        story.job(0, name, "pending", f"QOS {text}")
    for name in "123":
        story.worker(60, name)
    for turn in range(6):
        for number, name in enumerate("123"):
            story.items(name, [3 * turn + number], 61 + 40 * turn, 20 + 3 * turn + number)
            story.at(101 + 40 * turn, ev.WorkerSampled(name, GIB, GIB, 25.0 * turn, MIB))
    trace = f'Traceback (most recent call last):\n  File "a.py", line 3, in f\nValueError: {text}'
    story.failure(310, 18, message=f"raised ValueError: {text}", traceback=trace, item=f"={text}")
    story.failure(320, 19, "crash", "crashed its worker with SIGSEGV", worker="1", item=text)
    story.at(
        320, ev.WorkerEnded("1", "crash", f"SIGSEGV {text}", (), 'File "a.py", line 9 in boom')
    )
    story.failure(330, 20, "memory", "ran out of memory: the limit is 2 GiB", worker="2")
    story.at(330, ev.WorkerEnded("2", "memory", "used 2.3 GiB", peak=int(2.3 * GIB)))
    story.at(600, ev.ItemsRunning((ev.SlowItem(1, 21, text, "3", 200),)))
    story.at(660, ev.WorkerEnded("3", "walltime", running=(ev.Running(1, 0, 260),)))
    story.job(665, "3", "expired", text)
    story.worker(670, text)
    story.items(text, [21], 671, 280)
    story.at(
        951, ev.CallEnded(1, "finished"), ev.DaskTaskFinished(f"sum-{text}", text, START + 951, 2)
    )
    story.at(953, ev.WorkerEnded(text, "retired"))
    return story
