"""Inputs and outputs in S3, against a real server."""

import json
import signal
import time
from unittest.mock import Mock

import make_samples
import pandas as pd
import pytest
from fsspec.asyn import sync_wrapper
from harness import SHORT_LEASE
from s3fs import S3FileSystem
from services import wait_until
from toy_tasks import Shout, ShoutShards

from batchmill import api
from batchmill.storage.paths import to_path
from batchmill.storage.places import open_place
from batchmill.storage.places.place import SILENT_SECONDS, StagingOwner, Withdrawn
from batchmill.tasks import WorkerFault


@pytest.fixture
def bucket(s3, sqlite_cluster, monkeypatch):
    sqlite_cluster.settings |= s3.settings
    for name, value in s3.settings.items():
        monkeypatch.setenv(name, value)
    return s3.new_bucket()


def task(s3, bucket, rows):
    lines = "".join(json.dumps({"id": key, "text": text}) + "\n" for key, text in rows.items())
    s3.files().pipe(f"{bucket}/rows.jsonl", lines.encode())
    return ["shout", "--input", f"{bucket}/rows.jsonl", "--output", f"{bucket}/out"]


def objects(s3, bucket):
    keys = s3.files().find(f"{bucket}/out")
    return {
        key.partition("/out/")[2]: value.decode() for key, value in s3.files().cat(keys).items()
    }


def test_resume_verify_and_repair_work_across_pages_of_a_listing(s3, bucket, mill):
    s3.files().pipe(
        {f"{bucket}/out/other-{n}": b"-" for n in range(1010)} | {f"{bucket}/out/z.txt": b"?"}
    )
    rows = {"a": "one", "x": "two", "y": "three", "z": "four"}
    assert "1 of these" in mill.refuses("run", *task(s3, bucket, rows))
    assert mill.json("run", *task(s3, bucket, rows), "--overwrite")["computed"] == 4
    s3.files().rm(f"{bucket}/out/y.txt")
    assert mill.json("run", *task(s3, bucket, rows | {"a": None}), code=1)["computed"] == 1
    assert s3.files().cat(f"{bucket}/out.outdated/a.txt") == b"ONE"
    s3.files().pipe(f"{bucket}/out/x.txt", b"BAD")
    assert mill.json("verify", "--repair")["computed"] == 1
    ours = {key: value for key, value in objects(s3, bucket).items() if value != "-"}
    assert ours == {"x.txt": "TWO", "y.txt": "THREE", "z.txt": "FOUR"}


def test_files_as_records_and_shards_need_no_shared_disk(s3, bucket, mill):
    files = make_samples.images(mill.folder / "images", 2)
    s3.files().pipe({f"{bucket}/images/sub/{file.name}": file.read_bytes() for file in files})
    images = [
        "run",
        "siglip-preprocess",
        "--data-dir",
        f"{bucket}/images",
        "--image-save-dir",
        f"{bucket}/tensors",
    ]
    assert [mill.json(*images)["computed"] for _ in range(2)] == [2, 0]
    assert s3.files().size(f"{bucket}/tensors/sub/picture1.bin") == 3 * 224 * 224 * 4
    for text, computed in [("one", 2), ("edited", 1)]:
        table = task(s3, bucket, {"a": text, "b": "two"})[1:]
        options = ["--id-column", "id", "--text-column", "text", "--model", "google/flan-t5-small"]
        assert (
            mill.json("run", "t5-encode", *table, *options, "--format", "parquet")["computed"]
            == computed
        )
    assert list(
        pd.read_parquet(f"{bucket}/out".removeprefix("s3://"), filesystem=s3.files())["id"]
    ) == ["a", "b"]


def test_parts_wait_in_the_bucket_and_a_pruned_shard_leaves_it(s3, bucket, mill):
    def run(rows, *flags):
        command = ["shout-shards", *task(s3, bucket, rows)[1:], "--rows", 2, "--workers", 0]
        return mill.json("run", *command, "--batch-size", 1, *flags)["computed"]

    assert run({"a": "one", "b": "two", "c": "three"}) == 3
    assert run({"a": "edited", "b": "two"}, "--prune") == 1
    (shard,) = objects(s3, bucket).values()
    assert list(map(json.loads, shard.splitlines()[1:])) == [["a", "EDITED"], ["b", "TWO"]]


