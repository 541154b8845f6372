"""The commands that look at an output's rows and versions."""

import time
from pathlib import Path

import click

from .flags import json_flag, ledger_flag
from .terminal import place, say, say_json

_output = click.argument("output", type=click.Path())
_File = click.Path(dir_okay=False, path_type=Path)
_EXAMPLES, _EXAMPLES_IN_HTML = 5, 100


@click.command()
@_output
@click.option("--all", "is_whole", is_flag=True, help="Show long edits whole.")
@ledger_flag
@json_flag
def versions(output: str, is_whole: bool, ledger: str | None, as_json: bool) -> None:
    """List an output's versions, and what has changed in each."""
    from .. import api
    from .row_lines import as_data, version_lines

    found = api.versions(output, ledger=ledger)
    if as_json:
        say_json({"versions": as_data(found)})
    else:
        say(*version_lines(found, is_whole=is_whole))


@click.command()
@click.argument("compared", metavar="OUTPUT", type=click.Path())
@click.argument("old", metavar="[A|OTHER_OUTPUT]", required=False)
@click.argument("new", metavar="[B]", type=int, required=False)
@click.option("-n", "count", type=click.IntRange(0), help="The number of examples.  [default: 5]")
@click.option("-o", "--output", type=_File, help="Save the changed rows as a table.")
@click.option("--html", type=_File, help="Write a page with the two side by side.")
@ledger_flag
@json_flag
def diff(
    compared: str,
    old: str | None,
    new: int | None,
    count: int | None,
    output: Path | None,
    html: Path | None,
    ledger: str | None,
    as_json: bool,
) -> None:
    """Compare two versions of an output, or two outputs by id.

    One number is compared with the published version. Without any, so is the latest other one.
    """
    from .. import api
    from .export import refuse_known_file, replacing, write_changed_rows
    from .report import render_diff
    from .row_lines import as_data, diff_lines

    if html and html.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter("Name a file that ends in .html.", param_hint="--html")
    for file in filter(None, [output, html]):
        refuse_known_file(file, ledger)
    usual = _EXAMPLES_IN_HTML if html else _EXAMPLES
    first = int(old) if old and old.isdecimal() else old
    found = api.diff(
        compared, first, new, examples=usual if count is None else count, ledger=ledger
    )
    if output:
        write_changed_rows(found, output)
    if html:
        with replacing(html) as page:
            page.write(render_diff(compared, found).encode())
        found.examples = []
    if as_json:
        say_json(as_data(found))
    else:
        say(*diff_lines(found))


@click.command()
@_output
@click.argument("number", metavar="VERSION", type=int)
@ledger_flag
@json_flag
def restore(output: str, number: int, ledger: str | None, as_json: bool) -> int:
    """Publish an earlier version from the store. It needs no code, and computes nothing."""
    from .. import api
    from .progress import showing_progress
    from .summary import conclude

    started = time.monotonic()
    with showing_progress() as show:
        job = api.restore(output, number, ledger=ledger, on_progress=show)
    if not (code := conclude(job, job.outcome, as_json, since=started)):
        others = [place(step.output or "") for step in job.outcome.steps[:-1]]
        with_others = f", and so has {', '.join(others)}" if others else ""
        say(f"{output} has gone back to version {number}{with_others}.", err=as_json)
    return code


@click.command()
@_output
@click.option("-n", type=click.IntRange(1), default=10, show_default=True, help="How many rows.")
@click.option("--id", "ids", multiple=True, help="Show this row whole. May be repeated.")
@click.option("--columns", metavar="A,B", default="", help="Only these columns.")
@click.option("--dropped", is_flag=True, help="The rows that were dropped, with the reasons.")
@click.option("--failed", is_flag=True, help="The rows that have failed, with the errors.")
@click.option("--version", type=int, help="Another version than the published one.")
@ledger_flag
@json_flag
def show(output: str, columns: str, as_json: bool, **chosen: object) -> None:
    """Print rows of an output."""
    from .. import api
    from .row_lines import as_data, row_lines

    names = [name.strip() for name in columns.split(",") if name.strip()]
    found = api.show(output, columns=names, **chosen)  # pyright: ignore[reportArgumentType]
    if as_json:
        say_json(as_data(found))
        return
    say(*row_lines(found.rows, is_whole=bool(chosen["ids"])))
    kind = next((f"{kind} " for kind in ("dropped", "failed") if chosen[kind]), "")
    say(f"{len(found.rows):,} shown. Version {found.version} has {found.total:,} {kind}records.")


COMMANDS = [show, versions, diff, restore]
