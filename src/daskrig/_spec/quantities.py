"""Counts, sizes and durations, read as people type them."""

import math
import numbers
import re
from datetime import timedelta
from typing import NamedTuple

from daskrig._errors import ConfigError
from daskrig._spec.messages import quoted

MAX_COUNT = 1_000_000
_MAX_SIZE = 2**60
_MAX_SECONDS = 3650 * 86400
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_UNIT_NAMES = {
    0.001: "ms msec millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    604800: "w week weeks",
}
_SECONDS_IN = {name: seconds for seconds, names in _UNIT_NAMES.items() for name in names.split()}


class Share(NamedTuple):
    """A part of the machine, which becomes a number once the back end is known."""

    percent: float

    def of(self, whole: int) -> int:
        return int(whole * self.percent // 100)

    def __str__(self) -> str:
        return "all" if self.percent == 100 else f"{self.percent:g}%"


class WorkerRange(NamedTuple):
    """A range of workers to adapt in."""

    low: int | Share
    high: int | Share


Wanted = int | Share | WorkerRange


def _spelling(value: object) -> str:
    """Give a number or a short text in one spelling, and anything else as empty text."""
    if isinstance(value, str):
        return " ".join(value.lower().split()) if len(value) <= 100 else ""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return ""
    try:
        return f"{float(value):.9f}".rstrip("0").rstrip(".")
    except OverflowError:
        return ""


def parse_number(value: object) -> float:
    """Read a finite number that is not negative."""
    text = _spelling(value)
    if re.fullmatch(rf"{_NUMBER}(e[+-]?[0-9]+)?", text) and math.isfinite(float(text)):
        return float(text)
    raise ConfigError(f"{quoted(value)} is not a number from 0 up, such as 2 or 0.07.")


def parse_count(value: object, least: int = 1) -> int:
    match = re.fullmatch(r"\+?([0-9]+|[0-9]{1,3}(?:_[0-9]{3})+)(?:\.0{1,2})?", _spelling(value))
    if match and least <= int(match[1]) <= MAX_COUNT:
        return int(match[1])
    raise ConfigError(f"{quoted(value)} is not a whole number from {least} to {MAX_COUNT:,}.")


def _share(value: object) -> Share | None:
    text = _spelling(value)
    if text == "all":
        return Share(100)
    if not text.endswith("%"):
        return None
    if re.fullmatch(rf"{_NUMBER} ?%", text) and 0 < float(text[:-1]) <= 100:
        return Share(float(text[:-1]))
    raise ConfigError(f"{quoted(value)} is not a share above 0% and up to 100%.")


def parse_wanted(value: object) -> Wanted:
    """Read a number of workers, a share of the machine, or a range."""
    if isinstance(value, list | tuple):
        ends = list(value)
    else:
        ends = re.split(r" ?(?:-|–|\.\.|\bto\b) ?", _spelling(value))
    shares = [_share(end) for end in ends[:2]]  # a wrong share has a message of its own
    try:
        counts = [share or parse_count(end, 0) for share, end in zip(shares, ends, strict=True)]
    except ValueError:  # no count, or more than two ends
        counts = []
    if len(counts) == 1 and not isinstance(value, list | tuple):
        return counts[0]
    if len(counts) != 2:
        raise ConfigError(
            f"{quoted(value)} is not a number of workers (up to {MAX_COUNT:,}). "
            "Write 8, 'all', '80%', or a range such as '2-20'."
        )
    low, high = counts
    if high == 0:
        raise ConfigError(f"the range {quoted(value)} never has a worker. Raise its upper end.")
    if type(low) is type(high) and low > high:  # type: ignore[operator]
        raise ConfigError(f"the range {quoted(value)} runs backwards. Write '{high}-{low}'.")
    return WorkerRange(low, high)


def parse_size(value: object) -> int:
    """Read `7GiB`, `7GB` (decimal) or `7G` (binary) as bytes."""
    text = _spelling(value)
    if re.fullmatch(rf"{_NUMBER}(e\+?[0-9]{{1,2}})?", text) and float(text) > 0:
        bare = _spelling(float(text))
        units = ("B",) if float(text) >= 2**24 else ("GiB", "MiB")
        units = units[::-1] if float(text) >= 500 else units  # the likelier first
        choices = " or ".join(f"'{bare}{unit}'" for unit in units)
        raise ConfigError(
            f"{quoted(value)} has no unit, and schedulers assume different ones. "
            f"Write {choices}, or another size with a unit such as GB or GiB."
        )
    match = re.fullmatch(rf"({_NUMBER}) ?(?:([kmgtp])(i?b?)|b|bytes?)", text)
    if not match:
        raise ConfigError(f"{quoted(value)} is not a size. Write '7GiB', '7.5GB' or '500M'.")
    from fractions import Fraction  # Most local runs give no size.

    base = 1000 if match[3] == "b" else 1024
    unit = base ** ("kmgtp".index(match[2]) + 1) if match[2] else 1
    size: int = math.ceil(Fraction(match[1]) * unit)  # a float would make 1.1GB a byte too large
    if not 0 < size <= _MAX_SIZE:
        raise ConfigError(f"{quoted(value)} is not a size above zero and up to 1024 PiB.")
    return size


def parse_memory(value: object) -> int | Share:
    return _share(value) or parse_size(value)


def parse_duration(value: object) -> timedelta:
    """Read `90s`, `1h30m`, `12:00:00`, `1-12:00:00`, a `timedelta`, or a number of seconds."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else _seconds(_spelling(value))
    if seconds is None:
        raise ConfigError(
            f"{quoted(value)} is not a duration. "
            "Write '30s', '90min', '1h30m', '12:00:00' or '1-12:00:00'."
        )
    if not 1e-6 <= seconds <= _MAX_SECONDS:
        raise ConfigError(f"{quoted(value)} is not a duration above zero and up to ten years.")
    return timedelta(seconds=seconds)


def parse_walltime(value: object) -> timedelta:
    text = _spelling(value)
    if re.fullmatch(_NUMBER, text) and float(text) > 0:
        raise ConfigError(
            f"{quoted(value)} has no unit: it is minutes to Slurm and LSF, and seconds to PBS. "
            f"Write '{text}min', '{text}s' or '{text}h'."
        )
    return parse_duration(value)


def _seconds(text: str) -> float | None:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if match := re.fullmatch(r"([0-9]+):([0-9]{1,2})", text):
        big = int(match[1])
        small = int(match[2])
        raise ConfigError(
            f"{text!r} is hours and minutes to LSF, and minutes and seconds to Slurm. "
            f"Write '{big}h{small}m' ('{big:02}:{small:02}:00') "
            f"or '{big}m{small}s' ('00:{big:02}:{small:02}')."
        )
    return _clock_seconds(text) if re.fullmatch("[0-9:-]+", text) else _spelled_seconds(text)


def _clock_seconds(text: str) -> float | None:
    """Read `[days:]hours:minutes:seconds`, or Slurm's `days-hours[:minutes[:seconds]]`."""
    sixty = "([0-5]?[0-9]|60)"
    clock = re.fullmatch(rf"(?:([0-9]+):)?([0-9]+):{sixty}:{sixty}", text)
    # `00:90:00` is common, and schedulers take it.
    clock = clock or re.fullmatch(rf"()(0+):([0-9]+):{sixty}", text)
    clock = clock or re.fullmatch(rf"([0-9]+)-([0-9]+)(?::{sixty}(?::{sixty})?)?", text)
    if not clock:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _spelled_seconds(text: str) -> float | None:
    """Read `1h30m` or `1 hour and 30 minutes`. Each unit may come once."""
    part = rf"({_NUMBER}) ?([a-z]+)(?:, | and | )?"
    if not re.fullmatch(f"(?:{part})+", text):
        return None
    parts = [(float(n), _SECONDS_IN.get(unit, 0)) for n, unit in re.findall(part, text)]
    units = [unit for _, unit in parts]
    if 0 in units or len(set(units)) < len(units):
        return None
    return sum(number * unit for number, unit in parts)


def parse_ports(value: object) -> tuple[int, int]:
    if isinstance(value, list | tuple):
        ends = [_spelling(end) for end in value]
    else:
        ends = re.split(r" ?(?:-|–|:|\.\.) ?", _spelling(value))
    if len(ends) in (1, 2) and all(re.fullmatch("[0-9]+", end) for end in ends):
        low = int(ends[0])
        high = int(ends[-1])
        if 1 <= low <= high <= 65535:
            return low, high
    raise ConfigError(
        f"{quoted(value)} is not a rising range of ports from 1 to 65535, such as '10000-10100'."
    )
