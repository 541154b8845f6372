"""Small tasks that misbehave on request.

A record's text says what it does to its worker. Files in the folder TOY_SIGNS open gates and set
traps, and the tasks log there what they do.
"""

import contextlib
import ctypes
import json
import os
import time
import weakref
from pathlib import Path
from typing import Annotated

from batchmill.storage.places.bucket import BucketStaging
from batchmill.storage.places.folder import FolderStaging
from batchmill.tasks import (
    Artifact,
    Column,
    Member,
    Part,
    Record,
    Rejection,
    Source,
    Task,
    Tuning,
    read_lines,
    read_table,
)


def sign(name):
    return Path(os.environ.get("TOY_SIGNS", "/nonexistent"), name)


def is_signed(name):
    """By a call that is not watched: a sign stands for a fault, and not for an input."""
    return os.access(sign(name), os.F_OK)


def log(kind, *lines):
    with open(sign(kind), "a") as file:
        file.write("".join(f"{line}\n" for line in lines))


def wait_at(gate):
    if not is_signed(f"open-{gate}"):
        log(f"at-{gate}", os.getpid())
    while not is_signed(f"open-{gate}"):
        time.sleep(0.01)


def trap(stage):
    """The first process to come by a trap that is set stays in it until it is released."""
    with contextlib.suppress(FileNotFoundError):
        sign(f"trap-{stage}").unlink()
        log("trapped", os.getpid())
        while not is_signed("release"):
            time.sleep(0.01)


def set_traps_around_publishing(kind):
    publish = kind.publish

    def trapped(staging, artifacts):
        trap("fenced")
        refused = publish(staging, artifacts)
        trap("renamed")
        return refused

    if publish.__name__ != "trapped":
        kind.publish = trapped


def misbehave(text, batch):
    word, _, argument = text.partition(" ")
    if word == "raise" and not is_signed("mended"):
        raise ValueError(f"cannot shout {argument}")
    if word == "hang":
        ctypes.PyDLL(None).sleep(600)  # It keeps the interpreter lock.
    if word == "segfault":
        ctypes.string_at(0)
    if word == "exit":
        raise SystemExit(3)
    if word == "native-exit":
        ctypes.CDLL(None).exit(1)
    if word == "lost-gpu" and not is_signed("mended"):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
    if word == "no-gpu":
        raise RuntimeError("No CUDA GPUs are available")
    if word == "hog":
        hoard = [b"x" * (50 << 20) for _ in range(20)]
        time.sleep(len(hoard))
    if word == "cuda":
        raise RuntimeError("CUDA error: device-side assert triggered")
    if word == "fits" and len(batch) > int(argument):
        raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")
    if word == "gate":
        wait_at(argument)
    if word == "slow":
        time.sleep(float(argument))


class Shout(Task):
    """Upper-case each text."""

    queue = "cpu"

    input: Path
    output: Path
    ending: str = ""

    def sources(self):
        return [Source(str(self.input), self.records, self.input)]

    def records(self):
        columns = [Column("text", "--text-column"), Column("id", "--id-column")]
        for row in read_table(self.input, columns):
            text, key = row.values
            if text == "stall the scan" and self.output.exists():
                wait_at("scan")
            if text == "stall a finalizer" and self.output.exists():
                weakref.finalize(set(), wait_at, "finalizer")
                wait_at("scan")
            yield Record(
                key, text, [f"{key}.txt"], line=row.line, problem=None if text else "no text"
            )

    def load(self):
        log("load", os.getpid())
        log("threads", os.environ.get("OMP_NUM_THREADS"))
        log("gpus", os.environ.get("CUDA_VISIBLE_DEVICES"))
        if is_signed("broken-model"):
            raise RuntimeError("the weights are broken")
        if is_signed("slow-model"):
            wait_at("model")
        for kind in (FolderStaging, BucketStaging):
            set_traps_around_publishing(kind)

    def process(self, model, batch):
        log("batch", len(batch))
        trap("claimed")
        for record in batch:
            misbehave(record.data, batch)
            if record.data == "reject":
                yield Rejection(record, "it asked for it")
            else:
                yield self.outcome(record, (record.data.upper() + self.ending).encode())
        log("compute", *(record.key for record in batch))

    def outcome(self, record, content):
        def halves():
            yield content[:2]
            trap("half-written")
            yield content[2:]

        return Artifact(
            record, f"{record.key}.txt", halves() if is_signed("trap-half-written") else content
        )

    def fits(self, model, record, file):
        return len(file.read_text()) == len(record.data)


class ShoutLines(Shout):
    """Upper-case a file line for line."""

    def sources(self):
        return [
            Source(str(self.input), self.records, self.input, self.output.parent, self.output.name)
        ]

    def records(self):
        for number, text in enumerate(read_lines(self.input), 1):
            yield Record(f"line {number}", text, line=number)

    def outcome(self, record, content):
        return Part(record, content)

    def gather(self, path, members):
        trap("gathering")
        return ((b"?" if part is None else part) + b"\n" for _, part in members)


class ShoutTable(ShoutLines):
    """The same, with a file that it can read back."""

    def ungather(self, shard):
        return (Member("", line) for line in shard.read_bytes().splitlines())


class ShoutShards(Shout):
    """Upper-case each text into shards of JSON lines, the first of which is the label."""

    rows: Annotated[int, Tuning] = 4

    def sources(self):
        shards = {"gathered_into": "part-{}.jsonl", "shard_size": self.rows}
        return [Source(str(self.input), self.records, self.input, **shards)]

    def records(self):
        for record in super().records():
            record.outputs = None
            yield record

    def outcome(self, record, content):
        return Part(record, content)

    def gather(self, path, members):
        yield members.label().encode() + b"\n"
        trap("gathering")
        for key, part in members:
            yield json.dumps([key, part.decode()]).encode() + b"\n"

    def ungather(self, shard):
        for key, text in map(json.loads, shard.read_text().splitlines()[1:]):
            yield Member(key, text.encode())

    def shard_label(self, shard):
        return shard.read_text().splitlines()[0]


class ShoutFiles(Task):
    """Upper-case each file of a folder, into one undeclared output for each of its words."""

    queue = "cpu"

    folder: Path
    output: Path
    ending: str = ""

    def records(self):
        for path in sorted(self.folder.glob("*.txt")):
            yield Record.of_file(path)

    def process(self, model, batch):
        for record in batch:
            text = record.path.read_text()
            misbehave(text, batch)
            for word in text.split():
                yield Artifact(record, word, text.upper() + self.ending)
        log("compute", *(record.key for record in batch))
