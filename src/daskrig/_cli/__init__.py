"""The `daskrig` command. Each subcommand is the `command` of the module with its name.

Start with `config.py`, a short one. `arguments.py` has the options that they share,
`shared_cluster.py` the cluster behind `up` and `run`, and `user_command.py` what `run` and `submit`
have in common. `sitecustomize.py` runs inside the user's command.
`--help` loads every command, so each imports Dask and NumPy only once it runs.
"""

import io
import sys
from importlib import import_module
from typing import Any

import click

from daskrig._errors import DaskrigError

_COMMANDS = (
    *("init", "config", "script", "doctor"),
    *("submit", "run", "up"),
    *("status", "logs", "report", "cancel", "clean"),
)


class _UserError(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    """Loads each command from the module of its name, when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        names = self.list_commands(ctx)
        if args[0] not in names and not args[0].startswith("-") and not ctx.resilient_parsing:
            from daskrig._spec.messages import did_you_mean, quoted

            ctx.fail(f"No such command {quoted(args[0])}.{did_you_mean(args[0], names)}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DaskrigError as error:
            raise _UserError("\n".join([str(error), *getattr(error, "__notes__", ())])) from error


@click.group("daskrig", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="daskrig", message="daskrig %(version)s")
def main() -> None:
    """Run maps and tiled arrays on Dask, with one script for a laptop and a cluster."""
    # Many sites still set a Latin-1 locale, and an item's name or error may hold any character.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
