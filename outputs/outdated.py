"""Moving files out of an output, outside any attempt, when the store could not give them back."""

from collections.abc import Sequence

from ..common import processes
from ..db import Ledger
from ..db.tokens import new_token
from ..storage.places.place import Place, StagingOwner


def move_away(
    ledger: Ledger, output: Place, paths: Sequence[str], target: str, recipe: str
) -> None:
    staging = output.stage(new_token(ledger), StagingOwner(processes.identify(), target, recipe))
    staging.prepare(paths)
    for path in paths:
        staging.retire(path)
    staging.discard()
