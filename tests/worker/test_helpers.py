"""Decoding and encoding in helper processes: the same results, and the same guarantees."""

import collections
import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from harness import PROGRAMS, SHORT_LEASE, TOYS, assert_gone
from services import wait_until

from batchmill import api
from batchmill.tasks import Artifact, Record, Rejection, Result, Task
from batchmill.tasks.models.devices import allotted_cores
from batchmill.tasks.registry import load_task
from batchmill.worker.helpers.channel import Channel
from batchmill.worker.helpers.helper_count import HelperCount
from batchmill.worker.helpers.hooks import ResultChunk

TASKS = TOYS.with_name("staged_tasks.py")
MB = 1 << 20


@pytest.fixture(autouse=True)
def staged_tasks(mill):
    mill.settings["BATCHMILL_TASKS"] = f"{TASKS}:Staged,{TASKS}:Together"


def staged(mill, rows=None, name="staged"):
    return [name, *mill.shout(rows)[1:]]


def run(mill, rows=None, *flags, name="staged", **settings):
    return mill.json("run", *staged(mill, rows, name), "--workers", 1, *flags, **settings)


def pids(mill, *stages):
    return {int(line.split()[0]) for stage in stages for line in mill.events(stage)}


def among_good(*texts):
    return {f"r{n}": "fine" for n in range(12)} | {f"bad{n}": t for n, t in enumerate(texts)}


def test_helpers_decode_and_encode_without_the_model_or_a_gpu(any_mill):
    mill = any_mill
    result = run(mill, 40, "--helpers", 2, "--padding", 5000, CUDA_VISIBLE_DEVICES="3")
    mill.assert_whole()
    assert result["notes"] == {"texts encoded": 40}
    (child,) = pids(mill, "load")
    helpers = pids(mill, "decode", "encode")
    assert len(helpers) == 2 and child not in helpers
    assert mill.events("gpus") == ["3"]
    assert {line.partition(" ")[2] for line in mill.events("decode")} == {""}
    assert_gone(helpers)
    mill("verify")


@pytest.mark.parametrize("flags", [["--helpers", 0], []], ids=["none", "default"])
def test_without_helpers_and_in_a_small_job_the_child_does_it_all(mill, flags):
    run(mill, 40, *flags)
    mill.assert_whole()
    assert pids(mill, "decode", "encode") == pids(mill, "load")


def test_a_job_that_waits_for_decoding_gets_helpers_unasked(mill):
    assert allotted_cores() > 1
    run(mill, {f"r{n}": "decode:slow 0.02" for n in range(800)})
    mill.assert_whole()
    (child,) = mill.events("load")
    assert sum(line.split()[0] != child for line in mill.events("decode")) > 20


@pytest.mark.parametrize(
    ("stage_seconds", "cores", "left", "expected"),
    [(0.4, 16, 1e6, 0), (6, 16, 1e6, 5), (200, 16, 1e6, 16), (200, 1, 1e6, 0), (6, 16, 400, 0)],
    ids=["cpu-bound", "as needed", "all cores", "one core", "nearly done"],
)
def test_the_default_follows_the_need_and_the_cores(stage_seconds, cores, left, expected):
    count = HelperCount(None)
    for seconds in (999, stage_seconds):  # The first batch has loaded a tokenizer.
        count.observe(1000, seconds, model=2)
        count.adapt(cores, lambda: left)
    assert count.value == expected


def test_helpers_that_wait_for_the_storage_may_outnumber_the_cores():
    count = HelperCount(None)
    for _ in range(2):
        count.observe(1000, work=4, model=1, waiting=20)
        count.adapt(4, lambda: 1e6)
    assert count.value == 8


@pytest.mark.parametrize("stage", ["decode", "encode"])
def test_a_record_that_takes_its_helper_down_fails_alone_and_spares_the_model(mill, stage):
    reasons = {
        "raise it": "cannot shout it",
        "refuse": "it is no good",
        "segfault": "its helper crashed (Segmentation fault)",
        "native-exit": "its helper exited with code 1",
        "hang": "timed out after 2 s",
        "hog": "ran out of memory",
    }
    if stage == "encode":  # The waits are the same in both stages.
        del reasons["hang"], reasons["hog"]
    rows = among_good(*(f"{stage}:{what}" for what in [*reasons, "killed"]))
    timeout = ["--timeout", 2] if stage == "decode" else []
    run(mill, rows, "--helpers", 2, *timeout, code=1, BATCHMILL_CHILD_MEMORY_GB="0.15")
    errors = {failure.key: failure.error for failure in mill.job().failures()}
    assert sorted(errors) == [f"bad{n}" for n in range(len(reasons))]
    for number, reason in enumerate(reasons.values()):
        assert reason in errors[f"bad{number}"]
    mill.assert_whole(but=errors)
    assert len(mill.events("load")) == 1
    assert_gone(pids(mill, stage))


