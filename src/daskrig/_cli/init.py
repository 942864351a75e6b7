"""`daskrig init`."""

import json
import os
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from daskrig._backends.batch.dialect import SMALLEST_JOB, Settings
from daskrig._backends.batch.dialects import COMMANDS, installed
from daskrig._backends.batch.scheduler import BatchScheduler
from daskrig._backends.batch.site import Queue, Site
from daskrig._errors import ConfigError
from daskrig._observe.messages import one_line, plain
from daskrig._runs import write_whole
from daskrig._spec.profiles import read_profiles
from daskrig._spec.values import BACKENDS
from daskrig._units import count_text, size_text, time_text

_SECONDS = 3600
_MEMORY = 2 * 2**30
_MOST_LISTED = 20


@click.command("init")
@click.argument("name", default="hpc")
def command(name: str) -> None:
    """Look at this site, and add a profile for it to ./daskrig.yaml.

    NAME is the profile's, by default hpc. Nothing that is in the file is changed.
    """
    if not re.fullmatch(r"\w[\w.-]{0,79}", name):
        raise ConfigError(f"{name!r} is no good name for a profile. Use letters, digits and '-'.")
    profiles = read_profiles()
    if profiles.mistakes:  # They would stop every use of the new profile.
        listed = "".join(f"\n  {mistake}" for mistake in profiles.mistakes[:_MOST_LISTED])
        raise ConfigError(f"Nothing was added. Correct this first:{listed}")
    if known := profiles.find(name):
        click.echo(
            plain(f"The profile {name} is in {known.file} already, so nothing was changed.")
            + "\nTo add another, give it a name: daskrig init NAME"
        )
        return
    backend = _backend(name)
    scheduler = BatchScheduler(Settings(backend))
    label = scheduler.dialect.label
    found = scheduler.dialect.survey(scheduler.ask)
    site = found or Site()
    queue = _choose_queue(site, backend)
    needs_account, account = _choose_account(site, backend, queue)
    lines = list(_profile(name, backend, site, queue, account, needs_account))
    path = Path("daskrig.yml" if os.path.isfile("daskrig.yml") else "daskrig.yaml")
    first = _add(path, lines)

    click.echo(f"Added this to {path}, for {label}:\n")
    click.echo(plain("".join(f"  {line}\n" for line in lines)))
    if found and not found.queues:
        click.echo(
            f"{label} listed no queues, so the profile has none of the site's limits. If {label} "
            "is down, delete the profile, and run this again later.\n"
        )
    if needs_account and not account:
        line = first + next(n for n, line in enumerate(lines) if line.startswith("  account:"))
        yours = f" Yours are: {_listing(site.accounts)}." if site.accounts else ""
        click.echo(plain(f"This site needs an account. Fill in line {line} of {path}.{yours}\n"))
    click.echo(f"Next:\n  daskrig doctor {name}\n  daskrig submit {name} -- python script.py")


def _backend(name: str) -> str:
    found = installed()
    if not found:
        raise ConfigError(
            f"No batch scheduler was found: none of {', '.join(COMMANDS.values())} is on the PATH. "
            "Run this on a login node, or load the scheduler's module.\n"
            "  To work on this machine, you need no profile."
        )
    if name.lower() in BACKENDS and name.lower() not in found:
        raise ConfigError(
            f"A profile named {name} must use that back end, and this site has {found[0]}. "
            "Choose another name."
        )
    return name.lower() if name.lower() in found else found[0]


def _choose_queue(site: Site, backend: str) -> Queue | None:
    default = site.queue(None)
    if (default and default.is_open) or backend == "sge":  # which picks one that fits
        return default
    usable = [queue for queue in site.queues if queue.is_open]
    # One for ordinary work: not for GPUs or quick tests, if there is a choice.
    usable.sort(key=lambda queue: (queue.has_gpus, (queue.seconds or _SECONDS) < _SECONDS))
    names = [queue.name for queue in usable]
    return site.queue(_ask("queue", names) or names[0]) if names else default


def _choose_account(site: Site, backend: str, queue: Queue | None) -> tuple[bool, str]:
    """Tell whether a job needs one, and name it if there is no doubt or the user says which."""

    def refusal(account: str | None) -> str:
        settings = Settings(backend, queue.name if queue else None, account)
        return BatchScheduler(settings).try_out(SMALLEST_JOB)

    words = refusal(None)
    blames_account = re.search(r"(?i)account\b|project|AssocMaxSubmit", words)
    if not (site.needs_account or blames_account):
        return False, ""
    usable = [account for account in site.accounts[:_MOST_LISTED] if not refusal(account)]
    if usable and len(site.accounts) <= _MOST_LISTED:
        site.accounts = usable
    return True, site.accounts[0] if len(site.accounts) == 1 else _ask("account", site.accounts)


