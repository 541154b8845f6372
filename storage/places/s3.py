"""The calls to S3 that s3fs does not make, or not strictly enough for a fence."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from ...common.errors import MissingExtra, WorkerFault, install_hint

_CONDITIONS = {
    "CopyObject": {"IfMatch", "IfNoneMatch"},
    "PutObject": {"IfMatch"},
    "DeleteObject": {"IfMatch"},
}
_KEYS_PER_DELETE = 1000


class S3:
    """Paths are "bucket/key", and never patterns."""

    def __init__(self, fs: Any) -> None:
        self._fs = fs

    def call(self, method: str, path: str, **arguments: Any) -> Any:
        bucket, _, key = path.partition("/")
        return self._fs.call_s3(method, Bucket=bucket, Key=key, **arguments)

    def listing(self, method: str, folder: str, **arguments: Any) -> Any:
        bucket, _, key = folder.partition("/")
        return self._fs.call_s3(method, Bucket=bucket, Prefix=key and key + "/", **arguments)

    def require_conditions(self) -> None:
        """Refuse an old botocore: s3fs would silently drop the conditions that the fence needs."""
        operation = self._fs.s3.meta.service_model.operation_model
        for name, conditions in _CONDITIONS.items():
            if not conditions <= operation(name).input_shape.members.keys():
                raise MissingExtra(
                    "Publishing to S3 needs conditional writes, which came with aiobotocore 2.26. "
                    + install_hint("s3")
                )

    def keys(self, folder: str, **arguments: str) -> Iterator[str]:
        """The keys in a folder, listed a page at a time. fsspec would hold all objects' details."""
        while True:
            page = self.listing("list_objects_v2", folder, **arguments)
            yield from (item["Key"] for item in page.get("Contents", ()) if item["Key"][-1] != "/")
            yield from (item["Prefix"] for item in page.get("CommonPrefixes", ()))
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def delete_below(self, folder: str) -> None:
        """Delete all keys in a folder. The store answers 200 even if it refused some, so check."""
        bucket, keys = folder.partition("/")[0], iter(list(self.keys(folder)))
        while some := [{"Key": key} for key in itertools.islice(keys, _KEYS_PER_DELETE)]:
            request = {"Objects": some, "Quiet": True}
            answer = self._fs.call_s3("delete_objects", Bucket=bucket, Delete=request)
            for refusal in answer.get("Errors", ()):
                if refusal.get("Code") != "NoSuchKey":
                    raise WorkerFault(
                        f"The store would not delete {bucket}/{refusal.get('Key')} "
                        f"({refusal.get('Code')}). Allow s3:DeleteObject on the output."
                    )

    def uploads(self, folder: str) -> Iterator[tuple[str, str]]:
        """The path and id of each unfinished multipart upload, if we are allowed to list them."""
        bucket, markers = folder.partition("/")[0], {}
        with contextlib.suppress(PermissionError, FileNotFoundError):
            while True:
                page = self.listing("list_multipart_uploads", folder, **markers)
                yield from (
                    (f"{bucket}/{u['Key']}", u["UploadId"]) for u in page.get("Uploads", ())
                )
                if not page.get("IsTruncated"):
                    return
                markers = {name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker")}

    def abort_uploads(self, folder: str) -> None:
        """Abort unfinished uploads, whose parts no listing shows but the store still bills."""
        for path, upload_id in list(self.uploads(folder)):
            with contextlib.suppress(PermissionError, FileNotFoundError):
                self.call("abort_multipart_upload", path, UploadId=upload_id)
