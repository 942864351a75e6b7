"""Tell which settings a scheduler's refusal of a job is about."""

import re
import textwrap

from daskrig._backends.batch.dialect import Dialect
from daskrig._errors import StartupError

# The first match counts, since Slurm follows its reason with a line that names every limit.
_SUSPECTS = {
    r"MaxWall|time limit is|walltime|h_rt|RUNLIMIT": "`walltime`",
    r"invalid account|AssocMaxSubmit|\bproject\b": "`account`",
    r"invalid qos": "`qos`",
    r"invalid partition|(unknown|no such) queue": "`queue`",
    r"\bmem(ory|_free|limit)?\b|M(ax|in)Mem": "`memory` and `memory_request`",
    r"gres\b|(Max|Min)GRES|\bn?gpus?\b": "`gpus` and `queue`",
    r"processors|ncpus|(Max|Min)Cpu": "`cores` and `workers_per_job`",
    r"node configuration|resource limits|no suitable queue": (
        "`cores`, `memory`, `gpus`, `walltime` and `queue`"
    ),
    r"(invalid|unrecognized) (option|feature)|reservation|unknown resource|parallel environment": (
        "`directives` and `submit_args`"
    ),
}


def rejection(dialect: Dialect, words: str) -> StartupError:
    return StartupError(
        f"{dialect.label} rejected the job:\n{textwrap.indent(words, '    ')}\n"
        f"  Check {suspects(words)} against the site's rules; `daskrig script` shows the "
        f"request. {dialect.refusal_advice}".rstrip()
    )


def suspects(words: str) -> str:
    for pattern, settings in _SUSPECTS.items():
        if re.search(pattern, words, re.IGNORECASE):
            return settings
    return "`queue`, `account`, `walltime`, `memory` and `directives`"
