"""How long a call's items take, and so how many go in a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

MOST_ITEMS = 10_000
MOST_BYTES = 8 * 2**20
_BATCH_SECONDS = 0.5
_SHORTEST_BATCH_SECONDS = 0.015
_LEAST_ITEM_SECONDS = 4e-6  # its trip takes this long, however quick the function is
# A batch costs the driver about 1 ms, so batches lengthen as workers are added.
_BATCHES_PER_SECOND = 200


def batch_seconds(slots: int) -> float:
    return max(_BATCH_SECONDS, slots / _BATCHES_PER_SECOND)


@dataclass
class BatchSizer:
    seconds: float | None = None  # per item, lately; None until one has finished
    longest: float = 0.0  # a recent slow one
    argument_bytes: float = 0.0  # per item
    result_bytes: float = 0.0

    def observe(self, seconds: Sequence[float], result_bytes: int) -> None:
        """Believe bad news at once, and good news over a few batches."""
        mean = max(sum(seconds) / len(seconds), _LEAST_ITEM_SECONDS)
        self.seconds = max(mean, min(self.seconds or 0.0, _BATCH_SECONDS) / 16)
        self.longest = max(max(seconds), self.longest * 0.95)
        self.result_bytes = max(result_bytes / len(seconds), self.result_bytes / 2)

    def full_batch(self, slots: int) -> int:
        if self.seconds is None:
            return 1
        by_bytes = MOST_BYTES / max(self.argument_bytes, self.result_bytes, 1)
        return max(1, int(min(batch_seconds(slots) / self.seconds, by_bytes, MOST_ITEMS)))

    def next_batch(self, slots: int, left: int, out: int = 0) -> int:
        """Batches shrink towards the end, so that the workers finish together.

        They stop shrinking where a round trip would outweigh them, unless that would be more than
        one thread's share of the items that are `left` to send and those that are `out` already.
        """
        if self.seconds is None or left <= 1:
            return 1
        shortest = batch_seconds(slots) * _SHORTEST_BATCH_SECONDS / _BATCH_SECONDS
        even_share = max(math.ceil(left / slots), (left + out) // slots)
        share = max(left / (2 * slots), min(shortest / self.seconds, even_share))
        return max(1, min(self.full_batch(slots), int(share)))
