"""Drive the planner through any order of results, deaths, recalls and late news."""

from array import array
from collections import Counter
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskrig._dispatch import state
from daskrig._dispatch.backlog import Backlog, Homes
from daskrig._dispatch.planner import Planner
from daskrig._events import RecycleWanted, Running, WorkerEnded, WorkerReady
from daskrig._worker.batch_protocol import Report
from daskrig._worker.exceptions import Failure

KINDS = {"raises": "exception", "crashes": "crash", "hangs": "timeout", "hogs": "memory"}


@dataclass
class Batch:
    indices: list
    end: int
    done: int = 0
    started: bool = False


@dataclass
class World:
    """Workers that do as they are told, and news that arrives whenever Hypothesis likes."""

    items: list
    threads: int
    retries: int
    labelled: bool
    now: float = 0.0
    born: int = 0
    workers: dict = field(default_factory=dict)
    news: list = field(default_factory=list)
    ended: list = field(default_factory=list)
    charges: Counter = field(default_factory=Counter)
    kills: Counter = field(default_factory=Counter)
    vanished: set = field(default_factory=set)
    succeeded: set = field(default_factory=set)

    def __post_init__(self):
        self.planner = Planner()
        self.call = self.planner.open(1, 0.0, labelled=self.labelled)
        self.call.retries, self.call.succeeded = self.retries, True
        indices = list(range(len(self.items)))
        self.planner.add(self.call, indices, [i % 3 for i in indices] if self.labelled else None)
        self.join()
        self.join()

    def join(self):
        self.born += 1
        self.workers[name := f"w{self.born}"] = {}
        ready = WorkerReady(name, name, "host", 1, self.threads)
        self.news.append(lambda: self.planner.table.join(ready, self.now))

    def active(self, name):
        active = list(self.workers[name].items())[: self.threads]
        for _, batch in active:
            batch.started = True
        return active

    def report(self, id, batch, final):
        indices = batch.indices[: batch.done]
        failures = {
            at: Failure("exception", "")
            for at, i in enumerate(indices)
            if self.items[i] == "raises"
        }
        report = Report(
            batch.done if final else batch.end,
            final,
            indices,
            array("d", [0.01] * len(indices)),
            failures,
        )
        self.news.append(lambda: self.planner.reported(id, report, self.now))

    def die(self, name, cause, overdue=None, seen=True):
        running = tuple(
            Running(id, batch.done, 1.0, id == overdue) for id, batch in self.active(name)
        )
        if cause in ("killed", "lost"):
            self.kills.update(i for batch in self.workers[name].values() for i in batch.indices)
        if not seen:
            self.vanished.add(name)
        del self.workers[name]
        death = WorkerEnded(name, cause, "", running if seen else None)
        self.news.append(lambda: self.planner.worker_ended(death, self.now))
        self.join()

    def work(self, name, thread):
        if active := self.active(name):
            id, batch = active[thread % len(active)]
            nature = self.items[batch.indices[batch.done]]
            if nature in ("fine", "raises"):
                batch.done += 1
                if batch.done == batch.end:
                    self.report(id, self.workers[name].pop(id), True)
            else:
                self.die(name, KINDS[nature], overdue=id if nature == "hangs" else None)

    def deliver(self, choice=0):
        # A worker's arrival is never overtaken by its death. Reports overtake each other freely.
        reports = [at for at, news in enumerate(self.news) if "report" in news.__code__.co_freevars]
        self.news.pop(reports[choice % len(reports)] if choice and reports else 0)()

    def tick(self, seconds):
        self.now += seconds
        self.planner.plan(self.now)
        for command in self.planner.commands():
            self.obey(command)

    def obey(self, command):
        match command:
            case state.Send(id, _, worker, indices):
                assert indices
                assert not set(indices) & set(self.ended), "a collected item is run again"
                self.planner.submitted(id, self.now)
                if worker.worker in self.workers:
                    self.workers[worker.worker][id] = Batch(list(indices), len(indices))
                elif worker.worker in self.vanished:  # nobody can know that these never began
                    self.kills.update(indices)
            case state.Recall(id):
                for batches in self.workers.values():
                    if (batch := batches.get(id)) and batch.started:
                        batch.end = min(batch.end, batch.done + 1)
                        self.report(id, batch, False)
                    elif batch:
                        self.report(id, batches.pop(id), True)
            case state.Succeeded():
                self.ended += command.indices
                self.succeeded.update(command.indices)
            case state.Failed(index=index, failure=failure):
                self.charges[index] += 1
                struck = self.kills[index] > 2 and failure.kind == "crash"
                assert struck or failure.kind == KINDS.get(self.items[index]), (
                    "a bystander is blamed"
                )
                self.ended += [index] * command.final
            case RecycleWanted(name) if name in self.workers:
                self.die(name, "recycled")

    def step(self, action, choice):
        name = sorted(self.workers)[choice % len(self.workers)]
        if action == "work":
            self.work(name, choice // 2)
        elif action == "news" and self.news:
            self.deliver(choice)
        elif action in ("killed", "evicted", "lost"):
            self.die(name, action, seen=action != "lost")
        elif action == "drain":
            self.news.append(lambda: self.planner.worker_draining(name))
            self.die(name, "retired")
        self.tick(1.0 if action == "wait" else 0.001)

    def finish(self):
        for turn in range(5000):
            if len(self.ended) >= len(self.items):
                return
            while self.news:
                self.deliver()
            self.tick(0.01 if any(self.workers.values()) else 1.0)
            for name in list(self.workers):
                self.work(name, turn)
        raise AssertionError("the call hangs")


natures = st.sampled_from(["fine"] * 8 + list(KINDS))
actions = st.sampled_from(
    ["work"] * 6 + ["news"] * 6 + ["wait", "killed", "evicted", "lost", "drain"]
)


@settings(max_examples=120)
@given(
    items=st.lists(natures, min_size=1, max_size=60),
    threads=st.integers(1, 3),
    retries=st.integers(0, 2),
    labelled=st.booleans(),
    steps=st.lists(st.tuples(actions, st.integers(0, 5)), min_size=20, max_size=200),
)
def test_every_item_ends_exactly_once_and_no_bystander_is_blamed(
    items, threads, retries, labelled, steps
):
    world = World(items, threads, retries, labelled)
    for action, choice in steps:
        world.step(action, choice)
    world.finish()
    assert sorted(world.ended) == list(range(len(items)))
    for index, nature in enumerate(items):
        if nature != "fine":
            assert world.charges[index] == retries + 1
        elif world.kills[index] <= 2:
            assert index in world.succeeded
    assert world.planner.demand() == (0, {})


@given(st.lists(st.tuples(st.sampled_from(["range", "list", "take", "undo"]), st.integers(0, 6))))
def test_waiting_items_keep_their_order_however_they_are_cut(steps):
    backlog, model, read = Backlog(), [], 0
    for action, size in steps:
        if action in ("range", "list"):
            new = range(read, read := read + size)
            backlog.add(new if action == "range" else list(new))
            model += new
        else:
            taken = backlog.take("worker", size)
            assert list(taken) == model[:size]
            backlog.put_back(taken[1:] if action == "undo" else [])
            del model[: min(size, 1) if action == "undo" else size]
        assert len(backlog) == len(model)


def planner_with_job(seconds, items=10):
    planner = Planner()
    call = planner.open(1, 0.0)
    planner.add(call, list(range(items)))
    planner.table.join(WorkerReady("a", "a", "host", 1, 1, deadline=seconds, job="j1"), 0.0)
    planner.plan(0.0)
    return planner, planner.commands()[0]


def test_an_item_that_outlasts_a_whole_job_fails_as_walltime():
    planner, send = planner_with_job(60.0)
    planner.worker_ended(WorkerEnded("a", "walltime", "", (Running(send.batch, 0, 58.0),)), 58.0)
    failed = planner.commands()[0]
    assert (failed.index, failed.failure.kind, failed.final) == (0, "walltime", True)


def test_an_item_that_began_late_in_a_job_gets_a_new_one_for_free():
    planner, send = planner_with_job(60.0, items=2)
    planner.reported(send.batch, Report(1, True, [0], array("d", [20.0])), 20.0)
    planner.plan(20.0)
    late = planner.commands()[-1]
    planner.worker_ended(WorkerEnded("a", "walltime", "", (Running(late.batch, 0, 38.0),)), 58.0)
    planner.table.join(WorkerReady("b", "b", "host", 1, 1, deadline=120.0, job="j2"), 60.0)
    planner.plan(60.0)
    excused, _, again = planner.commands()
    assert (excused.index, excused.cause) == (1, "walltime")
    assert (again.worker.worker, again.indices) == ("b", [1])


@pytest.mark.parametrize(("beside", "charged"), [(0.1, [0]), (1.9, []), (2.1, [])])
def test_a_timeout_is_in_doubt_if_another_item_may_have_held_the_gil(beside, charged):
    planner = Planner()
    planner.add(planner.open(1, 0.0), [0, 1])
    planner.table.join(WorkerReady("a", "a", "host", 1, 2), 0.0)
    planner.plan(0.0)
    first, second = planner.commands()
    running = (Running(first.batch, 0, 2.05, True), Running(second.batch, 0, beside, beside > 2))
    planner.worker_ended(WorkerEnded("a", "timeout", "", running), 2.1)
    assert [c.index for c in planner.commands() if isinstance(c, state.Failed)] == charged


def test_workers_that_come_and_go_move_only_their_own_labels():
    homes, workers = Homes(), [f"w{n}" for n in range(10)]
    homes.update(workers)
    before = {label: homes.of(label) for label in range(2000)}
    assert set(before.values()) == set(workers)
    homes.update([*workers[1:], "new"])
    moved = [label for label in before if homes.of(label) != before[label]]
    assert all(before[label] == "w0" or homes.of(label) == "new" for label in moved)
