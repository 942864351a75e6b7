"""Tell a run's story on the logger `daskrig`, at the level DEBUG.

Jobs, workers and calls come from the event bus. Other parts log for themselves, below `daskrig`.
Nothing that may hold a secret is logged: no command line, variable, item or job's output.
"""

import logging
import sys
from contextlib import suppress

from daskrig import _events as events
from daskrig._spec.masking import masked
from daskrig._units import count_text

_logger = logging.getLogger("daskrig")


class _FallbackHandler(logging.Handler):
    """Prints what no other handler takes, so that setting the level is all that a user must do.

    Python's own last resort shows only warnings.
    """

    def emit(self, record: logging.LogRecord) -> None:
        asked = record.levelno >= logging.WARNING
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger:
            others = [handler for handler in logger.handlers if handler is not self]
            if any(_takes(handler, record) for handler in others):
                return
            # A level on the root alone is not a wish to hear from daskrig.
            asked |= logger is not logging.root and logger.level != logging.NOTSET
            logger = logger.parent if logger.propagate else None
        if asked:
            with suppress(OSError, ValueError):  # a closed stream
                sys.stderr.write(self.format(record) + "\n")


def _takes(handler: logging.Handler, record: logging.LogRecord) -> bool:
    return handler.level <= record.levelno and not isinstance(handler, logging.NullHandler)


_fallback = _FallbackHandler()
_fallback.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
_logger.addHandler(_fallback)


def log_event(event: events.Event) -> None:
    """A listener for the bus. It looks at the level each time, so that can be set at any moment."""
    if _logger.isEnabledFor(logging.DEBUG) and (text := _describe(event)):
        # Further lines quote logs and tracebacks, which may show anything.
        _logger.debug("%s", masked(text.partition("\n")[0]))


def _describe(event: events.Event) -> str:
    match event:
        case events.Scaled():
            pool = f" in the pool {event.pool}" if event.pool else ""
            return f"Workers wanted{pool}: {event.workers}{_aside(event.reason)}"
        case events.JobChanged():
            code = "" if event.exit_code is None else f", exit code {event.exit_code}"
            id = event.id or "not known yet"
            return f"Job {event.job}, id {id}: {event.state}{code}{_aside(event.reason)}"
        case events.WorkerStarted():
            return f"Worker {event.worker} started on {event.host}, as process {event.pid}"
        case events.WorkerReady():
            return f"Worker {event.worker} is ready at {event.address}"
        case events.RecycleWanted():
            return f"Worker {event.worker} is to be replaced{_aside(event.reason)}"
        case events.WorkerDraining():
            return f"Worker {event.worker} takes no more items{_aside(event.reason)}"
        case events.WorkerEnded():
            return f"Worker {event.worker} ended: {event.cause}{_aside(event.detail)}"
        case events.CallStarted():
            size = "" if event.total is None else f", {count_text(event.total, 'item')}"
            return f"Call {event.call} started: {event.kind} of {event.name}{size}"
        case events.ItemsRestored():
            return f"Call {event.call} has {count_text(event.count, 'item')} from its checkpoint"
        case events.CallEnded():
            return f"Call {event.call} ended: {event.outcome}"
        case events.ClusterFailed():
            return f"{event.error}: {event.message}"
    return ""


def _aside(text: str) -> str:
    first_line = text.partition("\n")[0]
    return f" ({first_line})" if first_line else ""
