"""t5-encode with a model that costs nothing, which leaves the way into the shards to measure."""

from typing import Annotated

import numpy as np

from batchmill.tasks import Result, Tuning
from batchmill.tasks.encoders.t5 import T5Encode


class FreeT5(T5Encode):
    """Give each caption the same 32 states of flan-t5-large's width, at no cost."""

    model: Annotated[str, Tuning] = ""

    def load(self):
        states = np.random.default_rng(0).standard_normal((32, 1024), np.float32)
        states.flags.writeable = False  # As nobody can change it, it is not copied.
        return states

    def decode_records(self, records):
        return [True] * len(records)

    def prepare(self, model, batch):
        return batch

    def process(self, model, started):
        return (Result(record, model) for record in started)
