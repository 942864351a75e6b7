"""How often the supervisor may bother a scheduler."""

_BURST = 15  # polls that may follow each other closely


class PollTimer:
    """Quick after a change and slower without one, within a budget for the long run."""

    def __init__(self, shortest: float, longest: float) -> None:
        self._shortest = shortest
        self._longest = longest
        self._pause = shortest
        self._due: float | None = None
        self._paid_until = 0.0
        self._asking = False

    def hurry(self, now: float, delay: float | None = None) -> None:
        """Something has changed, so poll soon."""
        due = now + (self._shortest if delay is None else delay)
        self._pause = self._shortest
        self._due = min(due, self._due or due)

    def take_turn(self, now: float) -> bool:
        """Whether to poll now. If so, `answered` must follow."""
        # A token bucket: each poll costs this many seconds, and a burst may be had on credit.
        price = self._longest / 3
        if self._asking or now < max(self._due or 0.0, self._paid_until - _BURST * price):
            return False
        self._asking = True
        self._due = None
        self._paid_until = max(self._paid_until, now) + price
        return True

    def answered(self, now: float) -> None:
        self._asking = False
        if self._due is None:  # nothing changed meanwhile
            self._pause = min(self._pause * 1.5, self._longest)
            self._due = now + self._pause


class Backoff:
    """A pause that doubles with each setback. Setbacks during one pause count as one."""

    def __init__(self, shortest: float, longest: float) -> None:
        self._shortest = shortest
        self._longest = longest
        self.pause = 0.0
        self.until = 0.0

    def setback(self, now: float, least: float = 0.0) -> None:
        if now >= self.until or self.pause < least:
            doubled = min(2 * self.pause, max(self._longest, self.pause))
            self.pause = max(doubled, self._shortest, least)
            self.until = now + self.pause

    def reset(self) -> None:
        self.pause = 0.0
        self.until = 0.0
