"""The functions that the benchmarks run."""

import twenty_microseconds

from batchmill.tasks import task


@task
def words(text):
    return twenty_microseconds.words(text)


@task
def count(text):
    return {"words": len(text.split())}
