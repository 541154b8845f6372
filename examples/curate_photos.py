"""Score photographs, keep the sharpest of those that look alike, and write tars for training.

batchmill run examples/curate_photos.py:unique --set score.input=photos
"""

import numpy as np

from batchmill.tasks import Dedupe, Drop, Image, task


@task
def score(image: Image, *, least_side: int = 64):
    if min(image.size) < least_side:
        return Drop("too small")
    grey = np.asarray(image.convert("L").resize((512, 512)), np.float32)
    return {"sharpness": float(np.diff(grey, 2).var())}


scored = score(input="photos", max_failed="1%")
unique = Dedupe(
    input=scored,
    column="image",
    method="image",
    prefer="max:sharpness",
    output="train",
    format="webdataset",
    keep_columns=["image", "sharpness"],
)
