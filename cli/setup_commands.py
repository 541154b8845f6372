"""The commands about an installation, not about one job."""

import click

from .flags import broker_flag, json_flag, ledger_flag
from .terminal import say, say_json, table, warn


@click.command()
@json_flag
def tasks(as_json: bool) -> None:
    """List the tasks that are installed here."""
    from ..tasks.registry import find_task, task_names

    kinds = map(find_task, task_names())
    rows = [{"name": kind.name, "queue": kind.queue, "summary": kind.summary()} for kind in kinds]
    if as_json:
        say_json({"tasks": rows})
    else:
        say(*table(["task", "queue", "what it does"], [list(row.values()) for row in rows]))


@click.command()
@click.option("--path", default=".", type=click.Path(), help="Where outputs will go.")
@broker_flag
@ledger_flag
@json_flag
def doctor(path: str, broker: str | None, ledger: str | None, as_json: bool) -> int:
    """Check the services, the disk and each runtime, and name each fix."""
    from .doctor import examine

    checks = []
    for check in examine(ledger, broker, path):
        checks.append(check)
        say(f"{check.outcome:<8}{check.subject:<22}{check.detail}", err=as_json)
    if as_json:
        say_json({"checks": [check._asdict() for check in checks]})
    return int(any(check.outcome == "FAILED" for check in checks))


@click.command()
@ledger_flag
def migrate(ledger: str | None) -> None:
    """Create a ledger, or bring its schema up to date. Other commands do so as needed."""
    from ..db import Ledger
    from ..db.migrate import HEAD

    say(f"The ledger {Ledger(ledger).name} has schema {HEAD}.")


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), help="Serve them here, and not print them.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to serve on.")
@ledger_flag
def metrics(port: int | None, host: str, ledger: str | None) -> None:
    """Print or serve Prometheus metrics from the ledger."""
    from ..db import Ledger
    from .metrics import exposition, serve

    if port is None:
        click.echo(exposition(Ledger(ledger, create=False)), nl=False)
    else:
        warn(f"Serving http://{host}:{port}/metrics")
        serve(Ledger(ledger), host, port)


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the shell completion script: eval "$(batchmill completion bash)"."""
    from click.shell_completion import shell_complete

    root = context.find_root().command
    shell_complete(root, {}, "batchmill", "_BATCHMILL_COMPLETE", f"{shell}_source")


COMMANDS = [tasks, doctor, migrate, metrics, completion]