def test_in_the_child_too_a_bad_record_fails_alone_in_either_stage(mill):
    rows = among_good("decode:raise it", "encode:raise it", "decode:segfault", "nothing")
    run(mill, rows, "--helpers", 0, code=1)
    errors = {failure.key: failure.error for failure in mill.job().failures()}
    assert len(errors) == 4 and "gave no artifact" in errors["bad3"]
    mill.assert_whole(but=errors)


def test_the_form_for_many_records_narrows_an_error_down_and_must_answer_for_each(mill):
    run(mill, among_good("decode:raise it"), "--helpers", 1, name="together", code=1)
    mill.assert_whole(but=["bad0"])
    assert max(map(int, mill.events("together"))) > 1
    result = run(mill, {"a": "drop", "b": "text"}, "--prune", name="together", code=2)
    assert result["state"] == "halted" and "gave 1 values for 2 records" in result["why"]
    assert "a.txt" not in mill.outputs()


@pytest.mark.parametrize(
    ("text", "words"), [("unpicklable", "cannot pass between"), ("decode:no-gpu", "uses the GPU")]
)
def test_a_hook_that_cannot_run_in_a_helper_halts_the_job_with_the_way_out(mill, text, words):
    result = run(mill, {"a": text}, "--helpers", 1, code=2)
    assert words in result["why"] and "--helpers 0" in result["why"]


def test_a_task_may_reuse_the_buffers_that_it_has_given(mill):
    scratch = np.zeros(1, int)

    class Reusing(Task):
        output: Path

        def records(self):
            return [Record(str(number), number) for number in range(50)]

        def load(self):
            return np.zeros(1, int), torch.zeros(1, dtype=int)

        def decode_record(self, record):
            scratch[0] = record.data
            return scratch

        def process(self, buffers, batch):
            for record in batch:
                buffers[0][0] = buffers[1][0] = record.decoded[0]
                yield Result(record, collections.OrderedDict(both=buffers))

        def encode_result(self, record, value):
            yield Artifact(record, record.key, " ".join(str(b.item()) for b in value["both"]))

    api.run(Reusing(output=mill.output), workers=0)
    assert mill.outputs() == {str(number): f"{number} {number}" for number in range(50)}


def test_a_record_without_a_result_fails_and_does_not_shift_those_of_the_others(mill):
    class Dropping(Task):
        output: Path

        def records(self):
            return [Record(key) for key in "abcde"]

        def process(self, model, batch):
            return map(Result, batch, [record.key for record in batch if record.key != "b"])

        def encode_result(self, record, value):
            yield Artifact(record, record.key, value)

    (failure,) = api.run(Dropping(output=mill.output), workers=0).failures()
    assert failure.key == "b" and "gave nothing for it" in failure.error
    assert mill.outputs() == {key: key for key in "acde"}


def test_records_that_declare_no_output_and_get_none_are_counted(mill):
    class Forgetful(Task):
        output: Path

        def records(self):
            return [Record(key) for key in "abc"]

        def process(self, model, batch):
            return (Artifact(record, record.key, "") for record in batch if record.key != "b")

    results = api.run(Forgetful(output=mill.output), workers=0).results()
    assert results.examples == {"records for which process yielded nothing": ["b"]}


class Numbers(Task):
    output: Path

    def records(self):
        return [Record(str(number), number) for number in range(8)]

    def decode_record(self, record):
        return np.array([record.data])

    def process(self, model, batch):
        return [Result(record, record.decoded) for record in batch]

    def encode_result(self, record, value):
        if value is not None:
            yield Artifact(record, record.key, str(value[0]))


def test_a_batch_that_is_split_starts_again_from_what_was_decoded(mill):
    class InPlace(Numbers):
        def process(self, model, batch):
            for record in batch:
                record.decoded += 100
            if len(batch) > 2:
                raise MemoryError
            return super().process(model, batch)

    api.run(InPlace(output=mill.output), workers=0)
    assert mill.outputs() == {str(number): str(100 + number) for number in range(8)}


def test_each_result_of_a_record_must_be_saved_and_may_be_a_rejection(mill):
    class Extra(Numbers):
        def process(self, model, batch):
            yield from super().process(model, batch)
            for record in batch:
                if record.data < 2:
                    yield Result(record, Rejection(record, "no good") if record.data else None)

    errors = [failure.error for failure in api.run(Extra(output=mill.output), workers=0).failures()]
    assert "gave no artifact" in errors[0] and errors[1:] == ["no good"]
    assert sorted(mill.outputs()) == list("234567")


def test_mixing_up_return_and_yield_in_a_hook_is_named(mill):
    class Returns(Numbers):
        def encode_result(self, record, value):
            return Artifact(record, record.key, "")

    class Yields(Numbers):
        def decode_record(self, record):
            yield record.data

    for kind, words in [(Returns, "must yield"), (Yields, "must return")]:
        assert words in api.run(kind(output=mill.output), workers=0).outcome.why


