"""Finding images in a folder, and opening each as people see it."""

import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...common.errors import InputError, blames_the_machine, require_extra
from ..paths import is_clutter, require_folder, walk
from . import Skipped
from .media import kind_by_name

if TYPE_CHECKING:
    from PIL.Image import Image

STORED = "stored"
"""As a background: whatever colour the file has under its transparent pixels, often black."""

_ON_WHITE = "transparent images laid on white (--background names another colour, or stored)"
_FLAT = (
    "images of floats or of over 8 bits that come out nearly black or white "
    "(--stretch-levels spreads them)"
)
_FEW_LEVELS = 64  # Even 14-bit values that are stored in 16 bits stay below this level.
_BULK_OF_THE_PIXELS = (5, 95)
_ORIENTATION = 0x0112
_TURNS = "FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_270 TRANSVERSE ROTATE_90"
_UPRIGHTING = dict(enumerate(_TURNS.split(), 2))


class ImageFile(NamedTuple):
    file: Path
    name: str
    """Its path below the folder."""


class Opened(NamedTuple):
    image: "Image"
    corrections: list[str]
    """The corrections that were made by default, for the summary."""
    doubts: list[str]
    """Where it may not look as the user expects, each with the flag that helps."""


def is_image_name(path: Path) -> bool:
    return kind_by_name(path.suffix) == "image"


def image_files(folder: Path, flag: str, skip: tuple[Path, ...]) -> Iterator[ImageFile | Skipped]:
    require_extra("images", "PIL", needed_for="Reading images")
    if folder.is_file():
        yield ImageFile(folder, folder.name)
        return
    require_folder(folder, flag)
    found, depth = False, len(folder.parts)
    for file in walk(folder, skip=tuple(path for path in skip if path != folder)):
        if is_clutter(file.name):
            yield Skipped("hidden files and other clutter")
        elif is_image_name(file) or (file.suffix not in (".bin", ".npy") and _looks_like_one(file)):
            found = True
            yield ImageFile(file, "/".join(file.parts[depth:]))
        elif folder not in skip or file.suffix not in (".bin", ".npy"):
            yield Skipped("files other than images")
    if not found:
        raise InputError(f"{folder} holds no images. Check {flag}.")


def _looks_like_one(file: Path) -> bool:
    from PIL import Image

    try:
        with (
            file.open("rb") as stream,
            Image.open(stream, formats=["JPEG", "PNG", "WEBP", "GIF", "TIFF"]),
        ):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


def open_rgb(
    file: Path, *, raw: bool = False, background: str | None = None, stretch: bool = False
) -> Opened:
    """Open an image in RGB. With `raw`, nothing is corrected unless another argument says so."""
    from PIL import Image

    warnings.filterwarnings("ignore", module=r"PIL\.")
    content, corrections, doubts = file.read_bytes(), [], []
    try:
        # Not EPS: Pillow would hand that to Ghostscript.
        Image.init()
        image = Image.open(
            io.BytesIO(content), formats=[name for name in Image.ID if name != "EPS"]
        )
        vars(image)["decodermaxblock"] = len(content)  # In one piece it decodes faster.
        # Pillow itself reduces 16-bit colour images to 8 bits, as it decodes them.
        was_narrowed = ";16" in str([tile.args for tile in getattr(image, "tile", ())])
        image.load()
        if not raw and (turn := _UPRIGHTING.get(_orientation(image))):
            image = image.transpose(Image.Transpose[turn])
            corrections.append("images turned upright by their EXIF")
        is_wanted = background != STORED and (background or not raw) and image.has_transparency_data
        alpha = image.convert("RGBA").getchannel("A") if is_wanted else None
        if image.mode.startswith(("I", "F")) or (was_narrowed and image.mode == "RGB"):
            values = np.asarray(image)
            if stretch:
                image = Image.fromarray(_stretched(values))
            else:
                if not raw and _needs_narrowing(image.mode, values):
                    image = Image.fromarray((values.clip(0, 65535) >> 8).astype(np.uint8))
                    corrections.append("images scaled from 16 bits to 8")
                if _loses_its_levels(values, np.asarray(image)):
                    doubts.append(_FLAT)
        if alpha and np.asarray(alpha).min() < 255:
            drawing, image = image, Image.new("RGB", image.size, background or "white")
            image.paste(drawing.convert("RGB"), mask=alpha)
            doubts += [] if background else [_ON_WHITE]
        return Opened(image if image.mode == "RGB" else image.convert("RGB"), corrections, doubts)
    except Image.UnidentifiedImageError as error:
        raise InputError(
            f"{file} is not an image that Pillow can read. Remove or convert it"
        ) from error
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise InputError(f"{file} has over {limit:,} pixels. Scale it down") from error
    except (OSError, SyntaxError, ValueError) as error:
        if blames_the_machine(error):
            raise
        advice = "Copy it again" if "truncated" in str(error).lower() else "Remove or replace it"
        raise InputError(f"{file} is damaged ({error}). {advice}") from error


def _orientation(image: "Image") -> int:
    try:
        return image.getexif().get(_ORIENTATION, 1)
    except Exception:  # A damaged tag does not spoil the picture.
        return 1


def _needs_narrowing(mode: str, values: np.ndarray) -> bool:
    """Whether values exceed 8 bits.

    Pillow's conversion would clip them, leaving the image white.
    """
    return mode.startswith("I;") or (mode == "I" and values.max() > 255)


def _loses_its_levels(values: np.ndarray, taken: np.ndarray) -> bool:
    """Whether the conversion to 8 bits has left most of an image nearly one shade."""
    low, high = np.percentile(np.nan_to_num(taken).clip(0, 255), _BULK_OF_THE_PIXELS)
    return bool(high - low < _FEW_LEVELS and np.ptp(np.nan_to_num(values)) > 0)


def _stretched(values: np.ndarray) -> np.ndarray:
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    scaled = (np.nan_to_num(values.astype(np.float64), nan=low).clip(low, high) - low) * 255
    return np.rint(scaled / ((high - low) or 1)).astype(np.uint8)
