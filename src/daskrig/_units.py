"""Sizes and times, written for people."""

from decimal import Decimal


def size_text(size: float) -> str:
    """Write bytes in binary units: `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{round(size, 1):g} {unit}"
        size /= 1024
    return f"{round(size, 1):g} TiB"


def time_text(seconds: float) -> str:
    """Write a duration in its two largest units: `0.25 s`, `12 s`, `3 min 20 s`, `2 h 5 min`."""
    if seconds < 9.95:
        return f"{seconds:.2g} s" if seconds >= 0.01 else f"{seconds * 1000:.2g} ms"
    whole = round(seconds)
    for size, unit, part, part_unit in (
        (86400, "d", 3600, "h"),
        (3600, "h", 60, "min"),
        (60, "min", 1, "s"),
    ):
        if whole >= size:
            rest = whole % size // part
            return f"{whole // size} {unit}" + (f" {rest} {part_unit}" if rest else "")
    return f"{whole} s"


def cost_text(cost: float) -> str:
    """Write money with two decimals, or as many as it takes to show two digits."""
    return f"{cost:,.2f}" if cost >= 0.1 or not cost else f"{Decimal(f'{cost:.2g}'):f}"


def count_text(count: int, noun: str) -> str:
    """Write `1 worker` or `1,200 workers`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
