"""A row's new cells as a file of its own."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from ...storage.formats.tables import json_line
from .. import InputError


def file_content(suffix: str, made: dict[str, Any]) -> bytes:
    """The suffix chooses the format."""
    content = io.BytesIO()
    if suffix == ".json":
        return json_line(list(made.items())) + b"\n"
    if suffix == ".npz":
        np.savez(content, allow_pickle=False, **{n: _array(cell) for n, cell in made.items()})
        return content.getvalue()
    if len(made) != 1:
        raise InputError(
            f"a {suffix} file holds one column, and the task gave {len(made)}. "
            "Return one, or name .json or .npz files"
        )
    (cell,) = made.values()
    if isinstance(cell, bytes):
        return cell
    if suffix == ".npy":
        np.save(content, _array(cell), allow_pickle=False)
    elif hasattr(cell, "getbands"):
        cell.save(content, _image_format(suffix))
    elif isinstance(cell, str | int | float):
        return str(cell).encode()
    else:
        raise InputError(
            f"a {suffix} file cannot hold a {type(cell).__name__}. "
            "Return text or bytes, or name .json, .npy or .npz files"
        )
    return content.getvalue()


def _array(cell: Any) -> np.ndarray:
    return np.asarray(cell.detach().cpu() if hasattr(cell, "detach") else cell)


def _image_format(suffix: str) -> str:
    from PIL import Image

    if suffix not in Image.registered_extensions():
        raise InputError(f"an image cannot be saved as {suffix}. Name .png or .jpg files")
    return Image.registered_extensions()[suffix]


def path_for(pattern: str, key: object) -> str:
    """{id} is the row's id, and {stem} is that without its suffix."""
    key = str(key)
    if "{stem}" in pattern:
        pattern = pattern.replace("{stem}", "{id}")
        key = key.removesuffix(Path(key).suffix)
    before, _, after = pattern.partition("{id}")
    folder, slash, name = key.rpartition("/")
    return folder + slash + before + name + after
