"""Register the commands, and convert each error to one line and an exit code."""

import io
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from deltaprop.cli.autoencode import autoencode
from deltaprop.cli.demo import demo
from deltaprop.cli.evaluate import evaluate
from deltaprop.cli.export import export
from deltaprop.cli.inspect import inspect
from deltaprop.cli.predict import predict
from deltaprop.cli.train import train
from deltaprop.workflows.options import UsageError

app = typer.Typer(
    help="Train feed-forward networks and sparse autoencoders with the four equations of backpropagation.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich takes longer to import than everything else.
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (demo, train, predict, evaluate, inspect, autoencode, export):
    app.command()(command)


def run(arguments: Sequence[str]) -> int:
    """Run one command and return its exit code."""
    try:
        code = app(arguments or ["--help"], prog_name="deltaprop", standalone_mode=False)
        if not code:
            return 0
        message = "Stopped."  # Typer has turned a KeyboardInterrupt into its exit code.
    except typer.TyperException as error:
        message, code = error.format_message(), error.exit_code
    except OSError as error:
        message, code = f"{error.filename}: {error.strerror}." if error.filename else str(error), 1
    except MemoryError as error:
        message, code = f"Out of memory. {error}", 1
    except ValueError as error:
        message, code = str(error), 2 if isinstance(error, UsageError) else 1
    typer.echo("deltaprop: " + " ".join(line.strip() for line in message.splitlines()), err=True)
    return int(code)


def main() -> NoReturn:
    """The entry point of the process."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path or a class may not be encodable.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Job schedulers send SIGTERM: treat it as Ctrl-C.
    sys.exit(run(sys.argv[1:]))
