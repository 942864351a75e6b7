"""How often the batch scheduler is bothered."""

from itertools import pairwise

from daskrig._backends.supervisor.backoff import Backoff, PollTimer


def polls(timer, start, end, hurried=False):
    """The times at which a scheduler that answers at once is polled."""
    times = []
    for now in (quarter / 4 for quarter in range(4 * start, 4 * end)):
        if timer.take_turn(now):
            times.append(now)
            if hurried:
                timer.hurry(now)
            timer.answered(now)
    return times


def gaps(times):
    return [later - earlier for earlier, later in pairwise(times)]


def test_without_news_polls_slow_down_by_half_each_time_to_the_longest_pause():
    assert gaps(polls(PollTimer(8, 30), 0, 120)) == [12, 18, 27, 30, 30]


def test_news_brings_the_next_poll_forward_and_never_puts_it_off():
    timer = PollTimer(2, 30)
    polls(timer, 0, 200)
    timer.hurry(200)
    timer.hurry(201)
    assert polls(timer, 200, 206) == [202, 205]
    timer.hurry(206, delay=0.5)
    assert polls(timer, 206, 208) == [206.5]


def test_endless_news_gets_a_burst_of_polls_and_then_one_in_ten_seconds():
    pauses = gaps(polls(PollTimer(1, 30), 1000, 1100, hurried=True))
    assert pauses == [1] * 16 + [4] + [10] * 7


def test_there_is_no_second_poll_until_the_first_is_answered():
    timer = PollTimer(1, 30)
    assert [timer.take_turn(now) for now in (0, 500)] == [True, False]


def pauses_after(backoff, setbacks):
    pauses = []
    for _ in range(setbacks):
        now = backoff.until
        backoff.setback(now)
        pauses.append(backoff.until - now)
    return pauses


def test_the_pause_doubles_up_to_the_longest_and_starts_again_after_a_success():
    backoff = Backoff(0.5, 3)
    assert pauses_after(backoff, 5) == [0.5, 1, 2, 3, 3]
    backoff.reset()
    assert backoff.until == 0
    assert pauses_after(backoff, 2) == [0.5, 1]


def test_setbacks_during_one_pause_count_as_one_unless_one_asks_for_longer():
    backoff = Backoff(0.5, 8)
    backoff.setback(100)
    backoff.setback(100.25)
    assert backoff.until == 100.5
    backoff.setback(100.25, least=60)
    backoff.setback(130, least=60)
    assert backoff.until == 160.25
    assert pauses_after(backoff, 1) == [60]
