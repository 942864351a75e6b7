"""YAML, read with scalars as text, with line numbers, and within limits.

PyYAML parses, and the data is built here. Its own builder would make numbers of `0123` and
`12:00:00`, forget the lines, and let the second of two equal keys win in silence.
"""

from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

import yaml

from daskrig._errors import ConfigError
from daskrig._spec.messages import printable, quoted
from daskrig._spec.values import MAX_DEPTH, Unquoted

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000
_NULLS = ("", "~", "null", "Null", "NULL")
_TOO_DEEP = f"values are nested deeper than the limit of {MAX_DEPTH}. Check the brackets."
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class YamlMapping(dict[str, Any]):
    """A mapping that knows where each key stands."""

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[str, str] = {}  # "daskrig.yaml, line 3"
        self.repeats: list[str] = []  # a message for each key that came again, in any letter case
        self.replaced: list[str] = []  # one for each that came again exactly, and so lost a value


def repeat_notices(data: object) -> list[str]:
    """Tell of each key that lost a value, at any depth. Released profiles may have such keys."""
    found = []
    if isinstance(data, YamlMapping):
        found = [f"{repeat} Only the last value is used. Keep one." for repeat in data.replaced]
        data = list(data.values())
    if isinstance(data, list):
        found += [notice for inner in data for notice in repeat_notices(inner)]
    return list(dict.fromkeys(found))  # an alias repeats its anchor's


def read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"{printable(str(path))} can't be read: {error.strerror}. "
            "Make it readable, or move it away."
        ) from None
    return parse(content, printable(str(path)))


def parse(content: bytes, where: str) -> Any:
    if len(content) > MAX_BYTES:
        raise ConfigError(
            f"{where} is larger than the limit of {MAX_BYTES // 1024} KiB. Shorten it."
        )
    # PyYAML's own messages quote the line, which may hold a secret.
    try:
        return _Builder(yaml.parse(content, _LOADER), where).document()
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise ConfigError(
            f"{where}, line {line}: this is not UTF-8 text ({error.reason}). Save it as UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_message(error, content, where)) from None
    except ConfigError:
        raise
    except (ValueError, OverflowError):
        raise ConfigError(
            f"{where}: an escape such as \\U names no character. Use single quotes."
        ) from None


def _syntax_message(error: yaml.MarkedYAMLError, content: bytes, where: str) -> str:
    line = error.problem_mark.line if error.problem_mark else 0
    start = error.context_mark.line if error.context_mark else line
    if "nesting depth" in str(error.problem):
        return f"{where}, line {line + 1}: {_TOO_DEEP}"
    context = f", {error.context} from line {start + 1}" if start != line else ""
    text = b"".join(content.splitlines()[line : line + 1])
    if b"\t" in text[: len(text) - len(text.lstrip())]:
        advice = "Indent with spaces, not tabs."
    elif text.startswith(b"```"):
        advice = "Remove the ``` lines."
    elif (at := content.find("\N{NO-BREAK SPACE}".encode())) >= 0:
        number = content.count(b"\n", 0, at) + 1
        advice = f"Line {number} holds a no-break space, as pasted text may. Type a plain one."
    else:
        advice = "Check the indentation, brackets and quotes, and the space after each colon."
    return f"{where}, line {line + 1}: this is not valid YAML ({error.problem}{context}). {advice}"


class _Builder:
    """Builds from the parser's events, so that a limit stops the reading as soon as it is met."""

    def __init__(self, events: Iterator[Any], where: str) -> None:
        self._events = events
        self._where = where
        self._anchors: dict[str, Any] = {}
        self._values = 0
        self._characters = 0

    def document(self) -> Any:
        """Build the one document that isn't empty: a file may start and end with `---`."""
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                data = self._build(event, 0)
                if found is None:
                    found = data
                elif data is not None:
                    self._refuse(event, "a second YAML document starts. Remove the `---`.")
        return found

    def _place(self, event: Any) -> str:
        return f"{self._where}, line {event.start_mark.line + 1}"

    def _refuse(self, event: Any, message: str) -> NoReturn:
        raise ConfigError(f"{self._place(event)}: {message}")

    def _build(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._refuse(event, "an alias (*) has no finished anchor (&). Quote it, if text.")
            return self._count(event, self._anchors[str(event.anchor)], depth)
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            self._refuse(event, "YAML tags (!) are not read. Quote the value, if it is text.")
        if isinstance(event, yaml.ScalarEvent):
            data = self._count(event, event.value, depth)
            if not event.style and event.tag is None:
                data = None if data in _NULLS else Unquoted(data)
        else:
            self._count(event, [], depth)
            inside = takewhile(lambda e: not isinstance(e, yaml.CollectionEndEvent), self._events)
            children = [(child, self._build(child, depth + 1)) for child in inside]
            is_list = isinstance(event, yaml.SequenceStartEvent)
            data = [value for _, value in children] if is_list else self._mapping(children)
        if event.anchor:
            self._anchors[event.anchor] = data
        return data

    def _count(self, event: Any, data: Any, depth: int) -> Any:
        """Hold data to the limits, and return it. An alias counts as all that it stands for."""
        self._values += 1
        self._characters += len(data) if isinstance(data, str) else 0
        if self._values > MAX_VALUES or self._characters > 4 * MAX_BYTES:
            self._refuse(
                event,
                f"with its aliases expanded, this is larger than the limit of {MAX_VALUES:,} "
                f"values or {4 * MAX_BYTES // 2**20} MiB. Use fewer aliases (*).",
            )
        if isinstance(data, list | dict):
            if depth >= MAX_DEPTH:
                self._refuse(event, _TOO_DEEP)
            for inner in [*data, *data.values()] if isinstance(data, dict) else data:
                self._count(event, inner, depth + 1)
        return data

    def _mapping(self, children: list[tuple[Any, Any]]) -> YamlMapping:
        mapping = YamlMapping()
        lines: dict[str, int] = {}
        exact_lines: dict[str, int] = {}
        merged = []
        for (event, key), (_, value) in zip(children[::2], children[1::2], strict=True):
            if isinstance(key, list | dict):
                self._refuse(event, "a key is a list or a mapping. Quote text that holds {{ }}.")
            name = str(getattr(event, "value", key))
            if name == "<<" and isinstance(key, Unquoted):
                others = value if isinstance(value, list) else [value]
                merged += others
                if not all(isinstance(other, YamlMapping) for other in others):
                    self._refuse(event, "`<<` merges only mappings. Give it the alias of one.")
                continue
            place = self._place(event)
            given = f"{place}: {quoted(name)} is also given on line"
            if earlier := lines.get(name.lower()):
                mapping.repeats.append(f"{given} {earlier}. Keep one.")
            if name in mapping:
                mapping.replaced.append(f"{given} {exact_lines[name]}.")
            mapping[name] = value
            mapping.places[name] = place
            lines[name.lower()] = exact_lines[name] = event.start_mark.line + 1
        for other in merged:
            mapping.replaced += other.replaced
            for name, value in other.items():
                mapping.setdefault(name, value)
                mapping.places.setdefault(name, other.places[name])
        return mapping
