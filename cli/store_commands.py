"""The commands that take an output, and work on its store of results."""

import click

from ..common.wording import counted
from .flags import json_flag, ledger_flag
from .terminal import say, say_json


@click.command()
@click.argument("output", type=click.Path())
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
@ledger_flag
@json_flag
def clean(output: str, dry_run: bool, ledger: str | None, as_json: bool) -> None:
    """Delete an output's stored results that are not published.

    Those are the results of earlier code and options, and of rows that were edited or have left.
    """
    from rich.filesize import decimal

    from .. import api

    found = api.clean(output, ledger=ledger, dry_run=dry_run)
    if as_json:
        say_json(found._asdict())
        return
    deleted, freed = ("Would delete", "free") if dry_run else ("Deleted", "freed")
    say(f"{deleted} {counted(found.results, 'result')}, and {freed} {decimal(found.bytes)}.")
    if found.kept_unpublished:
        kept = counted(found.kept_unpublished, "result")
        say(f"The latest job has {kept} yet to publish. Those stay until `batchmill forget`.")


COMMANDS = [clean]