def test_a_declared_output_for_which_nothing_is_yielded_fails_its_record(mill):
    class Skipping(Task):
        output: Path

        def records(self):
            return [Record(key, outputs=[f"{key}.txt"]) for key in "abc"]

        def process(self, model, batch):
            return [Artifact(r, f"{r.key}.txt", r.key) for r in batch if r.key != "b"]

    (failure,) = api.run(Skipping(output=mill.output), workers=0).failures()
    assert "b.txt would be missing" in failure.error
    assert mill.outputs() == {"a.txt": "a", "c.txt": "c"}


def test_a_task_from_a_script_has_helpers_in_a_child_and_in_the_users_process(mill):
    program = """
import dataclasses, os, pathlib
from batchmill import api
from batchmill.tasks import Artifact, Record, Result, Task

@dataclasses.dataclass
class Decoded:
    pid: int

class Where(Task):
    output: pathlib.Path
    def records(self):
        return [Record("a")]
    def decode_record(self, record):
        return Decoded(os.getpid())
    def process(self, model, batch):
        return [Result(r, isinstance(r.decoded, Decoded) and r.decoded.pid != os.getpid())
                for r in batch]
    def encode_result(self, record, value):
        yield Artifact(record, record.key, str(value))

for workers in (0, 1):
    api.run(Where(output=f"out/{workers}"), workers=workers, helpers=1)
import psutil; assert not psutil.Process().children()
"""
    mill.spawn(sys.executable, "-c", program).finish()
    assert mill.outputs() == {"0": None, "0/a": "True", "1": None, "1/a": "True"}


def test_a_helper_never_runs_code_that_was_edited_after_the_job_began(mill):
    source = mill.folder / "edited.py"
    source.write_text(TASKS.read_text())
    mill.settings |= {"BATCHMILL_TASKS": f"{source}:Staged", "PYTHONPATH": str(TASKS.parent)}
    task = [*staged(mill, {"a": "decode:gate g"}), "--workers", 1, "--helpers", 1]
    running = mill.start("run", *task)
    helper = int(mill.await_event("at-g"))
    source.write_text(TASKS.read_text().replace("text + self.ending", "'other'"))
    os.kill(helper, signal.SIGKILL)
    assert "differs from the job's" in running.finish(1).err
    assert mill.outputs() == {}


def test_large_arrays_cross_with_a_tiny_dev_shm_and_a_batch_keeps_to_its_bound(mill):
    tiny = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"'
    if subprocess.run(["unshare", "-m", "sh", "-c", tiny, "sh", "true"]).returncode:
        pytest.skip("this user may not mount a small /dev/shm")
    rows = {f"r{n}": "small" if n < 40 else "large" for n in range(80)}
    task = [*staged(mill, rows), "--padding", 4 * MB, "--workers", 1, "--helpers", 2]
    command = ["unshare", "-m", "sh", "-c", tiny, "sh", PROGRAMS / "batchmill", "run", *task]
    mill.spawn(*command, BATCHMILL_BATCH_MB="8").finish()
    mill.assert_whole()
    keys = iter(mill.events("compute"))
    batches = [[next(keys) for _ in range(int(size))] for size in mill.events("batch")]
    assert max(sum(rows[key] == "large" for key in batch) for batch in batches) <= 6
    assert len(mill.events("decode")) == 80


def test_arrays_and_tensors_arrive_as_they_were_and_large_ones_are_read_in_place():
    ours, theirs = map(Channel, socket.socketpair())
    large = np.arange(1 << 18, dtype=np.float32).reshape(512, 512)
    arrays = [large, large.T, large[::2, ::3], np.zeros((0, 3)), np.arange(5), np.array(["ab"])]
    whole = torch.arange(1 << 16).reshape(256, 256)
    tensors = [whole[3], whole.T.bfloat16(), torch.tensor(True), torch.ones(0), whole[:1, 1]]
    ours.send((arrays, tensors))
    got_arrays, got_tensors = theirs.receive()
    for sent, got in zip(arrays, got_arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)
    for sent, got in zip(tensors, got_tensors, strict=True):
        torch.testing.assert_close(got, sent, rtol=0, atol=0)
    assert got_tensors[0].untyped_storage().nbytes() == 256 * 8
    assert got_arrays[0].flags.aligned and "memfd:batchmill" in Path("/proc/self/maps").read_text()
    del got_arrays, got_tensors, got
    assert "memfd:batchmill" not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    "values",
    [
        [np.ones(3), np.zeros(3)],
        [np.ones(3), np.ones(3, int)],
        [np.ones(3), np.ones(4)],
        [np.array(1), np.array(2)],
        [np.ones(3), [1.0, 1.0, 1.0]],
    ],
)
def test_results_keep_their_types_whether_or_not_they_cross_as_one_array(values):
    chunk = ResultChunk((key, (value,)) for key, value in zip("ab", values, strict=True))
    assert repr(pickle.loads(pickle.dumps(chunk))) == repr(list(chunk))


