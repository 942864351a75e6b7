"""What a checkpoint's results came from, as named parts, and how two such accounts differ."""

from collections.abc import Mapping

_SHOWN = 8


def hashed(*digests: bytes) -> str:
    """A part known only by digests. It is unchanged as long as any one of them is."""
    return " ".join(f"#{digest.hex()}" for digest in digests)


def changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """One line for each part that differs, or for the first few of many."""
    lines = []
    for name, now in new.items():
        was = old.get(name, now)
        if was.startswith("#") or now.startswith("#"):
            if set(was.split()).isdisjoint(now.split()):
                lines.append(f"{name} changed")
        elif was != now:
            lines.append(f"{name} changed from {was} to {now}")
    lines += [f"{name} is new" for name in new if name not in old]
    lines += [f"{name} is no longer used" for name in old if name not in new]
    if len(lines) > _SHOWN:
        lines[_SHOWN - 1 :] = [f"and {len(lines) - _SHOWN + 1} more"]
    return lines
