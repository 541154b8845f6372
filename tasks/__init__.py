"""The task contract, and the built-in tasks, which use nothing else."""

import importlib
from typing import TYPE_CHECKING, Any

from ..common.errors import HaltIfCommon, InputError, JobError, RetryLater, WorkerFault
from ..storage.inputs import Skipped
from ..storage.inputs.audio import Audio
from ..storage.inputs.columns import Column, Row
from ..storage.inputs.datasets import read_table
from ..storage.inputs.text import read_lines, read_text
from .contract.options import (
    Device,
    Encoding,
    Input,
    Model,
    ModelFiles,
    Preprocessor,
    Revision,
    Tuning,
)
from .contract.outcomes import (
    Artifact,
    Folder,
    Note,
    Omission,
    Outcome,
    Part,
    Rejection,
    Result,
    Table,
    Verdict,
)
from .contract.records import Member, Members, Record, Source
from .contract.task import Task
from .contract.usage import report_usage
from .models.devices import thread_count, torch_device
from .watching import observing as observing  # It watches from its import on.

if TYPE_CHECKING:
    from PIL.Image import Image as Image  # Not in __all__, since Pillow is optional.

    from .ct2.benchmark import Ct2Benchmark
    from .ct2.convert import Ct2Convert
    from .ct2.translate import Translate
    from .dedupe.dedupe import Dedupe
    from .dna.tokenize import DnaTokenize
    from .documents.read import ReadDocuments
    from .documents.split import SplitText
    from .encoders.embed import Embed
    from .encoders.t5 import T5Encode
    from .generate.generate import Generate
    from .parity.check import OnnxParity
    from .rows.function import Drop, task
    from .rows.join import Join
    from .siglip.preprocess import SiglipPreprocess
    from .speech.transcribe import Transcribe

_IMPORTED_WHEN_USED = {
    "Ct2Benchmark": ".ct2.benchmark",
    "Ct2Convert": ".ct2.convert",
    "Dedupe": ".dedupe.dedupe",
    "DnaTokenize": ".dna.tokenize",
    "Drop": ".rows.function",
    "Embed": ".encoders.embed",
    "Generate": ".generate.generate",
    "Image": "PIL.Image",
    "Join": ".rows.join",
    "OnnxParity": ".parity.check",
    "ReadDocuments": ".documents.read",
    "SiglipPreprocess": ".siglip.preprocess",
    "SplitText": ".documents.split",
    "T5Encode": ".encoders.t5",
    "Transcribe": ".speech.transcribe",
    "Translate": ".ct2.translate",
    "task": ".rows.function",
}


def __getattr__(name: str) -> Any:
    if name not in _IMPORTED_WHEN_USED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_IMPORTED_WHEN_USED[name], __name__), name)


__all__ = [
    "Artifact",
    "Audio",
    "Column",
    "Ct2Benchmark",
    "Ct2Convert",
    "Dedupe",
    "Device",
    "DnaTokenize",
    "Drop",
    "Embed",
    "Encoding",
    "Folder",
    "Generate",
    "HaltIfCommon",
    "Input",
    "InputError",
    "JobError",
    "Join",
    "Member",
    "Members",
    "Model",
    "ModelFiles",
    "Note",
    "Omission",
    "OnnxParity",
    "Outcome",
    "Part",
    "Preprocessor",
    "ReadDocuments",
    "Record",
    "Rejection",
    "Result",
    "RetryLater",
    "Revision",
    "Row",
    "SiglipPreprocess",
    "Skipped",
    "Source",
    "SplitText",
    "T5Encode",
    "Table",
    "Task",
    "Transcribe",
    "Translate",
    "Tuning",
    "Verdict",
    "WorkerFault",
    "read_lines",
    "read_table",
    "read_text",
    "report_usage",
    "task",
    "thread_count",
    "torch_device",
]
