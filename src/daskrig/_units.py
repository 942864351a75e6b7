"""Sizes and times, written for people."""

from decimal import Decimal
from itertools import pairwise

_BYTES_IN: dict[str, float] = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1}
SECONDS_IN: dict[str, float] = {"d": 86400, "h": 3600, "min": 60, "s": 1}


def in_largest_unit(amount: float, units: dict[str, float]) -> tuple[float, str]:
    """Convert to the first of the units that is no larger than the amount, or else the last."""
    unit = next((unit for unit, size in units.items() if amount >= size), list(units)[-1])
    return amount / units[unit], unit


def size_text(size: float) -> str:
    """Write bytes in binary units: `1.5 GiB`."""
    amount, unit = in_largest_unit(size, _BYTES_IN)
    return f"{round(amount, 1):g} {unit}"


def time_text(seconds: float) -> str:
    """Write a duration in its two largest units: `0.25 s`, `12 s`, `3 min 20 s`, `2 h 5 min`."""
    if seconds < 9.95:
        return f"{seconds:.2g} s" if seconds >= 0.01 else f"{seconds * 1000:.2g} ms"
    whole = round(seconds)
    for (unit, size), (smaller_unit, smaller) in pairwise(SECONDS_IN.items()):
        if whole >= size:
            rest = whole % size // smaller
            return f"{whole // size} {unit}" + (f" {rest} {smaller_unit}" if rest else "")
    return f"{whole} s"


def cost_text(cost: float) -> str:
    """Write money with two decimals, or as many as it takes to show two digits."""
    return f"{cost:,.2f}" if cost >= 0.1 or not cost else f"{Decimal(f'{cost:.2g}'):f}"


def count_text(count: int, noun: str) -> str:
    """Write `1 worker` or `1,200 workers`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
