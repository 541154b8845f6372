"""Saving the answers that a batch has, while its other calls are still under way."""

import contextlib
from collections.abc import Callable, Iterator

from ...common.periodic import Periodic
from ...db.attempts import Revoked
from ..attempt.batch import Batch
from ..attempt.claims import handed_over
from ..attempt.job_context import JobContext

_SAVE_SECONDS = 1


@contextlib.contextmanager
def saving_early(job: JobContext, batch: Batch, save: Callable[[Batch], None]) -> Iterator[None]:
    """Each time, the records whose calls have ended become an attempt of their own."""

    def save_ended() -> None:
        ended = batch.ended[:]
        if not ended or len(ended) == len(batch.items):  # Then the batch is about to commit.
            return
        del batch.ended[: len(ended)]
        try:
            with handed_over(job, batch, ended) as part:
                save(part)
        except Revoked:
            pass  # The batch finds that out for itself.
        except Exception as error:
            batch.fault = batch.fault or error

    with Periodic(_SAVE_SECONDS, save_ended, patience=None):
        yield
