"""What the planner decides in one situation at a time. `test_planner` mixes them at random."""

import math
from array import array

import pytest

from daskrig._dispatch.blame import ItemHistory, Need
from daskrig._dispatch.planner import Planner
from daskrig._dispatch.state import (
    Closed,
    Drop,
    Excused,
    Failed,
    GiveUp,
    Recall,
    Send,
    Succeeded,
)
from daskrig._events import Notice, RecycleWanted, Running, WorkerEnded, WorkerReady
from daskrig._worker.batch_protocol import Report
from daskrig._worker.exceptions import Failure, Requeued

RAISED = Failure("exception", "raised ValueError")


class Run:
    """A planner with a clock. Each method that tells it something returns its commands."""

    def __init__(self, items, workers="a", seconds=None, labels=None, planner=None, **options):
        self.planner = planner or Planner()
        self.now = 100.0
        self.call = self.open(1, items, seconds, labels, **options)
        for name in workers:
            self.join(name)

    def open(self, id, items, seconds=None, labels=None, **options):
        """`seconds` is how long this call's items have taken so far."""
        call = self.planner.open(id, self.now, labelled=labels is not None)
        vars(call).update(options)
        if seconds:
            call.sizer.observe([seconds], 0)
        self.planner.add(call, list(range(items)), labels)
        return call

    def join(self, name, threads=1, **facts):
        self.planner.table.join(WorkerReady(name, name, "host", 1, threads, **facts), self.now)

    def plan(self, after=0.0):
        self.now += after
        self.planner.plan(self.now)
        commands = self.planner.commands()
        for send in only(Send, commands):
            self.planner.submitted(send.batch, self.now)
        return commands

    def wait(self, seconds):
        return [command for _ in range(round(seconds * 20)) for command in self.plan(0.05)]

    def report(self, send, done=None, end=None, failures=None, seconds=0.01, size=0):
        done = len(send.indices) if done is None else done
        end = done if end is None else end
        times = array("d", [seconds] * done)
        report = Report(end, done == end, [None] * done, times, failures or {}, size)
        self.planner.reported(send.batch, report, self.now)
        return self.planner.commands()

    def die(self, name, cause, running=None):
        self.planner.worker_ended(WorkerEnded(name, cause, "", running), self.now)
        return self.planner.commands()

    def die_in(self, send, cause, position=0, seconds=1.0):
        return self.die(send.worker.worker, cause, (Running(send.batch, position, seconds),))

    def see(self, send):
        self.planner.worker_sampled((Running(send.batch, 0, 0.1),))

    def cancel(self):
        self.planner.cancel(self.call, self.now)
        return self.planner.commands()


def only(kind, commands):
    return [command for command in commands if isinstance(command, kind)]


def sent(commands):
    return [(send.worker.worker, list(send.indices)) for send in only(Send, commands)]


def recycled(commands):
    return [(wish.worker, wish.now, wish.job) for wish in only(RecycleWanted, commands)]


# Sending.


def test_every_thread_gets_one_item_until_their_length_is_known():
    run = Run(100)
    run.join("b", threads=2)
    run.join("b", threads=2)
    assert sent(run.plan()) == [("a", [0]), ("b", [1]), ("b", [2])]
    assert run.planner.slots == 3
    assert run.plan() == []


def test_calls_take_turns():
    run = Run(10, "abcd")
    run.open(2, 10)
    assert [send.call for send in run.plan()] == [1, 2, 1, 2]


def test_a_call_whose_results_are_not_consumed_waits_and_lets_others_by():
    run = Run(1, "ab")
    run.open(2, 1)
    run.planner.pause(run.call, True)
    assert [send.call for send in run.plan()] == [2]
    run.planner.pause(run.call, False)
    assert [send.call for send in run.plan()] == [1]


def test_items_that_are_read_later_are_sent_too():
    run = Run(1, "ab")
    run.plan()
    run.planner.add(run.call, [1])
    assert run.planner.demand() == (2, {})
    assert sent(run.plan()) == [("b", [1])]


def test_a_call_with_a_timeout_runs_only_where_that_is_enforced():
    run = Run(1, "", needs_guard=True)
    run.open(2, 1)
    run.join("bare", guarded=False)
    assert [send.call for send in run.plan()] == [2]
    run.join("guarded")
    assert sent(run.plan()) == [("guarded", [0])]