def test_an_outage_charges_no_record(s3, bucket, mill):
    mill.worker()
    mill("enqueue", *task(s3, bucket, {"a": "gate g", "b": "t"}))
    mill.await_event("at-g")
    s3.stop()
    try:
        mill.sign("open-g")
        wait_until(lambda: mill.job().status().faults, what="the outage to show")
    finally:
        s3.start()
    assert mill.json("wait")["failed"] == 0
    assert objects(s3, bucket) == {"a.txt": "GATE G", "b.txt": "T"}


def test_a_worker_that_wakes_late_publishes_nothing(s3, bucket, mill):
    mill.settings |= SHORT_LEASE
    mill.sign("trap-fenced")
    late = mill.worker()
    mill("enqueue", *task(s3, bucket, {"a": "old"}))
    mill.await_event("trapped")
    mill.freeze(late)
    mill("run", *task(s3, bucket, {"a": "new"}))
    mill.sign("release")
    late.signal_all(signal.SIGCONT)
    wait_until(lambda: "taken back" in late.text and "succeeded" in late.text)
    assert objects(s3, bucket) == {"a.txt": "NEW"}


@pytest.mark.parametrize("existed", [False, True])
def test_a_copy_that_was_on_its_way_cannot_replace_a_newer_result(s3, bucket, existed):
    if existed:
        s3.files().pipe(f"{bucket}/out/a", b"first")
    staging = open_place(to_path(f"{bucket}/out")).stage(
        "token", StagingOwner("process", "target", "recipe")
    )
    staged = staging.write("a", [b"late"])
    staging.prepare(["a"])
    s3.files().pipe(f"{bucket}/out/a", b"newer")
    with pytest.raises(Withdrawn):
        staging.publish([staged])
    assert s3.files().cat(f"{bucket}/out/a") == b"newer"


@pytest.mark.parametrize("ends_meanwhile", [False, True])
def test_a_sign_of_life_is_renewed_but_never_brought_back(s3, bucket, monkeypatch, ends_meanwhile):
    output, token = open_place(to_path(f"{bucket}/out")), "0" * 24
    writer, call, now = StagingOwner("process", "target", "recipe"), output.s3.call, time.time()

    def interrupted(method, *arguments, **named):
        if method == "put_object" and ends_meanwhile:
            staging.discard()
        return call(method, *arguments, **named)

    def let_pass(seconds):
        monkeypatch.setattr(
            "batchmill.storage.places.bucket.time", Mock(time=lambda: now + seconds)
        )

    staging = output.stage(token, writer)
    monkeypatch.setattr(output.s3, "call", interrupted)
    let_pass(0.6 * SILENT_SECONDS)
    output.touch(token)
    let_pass(1.2 * SILENT_SECONDS)
    assert s3.files().exists(f"{bucket}/out/.batchmill/{token}/writer.json") != ends_meanwhile
    assert output.stagings().get(token) == (None if ends_meanwhile else writer)


def test_a_missing_bucket_is_one_clear_line(s3, bucket, mill):
    assert "s3://no-such-bucket/out" in mill.refuses(
        "run", *mill.shout(1)[:-1], "s3://no-such-bucket/out"
    )


TOKEN, WRITER = "0" * 24, StagingOwner("process", "target", "recipe")
MEGABYTE = b"x" * (1 << 20)


def uploads(s3, bucket):
    return s3.files().list_multipart_uploads(bucket.removeprefix("s3://"))


def test_nothing_is_published_by_a_library_that_would_drop_the_conditions(s3, bucket, monkeypatch):
    output = open_place(to_path(f"{bucket}/out"))
    staging = output.stage(TOKEN, WRITER)
    known = output.fs.s3.meta.service_model.operation_model("CopyObject").input_shape.members
    monkeypatch.delitem(known, "IfNoneMatch")
    for step in (output.create, lambda: staging.prepare(["a"])):
        with pytest.raises(WorkerFault, match=r"aiobotocore 2\.26"):
            step()


