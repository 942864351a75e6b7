"""Messages about mistakes: quoting what was given, guessing what was meant, listing them all."""

import reprlib
from collections.abc import Collection, Iterable, Sequence

from daskrig._errors import ConfigError

KEYWORD = "keyword"
MOST_SHOWN = 50


def prefix(name: str, origin: str) -> str:
    """Start a message about a setting."""
    return f"{name}: " if origin == KEYWORD else f"{origin}: {name}: "


def quoted(value: object, width: int = 80) -> str:
    """Show a value briefly, with control characters escaped."""
    if isinstance(value, str):
        return repr(value if len(value) <= width else f"{value[:width]}…")
    if isinstance(value, int) and value.bit_length() > 128:
        return "a number that large"
    if isinstance(value, dict):
        return "a mapping"  # its values may be secrets
    try:
        return reprlib.repr(value)
    except ValueError:  # it holds an integer with more digits than Python will print
        return f"that {type(value).__name__}"


def printable(text: str) -> str:
    """Escape whatever a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def nearest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    import difflib

    by_lower = {known.lower(): known for known in names}
    matches = difflib.get_close_matches(name[:80].lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def did_you_mean(name: str, names: Iterable[str]) -> str:
    match = nearest(name, names)
    return f" Did you mean {quoted(match)}?" if match else ""


def no_such_pool(name: str, pools: Collection[str]) -> ConfigError:
    if known := ", ".join(pools):
        advice = f"{did_you_mean(name, pools)} The pools are: {known}."
    else:
        advice = " Define it in the setting `pools`, or leave `pool` out."
    return ConfigError(f"There is no pool {quoted(name)}.{advice}")


def refuse(mistakes: Sequence[str]) -> None:
    """Raise one error for all the mistakes, if there are any."""
    unique = list(dict.fromkeys(mistakes))
    if len(unique) == 1:
        raise ConfigError(unique[0])
    if unique:
        count = len(unique) if len(unique) <= MOST_SHOWN else f"The first {MOST_SHOWN}"
        raise ConfigError("\n  ".join([f"{count} mistakes in the settings:", *unique[:MOST_SHOWN]]))