def _ask(what: str, choices: list[str]) -> str:
    if len(choices) < 2 or not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        return ""
    answer: str = click.prompt(f"Which {what}?", type=click.Choice(choices), prompt_suffix=" ")
    return answer


def _profile(
    name: str, backend: str, site: Site, queue: Queue | None, account: str, needs_account: bool
) -> Iterator[str]:
    yield f"{_text(name)}:"
    yield f"  backend: {backend}"
    for each in site.queues[:_MOST_LISTED]:
        yield f"  # {one_line(_describe(each))}"
    if queue:
        yield f"  queue: {_text(queue.name)}"
    elif site.queues:
        yield "  # queue:  # the scheduler chooses"
    yours = f"one of: {_listing(site.accounts)}" if site.accounts else "the project to charge"
    if account:
        yield f"  account: {_text(account)}"
    elif needs_account:
        yield f"  account:  # FILL IN {yours}"
    elif site.accounts:
        yield f"  # account:  # not needed here; {yours}"
    scheduler = BatchScheduler(Settings(backend, queue.name if queue else None, account or None))
    certain = scheduler.dialect.time_limits(scheduler.ask)[0] or _SECONDS
    seconds = int(min(_SECONDS, certain, (queue and queue.seconds) or _SECONDS))
    memory = min(_MEMORY, (queue.memory // 2 if queue else 0) or _MEMORY)
    yield "  workers: 4  # or a range, such as 0-40"
    yield f"  memory: {'2GiB' if memory == _MEMORY else f'{memory // 2**20}MiB'}  # for each worker"
    walltime = "1h" if seconds == _SECONDS else time_text(seconds).replace(" ", "")
    yield f"  walltime: {walltime}  # of each worker's job; a run may last longer"


def _describe(queue: Queue) -> str:
    facts = [f"up to {time_text(queue.seconds)}" if queue.seconds else "no time limit found"]
    if queue.cores:
        facts.append(f"nodes of {count_text(queue.cores, 'core')} and {size_text(queue.memory)}")
    facts += ["GPUs"] * queue.has_gpus + ["closed"] * (not queue.is_open)
    return f"{queue.name}: {', '.join(facts)}"


def _listing(names: list[str]) -> str:
    return one_line(", ".join(names[:_MOST_LISTED]), 1000) + ", ..." * (len(names) > _MOST_LISTED)


def _text(value: str) -> str:
    is_plain = re.fullmatch(r"\w[\w.@-]*", value) and value.lower() not in ("null", "none")
    return value if is_plain else json.dumps(value)


def _add(path: Path, lines: list[str]) -> int:
    """Insert the profile where the file then reads as before, but for it. Return its line."""
    from daskrig._spec.yaml_reader import parse

    old = path.read_bytes() if os.path.isfile(path) else b""
    before: dict[str, Any] = parse(old, str(path)) or {}
    key = next((key for key in before if key.lower() == "profiles"), "profiles")
    added = parse("\n".join(lines).encode(), "The new profile")
    expected = before | {key: (before.get(key) or {}) | added}
    for start, addition, rest in _places(old, "".join(f"{line}\n" for line in lines)):
        end = "\r\n" if b"\r\n" in old else "\n"
        new = start + addition.replace("\n", end).encode() + rest
        with suppress(ConfigError):
            if parse(new, str(path)) == expected:
                _write(path, new)
                return start.count(b"\n") + addition.count("\n") - len(lines) + 1
    raise ConfigError(
        f"A profile can't be added to {path} without changing what is there. Put this under "
        f"`profiles:` yourself:\n" + "".join(f"  {line}\n" for line in lines)
    )


def _places(old: bytes, profile: str) -> Iterator[tuple[bytes, str, bytes]]:
    """Yield ways to cut the file in two, each with what would go between."""
    heading = re.search(rb"""(?im)^(?:\xef\xbb\xbf)?( *)["']?profiles["']? *:[^\n]*""", old)
    if heading:
        child = re.search(rb"\n( +)[^\s#]", old[heading.end() :])
        indent = child[1] if child else heading[1] + b"  "
        addition = textwrap.indent(profile, indent.decode())
    else:
        addition = f"profiles:\n{textwrap.indent(profile, '  ')}"
    yield old, "\n" * bool(old and not old.endswith(b"\n")) + addition, b""
    if heading:
        yield old[: heading.end() + 1], addition, old[heading.end() + 1 :]


def _write(path: Path, content: bytes) -> None:
    """Whole or not at all, since a home folder may be full."""
    real = Path(os.path.realpath(path))
    try:
        if exists := real.exists():
            real.open("ab").close()  # A file that is read-only stays so.
        write_whole(real, content, real.stat().st_mode if exists else None)
    except OSError as error:
        raise ConfigError(
            f"{real} can't be written: {error.strerror}. Run this in a folder of yours."
        ) from None
