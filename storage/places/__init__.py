"""Places that hold outputs and stores: folders and buckets."""

from pathlib import Path

from ..paths import is_url
from .bucket import Bucket
from .folder import LocalFolder
from .place import Place


def open_place(root: Path) -> Place:
    return Bucket(root) if is_url(root) else LocalFolder(root)