def test_a_withdrawal_takes_names_literally_and_shows_a_refusal(s3, bucket, monkeypatch):
    output, other = (open_place(to_path(f"{bucket}/{name}")) for name in ("out[1]", "out1"))
    for each in (output, other):
        each.stage(TOKEN, WRITER).write("a", [b"a"])
    real, denied = output.fs._call_s3, {"Errors": [{"Key": "k", "Code": "AccessDenied"}]}

    async def denying(method, *arguments, **named):
        return denied if method == "delete_objects" else await real(method, *arguments, **named)

    with monkeypatch.context() as patch, pytest.raises(WorkerFault, match="AccessDenied"):
        patch.setattr(output.fs, "_call_s3", denying)
        patch.setattr(output.fs, "call_s3", sync_wrapper(denying, output.fs))
        output.withdraw(TOKEN)
    output.withdraw(TOKEN)
    assert not list(output.s3.keys(output.prefix)) and other.stagings() == {TOKEN: WRITER}


def test_uploads_have_parts_of_one_size_and_none_outlasts_its_attempt(s3, bucket, monkeypatch):
    output = open_place(to_path(f"{bucket}/out"))
    monkeypatch.setattr(output.fs, "default_block_size", 5 << 20)
    staging = output.stage(TOKEN, WRITER)

    def failing():
        yield from [MEGABYTE * 6, MEGABYTE * 7]
        (upload,) = uploads(s3, bucket)
        place = {"Bucket": bucket[5:], "Key": upload["Key"], "UploadId": upload["UploadId"]}
        raise ValueError(
            [part["Size"] >> 20 for part in s3.files().call_s3("list_parts", **place)["Parts"]]
        )

    with pytest.raises(ValueError, match=r"\[5, 5\]"):
        staging.write("a", failing())
    assert not uploads(s3, bucket) and len(s3.files().find(f"{bucket}/out")) == 1
    staging.discard()
    # As a worker leaves it that wakes after its withdrawal, and is then killed.
    key = f"out/.batchmill/{TOKEN}/late"
    s3.files().call_s3("create_multipart_upload", Bucket=bucket[5:], Key=key)
    assert output.stagings() == {TOKEN: None}
    output.withdraw(TOKEN)
    assert not uploads(s3, bucket)


def test_a_shard_that_is_replaced_while_it_is_hashed_is_hashed_again(s3, bucket, mill, monkeypatch):
    (rows := mill.folder / "rows.jsonl").write_text('{"id": "a", "text": "one"}\n')
    job = api.run(ShoutShards(input=rows, output=f"{bucket}/out"), workers=0)
    (shard,) = s3.files().glob(f"{bucket}/out/part-*")
    content, real_open, opened = s3.files().cat(shard), S3FileSystem._open, []

    def open_the_old_version_first(files, path, *arguments, **options):
        if opened or path != shard:
            return real_open(files, path, *arguments, **options)
        s3.files().pipe(shard, b"the version before")
        opened.append(real_open(files, path, *arguments, **options))
        s3.files().pipe(shard, content)
        return opened[0]

    monkeypatch.setattr(S3FileSystem, "_open", open_the_old_version_first)
    assert not job.verify().damaged and opened


def test_a_departed_file_may_be_replaced_while_a_scan_reads_it(s3, bucket, mill, monkeypatch):
    mill.shout(2)
    task = Shout(input=mill.input, output=f"{bucket}/out")
    api.run(task, workers=0)
    real_open = S3FileSystem._open

    def open_and_replace(files, path, *arguments, **options):
        opened = real_open(files, path, *arguments, **options)
        if path.endswith("/out/r1.txt"):
            s3.files().pipe(path, b"another version")
        return opened

    mill.shout(1)
    monkeypatch.setattr(S3FileSystem, "_open", open_and_replace)
    assert api.run(task, workers=0).outcome.exit_code == 0
    assert s3.files().cat(f"{bucket}/out/r0.txt") == b"TEXT 0"


def test_a_copy_of_an_object_that_has_gone_is_no_outage(bucket):
    output = open_place(to_path(f"{bucket}/out"))
    with pytest.raises(FileNotFoundError):
        output.take_copy("copy", output.root / "gone")
