"""What a worker's death means for an item that it was running, and what a `Requeue` means."""

import math
from dataclasses import dataclass, replace

from daskrig._events import WorkerEnded
from daskrig._plain_data import PlainData
from daskrig._units import time_text
from daskrig._worker.exceptions import Failure

FORGIVEN_KILLS = 2
SUSPECT_REQUEUES = 3  # early ones in a row, which are worth a notice
_MOST_EARLY_REQUEUES = 100
_MOST_FUTILE_REQUEUES = 5
AT_ONCE_SECONDS = 1.0


class Need(PlainData):
    """What an item requires of the next worker that runs it."""

    alone: bool = False  # a fresh worker, with nothing else on it
    memory: int = 0
    seconds: float = 0.0  # left in the worker's job
    born_after: float = -math.inf  # a job that began no later than this had too little time


NO_NEED = Need()


@dataclass
class ItemHistory:
    """Kept only for items that have met trouble."""

    attempts: int = 0  # charged
    kills: int = 0  # unexplained
    need: Need = NO_NEED
    early_requeues: int = 0  # in a row: before half of a job had been used
    futile_requeues: int = 0  # in a row: at once, in a job that had just begun


class Scene(PlainData):
    """The circumstances of the item when its worker died."""

    seconds: float
    overdue: bool
    crowded: bool  # another item ran beside it for much of that time, and may have held the GIL
    seen: bool  # the worker's marker named it
    only: bool  # nothing else can have been running
    fresh: bool  # nothing that ran before it can have leaked
    whole_job: bool  # it had about as long as any job offers
    memory: int  # the worker's
    max_memory: int


class RequeueScene(PlainData):
    """The circumstances of an item when it raised `Requeue`."""

    seconds: float
    time_left: float
    born: float  # when its job began
    span: float  # of that job; infinite without a walltime
    young: bool  # the job had just begun when it got the item


def judge_requeue(scene: RequeueScene, history: ItemHistory) -> Failure | None:
    """As `judge`. We can't see an item's progress, so one that keeps leaving early is stopped."""
    is_limited = math.isfinite(scene.span) and math.isfinite(scene.time_left)
    had_whole_job = scene.young and scene.time_left > scene.span / 2  # A warning cuts it short.
    futile = is_limited and had_whole_job and scene.seconds < AT_ONCE_SECONDS
    history.futile_requeues = history.futile_requeues + 1 if futile else 0
    history.early_requeues = history.early_requeues + 1 if scene.seconds < scene.span / 2 else 0
    if history.futile_requeues >= _MOST_FUTILE_REQUEUES:
        message = (
            f"raised Requeue at once in {history.futile_requeues} new jobs in a row, lastly with "
            f"{time_text(scene.time_left)} left. No job offers more"
        )
        return Failure("walltime", message)
    if history.early_requeues >= _MOST_EARLY_REQUEUES:
        message = f"raised Requeue {history.early_requeues} times in a row, {requeue_detail(scene)}"
        return Failure("walltime", message)
    if is_limited:
        # Twice as much or more, in steps, since items with equal needs are placed together.
        seconds = 2.0 ** math.ceil(math.log2(2 * scene.time_left + 1))
        # A job that has just begun takes any item, so this one must be ruled out by its age.
        born_after = scene.born if scene.young else -math.inf
        history.need = replace(history.need, seconds=seconds, born_after=born_after)
    return None


def requeue_detail(scene: RequeueScene) -> str:
    left = f"{time_text(scene.time_left)} left" if scene.time_left < math.inf else "no time limit"
    return f"lastly after {time_text(scene.seconds)} and with {left}"


def judge(death: WorkerEnded, scene: Scene, history: ItemHistory) -> Failure | None:
    """Return the failure to charge, if any. Otherwise `history` says how to run the item again."""
    alone = replace(history.need, alone=True)
    if death.cause == "timeout" and scene.overdue:
        if scene.crowded:
            history.need = alone
            return None
        return Failure(
            "timeout", f"timed out, and was stopped after {time_text(scene.seconds)}", death.stack
        )
    if death.cause == "walltime":
        if scene.whole_job:
            ran = time_text(scene.seconds)
            message = (
                f"needs longer than the walltime: it had a job to itself, which ended after {ran}"
            )
            return Failure("walltime", message, death.stack)
        needed = float("inf") if history.need.seconds else 2 * scene.seconds + 1
        history.need = replace(history.need, seconds=needed)
    elif death.cause == "memory":
        if not (scene.only and scene.fresh):
            history.need = alone
        elif 0 < scene.memory < scene.max_memory:
            history.need = replace(alone, memory=min(2 * scene.memory, scene.max_memory))
        else:
            return Failure("memory", f"ran out of memory: {death.detail}", death.stack)
    elif death.cause == "crash" and scene.seen:
        if scene.only:
            return Failure("crash", f"crashed its worker with {death.detail}", death.stack)
        history.need = alone
    elif death.cause in ("crash", "killed", "lost"):
        history.kills += 1
        if history.kills > FORGIVEN_KILLS and scene.only:
            message = (
                f"was running each of the {history.kills} times that its worker died, lastly with "
                f"{death.detail or 'no explanation'}. A lack of memory is the usual cause"
            )
            return Failure("crash", message, death.stack)
        if history.kills >= FORGIVEN_KILLS and not scene.only:
            history.need = alone
    return None
