"""The ``mhc-compile`` command."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import typer

from mhc_compile.cli import bench, check, compare, demo, explain
from mhc_compile.errors import MHCError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_settings = {"traceback": False}


@app.callback()
def main(
    traceback: Annotated[bool, typer.Option("--traceback", help="Show where an error came from.")] = False,
) -> None:
    """Turn a model's residual connections into mHC connections, and see what that does."""
    _settings["traceback"] = traceback


def _register(command: Callable[..., Any]) -> None:
    """Add a command whose expected failures are one message and exit status 1."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except (MHCError, OSError) as error:
            if _settings["traceback"] or isinstance(error, BrokenPipeError):
                raise
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(1) from None

    app.command()(run)


for _command in (explain.explain, bench.bench, check.check, demo.demo, compare.compare):
    _register(_command)
