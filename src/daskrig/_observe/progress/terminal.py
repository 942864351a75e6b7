"""Progress bars in a terminal.

The bars are drawn below the cursor, which is then put back. So a prompt or a half-printed line
is never touched, and whatever is printed next needs only the space below it cleared.
"""

import os
import sys
import termios
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TextIO

from daskrig._observe.progress.views import Panel, View

_CLEAR_BELOW = "\x1b[J"
_DOWN_KEEPING_COLUMN = "\x1bD"
_SAVE_AND_STOP_WRAPPING = "\x1b7\x1b[?7l"
_WRAP_AND_RESTORE = "\x1b[?7h\x1b8"


def is_terminal() -> bool:
    try:
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):
        return False


def bar_line(panel: Panel, width: int, glyphs: str = "━─") -> str:
    title = panel.title
    room = width - len(title) - len(panel.figures) - 3
    if panel.fraction is None or room < 5:
        return f"{title}: {panel.figures}"
    length = min(room, max(width // 5, 10))
    full = int(length * min(panel.fraction, 1))
    return f"{title} {glyphs[0] * full}{glyphs[1] * (length - full)} {panel.figures}"


class _Screen:
    """The one block of bars that all calls and clusters of this process share.

    Each cluster's progress thread draws, and any thread that prints clears first. The lock makes
    clearing and printing one step, so that no bar is drawn in between.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal handler may print while we draw
        self._panels: dict[object, Panel] = {}
        self._drawn = ""
        self._hooked: list[Any] = []
        self._stream: TextIO = sys.stderr
        self._write: Callable[[str], object] = len

    def show(self, view: object, panel: Panel) -> None:
        with self._lock, suppress(OSError, ValueError, termios.error):
            if not self._panels:
                self._hook()
            self._panels[view] = panel
            self._draw()

    def remove(self, view: object, last: Panel | None) -> None:
        with self._lock, suppress(OSError, ValueError):
            self._panels.pop(view, None)
            try:
                self._clear()
                if last:
                    sys.stderr.write(self._line(last, sys.stderr) + "\n")
                    sys.stderr.flush()
            finally:
                while self._hooked and not self._panels:
                    vars(self._hooked.pop()).pop("write", None)

    def _hook(self) -> None:
        # Replacing `sys.stdout` would miss logging handlers, which hold on to the stream.
        self._stream = sys.stderr
        self._write = sys.stderr.write
        for stream in (sys.stdout, sys.stderr):
            # Leave alone a stream that takes no attributes, or that somebody else has hooked.
            if hasattr(stream, "__dict__") and "write" not in vars(stream):
                vars(stream)["write"] = self._clearing_first(stream.write)
                self._hooked.append(stream)

    def _clearing_first(self, write: Callable[[str], int]) -> Callable[[str], int]:
        pid = os.getpid()

        def clear_and_write(text: str) -> int:
            if os.getpid() != pid:  # a fork may have copied the lock while it was held
                return write(text)
            with self._lock:
                with suppress(OSError, ValueError):
                    self._clear()
                return write(text)

        return clear_and_write

    def _clear(self) -> None:
        if self._drawn:
            self._drawn = ""
            self._write(_CLEAR_BELOW)
            self._stream.flush()

    def _line(self, panel: Panel, stream: TextIO) -> str:
        unicode = (stream.encoding or "").lower().startswith("utf")
        return bar_line(panel, _size(stream)[0], "━─" if unicode else "#-")

    def _draw(self) -> None:
        if not _is_in_foreground(self._stream.fileno()):
            return
        width, height = _size(self._stream)
        panels = self._panels.values()
        lines = [self._line(panel, self._stream) for panel in panels]
        lines += dict.fromkeys(f"  {note}" for panel in panels for note in panel.notes)
        lines = [_fit(line, width - 1) for line in lines[: max(height - 2, 1)]]
        block = "".join(f"\r\n{line}" for line in lines)
        if block != self._drawn:
            self._drawn = block
            # At the bottom of the screen, going down scrolls, which would spoil a saved position.
            room = _DOWN_KEEPING_COLUMN * len(lines) + f"\x1b[{len(lines)}A"
            self._write(_CLEAR_BELOW + room + _SAVE_AND_STOP_WRAPPING + block + _WRAP_AND_RESTORE)
            self._stream.flush()


def _fit(line: str, width: int) -> str:
    """Shorten in the middle, because both ends say something."""
    half = max(width - 3, 2) // 2
    return line if len(line) <= width else f"{line[:half]}...{line[-half:]}"


def _size(stream: TextIO) -> tuple[int, int]:
    try:
        size = os.get_terminal_size(stream.fileno())
    except OSError:
        return 80, 24
    return size.columns or 80, size.lines or 24


def _is_in_foreground(terminal: int) -> bool:
    """Tell that we aren't in the background, and no line editor or pager has the terminal."""
    with suppress(OSError):  # it isn't our controlling terminal
        if os.tcgetpgrp(terminal) not in (0, os.getpgrp()):
            return False
    return bool(termios.tcgetattr(terminal)[3] & termios.ICANON)


_screen = _Screen()


class TerminalView(View):
    def update(self, panel: Panel, age: float) -> None:
        self.is_visible = True
        _screen.show(self, panel)

    def close(self, last: Panel | None) -> None:
        _screen.remove(self, last)
