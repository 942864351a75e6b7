"""A cluster in a notebook: its progress and its table, as plain HTML that needs no widgets."""

import contextvars
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from html import escape
from typing import Any

from daskrig._observe.progress.views import Panel, View

_SECONDS_BETWEEN_UPDATES = 0.25


def shell() -> Any:
    """Return the IPython shell, if it is a kernel's."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    found = get_ipython() if get_ipython else None
    return found if hasattr(found, "kernel") else None


@contextmanager
def when_replaced(value: object, tell: Callable[[], None]) -> Iterator[None]:
    """Tell when a cell gives the value's last name to another of its type.

    A finalizer won't do: a notebook keeps old values in its outputs and its last traceback.
    """
    kernel = shell()
    names: list[str] = []  # those that the value had after the last cell

    def look(_: object) -> None:
        variables = dict(kernel.user_ns)
        now = [name for name, held in variables.items() if held is value and name[:1] != "_"]
        if not now and any(type(variables.get(name)) is type(value) for name in names):
            tell()
        names[:] = now

    if kernel:
        kernel.events.register("post_run_cell", look)
    try:
        yield
    finally:
        if kernel:
            kernel.events.unregister("post_run_cell", look)


def table(rows: Iterable[tuple[str, str]]) -> str:
    cells = "".join(
        f'<tr><th style="text-align:left">{escape(label)}</th>'
        f'<td style="text-align:left">{escape(text)}</td></tr>'
        for label, text in rows
    )
    return f'<table class="tex2jax_ignore mathjax_ignore">{cells}</table>'


def _bundle(panel: Panel | None) -> dict[str, str]:
    if panel is None:
        return {"text/plain": "", "text/html": ""}
    bar = ""
    if panel.fraction is not None:
        bar = f'<progress value="{panel.fraction:.4f}" style="vertical-align:middle"></progress> '
    notes = "".join(f'<div style="opacity:.75">{escape(note)}</div>' for note in panel.notes)
    html = f"<b>{escape(panel.title)}</b> {bar}{escape(panel.figures)}{notes}"
    return {
        "text/plain": str(panel),
        "text/html": f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>',
    }


class NotebookView(View):
    def __init__(self, always: bool) -> None:
        super().__init__(always)
        # ipykernel keeps the current cell in a context variable. A thread that the user started
        # has none, and its bar would land in whichever cell runs when it is first shown.
        self._context = contextvars.copy_context()
        publisher = shell().display_pub
        if hasattr(publisher, "set_thread_parent"):
            self._context.run(publisher.set_thread_parent, publisher.parent_header)
        self._handle: Any = None
        self._panel: Panel | None = None
        self._due = 0.0

    def update(self, panel: Panel, age: float) -> None:
        if age >= self._due and panel != self._panel:
            self._due = age + min(max(age / 60, _SECONDS_BETWEEN_UPDATES), 2)
            self._show(panel)

    def close(self, last: Panel | None) -> None:
        if self._handle or last:
            self._show(last)

    def _show(self, panel: Panel | None) -> None:
        self.is_visible = True
        self._panel = panel
        if self._handle:
            self._context.run(self._handle.update, _bundle(panel), raw=True)
        else:
            from IPython.display import display

            self._handle = self._context.run(display, _bundle(panel), raw=True, display_id=True)
