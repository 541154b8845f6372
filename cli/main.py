"""The `batchmill` command. Commands import what they need as they run, so that help is instant."""

import gc
import signal
import sys
from typing import Any

import click

from ..common.errors import BatchmillError, InputError, describe
from . import job_commands, setup_commands, store_commands, task_commands, version_commands
from .terminal import warn


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="batchmill", message="batchmill %(version)s")
def batchmill() -> None:
    """Run a model over many records: fast, killable at any moment, and nothing lost.

    Exit codes: 0 all done; 1 some records failed, or a check did not hold; 2 bad usage or input,
    and nothing started; 130 interrupted.
    """


for module in (task_commands, job_commands, version_commands, store_commands, setup_commands):
    for command in module.COMMANDS:
        batchmill.add_command(command)


def main() -> None:
    gc.set_threshold(50_000)  # Collecting during imports would take a fifth of the start-up.
    signal.signal(signal.SIGTERM, _interrupt)
    sys.unraisablehook = _repeat_a_dropped_interrupt
    try:
        code = batchmill.main(standalone_mode=False)
        gc.freeze()  # Collecting at exit would take as long again.
        sys.exit(code)
    except (click.Abort, KeyboardInterrupt):
        warn("Interrupted. Finished work is kept: the same command goes on from here.")
        sys.exit(130)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        warn(error.format_message() + (f" See `{context.command_path} --help`." if context else ""))
        sys.exit(2)
    except BatchmillError as error:
        warn(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        warn(f"{describe(error)}. Check the path, its permissions and the disk.")
        sys.exit(2)


def _interrupt(*_: Any) -> None:
    raise KeyboardInterrupt


def _repeat_a_dropped_interrupt(dropped: "sys.UnraisableHookArgs") -> None:
    """Python discards what a finalizer raises, and a signal may land in one."""
    if dropped.exc_type is KeyboardInterrupt:
        signal.signal(signal.SIGALRM, _interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
    else:
        sys.__unraisablehook__(dropped)
