"""A user's functions, written against the second release. They must never need an edit."""

import random

import numpy as np

from batchmill.tasks import Drop, task


def log(text):
    with open("computed.log", "a") as file:
        print(text, file=file)


@task
def draw(text):
    """No file gives every row back exactly: 1 lies among floats, and an empty text among nulls."""
    log(text)
    if "drop" in text:
        return Drop("unwanted")
    number = 1 if text.endswith("1") else random.random()
    return {"number": number, "mark": "" if text.endswith("2") else None}


@task
def wide(text):
    log(text)
    return {"vector": np.random.random(1024).astype("float32")}


@task
def double(number):
    log(number)
    return {"double": 2 * number}
