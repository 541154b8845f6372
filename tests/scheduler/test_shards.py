"""Whatever happens, the shards hold each record exactly once."""

import json

import numpy as np
import pandas as pd
import pytest

from batchmill import api
from batchmill.common.failpoints import Failpoint
from batchmill.tasks.encoders.embed import Embed
from batchmill.tasks.encoders.t5 import T5Encode


class Shards:
    def __init__(self, mill):
        self.mill = mill
        self.texts = {f"{n:03}": f"Sound number {n}." for n in range(10)}

    def task(self, name="rows.jsonl", **options):
        file = self.mill.folder / name
        file.write_text(
            "".join(
                json.dumps({"segment_id": k, "caption": t}) + "\n" for k, t in self.texts.items()
            )
        )
        defaults = {
            "output": self.mill.output,
            "format": "parquet",
            "shard_size": 4,
            "model": "google/flan-t5-small",
        }
        return T5Encode(input=[file], **defaults | options)

    def run(self, task=None, **settings):
        self.job = api.run(task or self.task(), workers=0, **settings)
        return self.job.status().computed

    def read(self):
        frame = pd.read_parquet(self.mill.output)
        assert frame["id"].is_unique
        return {
            key: np.stack(states) for key, states in zip(frame["id"], frame["states"], strict=True)
        }

    def assert_equal_to_files(self):
        folder = self.mill.folder / "files"
        api.run(self.task(format="files", output=folder), workers=0)
        found = self.read()
        assert found.keys() == {file.stem for file in folder.iterdir()}
        for key, states in found.items():
            np.testing.assert_allclose(
                states, np.load(folder / f"{key}.npz")["arr_0"][0], atol=1e-4
            )


def test_a_shard_of_a_slice_that_began_a_moment_ago_is_no_stray(mill):
    shards = Shards(mill)
    task = shards.task()
    with Failpoint.BEFORE_SOURCES_READ.calling_once(lambda: shards.run(task, end=4)):
        assert shards.run(task, start=4) == 6
    assert len(shards.read()) == 10


def test_edits_failures_and_damage_rewrite_shards_under_their_names(any_mill):
    shards, output = Shards(any_mill), any_mill.output
    assert shards.run() == 10
    names = sorted(output.iterdir())
    assert len(names) == 3 and shards.run() == 0
    shards.texts = {"first": "New."} | shards.texts | {"001": "Edited.", "005": None}
    assert shards.run() == 2
    shards.assert_equal_to_files()
    assert "005" not in shards.read() and set(names) < set(output.iterdir())
    shards.texts["005"] = "Sound number 5."
    assert shards.run() == 0
    names[0].write_bytes(b"damaged")
    assert [damage.path for damage in shards.job.verify(repair=True).damaged] == [str(names[0])]
    shards.job.resume(workers=0)
    names[2].unlink()
    assert shards.run() == 0
    shards.assert_equal_to_files()
    assert len(shards.read()) == 11 and not shards.job.verify().damaged
    assert [file.suffix for file in output.iterdir()] == [".parquet"] * 4


def test_slices_other_inputs_and_other_models_never_double_a_record(mill):
    shards = Shards(mill)
    assert shards.run(limit=3) + shards.run(start=6) + shards.run() == 10
    shards.texts = {"002": "Edited.", "extra": "More."}
    assert shards.run(shards.task("other.jsonl"), overwrite=True) == 2
    assert len(shards.read()) == 11
    before, shards.texts = shards.read(), dict.fromkeys(reversed(shards.read()), "All the same.")
    other = shards.task(model="google-t5/t5-small")
    with pytest.raises(api.InputError, match="--overwrite"):
        shards.run(other)
    assert shards.run(other, overwrite=True) == 11
    assert shards.read().keys() == before.keys()


def test_the_shards_of_another_ledger_are_refused_or_moved_away(mill):
    shards = Shards(mill)
    shards.run(ledger=mill.folder / "other.sqlite")
    with pytest.raises(api.InputError, match="does not know"):
        shards.run(shards.task(shard_size=3))
    shards.run(shards.task(shard_size=3), overwrite=True)
    assert len(shards.read()) == 10


def test_datasets_reads_the_shards_that_celery_workers_wrote(sqlite_cluster, captions, tmp_path):
    import datasets

    mill = sqlite_cluster
    mill.shout(captions)
    mill.worker("gpu")
    mill(
        "enqueue",
        "embed",
        "--input",
        mill.input,
        "--output",
        mill.output,
        "--format",
        "parquet",
        "--wait",
    )
    found = datasets.Dataset.from_parquet(
        str(mill.output / "*.parquet"), cache_dir=str(tmp_path / "cache")
    )
    api.run(Embed(input=[mill.input], output=tmp_path / "files"), workers=0)
    assert found["id"] == list(captions)
    for row in found:
        np.testing.assert_allclose(
            row["embedding"], np.load(tmp_path / f"files/{row['id']}.npy"), atol=1e-5
        )
