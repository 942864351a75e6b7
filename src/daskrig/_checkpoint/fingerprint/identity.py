"""What a checkpoint's results came from, as named parts, and how two such accounts differ."""

from collections.abc import Mapping

_SHOWN = 8
INSIDE = "something inside "  # starts the name of a part that adds details to another
OPTIONAL = "?"  # ends a part that a run may lack and still be the same, such as a filled cache


def hashed(*digests: bytes) -> str:
    """A part known only by digests. It is unchanged as long as any one of them is."""
    return " ".join(f"#{digest.hex()}" for digest in digests)


def first_forms(parts: Mapping[str, str]) -> dict[str, str]:
    """Of a part's digests, the first is the one that holds across versions of Python."""
    return {
        name: text.split()[0] if text.startswith("#") else text
        for name, text in parts.items()
        if not text.endswith(OPTIONAL)
    }


def changes(old: Mapping[str, str], new: Mapping[str, str], old_format: int = 2) -> list[str]:
    """One line for each part that differs, or for the first few of many."""
    lines = []
    for name, now in new.items():
        now = now.removesuffix(OPTIONAL)
        was = old.get(name, now).removesuffix(OPTIONAL)
        if "#" in was or "#" in now:
            is_said = name.startswith(INSIDE) and f"{name.removeprefix(INSIDE)} changed" in lines
            if set(was.split()).isdisjoint(now.split()) and not is_said:
                lines.append(f"{name} changed")
        elif was != now:
            lines.append(f"{name} changed from {was} to {now}")
    added = [name for name in first_forms(new) if name not in old]
    dropped = [name for name in first_forms(old) if name not in new]
    if old_format == 1:
        # It had other kinds of parts. Code that uses other variables has itself changed.
        added = []
        dropped = [name for name in dropped if not name.startswith(("the global", "the variable"))]
    lines += [f"{name} is new" for name in added]
    lines += [f"{name} is no longer used" for name in dropped]
    if len(lines) > _SHOWN:
        lines[_SHOWN - 1 :] = [f"and {len(lines) - _SHOWN + 1} more"]
    return lines
