"""Which GPUs this machine has, which a job was granted, and which each worker gets."""

import glob
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

# ROCR picks among AMD's devices, and there the others count within what it leaves visible.
_ROCR = "ROCR_VISIBLE_DEVICES"
_CUDA = "CUDA_VISIBLE_DEVICES"
GPU_VARIABLES = (_CUDA, _ROCR, "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


def installed_gpus() -> int:
    return _nvidia_gpus() or _amd_gpus()


def _nvidia_gpus() -> int:
    return len(glob.glob("/dev/nvidia[0-9]*"))


def _amd_gpus() -> int:
    """The driver lists processors too, with the id 0."""
    with suppress(OSError):
        paths = glob.glob("/sys/class/kfd/kfd/topology/nodes/*/gpu_id")
        return sum(Path(path).read_text().strip() != "0" for path in paths)
    return 0


def granted_gpus(environment: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the devices that each variable names. A scheduler's own list stands for CUDA's."""
    lists = {name: environment[name] for name in GPU_VARIABLES if name in environment}
    if not any(lists.values()):
        names = environment.get("SGE_HGR_gpu", "")  # "gpu0 gpu1"
        with suppress(KeyError, OSError):
            names = Path(environment["PBS_GPUFILE"]).read_text()  # lines of "node7-gpu0"
        if numbers := re.findall(r"GPU-[0-9a-f-]{36}|\d+(?!\S)", names):
            return {_CUDA: list(dict.fromkeys(numbers))}
    return {name: _devices(text) for name, text in lists.items()}


def _devices(text: str) -> list[str]:
    """A negative number ends the list, and hides what follows."""
    return list(takewhile(lambda name: not name.startswith("-"), re.findall(r"[^,\s]+", text)))


def gpu_variables(environment: Mapping[str, str], gpus: int, place: int) -> dict[str, str]:
    """Give the worker at `place` its own GPUs. They are shared only if there are too few."""
    if not gpus:
        return {}
    granted = {name: devices for name, devices in granted_gpus(environment).items() if devices}
    is_hidden = _CUDA in environment if _nvidia_gpus() else bool(granted_gpus(environment))
    if not granted and not is_hidden and installed_gpus():
        granted = {_CUDA: [str(number) for number in range(installed_gpus())]}
    own = {
        name: list(dict.fromkeys(devices[(place * gpus + n) % len(devices)] for n in range(gpus)))
        for name, devices in granted.items()
    }
    # Slurm sets the variables of every make, so only the node's devices tell which one counts.
    if _ROCR in own and glob.glob("/dev/kfd") and not _nvidia_gpus():
        within = [str(number) for number in range(len(own[_ROCR]))]
        own = dict.fromkeys(own, within) | {_ROCR: own[_ROCR]}
    return {name: ",".join(devices) for name, devices in own.items()}
