"""What progress says, and when. test_terminal.py and test_notebook.py look at it."""

import pytest
from made_up_runs import START
from waiting import until

from daskrig import Spec, _runs
from daskrig import _events as ev
from daskrig._observe.observer import Observer
from daskrig._observe.progress import display, views
from daskrig._observe.progress.views import LogView, Panel
from daskrig._observe.record.status import StatusTracker

QUEUE = "35 running, 5 pending (QOSMaxJobsPerUserLimit)"
JOBS = [ev.JobChanged(str(n), str(n), "pending", "QOSMaxJobsPerUserLimit") for n in range(40)]
JOBS += [ev.JobChanged(str(n), str(n), "running") for n in range(35)]


def state(now, *events):
    live = StatusTracker("slurm", START)
    for time, event in events:
        live.apply(event, START + time)
    return live.run_status(START + now)


def finished(start, indices, seconds):
    times = [seconds] * len(indices)
    return start + sum(times), ev.ItemsFinished(1, "w", indices, START + start, times)


def test_time_left_ignores_the_queue_and_restored_items():
    events = [(0, ev.CallStarted(1, "map", "fit", 1100)), (0, ev.ItemsRestored(1, 1000))]
    now = state(3620, *events, *(finished(3600 + n, [n], 1) for n in range(20)))
    assert str(display.call_panel(now.calls[0], now)) == (
        "fit: 1,020/1,100 (92%), 1/s, 1 min 20 s left, 0 workers"
    )


@pytest.mark.parametrize(("usual", "named"), [(1, True), (100, False)])
def test_an_item_is_named_once_it_runs_much_longer_than_the_others(usual, named):
    slow = ev.ItemsRunning((ev.SlowItem(1, 7, "fit('a.h5')", "w", 60),))
    now = state(230, (0, ev.CallStarted(1, "map", "fit", 9)), finished(0, [0], usual), (200, slow))
    notes = display.call_panel(now.calls[0], now).notes
    assert notes == (("fit('a.h5') (item 7) has run for 1 min 30 s on w",) if named else ())


def test_futures_get_no_bar_and_an_idle_cluster_says_nothing():
    assert display.background_panel(state(9, (0, ev.CallStarted(1, "submit", "f", None)))) is None
    assert display.background_panel(state(9, *((0, job) for job in JOBS))) is None


def test_a_worker_that_left_before_its_walltime_is_not_lost():
    in_time, late = ev.WorkerEnded("a", "walltime", running=()), ev.WorkerEnded("b", "walltime")
    assert state(9, (0, in_time), (0, late)).lost == {"walltime": 1}


def test_a_log_gets_news_quickly_and_otherwise_few_lines(capsys):
    view = LogView(always=False)
    for second in range(0, 86400, 3):
        news = frozenset(["Priority"] * (second >= 3) + ["NodeDown"] * (second >= 5000))
        view.update(Panel("at", None, str(second), news=news), second)
    times = [int(line.split()[-1]) for line in capsys.readouterr().err.splitlines()]
    assert times[0] == 3
    assert any(5000 <= time <= 5060 for time in times)
    assert len(times) < 300


def test_whatever_the_user_waits_for_the_queue_is_explained(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(views, "_FIRST_NEWS", 0)
    reasons = {
        "f: 0/9": ev.CallStarted(1, "map", "f", 9),
        "Waiting for workers: 0/40": ev.Waiting(40),
        "Futures in progress": ev.CallStarted(1, "submit", "f", None),
        "3 Dask tasks in progress": ev.DaskTasksWaiting(3),
        "silent: 0/9": ev.CallStarted(1, "map", "silent", 9),
    }
    observers, heard = [], []
    for title, reason in reasons.items():
        spec, bus = Spec(backend="slurm", progress=False if "silent" in title else None), ev.Bus()
        observers.append(Observer(spec, _runs.create(tmp_path), bus))
        for event in [*JOBS, reason]:
            bus.emit(event)

    def all_told():
        out, err = capsys.readouterr()
        assert out == ""
        heard.extend(err.splitlines())
        told = [line for line in heard if line.endswith(QUEUE)]
        return all(any(title in line for line in told) for title in list(reasons)[:-1])

    try:
        until(all_told)
    finally:
        for observer in observers:
            observer.close()
    assert "silent" not in "".join(heard) + capsys.readouterr().err
