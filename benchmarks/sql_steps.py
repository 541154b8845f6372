import numpy as np

from batchmill.tasks import task

_NUMBERS = np.random.default_rng(0).random(1000, np.float32)


@task
def vector(text):
    return {"vector": _NUMBERS[len(text) :][:384]}
