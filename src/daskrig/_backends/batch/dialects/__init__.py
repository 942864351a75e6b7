"""The schedulers that daskrig speaks to, one a file, and those that other packages add.

`slurm.py` is the one to imitate, and docs/dialects.md says how.
"""

import shutil
from importlib.metadata import entry_points

from daskrig._backends.batch.dialect import Dialect, Settings
from daskrig._backends.batch.dialects.htcondor import HTCondor
from daskrig._backends.batch.dialects.lsf import Lsf
from daskrig._backends.batch.dialects.pbs import PbsPro
from daskrig._backends.batch.dialects.sge import GridEngine
from daskrig._backends.batch.dialects.slurm import Slurm
from daskrig._errors import ConfigError

OWN: dict[str, type[Dialect]] = {
    "slurm": Slurm,
    "pbs": PbsPro,
    "lsf": Lsf,
    "sge": GridEngine,
    "htcondor": HTCondor,
}
# Slurm is first, as it may come with imitations of the others' commands.
COMMANDS = {
    "slurm": "sbatch",
    "lsf": "bsub",
    "sge": "qconf",
    "pbs": "qsub",
    "htcondor": "condor_submit",
}
REQUIRED = (
    "directives",
    "submit_command",
    "parse_submitted",
    "queue_command",
    "parse_queue",
    "cancel_command",
)


def installed() -> list[str]:
    """Name the back ends whose commands are on the PATH, the likeliest first."""
    return [backend for backend, command in COMMANDS.items() if shutil.which(command)]


def dialect_for(settings: Settings) -> Dialect:
    name = settings.backend
    if name in OWN:
        return OWN[name](settings)
    added = entry_points(group="daskrig.backends")
    if name not in added.names:
        raise ConfigError(
            f"The {name!r} back end has no job script. Name a batch back end, or a profile that "
            f"uses one: {', '.join([*OWN, *sorted(added.names)])}."
        )
    source = f"The {name!r} back end ({added[name].value})"
    try:
        theirs = added[name].load()
    except Exception as error:
        raise ConfigError(
            f"{source} can't be loaded: {type(error).__name__}: {error}\n"
            "Install its package again, or choose another back end."
        ) from error
    if not isinstance(theirs, type):
        raise ConfigError(f"{source} is not a class. Point its entry point at the dialect's class.")
    if missing := [method for method in REQUIRED if not hasattr(theirs, method)]:
        raise ConfigError(f"{source} is incomplete. Add these methods: {', '.join(missing)}.")
    label = {"label": getattr(theirs, "label", name)}
    dialect: Dialect = type(theirs.__name__, (theirs, Dialect), label)(settings)
    return dialect
