"""The `smallforge` command."""

from smallforge.cli import process  # isort: skip  # first, because it notes the time

import gc
import sys
from collections.abc import Callable
from functools import cache
from typing import Annotated

import typer

from smallforge import __version__
from smallforge.cli import help
from smallforge.cli.commands import (
    chat,
    check,
    compare,
    disk,
    doctor,
    evaluate,
    generate,
    models,
    predict,
    prepare,
    probe,
    share,
    train,
    translate,
    tune,
)
from smallforge.system.console import printable
from smallforge.system.errors import SmallforgeError

app = typer.Typer(
    cls=help.Group,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_BY_JOB: dict[str, dict[str, Callable[..., None]]] = {
    "Train a model": {
        "train": train.train,
        "finetune": train.finetune,
        "resume": train.resume,
        "prepare": prepare.prepare,
    },
    "Use it": {
        "predict": predict.predict,
        "generate": generate.generate,
        "chat": chat.chat,
        "translate": translate.translate,
    },
    "Score and ship it": {
        "eval": evaluate.evaluate,
        "report": share.report,
        "export": share.export,
        "push": share.push,
    },
    "Experiment": {
        "check": check.check,
        "compare": compare.compare,
        "tune": tune.tune,
        "models": models.models,
    },
    "Look after your machine": {"doctor": doctor.doctor, "disk": disk.disk},
}
for job, commands in _BY_JOB.items():
    for name, command in commands.items():
        app.command(name, cls=help.Command, rich_help_panel=job)(command)
app.add_typer(probe.app, name="probe", rich_help_panel="Experiment")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"smallforge {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train small language models, classifiers and translators on your own data."""


@cache
def _command() -> Callable[..., object]:
    """Typer builds every command anew each time that `app` is called."""
    return typer.main.get_command(app)


def run(arguments: list[str] | None = None) -> int:
    """Carry out a command line, and return its exit status."""
    try:
        _command()(arguments, prog_name="smallforge")
    except SystemExit as ended:
        return int(ended.code or 0)
    except SmallforgeError as error:
        print(printable(f"{'error: ' * (error.exit_status < 128)}{error}"), file=sys.stderr)
        return error.exit_status
    except OSError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 1
    return 0


def main() -> None:
    process.tune()
    status = run()
    gc.freeze()  # spares the interpreter a last collection of everything
    sys.exit(status)
