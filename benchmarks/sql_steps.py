import zlib

import numpy as np

from batchmill.tasks import task

_NUMBERS = np.random.default_rng(0).random(384, np.float32)


@task
def vector(id):
    return {"vector": _NUMBERS * zlib.crc32(id.encode())}
