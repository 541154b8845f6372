import datetime
import decimal
import random

import numpy as np

from batchmill.tasks import InputError, task


@task
def loud(text, *, end: str = ""):
    if text == "bad":
        raise InputError("it is bad")
    return {"loud": text.upper() + end}


@task
def roll(text):
    return {"roll": random.random()}


@task
def words(text):
    return [{"word": word} for word in text.split()]


@task
def length(word):
    return {"length": len(word)}


@task
def typed(text):
    return {
        "vector": np.full(3, len(text), np.float32),
        "place": [0.1, 1e-50],
        "about": {"tags": [text]},
        "is_long": len(text) > 3,
        "price": decimal.Decimal("1.10"),
        "hash": 2**63 + 1,
        "day": datetime.date(2024, 2, 29),
        "raw": b"\x00\xff",
        "nothing": None,
    }