def test_under_debug_each_call_runs_one_batch_at_a_time_and_none_waits_for_another():
    run = Run(5, planner=Planner(in_process=True))
    run.open(2, 5)
    run.planner.wanted_slots = 8
    assert [send.call for send in run.plan()] == [1, 2]
    assert run.planner.slots == 1


@pytest.mark.parametrize(
    ("items", "unread", "seconds", "batches"),
    [
        (1000, 0, 0.01, 2),
        (2, 1000, 0.6, 2),
        (3, 0, 0.6, 2),
        (2, 0, 0.6, 1),  # the last item goes to whoever is free first
        (1000, 0, 2.0, 1),
        (15, 0, 0.006, 1),
        (40, 0, 0.002, 2),  # so brief that even the last ones gain
    ],
)
def test_a_second_batch_waits_on_a_worker_only_if_items_are_quick_and_many(
    items, unread, seconds, batches
):
    assert len(Run(items, seconds=seconds, unread=unread).plan()) == batches


def test_a_worker_holds_at_most_two_batches_for_each_thread():
    run = Run(1000, "", seconds=0.01)
    run.join("a", threads=2)
    assert len(run.wait(0.3)) == 4


def test_a_slow_call_does_not_queue_on_a_worker_because_a_quick_one_does():
    run = Run(1000, "ab", seconds=0.01)
    run.open(2, 1000, seconds=10.0)
    assert [send.call for send in run.plan()] == [1, 2, 1]


def test_a_few_quick_items_are_shared_among_all_idle_threads():
    run = Run(12, "", seconds=0.0001)
    run.join("a", threads=2)
    run.join("b", threads=2)
    sends = run.plan()
    assert len(sends) == 4
    assert len(sends[0].indices) == 3


def test_the_first_worker_to_answer_leaves_a_short_call_s_other_half_to_the_second():
    run = Run(24, "ab")
    first, _ = run.plan()
    run.report(first, seconds=0.001)
    assert [(worker, len(items)) for worker, items in sent(run.plan())] == [("a", 11), ("b", 11)]


def test_the_first_worker_leaves_a_share_for_those_still_in_the_queue():
    run = Run(100, seconds=0.01)
    run.planner.wanted_slots = 5
    assert len(run.plan()[0].indices) == 10


def test_items_still_to_be_read_keep_batches_long():
    run = Run(100, "ab", seconds=0.01, unread=1000)
    assert [len(send.indices) for send in run.plan()] == [50, 50]


@pytest.mark.parametrize(("items", "budget"), [(1, 0.07), (1000, 0.75)])
def test_a_batch_that_runs_far_longer_than_expected_is_to_stop_by_itself(items, budget):
    assert Run(items, seconds=0.01).plan()[0].budget == pytest.approx(budget)


