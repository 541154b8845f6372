import json

import make_samples
import numpy as np
import pytest
import transformers
from PIL import Image

from batchmill import api
from batchmill.tasks.siglip.class_names import read_class_names
from batchmill.tasks.siglip.preprocess import SiglipPreprocess

SIGLIP, SIGLIP2 = "google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"
NAMES = ["tench, Tinca tinca", "crane", "crane"]


@pytest.fixture
def images(mill):
    make_samples.siglip(mill.folder)
    return mill.folder / "images"


def preprocess(mill, **options):
    task = SiglipPreprocess(data_dir=mill.folder / "images", image_save_dir=mill.output, **options)
    return api.run(task, workers=0, overwrite=True)


def expected(image, model=SIGLIP):
    processor = transformers.AutoImageProcessor.from_pretrained(model, backend="pil")
    return processor(images=image.convert("RGB"), return_tensors="np")["pixel_values"].tobytes()


@pytest.mark.parametrize("model", [SIGLIP, SIGLIP2])
def test_the_bytes_equal_the_processors_and_the_tokenizers(mill, images, model):
    picture = Image.open(images / "picture0.jpg")
    for name, mode in {
        "gray.jpg": "L",
        "print.jpg": "CMYK",
        "palette.png": "P",
        "alpha.webp": "RGBA",
    }.items():
        picture.convert(mode).save(images / name)
    picture.resize((3, 1)).save(images / "tiny.png")
    text = {"text_save_dir": mill.folder / "text", "classnames_file": mill.folder / "classes.txt"}
    job = preprocess(mill, pytorch_ckpt_path=model, **text)
    assert {file.name: file.read_bytes() for file in mill.output.iterdir()} == {
        f"{file.stem}.bin": expected(Image.open(file), model) for file in images.iterdir()
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompts = [f"This is a photo of {name}." for name in NAMES]
    ids = tokenizer(prompts, padding="max_length", max_length=64, return_tensors="np")["input_ids"]
    (file,) = text["text_save_dir"].iterdir()
    assert (file.name, file.read_bytes()) == (
        "IMAGENET_CLASSNAMES_10000.bin",
        ids.astype("<i8").tobytes(),
    )
    assert ("--canonical-text" in "".join(job.results().notes)) == (model == SIGLIP2)
    if model == SIGLIP2:
        preprocess(mill, pytorch_ckpt_path=model, canonical_text=True, template="A {}!", **text)
        first = tokenizer("a tench tinca tinca")["input_ids"]
        assert np.fromfile(file, "<i8")[: len(first)].tolist() == first


def test_rotation_and_16_bits_are_corrected_and_counted_unless_that_is_turned_off(mill, images):
    upright = Image.open(images / "picture0.jpg").convert("L")
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(images / "turned.png", exif=exif)
    Image.fromarray(np.asarray(upright).astype(np.uint16) * 257).save(images / "deep.png")
    notes = preprocess(mill).results().notes
    assert list(notes.values()) == [1, 1] and all("--raw-pixels" in note for note in notes)
    for name in ("turned", "deep"):
        assert (mill.output / f"{name}.bin").read_bytes() == expected(upright)
    (note,) = preprocess(mill, raw_pixels=True).results().notes
    assert "nearly black or white" in note
    for name in ("turned", "deep"):
        assert (mill.output / f"{name}.bin").read_bytes() == expected(
            Image.open(images / f"{name}.png")
        )


def test_bad_files_fail_alone_and_clutter_is_counted(sqlite_cluster, images):
    mill, content = sqlite_cluster, (images / "picture0.jpg").read_bytes()
    (images / "cats").mkdir()
    for name in ("cats/a.1.jpg", "cats/a.2.jpg", ".DS_Store", "Thumbs.db"):
        (images / name).write_bytes(content)
    (images / "cut.jpg").write_bytes(content[: len(content) // 2])
    (images / "labels.csv").write_text("a,b")
    mill.worker()
    task = ["siglip-preprocess", "--data_dir", images, "--image_save_dir", mill.output]
    result = mill.json("enqueue", *task, "--wait", code=1)
    assert (result["done"], result["failed"], sorted(result["notes"].values())) == (7, 2, [1, 2])
    errors = " ".join(failure.error for failure in mill.job().failures())
    assert all(
        words in errors for words in ["cut.jpg is damaged", "a.1.jpg", "a.2.jpg", "--full-names"]
    )
    assert (mill.output / "cats/a.bin").exists()
    assert mill.json("run", *task, "--full-names", code=1)["done"] == 8


@pytest.mark.parametrize("model", [SIGLIP, SIGLIP2])
def test_the_fast_resize_stays_within_its_bound(mill, images, model):
    noise = np.random.default_rng(0).integers(0, 256, (375, 500, 3), np.uint8)
    for number, (height, width) in enumerate(
        [(375, 500), (375, 250), (375, 320), (150, 100), (300, 90)]
    ):
        Image.fromarray(noise[:height, :width] // 128 * 255).save(images / f"noise{number}.png")
    preprocess(mill, fast_resize=True, pytorch_ckpt_path=model)
    for file in images.iterdir():
        exact = np.frombuffer(expected(Image.open(file), model), "<f4")
        assert (
            np.abs(np.fromfile(mill.output / f"{file.stem}.bin", "<f4") - exact).max()
            < 2.01 * 2 / 255
        )


@pytest.mark.parametrize(
    "text",
    [
        "{2: 'crane', 0: 'tench, Tinca tinca',\r\n 1: \"crane\"}",
        "# ImageNet\nNAMES = {0: 'tench, Tinca tinca', 1: 'crane', 2: 'crane'}",
        json.dumps(NAMES),
        json.dumps(
            {str(n): [f"n0144076{n}", name.replace(" ", "_")] for n, name in enumerate(NAMES)}
        ),
        "".join(f"n0144076{n} {name}\n" for n, name in enumerate(NAMES)),
        "\n".join(NAMES) + "\n\n",
    ],
)
def test_each_spelling_of_a_class_list_gives_the_same_names(tmp_path, text):
    (tmp_path / "names").write_text(text)
    assert read_class_names(tmp_path / "names", None) == NAMES


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{0: 'a', 2: 'b'}", "no class 1"),
        ("{0: 'a', 0: 'b'}", "twice"),
        ("{0: __import__('os').getcwd()}", "literal"),
        ("a\n\nb", "line 2"),
        ("[" * 100_000, "literal"),
        ("", "no classes"),
    ],
    ids=range(6),
)
def test_a_doubtful_class_list_is_refused(tmp_path, text, words):
    (tmp_path / "names").write_text(text)
    with pytest.raises(api.InputError, match=words):
        read_class_names(tmp_path / "names", None)


def test_images_that_turn_black_are_counted_and_flags_bring_them_out(mill):
    (folder := mill.folder / "images").mkdir()
    ramp = np.tile(np.arange(256), (256, 1))
    drawing = Image.new("RGBA", (256, 256))
    drawing.putalpha(Image.fromarray(255 - ramp.astype(np.uint8)))
    drawing.save(folder / "drawing.png")
    Image.fromarray((ramp / 255).astype(np.float32)).save(folder / "floats.tif")
    Image.fromarray((ramp * 16).astype(np.uint16)).save(folder / "twelve.png")
    Image.fromarray((ramp * 257).astype(np.uint16)).save(folder / "sixteen.png")
    Image.fromarray(ramp.astype(np.uint8)).convert("RGBA").save(folder / "opaque.png")
    results = preprocess(mill).results()
    found = {
        note.rpartition("(")[2].split()[0]: sorted(keys) for note, keys in results.examples.items()
    }
    assert (found["--background"], found["--stretch-levels"]) == (["drawing"], ["floats", "twelve"])
    assert (mill.output / "drawing.bin").read_bytes() == (mill.output / "opaque.bin").read_bytes()
    preprocess(mill, background="stored")
    assert (mill.output / "drawing.bin").read_bytes() == expected(drawing)
    assert not preprocess(mill, background="white", stretch_levels=True).results().notes
    tensors = [file.read_bytes() for file in mill.output.iterdir()]
    assert tensors == [expected(Image.open(folder / "opaque.png"))] * 5
