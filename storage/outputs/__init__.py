"""Where artifacts go: folders and buckets."""

from pathlib import Path

from ..paths import is_url
from .bucket import BucketOutput
from .folder import FolderOutput
from .output import Output


def open_output(root: Path) -> Output:
    return BucketOutput(root) if is_url(root) else FolderOutput(root)
