"""The `edgevid` command. Each command imports what it needs when it runs, so that help is quick."""

import sys
from typing import Annotated

import typer

from edgevid.cli import (
    align,
    bench,
    compare,
    console,
    demo,
    doctor,
    evaluate,
    explain,
    export,
    info,
    predict,
    record,
    run,
    scan,
    train,
)
from edgevid.errors import Error

app = typer.Typer(
    help="Recognise actions in live video.\n\nStart with: edgevid demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command()(record.record)
app.command()(train.train)
app.command()(export.export)
app.command()(predict.predict)
app.command()(run.run)
app.command()(scan.scan)
app.command("eval")(evaluate.evaluate)
app.command()(explain.explain)
app.command()(align.align)
app.command()(bench.bench)
app.command()(compare.compare)
app.command()(info.info)
app.command()(doctor.doctor)


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        console.say(f"edgevid {version('edgevid')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    with console.messages():
        try:
            app(prog_name="edgevid")
        except Error as error:
            console.fail(error)
            sys.exit(1)