@pytest.mark.parametrize(
    ("items", "seconds", "threads"), [(50, None, 50), (50, 60.0, 50), (1000, 0.01, 10), (0, 1, 0)]
)
def test_no_more_workers_are_asked_for_than_the_items_can_keep_busy(items, seconds, threads):
    run = Run(items // 2, "", seconds, unread=items // 2)
    run.open(2, 3)
    assert run.planner.demand() == (threads + 3, {})


def test_workers_that_hold_batches_are_still_asked_for():
    run = Run(600, "abcdef", seconds=0.0001)
    assert len(run.plan()) == 6
    assert run.planner.demand() == (3, {})


# Labels.


def warm_on_a(**options):
    """Worker a is busy with a label, of which four items wait."""
    run = Run(5, seconds=10.0, labels=["x"] * 5, **options)
    run.plan()
    return run


def test_an_idle_worker_waits_a_moment_before_it_takes_anothers_label_and_then_goes_on():
    run = warm_on_a()
    run.now += 1
    run.join("b")
    assert run.plan(0.25) == []
    (stolen,) = run.plan(0.25)
    run.report(stolen, seconds=10.0)
    assert sent([stolen, *run.plan()]) == [("b", [1]), ("b", [2])]


def test_a_worker_that_has_just_run_its_own_label_waits_again():
    run = Run(1, "b", seconds=10.0, labels=["y"])
    (own,) = run.plan()
    run.join("a")
    run.planner.add(run.call, [1, 2], ["x", "x"])
    run.plan(5)
    run.report(own, seconds=10.0)
    assert run.plan(0.25) == []
    assert sent(run.plan(0.25)) == [("b", [2])]


def test_labels_that_are_worth_little_keep_no_worker_idle():
    run = warm_on_a(steals_at_once=True)
    run.join("b")
    assert sent(run.plan()) == [("b", [1])]


def test_the_labels_of_a_worker_that_leaves_move_at_once():
    run = warm_on_a()
    run.join("b")
    run.planner.worker_draining("a")
    assert sent(run.plan()) == [("b", [1])]


# Results.


def test_results_and_failures_are_passed_on_once_each_from_their_place_in_the_report():
    run = Run(5, seconds=0.001, retries=1)
    (send,) = run.plan()
    assert run.report(send, 2, 5, {1: RAISED}, seconds=0.25) == [
        Succeeded(1, "a", [0], 0, {}),
        Failed(1, "a", 1, RAISED, 0.25, 1, False),
    ]
    assert run.report(send, 2, 5, {1: RAISED}) == []
    assert run.report(send, failures={1: RAISED, 2: RAISED}) == [
        Failed(1, "a", 2, RAISED, 0.01, 1, False),
        Succeeded(1, "a", [3, 4], 3, {}),
        Drop(send.batch),
    ]
    assert run.report(send) == []
    assert run.call.unfinished == 2


def test_an_item_is_retried_first_and_its_attempts_are_counted():
    run = Run(2, retries=1)
    run.report(run.plan()[0], failures={0: RAISED}, seconds=10.0)
    assert run.report(run.plan()[0], seconds=10.0)[0] == Succeeded(1, "a", [0], 0, {0: 2})
    run.report(run.plan()[0], failures={0: RAISED})
    failed, _ = run.report(run.plan()[0], failures={0: RAISED})
    assert failed == Failed(1, "a", 1, RAISED, 0.01, 2, True)
    assert run.plan() == []
    assert run.planner.demand() == (0, {})


@pytest.mark.parametrize("kind", ["pickle", "walltime"])
def test_what_would_fail_again_is_never_retried(kind):
    run = Run(1, retries=5)
    assert run.report(run.plan()[0], failures={0: Failure(kind, "")})[0].final


def test_large_results_make_batches_short():
    run = Run(1000, seconds=0.01)
    first, _ = run.plan()
    run.report(first, 25, 50, size=25)
    run.report(first, size=50 * 2**20)
    assert len(run.plan()[0].indices) == 8


# Taking items back.


def test_results_behind_a_slow_item_are_fetched_within_a_second_and_the_rest_runs_elsewhere():
    run = Run(5, seconds=0.001)
    (send,) = run.plan()
    assert run.wait(0.65) == []
    assert run.wait(0.35) == [Recall(send.batch)]
    assert run.wait(2) == []
    run.report(send, 2, 3)
    run.join("b")
    assert sent(run.plan()) == [("b", [3])]


def test_a_late_batch_is_taken_back_as_soon_as_a_worker_idles():
    run = Run(5, seconds=0.002)
    (send,) = run.plan()
    run.join("b")
    assert run.plan(0.06) == []
    assert run.plan(0.01) == [Recall(send.batch)]


def test_a_batch_is_not_late_while_the_one_before_it_is_on_time():
    run = Run(3, seconds=1.0)
    first, second = run.plan()
    run.see(first)
    run.join("b")
    run.see(*run.plan())
    run.join("c")
    assert run.plan(3.0) == []
    assert run.plan(0.1) == [Recall(second.batch)]


def test_one_long_item_is_left_to_run():
    run = Run(1)
    (send,) = run.plan()
    assert run.wait(3) == []
    run.see(send)
    run.join("b")
    assert run.wait(3) == []


def test_an_item_stuck_on_its_way_is_taken_back_within_a_second_of_a_worker_being_free():
    run = Run(1)
    (send,) = run.plan()
    assert run.plan(1000) == []
    run.join("b")
    assert run.plan(1) == [Recall(send.batch)]


def test_a_slow_network_gets_more_time_each_time_until_an_item_arrives():
    run = Run(1, "ab", seconds=0.001)
    waits = []
    for _ in range(4):
        (send,) = run.plan()
        began = run.now
        while not run.plan(0.01):
            assert run.now < began + 5
        waits.append(run.now - began)
        run.report(send, 0)
    assert waits == pytest.approx([0.06, 0.21, 0.51, 1.11], abs=0.011)


def occupy(run, send):
    run.planner.occupied(send.batch)
    run.report(send, 0)


def test_a_worker_that_other_work_occupies_is_tried_last_and_not_waited_for():
    run = Run(1, "ab", seconds=0.001)
    patience = run.call.patience
    (send,) = run.plan()
    assert run.plan(1) == [Recall(send.batch)]
    occupy(run, send)
    for index in (1, 2, 3):
        (send,) = run.plan()
        assert send.worker.worker == "b"
        run.report(send, seconds=0.001)
        run.planner.add(run.call, [index])
    assert run.call.patience == patience
    run.planner.add(run.call, [4])
    on_b, on_a = run.plan()
    assert run.plan() == []
    run.report(on_b, seconds=0.001)
    assert run.plan(0.05) == [Recall(on_a.batch)]
    run.report(on_a, seconds=0.001)
    assert not run.planner.table.workers["a"].occupied


def test_an_item_tries_occupied_workers_in_turn_without_haste():
    run = Run(1, "ab", seconds=0.001)
    for _ in "ab":
        (send,) = run.plan()
        run.plan(1)
        occupy(run, send)
    (send,) = run.plan()
    assert run.wait(0.6) == []
    assert run.wait(0.4) == [Recall(send.batch)]


@pytest.mark.parametrize("why", ["slow items", "queued", "not asked"])
def test_items_handed_back_for_other_reasons_do_not_pass_for_a_slow_network(why):
    run = Run(1000, seconds=0.01)
    first, second = run.plan()
    patience = run.call.patience
    if why != "not asked":
        run.plan(2)
    run.report(second if why == "queued" else first, int(why == "slow items"))
    assert run.call.patience == patience


def test_nothing_more_is_queued_behind_a_slow_item():
    run = Run(1000, seconds=0.01)
    first, second = run.plan()
    assert run.plan(2) == [Recall(first.batch), Recall(second.batch)]
    run.report(second, 0)
    assert run.plan() == []


def test_a_draining_worker_hands_back_its_batches_and_gets_no_more():
    run = Run(1000, seconds=0.01)
    sends = run.plan()
    run.join("b", threads=3)
    for name in ("a", "a", "unknown"):
        run.planner.worker_draining(name)
    assert run.planner.commands() == [Recall(send.batch) for send in sends]
    assert run.planner.slots == 3
    for send in sends:
        run.report(send, 0)
    assert {worker for worker, _ in sent(run.plan())} == {"b"}


# Cancelling.


def test_a_cancelled_call_drops_what_waits_and_closes_when_its_items_are_back():
    run = Run(10, unread=5, retries=1)
    (send,) = run.plan()
    assert run.cancel() == [Recall(send.batch)]
    assert run.planner.demand() == (0, {})
    assert run.report(send, failures={0: RAISED}) == [Drop(send.batch), Closed(1)]
    assert run.wait(2) == []


def test_a_cancelled_call_with_nothing_running_closes_at_once():
    assert Run(10).cancel() == [Closed(1)]


def test_a_batch_that_reports_after_a_cancel_is_known_to_run_and_is_killed_if_it_goes_on():
    run = Run(5, seconds=0.001)
    (send,) = run.plan()
    run.cancel()
    run.report(send, 1, 2)
    assert recycled(run.plan(1))[0] == ("a", True, False)


def test_a_cancelled_item_gets_a_second_and_then_its_worker_is_killed():
    run = Run(1)
    (send,) = run.plan()
    run.see(send)
    run.cancel()
    assert run.plan(0.75) == []
    assert run.plan(0.25)[0] == RecycleWanted("a", "it was running a cancelled item", now=True)
    assert run.die_in(send, "crash") == [Drop(send.batch), Closed(1)]


@pytest.mark.parametrize("spared", ["not begun", "not ours", "another call"])
def test_cancelling_kills_no_worker_that_is_idle_or_not_ours_or_runs_another_call(spared):
    run = Run(1, "")
    run.open(2, int(spared == "another call"))
    run.join("a", threads=2, replaceable=spared != "not ours")
    send, *_ = run.plan()
    if spared != "not begun":
        run.see(send)
    run.cancel()
    assert recycled(run.wait(3)) == []


# Deaths.


def test_a_crash_blames_the_running_item_and_the_rest_of_its_batch_runs_again():
    run = Run(5, seconds=0.001)
    (send,) = run.plan()
    run.report(send, 1, 5, seconds=0.001)
    failed, drop = run.die_in(send, "crash", position=2, seconds=7.0)
    assert failed == Failed(1, "a", 2, failed.failure, 7.0, 1, True)
    assert (failed.failure.kind, drop) == ("crash", Drop(send.batch))
    run.join("b")
    assert sent(run.plan()) == [("b", [1, 3, 4])]


@pytest.mark.parametrize("position", [0, 5])
def test_a_death_is_not_blamed_on_an_item_that_is_finished_or_handed_back(position):
    run = Run(6, seconds=0.001)
    (send,) = run.plan()
    run.report(send, 1, 5, seconds=0.001)
    assert run.die_in(send, "crash", position) == [Drop(send.batch)]


@pytest.mark.parametrize(
    ("cause", "running", "searched"),
    [
        ("crash", (), True),
        ("memory", (), True),
        ("lost", None, True),
        ("killed", None, True),
        ("killed", (), False),
        ("evicted", None, False),
        ("crash", (Running(999, 0, 1.0),), False),
    ],
)
def test_a_batch_that_may_hide_a_culprit_is_run_again_in_pieces(cause, running, searched):
    run = Run(20, seconds=0.0001)
    (send,) = run.plan()
    assert run.die("a", cause, running) == [Drop(send.batch)]
    run.join("b")
    again = []
    while sends := run.plan():
        again += [send.indices for send in sends]
        for send in sends:
            run.report(send, seconds=0.0001)
    assert [index for indices in again for index in indices] == list(range(20))
    assert len(again) == (7 if searched else 1)


def test_an_item_whose_worker_is_killed_goes_to_the_back_and_pays_no_attempt():
    run = Run(2)
    assert run.die_in(run.plan()[0], "killed")[0] == Excused(1, 0, "killed", Need())
    run.join("b")
    assert run.die_in(run.plan()[0], "evicted")[0] == Excused(1, 1, "evicted", Need())
    run.join("c")
    ended = [run.report(run.plan()[0], seconds=10.0)[0] for _ in range(2)]
    assert ended == [Succeeded(1, "c", [1], 0, {}), Succeeded(1, "c", [0], 0, {})]


def test_an_item_that_crashes_unseen_fails_the_third_time():
    run = Run(1, "")
    outcomes = []
    for name in "abc":
        run.join(name)
        run.plan()
        outcomes.append(run.die(name, "crash", ())[0])
    assert [type(outcome) for outcome in outcomes] == [Excused, Excused, Failed]
    assert outcomes[-1].seconds == 0


def test_an_item_that_waited_behind_another_is_not_blamed_for_an_unseen_death():
    run = Run(10, seconds=1.0)
    for index in (0, 1):
        run.call.history[index] = ItemHistory(kills=2)
    assert sent(run.plan()) == [("a", [0]), ("a", [1])]
    failed, excused, *_ = run.die("a", "lost")
    assert (type(failed), failed.index) == (Failed, 0)
    assert excused == Excused(1, 1, "lost", Need(alone=True))


def with_two_suspects(items=2, **facts):
    run = Run(items, "")
    run.join("gone", threads=2, **facts)
    running = tuple(Running(send.batch, 0, 1.0) for send in run.plan())
    assert only(Failed, run.die("gone", "crash", running)) == []
    return run


def test_items_that_shared_a_crash_each_get_a_fresh_worker_to_themselves():
    run = with_two_suspects(items=10)
    run.join("b", threads=2)
    run.join("c", threads=2)
    guilty, innocent = sends = run.plan()
    assert sent(sends) == [("b", [0]), ("c", [1])]
    assert [failed.index for failed in only(Failed, run.die_in(guilty, "crash"))] == [0]
    assert run.report(innocent, seconds=10.0)[0] == Succeeded(1, "c", [1], 0, {})
    assert sent(run.plan()) == [("c", [2]), ("c", [3])]


def test_the_next_suspect_has_the_worker_replaced_as_soon_as_the_first_is_done():
    run = with_two_suspects()
    run.join("b", threads=2)
    (send,) = run.plan()
    run.see(send)
    assert run.wait(2.5) == []
    run.report(send)
    assert run.plan() == [RecycleWanted("b", "an item is to be tried alone on a fresh worker")]


def test_if_no_fresh_worker_comes_the_least_busy_one_is_replaced_for_a_suspect():
    run = Run(3, "abc")
    _, second, third = sends = run.plan()
    for send in sends:
        run.see(send)
    run.report(second)
    run.report(third)
    run.planner.add(run.call, [3])
    (send,) = run.plan()
    assert run.die_in(send, "memory")[0] == Excused(1, 3, "memory", Need(alone=True))
    assert run.plan(1.75) == []
    assert recycled(run.plan(0.25)) == [("c", False, False)]
    assert run.wait(5) == []


def test_a_worker_that_cannot_be_replaced_is_emptied_for_a_suspect():
    run = Run(10, "")
    run.join("theirs", threads=2, replaceable=False)
    run.join("gone", threads=2)
    first, second, third, _ = run.plan()
    run.see(second)
    run.die_in(third, "crash")
    run.report(first, seconds=10.0)
    assert run.wait(3) == []
    run.report(second, seconds=10.0)
    assert sent(run.plan()) == [("theirs", [2])]


def test_cancelling_a_call_forgets_its_suspects_only():
    run = Run(1, "")
    run.open(2, 1)
    run.join("gone", threads=2)
    run.die("gone", "crash", tuple(Running(send.batch, 0, 1.0) for send in run.plan()))
    run.cancel()
    run.join("b")
    run.join("c")
    assert [send.call for send in run.plan()] == [2]


@pytest.mark.parametrize(("position", "blamed"), [(0, True), (1, False)])
def test_a_lack_of_memory_is_blamed_only_on_a_workers_first_item(position, blamed):
    run = Run(5, seconds=0.001)
    assert bool(only(Failed, run.die_in(run.plan()[0], "memory", position))) == blamed


def test_an_item_that_needs_more_memory_gets_a_larger_worker_which_takes_no_other():
    run = Run(3, "", planner=Planner(memory=4, max_memory=16))
    run.join("a", memory=4)
    assert run.die_in(run.plan()[0], "memory")[0].need == Need(alone=True, memory=8)
    assert run.planner.demand() == (2, {8: 1})
    run.join("small", memory=4)
    (ordinary,) = run.plan()
    run.see(ordinary)
    assert run.wait(3) == []
    run.join("large", memory=8)
    (send,) = run.plan()
    assert sent([ordinary, send]) == [("small", [1]), ("large", [0])]
    run.report(send, seconds=10.0)
    assert run.plan() == []
    assert run.planner.demand() == (2, {})


def test_a_suspect_takes_no_worker_that_was_started_for_larger_items():
    run = Run(1, "", planner=Planner(memory=1, max_memory=16))
    run.join("gone", threads=2, memory=1)
    run.die_in(run.plan()[0], "crash")
    run.join("large", memory=2)
    run.join("small", memory=1)
    assert sent(run.plan()) == [("small", [0])]


@pytest.mark.parametrize("sizes", [{"memory": 4}, {"max_memory": 16}, {}])
def test_a_worker_with_memory_to_spare_takes_any_item_unless_workers_come_in_sizes(sizes):
    run = Run(1, "", planner=Planner(**sizes))
    run.join("a", memory=8)
    assert sent(run.plan()) == [("a", [0])]


def give_ups(run, kinds):
    """Run one item for each of `kinds`, which fails in that way, or succeeds for `None`."""
    commands = []
    for kind in kinds:
        failures = {0: Failure(kind, "")} if kind else {}
        commands += run.report(run.plan()[0], failures=failures, seconds=10.0)
    return only(GiveUp, commands)


@pytest.mark.parametrize(("items", "unread"), [(17, 0), (16, 1), (17, 1)])
def test_a_call_stops_when_its_first_16_items_all_kill_their_workers(items, unread):
    assert give_ups(Run(items, unread=unread), ["crash", "memory"] * 8) == [GiveUp(1, 16)]


@pytest.mark.parametrize(
    ("items", "kinds"),
    [
        (16, ["crash"] * 16),
        (40, [None] + ["crash"] * 30),
        (40, ["crash"] * 15 + ["exception"] + ["crash"] * 15),
        (40, ["timeout"] * 30),
    ],
)
def test_a_call_goes_on_if_it_has_hope_or_nothing_left_to_spare(items, kinds):
    assert give_ups(Run(items), kinds) == []


def test_after_a_success_it_takes_1000_deaths_in_a_row_to_stop_a_call():
    run = Run(5)
    run.call.deaths_in_a_row = 10
    give_ups(run, [None])
    run.call.deaths_in_a_row += 998
    assert give_ups(run, ["crash"] * 3)[0] == GiveUp(1, 1000)


# Walltime. A job of 1,000 s takes its last item so that it ends 25 s before the job does.


def in_job(age, items=1, seconds=None):
    run = Run(items, "", seconds)
    run.join("a", deadline=run.now + 1000, job="j1")
    run.now += age
    return run


@pytest.mark.parametrize(
    ("age", "seconds", "started"),
    [(50, 5000, True), (51, 5000, False), (854, 100, True), (855, 100, False)],
)
def test_an_item_starts_only_in_a_job_that_is_new_or_has_time_for_it(age, seconds, started):
    commands = in_job(age, seconds=seconds).plan()
    why = "too little of its walltime is left for an item"
    assert sent(commands) == [("a", [0])] * started
    assert only(RecycleWanted, commands) == [RecycleWanted("a", why, job=True)] * (not started)


@pytest.mark.parametrize(("age", "batches"), [(972, 2), (973, 1)])
def test_an_item_queues_behind_another_only_if_there_is_time_for_both(age, batches):
    assert [type(command) for command in in_job(age, 10, seconds=1.0).plan()] == [Send] * batches


def test_a_quick_call_uses_the_time_that_is_too_short_for_a_slow_one():
    run = in_job(900, seconds=100)
    run.open(2, 1, seconds=1)
    assert [send.call for send in run.plan()] == [2]


@pytest.mark.parametrize(("job", "started"), [("j1", False), ("j2", True)])
def test_a_new_worker_in_an_old_job_is_not_taken_for_a_new_job(job, started):
    run = in_job(900, seconds=500)
    run.die("a", "recycled")
    run.join("b", deadline=run.now + 100, job=job)
    assert bool(sent(run.plan())) == started


def test_a_job_that_is_extended_takes_items_again():
    run = in_job(900, seconds=500)
    run.join("a", deadline=run.now + 1000, job="j1")
    assert sent(run.plan()) == [("a", [0])]


def test_a_lone_item_goes_to_the_worker_that_finished_last():
    run = in_job(600, items=2)
    run.join("b")
    run.join("c")
    for batch in run.plan():
        run.now += 1
        run.report(batch)
    run.planner.add(run.call, [2])
    assert sent(run.plan()) == [("b", [2])]


@pytest.mark.parametrize("has_answered", [False, True])
def test_an_item_that_is_handed_back_unbegun_goes_to_another_worker(has_answered):
    run = Run(3 * has_answered, "abc")
    for send in run.plan():
        run.report(send)
    run.planner.add(run.call, [3])
    tried = []
    for _ in range(3):
        (send,) = only(Send, run.plan(1))
        tried.append(send.worker.worker)
        run.report(send, done=0)
    assert sorted(tried) == list("abc")


def test_new_labels_that_come_one_at_a_time_are_spread_over_the_workers():
    run = Run(0, "ab", labels=[])
    homes = []
    for index in range(4):
        run.planner.add(run.call, [index], [f"file {index}"])
        (send,) = only(Send, run.plan(0.1))
        run.report(send)
        homes.append(send.worker.worker)
    assert homes == list("abab")


def test_an_item_that_was_cut_off_has_an_old_job_replaced_once_that_is_idle():
    run = in_job(600, items=2)
    run.join("b", deadline=run.now + 700, job="j2")
    cut, other = run.plan()
    run.see(other)
    run.now += 400
    run.die_in(cut, "walltime", seconds=400.0)
    assert run.wait(3) == []
    run.report(other)
    assert run.wait(3) == [RecycleWanted("b", "an item needs a whole walltime", job=True)]
    run.join("c", threads=2, deadline=run.now + 1000, job="j3")
    run.planner.add(run.call, [2])
    assert sent(run.plan()) == [("c", [0]), ("c", [2])]


# Reductions.


@pytest.mark.parametrize("items", [1, 7, 64, 100, 1000])
def test_each_batch_of_a_reduction_is_one_part_of_its_tree(items):
    run = Run(items, "ab", seconds=0.01, aligns=True)
    batches = []
    while sends := only(Send, run.plan()):
        batches += [list(send.indices) for send in sends]
        for send in sends:
            run.report(send)
    assert [index for batch in batches for index in batch] == list(range(items))
    assert all(len(batch).bit_count() == 1 and batch[0] % len(batch) == 0 for batch in batches)
    assert len(batches[0]) == {1: 1, 7: 1, 64: 16, 100: 16, 1000: 32}[items]


# Requeue, and the end of a submitted driver's job.


def requeue(run, send, seconds, time_left):
    asked = Requeued("walltime", "raised Requeue", time_left=time_left)
    return run.report(send, failures={0: asked}, seconds=seconds)


def test_a_requeued_item_waits_for_a_later_job_with_twice_the_time():
    run = in_job(0)
    (send,) = run.plan()
    run.now += 500
    (excused,) = only(Excused, requeue(run, send, 500.0, time_left=100.0))
    assert excused == Excused(1, 0, "requeue", Need(seconds=256.0, born_after=100.0))
    assert excused.seconds == 500.0
    run.join("b", deadline=run.now + 600, job="j2")
    (again,) = only(Send, run.plan())
    assert again.worker.worker == "b"
    assert only(Succeeded, run.report(again))[0].attempts == {}


def test_an_item_that_leaves_each_new_job_at_once_fails_in_the_fifth():
    run = Run(1, "")
    for job in range(5):
        run.now += 10
        run.join(f"w{job}", deadline=run.now + 600, job=f"j{job}")
        (send,) = only(Send, run.plan())
        commands = requeue(run, send, 0.5, time_left=590.0)
        assert len(only(Notice, commands)) == (job == 2)
        assert len(only(Failed, commands)) == (job == 4)
    (failed,) = only(Failed, commands)
    assert (failed.index, failed.seconds, failed.final) == (0, 0.5, True)
    assert failed.failure.kind == "walltime"
    assert "at once in 5 new jobs in a row, lastly with 9 min 50 s left" in failed.failure.message


def test_without_a_walltime_requeues_are_noticed_once_and_stopped_at_a_hundred():
    run = Run(1)
    commands = []
    for _ in range(100):
        (send,) = only(Send, run.plan())
        commands += requeue(run, send, 2.0, time_left=math.inf)
    (notice,) = only(Notice, commands)
    assert "Item 0 has raised Requeue early 3 times in a row" in notice.text
    (failed,) = only(Failed, commands)
    assert failed.failure.kind == "walltime"
    assert failed.failure.message.endswith("in a row, lastly after 2 s and with no time limit")


@pytest.mark.parametrize(("driver_left", "postponed"), [(209, True), (210, False)])
def test_a_requeued_item_that_would_outlast_the_driver_waits_for_its_next_job(
    driver_left, postponed
):
    run = in_job(600, items=1)
    (send,) = run.plan()
    run.planner.driver_ends_in(driver_left)
    (excused,) = only(Excused, requeue(run, send, 500.0, time_left=100.0))
    assert (excused.call, excused.index, excused.cause, excused.seconds) == (1, 0, "requeue", 500.0)
    assert (excused.need == Need()) == postponed
    assert (run.planner.has_postponed, run.planner.has_work) == (postponed, not postponed)
    assert run.planner.demand() == (0 if postponed else 1, {})


@pytest.mark.parametrize(("driver_left", "postponed"), [(9, True), (10, False)])
def test_an_item_that_the_driver_s_own_end_cuts_off_is_not_blamed(driver_left, postponed):
    run = in_job(0)
    (send,) = run.plan()
    run.planner.driver_ends_in(driver_left)
    commands = run.die_in(send, "walltime", seconds=600.0)
    assert only(Excused, commands) == [Excused(1, 0, "walltime", Need())] * postponed
    assert len(only(Failed, commands)) == (not postponed)
    assert run.planner.has_postponed == postponed


@pytest.mark.parametrize(("seconds", "is_shared"), [(0.03, True), (0.001, False)])
def test_a_worker_with_nothing_to_take_gets_part_of_a_long_batch(seconds, is_shared):
    run = Run(0, "ab", seconds=seconds)
    run.call.pieces.extend([list(range(20)), [20]])
    run.call.unfinished = 21
    run.planner.pause(run.call, False)
    long, short = only(Send, run.plan())
    recalls = only(Recall, run.report(short, seconds=seconds))
    assert recalls == ([Recall(long.batch)] if is_shared else [])
    if is_shared:
        run.report(long, done=0, end=1)
        assert only(Send, run.plan())[0].worker == short.worker