@pytest.mark.parametrize("victim", ["child", "parent"])
def test_no_helper_outlives_a_killed_child_or_worker(sqlite_cluster, victim):
    mill = sqlite_cluster
    worker = mill.worker(BATCHMILL_HELPERS="2")
    mill("enqueue", *staged(mill, {"a": "encode:hang", "b": "fine"}), "--batch-size", 2)
    mill.await_event("encode")
    (child,) = pids(mill, "load")
    family = [member.pid for member in psutil.Process(child).children(recursive=True)]
    assert pids(mill, "encode") <= set(family)
    os.kill(child if victim == "child" else worker.popen.pid, signal.SIGKILL)
    assert_gone(family)


@pytest.mark.parametrize("stage", ["encoding", "fenced"])
def test_a_helper_that_wakes_late_publishes_nothing(cluster, stage):
    mill = cluster
    mill.settings |= SHORT_LEASE | {"BATCHMILL_HELPERS": "1"}
    old = {f"r{n}": "old" for n in range(200)}
    if stage == "fenced":
        mill.sign("trap-fenced")
    else:
        old["r100"] = "encode:gate g"
    late = mill.worker()
    mill("enqueue", *staged(mill, old), "--batch-size", 200)
    stuck = mill.await_event("trapped" if stage == "fenced" else "at-g")
    assert {int(stuck)} == pids(mill, "encode") - pids(mill, "load")
    mill.freeze(late)
    run(mill, dict.fromkeys(old, "new"))
    for name in ("open-g", "release"):
        mill.sign(name)
    late.signal_all(signal.SIGCONT)
    wait_until(lambda: "taken back" in late.text and "succeeded" in late.text)
    mill.assert_whole()
    mill("verify")


def test_a_helper_that_is_killed_as_it_publishes_costs_no_record(mill):
    mill.sign("trap-renamed")
    task = [*staged(mill, 200), "--workers", 1, "--helpers", 1, "--batch-size", 200]
    running = mill.start("run", *task)
    os.kill(int(mill.await_event("trapped")), signal.SIGKILL)
    running.finish()
    mill.assert_whole()
    assert len(mill.events("load")) == 1
    mill("verify")


def test_helpers_write_into_a_bucket(s3, mill):
    bucket = s3.new_bucket()
    task = [*staged(mill, 20)[:-1], f"{bucket}/out", "--workers", 1, "--helpers", 2]
    mill("run", *task, **s3.settings)
    found = s3.files().cat(s3.files().find(bucket))
    assert {key.partition("/out/")[2]: value.decode() for key, value in found.items()} == {
        f"{key}.txt": text.upper() for key, text in mill.rows.items()
    }


def test_an_interrupt_lets_helpers_finish_and_charges_nothing(mill):
    task = [*staged(mill, {"a": "encode:gate g"}), "--workers", 1, "--helpers", 1]
    running = mill.start("run", *task)
    helper = int(mill.await_event("at-g"))
    running.signal_all(signal.SIGINT)
    mill.sign("open-g")
    assert "Traceback" not in running.finish(130).text
    assert pids(mill, "encode") == {helper}
    assert_gone([helper])
    run(mill)
    mill.assert_whole()


@pytest.mark.parametrize(
    ("text", "bottleneck", "words"),
    [
        ("decode:slow 0.2", "decode", "waited most for decoding. More helpers would help"),
        ("encode:slow 0.2", "encode", "waited most for encoding. More helpers would help"),
        ("slow 0.3", None, "The model was busy"),
    ],
)
def test_summary_status_and_report_name_what_the_model_waits_for(mill, text, bottleneck, words):
    task = [*staged(mill, {f"r{n}": text for n in range(30)}), "--workers", 1, "--helpers", 0]
    assert words in mill("run", *task, "--batch-size", 2).out
    status = mill.job().status()
    assert status.bottleneck == bottleneck and (status.model_busy < 0.5) == bool(bottleneck)
    assert f"{status.model_busy:.0%}" in mill("status").out
    mill("report", "-o", "report.html")
    assert words in (mill.folder / "report.html").read_text()


def test_a_wrong_number_of_helpers_is_refused(mill):
    assert "whole number" in mill.refuses("run", *staged(mill, 1), BATCHMILL_HELPERS="many")
    task = load_task(f"{TASKS}:Staged")(input=mill.input, output=mill.output)
    with pytest.raises(api.InputError, match="--helpers is -1"):
        api.run(task, helpers=-1)
