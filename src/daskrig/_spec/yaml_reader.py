"""YAML, read with scalars as text, with line numbers, and within limits.

PyYAML parses, and the data is built here. Its own builder would make numbers of `0123` and
`12:00:00`, forget the lines, and let the second of two equal keys win in silence.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import yaml

from daskrig._errors import ConfigError
from daskrig._spec.messages import printable
from daskrig._spec.values import MAX_DEPTH, Unquoted

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000
_NULLS = ("", "~", "null", "Null", "NULL")
_TOO_DEEP = f"values are nested deeper than the limit of {MAX_DEPTH}. Check the brackets."
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Table(dict[str, Any]):
    """A mapping that knows the line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}
        self.repeats: list[tuple[str, int]] = []  # keys that came again, with their earlier line


class Node(NamedTuple):
    """Data, with its measures once aliases are expanded."""

    data: Any
    values: int = 1
    characters: int = 0
    depth: int = 0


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
        self._anchors: dict[str, Node] = {}
        self._values = 0
        self._characters = 0

    def document(self) -> Any:
        """Build the one document that isn't empty: a file may start and end with `---`."""
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                data = self._node(event, 0).data
                if found is None:
                    found = data
                elif data is not None:
                    self._refuse(event, "a second YAML document starts. Remove the `---`.")
        return found

    def _refuse(self, event: Any, message: str) -> NoReturn:
        raise ConfigError(f"{self._where}, line {event.start_mark.line + 1}: {message}")

    def _node(self, event: Any, depth: int) -> Node:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._refuse(event, "an alias (*) has no finished anchor (&). Quote it, if text.")
            return self._count(event, self._anchors[str(event.anchor)], depth)
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            self._refuse(event, "YAML tags (!) are not read. Quote the value, if it is text.")
        if isinstance(event, yaml.ScalarEvent):
            data: str | None = event.value
            if not event.style and event.tag is None:
                data = None if event.value in _NULLS else Unquoted(event.value)
            node = self._count(event, Node(data, 1, len(event.value)), depth)
        else:
            node = self._collection(event, depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _count(self, event: Any, node: Node, depth: int) -> Node:
        self._values += node.values
        self._characters += node.characters
        if depth + node.depth > MAX_DEPTH:
            self._refuse(event, _TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > 4 * MAX_BYTES:
            self._refuse(
                event,
                f"with its aliases expanded, this is larger than the limit of {MAX_VALUES:,} "
                f"values or {4 * MAX_BYTES // 2**20} MiB. Use fewer aliases (*).",
            )
        return node

    def _collection(self, start: Any, depth: int) -> Node:
        self._count(start, Node(None, depth=1), depth)
        children = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append((event, self._node(event, depth + 1)))
        nodes = [node for _, node in children]
        is_list = isinstance(start, yaml.SequenceStartEvent)
        return Node(
            [node.data for node in nodes] if is_list else self._table(children),
            1 + sum(node.values for node in nodes),
            sum(node.characters for node in nodes),
            1 + max((node.depth for node in nodes), default=0),
        )

    def _table(self, children: list[tuple[Any, Node]]) -> Table:
        table = Table()
        merged = []
        for (event, key), (_, value) in zip(children[::2], children[1::2], strict=True):
            if isinstance(key.data, list | dict):
                self._refuse(event, "a key is a list or a mapping. Quote text that holds {{ }}.")
            name = str(getattr(event, "value", key.data))
            if name == "<<" and isinstance(key.data, Unquoted):
                others = value.data if isinstance(value.data, list) else [value.data]
                if not all(isinstance(other, Table) for other in others):
                    self._refuse(event, "`<<` merges only mappings. Give it the alias of one.")
                merged += others
                continue
            if name in table:
                table.repeats.append((name, table.lines[name]))
            table[name] = value.data
            table.lines[name] = event.start_mark.line + 1
        for other in merged:
            for name in [name for name in other if name not in table]:
                table[name] = other[name]
                table.lines[name] = other.lines[name]
        return table
