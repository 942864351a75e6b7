"""What the user is told when hosts fail. `log` is what the last attempt there printed."""

import textwrap
from collections.abc import Sequence

from daskrig._backends.hosts.placement import Host
from daskrig._units import count_text

_HOSTS_QUOTED = 3


def lost(host: Host, log: str) -> str:
    return f"{host.name} was lost{_quoted(log)}"


def not_reached(host: Host, log: str, fix: str) -> str:
    if "Session open refused by peer" in log:
        fix = (
            "Its shared connection holds no more sessions (sshd's `MaxSessions`). Close others on "
            "it, or give `Cluster` a range of `workers`, not `scale` later, so that they share some"
        )
    return f"{host.name} can't be reached{_quoted(log)}\n  {fix}, then try `daskrig doctor`."


def no_route(host: Host, log: str) -> str:
    cause = ""
    if "Network is unreachable" in log or "Address family" in log:
        cause = "The driver has one address, so all hosts need its kind: IPv4 or IPv6.\n  "
    return (
        f"{host.name} can't reach the driver{_quoted(log)}\n  {cause}Set `interface` to a network "
        "that it can reach, or `ports` to an open range, then try `daskrig doctor`."
    )


def no_worker(host: Host, log: str, code: int) -> str:
    return (
        f"{host.name} can't start a worker (exit code {code}){_quoted(log)}\n  Check `python`, "
        "`prologue` and `scratch`, which it must be able to use, then try `daskrig doctor`."
    )


def no_host(troubled: Sequence[Host]) -> str:
    return f"No host can run workers.\n  {_accounts(troubled)}"


def too_few(troubled: Sequence[Host], usable: int, awaited: int) -> str:
    return (
        f"Only {usable} of {count_text(awaited, 'worker')} can start.\n  {_accounts(troubled)}\n"
        "  Start the work without `wait`, or take the host out of `hosts`."
    )


def out_of_time(job: str) -> str:
    return (
        f"Slurm job {job} has reached its time limit, so no more workers can start.\n"
        "  Ask for more with `--time`. With `checkpoint=`, the next job resumes the work."
    )


def _accounts(troubled: Sequence[Host]) -> str:
    lines = [host.trouble for host in troubled[:_HOSTS_QUOTED]]
    if others := ", ".join(host.name for host in troubled[_HOSTS_QUOTED:]):
        lines.append(textwrap.shorten(f"These failed too: {others}.", 400))
    return "\n  ".join(lines)


def _quoted(log: str) -> str:
    lines = "".join(f"\n    {line}" for line in log.splitlines() if line.strip())
    return f":{lines}" if lines else "."
