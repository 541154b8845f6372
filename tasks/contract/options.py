"""Annotations that tell the engine what an option means for the results."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field


class Tuning:
    """Marks an option that changes how results are reached, but not the results."""


class Input:
    """Marks an option that decides which records there are, as paths do, but not their results."""


@dataclass(frozen=True)
class ModelFiles:
    """Marks a hub name or a folder. Its files are pinned, and workers see a local folder."""

    weights: bool = True
    unless: str | None = None
    """An earlier option. If that is set, this one is only a name."""


Model = Annotated[str, ModelFiles()]
Preprocessor = Annotated[str, ModelFiles(weights=False)]
Revision = Annotated[
    str | None,
    Tuning,
    Field(description="Branch, tag or commit of the hub model. Without it, a job keeps its pin."),
]
Device = Annotated[
    Literal["auto", "cpu", "cuda"],
    Tuning,
    Field(description="Where to compute. auto takes a GPU if one is visible."),
]
Encoding = Annotated[
    str | None,
    Input,
    Field(description="Text encoding of the input, where the guess is wrong."),
]
