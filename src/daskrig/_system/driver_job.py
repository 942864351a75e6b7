"""What a submitted script knows of the job that it runs in, and how it asks for the next."""

import math
import os
from pathlib import Path

from daskrig._system.files import append_to_log

ENDS_VARIABLE = "DASKRIG_JOB_ENDS"  # when the script will be stopped, as from `time.time`
NEXT_VARIABLE = "DASKRIG_JOB_NEXT"  # the file to make, in order to be stopped now


def ends_at() -> float:
    """Infinite outside `daskrig submit`."""
    return float(os.environ.get(ENDS_VARIABLE) or math.inf)


def ask_for_next() -> None:
    if path := os.environ.get(NEXT_VARIABLE):
        append_to_log(Path(path), b"")
