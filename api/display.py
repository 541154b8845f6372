"""Cells as people see them, and HTML that needs no network and in which text stays text."""

import base64
import contextlib
import datetime
import functools
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..common.errors import BatchmillError
from ..common.secrets import redact
from ..common.wording import duration, inert
from ..storage.inputs.media import kind_by_content, kind_by_name
from ..tasks.rows.parameters import Content

if TYPE_CHECKING:
    import jinja2

_THUMBNAIL, _AUDIO_SECONDS, _AUDIO_RATE = (192, 192), 15, 16_000
_MOST_CHARS, _VALUES_SHOWN = 2000, 4


class Displayed:
    """A notebook shows it with the macro of rows.html that is named like its class."""

    def _repr_html_(self) -> str:
        macros: Any = templates().get_template("rows.html").module
        return str(macros.style() + getattr(macros, type(self).__name__.lower())(self))


@functools.cache
def templates(*folders: Path) -> "jinja2.Environment":
    import jinja2
    from markupsafe import Markup
    from rich.filesize import decimal

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*folders, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else inert(value),
        trim_blocks=True,
    )
    environment.filters |= {"duration": duration, "moment": moment, "count": "{:,}".format}
    environment.filters |= {"in_words": in_words, "size": decimal, "spread": spread_in_words}
    environment.filters |= {"lines": lambda text: redact(text).splitlines(), "media": _media}
    return environment


def moment(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def spread_in_words(spread: Any) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in spread._asdict().items())


def in_words(cell: Any, most: int = _MOST_CHARS) -> str:
    if isinstance(cell, np.ndarray):
        first = ", ".join(f"{value:.3g}" for value in cell.ravel()[:_VALUES_SHOWN].tolist())
        shape = "×".join(map(str, cell.shape))  # noqa: RUF001
        return f"{cell.dtype}[{shape}] {first}" + ", …" * (cell.size > _VALUES_SHOWN)
    if isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes):
        cell = cell["bytes"]
    if isinstance(cell, bytes):
        return f"({kind_by_content(cell) or 'data'}, {len(cell):,} bytes)"
    text = redact("null" if cell is None else str(cell))
    return text if len(text) <= most else text[: most - 1] + "…"


def _media(cell: Any) -> tuple[str, str] | None:
    """The kind and the data URL of a small copy. What cannot be decoded is shown in words."""
    from markupsafe import Markup

    cell = cell.get("bytes") if isinstance(cell, dict) else cell
    with contextlib.suppress(BatchmillError, OSError, ImportError):
        if hasattr(cell, "read_bytes"):
            kind = kind_by_name(str(cell)) or (
                None if isinstance(cell, Path) else kind_by_content(cell.read_bytes())
            )
        else:
            kind = kind_by_content(cell) if isinstance(cell, bytes) else None
        if kind:
            file = Content(cell, kind) if isinstance(cell, bytes) else cell
            mime, content = _thumbnail(file) if kind == "image" else _excerpt(file)
            return kind, Markup(f"data:{mime};base64,{base64.b64encode(content).decode()}")
    return None


def _thumbnail(file: Any) -> tuple[str, bytes]:
    from ..storage.inputs.images import open_rgb

    image = open_rgb(file).image
    image.thumbnail(_THUMBNAIL)
    image.save(content := io.BytesIO(), "JPEG")
    return "image/jpeg", content.getvalue()


def _excerpt(file: Any) -> tuple[str, bytes]:
    import wave

    from ..storage.inputs.audio import open_audio

    samples = np.asarray(open_audio(file, _AUDIO_RATE))[: _AUDIO_SECONDS * _AUDIO_RATE]
    with wave.open(content := io.BytesIO(), "wb") as out:
        out.setparams((1, 2, _AUDIO_RATE, 0, "NONE", ""))
        out.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return "audio/wav", content.getvalue()
