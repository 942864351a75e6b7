"""The memory that a job needs, beside what its workers may use."""

# A scheduler that polls adds up the resident size of a job's processes, shared pages and all.
_LAUNCHER_MEMORY = 192 * 2**20  # with its connection to the driver
_LIBRARY_MEMORY = 64 * 2**20  # for each worker: mapped code, which its own limit leaves out


def headroom(memory: int, workers: int = 1) -> int:
    """What a job needs on top of this much for all its workers.

    Workers seldom fill the last eighth of their memory. So a large job needs none, and a request
    for all that a node has stays possible.
    """
    return max(0, _LAUNCHER_MEMORY + workers * _LIBRARY_MEMORY - memory // 8)


def job_memory(workers: int, each: int) -> int:
    """What to ask a batch scheduler for."""
    return workers * each + headroom(workers * each, workers)
