"""The look-up table gives the bytes of each image processor that it stands in for."""

import json

import numpy as np
import pytest
import transformers
from PIL import Image

from batchmill.tasks.models.pixels import Pixels

CROP = {"size": {"shortest_edge": 41}, "crop_size": {"height": 32, "width": 37}}
OLD_CLIP = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 33, "crop_size": 33}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


@pytest.mark.parametrize(
    ("model_type", "settings", "has_table"),
    [
        ("siglip", {"image_processor_type": "SiglipImageProcessor"}, True),
        ("vit", {"size": 32, "do_resize": True}, True),
        ("vit", {"image_processor_type": "ViTImageProcessorFast", **IMAGENET}, True),
        ("clip", OLD_CLIP, True),
        ("clip", {"image_processor_type": "CLIPImageProcessor", **CROP}, True),
        ("dinov2", {"image_processor_type": "BitImageProcessor", **CROP, **IMAGENET}, True),
        ("clip", {"image_processor_type": "CLIPImageProcessor", "size": 20}, False),
        ("clip", {"image_processor_type": "CLIPImageProcessor", "do_normalize": False}, False),
        ("convnext", {"image_processor_type": "ConvNextImageProcessor"}, False),
    ],
)  # fmt: skip
def test_the_bytes_are_the_processors(tmp_path, model_type, settings, has_table):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    pixels, chance = Pixels(tmp_path), np.random.default_rng(0)
    assert (pixels.tables is not None) == has_table
    for height, width in [(1, 1), (3, 3), (224, 224), *chance.integers(4, 300, (20, 2))]:
        image = Image.fromarray(chance.integers(0, 256, (height, width, 3), np.uint8))
        expected = processor(images=image, return_tensors="np")["pixel_values"]
        assert pixels.tensor(pixels.inputs(image)) == expected.astype("<f4").tobytes()
