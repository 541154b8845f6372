"""Functions that write WebDataset shards, as that library reads them."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import webdataset
from PIL import Image as Pillow

from batchmill import api
from batchmill.storage.inputs.audio import wav_of
from batchmill.tasks import Drop, Image, InputError, task


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(mill, monkeypatch):
    monkeypatch.chdir(mill.folder)


@task
def crops(photo: Image, caption):
    if caption == "drop":
        return Drop()
    mask = photo.convert("L")
    return [{"mask": mask, "pixels": np.asarray(mask)[:n], "raw": b"\0"} for n in (1, 2)]


def samples_in(folder):
    tars = sorted(map(str, Path(folder).glob("*.tar")))
    found = webdataset.WebDataset(tars, shardshuffle=False).decode()
    return {sample["json"]["id"]: sample for sample in found}


def test_media_and_arrays_are_members_and_the_rest_is_json(mill):
    Pillow.effect_noise((8, 6), 50).save("a.b.JPEG")
    Path("in.csv").write_text("id,photo,caption\nx/a.b,a.b.JPEG,Ünï\nno,a.b.JPEG,drop\n")
    options = {"input": "in.csv", "output": "out", "keep_columns": ["photo", "caption"]}
    options |= {"shard_size": 1, "workers": 0}
    api.run(crops, format="webdataset", **options)
    found = samples_in("out")
    assert list(found) == ["x/a.b#0", "x/a.b#1"]
    last, fields = found["x/a.b#1"], {"photo": "a.b.JPEG", "caption": "Ünï", "mask": None}
    assert last["json"] == {"id": "x/a.b#1", "raw": "AA==", **fields}
    assert last["photo.jpeg"] == Path("a.b.JPEG").read_bytes() and "mask.png" in last
    np.testing.assert_array_equal(last["pixels.npy"], np.asarray(Pillow.open("a.b.JPEG"))[:2])

    shutil.rmtree("out")
    job = api.run(crops, format="webdataset", **options)
    assert (job.outcome.computed, job.verify().damaged, len(samples_in("out"))) == (0, [], 2)
    with pytest.raises(InputError, match="another format"):
        api.run(crops, **options)


@task
def named(id, *, format: str = "short"):
    return {"name": f"{format} {id}"}


def test_a_function_keeps_an_option_of_its_own_named_format():
    Path("in.csv").write_text("id\na\n")
    job = api.run(named, input="in.csv", output="out", format="webdataset", workers=0)
    assert job.to_arrow().to_pylist() == [{"id": "a", "name": "webdataset a"}]


@task
def size(audio: Path):
    return {"size": audio.stat().st_size}


def test_kept_recordings_are_audio_for_datasets():
    import datasets

    Path("clips").mkdir()
    Path("clips/a.wav").write_bytes(content := wav_of(np.zeros(800), 8000))
    api.run(size, input="clips", output="out", keep_columns=["audio"], workers=0)
    table = pyarrow.parquet.read_table("out")
    assert table["audio"].to_pylist() == [{"bytes": content, "path": "a.wav"}]
    assert isinstance(datasets.Features.from_arrow_schema(table.schema)["audio"], datasets.Audio)
