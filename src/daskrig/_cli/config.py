"""`daskrig config`."""

import click

from daskrig._cli.arguments import Assignments, load_spec, print_json, set_option, target_argument
from daskrig._spec import explain, notices
from daskrig._spec.display import Row

_WIDEST_VALUE = 32


@click.command("config")
@target_argument
@set_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON: bytes, seconds and origins.")
def command(target: str | None, assignments: Assignments, as_json: bool) -> None:
    """Show the settings, and where each came from.

    TARGET is a back end, a profile or a scheduler's address. Nothing is started.
    """
    spec = load_spec(target, assignments)
    rows = explain(spec)
    if as_json:
        settings = {
            name: {"value": value, "text": text, "origin": origin, "used": used}
            for name, text, origin, used, value in rows
        }
        print_json(settings)
    else:
        click.echo(_table(rows, spec.backend))
    for notice in notices(spec):
        click.echo(notice, err=True)


def _table(rows: list[Row], backend: str) -> str:
    shown = [row for row in rows if row.used or row.origin != "default"]
    names = max(len(row.name) for row in shown)
    values = max(len(row.text) for row in shown if len(row.text) <= _WIDEST_VALUE)
    lines = [
        f"{name:{names}}  {text:{values}}  {origin}" + ("" if used else f", unused by {backend}")
        for name, text, origin, used, _ in shown
    ]
    rest = ", ".join(row.name for row in rows if row not in shown)
    return "\n".join([*lines, "", click.wrap_text(f"Not set, and not for {backend}: {rest}")])
