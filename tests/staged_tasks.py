"""Small tasks with decode and encode stages, and tasks that start processes."""

import concurrent.futures
import ctypes
import multiprocessing
import os
import signal
import subprocess
import threading
import time

import numpy as np
from toy_tasks import (
    Shout,
    ShoutShards,
    is_signed,
    log,
    misbehave,
    set_traps_around_publishing,
    sign,
)

from batchmill.storage.places.folder import FolderStaging
from batchmill.tasks import Artifact, InputError, Note, Part, Result


class Staged(Shout):
    """A text such as "encode:segfault" says in which stage it misbehaves, and how."""

    padding: int = 0
    """Bytes that cross beside each text."""

    def decode_record(self, record):
        self.act("decode", record)
        if record.data == "unpicklable":
            return threading.Lock()
        letters = np.frombuffer(record.data.encode(), np.uint8)
        return {"letters": letters, "padding": np.ones(self.padding_of(record), np.uint8)}

    def padding_of(self, record):
        return self.padding if record.data != "small" else 0

    def process(self, model, batch):
        log("batch", len(batch))
        for record in batch:
            misbehave(record.data, batch)
            text = record.decoded["letters"].tobytes().decode().upper()
            yield Result(record, lambda value=(text, record.decoded["padding"]): value)
        log("compute", *(record.key for record in batch))

    def encode_result(self, record, value):
        self.act("encode", record)
        set_traps_around_publishing(FolderStaging)
        text, padding = value
        assert padding.sum() == self.padding_of(record)
        if record.data != "nothing":
            yield Artifact(record, f"{record.key}.txt", text + self.ending)
            yield Note(record, "texts encoded")

    def act(self, stage, record):
        log(stage, f"{os.getpid()} {os.environ.get('CUDA_VISIBLE_DEVICES')}")
        where, _, what = record.data.partition(":")
        if where == stage:
            if what == "refuse":
                raise InputError("it is no good")
            if what == "killed" and not is_signed("killed"):
                sign("killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            misbehave(what, [record])


class StagedShards(Staged, ShoutShards):
    def encode_result(self, record, value):
        yield Part(record, value[0].encode())


class Together(Staged):
    """Decodes many records in one call, and drops those that ask for it."""

    def decode_records(self, records):
        log("together", len(records))
        return [self.decode_record(record) for record in records if record.data != "drop"]


def upper(text):
    log("descendant", os.getpid())
    return text.upper()


class Parent(Shout):
    """Shouts in processes of its own, of the kind that the first text names."""

    def process(self, model, batch):
        kind, *rest = batch[0].data.split()
        texts = getattr(self, kind)([record.data for record in batch], *rest)
        for record, text in zip(batch, texts, strict=True):
            yield Artifact(record, f"{record.key}.txt", text)

    def pool(self, texts, method):
        context = multiprocessing.get_context(method)
        with context.Pool(2):  # It is ended by signals, before its processes have settled.
            pass
        with context.Pool(2) as pool:
            busy = pool.apply_async(time.sleep, [600])
            shouted = pool.map(upper, texts)
            assert not busy.ready()
            return shouted

    def executor(self, texts):
        with concurrent.futures.ProcessPoolExecutor(2) as executor:
            return list(executor.map(upper, texts))

    def loader(self, texts):
        from torch.utils.data import DataLoader

        return list(DataLoader(texts, batch_size=None, num_workers=2, collate_fn=upper))

    def signals(self, texts):
        for number in (signal.SIGINT, signal.SIGTERM):
            sleeper = subprocess.Popen(["sleep", "600"])
            sleeper.send_signal(number)
            assert sleeper.wait() == -number
        return map(str.upper, texts)

    def litter(self, texts, then="return"):
        """Leave a forked process and, in a session of its own, another program."""
        forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        forked.start()
        detached = subprocess.Popen(["sleep", "600"], start_new_session=True, env={})
        log("descendant", forked.pid, detached.pid)
        if then == "hang":
            log("hanging", os.getpid())
            ctypes.PyDLL(None).sleep(600)
        return map(str.upper, texts)
