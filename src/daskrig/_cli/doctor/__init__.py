"""`daskrig doctor`: start one real worker, and explain how far it got.

Start with `checks.py`, which has the steps in order. `trial.py` gathers `Evidence` from a real
cluster, and `diagnosis.py` turns that into checks. This file prints them.
"""

import dataclasses
import sys
import textwrap
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout

import click

from daskrig._cli.arguments import Assignments, load_spec, print_json, set_option, target_argument
from daskrig._cli.doctor.diagnosis import Check
from daskrig._errors import ConfigError
from daskrig._observe.messages import plain

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}
_INDENT = " " * 19


@click.command("doctor")
@target_argument
@set_option
@click.option("--json", "as_json", is_flag=True, help="Print the checks as JSON.")
def command(target: str | None, assignments: Assignments, as_json: bool) -> None:
    """Check a profile from end to end, with one small probe job.

    TARGET is a back end, a profile or a scheduler's address. Exits with 1 if a check fails.
    """
    checks: list[Check] = []
    # What setup steps print must not get into the JSON.
    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        for check in _checks(target, assignments):
            if not as_json:
                if check.pool and check.pool != checks[-1].pool:
                    click.echo(f"\nThe pool {check.pool}:")
                if check.host and check.host != checks[-1].host:
                    click.echo(f"\n{plain(check.host)}:")
                click.echo(_text(check))
            checks.append(check)
    failed = sum(check.status == "failed" for check in checks)
    if as_json:
        rows = [dataclasses.asdict(check) for check in checks]
        print_json({"ok": not failed, "checks": rows})
    else:
        click.echo(f"\n{failed} of the checks failed." if failed else "\nNo check failed.")
    sys.exit(1 if failed else 0)


def _checks(target: str | None, assignments: Assignments) -> Iterator[Check]:
    try:
        spec = load_spec(target, assignments)
    except ConfigError as error:
        # A slip on the command line is a usage error. One in a profile is a finding.
        if "--set" in str(error) or str(error).startswith("There is no profile"):
            raise
        yield Check("settings", "failed", str(error), "Correct it; `daskrig config` checks it too.")
    else:
        from daskrig._cli.doctor.checks import run_checks

        yield from run_checks(spec, lambda text: click.echo(plain(text), err=True))


def _text(check: Check) -> str:
    said = plain("\n".join(filter(None, [check.detail, check.fix and f"Fix: {check.fix}"])))
    status = click.style(f"{check.status:8}", fg=_COLOURS[check.status])
    return f"{status} {check.name:9} {textwrap.indent(said, _INDENT).lstrip()}".rstrip()
