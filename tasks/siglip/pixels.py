"""The bytes of a checkpoint's image processor, by a look-up table where that gives the same."""

import functools
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...storage.models import read_settings
from .. import InputError, thread_count
from ..pretrained import load_image_processor

if TYPE_CHECKING:
    from PIL.Image import Image

_DEFAULTS = {
    "do_resize": True,
    "size": {"height": 224, "width": 224},
    "resample": 3,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_TORCH_FILTERS = {2: "bilinear", 3: "bicubic"}


class Pixels:
    def __init__(self, folder: Path, *, fast: bool) -> None:
        config = read_settings(folder / "preprocessor_config.json")
        config = config or read_settings(folder / "processor_config.json").get("image_processor")
        if not config:
            raise InputError(f"{folder} holds no image processor. Check --pytorch-ckpt-path.")
        config = _DEFAULTS | {name: value for name, value in config.items() if value is not None}
        self._processor: Any = None
        if not _is_plain_siglip(config):
            self._processor = load_image_processor(folder)
            return
        self._size = config["size"]["width"], config["size"]["height"]
        self._filter = config["resample"]
        self._fast = fast and self._filter in _TORCH_FILTERS
        # The processor's own steps in its own precision, once for each of the 256 levels.
        levels = (np.arange(256, dtype=np.float64) * config["rescale_factor"]).astype(np.float32)
        mean, deviation = (
            np.broadcast_to(np.float32(config[name]), 3)[:, None]
            for name in ("image_mean", "image_std")
        )
        self._tables = (levels - mean) / deviation

    def tensor(self, image: "Image") -> bytes:
        """Raw float32 (1, 3, height, width)."""
        if self._processor:
            values = self._processor(images=image, return_tensors="np")["pixel_values"]
            return values.astype("<f4").tobytes()
        if self._fast:
            planes = self._resize_with_simd(image)
        else:
            planes = [np.asarray(band) for band in image.resize(self._size, self._filter).split()]
        tensor = np.empty((3, self._size[1], self._size[0]), "<f4")
        for table, plane, channel in zip(self._tables, planes, tensor, strict=True):
            table.take(plane, out=channel, mode="clip")
        return tensor.tobytes()

    def _resize_with_simd(self, image: "Image") -> np.ndarray:
        """Torch has Pillow's filters, vectorised and with 16-bit coefficients."""
        import torch

        torch.set_num_threads(thread_count())
        with warnings.catch_warnings(action="ignore"):  # The array is read-only, and is only read.
            stored = torch.frombuffer(image.tobytes("raw", "RGBX"), dtype=torch.uint8)
        pixels = stored.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
        width, height = self._size
        sizes = [(height, width)]
        # Values are clipped between the two passes, so their order must be Pillow's.
        if (
            image.height - height > max(0, 2 * (image.width - width))
            and _shortens_tall_images_first()
        ):
            sizes.insert(0, (height, image.width))
        for size in sizes:
            pixels = torch.nn.functional.interpolate(
                pixels, size, mode=_TORCH_FILTERS[self._filter], antialias=True
            )
        return pixels[0, :3].numpy()


@functools.cache
def _shortens_tall_images_first() -> bool:
    """Older releases of Pillow always resize across first."""
    from PIL import Image

    tall = Image.fromarray(np.random.default_rng(0).integers(0, 2, (40, 11), np.uint8) * 255)
    return tall.resize((9, 30)) == tall.resize((11, 30)).resize((9, 30))


def _is_plain_siglip(config: dict[str, Any]) -> bool:
    return (
        config.get("image_processor_type", "").removesuffix("Fast").removesuffix("Pil")
        == "SiglipImageProcessor"
        and all(config[step] for step in ("do_resize", "do_rescale", "do_normalize"))
        and not any(config.get(step) for step in ("do_center_crop", "do_pad"))
        and isinstance(config["size"], dict)
        and {"height", "width"} <= set(config["size"])
    )
