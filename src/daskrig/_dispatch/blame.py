"""What a worker's death means for an item that it was running."""

from dataclasses import dataclass, replace

from daskrig._events import WorkerEnded
from daskrig._units import time_text
from daskrig._worker.exceptions import Failure

FORGIVEN_KILLS = 2


@dataclass(frozen=True)
class Need:
    """What an item requires of the next worker that runs it."""

    alone: bool = False  # a fresh worker, with nothing else on it
    memory: int = 0
    seconds: float = 0.0  # left in the worker's job


NO_NEED = Need()


@dataclass
class History:
    """Kept only for items that have met trouble."""

    attempts: int = 0  # charged
    kills: int = 0  # unexplained
    need: Need = NO_NEED


@dataclass(frozen=True)
class Scene:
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


def judge(death: WorkerEnded, scene: Scene, history: History) -> Failure | None:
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
