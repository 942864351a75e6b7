"""Which workers have passed which steps, and what a failure means. There is no I/O here."""

from collections.abc import Sequence

from daskrig._events import WorkerEnded
from daskrig._setup.protocol import PlanStep, StepFailed, StepProgress, name_in
from daskrig._units import count_text, time_text

ADVICE = "No task runs now. Call `cluster.setup` again, with the corrected step or with none."


def _blame(end: WorkerEnded, attached: bool) -> str:
    """How the worker ended, if the step that it was running may be the cause.

    An attached script's steps run after the worker has started, so no launcher would give up on
    one that keeps getting its worker killed.
    """
    if end.running:  # it may have been that item, and the next worker will show
        return ""
    if verb := {"crash": "crashed", "memory": "ran out of memory"}.get(end.cause):
        return f"{verb} ({end.detail})"
    return "died or left the cluster" if attached and end.cause in ("killed", "lost") else ""


class SetupState:
    """The driver's account of its steps. Each call of `Cluster.setup` is one attempt.

    It is not thread-safe: `Setup` holds a lock around it.
    """

    def __init__(self) -> None:
        self.attempt = 0
        self.steps: list[PlanStep] = []
        self.refusal = ""  # why no task may run
        self.failure = ""  # why this attempt failed, which it may without a refusal
        self._running: dict[str, str] = {}  # the step's key, by worker
        self._calls: dict[str, int] = {}  # the attempt that brought each step
        self._passed: set[str] = set()  # by some worker
        self._failed: set[str] = set()
        self._rejected: set[int] = set()  # attempts whose call raised
        self._finished: dict[str, int] = {}  # the attempt, by worker
        self._gone: set[str] = set()

    def begin(self, new: Sequence[PlanStep]) -> None:
        """Start an attempt, without the steps that are to blame for the last one's failure.

        A step that other workers have passed stays, unless its own call raised: their
        replacements need it. Steps that followed a dropped one in its call and pool go too.
        """
        broken: set[tuple[int, str | None]] = set()
        kept = []
        for step in self.steps:
            call = self._calls[step.key]
            if step.key in self._failed and (
                call in self._rejected or step.key not in self._passed
            ):
                broken.add((call, step.pool))
            if (call, step.pool) not in broken:
                kept.append(step)
        self.attempt += 1
        self.steps = [*kept, *new]
        self.refusal = ""
        self.failure = ""
        self._calls |= {step.key: self.attempt for step in new}
        self._failed.clear()

    def reject(self) -> None:
        """Note that this attempt's call raised, so the user knows that it did not take."""
        self._rejected.add(self.attempt)

    def progressed(self, worker: str, news: StepProgress) -> None:
        if step := self._running.pop(worker, None):
            self._passed.add(step)
        # Its end comes by another route than its progress, and may have overtaken it.
        if worker in self._gone:
            return
        if news.step:
            self._running[worker] = news.step
        else:
            self._finished[worker] = news.attempt

    def failed(self, worker: str, news: StepFailed) -> None:
        self._running.pop(worker, None)
        if news.attempt != self.attempt:
            return
        self._failed.add(news.step)
        if self.refusal:
            return
        self.failure = news.message
        # A worker that doesn't stay never registers, so the cluster goes on without it.
        if news.stays:
            self.failure = self.refusal = f"{news.message}\n{ADVICE}"

    def ended(self, worker: str, end: WorkerEnded, attached: bool) -> None:
        how = _blame(end, attached)
        self._gone.add(worker)
        self._finished.pop(worker, None)
        key = self._running.pop(worker, None)
        if not how or not key or key in self._passed or not (label := self.label(key)):
            return
        message = (
            f"Worker {name_in(worker)} {how} during the setup step {label}. See its log, and if "
            "it lacked memory, raise `memory`."
        )
        message += f"\n{end.stack}" if end.stack else ""
        self.failed(worker, StepFailed(self.attempt, key, message, stays=True))

    def renewed(self, key: str) -> None:
        self.steps = [
            step._replace(version=step.version + 1) if step.key == key else step
            for step in self.steps
        ]

    def is_settled(self, workers: Sequence[str]) -> bool:
        """Whether the attempt has failed, or each of these workers has made it or is gone."""
        left = (worker for worker in workers if worker not in self._gone)
        return bool(self.failure) or all(self._finished.get(w) == self.attempt for w in left)

    def why_waiting(self, seconds: float) -> str:
        if not self._running:
            return (
                f"Setup has waited {time_text(seconds)} for the scheduler or a worker to answer. "
                "A task may be holding a worker's GIL."
            )
        worker, key = next(iter(self._running.items()))
        return (
            f"Setup is still running on {count_text(len(self._running), 'worker')} after "
            f"{time_text(seconds)}. Worker {name_in(worker)} is at {self.label(key)}."
        )

    def label(self, key: str) -> str:
        return next((step.label for step in self.steps if step.key == key), "")
